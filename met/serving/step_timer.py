"""The time of one serving step, which may mix decoding sequences with chunks of prompts.

    timer = StepTimer(deployment, pricer, calibration)
    timer.time_ns(StepShape(32, 32 * 1500, chunks=(Batch(1, 512, 512),)))

`step_ns` takes numbers or, in the fit, arrays of them.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from math import fsum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from met.circuit.step import Batch, Step
from met.cost.kernel_pricer import KernelPricer
from met.cost.physics import most
from met.formats import Mode, ceil_div
from met.planner.deployment import Deployment
from met.serving.calibration import ServingCalibration, ServingFit
from met.serving.platforms import overlaps_steps, platform_of, replays_pieces
from met.serving.site_groups import GroupName, SharedSites, group_sites
from met.serving.step_cost import (
    NO_COST,
    StepCost,
    host_calls_ns,
    kind_times_ns,
    logits_ns,
    sampling_ns,
    scheduling_ns,
    transfers_ns,
)

# Reading a shared prefix again costs the rest of its time. This was fitted by hand, on one source.
_SHARED_SAVING = 0.85
_FAR_ROWS = 4096  # Small sites are a straight line in the rows, and far points round it least.
_CACHED_SPACING = 256  # Contexts are priced no closer together than this many tokens.
_Lengths = tuple[int, int, int]  # A batch's sequences, and the new and cached tokens of each.
_Shares = tuple[tuple[float, int], ...]  # Lengths in tokens, each with its share of a blend.
_Around = Callable[[int, int], _Shares]
_Knot = tuple[GroupName, Mode, int, int, int]  # A group of sites is priced at these lengths.
_Blend = list[tuple[float, _Knot]]


class StepShape(Struct, frozen=True):
    """What one data-parallel rank runs in one step. A context counts the new tokens too."""

    decode_sequences: int = 0  # Each has one new token, and the server's draft tokens.
    decode_context_tokens: int = 0  # This is the sum over those sequences.
    chunks: tuple[Batch, ...] = ()  # These are the parts of prompts that the step prefills.
    routed_rows: int = 0  # The mean rows of ranks that share experts, if not this rank's own.


class StepParts(Struct, frozen=True):
    """What a step's time is made of, before any fitted coefficient is applied."""

    cost: StepCost
    rows: float
    sequences: float
    eager: float  # This is 1 if the host launches each kernel, and 0 if a graph replays them.
    send_ns: float  # Activations pass between pipeline stages.
    fetch_ns: float  # Offloaded weights come from the host.
    timed_host_ns: float = 0.0  # Uncompiled kernels add this to the host's launches.
    piecewise: float = 0.0  # This is 1 if graphs replay all but the attention.
    serial: float = 0.0  # This is 1 if the GPU waits while the host schedules the step.
    logits_ns: float = 0.0
    decodes: float = 0.0  # This is 1 if the step holds no prompt.
    stretch: float = 1.0  # A full pipeline moves at the pace of its longest stage.


IDLE = StepParts(NO_COST, 0, 0, 0, 0, 0)


class StepTimer:
    """Times a pass through every pipeline stage of a deployment, or through its draft head."""

    def __init__(
        self,
        deployment: Deployment,
        pricer: KernelPricer,
        calibration: ServingCalibration,
        shared: SharedSites | None = None,
        *,
        draft: bool = False,
    ) -> None:
        self.fit = calibration.coefficients(platform_of(deployment))
        self._serial, self._logits_ns = not overlaps_steps(deployment), logits_ns(deployment)
        self._deployment, self._draft = deployment, draft
        self._decode_tokens = 1 if draft else 1 + deployment.settings.draft_tokens
        self._decode_mode: Mode = "verify" if self._decode_tokens > 1 else "multi_seq"
        if draft:
            self._decode_mode = "draft"
        self._sites = group_sites(deployment, pricer, {} if shared is None else shared, draft=draft)
        self._body_ns, self._knot_ns = cache(self._time_body), cache(self._time_knot)

    def time_ns(self, shape: StepShape) -> int:
        """This is `step_ns` of the step's `parts`, added up from times that are remembered."""
        mode, rows, sequences = self._count(shape)
        if not rows:
            return 0
        body, gpu_ns, launch_ns = self._body_ns(mode, rows, shape.routed_rows)
        eager, piecewise = body.eager, body.piecewise
        for share, knot in self._own_blend(shape, mode, sequences, rows, _knots):
            knot_gpu_ns, knot_launch_ns = self._knot_ns(eager, piecewise, knot)
            gpu_ns += share * knot_gpu_ns
            launch_ns += share * knot_launch_ns
        return int(_with_host_ns(body, sequences, gpu_ns, launch_ns, self.fit, max))

    def parts(self, shape: StepShape, *, exact: bool = False) -> StepParts:
        """With `exact`, attention is priced at the step's own lengths, and is not interpolated."""
        mode, rows, sequences = self._count(shape)
        if not rows:
            return IDLE
        body, blend = self._find_body(mode, rows, shape.routed_rows)
        blend = blend + self._own_blend(shape, mode, sequences, rows, _exactly if exact else _knots)
        cost: Sequence[float] = NO_COST
        for share, knot in blend:
            cost = [
                total + share * field for total, field in zip(cost, self._cost(knot), strict=True)
            ]
        return replace(body, cost=StepCost(cost), sequences=sequences)

    def _count(self, shape: StepShape) -> tuple[Mode, int, int]:
        """The step's mode, rows and sequences."""
        sequences = shape.decode_sequences
        rows = sequences * self._decode_tokens
        for chunk in shape.chunks:
            sequences += chunk.sequences
            rows += chunk.sequences * chunk.new_tokens
        return "prefill" if shape.chunks else self._decode_mode, rows, sequences

    def _own_blend(
        self, shape: StepShape, mode: Mode, sequences: int, rows: int, around: _Around
    ) -> _Blend:
        """The output head, and one attention launch for all decoding and one for all chunks."""
        blend = [*_on_rows("head", "multi_seq", sequences if shape.chunks else rows)]
        if sequences := shape.decode_sequences:
            new = self._decode_tokens
            cached_tokens = max(shape.decode_context_tokens // sequences - new, 0)
            own_mode: Mode = "multi_seq" if shape.chunks and new == 1 else mode
            for batch_share, batch in around(sequences, 1):
                for share, cached in around(cached_tokens, _CACHED_SPACING):
                    blend.append((batch_share * share, ("attention", own_mode, batch, new, cached)))
        if shape.chunks:
            sequences, new_tokens, cached_tokens = _merged(shape.chunks)
            for new_share, new in around(new_tokens, 1):
                own_mode = mode if new > 1 else "multi_seq"
                for share, cached in around(cached_tokens, _CACHED_SPACING):
                    knot: _Knot = "attention", own_mode, sequences, new, cached
                    blend.append((new_share * share, knot))
        return blend

    def _find_body(self, mode: Mode, rows: int, routed_rows: int) -> tuple[StepParts, _Blend]:
        """All that depends on the rows alone, which leaves out attention and the output head."""
        deployment, sites, step = self._deployment, self._sites, Step((Batch(rows, 1, 1),))
        piecewise = replays_pieces(deployment, mode, rows)
        eager = not (piecewise or deployment.replays_graph(mode, step))
        graph_rows = deployment.memory.limits.graph_rows
        padded_rows = rows if eager else graph_rows[bisect_left(graph_rows, rows)]
        far_share = (padded_rows - 1) / _FAR_ROWS
        blend: _Blend = [
            *_on_rows("dense", mode, padded_rows),
            *_on_rows("routed", mode, routed_rows or padded_rows),
            (1 - far_share, ("small", "multi_seq", 1, 1, 0)),
            (far_share, ("small", "multi_seq", 1 + _FAR_ROWS, 1, 0)),
        ]
        # The draft head is on the last stage, and is never offloaded.
        send_ns, fetch_ns = (0, 0) if self._draft else transfers_ns(deployment, step)
        host_ns = 0
        if deployment.settings.enforce_eager:
            host_ns = sites["dense"].timed_host_ns + sites["head"].timed_host_ns
        rest = send_ns, fetch_ns, host_ns, piecewise, self._serial, self._logits_ns
        return StepParts(NO_COST, rows, 0, eager, *rest, mode != "prefill"), blend

    def _cost(self, knot: _Knot) -> StepCost:
        group, mode, sequences, new_tokens, cached_tokens = knot
        return self._sites[group].on(mode, Batch(sequences, new_tokens, cached_tokens + new_tokens))

    def _time_body(self, mode: Mode, rows: int, routed_rows: int) -> tuple[StepParts, float, float]:
        body, blend = self._find_body(mode, rows, routed_rows)
        gpu_ns, launch_ns = body.send_ns, 0.0
        for share, knot in blend:
            knot_gpu_ns, knot_launch_ns = self._knot_ns(body.eager, body.piecewise, knot)
            gpu_ns += share * knot_gpu_ns
            launch_ns += share * knot_launch_ns
        return body, gpu_ns, launch_ns

    def _time_knot(self, eager: float, piecewise: float, knot: _Knot) -> tuple[float, float]:
        """What some kernels take on the GPU, and what the host takes to launch them."""
        cost = self._cost(knot)
        gpu_ns = fsum(kind_times_ns(cost, self.fit, eager))
        return gpu_ns, host_calls_ns(cost, self.fit, eager, piecewise)


def step_ns(step: StepParts, fit: ServingFit, rounded: Callable[[Any], Any] = int) -> Any:
    linear, experts, attention, other, communication = kind_times_ns(step.cost, fit, step.eager)
    gpu_ns = (linear + experts + attention + other + communication) * step.stretch + step.send_ns
    calls_ns = host_calls_ns(step.cost, fit, step.eager, step.piecewise)
    time_ns = _with_host_ns(step, step.sequences, gpu_ns, calls_ns, fit, most)
    return rounded(time_ns) * (step.rows > 0)


def _launching_ns(step: StepParts, calls_ns: Any, fit: ServingFit) -> Any:
    return calls_ns * (1 + step.decodes * (fit.decode_launches - 1)) + step.timed_host_ns


def _with_host_ns(
    step: StepParts, sequences: Any, gpu_ns: Any, calls_ns: Any, fit: ServingFit, longer: Any
) -> Any:
    """Launches, fetches and the GPU's work overlap, and sampling follows the last of them."""
    host_ns = scheduling_ns(sequences, fit, step.eager) + _launching_ns(step, calls_ns, fit)
    device_ns = longer(gpu_ns, step.fetch_ns) + step.serial * scheduling_ns(sequences, fit)
    return longer(host_ns, device_ns) + sampling_ns(sequences, fit, step.logits_ns)


def _merged(chunks: tuple[Batch, ...]) -> _Lengths:
    """Like sequences that have as many rows, and as many query and key pairs, as the chunks."""
    sequences = rows = doubled_pairs = 0
    for chunk in chunks:
        chunk_rows = chunk.sequences * chunk.new_tokens
        sequences += chunk.sequences
        rows += chunk_rows
        doubled_pairs += chunk_rows * (2 * chunk.context_tokens - chunk.new_tokens)
    new_tokens = ceil_div(rows, sequences)
    return sequences, new_tokens, max((doubled_pairs // rows - new_tokens) // 2, 0)


@cache
def _on_rows(group: GroupName, mode: Mode, rows: int) -> tuple[tuple[float, _Knot], ...]:
    """Sites that follow the rows alone are priced at powers of two."""
    below = 1 << (rows.bit_length() - 1)
    lower: _Knot = group, "decode" if mode == "multi_seq" and below == 1 else mode, below, 1, 0
    if rows == below:
        return ((1.0, lower),)
    return (2 - rows / below, lower), (rows / below - 1, (group, mode, 2 * below, 1, 0))


def _knots(size: int, least_spacing: int) -> _Shares:
    """The priced sizes on either side of `size`. There are two in each doubling."""
    spacing = max(1 << size.bit_length() >> 2, least_spacing)
    if not (past := size % spacing):
        return ((1.0, size),)
    return (1 - past / spacing, size - past), (past / spacing, size - past + spacing)


def _exactly(size: int, least_spacing: int) -> _Shares:
    return ((1.0, size),)


def sharing_prefixes(shape: StepShape, prefix_tokens: int, prefixes: int) -> StepShape:
    """Sequences that attend to the same cached blocks read them from memory about once."""
    if (repeats := shape.decode_sequences - prefixes) <= 0 or not prefix_tokens:
        return shape
    shared_tokens = min(prefix_tokens, shape.decode_context_tokens // shape.decode_sequences)
    saved_tokens = int(repeats * shared_tokens * _SHARED_SAVING)
    return replace(shape, decode_context_tokens=shape.decode_context_tokens - saved_tokens)
