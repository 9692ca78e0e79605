"""The page of `met estimate`: latency against rate, its distributions, and the run over time."""

from msgspec.structs import asdict, replace

from met.commands.estimate.build import Answer
from met.commands.estimate.document import Point
from met.commands.estimate.text import LABELS, capacity_words, heading, milliseconds, points_of
from met.commands.findings import findings_html, yes_or_no
from met.render.chart import Axis, Chart, Line, Look, Mark
from met.render.markup import Html, caption, key, section, table, tag
from met.render.page import Tile, figure, page, tiles
from met.serving.estimator import per_second
from met.serving.metrics import Metrics
from met.serving.run import Run

_SHARES_OF_PEAK = (0.05, 0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1)
_PERCENTILES = (*range(99), 99, 99.5, 99.9)
_HERE, _KNEE = Look("circle", "blue"), Look("triangle", "orange")
_RATE = "Requests a second"


def estimate_page(answer: Answer) -> str:
    """With several concurrencies, the charts are of the last."""
    document, run = answer.document, answer.run
    points, (title, load_words) = points_of(document), heading(document).splitlines()
    lead, point = tag("p", load_words, class_="lead"), points[-1]
    notes = section("Notes", findings_html(document.findings))
    if not (run and point.latency):
        return page("estimate", title, lead, tiles([Tile("Estimate", "none", alarm=True)]), notes)
    rows = (
        (f"{each.concurrency:,}", LABELS[name], *map(milliseconds, asdict(spread).values()))
        for each in points
        for name, spread in (asdict(each.latency) if each.latency else {}).items()
    )
    figures = ("mean", "p50", "p90", "p95", "p99")
    at = f" at concurrency {point.concurrency:,}" if len(points) > 1 else ""
    return page(
        *("estimate", title, lead, tiles(_tiles(answer, point, at))),
        section("Latency against rate", _against_rate(answer, point)),
        section(f"Queue and cache over time{at}", _over_time(run)),
        section(f"How requests differ{at}", _distributions(answer, Metrics(run, answer.load))),
        section("Times", table(("concurrency", "ms", *figures), rows, figures)),
        section("Check it", tag("pre", point.check_command)),
        notes,
    )


def _statistic(answer: Answer) -> str:
    percentile = answer.document.targets.percentile
    return f"p{percentile:g}" if percentile else "mean"


def _tiles(answer: Answer, point: Point, at: str) -> list[Tile]:
    figures, times = [], point.at_percentile or point
    if point.share_within_targets is not None:
        within = f"{point.share_within_targets:.1%} of requests are within them"
        holds = bool(point.meets_targets)
        figures.append(Tile(f"Targets hold at the bound{at}", yes_or_no(holds), within, not holds))
    for name in ("ttft_ms", "tpot_ms"):
        upper_ms = getattr(times, name.replace("_ms", "_upper_ms"))
        bound = f"at most {milliseconds(upper_ms)} ms" if upper_ms else "no bound"
        label = f"{LABELS[name]}, {_statistic(answer)}{at}"
        figures.append(Tile(label, f"{milliseconds(getattr(times, name))} ms", bound))
    peak = f"it saturates at {per_second(point.peak_requests_per_s or 0)}"
    figures.append(
        Tile("Capacity, requests/s", per_second(point.capacity_requests_per_s or 0), peak)
    )
    tokens = f"{point.tokens_per_s_per_gpu:,.0f}"
    return [*figures, Tile(f"Tokens/s for each GPU{at}", tokens, f"basis: {point.basis}")]


def _against_rate(answer: Answer, point: Point) -> Html:
    """The same requests are simulated at other rates. A closed loop's then come at random."""
    load, targets, peak = answer.load, answer.document.targets, point.peak_requests_per_s or 0
    if load.concurrency:
        load = replace(load, concurrency=0, num_requests=None)
    own = answer.document.load.rate
    rates = sorted({*(max(share * peak, 0.0001) for share in _SHARES_OF_PEAK), own or peak})
    times_ms, uppers_ms = {}, {}
    for rate in rates:
        outcome = answer.estimator.outcome(replace(load, rate=rate), targets)
        times_ms[rate] = outcome.metrics.at_ms(targets.percentile)
        uppers_ms[rate] = outcome.uppers_ms(targets.percentile)
    knee = max((rate for rate in rates if rate <= peak), key=lambda rate: rate / times_ms[rate][1])
    marked = [(own, _HERE, "this load")] if own else []
    marked.append((knee, _KNEE, "knee"))

    def panel(name: str, column: int) -> Chart:
        curve = tuple((rate, times_ms[rate][column]) for rate in rates)
        bound = tuple((rate, upper) for rate in rates if (upper := uppers_ms[rate][column]))
        x, target_ms = Axis(_RATE, 0, 1.03 * rates[-1]), getattr(targets, name)
        drawn_ms = [*(time_ms for _, time_ms in curve + bound), target_ms or curve[0][1]]
        y = Axis(
            f"{LABELS[name]}, {_statistic(answer)}, ms", min(drawn_ms) / 1.3, 1.3 * max(drawn_ms)
        )
        lines = [
            Line(((peak, y.low), (peak, y.high)), colour="red"),
            Line(curve, colour="blue", width=2),
        ]
        lines += [Line(bound, "dotted", "blue", 2)] if bound else []
        lines += [Line(((0, target_ms), (x.high, target_ms)), "dashed")] if target_ms else []
        marks = []
        for rate, look, label in marked:
            tip = f"{per_second(rate)} a second: {milliseconds(times_ms[rate][column])} ms"
            marks.append(Mark((rate, times_ms[rate][column]), look, tip, label))
        band = (*curve, *reversed(bound)) if bound else ()
        return Chart(f"rate-{name}", f"{y.title}, by rate", x, y, (*lines,), (*marks,), band)

    legend = [("line blue", "estimate"), ("limit red", "saturation")]
    legend += [("line dotted blue", "upper bound")] if any(uppers_ms[knee]) else []
    legend += [("line dashed", "target")] if targets else []
    words = (
        f"Capacity: {capacity_words(point, targets)}. The knee is at about {per_second(knee)}: "
        "past it, TTFT grows faster than the rate. Past saturation, a longer run has longer times."
    )
    return figure(
        [panel("ttft_ms", 1), panel("tpot_ms", 0)], key(legend), caption(words), height=270
    )


def _over_time(run: Run) -> Html:
    x = Axis("Seconds", 0, max(run.end_ns) / 1e9)
    running, waiting, cache = (
        tuple((sample.time_s, scale * getattr(sample, name)) for sample in run.samples)
        for name, scale in (("running", 1), ("waiting", 1), ("cache_used", 100))
    )
    y = Axis("Requests", 0, 1.1 * max(1, *(requests for _, requests in running + waiting)))
    lines = Line(running, colour="blue"), Line(waiting, "dashed", "orange")
    area = ((cache[0][0], 0), *cache, (cache[-1][0], 0))
    used = Axis("Cache used, %", 0, 102), (Line(cache, colour="blue"),), (), area
    return figure(
        [
            Chart("queue", "Requests over time", x, y, lines, ()),
            Chart("cache", "Cache over time", x, *used),
        ],
        key([("line blue", "running"), ("line dashed orange", "waiting")]),
        caption(f"All replicas together, at {len(cache)} moments. A short peak may fall between."),
        height=200,
    )


def _distributions(answer: Answer, metrics: Metrics) -> Html:
    def panel(name: str, times_ms: list[float]) -> Chart:
        curve = tuple(zip(times_ms, _PERCENTILES, strict=True))
        target_ms = getattr(answer.document.targets, name, None)
        x = Axis(f"{LABELS[name]}, ms", 0, 1.08 * max(times_ms[-1], target_ms or 0) or 1)
        y = Axis(f"% of {'gaps' if name == 'itl_ms' else 'requests'} within", 0, 112)
        lines = [Line(((target_ms, 0), (target_ms, y.high)), "dashed")] if target_ms else []
        marks = (
            Mark((time_ms, at), _HERE, f"p{at}: {milliseconds(time_ms)} ms", f"p{at}")
            for time_ms, at in curve
            if at in (50, 95, 99)
        )
        lines.append(Line(curve, colour="blue", width=2))
        return Chart(name, f"The distribution of {x.title}", x, y, (*lines,), (*marks,))

    words = (
        "A percentile says how requests differ, and is not our error. A dashed line is a target."
    )
    panels = [panel(*pair) for pair in metrics.statistics_ms(_PERCENTILES).items()]
    return figure(panels, caption(words), height=220)
