"""Names that a page would take for markup, and a chart for mathematics, if they were not text."""

CHECKPOINT = "<img src=x onerror=alert(1)> &amp; '$a^$' 模型"
DEVICE = '</title><u id="x">$\\frac$ & co'
KERNEL = "</h1><u>k&lt;"
