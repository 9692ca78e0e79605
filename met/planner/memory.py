"""Fit weights, overhead and cache into each GPU, by the engine's own rule."""

from msgspec import Struct

from met.engines.defaults import EngineDefaults
from met.planner.cache import KvPool, make_pools
from met.planner.overhead import GRAPH_BYTES_PER_LAYER, OverheadFit, demand_of
from met.planner.plan import KernelChooser, Site
from met.planner.resident import Resident


class Limits(Struct, frozen=True):
    """The server's settings, with its defaults filled in."""

    utilization: float
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    graph_rows: tuple[int, ...]  # The sizes that have a captured graph.


class Stage(Struct, frozen=True):
    """One GPU of one pipeline stage."""

    weights_bytes: int  # Offloaded weights are not among these.
    offloaded_bytes: int
    graph_bytes: int
    cache_bytes: int  # This is below zero when the rest does not fit.
    pool: KvPool

    @property
    def usable_bytes(self) -> int:
        return max(self.cache_bytes, 0) // self.pool.unit_bytes * self.pool.unit_bytes


class MemoryFit(Struct, frozen=True):
    limits: Limits
    activation_bytes: int
    non_torch_bytes: int
    stages: tuple[Stage, ...]

    @property
    def fullest(self) -> Stage:
        return max(self.stages, key=lambda stage: stage.weights_bytes)

    @property
    def request_bytes(self) -> int:
        tokens, batched = self.limits.max_model_len, self.limits.max_num_batched_tokens
        return max(stage.pool.request_bytes(tokens, batched) for stage in self.stages)

    def concurrency(self, tokens: int, batched_tokens: int | None = None) -> float:
        """How many requests of this length the cache holds, on one data-parallel rank."""
        batched = batched_tokens or self.limits.max_num_batched_tokens
        return min(
            stage.usable_bytes / max(stage.pool.request_bytes(tokens, batched), 1)
            for stage in self.stages
        )

    @property
    def fits(self) -> bool:
        return self.concurrency(self.limits.max_model_len) >= 1

    @property
    def longest_tokens(self) -> int:
        """The longest request that fits, up to `max_model_len`."""
        batched, most = self.limits.max_num_batched_tokens, self.limits.max_model_len
        return min(
            stage.pool.longest_tokens(stage.usable_bytes, batched, most)
            if stage.usable_bytes
            else 0
            for stage in self.stages
        )


def _limits(chooser: KernelChooser, server: EngineDefaults) -> Limits:
    circuit, device, settings = chooser.circuit, chooser.device, chooser.settings
    batched = settings.max_num_batched_tokens or server.max_num_batched_tokens
    sequences = settings.max_num_seqs or min(server.max_num_seqs, batched)
    gpus = circuit.layout.tp * circuit.layout.pp
    usual = server.default_utilization(device.memory_mib, gpus, batched)
    short_tokens = circuit.model.unstretched_tokens if server.longrope_starts_short else 0
    return Limits(
        utilization=settings.gpu_memory_utilization or usual,
        max_model_len=max(settings.max_model_len or 0, 0)
        or short_tokens
        or circuit.model.max_tokens,
        max_num_seqs=sequences,
        max_num_batched_tokens=batched,
        graph_rows=() if settings.enforce_eager else server.graph_sizes(sequences),
    )


def fit_memory(chooser: KernelChooser, sites: tuple[Site, ...], overhead: OverheadFit) -> MemoryFit:
    """`sites` are the loaded products' and attention's: they pad weights and set the block size."""
    circuit, device, settings = chooser.circuit, chooser.device, chooser.settings
    model, layout = circuit.model, circuit.layout
    server = chooser.catalog.server_for(layout.tp)
    limits = _limits(chooser, server)
    demand = demand_of(circuit, device, limits.max_num_batched_tokens, limits.max_num_seqs)
    activation, non_torch = demand.activation_bytes(overhead), demand.non_torch_bytes(overhead)
    block_tokens = max(site.choice.block_tokens for site in sites) or server.block_tokens
    graphs = len(limits.graph_rows) if server.graphs_in_budget(model.model_type) else 0

    resident = Resident(circuit, sites, server)
    loaded = [
        tuple(block for block in held if settings.draft_tokens or block.part != "draft")
        for held in circuit.stages()
    ]
    pools = make_pools(loaded, block_tokens, settings.draft_tokens)
    stages = []
    for blocks, pool in zip(loaded, pools, strict=True):
        depth = sum(block.count for block in blocks if block.part == "layers")
        in_layers, others = resident.layer_bytes(blocks), resident.other_bytes(blocks)
        offloaded = min(int(settings.offload_gib * 2**30), in_layers)
        weights = in_layers + others + model.correction_bytes // (layout.tp * layout.pp) - offloaded
        graph_bytes = graphs * GRAPH_BYTES_PER_LAYER * depth
        cache_bytes = server.cache_bytes(
            device.memory_bytes,
            limits.utilization,
            weights_bytes=weights,
            activation_bytes=activation,
            non_torch_bytes=non_torch,
            graph_bytes=graph_bytes,
        )
        stages.append(Stage(weights, offloaded, graph_bytes, cache_bytes, pool))
    return MemoryFit(limits, activation, non_torch, tuple(stages))
