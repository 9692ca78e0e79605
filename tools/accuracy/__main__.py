"""Print `section()` of every module here, or of those named, and put it in docs/accuracy.md."""

import pkgutil
import re
import sys
from importlib import import_module
from pathlib import Path

import tools.accuracy
from met.files import write_text

PAGE = Path(__file__).resolve().parents[2] / "docs" / "accuracy.md"

found = [module.name for module in pkgutil.iter_modules(tools.accuracy.__path__)]
for name in sys.argv[1:] or [each for each in found if not each.startswith("_")]:
    section = import_module(f"tools.accuracy.{name}").section().strip()
    print(section, end="\n\n", flush=True)
    parts = re.split(rf"(?s)(?<=<!-- {name} -->\n).*(?=<!-- /{name} -->)", PAGE.read_text())
    if len(parts) != 2:
        sys.exit(f"{PAGE} needs one pair of <!-- {name} --> and <!-- /{name} --> lines")
    write_text(PAGE, f"{parts[0]}{section}\n{parts[1]}")
