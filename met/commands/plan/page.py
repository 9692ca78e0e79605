"""The page of `met circuit plan`, with its memory bar and its roofline."""

from collections.abc import Container, Iterator

from met.commands.findings import findings_html, verdict_word, yes_or_no
from met.commands.plan import text as words
from met.commands.plan.document import DeviceFacts, Group, PlanDocument
from met.commands.plan.text import microseconds
from met.render import markup
from met.render.chart import Axis, Chart, Dash, Line, Look, Mark
from met.render.markup import Html, bullets, caption, facts, join, key, percent, section, table, tag
from met.render.page import Tile, figure, page, tiles
from met.render.text import plural, size
from met.timeline.events import Span
from met.timeline.html import timeline

EXECUTION_LOOKS = {
    "native": Look("circle", "blue"),
    "exact_fp8_emulation": Look("triangle", "green"),
    "weight_only": Look("square", "orange"),
    "none": Look("cross", "red"),
}
_DASHES: tuple[Dash, ...] = ("unbroken", "dashed", "dotted")


def plan_page(plan: PlanDocument, step: Span) -> str:
    order = caption("Layers that run alike are drawn together, not in the model's order.")
    identity = [("Target", plan.target), ("Digest", tag("code", plan.digest))]
    losers = (
        tag("details", tag("summary", heading), bullets(losses))
        for heading, losses in words.explanations(plan)
    )
    return page(
        "circuit plan",
        words.title(plan),
        tiles(plan_tiles(plan)),
        section("Roofline", _roofline(plan)),
        section("Memory of the fullest GPU", memory_bar(plan)),
        section("Notes", findings_html(plan.all_findings), bullets(words.fallbacks(plan))),
        section("The step's timeline", (order, timeline(step)) if plan.runs else None),
        section("Kernels", kernel_table(plan), bullets(words.reasons(plan))),
        section("Gaps", table(words.GAP_HEADER, words.gap_rows(plan), ("estimate", "share"))),
        section("Runtime routes", bullets(words.routes(plan))),
        section("Why earlier rules lost", losers),
        section("The plan", facts([*words.summary(plan), *identity])),
    )


def plan_tiles(plan: PlanDocument) -> list[Tile]:
    memory, time, step = plan.memory, plan.time, plan.step
    room = words.room_words(plan) if memory.kv_cache_bytes > 0 else "no room for a cache"
    shown = f"{step.mode}, {plural(step.rows, 'row')}"
    guessed = "; the architecture is GUESSED" if plan.model.guessed else ""
    level = f"{time.bound_level:.0%} bound on its error" if time.bound_level else "no bound"
    ceiling = f"{plan.device.roofline} ceiling, {time.bound_by}-bound"
    return [
        Tile("Starts", verdict_word(plan.verdict), plan.engine, plan.verdict == "no"),
        Tile("Runs", words.runs_word(plan), shown + guessed, not plan.runs),
        Tile("Fits", yes_or_no(memory.fits), room, not memory.fits),
        Tile("Step estimate", microseconds(time.estimate_us), f"basis: {time.basis}"),
        Tile("At most", microseconds(time.upper_us), level),
        Tile("Roofline", microseconds(time.roofline_us), ceiling),
    ]


def kernel_table(plan: PlanDocument) -> Html:
    return table(words.SITE_HEADER, words.site_rows(plan), ("n", "roofline"))


def memory_bar(plan: PlanDocument, scale_bytes: int | None = None) -> Html:
    """Draw one GPU's memory. Bars that are compared share `scale_bytes`, their full width."""
    memory, parts = plan.memory, _memory_parts(plan)
    scale_bytes = scale_bytes or extent_bytes(plan)
    utilization = plan.server.gpu_memory_utilization
    allowed_bytes = min(max(utilization, 0), 1) * memory.total_bytes  # A saved plan may be edited.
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
    return max(plan.memory.total_bytes, round(sum(amount for _, _, amount in _memory_parts(plan))))


def _memory_parts(plan: PlanDocument) -> list[tuple[str, str, float]]:
    memory = plan.memory
    cache = ("spotted", f"{plan.server.kv_format} cache", memory.kv_cache_bytes)
    needed = ("crossed", "cache that one request needs", memory.request_cache_bytes)
    return [
        ("solid", "weights", memory.weights_bytes),
        ("striped", "overhead", memory.overhead_bytes),
        cache if memory.fits else needed,
    ]


def execution_legend(used: Container[str]) -> Iterator[tuple[str, str]]:
    for execution, look in EXECUTION_LOOKS.items():
        if execution in used:
            label = "no kernel" if execution == "none" else words.execution_words(execution)
            yield look.classes, label


def _roofline(plan: PlanDocument) -> Html:
    """Draw each site under the device's ceilings, beside a table that names the points."""
    groups = words.slowest_first(plan)
    drawn = [group for group in groups if group.flops and group.traffic_bytes and group.roofline_us]
    rows = (
        (
            join(markup.swatch(EXECUTION_LOOKS[group.execution].classes), str(number)),
            _site_name(group, groups),
            microseconds(group.estimate_us),
            f"{group.share:.1%}",
            markup.meter(group.share, groups[0].share),
        )
        for number, group in enumerate(drawn, 1)
    )
    names = table(("#", "site", "estimate", "share", ""), rows, ("estimate", "share"))
    return tag("div", _chart(plan.device, drawn), names, class_="beside") if drawn else Html()


def _site_name(group: Group, groups: list[Group]) -> str:
    formats = {other.weight_format for other in groups if other.site == group.site}
    return f"{group.site} ({group.weight_format})" if len(formats) > 1 else group.site


def _chart(device: DeviceFacts, groups: list[Group]) -> Html:
    marks = tuple(_mark(number, group) for number, group in enumerate(groups, 1))
    peaks, slope = _peaks(device, groups), device.dram_gb_per_s / 1e3
    xs, ys = zip(*(mark.at for mark in marks), strict=True)
    x = Axis("FLOPs for each byte moved", min(xs) / 3, max(*xs, max(peaks) / slope) * 3)
    y = Axis("TFLOP/s", min(*ys, x.low * slope) / 2, max(*ys, *peaks) * 2)
    lines: list[Line] = []
    legend = []
    for (peak, formats), dash in zip(peaks.items(), _DASHES, strict=False):
        ridge = (peak / slope, peak)
        start = lines[-1].points[1] if lines else (x.low, x.low * slope)
        lines.append(Line((start, ridge, (x.high, peak)), dash))
        legend.append((f"line {dash}", f"{', '.join(formats)} peak, {peak:,g} TFLOP/s"))
    used = {group.execution for group in groups}
    return figure(
        [Chart("roofline", "Each site under the device's roofline", x, y, tuple(lines), marks)],
        key([*execution_legend(used), *legend]),
        caption(
            f"Lines are {device.roofline} ceilings; the slope is {device.dram_gb_per_s:,g} GB/s. "
            "A point is a kernel's own estimate, and the gap above it is speed left unused.",
            " A site with no kernel is drawn at its ceiling." if "none" in used else None,
        ),
    )


def _mark(number: int, group: Group) -> Mark:
    tflops = group.flops / (group.estimate_us or group.roofline_us) / 1e6
    tip = (
        f"{group.site}: {group.kernel or 'no kernel'}, estimate {microseconds(group.estimate_us)}, "
        f"roofline {microseconds(group.roofline_us)}"
    )
    at = (group.flops / group.traffic_bytes, tflops)
    return Mark(at, EXECUTION_LOOKS[group.execution], tip, str(number))


def _peaks(device: DeviceFacts, groups: list[Group]) -> dict[float, list[str]]:
    """Find the peaks of the formats that this plan multiplies in, lowest first."""
    used = {"bf16" if "bf16" in device.peak_tflops else "fp16"}
    for group in groups:
        element = group.activation_format.partition("/")[0]
        on_fp8_units = group.execution == "exact_fp8_emulation" or group.kv_format == "fp8"
        used.add("fp8" if on_fp8_units or element == "mxfp8" else element)
    peaks: dict[float, list[str]] = {}
    for peak, name in sorted((peak, name) for name, peak in device.peak_tflops.items()):
        if name in used:
            peaks.setdefault(peak, []).append(name)
    return peaks
