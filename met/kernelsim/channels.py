"""Pair each wait with the copies that it waits for, through their semaphore or queue."""

from collections import deque
from itertools import count

# A deeper queue is still filling, and no stretch of a loop that fills it can repeat.
MAX_PERIODIC_DEPTH = 128


class Channels:
    """Work in flight, oldest first on each channel, as (task name, amount left to signal)."""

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
