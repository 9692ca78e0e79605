"""Run a program's scalars, and write down the tasks that it issues. Timing comes later."""

from collections import deque
from collections.abc import Callable
from itertools import count

from msgspec.structs import replace

from met.errors import MetError
from met.kernelsim.program import (
    Assume,
    Body,
    Branch,
    KernelIr,
    Loop,
    Mark,
    Moves,
    Priced,
    Scalar,
    ScalarLoad,
    ScalarStore,
    Select,
    Start,
    Wait,
    walk,
)
from met.kernelsim.scalars import OPERATIONS, Contents, Guards, Number
from met.render.text import plural
from met.timeline.stream import COMPUTE, Item, Task, TaskGroup, stored_tasks

MAX_INSTRUCTIONS = 4_000_000
# A deeper queue is assumed to be still filling, so no stretch of its loop can repeat.
MAX_PERIODIC_DEPTH = 128
WAIT_NS = 1  # the assumed cost of a wait whose copy has already arrived
# A task waits for this marker so that it cannot start before the compute stream reaches it.
ISSUE = Task("issue", COMPUTE, 0)


class Channels:
    """Pairs waits with copies. A queue holds (task, amount left to signal), oldest first."""

    def __init__(self) -> None:
        self.queues: dict[int, deque[tuple[str, int]]] = {}
        self.in_flight = 0
        self._unique = count(MAX_PERIODIC_DEPTH)

    def start(self, channel: int, signal: int) -> str:
        """Queue work, and name its task. Names are reused, so that a loop's trips are alike."""
        queue = self.queues.setdefault(channel, deque())
        if len(queue) < MAX_PERIODIC_DEPTH:
            taken = {name for name, _ in queue}
            name = next(n for slot in count() if (n := f"{channel:x}/{slot}") not in taken)
        else:
            name = f"{channel:x}/{next(self._unique)}"
        queue.append((name, signal))
        self.in_flight += 1
        return name

    def take(self, channel: int, amount: int) -> tuple[str, ...] | None:
        """The tasks that signal the next `amount`; None if they have not all been started."""
        names = []
        while amount > 0:
            if channel not in self.queues:
                return None
            name, signal = self.queues[channel][0]
            names.append(name)
            if signal > amount:
                self.queues[channel][0] = (name, signal - amount)
            else:
                self._finish(channel)
            amount -= signal
        return tuple(names)

    def drain(self, channel: int, keep: int) -> tuple[str, ...]:
        """The tasks to wait for so that only the newest `keep` remain."""
        excess = len(self.queues.get(channel, ())) - max(keep, 0)
        return tuple(self._finish(channel) for _ in range(excess))

    def snapshot(self) -> tuple[object, ...]:
        return tuple((channel, *self.queues[channel]) for channel in sorted(self.queues))

    def _finish(self, channel: int) -> str:
        name, _ = self.queues[channel].popleft()
        if not self.queues[channel]:
            del self.queues[channel]
        self.in_flight -= 1
        return name


class Machine:
    def __init__(
        self, program: KernelIr, run_loop: Callable[["Machine", Loop], tuple[int, list[Item]]]
    ) -> None:
        self.registers = list(program.registers)
        # Memory that nothing stores to is no part of a loop's state, however large it is.
        stored = {step.buffer for step in walk(program.body) if isinstance(step, ScalarStore)}
        self.memory = {key: dict(cells) for key, cells in program.memory.items() if key in stored}
        self._tables = program.memory
        self._last_addresses = {key: max(cells, default=0) for key, cells in self._tables.items()}
        self.channels = Channels()
        self.guards = Guards()
        self.probes = 0  # how many loops around this point are trying a period
        self.executed = 0
        self.notes: dict[str, None] = {}
        self._run_loop = run_loop
        self._missing = [name.lstrip("%") for name in dict.fromkeys(program.missing.values())]
        self._untaken: dict[int, Body] = {}  # by line: the arm that each branch last left out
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
        for step in body:
            if type(step) is Scalar:
                left, right = registers[step.left], registers[step.right]
                if isinstance(left, str) or isinstance(right, str):
                    absorbed = step.operation in ("and", "mul") and 0 in (left, right)
                    unknown = left if isinstance(left, str) else right
                    registers[step.result] = 0 if absorbed else unknown
                else:
                    registers[step.result] = OPERATIONS[step.operation](self.guards, left, right)
            elif type(step) is Priced:
                items += step.items
            elif type(step) is Select:
                registers[step.result] = self._select(step)
            elif type(step) is Start:
                self._start(step, items)
            elif type(step) is Wait:
                self._wait(step, items)
            elif type(step) is Mark:
                if self.holds(step.when, "whether this barrier is used", step.line):
                    known = (self._known(each, "this barrier", step.line) for each in step.values)
                    items.append(step.make(*known))
            elif type(step) is Branch:
                self._branch(step, items)
            elif type(step) is Assume:
                value = registers[step.value]
                if isinstance(value, str):
                    self.notes[step.note.replace("{}", value)] = None
                    value = registers[step.fallback]
                registers[step.result] = value
            elif type(step) is ScalarLoad:
                registers[step.result] = self._load(step)
            elif type(step) is ScalarStore:
                self._store(step)
            elif type(step) is Loop:
                self.move(step.first)
                trips, inside = self._run_loop(self, step)
                name = f"{step.name}, {plural(trips, step.trip)}"
                items.append(TaskGroup(name, tuple(inside), "loop", step.line))

    def move(self, moves: Moves) -> None:
        for to, value in [(to, self.registers[source]) for to, source in moves]:
            self.registers[to] = value

    def holds(self, register: int, what: str, line: int) -> bool:
        return bool(self.guards.differ(self._number(register, what, line), 0))

    def _known(self, register: int, what: str, line: int) -> int:
        return self.guards.pin(self._number(register, what, line))

    def _number(self, register: int, what: str, line: int) -> Number:
        value = self.registers[register]
        if isinstance(value, str):
            cause = f"{what} depends on {value}, which is known only at run time"
            raise MetError(cause, line=line, fix=self._pass_missing(value))
        return value

    def _pass_missing(self, value: str) -> str:
        every = " ".join(f"--arg {name}=N" for name in self._missing)
        if len(self._missing) > 1:
            return f"give every operand that steers the kernel: {every}"
        if every and self._missing != [value.lstrip("%")]:
            return f"pass --arg {value}=N, or give the operand that holds it: {every}"
        return f"pass --arg {value}=N"

    def _deadlock(self, line: int) -> MetError:
        lines = ["deadlock: no copy was started that would satisfy this wait", *self.notes]
        lines += [
            f"The branch on line {at} did not take the arm that starts copies."
            for at, arm in self._untaken.items()
            if any(isinstance(step, Start) for step in walk(arm))
        ]
        fix = "start a copy of that size on the same semaphore first, or check each --arg"
        if self._missing and self.notes:
            fix = self._pass_missing(self._missing[0])
        return MetError("\n".join(lines), line=line, fix=fix)

    def _select(self, select: Select) -> Contents:
        condition = self.registers[select.condition]
        chosen, otherwise = self.registers[select.chosen], self.registers[select.otherwise]
        if isinstance(condition, str):
            return chosen if chosen == otherwise else condition
        return chosen if self.guards.differ(condition, 0) else otherwise

    def _load(self, load: ScalarLoad) -> Contents:
        cells = self.memory.get(load.buffer, self._tables.get(load.buffer))
        address = self.registers[load.address]
        if not cells:
            return self.registers[load.default]
        if isinstance(address, str):
            return address
        if load.buffer not in self.memory and self.guards.less(
            self._last_addresses[load.buffer], address
        ):
            return self.registers[load.default]
        return cells.get(self.guards.pin(address), self.registers[load.default])

    def _store(self, store: ScalarStore) -> None:
        cells, address = self.memory.setdefault(store.buffer, {}), self.registers[store.address]
        if isinstance(address, str):
            cells.update(dict.fromkeys(cells, address))  # any of them may have been overwritten
        else:
            cells[self.guards.pin(address)] = self.registers[store.value]

    def _start(self, start: Start, items: list[Item]) -> None:
        if not self.holds(start.when, "whether this copy is made", start.line):
            return
        size = self._known(start.size, "this copy's size", start.line)
        signal = self._known(start.signal, "this copy's size", start.line)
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
            raise self._deadlock(line)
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
        self._untaken[branch.line] = branch.arms[1 - arm]
        inside: list[Item] = []
        self.run(branch.arms[arm], inside)
        self.move(branch.moves[arm])
        if inside:
            items.append(TaskGroup(("if", "else")[arm], tuple(inside), "branch", branch.line))

    def _longer_arm(self, branch: Branch) -> int:
        if id(branch) not in self._longer_arms:
            then, otherwise = map(_length, branch.arms)
            self._longer_arms[id(branch)] = int(otherwise > then)
        return self._longer_arms[id(branch)]


def _length(body: Body) -> tuple[int, int]:
    """Ranks an arm by its loops, copies and waits, and then by the time of its other work."""
    inside = list(walk(body))
    work = (item for step in inside if isinstance(step, Priced) for item in step.items)
    time_ns = sum(task.duration_ns + task.latency_ns for task, _ in stored_tasks(work))
    return sum(isinstance(step, Loop | Start | Wait) for step in inside), time_ns
