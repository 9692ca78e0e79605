"""Expand a shell's words and decide its tests, as far as the script itself gives their values."""

import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from tree_sitter import Node

from met.manifests.site import Reading
from met.manifests.values import count, gaps, is_unset, opaque, unset, uses_default, within_limit

Variables = dict[str, list[str]]  # A plain variable is an array of one item.
Truth = bool | None  # None stands for a test that only a run would decide.

# While a word expands, one mark parts its fields, and the other keeps a quoted empty field.
_BREAK, _KEEP = "\ufdd3", "\ufdd4"
_PARAMETER = re.compile(
    r"\$\{?([#!](?=\w))?(\w+|[@*#?$!-])(?:\[([^]]*)\])?(:?[-=+?]|##?|%%?|//?|,,|\^\^|[^}]?)"
)
_NUMERIC: dict[str, Callable[[int, int], Any]] = {
    spelling: getattr(operator, name)
    for name, spellings in {
        "add": "+", "sub": "-", "mul": "*", "floordiv": "/", "mod": "%", "lt": "< -lt",
        "le": "<= -le", "gt": "> -gt", "ge": ">= -ge", "eq": "== -eq", "ne": "!= -ne",
    }.items()
    for spelling in spellings.split()
}  # fmt: skip
_MOST_PATTERN_CHARACTERS = 1000


def source(node: Node | None) -> str:
    return (node.text or b"").decode() if node else ""


def both(kind: str, left: Truth, right: Truth) -> Truth:
    """Join two truths with `&&` or `||`."""
    deciding = kind in ("||", "-o")
    return deciding if deciding in (left, right) else None if None in (left, right) else left


class Expander:
    def __init__(self, variables: Variables, reading: Reading) -> None:
        self.variables, self.reading = variables, reading
        self.doubts: list[str] = []  # The gaps that left the latest test undecided.

    def fields(self, nodes: list[Node]) -> list[str]:
        """The words that a command receives."""
        text, end = "", None
        for node in nodes:
            if node.type != "comment":
                text += ("" if node.start_byte == end else _BREAK) + self._expand(node, False)
                end = node.end_byte
                within_limit(text)
        return [field.replace(_KEEP, "") for field in text.split(_BREAK) if field]

    def value(self, node: Node | None) -> str:
        """A word that is not split, such as the right side of an assignment."""
        return self._expand(node, True).replace(_BREAK, " ").replace(_KEEP, "") if node else ""

    def _expand(self, node: Node, quoted: bool) -> str:
        self.reading.step()
        text = source(node)
        match node.type:
            case "raw_string":
                return _KEEP + text[1:-1]
            case "ansi_c_string":
                return _KEEP + text[2:-1].replace("\\n", "\n").replace("\\'", "'")
            case "string":
                inner = self._between(node, text.index('"') + 1, -1, True, r'\\([$`"\\])|\\\n')
                return inner if "@" in text and not inner else _KEEP + inner
            case "heredoc_body":
                return self._between(node, 0, None, True, r"\\([$`\\])|\\\n")
            case "brace_expression":
                first, last = (count(source(end)) or 0 for end in node.named_children)
                self.reading.step(max(last - first, 0))
                return _BREAK.join(map(str, range(first, last + 1)))
            case "command_substitution":
                return _split(self.output(node), quoted)
            case "arithmetic_expansion":
                self.doubts = []
                number = self.number(node)
                gap = "".join(map(opaque, self.doubts or ["$(())"]))
                return gap if number is None else str(number)
            case "simple_expansion" | "expansion":
                return self._parameter(node, quoted)
        return self._between(node, 0, None, quoted, r"\\(.)|\\\n")

    def _between(self, node: Node, start: int, end: int | None, quoted: bool, escape: str) -> str:
        """Expand a node's children, and keep the text between them, which the parser may skip."""
        data, text = (node.text or b"")[:end], ""

        def literal(part: bytes) -> str:
            fields = part.decode() if quoted else re.sub(r"(?<!\\)[ \t]+", _BREAK, part.decode())
            return re.sub(escape, r"\1", fields)

        for child in node.named_children:
            first = child.start_byte - node.start_byte
            if first >= start and not child.type.endswith("_content"):
                # The parser counts the blanks before an expansion in quotes as part of it.
                if child.type.endswith(("expansion", "substitution")):
                    first += len(source(child)) - len(source(child).lstrip())
                text = within_limit(text + literal(data[start:first]) + self._expand(child, quoted))
                start = child.end_byte - node.start_byte
        return text + literal(data[start:])

    def output(self, node: Node) -> str:
        """What `$(...)` prints, which is a gap that goes by its program's name."""
        program = re.search(r"[\w./-]+", source(node))
        return opaque(f"$({program[0] if program else ''})")

    def _parameter(self, node: Node, quoted: bool) -> str:
        text = source(node).lstrip()
        if not (found := _PARAMETER.match(text)):
            return opaque("$()")
        prefix, name, index, sign = found.groups()
        items = self._items(name, index)
        if name == "#":
            return str(len(self.variables["@"]))
        if prefix:
            is_known = prefix == "#" and index and not gaps(*items)
            return str(len(items)) if is_known else opaque(name)
        joined = (" " if "*" in (name, index) else _BREAK).join(items)
        value = _split(self.reading.copied(joined), quoted)
        if not sign or sign[-1] == "?":
            return value
        start = len(source(node).encode()) - len(text[found.end() :].encode())
        if sign[-1] not in "-=+":
            operand = self._between(node, start, -1, True, r"\\(.)").replace(_KEEP, "")
            return _split(_edit(" ".join(items), sign, operand, name), quoted)
        if uses_default(sign, value if items else unset(name)) == (sign[-1] == "+"):
            return "" if sign[-1] == "+" else value
        operand = self._between(node, start, -1, quoted, r"\\(\W)")
        if sign[-1] == "=":
            self.variables[name] = [operand.replace(_KEEP, "").replace(_BREAK, " ")]
        return operand

    def _items(self, name: str, index: str | None) -> list[str]:
        if name in ("@", "*") or index in ("@", "*"):
            return self.variables.get(name.replace("*", "@"), [unset(name)])
        if name.isdecimal():
            items, position = self.variables["@"], (count(name) or 0) - 1
        else:
            key = re.sub(
                r"\$\{?(\w+)\}?", lambda found: self._items(found[1], None)[0], index or "0"
            ).strip("\"'")
            if (element := self.variables.get(f"{name}[{key}]")) is not None:
                return element
            if (known := count("".join(self.variables.get(key, [key])))) is None:
                return ["".join(map(opaque, [name, *gaps(key)]))]
            items, position = self.variables.get(name, []), known
        return [items[position] if 0 <= position < len(items) else unset(name)]

    def number(self, node: Node) -> int | None:
        parts = node.named_children
        if node.type == "binary_expression":
            left, right = self.number(parts[0]), self.number(parts[-1])
            apply = _NUMERIC.get(source(node.child_by_field_name("operator")))
            if apply is None or left is None or right is None or max(left, right) >> 63:
                return None
            return int(apply(left, right)) if right or apply.__name__[0] not in "fm" else None
        if node.type in ("arithmetic_expansion", "parenthesized_expression", "compound_statement"):
            return self.number(parts[0]) if len(parts) == 1 else None
        text = self.value(node)
        text = self._items(text, None)[0] if text.isidentifier() else text
        self.doubts += gaps(text)
        return count(text)

    def test(self, node: Node) -> Truth:
        parts, sign = node.named_children, source(node.child_by_field_name("operator"))
        if node.type in ("test_command", "parenthesized_expression"):
            return self.test(parts[0]) if len(parts) == 1 else None
        if sign == "!":
            return None if (truth := self.test(parts[-1])) is None else not truth
        if sign in ("&&", "||", "-a", "-o") and node.type == "binary_expression":
            return both(sign, self.test(parts[0]), self.test(parts[-1]))
        if sign in ("=", "==", "!="):
            truth = self.matches(self.value(parts[0]), self.value(parts[-1]))
            return None if truth is None else truth != (sign == "!=")
        if sign in ("", "-n", "-z"):
            value = self.value(parts[-1] if sign else node)
            if is_unset(value) or not gaps(value):
                return (is_unset(value) or not value) == (sign == "-z")
            self.doubts += gaps(value)
        number = self.number(node) if sign in _NUMERIC else None
        return None if number is None else bool(number)

    def matches(self, value: str, pattern: str) -> Truth:
        if pattern != "*" and gaps(value, pattern):
            self.doubts += gaps(value, pattern)
            return None
        return fnmatchcase(value, pattern)


def _split(value: str, quoted: bool) -> str:
    return value if quoted else re.sub(r"\s+", _BREAK, value)


def _edit(value: str, sign: str, operand: str, name: str) -> str:
    """Apply `${NAME#prefix}`, `${NAME/old/new}` or one of their kin."""
    if gaps(value, operand) or len(value) > _MOST_PATTERN_CHARACTERS:
        return opaque(name)
    if sign in (",,", "^^"):
        return value.lower() if sign == ",," else value.upper()
    old, _, new = operand.partition("/")
    if sign[0] == "/" and not re.search(r"[*?[]", old):
        return value.replace(old, new, 1 if sign == "/" else -1)
    if sign[0] not in "#%":
        return opaque(name)
    cuts = [(value[:cut], value[cut:]) for cut in range(len(value) + 1)]
    pairs = cuts if sign[0] == "#" else [(tail, head) for head, tail in cuts]
    kept = [rest for removed, rest in pairs if fnmatchcase(removed, operand)]
    return (max if len(sign) == 1 else min)(kept, key=len, default=value)
