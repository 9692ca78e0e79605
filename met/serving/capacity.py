"""The most requests a second that a service gets through, and the most that hold some targets."""

from collections.abc import Callable

from msgspec.structs import replace

from met.formats import ceil_div
from met.serving.load import Load
from met.serving.service import Pool, Service
from met.serving.simulator import longest_tokens, midstream_ends_ns
from met.serving.traffic import Traffic, TrafficBuilder

_FEWEST_TIMED, _FEWEST_TRACED = 100, 2000
_BELOW = 0.97  # This was chosen to be a little coarser than the bisection.
_PRECISION = 0.02
_LEAST_SHARE = 1 / 256  # Targets that fail at this share of the peak rate hold at no rate.


def peak_requests_per_s(service: Service, load: Load) -> float:
    """The rate at which requests end while others always wait. Past it, the queue only grows."""
    # Replicas differ only where a router sorts prefixes among them.
    replicas = load.replicas if load.router == "prefix-aware" else 1
    room = _most_running(service.pool, load)
    if service.prefill:
        step_prompts = 1 + service.prefill.max_num_batched_tokens // load.prefill_tokens
        room += 2 * step_prompts * service.prefill.workers * service.prefill.ranks
    room *= replicas
    # The first requests to end are not typical. That lasts longer where lengths vary widely, or
    # where a prefill pool sets the pace.
    early = 2 * room if load.traffic or service.prefill else 5 * room // 4
    ends = early + room * ceil_div(_FEWEST_TRACED if load.traffic else _FEWEST_TIMED, room)
    requests, traffic, served_share = ends + 2 * room, load.traffic, 1.0
    if traffic:
        traffic, served_share = _sample(traffic, requests, longest_tokens(service))
        requests, ends = len(traffic), len(traffic) - 2 * room
    at_once = replace(load, concurrency=0, rate=None, traffic=traffic, replicas=replicas)
    ends_ns = midstream_ends_ns(service, replace(at_once, num_requests=requests), room, ends)
    # Fewer end if the cache cannot hold the longest requests.
    ends_ns = ends_ns[early * len(ends_ns) // ends :] or [0.0]
    rate = (len(ends_ns) - 1) * 1e9 / (ends_ns[-1] - ends_ns[0] or ends_ns[-1] or 1)
    return rate / served_share * load.replicas / replicas


def highest_rate(holds: Callable[[float], bool], peak: float, known: float | None) -> float:
    """Bisect for the highest rate that holds, to 2%. A `known` rate is tried first."""
    low, high = 0.0, peak
    rate = known if known and known < peak else peak / 2
    while high - low > _PRECISION * high and high > _LEAST_SHARE * peak:
        low, high = (rate, high) if holds(rate) else (low, rate)
        rate = (low + high) / 2 if low else high / 4
    # A percentile jitters as the rate changes, so a rate counts only if one just below holds too.
    held = True
    while low > _LEAST_SHARE * peak and not ((holds_below := holds(_BELOW * low)) and held):
        low, held = _BELOW * low, holds_below
    return low if held else 0.0


def _most_running(pool: Pool, load: Load) -> int:
    """About how many requests a replica's pool can run at once."""
    shared_tokens = load.prefix_tokens if pool.cache.keeps_prefixes else 0
    own_bytes = pool.cache.request_bytes(load.input_tokens + load.output_tokens // 2)
    own_bytes -= shared_tokens // pool.cache.block_tokens * pool.cache.block_bytes
    # A request is in the batch for a step of each output token, and its prompt needs rows too.
    budget_rows = pool.max_num_batched_tokens * pool.stages
    fed = budget_rows * (load.output_tokens + 2) // (load.output_tokens + load.prefill_tokens)
    cached = pool.cache.total_bytes // max(own_bytes, 1)
    return pool.workers * pool.ranks * (1 + min(cached, pool.max_num_seqs, fed))


def _sample(traffic: Traffic, requests: int, context_tokens: int) -> tuple[Traffic, float]:
    """Requests from all over a trace, without their times, and the share that is not rejected."""
    lengths = map(int.__add__, traffic.input_tokens, traffic.output_tokens)
    served = [index for index, tokens in enumerate(lengths) if tokens <= context_tokens]
    if traffic.block_ids:  # Prefixes hit only if every request is there, in its order.
        requests = max(requests, len(served))
    sample = TrafficBuilder()
    for number in range(requests):
        lap, place = divmod(number * max(len(served), requests) // requests, len(served))
        index = served[place]
        # A trace that is too short goes round again, as prompts that were not seen before.
        ids = [block ^ lap << 40 for block in traffic.blocks_of(index)]
        sample.add(None, traffic.input_tokens[index], traffic.output_tokens[index], ids)
    return sample.build(traffic.name, traffic.block_tokens), len(served) / len(traffic)
