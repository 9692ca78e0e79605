"""The time of one serving step, which may mix decoding sequences with chunks of prompts.

    timer = StepTimer(deployment, pricer, calibration)
    timer.time_ns(StepShape(32, 32 * 1500, chunks=(Batch(1, 512, 512),)))

`step_ns` takes numbers or, in the fit, arrays of them.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from math import fsum
from operator import add
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from met.circuit.step import Batch, Step
from met.cost.kernel_pricer import KernelPricer
from met.cost.physics import most
from met.formats import Mode, ceil_div
from met.planner.deployment import Deployment
from met.serving.calibration import ServingCalibration, ServingFit
from met.serving.site_groups import SharedSites, group_sites
from met.serving.step_cost import StepCost, host_calls_ns, kind_times_ns, sampling_ns, transfers_ns

_Lengths = tuple[int, int, int]  # A batch's sequences, and the new and cached tokens of each.
_Shares = tuple[tuple[float, int], ...]  # Lengths in tokens, each with its share of a blend.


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
    stretch: float = 1.0  # A full pipeline moves at the pace of its longest stage.


IDLE = StepParts(StepCost(), 0, 0, 0, 0, 0)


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
        self.fit = calibration.coefficients(pricer.engine, pricer.device.card)
        self._deployment, self._draft = deployment, draft
        self._decode_tokens = 1 if draft else 1 + deployment.settings.draft_tokens
        self._decode_mode: Mode = "verify" if self._decode_tokens > 1 else "multi_seq"
        if draft:
            self._decode_mode = "draft"
        self._sites = group_sites(deployment, pricer, {} if shared is None else shared, draft=draft)
        self._body = cache(self._price_body)
        self._body_ns = cache(self._time_body)
        self._head_ns = cache(self._time_head)
        self._attention_ns = cache(self._time_attention)

    def time_ns(self, shape: StepShape) -> int:
        """This is `step_ns` of the step's `parts`, added up from times that are remembered."""
        mode, rows, sequences = self._count(shape)
        if not rows:
            return 0
        eager, fetch_ns, gpu_ns, launch_ns = self._body_ns(mode, rows, shape.routed_rows)
        head_gpu_ns, head_launch_ns = self._head_ns(eager, sequences if shape.chunks else rows)
        gpu_ns += head_gpu_ns
        launch_ns += head_launch_ns
        for share, lengths in self._attention_batches(shape, _knots):
            batch_gpu_ns, batch_launch_ns = self._attention_ns(eager, mode, lengths)
            gpu_ns += share * batch_gpu_ns
            launch_ns += share * batch_launch_ns
        return int(max(launch_ns, fetch_ns, gpu_ns) + sampling_ns(sequences, self.fit))

    def parts(self, shape: StepShape, *, exact: bool = False) -> StepParts:
        """With `exact`, attention is priced at the step's own lengths, and is not interpolated."""
        mode, rows, sequences = self._count(shape)
        if not rows:
            return IDLE
        body = self._body(mode, rows, shape.routed_rows)
        cost = map(add, body.cost, self._price_head(sequences if shape.chunks else rows))
        for share, lengths in self._attention_batches(shape, _exactly if exact else _knots):
            cost = map(add, cost, [share * field for field in self._price_attention(mode, lengths)])
        return replace(body, cost=StepCost._make(cost), sequences=sequences)

    def _count(self, shape: StepShape) -> tuple[Mode, int, int]:
        """The step's mode, rows and sequences."""
        sequences = shape.decode_sequences
        rows = sequences * self._decode_tokens
        for chunk in shape.chunks:
            sequences += chunk.sequences
            rows += chunk.sequences * chunk.new_tokens
        return "prefill" if shape.chunks else self._decode_mode, rows, sequences

    def _attention_batches(
        self, shape: StepShape, around: Callable[[int], _Shares]
    ) -> list[tuple[float, _Lengths]]:
        """One launch for all decoding and one for all chunks, each a blend of nearby batches."""
        batches = []
        if sequences := shape.decode_sequences:
            cached_tokens = max(shape.decode_context_tokens // sequences - self._decode_tokens, 0)
            for share, cached in around(cached_tokens):
                batches.append((share, (sequences, self._decode_tokens, cached)))
        if shape.chunks:
            sequences, new_tokens, cached_tokens = _merged(shape.chunks)
            for new_share, new in around(new_tokens):
                for share, cached in around(cached_tokens):
                    batches.append((new_share * share, (sequences, new, cached)))
        return batches

    def _price_body(self, mode: Mode, rows: int, routed_rows: int) -> StepParts:
        """All that depends on the rows alone, which leaves out attention and the output head."""
        deployment, sites, step = self._deployment, self._sites, Step((Batch(rows, 1, 1),))
        graph, graph_rows = (
            deployment.replays_graph(mode, step),
            deployment.memory.limits.graph_rows,
        )
        padded_rows = graph_rows[bisect_left(graph_rows, rows)] if graph else rows
        routed = sites["routed"].on_rows(mode, routed_rows or padded_rows)
        cost = map(add, sites["dense"].on_rows(mode, padded_rows), routed)
        cost = map(add, cost, sites["small"].on_line(padded_rows))
        # The draft head is on the last stage, and is never offloaded.
        send_ns, fetch_ns = (0, 0) if self._draft else transfers_ns(deployment, step)
        host_ns = 0
        if deployment.settings.enforce_eager:
            host_ns = sites["dense"].timed_host_ns + sites["head"].timed_host_ns
        return StepParts(StepCost._make(cost), rows, 0, not graph, send_ns, fetch_ns, host_ns)

    def _price_head(self, logits: int) -> StepCost:
        return self._sites["head"].on_rows("multi_seq", logits)

    def _price_attention(self, mode: Mode, lengths: _Lengths) -> StepCost:
        sequences, new_tokens, cached_tokens = lengths
        if mode == "prefill" and new_tokens == 1:
            mode = "multi_seq"
        batch = Batch(sequences, new_tokens, cached_tokens + new_tokens)
        return self._sites["attention"].on(mode, batch)

    def _time_body(self, mode: Mode, rows: int, routed_rows: int) -> tuple[float, ...]:
        body = self._body(mode, rows, routed_rows)
        gpu_ns = self._time(body.eager, body.cost)[0] + body.send_ns
        return body.eager, body.fetch_ns, gpu_ns, launching_ns(body, self.fit)

    def _time_head(self, eager: float, logits: int) -> tuple[float, float]:
        return self._time(eager, self._price_head(logits))

    def _time_attention(self, eager: float, mode: Mode, lengths: _Lengths) -> tuple[float, float]:
        return self._time(eager, self._price_attention(mode, lengths))

    def _time(self, eager: float, cost: StepCost) -> tuple[float, float]:
        """What some kernels take on the GPU, and what the host takes to launch them."""
        gpu_ns = fsum(kind_times_ns(cost, self.fit, eager))
        return gpu_ns, eager * 1e3 * self.fit.launch_us * cost.host_calls


def step_ns(step: StepParts, fit: ServingFit, rounded: Callable[[Any], Any] = int) -> Any:
    """Launches, fetches and the GPU's work overlap, and sampling follows the last of them."""
    linear, experts, attention, other, communication = kind_times_ns(step.cost, fit, step.eager)
    kernels_ns = rounded((linear + experts + attention + other) * step.stretch)
    link_ns = rounded(communication * step.stretch + step.send_ns)
    busy_ns = most(most(rounded(launching_ns(step, fit)), step.fetch_ns), kernels_ns + link_ns)
    return busy_ns + rounded(sampling_ns(step.sequences, fit)) * (step.rows > 0)


def launching_ns(step: StepParts, fit: ServingFit) -> Any:
    return step.eager * host_calls_ns(step.cost.host_calls, fit) + step.timed_host_ns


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


def _knots(tokens: int) -> _Shares:
    """The priced lengths on either side of `tokens`. There are four in each doubling."""
    spacing = 1 << max(tokens.bit_length() - 3, 0)
    if not (past := tokens % spacing):
        return _exactly(tokens)
    return (1 - past / spacing, tokens - past), (past / spacing, tokens - past + spacing)


def _exactly(tokens: int) -> _Shares:
    return ((1.0, tokens),)
