"""Fit weights, overhead and cache into each GPU, by the engine's own rule."""

from msgspec import Struct
from msgspec.structs import replace

from met.catalog.query import Choice
from met.catalog.server import Server
from met.circuit import ops
from met.circuit.graph import Block, Circuit, Node, Weight, distinct_weights
from met.formats import parse_format, round_up
from met.hardware.device import Device
from met.planner.cache import Pool, make_pool
from met.planner.overhead import GRAPH_BYTES_PER_LAYER, Coefficients, demand_of
from met.planner.plan import Site
from met.planner.settings import Settings


class Limits(Struct, frozen=True):
    """The server's settings, with its defaults filled in."""

    utilization: float
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    graph_rows: tuple[int, ...]  # the sizes that have a captured graph


class Stage(Struct, frozen=True):
    """One GPU of one pipeline stage."""

    weights_bytes: int  # on the GPU
    offloaded_bytes: int
    graph_bytes: int
    cache_bytes: int  # below zero when the rest does not fit
    pool: Pool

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

    @property
    def state_slots(self) -> int | None:
        """With recurrent layers, the most sequences that vLLM will capture graphs for."""
        recurrent = [stage for stage in self.stages if stage.pool.recurrent]
        return min((each.usable_bytes // each.pool.unit_bytes for each in recurrent), default=None)


def limits_of(circuit: Circuit, device: Device, server: Server, settings: Settings) -> Limits:
    batched = settings.max_num_batched_tokens or server.max_num_batched_tokens
    sequences = settings.max_num_seqs or min(server.max_num_seqs, batched)
    gpus = circuit.layout.tp * circuit.layout.pp
    usual = server.default_utilization(device.memory_mib, gpus, batched)
    return Limits(
        utilization=settings.gpu_memory_utilization or usual,
        max_model_len=settings.max_model_len or circuit.model.max_tokens,
        max_num_seqs=sequences,
        max_num_batched_tokens=batched,
        graph_rows=() if settings.enforce_eager else server.graph_sizes(sequences),
    )


def fit_memory(
    circuit: Circuit,
    sites: tuple[Site, ...],
    device: Device,
    server: Server,
    settings: Settings,
    overhead: Coefficients,
) -> MemoryFit:
    """`sites` are the loaded products' and attention's: they pad weights and set the block size."""
    model, layout = circuit.model, circuit.layout
    limits = limits_of(circuit, device, server, settings)
    demand = demand_of(circuit, device, limits.max_num_batched_tokens, limits.max_num_seqs)
    activation, non_torch = demand.activation_bytes(overhead), demand.non_torch_bytes(overhead)
    choices = {id(site.node): site.choice for site in sites}
    block_tokens = max(site.choice.block_tokens for site in sites) or server.block_tokens
    graphs = len(limits.graph_rows) * server.graphs_in_budget(model.model_type)

    # Stages hold the same few blocks, so each block's layer is weighed once.
    layer_bytes = {
        id(block.nodes): _loaded_bytes((block,), choices) // block.count
        for block in circuit.of("layers")
    }
    stages = []
    for held in circuit.stages():
        blocks = tuple(block for block in held if settings.draft_tokens or block.part != "draft")
        layers = tuple(block for block in blocks if block.part == "layers")
        in_layers = sum(block.count * layer_bytes[id(block.nodes)] for block in layers)
        others = _loaded_bytes(tuple(block for block in blocks if block.part != "layers"), choices)
        offloaded = min(int(settings.offload_gib * 2**30), in_layers)
        weights = in_layers + others + model.correction_bytes // (layout.tp * layout.pp) - offloaded
        graph_bytes = graphs * GRAPH_BYTES_PER_LAYER * sum(block.count for block in layers)
        cache_bytes = server.cache_bytes(
            device.memory_bytes,
            limits.utilization,
            weights_bytes=weights,
            activation_bytes=activation,
            non_torch_bytes=non_torch,
            graph_bytes=graph_bytes,
        )
        pool = make_pool(blocks, block_tokens, settings.draft_tokens)
        stages.append(Stage(weights, offloaded, graph_bytes, cache_bytes, pool))
    return MemoryFit(limits, activation, non_torch, tuple(stages))


def _loaded_bytes(blocks: tuple[Block, ...], choices: dict[int, Choice]) -> int:
    return sum(
        count * _resident_bytes(node, weight, choices.get(id(node)))
        for node, weight, count in distinct_weights(blocks)
    )


def _resident_bytes(node: Node, weight: Weight, choice: Choice | None) -> int:
    """A weight as its kernel keeps it."""
    if choice is None or len(weight.shape) != 2:
        return weight.bytes
    if isinstance(node.op, ops.AttendLatent) and parse_format(weight.format).quantised:
        return weight.bytes + 2 * weight.elements  # and a 16-bit copy, to absorb
    if choice.n_multiple == choice.k_multiple == 1:
        return weight.bytes
    rows, columns = weight.shape
    if isinstance(node.op, ops.Moe):
        multiples = (choice.n_multiple, choice.k_multiple)
        if weight is node.matrices[-1]:  # the output matrix has the two widths the other way round
            multiples = multiples[::-1]
        shape = round_up(rows, multiples[0]), round_up(columns, multiples[1])
    else:
        # A fused product is padded once, after its last part.
        total = sum(matrix.shape[0] for matrix in node.matrices)
        extra = round_up(total, choice.n_multiple) - total if weight is node.matrices[-1] else 0
        shape = rows + extra, round_up(columns, choice.k_multiple)
    return replace(weight, shape=shape).bytes
