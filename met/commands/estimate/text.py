"""An estimate for people, and as rows."""

from msgspec.structs import asdict

from met.commands.estimate.document import EstimateDocument, Point, SweepDocument
from met.commands.findings import findings_text
from met.render.text import csv_text, paragraph, plain, text_table

_COLUMNS = (
    *("concurrency", "ttft_ms", "ttft_upper_ms", "tpot_ms", "tpot_upper_ms"),
    *("tokens_per_s_per_gpu", "requests_per_s", "running", "fits", "runs", "basis"),
    *("bound_level", "meets_targets"),
)


def points_of(document: EstimateDocument | SweepDocument) -> tuple[Point, ...]:
    return document.points if isinstance(document, SweepDocument) else (document,)


def estimate_csv(document: EstimateDocument | SweepDocument) -> str:
    rows = ([getattr(point, name) for name in _COLUMNS] for point in points_of(document))
    return csv_text(_COLUMNS, rows)


def estimate_table(document: EstimateDocument | SweepDocument) -> str:
    setup, load, points = document.setup, document.load, points_of(document)
    cached = f" ({load.prefix_tokens:,} cached)" if load.prefix_tokens else ""
    drafts = f", {load.draft_tokens} drafts at {load.acceptance:g}" if load.draft_tokens else ""
    sections = [
        plain(f"{setup.checkpoint} on {setup.gpus} x {setup.device}, {setup.engine}, ")
        + f"{setup.layout.flags}\n{load.input_tokens:,} tokens in{cached}, "
        f"{load.output_tokens:,} out{drafts}, {setup.kv_format} cache\n"
    ]
    if timed := [point for point in points if point.tpot_ms is not None]:
        level = min(point.bound_level or 0 for point in timed)
        sections += [
            _times(timed),
            paragraph(
                "",
                f"Times are means over requests. `upper` bounds the error of such a mean, "
                f"{100 * level:g}% of the time; it is not a latency percentile.",
            ),
            _parts(timed),
            f"Check   {plain(timed[-1].check_command)}\n",
        ]
    sections.append(findings_text(document.findings))
    return "\n".join(sections)


def _times(points: list[Point]) -> str:
    header = ["concurrency", "TTFT ms", "upper", "TPOT ms", "upper", "tok/s/GPU", "basis"]
    targeted = points[0].meets_targets is not None
    rows = [
        [
            f"{point.concurrency:,}",
            *(f"{time_ms:,.0f}" for time_ms in (point.ttft_ms, point.ttft_upper_ms)),
            *(f"{time_ms:,.2f}" for time_ms in (point.tpot_ms, point.tpot_upper_ms)),
            f"{point.tokens_per_s_per_gpu:,.1f}",
            point.basis,
            *(["met" if point.meets_targets else "missed"] if targeted else []),
        ]
        for point in points
    ]
    return text_table([*header, "target"] if targeted else header, rows)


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
    return text_table(["ms at concurrency", *(f"{point.concurrency:,}" for point in points)], rows)
