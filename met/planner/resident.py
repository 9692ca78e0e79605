"""The bytes of weights that an engine keeps on each GPU: the circuit's, padded and copied."""

from msgspec.structs import replace

from met.circuit import ops
from met.circuit.graph import Block, Circuit, Node, Weight, distinct_weights
from met.engines.defaults import EngineDefaults
from met.engines.query import Choice
from met.engines.settings import Settings
from met.formats import parse_format, round_up
from met.planner.plan import Site


class Resident:
    def __init__(self, circuit: Circuit, sites: tuple[Site, ...], server: EngineDefaults) -> None:
        model_type, layout = circuit.model.model_type, circuit.layout
        self._choices = {id(site.node): site.choice for site in sites}
        self._on_every_stage: tuple[Block, ...] = ()
        if layout.pp > 1 and model_type in server.embedding_on_every_stage:
            self._on_every_stage += circuit.of("embedding")
        if layout.pp > 1 and model_type in server.head_on_every_stage:
            self._on_every_stage += circuit.of("head")
        by_sequence = min(layout.tp, layout.dp, layout.moe_ep) > 1
        whole = by_sequence and model_type in server.whole_shared_experts
        # Stages hold the same few blocks, so each block's layer is weighed once.
        self._layer_bytes = {}
        for block in circuit.of("layers"):
            other_shards = (layout.tp - 1) * _shared_expert_bytes(block) if whole else 0
            own = _loaded_bytes((block,), self._choices) // block.count
            self._layer_bytes[id(block.nodes)] = own + other_shards

    def layer_bytes(self, stage: tuple[Block, ...]) -> int:
        layers = (block for block in stage if block.part == "layers")
        return sum(block.count * self._layer_bytes[id(block.nodes)] for block in layers)

    def other_bytes(self, stage: tuple[Block, ...]) -> int:
        """Of tables, towers and the draft head, which are never offloaded."""
        others = tuple(block for block in stage if block.part != "layers")
        return _loaded_bytes(others + self._on_every_stage, self._choices)


def lora_bytes(stage: tuple[Block, ...], settings: Settings) -> int:
    """Every slot holds two thin 16-bit matrices for each of the model's own."""
    if not settings.enable_lora:
        return 0
    sides = sum(
        block.count * matrix.experts * sum(matrix.shape)
        for block in stage
        if block.part not in ("draft", "tower")
        for node in block.nodes
        for matrix in node.matrices
    )
    return 2 * sides * (settings.max_loras or 1) * (settings.max_lora_rank or 16)


def _shared_expert_bytes(block: Block) -> int:
    shared = (node for node in block.nodes if node.role and "shared_expert" in node.site)
    return sum(matrix.bytes for node in shared for matrix in node.matrices)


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
        return weight.bytes + 2 * weight.elements  # Absorbing it needs a 16-bit copy.
    if choice.n_multiple == choice.k_multiple == 1:
        return weight.bytes
    rows, columns = weight.shape
    if isinstance(node.op, ops.Moe):
        multiples = (choice.n_multiple, choice.k_multiple)
        if weight is node.matrices[-1]:  # The output matrix has the two widths swapped.
            multiples = multiples[::-1]
        shape = round_up(rows, multiples[0]), round_up(columns, multiples[1])
    else:
        # A fused product is padded once, after its last part.
        total = sum(matrix.shape[0] for matrix in node.matrices)
        extra = round_up(total, choice.n_multiple) - total if weight is node.matrices[-1] else 0
        shape = rows + extra, round_up(columns, choice.k_multiple)
    return replace(weight, shape=shape).bytes
