"""How a grid's thread blocks share a GPU: the tiles that they reuse, and the SM that each gets."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, islice, product

from msgspec.structs import replace

from met.errors import MetError
from met.formats import ceil_div
from met.kernelsim.program import Body, Branch, KernelIr, Loop, Moves, Scalar, Select
from met.kernelsim.scalars import OPERATIONS, Guards, now
from met.timeline.scheduler import time_step
from met.timeline.stream import COMPUTE, Item, Repeat, Task, TaskGroup

BLOCK = "block"
MAX_UNEVEN_BLOCKS = 2_000_000
MAX_SAMPLED_INSTRUCTIONS = 500_000
# This stands for a size or stride that was not given. It is large, so no two tiles coincide.
_STAND_IN = 1_000_003


def dram_shares(
    program: KernelIr,
    loads: dict[int, list[int]],
    block_ids: Sequence[int],
    arguments: set[int],
    grid: Sequence[int],
    sharing_blocks: int,
) -> dict[int, float]:
    """By line, the share of a load that misses L2: its distinct tiles over the first blocks."""
    steps = list(_first_trips(program.body))
    affordable = max(MAX_SAMPLED_INSTRUCTIONS // (len(steps) + len(program.registers)), 1)
    count = min(sharing_blocks, affordable)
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
        for seen, where in zip(tiles, loads.values(), strict=True):
            seen.add(tuple(values[register] for register in where))
    return {line: len(seen) / len(blocks) for line, seen in zip(loads, tiles, strict=True)}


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


def block_kinds(items: Sequence[Item]) -> Counter[TaskGroup]:
    """Each distinct block, and how many of it the whole grid has."""
    kinds: Counter[TaskGroup] = Counter()
    for block, times in _stored(items, 1):
        kinds[block] += times
    return kinds


def last_sm(
    items: Sequence[Item], priced: dict[TaskGroup, Item], sms: int, resident: int
) -> list[Item]:
    """The waves of the multiprocessor that ends last. A block goes to the one that is free first.

    `priced` has the tasks to run for each kind of block in `items`.
    """
    blocks, total = list(priced.values()), sum(times for _, times in _stored(items, 1))
    if len(blocks) == 1:
        full, rest = divmod(ceil_div(total, sms), resident)
        waves = [(blocks[0], resident, full), (blocks[0], rest, 1)]
    elif total > MAX_UNEVEN_BLOCKS:
        raise MetError(
            f"has blocks that differ in their work, and more than {MAX_UNEVEN_BLOCKS:,} of them",
            fix="give it a smaller --grid",
        )
    else:
        numbers = {block: number for number, block in enumerate(priced)}
        kind_of = {id(block): numbers[block] for block, _ in _stored(items, 1)}
        times_ns = [time_step([block]) for block in blocks]
        free = [(0, sm) for sm in range(min(sms, total))]
        given: list[list[int]] = [[] for _ in free]
        for block in _launched(items):
            time_ns, sm = free[0]
            given[sm].append(kind := kind_of[id(block)])
            heapq.heapreplace(free, (time_ns + times_ns[kind], sm))
        # Only like blocks can take turns, so each wave is shown as copies of its middle block.
        # The longest block is kept as it is, since it may outlast all the others.
        *rest_kinds, longest = sorted(given[max(free)[1]], key=times_ns.__getitem__)
        chunks = [rest_kinds[i : i + resident] for i in range(0, len(rest_kinds), resident)]
        middles = [(chunk[(len(chunk) - 1) // 2], len(chunk)) for chunk in [*chunks, [longest]]]
        waves = [(blocks[kind], n, len(list(run))) for (kind, n), run in groupby(middles)]
    return [Repeat(count, _together([block], n)) for block, n, count in waves if n and count]


def with_tasks(item: Item, change: Callable[[Task], Task]) -> Item:
    if isinstance(item, Task):
        return change(item)
    return replace(item, body=tuple(with_tasks(child, change) for child in item.body))


def _together(items: Sequence[Item], copies: int) -> list[Item]:
    """Blocks that share a multiprocessor take turns: each runs until it has to wait."""
    if copies == 1:
        return list(items)
    turns: list[list[Item]] = [[]]
    shared: list[Item] = []

    def flush() -> None:
        for turn, slot in product(turns, range(copies)):
            shared.extend(with_tasks(item, partial(_in_slot, slot)) for item in turn)
        turns[:] = [[]]

    for item in items:
        if not _waits(item):
            turns[-1].append(item)
        elif isinstance(item, Task):
            turns.append([item])
        else:
            flush()
            shared.append(replace(item, body=_together(item.body, copies)))
    flush()
    return shared


def _waits(item: Item) -> bool:
    if isinstance(item, Task):
        return bool(item.after) and item.stream.startswith(COMPUTE)
    return any(map(_waits, item.body))


def _in_slot(slot: int, task: Task) -> Task:
    after = tuple(f"{name} #{slot}" for name in task.after)
    work = task.work if task.work.label else replace(task.work, label=task.name)
    return replace(task, name=f"{task.name} #{slot}", after=after, work=work)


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
