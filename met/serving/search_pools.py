"""Find the best replica that has separate prefill and decode pools."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import ceil, inf

from met.serving.replica import Replica, Trial

_LAYOUTS = 4  # This many of the best layouts for each role are paired.
_RIVALS = 2
_NEGLIGIBLE = 1.08  # A smaller replica is preferred, unless a larger gains this factor.


def best_pools(plain: Sequence[Replica], max_gpus: int, plain_cost: float) -> Trial | None:
    """The cheapest pools of up to `max_gpus` together that hold the targets at the bound."""
    if not (mixes := [mix for mix in _promising(plain, max_gpus) if mix.least_cost(True) < inf]):
        return None
    least = min(mix.least_cost(True) for mix in mixes)
    near = (mix for mix in mixes if mix.least_cost(True) <= _NEGLIGIBLE * least)
    best = min(near, key=lambda mix: mix.gpus).best(True, inf)
    # Bursts need room to spare, so try the mixes that have most of it in a fleet that would win.
    for _ in range(_RIVALS if mixes[0].goal.paced or not best else 0):
        to_beat = min(best.cost, plain_cost) if best else inf
        rival = max(mixes, key=lambda mix: _headroom(mix, to_beat))
        best = rival.best(True, to_beat) or best
        if not (mixes := [mix for mix in mixes if mix is not rival]):
            break
    return best


def _headroom(mix: Replica, to_beat: float) -> float:
    if to_beat == inf:
        return -mix.sketched_overshoot(mix.workers * mix.form.ranks, True)
    return (ceil(to_beat / mix.gpus) - 1) / mix.filled_replicas


def _promising(plain: Sequence[Replica], max_gpus: int) -> Iterator[Replica]:
    halves = [one for one in plain if one.gpus < max_gpus and one.deployment.settings.pp == 1]
    halves = [one for one in halves if not one.doubt]
    for cache in dict.fromkeys(map(_cache_of, halves)):
        alike = [one for one in halves if _cache_of(one) == cache]
        fillers = _leading({one: _prefill_rate(one) for one in alike})
        decoders = _leading({one: _decode_rate(one) for one in alike})
        for prefill, decode in product(fillers, decoders):
            ratio = decoders[decode] / fillers[prefill]
            yield from _mixes(prefill, decode, ratio, max_gpus)


def _cache_of(replica: Replica) -> tuple[str, str]:
    """Pools can pass a cache only if they agree on these."""
    return replica.deployment.settings.engine, replica.deployment.circuit.kv_format


def _leading(rates: dict[Replica, float]) -> dict[Replica, float]:
    """The best layout of each size, for the sizes that serve most for each GPU."""
    by_size: dict[int, Replica] = {}
    for replica in sorted(filter(rates.get, rates), key=lambda each: -rates[each] / each.gpus):
        by_size.setdefault(replica.gpus, replica)
    return {replica: rates[replica] for replica in list(by_size.values())[:_LAYOUTS]}


def _prefill_rate(plain: Replica) -> float:
    """The requests a second of a worker that only prefills, or 0 if one prompt takes too long."""
    form = plain.form
    upper_ms = form.lone_prompt_ns / 1e6 * plain.margins(pools=True)[1]
    return 1e9 / form.packed_prompt_ns if plain.goal.targets.overshoot(None, upper_ms) <= 1 else 0


def _decode_rate(plain: Replica) -> float:
    """The requests a second of a worker that only decodes, at the largest batch that holds."""
    margin = plain.margins(pools=True)[0]
    for clients in reversed(plain.client_counts):
        token_ns = plain.form.decode_ns(clients)
        if plain.goal.targets.overshoot(margin * token_ns / 1e6, None) <= 1:
            return 1e9 * clients / token_ns / plain.form.demand.output_tokens
    return 0


def _mixes(prefill: Replica, decode: Replica, ratio: float, max_gpus: int) -> Iterator[Replica]:
    """`ratio` prefill workers keep one decode worker busy. Spare ones shorten the queue."""
    counts = range(1, (max_gpus - prefill.gpus) // decode.gpus + 1)
    for workers in (count for count in counts if count <= 8 or count.bit_count() <= 2):
        room = (max_gpus - workers * decode.gpus) // prefill.gpus
        needed = ceil(workers * ratio)
        choices = {min(max(each, 1), room) for each in (needed - 1, needed, needed + 1, 2 * needed)}
        for senders in sorted(choices):
            yield Replica(decode.goal, decode.form, prefill.form, workers, senders)
