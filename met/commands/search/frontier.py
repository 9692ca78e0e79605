"""Throughput against latency as the load grows, with its bound: a panel for each deployment."""

from met.commands.search.document import Candidate, Frontier, FrontierPoint, SearchDocument
from met.render.chart import Axis, Chart, Line, Look, Mark, Point
from met.render.markup import Html, caption, join, key, table, tag
from met.render.page import figure

_HOLDS, _AT_RISK = Look("circle", "green"), Look("triangle", "orange")


def frontier(document: SearchDocument, ranked: list[Candidate]) -> Html:
    """The chart, then its points as a table. A candidate's label is its place in `ranked`."""
    curves = [each for each in document.frontier if each.points]
    if not curves:
        return Html()
    rows = (
        (curve.device, curve.layout, f"{point.concurrency:,}", *_cells(point))
        for curve in curves
        for point in curve.points
    )
    figures = ("users", "TPOT ms", "TPOT upper", "TTFT ms", "TTFT upper", "tok/s/GPU")
    points = table(("device", "layout", *figures), rows, figures)
    # The chart is of means, so a percentile's target has no place on it.
    target_ms = None if document.targets.percentile else document.targets.tpot_ms
    return join(
        _panels(curves, ranked, target_ms),
        tag("details", tag("summary", "The points as a table"), points),
    )


def _cells(point: FrontierPoint) -> tuple[str, ...]:
    wholes = (point.ttft_ms, point.ttft_upper_ms, point.tokens_per_s_per_gpu)
    return (
        f"{point.tpot_ms:,.1f}",
        f"{point.tpot_upper_ms:,.1f}",
        *(f"{whole:,.0f}" for whole in wholes),
    )


def _panels(curves: list[Frontier], ranked: list[Candidate], target_ms: float | None) -> Html:
    estimates = [_path(curve, upper=False) for curve in curves]
    bounds = [_path(curve, upper=True) for curve in curves]
    marks = [_marks(curve, ranked) for curve in curves]
    corners = [point for path in estimates + bounds for point in path]
    corners += [(mark.reach or mark.at[0], mark.at[1]) for each in marks for mark in each]
    times_ms = [each for each in (target_ms, *(time_ms for time_ms, _ in corners)) if each]
    most = max(rate for _, rate in corners)
    if not times_ms or not most:
        return Html()
    x = Axis("Time for each output token, ms", min(times_ms) / 1.15, max(times_ms) * 1.15)
    y = Axis("Tokens/s for each GPU", 0, most * 1.12)
    target = [Line(((target_ms, 0), (target_ms, y.high)), "dashed")] if target_ms else []

    def panel(index: int, curve: Frontier) -> Chart:
        estimate, bound = estimates[index], bounds[index]
        others = [
            Line(line, colour="muted", width=0.6) for line in estimates if line is not estimate
        ]
        lines = (*others, *target, Line(estimate, "unbroken", "blue", 2))
        return Chart(
            *(f"frontier-{index}", "Throughput against latency", x, y),
            lines=(*lines, Line(bound, "dotted", "blue", 2)),
            marks=marks[index],
            band=(*estimate, *reversed(bound)),
            heading=f"{curve.device}, {curve.layout}",
        )

    legend = [("line blue", "estimate"), ("line dotted blue", "upper bound")]
    if len(curves) > 1:
        legend.append(("line muted", "the other panels"))
    legend += [("limit dashed", f"target, {target_ms:g} ms")] if target_ms else []
    legend += [(_HOLDS.classes, "holds at the bound"), (_AT_RISK.classes, "at risk, or misses")]
    return figure(
        [panel(*each) for each in enumerate(curves)],
        key(legend),
        caption(
            "A line is one deployment as users are added; up and left is better. A mark is the "
            "row of that number below, and its whisker ends at its bound."
        ),
        width=540 if len(curves) > 1 else 940,
        height=290 if len(curves) > 1 else 340,
    )


def _path(curve: Frontier, *, upper: bool) -> tuple[Point, ...]:
    return tuple(
        (point.tpot_upper_ms if upper else point.tpot_ms, point.tokens_per_s_per_gpu)
        for point in curve.points
    )


def _marks(curve: Frontier, ranked: list[Candidate]) -> tuple[Mark, ...]:
    return tuple(
        Mark(
            (candidate.tpot_ms, candidate.tokens_per_s_per_gpu),
            _AT_RISK if candidate.at_risk else _HOLDS,
            f"{candidate.concurrency:,} users: {candidate.tokens_per_s_per_gpu:,.0f} tok/s/GPU, "
            f"TPOT {candidate.tpot_ms:,.1f} ms, at most {candidate.tpot_upper_ms:,.1f}",
            str(place),
            reach=candidate.tpot_upper_ms,
        )
        for place, candidate in enumerate(ranked, 1)
        if (candidate.device, candidate.layout) == (curve.device, curve.layout)
        and candidate.tpot_ms
        and candidate.tokens_per_s_per_gpu
    )
