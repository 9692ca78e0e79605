"""Add up the static shared memory that a function declares."""

import re
from collections.abc import Callable, Iterator

from met.cuda.expression import Evaluated, Unknown, evaluate
from met.cuda.predefined import TOOLCHAIN

# All the patterns read tokens with a space after each.
_DEFINITIONS = [
    re.compile(pattern)
    for pattern in (
        r"\bconst(?:expr)? (?:[\w:]+ ){1,5}?(?P<name>\w+) = (?P<text>[^;]{1,400}) ;",
        r"\bconstexpr (?:[\w:]+ ){1,5}?(?P<name>\w+) (?P<text>\() ",  # a function, with no value
        r"\busing (?P<name>\w+) = (?P<text>[^;]{1,400}) ;",
        r"\btypedef (?P<text>[^;{]{1,400}) (?P<name>\w+) ;",
        r"\bstruct (?P<name>\w+) (?P<text>\{ [^{}()]{1,4000}\})",
    )
]
_ATTRIBUTES = re.compile(r"\b(?:__align__|alignas|__attribute__) \( (?:[^()]|\([^()]*\))*\) ")
_QUALIFIERS = re.compile(r"\b(?:__shared__|__device__|static|const|volatile|(?:un)?signed|std ::) ")
_DECLARATOR = re.compile(r"(?:^| )(\w+)((?: \[ [^][]* \])*) ?(?:,|$)")
_SCALARS = {name: int(size) for size, names in TOOLCHAIN.type_bytes.items() for name in names}
_MAX_LOOKUPS = 500  # for one declaration, so that definitions which double or recur come to an end

Definitions = dict[str, set[str]]


def definitions(tokens: list[str]) -> Definitions:
    """The text of each constant, alias and plain struct, by name."""
    text, found = _ATTRIBUTES.sub("", " ".join(tokens)), Definitions()
    for match in (match for pattern in _DEFINITIONS for match in pattern.finditer(text)):
        first, *others = re.split(r" , (\w+) = ", match["text"])
        for name, value in [(match["name"], first), *zip(others[::2], others[1::2], strict=True)]:
            found.setdefault(name, set()).add(value)
    return found


class Sizer:
    """Sizes a declaration. `look_up` gives every definition of a name in the nearest scope."""

    def __init__(self, look_up: Callable[[str], set[str]]) -> None:
        self._look_up, self._lookups_left = look_up, _MAX_LOOKUPS

    def variables(self, declaration: str) -> Iterator[tuple[str, Evaluated]]:
        """Each variable's name and bytes."""
        text = _QUALIFIERS.sub("", _ATTRIBUTES.sub("", declaration))
        # The commas of a template's arguments do not separate variables.
        declarators = list(_DECLARATOR.finditer(text, max(text.partition("[")[0].rfind(">"), 0)))
        kind = text[: declarators[0].start()] if declarators else text
        for declarator in declarators:
            extents = re.findall(r"\[ ([^][]*) \]", declarator[2])
            factors = [self._type_bytes(kind), *map(self._value, extents)]
            yield (
                declarator[1],
                evaluate([x for factor in factors for x in ("*", factor)][1:], Unknown),
            )

    def _definition(self, name: str) -> str | None:
        self._lookups_left -= 1
        texts = self._look_up(name) if self._lookups_left > 0 else set()
        return next(iter(texts)) if len(texts) == 1 else None

    def _value(self, expression: str) -> Evaluated:
        def constant(name: str) -> Evaluated:
            text = self._definition(name)
            return self._value(text) if text else Unknown(name)

        tokens: list[str | Evaluated] = []
        for index, part in enumerate(re.split(r"sizeof \( ([^()]*) \)", expression)):
            plain = re.sub(r"\w+ :: ", "", part)
            tokens += [self._type_bytes(part)] if index % 2 else plain.split()
        return evaluate(tokens, constant)

    def _type_bytes(self, kind: str) -> Evaluated:
        kind = _QUALIFIERS.sub("", f"{kind} ").strip() or "int"  # `unsigned` alone is an int
        if kind in _SCALARS or kind.endswith("*"):
            return _SCALARS.get(kind, 8)
        if kind[:-1] in _SCALARS and kind[-1] in "1234":
            return _SCALARS[kind[:-1]] * int(kind[-1])
        text = self._definition(kind)
        if text is None or not text.startswith("{"):
            return self._type_bytes(text) if text else Unknown(kind)
        members = [size for line in text[2:-1].split(" ; ") for _, size in self.variables(line)]
        return evaluate([x for size in members for x in ("+", size)], Unknown)
