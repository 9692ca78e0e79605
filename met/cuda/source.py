"""Read a C++ source as tokens, directives and nested conditionals."""

import re
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from met.errors import MetError
from met.files import read_text

MAX_CONDITIONAL_DEPTH = 100

_TOKEN = re.compile(
    r"""[A-Za-z_$][\w$]*+(?<!R)|\n|//[^\n]*|/\*.*?(?:\*/|\Z)"""
    r"""|(?:u8|[uUL])?R"([^\s()\\]{0,16})\(.*?(?:\)\1"|\Z)|[A-Za-z_$][\w$]*+"""
    r"""|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.){1,8}'|\.?\d(?:[eEpP][-+]|'?[\w.])*+"""
    r"""|\#\#|::|->|\.\.\.|&&|\|\||<<|>>|\+\+|--|[-+*/%&|^<>=!]=|\S""",
    re.DOTALL,
)
_SPLICE = re.compile(r"\\[ \t]*\n")


class Code(Struct, frozen=True):
    tokens: list[str | int]  # an int is the number of the line that follows


class Directive(Struct, frozen=True):
    name: str
    tokens: list[str]
    line: int
    text: str  # as written, on one line and without comments


class IfBranch(Struct, frozen=True):
    directive: Directive
    nodes: list["SourceNode"]


class Conditional(Struct, frozen=True):
    branches: list[IfBranch]


SourceNode = Code | Directive | Conditional


def is_name(token: str) -> bool:
    return token.isidentifier()


def tokenise(text: str) -> list[str]:
    return [found[0] for found in _TOKEN.finditer(text)]


def read_source(path: Path) -> list[SourceNode]:
    return _parse(path, read_text(path))


@lru_cache(maxsize=32)
def _parse(path: Path, text: str) -> list[SourceNode]:
    """Cached, because one plan scans several sources that share their headers."""
    top: list[SourceNode] = []
    nodes, open_groups = top, list[Conditional]()
    for item in _lines(text):
        name = item.name if isinstance(item, Directive) else ""
        if isinstance(item, Code) or not name.startswith(("if", "el", "endif")):
            nodes.append(item)
            continue
        if name.startswith("if"):
            open_groups.append(Conditional([]))
            nodes.append(open_groups[-1])
            if len(open_groups) > MAX_CONDITIONAL_DEPTH:
                cause = f"is nested deeper than the limit of {MAX_CONDITIONAL_DEPTH} levels"
                raise _unbalanced(path, item, cause, "flatten these conditions")
        elif not open_groups:
            raise _unbalanced(path, item, "has no #if before it", "remove it, or add its #if")
        elif name != "endif" and open_groups[-1].branches[-1].directive.name == "else":
            raise _unbalanced(path, item, "comes after an #else", "close that with #endif")
        if name == "endif":
            open_groups.pop()
        else:
            open_groups[-1].branches.append(IfBranch(item, []))
        nodes = open_groups[-1].branches[-1].nodes if open_groups else top
    if open_groups:
        opening = open_groups[-1].branches[0].directive
        raise _unbalanced(path, opening, "is never closed", "add its #endif")
    return top


def _unbalanced(path: Path, directive: Directive, cause: str, fix: str) -> MetError:
    return MetError(f"#{directive.name} {cause}", file=path, line=directive.line, fix=fix)


def _join_continued_lines(text: str) -> str:
    """Undo each backslash-newline, and put the line feed back after the joined line."""
    pieces, owed = [], 0
    for piece in _SPLICE.split(text + "\n"):
        if "\n" in piece:
            piece, owed = piece.replace("\n", "\n" * (owed + 1), 1), 0
        pieces.append(piece)
        owed += 1
    return "".join(pieces) + "\n"


def _lines(text: str) -> list[Code | Directive]:
    items: list[Code | Directive] = []
    code: list[str | int] = []
    directive: list[re.Match[str]] | None = None
    line, first_line, line_is_new = 1, 1, True
    for found in _TOKEN.finditer(_join_continued_lines(text)):
        token = found[0]
        if token == "\n":
            if directive:
                items += [Code(code)] if code else []
                items.append(_directive(directive, first_line))
                code = []
            line, line_is_new, directive = line + 1, True, None
            continue
        if token[:2] in ("//", "/*"):
            pass
        elif directive is not None:
            directive.append(found)
        elif line_is_new and token == "#":
            directive, first_line = [], line
        else:
            code += (line, token) if line_is_new else (token,)
            line_is_new = False
        if len(token) > 3:
            line += token.count("\n")
    return [*items, Code(code)] if code else items


def _directive(found: list[re.Match[str]], line: int) -> Directive:
    spaced = (
        (" " if index and token.start() > found[index - 1].end() else "") + token[0]
        for index, token in enumerate(found)
    )
    return Directive(found[0][0], [token[0] for token in found[1:]], line, "#" + "".join(spaced))
