"""Dense and routed feed-forward blocks. Each returns this GPU's partial sum."""

from met.checkpoint.parts import Experts, LayerInput, Mlp
from met.circuit import ops
from met.circuit.builder import Builder
from met.circuit.graph import Edge, Weight
from met.circuit.layout import LayoutRefused
from met.formats import ceil_div


def mlp(b: Builder, part: Mlp, x: Edge) -> Edge:
    width = b.share(part.width, f"columns of {part.name}")
    *ins, out = part.projections
    site = f"{part.name}.{'gate_up_proj' if part.gated else ins[0]}"
    if part.gated and len(ins) == 1:
        wide = b.split(b.linear(site, x, 2 * width, bias=part.bias), width, width)
    else:
        wide = b.project(site, x, dict.fromkeys(ins, width), bias=part.bias)
    y = b.apply(f"{part.name}.act", ops.Activation(part.activation, part.limit), *wide)
    return b.output(f"{part.name}.{out}", y, bias=part.bias)


def experts(b: Builder, part: Experts, x: Edge) -> Edge:
    router, name = part.router, part.expert.name
    logits = b.linear(router.name, x, router.experts, whole=True, bias=router.bias, role=None)
    bias = router.score_bias
    shift = [b.whole(bias, router.experts, parameter=False)] if bias else []
    route = ops.Route(router)
    routing = b.apply(f"{name}.route", route, logits, width=2 * router.topk, weights=shift)
    inward, outward = part.latent_projections
    y = b.linear(inward, x, part.latent, whole=True) if part.latent else x
    y = _routed(b, part, b.to_experts(name, y, router.topk), routing)
    y = b.to_experts(name, y, router.topk, back=True)
    if part.latent:
        y = b.linear(outward, y, x.width, whole=True)
    if part.shared is None:
        return y
    shared = mlp(b, part.shared, x)
    if part.shared_gate:
        gate = b.linear(part.shared_gate, x, 1, whole=True, role=None)
        shared = b.apply(f"{part.shared.name}.gate", ops.Gate(), shared, gate)
    return b.apply(f"{part.shared.name}.add", ops.Add(), y, shared)


def _routed(b: Builder, part: Experts, x: Edge, routing: Edge) -> Edge:
    expert, layout, count = part.expert, b.layout, part.router.experts
    if layout.moe_ep > count:
        cause = f"{count} experts are too few for {layout.moe_ep} GPUs to hold one each"
        raise LayoutRefused(cause)
    width = b.share(expert.width, "columns of each expert", layout.moe_tp)
    local_experts = ceil_div(count, layout.moe_ep)  # on the fullest GPU, if they spread unevenly

    def tensor(name: str, *shape: int, copies: int = 1) -> Weight:
        full_name = f"{b.prefix}{expert.name}.{{expert}}.{name}"
        return Weight(full_name, shape, b.model.dtype, experts=local_experts, copies=copies)

    *ins, out = expert.projections
    weights = [tensor(f"{name}.weight", width, x.width) for name in ins]
    weights.append(tensor(f"{out}.weight", x.width, width))
    if expert.bias:
        weights += [tensor(f"{name}.bias", width) for name in ins]
        weights.append(tensor(f"{out}.bias", x.width, copies=layout.moe_tp))
    op = ops.Moe(
        router=part.router,
        hidden=x.width,
        width=width,
        gated=expert.gated,
        activation=expert.activation,
        limit=expert.limit,
        moe_tp=layout.moe_tp,
        moe_ep=layout.moe_ep,
        dp=layout.dp,
    )
    return b.multiply(expert.name, op, (x, routing), [x.width], weights, role="experts")[0]


def layer_input(b: Builder, part: LayerInput, x: Edge) -> Edge:
    """Unlike the others, this one is whole on every GPU."""
    gate = b.linear("per_layer_input_gate", x, part.width, whole=True)
    mixed = b.apply("per_layer_input", ops.Unmodelled("per-layer embeddings"), gate)
    return b.linear("per_layer_projection", mixed, x.width, whole=True)
