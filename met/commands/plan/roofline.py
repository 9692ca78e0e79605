"""The roofline: a device's ceilings, and a point for each site under them."""

from met.commands.plan.document import DeviceFacts, Group, PlanDocument
from met.commands.plan.text import execution_words, main_groups, microseconds
from met.render.chart import Axis, Chart, Dash, Line, Look, Mark
from met.render.markup import Html, caption, join, key, meter, swatch, table, tag
from met.render.page import figure

EXECUTION_LOOKS = {
    "native": Look("circle", "blue"),
    "exact_fp8_emulation": Look("triangle", "green"),
    "weight_only": Look("square", "orange"),
    "none": Look("cross", "red"),
}
_DASHES: tuple[Dash, ...] = ("unbroken", "dashed", "dotted")


def execution_entry(execution: str) -> tuple[str, str]:
    """Its line in a legend."""
    words = "no kernel" if execution == "none" else execution_words(execution)
    return EXECUTION_LOOKS[execution].classes, words


def roofline(plan: PlanDocument) -> Html:
    """The chart, beside the table that names its points."""
    groups = sorted(main_groups(plan), key=lambda group: -group.share)
    drawn = [each for each in groups if each.flops and each.traffic_bytes and each.roofline_us]
    rows = (
        (
            join(swatch(EXECUTION_LOOKS[group.execution].classes), str(number)),
            group.site + f" ({group.weight_format})" * _repeated(group, groups),
            microseconds(group.estimate_us),
            f"{group.share:.1%}",
            meter(group.share, groups[0].share),
        )
        for number, group in enumerate(drawn, 1)
    )
    names = table(("#", "site", "estimate", "share", ""), rows, ("estimate", "share"))
    return tag("div", _chart(plan.device, drawn), names, class_="beside") if drawn else Html()


def _repeated(group: Group, groups: list[Group]) -> bool:
    return len({each.weight_format for each in groups if each.site == group.site}) > 1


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
        key([*(execution_entry(each) for each in EXECUTION_LOOKS if each in used), *legend]),
        caption(
            f"Lines are {device.roofline} ceilings; the slope is {device.dram_gb_per_s:,g} GB/s. "
            "A point is a kernel's own estimate, and the gap above it is speed left unused.",
            " A site with no kernel is drawn at its ceiling." * ("none" in used),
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
    """The peaks of the formats that this plan multiplies in, lowest first."""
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
