"""Find one device's best replicas. The closed form orders them, and the simulator judges them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import count
from math import inf
from operator import ge

from met.formats import ceil_div
from met.planner.deployment import Deployment
from met.serving.replica import Replica, Trial
from met.serving.search_space import batch_limits, token_budgets

_LEAST_GAIN = 1.02  # A flag that gains less than this is not worth adding to a launch line.


class Shortlist:
    """The replicas of one device. They come in tiers of ever more GPUs, and are planned lazily."""

    def __init__(self, tiers: Iterator[list[Replica]]) -> None:
        self.planned: list[Replica] = []

        def tier(number: int) -> list[Replica] | None:
            replicas = next(tiers, None)
            self.planned += replicas or []
            return replicas

        self._tier = cache(tier)

    def best(self, most: int, to_beat: float, *, with_risky: bool) -> list[Trial]:
        """Up to `most` that hold, and with `with_risky` up to `most` at risk that beat them.

        Where no trusted replica holds, the others are tried at the bound, and then at the estimate.
        """
        found = self._cheapest(most, to_beat, True, trusted=True)
        found = found or self._cheapest(most, to_beat, True, trusted=False)
        if with_risky or not (found or to_beat < inf):
            beaten = min((trial.cost for trial in found), default=to_beat)
            found += self._cheapest(most, beaten, False, trusted=False)
        return found

    def _cheapest(self, most: int, to_beat: float, at_bound: bool, *, trusted: bool) -> list[Trial]:
        kept: list[Trial] = []
        for replica in self._cheapest_first(to_beat, at_bound, trusted):
            if replica.least_cost(at_bound) >= to_beat:
                break
            goal, lone_ms = replica.goal, replica.sketched_ms(1, at_bound)
            if goal.has_run_long and any(all(map(ge, lone_ms, one)) for one in goal.hopeless_ms):
                continue
            trial = replica.best(at_bound, to_beat)
            if (easiest := replica.trials.get(replica.sizes[0])) and not easiest.meets(at_bound):
                goal.hopeless_ms.append(lone_ms)
            if trial:
                kept = sorted([*kept, trial], key=lambda each: each.cost)[:most]
                to_beat = kept[-1].cost if len(kept) == most else to_beat
        return kept

    def _cheapest_first(self, to_beat: float, at_bound: bool, trusted: bool) -> Iterator[Replica]:
        """Once a tier is no cheaper than those before it, later ones are taken to be no cheaper."""

        def cost(replica: Replica) -> float:
            return replica.least_cost(at_bound)

        waiting: list[Replica] = []
        least = inf
        for tier in map(self._tier, count()):
            if tier is None:
                break
            tier = [one for one in tier if one.may_beat(to_beat)]
            tier = [one for one in tier if (one.is_trusted or not trusted) and cost(one) < inf]
            waiting = sorted(waiting + tier, key=cost)
            tier_least = min(map(cost, tier), default=inf)
            while least <= tier_least < inf and waiting and cost(waiting[0]) <= tier_least:
                yield waiting.pop(0)
            least = min(least, tier_least)
        yield from waiting


def nearest_miss(replicas: Sequence[Replica]) -> Trial | None:
    """The run that came nearest to the targets. The quickest replicas get their easiest load."""
    for replica in sorted(replicas, key=lambda each: each.sketched_overshoot(1, False))[:3]:
        replica.trial(replica.sizes[0])
    trials = [trial for replica in replicas for trial in replica.trials.values()]
    trials.sort(key=lambda trial: trial.overshoot)
    return next((trial for trial in trials if trial.estimate.runs), None)


def tuned(
    leader: Trial, fixed: Iterable[str], changed: Callable[[Deployment, str, int], Replica | None]
) -> Trial:
    """Vary the token budget, and then the batch limit. Keep what holds a harder load."""
    axes = {"max_num_batched_tokens": token_budgets, "max_num_seqs": batch_limits}
    for name in (name for name in axes if name not in fixed):
        deployment, paced = leader.replica.deployment, leader.replica.goal.paced
        ranks = leader.replica.form.ranks * (leader.size if paced else 1)
        for value in axes[name](deployment, ceil_div(leader.estimate.running, ranks)):
            if not (replica := changed(deployment, name, value)):
                continue
            sizes, to_beat = replica.sizes, inf
            if leader.meets(True):
                sizes = [size for size in sizes if paced or size > leader.size]
                to_beat = leader.cost if paced else leader.cost / _LEAST_GAIN
            if sizes and replica.least_cost(True) < to_beat:
                trial = replica.best(True, to_beat, sizes)
                leader = trial if trial and (leader.risk or not trial.risk) else leader
    return leader
