"""One engine's rules on one device: which kernel runs an op, and why no earlier one does."""

from collections.abc import Callable
from operator import attrgetter
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from met.engines.conditions import Conditions, first_unmet
from met.engines.defaults import EngineDefaults
from met.engines.facts import Facts, device_facts, fields_behind, query_facts, scheme_facts
from met.engines.parse import backend_name
from met.engines.query import Choice, Loss, Query
from met.engines.rules import Engine, Gate, Rule
from met.errors import MetError, suggest
from met.formats import Scheme, parse_format
from met.hardware.device import Device, DeviceClass


class _Candidate(Struct, frozen=True):
    """A rule, less the conditions that the device and the scheme have already settled."""

    rule: Rule
    scope: Conditions
    when: Conditions
    loss: Loss | None  # This is set if the rule loses whatever the query.


class _Shortlist(Struct, frozen=True):
    facts: Facts
    gates: tuple[tuple[Gate, Conditions], ...]
    candidates: tuple[_Candidate, ...]
    backends: frozenset[str]  # If there are none, no flag governs this format.
    tested: Callable[[Query], object]  # Gives the query's fields that can change the answer.
    answers: dict[object, Choice] = {}


class Catalog:
    def __init__(self, engine: Engine, device: Device, device_class: DeviceClass) -> None:
        self.engine = engine.name
        self.timings = engine.timings  # The engine whose calibration prices this one.
        self.routes = engine.routes
        self.rules, self.refusals = engine.rules, engine.refusals
        self.scheduler, self.launch = engine.scheduler, engine.launch
        self.device = device
        self.device_class = device_class
        self._engine = engine
        self._facts = device_facts(device, device_class)
        self.server = self.server_for(tp=1)
        self._shortlists: dict[tuple[str, Scheme | None], _Shortlist] = {}
        self._scans: dict[Path, dict[str, tuple[bool | None, str]]] = {}

    def server_for(self, tp: int) -> EngineDefaults:
        """SGLang's defaults change with the tensor parallel size; `server` is those for 1."""
        return self._engine.server.on(self._facts, tp)

    def choose(self, query: Query, forced: str | None = None) -> Choice:
        """Load gates, then the first rule that matches. `forced` is a backend flag's value."""
        shortlist = self._shortlist(query.op, query.scheme)
        if (choice := shortlist.answers.get(key := (shortlist.tested(query), forced))) is None:
            choice = shortlist.answers[key] = self._decide(query, forced, shortlist)
        return choice

    def _decide(self, query: Query, forced: str | None, shortlist: _Shortlist) -> Choice:
        backend = self.backend(query.op, forced)
        fell_back = bool(
            backend
            and backend not in shortlist.backends
            and (self._engine.flags[query.op].falls_back or not shortlist.backends)
        )
        backend = "" if fell_back else backend
        facts = shortlist.facts | query_facts(query, backend, fell_back)
        for gate, when in shortlist.gates:
            if not first_unmet(when, facts):
                return _nothing(query, gate.id, gate.why, guessed=gate.guessed)
        losses: list[Loss] = []
        for candidate in shortlist.candidates:
            rule = candidate.rule
            if first_unmet(candidate.scope, facts):
                continue
            if backend and backend not in rule.backends and "*" not in rule.backends:
                reason = f"{self._engine.flags[query.op].id} {backend} rules it out"
            elif candidate.loss:
                losses.append(candidate.loss)
                continue
            elif not (reason := self._objection(candidate, facts)):
                return _chosen(rule, query, facts, tuple(losses))
            losses.append(rule.loss(reason))
        gap = self._gap_in_rules(query, backend)
        why = gap or self._why_nothing(query, backend)
        return _nothing(query, "(none)", why, losses=tuple(losses), guessed=bool(gap))

    def backend(self, op: str, forced: str | None) -> str:
        """Check a backend flag's value. "" means `auto`, or that no flag governs the op."""
        name, flag = backend_name(forced or "auto"), self._engine.flags.get(op)
        if name == "auto" or flag is None:
            return ""
        setting = flag.id.removeprefix("--").replace("-", "_")
        if name not in flag.names and name not in self.launch.choices(setting):
            raise MetError(
                f"{self.engine} has no backend {forced!r}",
                field=flag.id,
                fix=suggest(name, ("auto", *flag.names)),
            )
        return name

    def _objection(self, candidate: _Candidate, facts: Facts) -> str:
        rule = candidate.rule
        if rule.opt_in and not facts["forced"]:
            return f"is picked only when {rule.backends[0]} is forced"
        if unmet := first_unmet(candidate.when, facts):
            return unmet.unmet(facts)
        for excluded in rule.unless:
            if not first_unmet(excluded, facts):
                return f"does not take {' with '.join(map(str, excluded))}"
        return self._compiled_out(rule, rule.source) if rule.source else ""

    def _compiled_out(self, rule: Rule, source: Path) -> str:
        if source not in self._scans:
            # Imported late: only an engine with sources pays for the scanner.
            from met.cuda.scan import scan

            kernels = scan(source, self.device_class).kernels
            self._scans[source] = {
                kernel.name: (kernel.available, kernel.reason) for kernel in kernels
            }
        found = self._scans[source]
        if rule.symbol not in found:
            fix = suggest(rule.symbol, found) if found else "name a source that holds a kernel"
            raise rule.place.error("symbol", f"{source.name} has no kernel {rule.symbol!r}", fix)
        available, reason = found[rule.symbol]
        return f"is compiled out: {reason}" if available is False else ""

    def _shortlist(self, op: str, scheme: Scheme | None) -> _Shortlist:
        if found := self._shortlists.get((op, scheme)):
            return found
        facts = self._facts | scheme_facts(op, scheme)
        families = (one.id for one in self._engine.families if not first_unmet(one.when, facts))
        facts["family"] = next(families, "")

        def settled(conditions: Conditions) -> Conditions:
            return tuple(each for each in conditions if each.fact in facts)

        def possible(conditions: Conditions) -> bool:
            return all(each.holds(facts[each.fact]) for each in conditions if each.fact in facts)

        def pending(conditions: Conditions) -> Conditions:
            return tuple(each for each in conditions if each.fact not in facts)

        def candidate(rule: Rule) -> _Candidate:
            reason = ""
            if unmet := first_unmet(settled(rule.when), facts):
                reason = unmet.unmet(facts)
            elif rule.guard in self.device_class.macros:
                reason = f"is compiled out: {self.device_class.id} defines {rule.guard}"
            loss = rule.loss(reason) if reason else None
            return _Candidate(rule, pending(rule.scope), pending(rule.when), loss)

        rules = [rule for rule in self.rules if possible(rule.scope)]
        gates = [gate for gate in self._engine.gates if possible(gate.when)]
        tests = [gate.when for gate in gates] + [test for rule in rules for test in rule.conditions]
        found = self._shortlists[op, scheme] = _Shortlist(
            facts,
            tuple((gate, pending(gate.when)) for gate in gates),
            tuple(map(candidate, rules)),
            frozenset(name for rule in rules for name in rule.backends),
            attrgetter(*fields_behind({each.fact for test in tests for each in test})),
        )
        return found

    def _gap_in_rules(self, query: Query, backend: str) -> str:
        """Where met has no rules, it cannot say that the engine has no kernel."""
        vendor = self.device_class.vendor
        if not any(
            all(each.holds(vendor) for each in rule.scope if each.fact == "vendor")
            for rule in self.rules
        ):
            return f"{self.engine} has no rules for this class ({self.device_class.id})"
        if backend and not any(
            backend in rule.backends
            and all(each.holds(op) for each in rule.scope if each.fact == "op")
            for rule in self.rules
            for op in self._engine.flags[query.op].ops
        ):
            return f"met has no rules for {self._engine.flags[query.op].id} {backend}"
        return ""

    def _why_nothing(self, query: Query, backend: str) -> str:
        subject = f"{query.scheme.weight} {query.op}" if query.scheme else query.op
        if backend:
            return f"{self._engine.flags[query.op].id} {backend} cannot run this {subject}"
        return f"{self.engine} has no kernel for this {subject} on {self.device_class.arch}"


def _chosen(rule: Rule, query: Query, facts: Facts, losses: tuple[Loss, ...]) -> Choice:
    cases = (case for when, case in rule.cases if not first_unmet(when, facts))
    outcome = next(cases, rule.outcome)
    if outcome.execution == "none":
        return _nothing(query, rule.id, outcome.why, losses=losses, guessed=outcome.guessed)
    declared = query.scheme.activation if query.scheme else query.dtype
    if outcome.execution == "weight_only" and parse_format(declared).quantised:
        declared = query.dtype
    return replace(outcome, activation_format=outcome.activation_format or declared, losses=losses)


def _nothing(
    query: Query, rule: str, why: str, *, losses: tuple[Loss, ...] = (), guessed: bool = False
) -> Choice:
    return Choice(
        kernel=None,
        rule=rule,
        why=why,
        execution="none",
        activation_format=query.dtype,
        losses=losses,
        guessed=guessed,
    )
