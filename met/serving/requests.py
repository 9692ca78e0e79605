"""The requests that a load sends, made one at a time so that a long run stays small."""

from array import array
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, count, cycle, islice, repeat
from random import Random

from msgspec import Struct

from met.serving.load import Load
from met.serving.traffic import Traffic
from met.serving.variates import gamma

# A part of a prompt that others may share: what names its text, and the token where it ends.
Segment = tuple[Hashable, int]


class Request(Struct, eq=False):
    """One request on its way through a service. Times are nanoseconds from the run's start."""

    index: int
    input_tokens: int
    output_tokens: int
    segments: Sequence[Segment] = ()
    prefilled: bool = False  # Its prompt's cache was computed elsewhere.
    made_tokens: int = 0  # It had this many output tokens when it last joined the queue.
    computed_tokens: int = 0  # While it decodes, its `DecodeBatch` counts these instead.
    token_ns: float = 0.0  # A preempted request got its last token at this time.


def requests_of(load: Load, requests: int) -> Iterator[Request]:
    if load.traffic:
        traffic, block_tokens = load.traffic, load.traffic.block_tokens
        rows = zip(range(requests), traffic.input_tokens, traffic.output_tokens, strict=False)
        for index, inputs, outputs in rows:
            segments = _hashed_segments(traffic, index) if block_tokens else ()
            yield Request(index, inputs, outputs, segments, load.decode_only)
        return
    own_tokens = _lengths(load.input_tokens - load.fixed_tokens, load, "inputs")
    if load.distinct_prompts:
        own_tokens = cycle(islice(own_tokens, load.distinct_prompts))
    replies = _lengths(load.output_tokens, load, "outputs")
    for index, own, outputs in zip(range(requests), own_tokens, replies, strict=False):
        prompt = index % (load.distinct_prompts or requests)
        inputs, shared = load.fixed_tokens + own, []
        if load.prefix_tokens:
            shared.append((prompt % load.prefix_groups, load.prefix_tokens))
        if load.distinct_prompts:
            shared.append((prompt, inputs))
        yield Request(index, inputs, outputs, shared, load.decode_only)


def arrivals_ns(load: Load, requests: int) -> Iterator[float]:
    """When each request is due. As in the benchmark, gaps are scaled to give exactly the rate."""
    traffic = load.traffic
    if traffic and (recorded := traffic.requests_per_s):
        times, scale = traffic.arrivals_s, recorded / (load.rate or recorded)
    elif load.rate:
        uniform = Random(f"arrivals {load.seed}").random
        gaps = (gamma(uniform, load.burstiness) for _ in range(requests))
        times = array("d", accumulate(gaps, initial=0.0))
        scale = requests / load.rate / (times[-1] or 1)
    else:
        return repeat(0.0, requests)
    return (time * scale * 1e9 // 1 for time in islice(times, requests))


def _hashed_segments(traffic: Traffic, index: int) -> list[Segment]:
    step, tokens = traffic.block_tokens, traffic.input_tokens[index]
    ends = [*range(step, tokens, step), tokens]
    return list(zip(traffic.blocks_of(index), ends, strict=False))


def _lengths(mean: int, load: Load, stream: str) -> Iterator[int]:
    """Uniform lengths, in pairs on either side of the mean, so that a short run has that mean."""
    uniform = Random(f"{stream} {load.seed}").random
    reach = max(min(int(mean * load.spread), mean - 1), 0)
    for _ in count():
        away = int(uniform() * (2 * reach + 1)) - reach
        yield mean + away
        yield mean - away
