"""Deal a GPU grid's thread blocks to its multiprocessors, and keep the one that finishes last."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import Struct

from met.errors import MetError
from met.formats import ceil_div
from met.timeline.scheduler import time_step
from met.timeline.stream import Group, Item, Repeat, Task

BLOCK = "block"
MAX_UNEVEN_BLOCKS = 2_000_000


class Dealt(Struct, frozen=True):
    last_sm: list[Item]
    kinds: list[tuple[Group, int]]  # each distinct block, and how many the whole grid has


def deal(items: Sequence[Item], sms: int) -> Dealt:
    """Each block, in launch order, goes to the multiprocessor that is free first."""
    kinds: dict[Group, int] = {}
    kind_of: dict[int, int] = {}
    counts: Counter[int] = Counter()
    for block, times in _stored(items, 1):
        kind_of[id(block)] = kinds.setdefault(block, len(kinds))
        counts[kind_of[id(block)]] += times
    blocks = list(kinds)
    totals = [(blocks[kind], count) for kind, count in counts.items()]
    if len(blocks) == 1:
        return Dealt([Repeat(ceil_div(counts[0], sms), blocks)], totals)
    if counts.total() > MAX_UNEVEN_BLOCKS:
        raise MetError(
            f"has blocks that differ in their work, and more than {MAX_UNEVEN_BLOCKS:,} of them",
            fix="give it a smaller --grid",
        )
    times_ns = [time_step([block]) for block in blocks]
    free = [(0, sm) for sm in range(min(sms, counts.total()))]
    given: list[list[int]] = [[] for _ in free]
    for block in _launched(items):
        time_ns, sm = free[0]
        given[sm].append(kind := kind_of[id(block)])
        heapq.heapreplace(free, (time_ns + times_ns[kind], sm))
    runs = groupby(given[max(free)[1]])
    return Dealt([Repeat(len(list(run)), [blocks[kind]]) for kind, run in runs], totals)


def _stored(items: Sequence[Item], times: int) -> Iterator[tuple[Group, int]]:
    for item in items:
        if isinstance(item, Group) and item.kind == BLOCK:
            yield item, times
        elif not isinstance(item, Task):
            yield from _stored(item.body, times * (item.count if isinstance(item, Repeat) else 1))


def _launched(items: Sequence[Item]) -> Iterator[Group]:
    for item in items:
        if isinstance(item, Group) and item.kind == BLOCK:
            yield item
        elif not isinstance(item, Task):
            for _ in range(item.count if isinstance(item, Repeat) else 1):
                yield from _launched(item.body)
