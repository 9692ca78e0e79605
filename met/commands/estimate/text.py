"""An estimate for people, and as rows."""

from msgspec.structs import asdict, astuple

from met.commands.estimate.document import EstimateDocument, Point, SweepDocument
from met.commands.findings import findings_text
from met.render.text import csv_text, facts_text, paragraph, plain, plural, text_table
from met.serving.estimator import per_second
from met.serving.load import Targets
from met.serving.metrics import Latency, Spread

_COLUMNS = (
    *("concurrency", "ttft_ms", "ttft_upper_ms", "tpot_ms", "tpot_upper_ms"),
    *("tokens_per_s_per_gpu", "requests_per_s", "running", "fits", "runs", "basis"),
    *("bound_level", "meets_targets", "requests", "rejected", "preemptions", "prefix_hit_rate"),
    *("saturated", "capacity_requests_per_s"),
)
LABELS = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "itl_ms": "Token gap", "e2e_ms": "End to end"}


def points_of(document: EstimateDocument | SweepDocument) -> tuple[Point, ...]:
    return document.points if isinstance(document, SweepDocument) else (document,)


def estimate_csv(document: EstimateDocument | SweepDocument) -> str:
    spreads = [(name, at) for name in Latency.__struct_fields__ for at in Spread.__struct_fields__]
    header = [*_COLUMNS, *(name.replace("_ms", f"_{at}_ms") for name, at in spreads)]
    rows = (
        [getattr(point, name) for name in _COLUMNS]
        + [point.latency and getattr(getattr(point.latency, name), at) for name, at in spreads]
        for point in points_of(document)
    )
    return csv_text(header, rows)


def estimate_table(document: EstimateDocument | SweepDocument) -> str:
    points, sections = points_of(document), [heading(document)]
    if timed := [point for point in points if point.tpot_ms is not None]:
        level, last = min(point.bound_level or 0 for point in timed), timed[-1]
        sections += [_times(timed)] if len(points) > 1 else [_spreads(last), _facts(last)]
        sections += [
            paragraph(
                "",
                f"`upper` bounds our error on the figure before it, {100 * level:g}% of the time. "
                "It is not a percentile, which says how requests differ.",
            ),
            facts_text({"Capacity": capacity_words(last, document.targets)}),
            _parts(timed),
            f"Check   {plain(last.check_command)}\n",
        ]
    sections.append(findings_text(document.findings))
    return "\n".join(sections)


def heading(document: EstimateDocument | SweepDocument) -> str:
    setup, load = document.setup, document.load
    layout = setup.layout.flags
    if setup.prefill:
        layout = (
            f"{setup.prefill.workers} to prefill at {setup.prefill.layout.flags} and "
            f"{setup.decode and setup.decode.workers} to decode at {layout}"
        )
    if load.replicas > 1:
        layout = f"{load.replicas} {load.router} replicas of {layout}"
    shared = f" ({load.prefix_tokens:,} shared)" if load.prefix_tokens else ""
    words = [f"{load.input_tokens:,} tokens in{shared}", f"{load.output_tokens:,} out"]
    if load.traffic:
        words[0] = f"{plain(load.traffic)}: on average {words[0]}"
    if images := load.images:
        words[0] += f" with {plural(images.count, 'image')} of {images.width_px}x{images.height_px}"
    if load.rate:
        words.append(f"{per_second(load.rate)} requests a second")
    elif isinstance(document, EstimateDocument) and not load.traffic:
        words.append(f"concurrency {document.concurrency:,}")
    if load.draft_tokens:
        words.append(f"{load.draft_tokens} drafts at {load.acceptance:g}")
    served = plain(f"{setup.checkpoint} on {setup.gpus} x {setup.device}, {setup.engine}")
    return f"{served}, {layout}\n{', '.join(words)}, {setup.kv_format} cache\n"


def _spreads(point: Point) -> str:
    assert point.latency
    rows = []
    for name, spread in asdict(point.latency).items():
        mean_ms, *percentiles_ms = astuple(spread)
        times_ms = mean_ms, getattr(point, name.replace("_ms", "_upper_ms"), None), *percentiles_ms
        rows.append([LABELS[name], *map(milliseconds, times_ms)])
    return text_table(["ms", "mean", "upper", *Spread.__struct_fields__[1:]], rows)


def _facts(point: Point) -> str:
    facts = {}
    if point.share_within_targets is not None:
        verdict = "met" if point.meets_targets else "missed"
        facts["Targets"] = (
            f"{verdict}; {point.share_within_targets:.1%} of requests are within them"
        )
    if at := point.at_percentile:
        times = ("TTFT", at.ttft_ms, at.ttft_upper_ms), ("TPOT", at.tpot_ms, at.tpot_upper_ms)
        facts[f"p{at.percentile:g}"] = ", ".join(
            f"{name} {milliseconds(time_ms)} ms "
            f"({f'upper {milliseconds(upper_ms)}' if upper_ms else 'no bound'})"
            for name, time_ms, upper_ms in times
        )
    served = plural(point.requests - point.rejected, "request")
    facts["Served"] = f"{served}, at most {point.running:,} at once"
    facts["Throughput"] = (
        f"{point.requests_per_s:,.2f} requests a second, "
        f"{point.tokens_per_s_per_gpu:,.1f} tok/s/GPU"
    )
    facts["Cache"] = (
        f"at most {point.peak_cache_used:.0%} used, {point.prefix_hit_rate:.0%} of prompt tokens "
        f"hit, {plural(point.preemptions, 'preemption')}"
    )
    return facts_text(facts | {"Basis": point.basis})


def capacity_words(point: Point, targets: Targets) -> str:
    peak = per_second(point.peak_requests_per_s or 0)
    if not targets:
        return f"{peak} requests a second, with no regard for latency"
    if not point.capacity_requests_per_s:
        return f"no rate meets the targets; it saturates at {peak} requests a second"
    rate = per_second(point.capacity_requests_per_s or 0)
    return f"{rate} requests a second within the targets; it saturates at {peak}"


def milliseconds(time_ms: float | None) -> str:
    return "" if time_ms is None else f"{time_ms:,.{0 if time_ms >= 100 else 2}f}"


def _times(points: list[Point]) -> str:
    """The means, or the percentile that was asked for."""
    at = f"p{points[0].at_percentile.percentile:g}" if points[0].at_percentile else "ms"
    header = ["concurrency", f"TTFT {at}", "upper", "p99", f"TPOT {at}", "upper", "p99"]
    header += ["tok/s/GPU", "basis", *(["target"] if points[0].meets_targets is not None else [])]
    rows = []
    for point in points:
        assert point.latency
        times = point.at_percentile or point
        row = [
            f"{point.concurrency:,}",
            *map(milliseconds, (times.ttft_ms, times.ttft_upper_ms, point.latency.ttft_ms.p99)),
            *map(milliseconds, (times.tpot_ms, times.tpot_upper_ms, point.latency.tpot_ms.p99)),
            f"{point.tokens_per_s_per_gpu:,.1f}",
            point.basis,
            "met" if point.meets_targets else "missed",
        ]
        rows.append(row[: len(header)])
    return text_table(header, rows)


def _parts(points: list[Point]) -> str:
    columns = [
        {
            f"{quantity}: {name.replace('_', ' ')}": time_ms
            for quantity, parts in (("TPOT", point.tpot_parts_ms), ("TTFT", point.ttft_parts_ms))
            if parts
            for name, time_ms in asdict(parts).items()
        }
        for point in points
    ]
    rows = [
        [name, *(f"{column[name]:,.2f}" for column in columns)]
        for name in columns[0]
        if any(column[name] for column in columns)
    ]
    return text_table(["mean ms at concurrency", *(f"{one.concurrency:,}" for one in points)], rows)
