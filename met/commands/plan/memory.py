"""One GPU's memory against its capacity."""

from met.commands.plan.document import PlanDocument
from met.render.markup import Html, join, key, percent, tag
from met.render.text import size


def memory_bar(plan: PlanDocument, scale_bytes: int | None = None) -> Html:
    """Bars that are compared share `scale_bytes`, their full width."""
    memory, parts = plan.memory, _parts(plan)
    scale_bytes = scale_bytes or extent_bytes(plan)
    utilization = plan.server.gpu_memory_utilization
    allowed_bytes = min(max(utilization, 0), 1) * memory.total_bytes  # a saved plan may be edited
    limits = [
        ("limit dashed", f"utilization {utilization:g}", allowed_bytes),
        ("limit", "capacity", memory.total_bytes),
    ]
    fills = (
        tag("b", class_=look, style=f"width:{percent(amount, scale_bytes)}")
        for look, _, amount in parts
    )
    lines = (
        tag("i", class_=look, style=f"left:{percent(amount, scale_bytes)}")
        for look, _, amount in limits
    )
    legend = key((look, f"{name}: {size(round(amount))}") for look, name, amount in parts + limits)
    capacity = f"background-size:{percent(memory.total_bytes, scale_bytes)}"
    return join(tag("div", fills, lines, class_="bar", style=capacity), legend)


def extent_bytes(plan: PlanDocument) -> int:
    return max(plan.memory.total_bytes, round(sum(amount for _, _, amount in _parts(plan))))


def _parts(plan: PlanDocument) -> list[tuple[str, str, float]]:
    memory = plan.memory
    overhead_bytes = memory.activation_bytes + memory.non_torch_bytes + memory.graph_bytes
    cache = (
        ("spotted", f"{plan.server.kv_format} cache", memory.kv_cache_bytes)
        if memory.fits
        else ("crossed", "cache that one request needs", memory.request_cache_bytes)
    )
    return [
        ("solid", "weights", memory.weights_bytes),
        ("striped", "overhead", overhead_bytes),
        cache,
    ]
