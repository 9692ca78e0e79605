"""A kernel as every front end gives it: scalars and control flow around priced work.

Every `int` here that is not a line is the number of a register.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from met.kernelsim.scalars import Contents
from met.timeline.stream import Item, Task, Work

Moves: TypeAlias = tuple[tuple[int, int], ...]  # (to, from), all made at once
Body: TypeAlias = Sequence["KernelOp"]


class Scalar(Struct, frozen=True):
    result: int
    operation: str  # a key of `scalars.OPERATIONS`
    left: int
    right: int


class Select(Struct, frozen=True):
    result: int
    condition: int
    chosen: int
    otherwise: int


class Assume(Struct, frozen=True):
    """`value`, or if that is known only at run time, `fallback` and a note."""

    result: int
    value: int
    fallback: int
    note: str


class ScalarLoad(Struct, frozen=True):
    """Read scalar memory. `default` stands for whatever nothing has written."""

    result: int
    buffer: int
    address: int
    default: int


class ScalarStore(Struct, frozen=True):
    buffer: int
    address: int
    value: int


class Priced(Struct, frozen=True):
    items: tuple[Item, ...]


class Start(Struct, frozen=True):
    """Start work that does not block, and queue it on a channel, such as a semaphore's address."""

    channel: int
    size: int
    signal: int  # what it adds to the semaphore
    price: Callable[[int], Task]  # from the size; the resolver names the task
    when: int
    line: int


class Wait(Struct, frozen=True):
    """Wait for a channel: for `amount` to be signalled or, with `keep`, until that many remain."""

    channel: int
    amount: int
    keep: bool
    when: int
    work: Work


class Mark(Struct, frozen=True):
    """An item that is made from two values, such as a barrier's address and its phase."""

    values: tuple[int, int]
    make: Callable[[int, int], Item]
    when: int
    line: int


class Branch(Struct, frozen=True):
    condition: int
    arms: tuple[Body, Body]  # then, else
    moves: tuple[Moves, Moves]
    line: int


class Loop(Struct, frozen=True):
    """Each trip runs `head`, stops unless `condition` holds, and runs `body`."""

    name: str
    first: Moves
    head: Body
    condition: int
    body: Body
    carry: Moves
    line: int
    trip: str = "trip"  # what one trip is called
    results: tuple[int, ...] = ()  # set by `head` and read after the loop


KernelOp: TypeAlias = (
    (Scalar | Select | Assume | ScalarLoad | ScalarStore | Priced | Start | Wait | Mark)
    | Branch
    | Loop
)


class KernelIr(Struct, frozen=True):
    registers: Sequence[Contents]  # what each holds at the start
    body: Body
    memory: dict[int, dict[int, Contents]] = {}  # by buffer, then by address
    # The operands that --arg has not given, by a register that holds one, or by `~buffer`.
    missing: dict[int, str] = {}


def walk(body: Body) -> Iterator[KernelOp]:
    for step in body:
        yield step
        if isinstance(step, Branch):
            yield from walk([*step.arms[0], *step.arms[1]])
        elif isinstance(step, Loop):
            yield from walk([*step.head, *step.body])


def sources(body: Body) -> dict[int, list[int]]:
    """For each register, or buffer, the registers that its value is made from."""
    made_from: defaultdict[int, list[int]] = defaultdict(list)
    for step in walk(body):
        moves: Moves = ()
        match step:
            case Scalar():
                made_from[step.result] += (step.left, step.right)
            case Select():
                made_from[step.result] += (step.condition, step.chosen, step.otherwise)
            case Assume():
                made_from[step.result] += (step.value, step.fallback)
            case ScalarLoad():
                made_from[step.result] += (step.address, ~step.buffer)
            case ScalarStore():
                made_from[~step.buffer] += (step.address, step.value)
            case Branch():
                moves = step.moves[0] + step.moves[1]
                moves += tuple((to, step.condition) for to, _ in step.moves[0])
            case Loop():
                moves = step.first + step.carry
        for to, source in moves:
            made_from[to].append(source)
    return made_from


def reachable(roots: Sequence[int], made_from: dict[int, list[int]]) -> set[int]:
    found, waiting = set(roots), list(roots)
    while waiting:
        fresh = set(made_from.get(waiting.pop(), ())) - found
        found |= fresh
        waiting += fresh
    return found


def prune(program: KernelIr) -> KernelIr:
    """Drop the scalars that steer nothing: they would only hide a loop's period."""
    roots: list[int] = []
    for step in walk(program.body):
        match step:
            case Start():
                roots += (step.channel, step.size, step.signal, step.when)
            case Wait():
                roots += (step.channel, step.amount, step.when)
            case Mark():
                roots += (*step.values, step.when)
            case Branch() | Loop():
                roots.append(step.condition)
    live = reachable(roots, sources(program.body))
    missing = {key: name for key, name in program.missing.items() if key in live}
    return replace(program, body=_kept(program.body, live), missing=missing)


def _kept(body: Body, live: set[int]) -> list[KernelOp]:
    def moves(pairs: Moves) -> Moves:
        return tuple(pair for pair in pairs if pair[0] in live)

    kept: list[KernelOp] = []
    for step in body:
        match step:
            case Scalar() | Select() | Assume() | ScalarLoad() if step.result not in live:
                pass
            case ScalarStore() if ~step.buffer not in live:
                pass
            case Branch(arms=(then, otherwise), moves=(from_then, from_otherwise)):
                arms = (_kept(then, live), _kept(otherwise, live))
                pairs = (moves(from_then), moves(from_otherwise))
                kept.append(replace(step, arms=arms, moves=pairs))
            case Loop():
                head, inside = _kept(step.head, live), _kept(step.body, live)
                first, carry = moves(step.first), moves(step.carry)
                kept.append(replace(step, first=first, head=head, body=inside, carry=carry))
            case _:
                kept.append(step)
    return kept
