"""YAML as lists, tables and text, with each key's line and within stated limits."""

import re
from collections.abc import Iterator
from typing import Any

from met.errors import MetError
from met.files import MAX_NESTING, at, wrong_file

MAX_NODES = 500_000  # An alias counts as all that it stands for.
TEMPLATE = re.compile(r"(?<![${])\{\{(?![\"{])|\{%")
_PASTED = {
    "\t": "indent with spaces, not with tabs",
    "\xa0": "replace the no-break space there with a plain one",
    "```": "remove the Markdown fence around the YAML",
}
_NULLS = ("", "~", "null", "Null", "NULL")


class Table(dict[str, Any]):
    """A mapping whose scalars stay text, since `0.90` and `on` reach a program as written."""

    def __init__(self, line: int = 1) -> None:
        self.line = line
        self.lines: dict[str, int] = {}  # Where each value's text begins.


def text_at(node: Any, *paths: str) -> str:
    return next((value for path in paths if isinstance(value := at(node, path), str)), "")


def table_at(node: Any, path: str) -> dict[str, Any]:
    return value if isinstance(value := at(node, path), dict) else {}


def list_at(node: Any, path: str) -> list[Any]:
    """The items of a list. A lone value is a list of one."""
    value = at(node, path)
    return value if isinstance(value, list) else [] if value is None else [value]


def template_error(line: int) -> MetError:
    fix = "render it first, as in `helm template CHART | met check -`"
    return MetError("is a template that was not rendered", line=line, fix=fix)


def load_documents(text: str, first_line: int = 1) -> list[Any]:
    import yaml

    events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    builder = _Builder(events, first_line)
    try:
        return [builder.node(next(events), 0) for event in events if _is(event, "DocumentStart")]
    except yaml.YAMLError as error:
        if template := TEMPLATE.search(text):
            raise template_error(first_line + text.count("\n", 0, template.start())) from None
        # The library's own message quotes the line, which may hold a secret.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "")
        if "nesting" in problem:
            raise RecursionError from None
        cause = f"is not valid YAML ({problem or 'it holds a control character'})"
        fix = "mend that line, or the indentation or quote before it"
        row = mark.line if mark else 0
        near = "\n".join(text.split("\n")[max(row - 1, 0) : row + 1])
        fix = next((hint for sign, hint in _PASTED.items() if sign in near), fix)
        raise MetError(cause, line=first_line + row, fix=fix) from None


def _is(event: Any, kind: str) -> bool:
    return type(event).__name__ == f"{kind}Event"


class _Builder:
    """Builds from the parser's events, so that a limit stops a file before it is expanded."""

    def __init__(self, events: Iterator[Any], first_line: int) -> None:
        self.events, self.first_line = events, first_line
        self.anchors: dict[str, tuple[Any, int]] = {}
        self.nodes = 0

    def node(self, event: Any, depth: int) -> Any:
        line, before = self.first_line + event.start_mark.line, self.nodes
        self.nodes += 1
        if _is(event, "Alias"):
            if event.anchor not in self.anchors:
                raise MetError("uses an alias before its anchor", line=line, fix="define it first")
            value, nodes = self.anchors[event.anchor]
            self.nodes += nodes
        elif _is(event, "Scalar"):
            value = None if not event.style and event.value in _NULLS else event.value
            self.nodes += len(event.value) // 100
        elif depth >= MAX_NESTING:
            raise RecursionError
        elif _is(event, "SequenceStart"):
            value = [self.node(item, depth + 1) for item in self._until("SequenceEnd")]
        else:
            value = self._table(line, depth + 1)
        if self.nodes > MAX_NODES:
            raise wrong_file(f"expands beyond the limit of {MAX_NODES:,} YAML nodes").at(line=line)
        if event.anchor and not _is(event, "Alias"):
            self.anchors[event.anchor] = (value, self.nodes - before)
        return value

    def _table(self, line: int, depth: int) -> Table:
        table = Table(line)
        for key_event in self._until("MappingEnd"):
            key, event = self.node(key_event, depth), next(self.events)
            if isinstance(key, dict):  # This is how `{{ .Values.name }}` parses.
                raise template_error(line)
            value = self.node(event, depth)
            if key == "<<":
                for merged in value if isinstance(value, list) else [value]:
                    table.update({**merged, **table} if isinstance(merged, dict) else {})
            else:
                is_block = getattr(event, "style", None) in ("|", ">")
                table[str(key)] = value
                table.lines[str(key)] = self.first_line + event.start_mark.line + is_block
        return table

    def _until(self, end: str) -> Iterator[Any]:
        while not _is(event := next(self.events), end):
            yield event
