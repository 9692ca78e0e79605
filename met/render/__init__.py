"""Text, Markdown, HTML and charts. Nothing here knows a domain type."""
