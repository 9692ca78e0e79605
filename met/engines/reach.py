"""Find the rules that no query can reach on any device.

Each condition tests one fact, so a rule matches a box: a set of values for each fact. A rule is
reachable if its box is not covered by those of the gates and the rules before it. A fact's values
are sampled from the constants that the conditions name, with their neighbours.
"""

import re
from bisect import bisect, bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial, reduce
from math import lcm
from operator import or_
from pathlib import Path
from typing import Any

from msgspec import Struct

from met.engines.conditions import Condition, Conditions
from met.engines.facts import CHOICES, FACTS, Facts, Value, device_facts
from met.engines.load import load_engine
from met.engines.rules import Engine, Rule
from met.engines.targets import Target
from met.hardware.registry import Registry
from met.tree import Tree

Box = dict[str, frozenset[Value]]
Allowed = Callable[[Condition], frozenset[Value]]  # The samples for which a condition holds.
_FEW_VALUES = 64


class Unreachable(Struct, frozen=True):
    rule: str
    file: Path
    line: int | None
    reason: str


class _Region(Struct, frozen=True):
    """A box, less some holes."""

    id: str
    box: Box
    holes: tuple[Box, ...] = ()


def check_rules(
    tree: Tree, registry: Registry, engine: str, target: Target | None = None
) -> list[Unreachable]:
    """The engine's rules that cannot win; with a target, that target's own, on its classes."""
    loaded = load_engine(tree, registry, engine, target)
    samples = _samples(loaded)
    files = {each.path for layer in target.layers for each in layer} if target else None
    left = {rule.id: rule for rule in loaded.rules if files is None or rule.place.file in files}
    shadows: dict[str, str] = {}
    gates = [gate.id for gate in loaded.gates]
    allowed = cache(partial(_allowed, {fact: sorted(values) for fact, values in samples.items()}))
    for device in registry.devices.values():
        device_class = registry.classes.get(device.class_id)
        if not left or device_class is None:
            continue
        if target and target.class_id not in device_class.chain:
            continue
        space = _Space(loaded, samples, allowed, device_facts(device, device_class))
        earlier = _Index()
        for gate in loaded.gates:
            if region := space.region(gate.id, gate.when):
                earlier.add(region)
        for rule in loaded.rules:
            region = None if rule.guard in device_class.macros else space.of_rule(rule)
            if region is None:
                continue
            if rule.id in left:
                near = earlier.near(region)
                if space.escapes(region, near):
                    del left[rule.id]
                # A rule that shadows it says more than a gate that closes a whole device.
                elif shadows.get(rule.id) in (None, *gates) and space.escapes(region, []):
                    shadows[rule.id] = space.last_needed(region, near).id
            earlier.add(region)
    return [
        Unreachable(
            name,
            rule.place.file,
            rule.place.line,
            f"is shadowed by {shadows[name]}" if name in shadows else "matches on no device",
        )
        for name, rule in left.items()
    ]


class _Index:
    """Regions in order, found by the few values that they allow so that no search reads all."""

    def __init__(self) -> None:
        self._regions: list[_Region] = []
        # These are sets of positions, as the bits of an integer.
        self._narrow: defaultdict[str, int] = defaultdict(int)
        self._allowing: defaultdict[tuple[str, Value], int] = defaultdict(int)

    def add(self, region: _Region) -> None:
        bit = 1 << len(self._regions)
        self._regions.append(region)
        for fact, values in region.box.items():
            if len(values) <= _FEW_VALUES:
                self._narrow[fact] |= bit
                for value in values:
                    self._allowing[fact, value] |= bit

    def near(self, region: _Region) -> list[_Region]:
        """Every region that overlaps this one, and perhaps some that do not."""
        found = (1 << len(self._regions)) - 1
        for fact, values in region.box.items():
            if len(values) <= _FEW_VALUES:
                found &= reduce(
                    or_, (self._allowing[fact, one] for one in values), ~self._narrow[fact]
                )
        return [self._regions[bit.start()] for bit in re.finditer("1", f"{found:b}"[::-1])]


class _Space:
    """Every query on one device."""

    def __init__(self, engine: Engine, samples: Box, allowed: Allowed, facts: Facts) -> None:
        self.samples, self.allowed, self.facts = samples, allowed, facts
        regions = (self.region(family.id, family.when) for family in engine.families)
        self.families = list(filter(None, regions))

    def box(self, conditions: Conditions) -> Box | None:
        box: Box = {}
        for test in conditions:
            if test.fact not in self.facts:
                values = self.allowed(test)
                box[test.fact] = box[test.fact] & values if test.fact in box else values
            elif not test.holds(self.facts[test.fact]):
                return None
        return box if all(box.values()) else None

    def region(
        self, name: str, conditions: Conditions, unless: Sequence[Conditions] = ()
    ) -> _Region | None:
        box = self.box(conditions)
        holes = tuple(hole for hole in map(self.box, unless) if hole is not None)
        return None if box is None else _Region(name, box, holes)

    def of_rule(self, rule: Rule) -> _Region | None:
        allowed = rule.backends if rule.opt_in else ("", *rule.backends)
        conditions = (*rule.scope, *rule.when, Condition("forced", allowed))
        return self.region(rule.id, conditions, rule.unless)

    def escapes(self, region: _Region, earlier: Sequence[_Region]) -> bool:
        """Whether some query lies in the region and in none of the earlier ones."""
        holes = [_Region("", hole) for hole in region.holes]
        start = self.samples | region.box
        for index, family in enumerate([*self.families, _Region("", {})]):
            box = _meet(start, family.box | {"family": frozenset([family.id])})
            if box and _uncovered(box, [*holes, *self.families[:index], *earlier]):
                return True
        return False

    def last_needed(self, region: _Region, covering: Sequence[_Region]) -> _Region:
        """The one that completes the cover, when they are laid on in order."""
        counts = range(len(covering) + 1)
        return covering[
            bisect(counts, False, key=lambda n: not self.escapes(region, covering[:n])) - 1
        ]


def _allowed(ordered: Mapping[str, list[Any]], condition: Condition) -> frozenset[Value]:
    values = ordered[condition.fact]
    if condition.one_of and FACTS[condition.fact][0] is int:
        values = [one for one in condition.one_of if int(one) >= values[0]]
    elif condition.max is not None:
        values = values[bisect_left(values, condition.min or 0) : bisect(values, condition.max)]
    return frozenset(filter(condition.holds, values))


def _uncovered(start: Box, regions: Sequence[_Region]) -> bool:
    stack = [(start, 0)]
    while stack:
        box, index = stack.pop()
        while index < len(regions) and _meet(box, regions[index].box) is None:
            index += 1
        if index == len(regions):
            return True
        stack += ((piece, index + 1) for piece in _outside(box, regions[index]))
    return False


def _outside(box: Box, region: _Region) -> Iterator[Box]:
    for fact, values in region.box.items():
        if rest := box[fact] - values:
            yield box | {fact: rest}
        box = box | {fact: box[fact] & values}
    yield from filter(None, (_meet(box, hole) for hole in region.holes))


def _meet(box: Box, other: Box) -> Box | None:
    if any(box[fact].isdisjoint(values) for fact, values in other.items()):
        return None
    return box | {fact: box[fact] & values for fact, values in other.items()}


def _samples(engine: Engine) -> Box:
    groups = [each.when for each in engine.gates] + [each.when for each in engine.families]
    for rule in engine.rules:
        groups += [rule.scope, rule.when, *rule.unless, (Condition("forced", rule.backends),)]
    by_fact: dict[str, list[Condition]] = {fact: [] for fact in FACTS}
    for condition in {each for group in groups for each in group}:
        by_fact[condition.fact].append(condition)
    samples = {fact: _values(fact, conditions) for fact, conditions in by_fact.items()}
    samples["family"] |= {each.id for each in engine.families}
    return samples


def _values(fact: str, conditions: list[Condition]) -> frozenset[Value]:
    if fact in CHOICES:
        return frozenset(CHOICES[fact])
    if FACTS[fact][0] is bool:
        return frozenset([False, True])
    named = {value for each in conditions for value in (*(each.one_of or ()), *each.none_of)}
    if FACTS[fact][0] is str:
        return frozenset(["", "other", *(str(each).replace("*", "0") for each in named)])
    edges = {0, *map(int, named)}
    edges |= {edge for each in conditions for edge in (each.min, each.max) if edge is not None}
    steps = {1, *(each.multiple_of for each in conditions if each.multiple_of)}
    steps |= {lcm(one, other) for one in steps for other in steps} | {lcm(*steps)}
    near = {(edge // step + by) * step for edge in edges for step in steps for by in (-1, 0, 1, 2)}
    return frozenset(value for value in near if value >= (fact in ("rows", "tp", "dp", "moe_ep")))
