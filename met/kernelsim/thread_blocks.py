"""How a grid's thread blocks share a GPU: the tiles that they reuse, and the SM that each gets."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, islice, product

from msgspec import Struct

from met.errors import MetError
from met.formats import ceil_div
from met.kernelsim.program import Body, Branch, KernelIr, Loop, Moves, Scalar, Select
from met.kernelsim.scalars import OPERATIONS, Guards, now
from met.timeline.scheduler import time_step
from met.timeline.stream import Item, Repeat, Task, TaskGroup

BLOCK = "block"
MAX_UNEVEN_BLOCKS = 2_000_000
MAX_SAMPLED_INSTRUCTIONS = 500_000
# This stands for a size or stride that was not given. It is large, so no two tiles coincide.
_STAND_IN = 1_000_003


def dram_shares(
    program: KernelIr,
    loads: list[list[int]],
    block_ids: Sequence[int],
    arguments: set[int],
    grid: Sequence[int],
    running_blocks: int,
) -> list[float]:
    """The share of each load that misses L2: its distinct tiles over the blocks that run at once.

    Reuse from one wave of blocks to the next is not counted, so the size of L2 plays no part.
    """
    steps = list(_first_trips(program.body))
    affordable = max(MAX_SAMPLED_INSTRUCTIONS // (len(steps) + len(program.registers)), 1)
    count = min(running_blocks, affordable)
    blocks = list(islice(product(*(range(min(size, count)) for size in grid[::-1])), count))
    tiles: list[set[tuple[int, ...]]] = [set() for _ in loads]
    guards = Guards()
    for number, block in enumerate(blocks):
        # An unknown that is not an argument came from memory, so it may differ in each block.
        values = [
            value if isinstance(value, int) else _STAND_IN + (0 if index in arguments else number)
            for index, value in enumerate(program.registers)
        ]
        for register, index in zip(block_ids, block[::-1], strict=True):
            values[register] = index
        for step in steps:
            if isinstance(step, Scalar):
                result = OPERATIONS[step.operation](guards, values[step.left], values[step.right])
                values[step.result] = now(result)
            elif isinstance(step, Select):
                chosen = step.chosen if values[step.condition] else step.otherwise
                values[step.result] = values[chosen]
            else:
                for to, source in step:
                    values[to] = values[source]
        for seen, where in zip(tiles, loads, strict=True):
            seen.add(tuple(values[register] for register in where))
    return [len(seen) / len(blocks) for seen in tiles]


def _first_trips(body: Body) -> Iterator[Scalar | Select | Moves]:
    """The scalars in a line: one trip of each loop, and both arms of each branch."""
    for step in body:
        if isinstance(step, Scalar | Select):
            yield step
        elif isinstance(step, Branch):
            yield from _first_trips([*step.arms[0], *step.arms[1]])
            yield step.moves[0]
        elif isinstance(step, Loop):
            yield step.first
            yield from _first_trips([*step.head, *step.body])


class Dealt(Struct, frozen=True):
    last_sm: list[Item]
    kinds: list[tuple[TaskGroup, int]]  # each distinct block, and how many the whole grid has


def deal(items: Sequence[Item], sms: int) -> Dealt:
    """Each block, in launch order, goes to the multiprocessor that is free first."""
    kinds: dict[TaskGroup, int] = {}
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


def _stored(items: Sequence[Item], times: int) -> Iterator[tuple[TaskGroup, int]]:
    for item in items:
        if isinstance(item, TaskGroup) and item.kind == BLOCK:
            yield item, times
        elif not isinstance(item, Task):
            yield from _stored(item.body, times * (item.count if isinstance(item, Repeat) else 1))


def _launched(items: Sequence[Item]) -> Iterator[TaskGroup]:
    for item in items:
        if isinstance(item, TaskGroup) and item.kind == BLOCK:
            yield item
        elif not isinstance(item, Task):
            for _ in range(item.count if isinstance(item, Repeat) else 1):
                yield from _launched(item.body)
