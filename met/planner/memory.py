"""Fit weights, overhead and cache into each GPU, by the engine's own rule."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from met.engines.settings import AUTO_LEN
from met.planner.cache import KvPool, Room, make_pools
from met.planner.drafter import Drafter
from met.planner.fixed_pools import make_fixed_pools, static_share, workspace_bytes
from met.planner.limits import Limits, limits_of
from met.planner.overhead import GRAPH_BYTES_PER_LAYER, OverheadFit, demand_of, encoder_bytes
from met.planner.plan import KernelChooser, Site
from met.planner.resident import Resident, lora_bytes

# How an engine divides each stage's cache, by the `cache_policy` of its [server].
POLICIES: dict[str, Callable[[Room], list[KvPool]]] = {
    "paged": make_pools,
    "fixed_pools": make_fixed_pools,
}


class Stage(Struct, frozen=True):
    """One GPU of one pipeline stage."""

    weights_bytes: int  # Offloaded weights are not among these.
    offloaded_bytes: int
    graph_bytes: int
    cache_bytes: int  # This is below zero when the rest does not fit.
    pool: KvPool

    @property
    def usable_bytes(self) -> int:
        return self.pool.usable_bytes(self.cache_bytes)


class MemoryFit(Struct, frozen=True):
    limits: Limits
    activation_bytes: int
    non_torch_bytes: int
    stages: tuple[Stage, ...]
    workspace_bytes: int = 0  # This is allocated last, from what the budget leaves free.
    # If the cache's size was given, this is what the GPU has left, which may be below zero.
    left_bytes: int | None = None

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
            stage.pool.concurrency(stage.usable_bytes, tokens, batched) for stage in self.stages
        )

    @property
    def fits(self) -> bool:
        tokens, batched = self.limits.max_model_len, self.limits.max_num_batched_tokens
        holds = (stage.pool.holds(stage.usable_bytes, tokens, batched) for stage in self.stages)
        return (self.left_bytes or 0) >= 0 and all(holds)

    def less(self, lost_bytes: int) -> "MemoryFit":
        """The same fit with less memory to spare."""
        if self.left_bytes is not None:
            return replace(self, left_bytes=self.left_bytes - lost_bytes)
        stages = (replace(one, cache_bytes=one.cache_bytes - lost_bytes) for one in self.stages)
        return replace(self, stages=tuple(stages))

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


def fit_memory(
    chooser: KernelChooser, sites: tuple[Site, ...], overhead: OverheadFit, drafter: Drafter
) -> MemoryFit:
    """`sites` are the loaded products' and attention's: they pad weights and set the block size."""
    circuit, device, settings = chooser.circuit, chooser.device, chooser.settings
    model, layout = circuit.model, circuit.layout
    server = chooser.catalog.server_for(
        layout.tp * (layout.dp if chooser.catalog.launch.attention_dp else 1)
    )
    limits = limits_of(chooser, server)
    if drafter.model and server.drafter_limits_context:
        limits = replace(limits, max_model_len=min(limits.max_model_len, drafter.model.max_tokens))
    demand = demand_of(circuit, device, limits.max_num_batched_tokens, limits.max_num_seqs)
    activation, non_torch = demand.activation_bytes(overhead), demand.non_torch_bytes(overhead)
    if not settings.skip_mm_profiling:  # The encoder's peak is over before the model's begins.
        patches = server.encoder_patches.get(model.model_type, 0)
        activation = max(activation, encoder_bytes(model, patches))
    non_torch += int(server.host_mib * 2**20) if device.shared_memory else 0
    needed_tokens = max(site.choice.block_tokens for site in sites)
    block_tokens = settings.block_size or needed_tokens or server.block_tokens
    graphs = len(limits.graph_rows) if server.graphs_in_budget(model.model_type) else 0

    resident = Resident(circuit, sites, server)
    loaded = [
        tuple(block for block in held if settings.draft_tokens or block.part != "draft")
        for held in circuit.stages()
    ]
    held, free_bytes = [], []
    for blocks in loaded:
        depth = sum(block.count for block in blocks if block.part == "layers")
        in_layers, others = resident.layer_bytes(blocks), resident.other_bytes(blocks)
        offloaded = min(int(settings.offload_gib * 2**30), in_layers)
        weights = in_layers + others + model.correction_bytes // (layout.tp * layout.pp) - offloaded
        weights += lora_bytes(blocks, settings) + (drafter.bytes if blocks is loaded[-1] else 0)
        graph_bytes = graphs * GRAPH_BYTES_PER_LAYER * depth
        cache_bytes = server.cache_bytes(
            device.memory_bytes,
            static_share(server, sites, limits),
            weights_bytes=weights,
            activation_bytes=activation,
            non_torch_bytes=non_torch,
            graph_bytes=graph_bytes,
        )
        held.append(
            (weights, offloaded, graph_bytes, settings.kv_cache_memory_bytes or cache_bytes)
        )
        free_bytes.append(device.memory_bytes - weights - activation - non_torch - graph_bytes)
    loaded[-1] += drafter.layers
    room = Room(chooser, server, limits, loaded, [sizes[-1] for sizes in held], block_tokens, sites)
    pools = POLICIES[server.cache_policy](room)
    stages = tuple(Stage(*sizes, pool) for sizes, pool in zip(held, pools, strict=True))
    if count := settings.num_gpu_blocks_override:
        stages = tuple(replace(one, cache_bytes=count * one.pool.unit_bytes) for one in stages)
    if caps := [pool.most_requests for pool in pools if pool.most_requests]:
        seqs = min(caps)
        graph_rows = limits.graph_rows and server.graph_sizes(seqs)
        limits = replace(limits, max_num_seqs=seqs, graph_rows=graph_rows)
    fit = MemoryFit(limits, activation, non_torch, stages, workspace_bytes(room, pools[0]))
    if settings.kv_cache_memory_bytes or settings.num_gpu_blocks_override:
        left = (free - one.cache_bytes for one, free in zip(stages, free_bytes, strict=True))
        fit = replace(fit, left_bytes=min(left))
    shrinks = server.shrinks_context or settings.max_model_len == AUTO_LEN
    if shrinks and not fit.fits and (longest := fit.longest_tokens):
        return replace(fit, limits=replace(limits, max_model_len=longest))
    return fit
