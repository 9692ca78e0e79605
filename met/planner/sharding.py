"""Shard a circuit as the engine would, or refuse with the arithmetic and what works instead."""

from met.checkpoint.model import Model
from met.circuit import ops
from met.circuit.build import build_circuit, has_experts
from met.circuit.graph import Circuit, Node
from met.circuit.layout import Layout, LayoutRefused, make_layout
from met.formats import parse_format
from met.planner.settings import Settings

_TP_SIZES = (*range(1, 9), 12, 16, 32, 64)


def layout_of(model: Model, settings: Settings) -> Layout:
    routed = has_experts(model)
    if settings.expert_parallel and not routed:
        raise LayoutRefused("this model has no experts to spread", "drop --expert-parallel")
    return make_layout(
        settings.tp,
        settings.pp,
        settings.dp,
        has_experts=routed,
        expert_parallel=settings.expert_parallel,
    )


def shard(model: Model, layout: Layout, kv_format: str) -> Circuit:
    """One GPU's circuit. Raises `LayoutRefused`; `explain_refusal` adds the ways out."""
    circuit = build_circuit(model, layout, kv_format)
    for block in circuit.running():
        for node in block.nodes:
            _check_scales(node, layout, model.hidden)
    return circuit


def explain_refusal(model: Model, layout: Layout, refusal: LayoutRefused) -> LayoutRefused:
    routed = has_experts(model)

    def sizes(expert_parallel: bool) -> list[str]:
        found = []
        for tp in _TP_SIZES:
            other = make_layout(
                tp, 1, layout.dp, has_experts=routed, expert_parallel=expert_parallel
            )
            try:
                shard(model, other, "")
            except LayoutRefused:
                continue
            found.append(str(tp))
        return found

    ways = [f"set --pp to {model.depth} or less"] if layout.pp > model.depth else []
    if plain := sizes(False):
        ways.append(f"set --tp to one of {', '.join(plain)}")
    if routed and (spread := sizes(True)):
        ways.append(f"with --expert-parallel, set --tp to one of {', '.join(spread)}")
    fix = "; or ".join(ways) or "lower --dp"
    explained = LayoutRefused(refusal.cause, f"{fix} (--pp adds GPUs without splitting a layer)")
    explained.file, explained.field = model.checkpoint, layout.flags
    return explained


def _check_scales(node: Node, layout: Layout, hidden: int) -> None:
    """A shard may not cut through the weights that share a scale."""
    if node.scheme is None or not (scales := parse_format(node.scheme.weight)).size:
        return
    blocks = scales.granularity == "block"
    if isinstance(node.op, ops.Moe):
        # Kernels for grouped formats pad or regroup an expert; those for blocks cannot.
        what, gpus, widths = "expert width", layout.moe_tp, [node.op.width] * blocks
    else:
        what, gpus, widths = f"width of {node.site}", layout.tp, []
        for matrix in node.matrices:
            rows, columns = matrix.shape
            if matrix.copies < layout.tp:
                cut_along_input = rows == hidden and node.inputs[0].width != hidden
                widths += [columns] if cut_along_input else [rows] * blocks
    for width in widths if gpus > 1 else ():
        if width % scales.size:
            unit = f"{scales.element.upper()} {'block' if blocks else 'group'}"
            raise LayoutRefused(
                f"the {what} per GPU, {width * gpus} / {gpus} = {width}, is not a multiple of "
                f"the {unit}, {scales.size}"
            )
