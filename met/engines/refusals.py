"""An engine's `[[refusal]]` entries: the conditions under which it will not start."""

from operator import gt
from pathlib import Path
from string import Template
from typing import Any

from msgspec import Struct

from met.engines.conditions import Conditions, first_unmet, parse_conditions
from met.engines.facts import Facts
from met.engines.settings import SETTINGS
from met.engines.start_facts import START_FACTS
from met.errors import MetError, suggest
from met.files import convert
from met.findings import Level

Table = dict[str, Any]


class _Entry(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    id: str  # The part before a dot is the finding's code.
    when: Table = {}
    exceeds: tuple[str, str] | None = None  # The first of these facts is above the second.
    unless: Table | list[Table] = []
    level: Level = "refused"
    text: str  # Here and in `fix`, $name stands for a fact's value.
    fix: str = ""
    setting: str = ""  # Dropping this setting is the last way out.
    mend: list[Table] = []  # Changes to try before that. A $name is a fact, and "" is unset.


class Refusal(Struct, frozen=True):
    entry: _Entry
    when: Conditions
    unless: tuple[Conditions, ...]

    def holds(self, facts: Facts) -> bool:
        if (pair := self.entry.exceeds) and not gt(facts[pair[0]], facts[pair[1]]):
            return False
        excused = (not first_unmet(conditions, facts) for conditions in self.unless)
        return not first_unmet(self.when, facts) and not any(excused)


def parse_refusal(table: Table, path: Path) -> Refusal:
    entry = convert(table, _Entry, path)
    for name in (*filter(None, [entry.setting]), *(key for way in entry.mend for key in way)):
        if name not in SETTINGS:
            raise MetError(f"{name!r} is not a setting", fix=suggest(name, SETTINGS))
    for name in Template(f"{entry.text} {entry.fix} {entry.mend}").get_identifiers():
        if name not in START_FACTS:
            raise MetError(f"${name} is not a fact", field="text", fix=suggest(name, START_FACTS))
    numbers = [name for name, (kind, _) in START_FACTS.items() if kind is int]
    for name in entry.exceeds or ():
        if name not in numbers:
            raise MetError(f"{name} is not a number", field="exceeds", fix=suggest(name, numbers))
    unless = entry.unless if isinstance(entry.unless, list) else [entry.unless]
    return Refusal(
        entry,
        parse_conditions(entry.when, "when", START_FACTS),
        tuple(filter(None, (parse_conditions(one, "unless", START_FACTS) for one in unless))),
    )
