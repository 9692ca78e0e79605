"""Memory that an engine measures in a dummy run, and that a planner can only estimate."""

from msgspec import Struct

from met.checkpoint.model import Model
from met.circuit import ops
from met.circuit.graph import Circuit
from met.files import convert, read_versioned_toml
from met.hardware.device import Device
from met.tree import Tree

FILE = "calibration/memory.toml"
# Assumed: the logs that we fit predate the subtraction of graph memory.
GRAPH_BYTES_PER_LAYER = 256 << 10
_DISPATCHED_TOKENS = 256  # DeepEP's low-latency buffers are assumed to hold this many of a rank's.


class OverheadFit(Struct, frozen=True, forbid_unknown_fields=True):
    base_gib: float
    link_gib: float  # GPUs that share a fast link keep communication buffers.
    per_logit_byte: float  # The sampler keeps several copies of the logits.
    per_live_byte: float
    worst_error_gib: float  # This was measured with each model left out of the fit.


class Demand(Struct, frozen=True):
    """What the circuit says about the dummy run's size."""

    logit_bytes: int
    live_bytes: int  # The widest node's operands, with the residual.
    workspace_bytes: int  # The experts' buffers.
    linked: bool

    def activation_bytes(self, fit: OverheadFit) -> int:
        scaled = fit.per_logit_byte * self.logit_bytes + fit.per_live_byte * self.live_bytes
        return int(scaled) + self.workspace_bytes

    def non_torch_bytes(self, fit: OverheadFit) -> int:
        return int((fit.base_gib + fit.link_gib * self.linked) * 2**30)


def load_overhead(tree: Tree) -> OverheadFit:
    path = tree.files(FILE)[-1]
    return convert(read_versioned_toml(path), OverheadFit, path)


def demand_of(circuit: Circuit, device: Device, batched_tokens: int, sequences: int) -> Demand:
    model, layout = circuit.model, circuit.layout
    gpus = max(layout.tp, layout.moe_tp * layout.moe_ep)  # A dense model's ranks never talk.
    nodes = [node for block in circuit.of("layers") for node in block.nodes]
    widest = max(
        (sum(edge.width for edge in (*node.inputs, *node.outputs)) for node in nodes), default=0
    )
    routed = [
        _workspace_bytes(node.op, batched_tokens, circuit.layout.wide_experts)
        for node in nodes
        if isinstance(node.op, ops.Moe)
    ]
    return Demand(
        logit_bytes=0 if model.pooling else 4 * min(sequences, batched_tokens) * model.vocab,
        live_bytes=2 * batched_tokens * (widest + model.hidden),
        workspace_bytes=max(routed, default=0),
        linked=gpus > 1 and device.link_gb_per_s > 0,
    )


def encoder_bytes(model: Model, patches: int) -> int:
    """A vision layer's 16-bit values at once: the residual, Q, K, V, and its MLP's two halves."""
    widths = (tower.hidden_size for tower in model.towers if tower.name == "vision")
    return 2 * patches * 16 * max(widths, default=0)


def _workspace_bytes(op: ops.Moe, batched_tokens: int, wide: bool) -> int:
    """Two buffers, each with a row for every pair of a token and an expert that this GPU sees."""
    pair_bytes = 2 * (max(op.width, op.hidden) + max(2 * op.width, op.hidden))
    pairs = batched_tokens * op.dp * op.router.topk
    if not wide:
        return pairs * pair_bytes
    # DeepEP sends and receives through two buffers each, with a slot for every expert and token.
    exchange_bytes = 4 * op.router.experts * _DISPATCHED_TOKENS * 2 * op.hidden
    return pairs // op.moe_ep * pair_bytes + exchange_bytes
