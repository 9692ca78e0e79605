"""Parse MLIR text into ops and regions, for any dialect.

No library reads all three dialects: LLO's is private to libtpu. So this knows only what every
printed op shares (results, a name, operands, regions, a location), and keeps the rest as text.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from math import prod

from msgspec import Struct

from met.errors import MetError
from met.files import MAX_NESTING, too_deep
from met.formats import ceil_div

MAX_RESULTS = 100_000
DUMP_AGAIN = "dump the kernel again, and give the file unedited"
_VALUE = re.compile(r"%[\w$.-]+(?:#\d+)?")
_HEAD = re.compile(r'(?:(%[^=]*)=\s*)?("?)([a-z_]\w*\.[\w.]+|module|return|call)\b\2')
_STARTS = re.compile(
    r'%[^=()<>]*=|"\w+\.[\w.]+"|[a-z_]\w*\.[\w.]+(?![\w.]|\s*=)|(module|return)\b|[}^]|[#!][\w.]+ ='
)
_ATTRIBUTE = re.compile(r'[\w."-]+ =')
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')
_SHAPED = re.compile(
    r"\b(vector|memref|tensor|memdesc|tensordesc)<((?:(?:\d+|\?)x)*+)(?:!tt\.ptr<)?(!?[\w.]+)"
)
_AS_ROUND = bytes.maketrans(b"{[", b"((")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"(){}[]"))
_ARGUMENT = re.compile(r"(%[\w$.-]+):")
_MODULE = re.compile(r'^(module\b[^\n]*\{\s*$|"builtin\.module"|#\w+ = )', re.M)
_DYNAMIC = re.compile(r"\b(vector|tensor)<(?:\d+x)*+\?")
_PLACE = re.compile(r'"([^"]*)":(\d+)')


class MlirBlock(Struct):
    label: str
    header: str  # its arguments, as text
    ops: list["MlirOp"]

    @property
    def arguments(self) -> list[str]:
        return values(self.header)


class MlirOp(Struct, gc=False):
    name: str
    results: list[str]
    operands: list[str]  # every value that its first line names
    text: str  # all that follows the name, apart from regions and the location
    line: int
    location: str
    regions: tuple[list[MlirBlock], ...] = ()

    def attribute(self, key: str) -> int | None:
        found = re.search(rf'\b{re.escape(key)}"? = (-?\d+)', self.text)
        return int(found[1]) if found else None

    def array(self, key: str) -> list[int]:
        found = re.search(rf"\b{key} = array<i\d+:((?: *-?\d{{1,19}} *,?)++)>", self.text)
        if not found and re.search(rf"\b{key} = (?!array<i\d+>)", self.text):
            raise MetError(
                "is not an array of whole numbers", line=self.line, field=key, fix=DUMP_AGAIN
            )
        return [int(each) for each in re.findall(r"-?\d+", found[1])] if found else []


class MlirType(Struct, frozen=True):
    kind: str
    dims: tuple[int, ...]  # -1 for one that is known only at run time
    element: str  # of a tensor of pointers, what they point at

    @property
    def elements(self) -> int:
        return prod(dim for dim in self.dims if dim >= 0)

    @property
    def bits(self) -> int:
        width = re.match(r"(?:bf|f|[su]?i)([1-9]\d{0,2})", self.element)
        return int(width[1]) if width else 32

    @property
    def bytes(self) -> int:
        return ceil_div(self.elements * self.bits, 8)


class MlirModule(Struct, frozen=True):
    ops: list[MlirOp]
    aliases: dict[str, str]

    def setting(self, key: str) -> int | None:
        """An integer attribute of the module itself."""
        return next((op.attribute(key) for op in self.ops if op.name.endswith("module")), None)

    def source(self, op: MlirOp) -> str:
        """`file.py:line`, through any chain of location aliases."""
        text = op.location
        for _ in range(MAX_NESTING):
            if place := _PLACE.search(text):
                name = place[1].replace("\\", "/").rpartition("/")[2]
                return f"{name}:{place[2]}"
            if not (alias := re.search(r"#loc\w*", text)):
                break
            text = self.aliases.get(alias[0], "")
        return ""


def values(text: str) -> list[str]:
    return _VALUE.findall(_STRING.sub("", text) if '"' in text else text)


def shapes(text: str) -> list[MlirType]:
    return [_shape(*found) for found in _SHAPED.findall(text)]


@lru_cache(maxsize=1024)
def _shape(kind: str, dims: str, element: str) -> MlirType:
    sizes = tuple(-1 if dim == "?" else int(dim) for dim in dims.split("x")[:-1])
    if len(sizes) > MAX_NESTING or abs(prod(sizes)) >= 1 << 60:
        raise ValueError("no machine holds that shape")
    return MlirType(kind, sizes, element)


def every_op(ops: list[MlirOp]) -> Iterator[MlirOp]:
    for op in ops:
        yield op
        for region in op.regions:
            for block in region:
                yield from every_op(block.ops)


def parse(text: str) -> MlirModule:
    module = MlirModule([], {})
    around: list[tuple[MlirOp, list[MlirOp]]] = []  # each open op, and the list that holds it
    ops, results = module.ops, 0
    for line, statement in _statements(_without_surroundings(text)):
        opens = statement[-1] == "{"
        if statement[0] in "#!":
            name, _, meaning = statement.partition(" = ")
            module.aliases[name] = meaning
            continue
        if statement[0] in "}^" and not around:
            raise _unreadable(statement, line)
        if statement[0] == "^":
            ops = _begin_block(around[-1][0].regions[-1], statement)
            continue
        if statement[0] == "}":
            op, ops = around.pop()
            rest, location = _split_location(statement[1:])
            op.text, op.location = op.text + " " + rest, location or op.location
        else:
            ops.append(op := _op(statement, line))
            results += len(op.results)
            if results > len(text):  # a real dump prints a type for each result
                raise _unreadable(statement, line)
        if opens:
            around.append((op, ops))
            if len(around) > MAX_NESTING:
                raise too_deep().at(line=line)
            ops = []
            op.regions += ([MlirBlock("", "", ops)],)
    if around:
        raise _truncated(f"{around[-1][0].name} on line {around[-1][0].line}")
    return module


def _without_surroundings(text: str) -> str:
    """Blank what a program printed around its module, such as a jaxpr. Line numbers are kept."""
    if not (start := _MODULE.search(text)) or "\n}" not in text[start.start() :]:
        return text
    before, rest = text[: start.start()], text[start.start() :]
    module, brace, after = rest.partition("\n}")
    if not _MODULE.search(after) and not re.search(r"^\s*(\}|\w+\.func\b)", after, re.M):
        after = after.partition("\n")[0]
    return "\n" * before.count("\n") + module + brace + after


def _begin_block(region: list[MlirBlock], statement: str) -> list[MlirOp]:
    if not region[0].label and not region[0].ops:
        region.clear()  # the label belongs to the entry block
    label, _, header = statement.rstrip(":").partition("(")
    region.append(MlirBlock(label.strip(), header, []))
    return region[-1].ops


def _op(statement: str, line: int) -> MlirOp:
    head = _HEAD.match(statement)
    if not head:
        raise _unreadable(statement, line)
    results: list[str] = []
    for result in head[1].split(",") if head[1] else ():
        name, _, count = result.strip().partition(":")
        if count and not (count.isdecimal() and len(count) < 9 and int(count) <= MAX_RESULTS):
            raise _unreadable(statement, line)
        results += [f"{name}#{index}" for index in range(int(count))] if count else [name]
    text, location = _split_location(statement[head.end() :])
    if "?" in text and (dynamic := _DYNAMIC.search(text)):
        cause = f"this {head[3]} has a {dynamic[1]} of unknown size, and a kernel's are all fixed"
        raise MetError(cause, line=line, fix=DUMP_AGAIN)
    return MlirOp(head[3], results, values(text), text, line, location)


def _split_location(text: str) -> tuple[str, str]:
    before, found, location = text.rpartition(" loc(")
    if found and text[-1] == ")" and _depth(location) == -1:
        return before, location
    return text, ""


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Each op, alias or brace with its first line, joined up if it was wrapped over several."""
    parts: list[str] = []
    first = depth = 0
    for number, raw in enumerate(text.split("\n"), 1):
        line = _without_comment(raw).strip() if "//" in raw else raw.strip()
        if not line:
            continue
        if parts:
            if parts[-1][-1] == "{":
                continues = bool(_ATTRIBUTE.match(line))  # attributes, not a region
            else:
                continues = depth > 0 or parts[-1][-1] == "=" or not _STARTS.match(line)
            if not continues:
                yield first, " ".join(parts)
                parts = []
        if not parts:
            first, depth = number, 0
            if not _STARTS.match(line):
                raise _unreadable(line, number)
        parts.append(line)
        # A closing line ends brackets that an earlier statement opened.
        depth = max(depth + _depth(line), 0)
    if depth > 0 and parts[-1][-1] != "{":
        raise _truncated(f"the op on line {first}")
    if parts:
        yield first, " ".join(parts)


def _depth(text: str) -> int:
    if '"' in text:
        text = _STRING.sub("", text)
    brackets = text.encode("utf-8", "replace").translate(_AS_ROUND, _NOT_BRACKETS)
    return 2 * brackets.count(b"(") - len(brackets)


def _without_comment(line: str) -> str:
    masked = _STRING.sub(lambda found: "_" * len(found[0]), line)
    return line[: len(masked.partition("//")[0])]


def _unreadable(statement: str, line: int) -> MetError:
    return MetError(
        f"{statement[:40]!r} is not MLIR",
        line=line,
        fix="give a whole Mosaic, LLO or TTGIR dump, from `module` to its closing brace",
    )


def _truncated(what: str) -> MetError:
    return MetError(f"is truncated: it ends inside {what}", fix="dump or copy the file again")


class MlirFunction(Struct, frozen=True):
    name: str
    arguments: dict[str, str]  # by name: its type and attributes, as text
    blocks: list[MlirBlock]
    op: MlirOp


def functions(module: MlirModule) -> dict[str, MlirFunction]:
    """A module's functions by name, the kernel first. It may be in custom or generic form."""
    found = [_function(op) for op in _function_ops(module.ops)]
    if not found:
        raise MetError("holds no function", fix="give a Mosaic, LLO or TTGIR dump of one kernel")
    found.sort(key=lambda each: each.op.text.lstrip().startswith("private"))
    by_name = {each.name: each for each in found}
    if len(by_name) < len(found):
        raise _several_dumps()
    return by_name


def _several_dumps(line: int | None = None) -> MetError:
    return MetError("holds more than one dump", line=line, fix="keep one module in the file")


def _function_ops(ops: list[MlirOp]) -> list[MlirOp]:
    modules = [op for op in ops if op.name in ("module", "builtin.module") and op.regions]
    if len(modules) > 1:
        raise _several_dumps(modules[1].line)
    if modules:
        return _function_ops(modules[0].regions[0][0].ops)
    return [op for op in ops if op.name.endswith(".func") and op.regions]


def _function(op: MlirOp) -> MlirFunction:
    blocks = op.regions[0]
    name = re.search(r'sym_name = "([^"]*)"', op.text) or re.search(r'@"?([^"(]*)', op.text)
    header = blocks[0].header or re.split(r"\)\s+(?:attributes|->)", op.text)[0]
    pieces = _ARGUMENT.split(header)
    arguments = dict(zip(pieces[1::2], pieces[2::2], strict=True))
    return MlirFunction(name[1] if name else "kernel", arguments, blocks, op)
