"""Find the best deployments and concurrencies of one device, holding targets at the bound."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from met.checkpoint.model import Model
from met.circuit.build import has_experts
from met.engines.settings import Settings
from met.hardware.device import Device
from met.serving.bounds import GUESSES
from met.serving.estimate import ServingEstimate
from met.serving.load import Load, Targets
from met.serving.server import Server

# More concurrency never makes a request faster by more than this factor. It is assumed.
_SLACK = 1.05
AXES = ("tp", "pp", "dp", "expert_parallel", "kv_dtype")
MOST_STAGES = 8


def variants(
    model: Model, device: Device, base: Settings, fixed: frozenset[str], max_gpus: int
) -> Iterator[Settings]:
    """`base` in every layout worth trying, fewest GPUs first. Axes in `fixed` keep their value."""
    routed = has_experts(model)
    sizes = [1 << power for power in range(max_gpus.bit_length())]
    usual: dict[str, list[Any]] = {
        # Tensor parallelism leaves its node only where a node is one GPU, and then only in pairs.
        "tp": [size for size in sizes if size <= max(min(device.gpus_per_node, 8), 2)],
        "pp": [size for size in sizes if size <= MOST_STAGES],
        "dp": sizes if routed else [1],  # The ranks of a dense model are just replicas.
        "expert_parallel": [False, True] if routed else [False],
        "kv_dtype": ["auto"] if model.kv_format == "fp8" else ["auto", "fp8"],
    }
    choices = [[getattr(base, axis)] if axis in fixed else usual[axis] for axis in AXES]
    for values in sorted(product(*choices), key=lambda each: each[0] * each[1] * each[2]):
        tp, pp, dp, spread, _ = values
        unusual = (
            (dp > 1 and pp > 1 and not {"dp", "pp"} <= fixed)
            or (dp > 1 and routed and not spread and "expert_parallel" not in fixed)
            or (spread and tp * dp == 1 and "expert_parallel" not in fixed)
        )
        if tp * pp * dp <= max_gpus and not unusual:
            yield replace(base, **dict(zip(AXES, values, strict=True)))


def concurrencies(most: int, ranks: int) -> list[int]:
    """Four batch sizes for each doubling (8, 10, 12, 14, 16) on every rank, and the largest."""
    steps = {size << power for size in (1, 3, 5, 7) for power in range(most.bit_length())}
    return sorted({step * ranks for step in steps if step * ranks < most} | {most})


class OperatingPoint(Struct, frozen=True):
    server: Server
    estimate: ServingEstimate
    at_risk: bool

    @property
    def rate(self) -> float:
        return self.estimate.tokens_per_s_per_gpu or 0.0


class Shortlist:
    """One device's best: up to `most` that hold, then up to `most` at risk that would beat them.

    Each deployment enters each list once. Ties go to the one that was offered first.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._kept: dict[bool, list[OperatingPoint]] = {False: [], True: []}
        self.nearest: OperatingPoint | None = None

    def to_beat(self, server: Server, *, at_risk: bool) -> float:
        kept = self._kept[at_risk]
        rivals = [each for each in kept if each.server is server] + kept[self._most - 1 :]
        if at_risk:
            rivals += self._kept[False][:1]
        return max((each.rate for each in rivals), default=0.0)

    def offer(self, found: OperatingPoint) -> None:
        if found.rate > self.to_beat(found.server, at_risk=found.at_risk):
            others = [each for each in self._kept[found.at_risk] if each.server is not found.server]
            ranked = sorted([*others, found], key=lambda each: -each.rate)
            self._kept[found.at_risk] = ranked[: self._most]

    def best(self) -> list[OperatingPoint]:
        safe = self._kept[False]
        return safe + [each for each in self._kept[True] if not safe or each.rate > safe[0].rate]


def search_device(servers: Iterable[Server], load: Load, targets: Targets, most: int) -> Shortlist:
    shortlist = Shortlist(most)
    for server in servers:
        _search_server(server, load, targets, shortlist)
    return shortlist


def curve(server: Server, load: Load) -> list[ServingEstimate]:
    return [server.sketch(replace(load, concurrency=each)) for each in grid(server, load)]


def grid(server: Server, load: Load) -> list[int]:
    most = server.most_concurrency(load)
    return concurrencies(most, server.deployment.circuit.layout.dp) if most else []


def _search_server(server: Server, load: Load, targets: Targets, shortlist: Shortlist) -> None:
    """Branch and bound: a point bounds the times, and so the throughput, of all above it."""
    counts = grid(server, load)
    may_hold = not server.extrapolates(load)

    def visit(index: int) -> ServingEstimate:
        estimate = server.sketch(replace(load, concurrency=counts[index]))
        if estimate.runs:
            found = OperatingPoint(
                server, estimate, estimate.basis in GUESSES or not estimate.meets(targets)
            )
            missed_by = estimate.overshoot(targets)
            if missed_by <= 1:
                shortlist.offer(found)
            elif not shortlist.nearest or missed_by < shortlist.nearest.estimate.overshoot(targets):
                shortlist.nearest = found
        return estimate

    def above(low: int, known: ServingEstimate, high: int) -> None:
        """Search the points after `low`, up to and with `high`."""
        if high <= low or not known.runs or known.overshoot(targets) > _SLACK:
            return
        ceiling = _SLACK * (known.tokens_per_s_per_gpu or 0) * counts[high] / counts[low]
        # A larger batch may spend less of its time in guessed kernels, and so lose their widening.
        widened = server.bounds.widening(known.basis, load.alpha)
        holds = (
            may_hold
            and targets.overshoot(known.tpot_upper_ms, known.ttft_upper_ms) <= _SLACK * widened
        )
        lists = (True, False) if holds else (True,)
        if any(ceiling > shortlist.to_beat(server, at_risk=each) for each in lists):
            middle = (low + high + 1) // 2
            above(middle, visit(middle), high)
            above(low, known, middle - 1)

    if counts:
        above(0, visit(0), len(counts) - 1)
