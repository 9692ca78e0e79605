"""What the scheduler runs: tasks on streams, in groups and repeats.

A planned step is written in these records, and a kernel's IR is resolved into them.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from msgspec import Struct

LAUNCH = "launch"  # the CPU, launching kernels
COMPUTE = "compute"
LINK = "link"  # between GPUs
HOST = "host"  # copies from and to host memory
DMA = "dma"  # copies between a chip's main memory and its own
TENSOR = "tensor"  # a GPU's matrix unit, where it runs beside the threads that feed it


def is_transfer(stream: str) -> bool:
    """A stream's first word gives its role, so `link 2` is a link."""
    return stream.partition(" ")[0] in (LINK, HOST, DMA)


def is_compute(stream: str) -> bool:
    """Any stream with no other role computes, such as `stage 1` of a pipeline."""
    return not is_transfer(stream) and stream.partition(" ")[0] != LAUNCH


class Work(Struct, frozen=True):
    """What a task does, for the analyzer. None of it changes the schedule."""

    label: str = ""  # shown in place of the task's name
    line: int = 0  # in the dump
    source: str = ""  # in the kernel's own source, where the dump says
    flops: int = 0
    padded_flops: int = 0  # what the matrix unit executes, zeros included
    loaded_bytes: int = 0
    stored_bytes: int = 0
    unit_ns: tuple[tuple[str, float], ...] = ()  # how long each hardware unit is busy

    @property
    def counts(self) -> bool:
        return bool(self.flops or self.loaded_bytes or self.stored_bytes)

    def place(self) -> "Work":
        return Work(line=self.line, source=self.source)


class Task(Struct, frozen=True):
    """Starts once its stream is free and everything in `after` is ready.

    A name in `after` means the task of that name that ran last. So naming a task that stands
    later in the same `Repeat` reaches into the previous trip, and waits for nothing on the first.
    """

    name: str
    stream: str
    duration_ns: int
    after: tuple[str, ...] = ()
    latency_ns: int = 0  # its result is ready this long after it frees the stream
    work: Work = Work()


class Repeat(Struct, frozen=True):
    count: int
    body: Sequence["Item"]
    name: str = "repeat"


class TaskGroup(Struct, frozen=True):
    """A container in the event tree. It takes no time of its own, and waits for nothing."""

    name: str
    body: Sequence["Item"]
    kind: str = "group"
    line: int = 0


Item: TypeAlias = Task | Repeat | TaskGroup


def stored_tasks(items: Iterable[Item], times: int = 1) -> Iterator[tuple[Task, int]]:
    """Each task at any depth, with how many times it runs."""
    for item in items:
        if isinstance(item, Task):
            yield item, times
        else:
            trips = item.count if isinstance(item, Repeat) else 1
            yield from stored_tasks(item.body, times * trips)
