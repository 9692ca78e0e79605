"""An engine's rules, load gates, format families and runtime routes, as records."""

from pathlib import Path

from msgspec import Struct

from met.engines.conditions import Conditions
from met.engines.defaults import SchedulerPolicy, TieredDefaults
from met.engines.options import Launch
from met.engines.query import Choice, Loss
from met.engines.refusals import Refusal
from met.errors import MetError
from met.files import line_of
from met.formats import Mode


class Place(Struct, frozen=True):
    """Where an entry was last set."""

    file: Path
    kind: str
    id: str

    @property
    def line(self) -> int | None:
        lines = (line_of(self.file, each) for each in (f'id = "{self.id}"', f'"{self.id}"'))
        return next(filter(None, lines), None)

    def error(self, key: str | None, cause: str, fix: str) -> MetError:
        field = f"{self.kind} {self.id}" + (f".{key}" if key else "")
        return MetError(cause, fix=fix, file=self.file, line=self.line, field=field)


class Rule(Struct, frozen=True, kw_only=True):
    id: str
    place: Place
    scope: Conditions  # Outside these, the rule is not about the query and loses in silence.
    when: Conditions
    unless: tuple[Conditions, ...]
    backends: tuple[str, ...]  # The values of a backend flag that keep it; "*" is any.
    opt_in: bool  # Only a backend flag picks it.
    outcome: Choice  # With the execution `none`, the engine picks this kernel and then raises.
    cases: tuple[tuple[Conditions, Choice], ...]  # The first that holds replaces `outcome`.
    source: Path | None
    symbol: str
    guard: str

    @property
    def conditions(self) -> tuple[Conditions, ...]:
        return (self.scope, self.when, *self.unless, *(when for when, _ in self.cases))

    def loss(self, reason: str) -> Loss:
        return Loss(self.id, self.outcome.kernel or "", reason)


class Gate(Struct, frozen=True):
    """The engine refuses to load an op for which every condition holds."""

    id: str
    place: Place
    when: Conditions
    why: str
    guessed: bool


class Family(Struct, frozen=True):
    """A name for the schemes that share one list of kernels. The first match names a scheme."""

    id: str
    place: Place
    when: Conditions


class Route(Struct, frozen=True, forbid_unknown_fields=True):
    """A condition, known only at run time, that sends a step to another arm."""

    id: str
    why: str
    ops: tuple[str, ...] = ()  # With none, it touches every op.
    modes: tuple[Mode, ...] = ()
    eager: bool = False  # The arm runs without a captured graph.

    def touches(self, op: str, mode: Mode) -> bool:
        return (not self.ops or op in self.ops) and (not self.modes or mode in self.modes)


class Flag(Struct, frozen=True, forbid_unknown_fields=True):
    """A command-line flag that forces a backend."""

    id: str
    ops: tuple[str, ...]
    names: tuple[str, ...] = ()  # It also takes each `backend` of its ops' rules.
    falls_back: bool = False  # A format that the backend has no rule for is chosen as by `auto`.


class Engine(Struct, frozen=True, kw_only=True):
    """All of an engine's files merged, for no device in particular."""

    name: str
    timings: str
    families: tuple[Family, ...]
    gates: tuple[Gate, ...]
    rules: tuple[Rule, ...]
    routes: tuple[Route, ...]
    flags: dict[str, Flag]  # The flag of each op, with every name that it takes.
    refusals: tuple[Refusal, ...]
    server: TieredDefaults
    scheduler: SchedulerPolicy
    launch: Launch
