"""Run a program's scalars, and write down the tasks that it issues. It knows no time."""

from collections.abc import Callable

from msgspec.structs import replace

from met.errors import MetError
from met.kernelsim.channels import Channels
from met.kernelsim.program import (
    Assume,
    Body,
    Branch,
    Load,
    Loop,
    Moves,
    Program,
    Run,
    Scalar,
    Select,
    Start,
    Store,
    Wait,
    walk,
)
from met.kernelsim.scalars import OPERATIONS, Guards, Value
from met.timeline.stream import COMPUTE, Group, Item, Task

MAX_INSTRUCTIONS = 4_000_000
WAIT_NS = 1
# What a task waits for so as not to start before the compute stream has reached it.
ISSUE = Task("issue", COMPUTE, 0)


class Machine:
    def __init__(
        self, program: Program, run_loop: Callable[["Machine", Loop], tuple[int, list[Item]]]
    ) -> None:
        self.registers = list(program.registers)
        self.memory = {buffer: dict(cells) for buffer, cells in program.memory.items()}
        self.channels = Channels()
        self.guards = Guards()
        self.probes = 0  # how many loops around this point are trying a period
        self.executed = 0
        self.notes: dict[str, None] = {}
        self._run_loop = run_loop
        self._longer_arms: dict[int, int] = {}

    def run(self, body: Body, items: list[Item]) -> None:
        self.executed += len(body) + 1
        if self.executed > MAX_INSTRUCTIONS:
            raise MetError(
                f"has loops that do not repeat within the limit of {MAX_INSTRUCTIONS:,} "
                "scalar instructions",
                fix="give it fewer trips with --arg, or a smaller --grid",
            )
        registers = self.registers
        for each in body:
            if type(each) is Scalar:
                left, right = registers[each.left], registers[each.right]
                if isinstance(left, str) or isinstance(right, str):
                    absorbed = each.operation in ("and", "mul") and 0 in (left, right)
                    unknown = left if isinstance(left, str) else right
                    registers[each.result] = 0 if absorbed else unknown
                else:
                    registers[each.result] = OPERATIONS[each.operation](self.guards, left, right)
            elif type(each) is Run:
                items += each.items
            elif type(each) is Select:
                registers[each.result] = self._select(each)
            elif type(each) is Start:
                self._start(each, items)
            elif type(each) is Wait:
                self._wait(each, items)
            elif type(each) is Branch:
                self._branch(each, items)
            elif type(each) is Assume:
                value = registers[each.value]
                if isinstance(value, str):
                    self.notes[each.note.replace("{}", value)] = None
                    value = registers[each.fallback]
                registers[each.result] = value
            elif type(each) is Load:
                registers[each.result] = self._load(each)
            elif type(each) is Store:
                self._store(each)
            elif type(each) is Loop:
                self.move(each.first)
                trips, inside = self._run_loop(self, each)
                name = f"{each.name}, {trips:,} {each.trip}{'' if trips == 1 else 's'}"
                items.append(Group(name, tuple(inside), "loop", each.line))

    def move(self, moves: Moves) -> None:
        for to, value in [(to, self.registers[source]) for to, source in moves]:
            self.registers[to] = value

    def holds(self, register: int, what: str, line: int) -> bool:
        value = self.registers[register]
        if isinstance(value, str):
            raise _needs_arg(value, what, line)
        return bool(self.guards.differ(value, 0))

    def _known(self, register: int, what: str, line: int) -> int:
        value = self.registers[register]
        if isinstance(value, str):
            raise _needs_arg(value, what, line)
        return self.guards.pin(value)

    def _select(self, select: Select) -> Value:
        condition = self.registers[select.condition]
        chosen, otherwise = self.registers[select.chosen], self.registers[select.otherwise]
        if isinstance(condition, str):
            return chosen if chosen == otherwise else condition
        return chosen if self.guards.differ(condition, 0) else otherwise

    def _load(self, load: Load) -> Value:
        cells, address = self.memory.get(load.buffer), self.registers[load.address]
        if not cells:
            return self.registers[load.default]
        if isinstance(address, str):
            return address
        return cells.get(self.guards.pin(address), self.registers[load.default])

    def _store(self, store: Store) -> None:
        cells, address = self.memory.setdefault(store.buffer, {}), self.registers[store.address]
        if isinstance(address, str):
            cells.update(dict.fromkeys(cells, address))  # any of them may have been overwritten
        else:
            cells[self.guards.pin(address)] = self.registers[store.value]

    def _start(self, start: Start, items: list[Item]) -> None:
        if not self.holds(start.when, "whether this copy is made", start.line):
            return
        size, signal = (
            self._known(each, "this copy's size", start.line) for each in (start.size, start.signal)
        )
        if size < 0:
            raise MetError(
                f"this copy has a size of {size}", line=start.line, fix="check each --arg"
            )
        channel = self._known(start.channel, "this copy's semaphore", start.line)
        items += (ISSUE, replace(start.price(size), name=self.channels.start(channel, signal)))

    def _wait(self, wait: Wait, items: list[Item]) -> None:
        line = wait.work.line
        if not self.holds(wait.when, "whether this wait is made", line):
            return
        channel = self._known(wait.channel, "this wait's semaphore", line)
        amount = self._known(wait.amount, "this wait's size", line)
        names = (self.channels.drain if wait.keep else self.channels.take)(channel, amount)
        if names is None:
            guessed = "".join(f"\n{note}" for note in self.notes)
            raise MetError(
                f"deadlock: no copy was started that would satisfy this wait{guessed}",
                line=line,
                fix="start a copy of that size on the same semaphore first, or check each --arg",
            )
        if names:
            items.append(Task("wait", COMPUTE, WAIT_NS, names, work=wait.work))

    def _branch(self, branch: Branch, items: list[Item]) -> None:
        condition = self.registers[branch.condition]
        if isinstance(condition, str):
            arm = self._longer_arm(branch)
            self.notes[
                f"The branch on line {branch.line} is decided at run time, so its longer arm "
                f"was taken. Decide it with --arg {condition}=N."
            ] = None
        else:
            arm = 1 - self.guards.differ(condition, 0)
        inside: list[Item] = []
        self.run(branch.arms[arm], inside)
        self.move(branch.moves[arm])
        if inside:
            items.append(Group(("if", "else")[arm], tuple(inside), "branch", branch.line))

    def _longer_arm(self, branch: Branch) -> int:
        if id(branch) not in self._longer_arms:
            then, otherwise = map(_length, branch.arms)
            self._longer_arms[id(branch)] = int(otherwise > then)
        return self._longer_arms[id(branch)]


def _length(body: Body) -> tuple[int, int]:
    """How many loops, copies and waits it has, and then how long its other work is."""

    def time_ns(item: Item) -> int:
        if isinstance(item, Task):
            return item.duration_ns + item.latency_ns
        return sum(map(time_ns, item.body))

    inside = list(walk(body))
    work = [item for each in inside if isinstance(each, Run) for item in each.items]
    return sum(isinstance(each, Loop | Start | Wait) for each in inside), sum(map(time_ns, work))


def _needs_arg(name: str, what: str, line: int) -> MetError:
    return MetError(
        f"{what} depends on {name}, which is known only at run time",
        line=line,
        fix=f"pass --arg {name}=N",
    )
