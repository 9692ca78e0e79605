"""A test of one fact: how a rule file spells it, whether it holds, and why not in words."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct

from met.engines.facts import CHOICES, FACTS, Facts, Value
from met.engines.start_facts import START_FACTS
from met.errors import MetError, suggest
from met.formats import parse_format

_KINDS = {bool: "true or false", int: "a whole number", str: "text"}
_EVERY_FACT = START_FACTS | FACTS
_BOUNDS = ("min", "max", "multiple_of")


class Condition(Struct, frozen=True):
    fact: str
    one_of: tuple[Value, ...] | None = None  # A text may hold the wildcard `*`.
    none_of: tuple[Value, ...] = ()
    min: int | None = None
    max: int | None = None
    multiple_of: int | None = None

    def holds(self, value: Value | frozenset[str]) -> bool:
        if self.one_of is not None and not _among(value, self.one_of):
            return False
        if self.none_of and _among(value, self.none_of):
            return False
        return not isinstance(value, int) or (
            (self.min is None or value >= self.min)
            and (self.max is None or value <= self.max)
            and (self.multiple_of is None or value % self.multiple_of == 0)
        )

    def __str__(self) -> str:
        kind, label = _EVERY_FACT[self.fact]
        if kind is bool:
            return label if self.holds(True) else f"no {label.removeprefix('a ')}"
        parts = [_listed(self.one_of)] if self.one_of else []
        if self.none_of:
            parts.append(f"other than {_listed(self.none_of)}")
        if self.min is not None and self.max is not None:
            parts.append(f"{self.min} to {self.max}")
        elif self.min is not None:
            parts.append(f"at least {self.min}")
        elif self.max is not None:
            parts.append(f"at most {self.max}")
        if self.multiple_of:
            parts.append(f"a multiple of {self.multiple_of}")
        return f"{label} {' and '.join(parts)}"

    def unmet(self, facts: Facts) -> str:
        """Why the condition does not hold, with the value that it met."""
        value = facts[self.fact]
        if self.fact == "instruction" and self.one_of and not self.none_of:
            return f"needs {_listed(self.one_of)}, which {facts['arch']} lacks"
        if isinstance(value, bool | frozenset) or value == "":
            return f"needs {self}"
        return f"needs {self}; here it is {value}"


Conditions = tuple[Condition, ...]


def first_unmet(conditions: Iterable[Condition], facts: Facts) -> Condition | None:
    for condition in conditions:
        if not condition.holds(facts[condition.fact]):
            return condition
    return None


def parse_conditions(
    table: Mapping[str, Any], where: str, allowed: Iterable[str] = FACTS
) -> Conditions:
    """Read `fact = value`, `fact = [values]` or `fact = { not, min, max, multiple_of }`."""
    conditions = []
    for fact, test in table.items():
        field = f"{where}.{fact}".lstrip(".")
        if fact not in allowed:
            raise MetError("is not a fact to test here", field=field, fix=suggest(fact, allowed))
        # "*" holds for anything, which lets an overlay lift a condition.
        if test != "*":
            conditions.append(_parse(fact, test, field))
    return tuple(conditions)


def _parse(fact: str, test: Any, field: str) -> Condition:
    if not isinstance(test, dict):
        return Condition(fact, _values(fact, test, field))
    keys = ("not", *_BOUNDS) if _EVERY_FACT[fact][0] is int else ("not",)
    for key, value in test.items():
        if key not in keys:
            raise MetError("is not a test", field=f"{field}.{key}", fix=suggest(key, keys))
        least = int(key == "multiple_of")
        if key in _BOUNDS and (type(value) is not int or value < least):
            fix = f"give a whole number, {least} or more"
            raise MetError(f"is {value!r}", field=f"{field}.{key}", fix=fix)
    none_of = _values(fact, test["not"], field) if "not" in test else ()
    return Condition(fact, None, none_of, *(test.get(key) for key in _BOUNDS))


def _values(fact: str, given: Any, field: str) -> tuple[Value, ...]:
    values = given if isinstance(given, list) else [given]
    kind = _EVERY_FACT[fact][0]
    if not values or any(type(each) is not kind for each in values):
        raise MetError(f"is {given!r}", field=field, fix=f"give {_KINDS[kind]}")
    return tuple(_text(fact, each, field) if kind is str else each for each in values)


def _text(fact: str, text: str, field: str) -> str:
    if "*" in text:
        return text
    if fact in ("weight", "input"):
        try:
            return str(parse_format(text))
        except MetError as error:
            raise MetError(error.cause, field=field, fix=error.fix) from None
    if fact in CHOICES and text not in CHOICES[fact]:
        raise MetError(f"there is no {text!r}", field=field, fix=suggest(text, CHOICES[fact]))
    return text


def _among(value: Value | frozenset[str], wanted: tuple[Value, ...]) -> bool:
    if isinstance(value, frozenset):
        return any(_among(member, wanted) for member in value)
    if value in wanted:
        return True
    return isinstance(value, str) and any(
        isinstance(each, str) and "*" in each and fnmatchcase(value, each) for each in wanted
    )


def _listed(values: tuple[Value, ...]) -> str:
    *most, last = (str(each) or "unset" for each in values)
    return f"{', '.join(most)} or {last}" if most else last
