"""Find which of a GPU kernel's loads come from L2, because a block beside it has the same tile."""

from collections.abc import Iterator, Sequence
from itertools import islice, product

from met.kernelsim.program import Body, Branch, Loop, Moves, Program, Scalar, Select
from met.kernelsim.scalars import OPERATIONS, Guards, now

MAX_SAMPLED_INSTRUCTIONS = 500_000
# For a size or stride that was not given: large, so that it makes no two tiles alike.
_STAND_IN = 1_000_003


def dram_shares(
    program: Program,
    loads: list[list[int]],
    block_ids: Sequence[int],
    arguments: set[int],
    grid: Sequence[int],
    running_blocks: int,
) -> list[float]:
    """For each load, its distinct tiles over the blocks that start together, as a share of them.

    Reuse from one wave of blocks to the next is not counted, so the size of L2 plays no part.
    """
    steps = list(_first_trips(program.body))
    affordable = max(MAX_SAMPLED_INSTRUCTIONS // (len(steps) + len(program.registers)), 1)
    count = min(running_blocks, affordable)
    blocks = list(islice(product(*(range(min(size, count)) for size in grid[::-1])), count))
    tiles: list[set[tuple[int, ...]]] = [set() for _ in loads]
    guards = Guards()
    for number, block in enumerate(blocks):
        # Any unknown but an argument was loaded, and may be another in every block.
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
    for each in body:
        if isinstance(each, Scalar | Select):
            yield each
        elif isinstance(each, Branch):
            yield from _first_trips([*each.arms[0], *each.arms[1]])
            yield each.moves[0]
        elif isinstance(each, Loop):
            yield each.first
            yield from _first_trips([*each.head, *each.body])
