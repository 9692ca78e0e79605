"""Check merged entries, and turn them into an `Engine`."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from pathlib import Path
from typing import Annotated, TypeVar

from msgspec import Meta, Struct, field, structs

from met.engines.conditions import Condition, Conditions, parse_conditions
from met.engines.defaults import EngineDefaults, SchedulerPolicy, TieredDefaults
from met.engines.documents import Layer, Table, merge
from met.engines.facts import DEVICE_FACTS, SCHEME_FACTS
from met.engines.options import Launch
from met.engines.query import Choice
from met.engines.refusals import parse_refusal
from met.engines.rules import Engine, Family, Flag, Gate, Place, Route, Rule
from met.errors import MetError
from met.files import convert, line_of
from met.formats import Execution, parse_format
from met.hardware.device import Count
from met.tree import overlay

T = TypeVar("T")
Names = str | tuple[str, ...]
Text = Annotated[str, Meta(min_length=1)]


class _Outcome(Struct, kw_only=True, forbid_unknown_fields=True):
    kernel: Text
    why: Text
    execution: Execution = "native"
    activation_format: str = ""  # By default, the scheme's own, or the model's type if weight-only.
    n_multiple: Count = 1
    k_multiple: Count = 1
    block_tokens: Annotated[int, Meta(ge=0)] = 0
    timed_as: Names = ()
    guessed: bool = False
    when: Table = {}

    def __post_init__(self) -> None:
        _require_one_line(self, "id", "kernel", "why")


class _Rule(_Outcome, kw_only=True, forbid_unknown_fields=True):
    id: Text
    op: Names
    vendor: Names = ()
    family: Names = ()
    scope: Table = field(default_factory=dict, name="for")
    needs: Names = ()
    unless: Table | list[Table] = []
    backend: Names = ()
    opt_in: bool = False
    then: list[Table] = []
    source: str = ""
    symbol: str = ""
    guard: str = ""


class _Gate(Struct, kw_only=True, forbid_unknown_fields=True):
    id: Text
    op: Names
    why: Text
    vendor: Names = ()
    family: Names = ()
    when: Table = {}
    guessed: bool = False

    def __post_init__(self) -> None:
        _require_one_line(self, "id", "why")


class _Family(Struct, forbid_unknown_fields=True):
    id: Text
    when: Table


@lru_cache(maxsize=32)
def parse_engine(name: str, layers: tuple[Layer, ...]) -> Engine:
    def each(kind: str, build: Callable[[Place, Table], T]) -> tuple[T, ...]:
        built = []
        for place, entry in merge(layers, kind):
            try:
                built.append(build(place, entry))
            except MetError as error:
                raise place.error(error.field, error.cause, error.fix) from None
        return tuple(built)

    timings = [layer[-1].header.timings for layer in layers if layer[-1].header.timings]
    rules = each("rule", _rule)
    server, base = _section(layers, "server", EngineDefaults)
    return Engine(
        name=name,
        timings=timings[-1] if timings else name.partition("@")[0],
        families=each("family", _family),
        gates=each("gate", _gate),
        rules=rules,
        routes=each("route", lambda place, entry: convert(entry, Route, place.file)),
        flags=_flags(each("flag", lambda place, entry: convert(entry, Flag, place.file)), rules),
        refusals=each("refusal", lambda place, entry: parse_refusal(entry, place.file)),
        server=TieredDefaults(base, each("tier", lambda place, entry: _tier(place, entry, server))),
        scheduler=_section(layers, "scheduler", SchedulerPolicy)[1],
        launch=_section(layers, "launch", Launch)[1],
    )


def backend_name(text: str) -> str:
    """vLLM reads a backend's name in any letter case, with `-` or `_`."""
    return text.strip().lower().replace("-", "_")


def _rule(place: Place, table: Table) -> Rule:
    entry = convert(table, _Rule, place.file)
    if entry.source and not Path(entry.source).is_file():
        cause = f"there is no file {entry.source}"
        raise MetError(cause, field="source", fix="give a path from this file's folder")
    if bool(entry.source) != bool(entry.symbol):
        missing = "symbol" if entry.source else "source"
        raise MetError("is missing", field=missing, fix="give `source` and `symbol` together")
    if entry.opt_in and not entry.backend:
        raise MetError("is missing", field="backend", fix="name the flag value that opts in")
    cases = [convert(_given(entry) | case, _Outcome, place.file, "then") for case in entry.then]
    needs = (Condition("instruction", tuple(each.split("|"))) for each in _names(entry.needs))
    unless = entry.unless if isinstance(entry.unless, list) else [entry.unless]
    return Rule(
        id=entry.id,
        place=place,
        scope=_subject(entry) + parse_conditions(entry.scope, "for"),
        when=(*needs, *parse_conditions(entry.when, "when")),
        unless=tuple(filter(None, (parse_conditions(each, "unless") for each in unless))),
        backends=tuple(map(backend_name, _names(entry.backend))),
        opt_in=entry.opt_in,
        outcome=_outcome(entry.id, entry),
        cases=tuple(
            (parse_conditions(case.when, "then.when"), _outcome(entry.id, case)) for case in cases
        ),
        source=Path(entry.source) if entry.source else None,
        symbol=entry.symbol,
        guard=entry.guard,
    )


def _given(entry: _Outcome) -> Table:
    return {key: getattr(entry, key) for key in _Outcome.__struct_fields__ if key != "when"}


def _outcome(rule: str, entry: _Outcome) -> Choice:
    fields: Table = _given(entry) | {"timed_as": _names(entry.timed_as)}
    if entry.activation_format:
        fields["activation_format"] = str(parse_format(entry.activation_format))
    return Choice(rule=rule, **fields)


def _gate(place: Place, table: Table) -> Gate:
    entry = convert(table, _Gate, place.file)
    when = _subject(entry) + parse_conditions(entry.when, "when")
    return Gate(entry.id, place, when, entry.why, entry.guessed)


def _family(place: Place, table: Table) -> Family:
    entry = convert(table, _Family, place.file)
    allowed = [fact for fact in SCHEME_FACTS if fact != "family"]
    return Family(entry.id, place, parse_conditions(entry.when, "when", allowed))


def _subject(entry: _Rule | _Gate) -> Conditions:
    named = {"vendor": entry.vendor or "*", "op": entry.op, "family": entry.family or "*"}
    table = {fact: one if isinstance(one, str) else list(one) for fact, one in named.items()}
    return parse_conditions(table, "")


def _flags(flags: Sequence[Flag], rules: Sequence[Rule]) -> dict[str, Flag]:
    by_op: dict[str, Flag] = {}
    for flag in reversed(flags):
        names = set(map(backend_name, flag.names))
        for rule in rules:
            ops = [each for each in rule.scope if each.fact == "op"]
            if any(all(each.holds(op) for each in ops) for op in flag.ops):
                names.update(name for name in rule.backends if name != "*")
        by_op |= dict.fromkeys(flag.ops, structs.replace(flag, names=tuple(sorted(names))))
    return by_op


def _section(layers: tuple[Layer, ...], key: str, record: type[T]) -> tuple[Table, T]:
    """One table of the header, with each file's keys laid over those of the files before it."""
    documents = [file for layer in layers for file in layer if getattr(file.header, key)]
    if key == "server" and not documents:
        fix = 'add `extends = "vllm"`, or a [server] table'
        raise MetError("is missing", file=layers[0][-1].path, field=key, fix=fix)
    table: Table = reduce(overlay, (getattr(file.header, key) for file in documents), {})
    path = (documents or layers[-1])[-1].path
    try:
        return table, convert(table, record, path, key)
    except MetError as error:
        raise error.at(file=path, line=line_of(path, f"[{key}")) from None


def _tier(place: Place, table: Table, server: Table) -> tuple[Conditions, EngineDefaults]:
    when = convert(table.get("when", {}), Table, place.file, "when")
    changes = {key: value for key, value in table.items() if key not in ("id", "when")}
    conditions = parse_conditions(when, "when", [*DEVICE_FACTS, "tp"])
    return conditions, convert(overlay(server, changes), EngineDefaults, place.file)


def _require_one_line(entry: Struct, *keys: str) -> None:
    """These texts are printed inside tables, which a line break or an escape would spoil."""
    for key in keys:
        if re.search(r"[\x00-\x1f\x7f]", getattr(entry, key, "")):
            cause = "holds a line break or a control character"
            raise MetError(cause, field=key, fix="keep it on one line")


def _names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names
