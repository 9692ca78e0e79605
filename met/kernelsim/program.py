"""A kernel as every front end gives it: scalars and control flow around priced work.

Every `int` here that is not a line is the number of a register.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from met.kernelsim.scalars import Value
from met.timeline.stream import Item, Task, Work

Moves: TypeAlias = tuple[tuple[int, int], ...]  # (to, from), all made at once
Body: TypeAlias = Sequence["Instruction"]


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


class Load(Struct, frozen=True):
    """Read scalar memory. `default` stands for whatever nothing has written."""

    result: int
    buffer: int
    address: int
    default: int


class Store(Struct, frozen=True):
    buffer: int
    address: int
    value: int


class Run(Struct, frozen=True):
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


Instruction: TypeAlias = (
    Scalar | Select | Assume | Load | Store | Run | Start | Wait | Branch | Loop
)


class Program(Struct, frozen=True):
    registers: Sequence[Value]  # what each holds at the start
    body: Body
    memory: dict[int, dict[int, Value]] = {}  # by buffer, then by address


def walk(body: Body) -> Iterator[Instruction]:
    for each in body:
        yield each
        if isinstance(each, Branch):
            yield from walk([*each.arms[0], *each.arms[1]])
        elif isinstance(each, Loop):
            yield from walk([*each.head, *each.body])


def sources(body: Body) -> dict[int, list[int]]:
    """For each register, or buffer, the registers that its value is made from."""
    made_from: defaultdict[int, list[int]] = defaultdict(list)
    for each in walk(body):
        moves: Moves = ()
        match each:
            case Scalar():
                made_from[each.result] += (each.left, each.right)
            case Select():
                made_from[each.result] += (each.condition, each.chosen, each.otherwise)
            case Assume():
                made_from[each.result] += (each.value, each.fallback)
            case Load():
                made_from[each.result] += (each.address, ~each.buffer)
            case Store():
                made_from[~each.buffer] += (each.address, each.value)
            case Branch():
                moves = each.moves[0] + each.moves[1]
                moves += tuple((to, each.condition) for to, _ in each.moves[0])
            case Loop():
                moves = each.first + each.carry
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


def prune(program: Program) -> Program:
    """Drop the scalars that steer nothing: they would only hide a loop's period."""
    roots: list[int] = []
    for each in walk(program.body):
        match each:
            case Start():
                roots += (each.channel, each.size, each.signal, each.when)
            case Wait():
                roots += (each.channel, each.amount, each.when)
            case Branch() | Loop():
                roots.append(each.condition)
    return replace(program, body=_kept(program.body, reachable(roots, sources(program.body))))


def _kept(body: Body, live: set[int]) -> list[Instruction]:
    def moves(pairs: Moves) -> Moves:
        return tuple(pair for pair in pairs if pair[0] in live)

    kept: list[Instruction] = []
    for each in body:
        match each:
            case Scalar() | Select() | Assume() | Load() if each.result not in live:
                pass
            case Store() if ~each.buffer not in live:
                pass
            case Branch(arms=(then, otherwise), moves=(from_then, from_otherwise)):
                arms = (_kept(then, live), _kept(otherwise, live))
                pairs = (moves(from_then), moves(from_otherwise))
                kept.append(replace(each, arms=arms, moves=pairs))
            case Loop():
                head, inside = _kept(each.head, live), _kept(each.body, live)
                first, carry = moves(each.first), moves(each.carry)
                kept.append(replace(each, first=first, head=head, body=inside, carry=carry))
            case _:
                kept.append(each)
    return kept
