"""The few steps that stand for continuous batching under a load. No coefficient enters here."""

from bisect import bisect_left
from typing import Literal

from msgspec import Struct

from met.circuit.step import Batch, Step
from met.cost.kernel_pricer import KernelPricer
from met.formats import Mode, ceil_div
from met.planner.deployment import Deployment
from met.serving.load import Load
from met.serving.step_pricer import SharedSites, StepPricer
from met.serving.transfers import fetch_ns, fetched_bytes, send_ns
from met.serving.work import StepCost

BatchLimit = Literal["cache", "max_num_seqs", "max_num_batched_tokens"]
_PREFILL_APART = ("sglang",)  # these pause decoding for a prompt, where others mix the two
_BALANCE_RANKS = ("trtllm",)  # as its runs with attention data parallelism show


class Pass(Struct, frozen=True):
    """One step on one data-parallel rank, through every pipeline stage."""

    work: StepCost
    rows: float
    sequences: float
    eager: float  # 1 if the host launches each kernel, else 0
    send_ns: float  # between stages
    fetch_ns: float  # of offloaded weights
    stretch: float = 1.0  # a full pipeline moves at the pace of its longest stage
    timed_host_ns: float = 0.0  # what uncompiled kernels add to the host's launches


class Schedule(Struct, frozen=True):
    """In the fit, each number here is an array with an element for each run."""

    decode: Pass
    draft: Pass | None
    chunk: Pass  # a step that holds one prompt's chunk, beside the sequences that decode
    packed: Pass  # a step that is full of prompts
    chunks_in_turn: float  # of one prompt; in a pipeline, its chunks overlap
    packed_prompts: float  # that a packed step gets through, on all ranks and stages
    mixes: float  # 1 if sequences decode in a step that holds a prompt, else 0
    gathered: float  # prompts that the engine holds back, to fill them on all ranks at once
    running: float  # requests whose steps hold one another up
    queued: float  # requests that wait for their place
    drafts: float
    tokens_per_step: float
    input_tokens: float
    output_tokens: float
    equal_lengths: float


class Scheduler:
    def __init__(self, deployment: Deployment, pricer: KernelPricer, shared: SharedSites) -> None:
        self._deployment, self._limits = deployment, deployment.memory.limits
        circuit, layout = deployment.circuit, deployment.circuit.layout
        self._model = StepPricer(deployment, pricer, shared)
        self._head = None
        if deployment.settings.draft_tokens and circuit.model.draft:
            self._head = StepPricer(deployment, pricer, shared, draft=True)
        # Ranks that share experts take every step together; others are servers of their own.
        self.ranks = layout.dp if layout.moe_tp * layout.moe_ep > 1 else 1
        self.replicas = layout.dp // self.ranks
        self._stages, depth = layout.pp, circuit.model.depth
        self._stretch = layout.pp * ceil_div(depth, layout.pp) / depth
        self._mixes = pricer.engine not in _PREFILL_APART
        self._gathered = self.ranks if pricer.engine in _BALANCE_RANKS else 1
        self._places: dict[tuple[int, ...], tuple[int, BatchLimit]] = {}
        self._packed: dict[tuple[int, int], tuple[Pass, float]] = {}

    def places(self, load: Load) -> tuple[int, BatchLimit]:
        """How many requests one rank runs at once, and what stops it there."""
        key = (load.input_tokens, load.output_tokens, load.prefix_tokens, load.draft_tokens)
        if key not in self._places:
            # A request is in the batch for a step of each output token.
            request_rows = load.output_tokens * (1 + load.draft_tokens) + load.prefill_tokens
            budget_rows = self._limits.max_num_batched_tokens * self._stages
            limits: dict[BatchLimit, float] = {
                "cache": self._cached_requests(load),
                "max_num_seqs": self._limits.max_num_seqs,
                "max_num_batched_tokens": budget_rows * load.output_tokens / request_rows,
            }
            limit = min(limits, key=lambda name: limits[name])
            self._places[key] = max(int(limits[limit]), 1), limit
        return self._places[key]

    def schedule(self, load: Load, places: int) -> Schedule:
        clients = ceil_div(load.concurrency, self.replicas)
        running = min(clients, places * self.ranks)
        decoding, decode = self.decode(load, running)
        beside = (decoding,) if self._mixes and running > 1 else ()
        chunks, chunk = self.chunk(load, beside)
        packed, prompts = self.packed(load)
        draft = None
        if self._head and load.draft_tokens:
            step = Step((Batch(decoding.sequences, 1, decoding.context_tokens),))
            draft = self._pass(self._head, "draft", step)
        return Schedule(
            decode=decode,
            draft=draft,
            chunk=chunk,
            packed=packed,
            chunks_in_turn=chunks,
            packed_prompts=prompts,
            mixes=len(beside),
            gathered=self._gathered,
            running=running,
            queued=clients - running,
            drafts=load.draft_tokens,
            tokens_per_step=load.tokens_per_step,
            input_tokens=load.input_tokens,
            output_tokens=load.output_tokens,
            equal_lengths=load.equal_lengths,
        )

    def decode(self, load: Load, running: int) -> tuple[Batch, Pass]:
        """Each pipeline stage holds a batch of its own."""
        on_rank = ceil_div(running, self.ranks)
        context_tokens = load.input_tokens + load.output_tokens // 2 + load.draft_tokens + 1
        batch = Batch(ceil_div(on_rank, self._stages), 1 + load.draft_tokens, context_tokens)
        mode: Mode = "verify" if load.draft_tokens else "multi_seq"
        stretch = self._stretch if on_rank >= self._stages else 1.0
        return batch, self._pass(self._model, mode, Step((batch,), True), stretch=stretch)

    def chunk(self, load: Load, beside: tuple[Batch, ...] = ()) -> tuple[float, Pass]:
        """How many steps in turn a prompt takes, and the mean of the steps that hold them."""
        new_tokens, decode_rows = load.prefill_tokens, Step(beside).rows
        chunks = ceil_div(new_tokens, self._limits.max_num_batched_tokens)
        rows = ceil_div(new_tokens, chunks)
        batch = Batch(1, rows, load.input_tokens - (new_tokens - rows) // 2)
        routed_rows = decode_rows + ceil_div(rows, self.ranks)
        step = self._pass(self._model, "prefill", Step((*beside, batch)), routed_rows)
        return 1 + (chunks - 1) / self._stages, step

    def packed(self, load: Load) -> tuple[Pass, float]:
        if (key := (load.input_tokens, load.prefix_tokens)) not in self._packed:
            new_tokens, budget = load.prefill_tokens, self._limits.max_num_batched_tokens
            rows = min(new_tokens, budget)
            sequences = min(budget // rows, self._limits.max_num_seqs)
            batch = Batch(sequences, rows, load.input_tokens - (new_tokens - rows) // 2)
            step = self._pass(self._model, "prefill", Step((batch,)), stretch=self._stretch)
            self._packed[key] = step, step.rows / new_tokens * self.ranks * self._stages
        return self._packed[key]

    def _pass(
        self, pricer: StepPricer, mode: Mode, step: Step, routed_rows: int = 0, stretch: float = 1
    ) -> Pass:
        rows, sizes = step.rows, self._limits.graph_rows
        graph = self._deployment.replays_graph(mode, step)
        padded = sizes[bisect_left(sizes, rows)] if graph else rows
        work = pricer.work(mode, step, padded, routed_rows or padded)
        moves = mode != "draft"  # the draft head is on the last stage, and is never offloaded
        return Pass(
            work=work,
            rows=rows,
            sequences=step.sequences,
            eager=not graph,
            send_ns=self._send_ns(rows) if moves else 0,
            fetch_ns=self._fetch_ns(step) if moves else 0,
            stretch=stretch,
            timed_host_ns=pricer.timed_host_ns if self._deployment.settings.enforce_eager else 0,
        )

    def _send_ns(self, rows: int) -> int:
        it, hops = self._deployment, self._stages - 1
        return hops * send_ns(it.circuit, it.device, rows) if hops else 0

    def _fetch_ns(self, step: Step) -> int:
        it = self._deployment
        if not it.settings.offload_gib:
            return 0
        size_bytes = sum(
            block.count * fetched_bytes(block, held, stage, step)
            for held, stage in zip(it.circuit.stages(), it.memory.stages, strict=True)
            for block in held
        )
        return fetch_ns(it.device, size_bytes)

    def _cached_requests(self, load: Load) -> float:
        """Each request needs room for its whole length, and all share the prefix."""
        counts = []
        for stage in self._deployment.memory.stages:
            shared_bytes = sum(
                group.block_bytes * (load.prefix_tokens // group.block_tokens)
                for group in stage.pool.groups
                if group.cache.token_bytes
                and not (group.cache.window_tokens or group.cache.chunk_tokens)
            )
            own_bytes = stage.pool.request_bytes(load.tokens, 1) - shared_bytes
            counts.append((stage.usable_bytes - shared_bytes) / max(own_bytes, 1))
        return min(counts)
