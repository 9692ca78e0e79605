"""A drafter that is a checkpoint of its own. It sits on the last pipeline stage."""

from msgspec import Struct
from msgspec.structs import replace

from met.checkpoint.model import Model
from met.circuit.build import has_experts
from met.circuit.graph import Block, Circuit
from met.circuit.layout import Layout
from met.planner.sharding import circuits_of


class Drafter(Struct, frozen=True):
    bytes: int = 0
    layers: tuple[Block, ...] = ()  # These take their share of the cache.
    model: Model | None = None  # Without its config, the sizes are those of a usual EAGLE head.
    error_bytes: int = 0  # If its method is not known either, it may be this much larger.


NO_DRAFTER = Drafter()


def drafter_of(target: Circuit, model: Model | None, method: str) -> Drafter:
    tp, hidden = target.layout.tp, target.model.hidden
    if model:
        model = replace(model, dtype=target.model.dtype)
        moe_tp = tp if has_experts(model) else 1
        circuit = circuits_of(model, ()).sharded(Layout(tp, moe_tp=moe_tp), target.kv_format)
        return Drafter(circuit.weight_bytes(), circuit.of("layers"), model)
    attending = (
        block
        for block in reversed(target.of("layers"))
        if any(cache.token_bytes for node in block.nodes for cache in node.op.caches())
    )
    # One dense layer with the projection before it, and an output head, all in 16 bits.
    parameters = hidden * (18 * hidden + target.model.vocab)
    layers = tuple(replace(block, layers=()) for block in attending)[:1]
    # A whole model that drafts is taken to have at most a quarter of its target's weights.
    error_bytes = target.weight_bytes() // 4 if method == "draft_model" else 0
    return Drafter(2 * parameters // tp, layers, None, error_bytes)
