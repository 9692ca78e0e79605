"""The most requests a second that a service gets through, and the most that hold some targets."""

from collections.abc import Callable
from itertools import chain
from math import fsum

from msgspec.structs import replace

from met.serving.load import MAX_CONCURRENCY, Load
from met.serving.service import Pool, Service
from met.serving.simulator import simulate
from met.serving.traffic import Traffic, TrafficBuilder

_OVERLOAD = 1.25  # There are this many clients for each request that can run.
_FEWEST_CLIENTS, _FEWEST_TRACED = 16, 2000
_WAVES = 4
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
    clients = min(max(int(_OVERLOAD * room * replicas), _FEWEST_CLIENTS), MAX_CONCURRENCY)
    traffic = load.traffic and _sample(load.traffic, max(_WAVES * clients, _FEWEST_TRACED))
    requests = len(traffic) if traffic else _WAVES * clients
    overload = replace(
        load,
        concurrency=clients,
        rate=None,
        traffic=traffic,
        num_requests=requests,
        replicas=replicas,
    )
    run = simulate(service, overload)
    # This is Little's law, over the requests that see neither the start nor the end.
    steady = [index for index in range(clients, requests - clients) if run.end_ns[index]]
    in_flight_s = fsum(run.end_ns[index] - run.sent_ns[index] for index in steady) / 1e9
    # Requests that are rejected take no time, but are part of the rate.
    return (requests - 2 * clients) * clients / (in_flight_s or 1) * load.replicas / replicas


def highest_rate(holds: Callable[[float], bool], peak: float, known: float | None) -> float:
    """Bisect for the highest rate that holds, to 2%. A `known` rate is tried first."""
    low, high = 0.0, peak
    rate = known if known and known < peak else peak / 2
    while high - low > _PRECISION * high and high > _LEAST_SHARE * peak:
        low, high = (rate, high) if holds(rate) else (low, rate)
        rate = (low + high) / 2 if low else high / 4
    return low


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


def _sample(traffic: Traffic, requests: int) -> Traffic:
    """Requests from all over a trace, without their times. Prefixes need the whole, in order."""
    sample, total = TrafficBuilder(), len(traffic)
    if traffic.block_ids:
        requests = max(requests, total)
    for number in range(requests):
        lap, index = divmod(number * max(total // requests, 1), total)
        blocks = traffic.blocks_of(index)
        # A trace that is too short goes round again, as prompts that were not seen before.
        ids = chain([blocks[0] ^ lap << 40], blocks[1:]) if blocks else ()
        sample.add(None, traffic.input_tokens[index], traffic.output_tokens[index], ids)
    return sample.build(traffic.name, traffic.block_tokens)
