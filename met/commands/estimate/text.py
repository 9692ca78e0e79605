"""An estimate for people, and as rows."""

from msgspec.structs import asdict

from met.commands.estimate.document import EstimateDocument, Point, SweepDocument
from met.render.text import csv_text, notes_text, paragraph, plain, text_table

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
    sections.append(notes_text(document.notes))
    return "\n".join(sections)


def _times(points: list[Point]) -> str:
    header = ["concurrency", "TTFT ms", "upper", "TPOT ms", "upper", "tok/s/GPU", "basis"]
    targeted = points[0].meets_targets is not None
    rows = [
        [
            f"{it.concurrency:,}",
            *(f"{each:,.0f}" for each in (it.ttft_ms, it.ttft_upper_ms)),
            *(f"{each:,.2f}" for each in (it.tpot_ms, it.tpot_upper_ms)),
            f"{it.tokens_per_s_per_gpu:,.1f}",
            it.basis,
            *(["met" if it.meets_targets else "missed"] * targeted),
        ]
        for it in points
    ]
    return text_table(header + ["target"] * targeted, rows)


def _parts(points: list[Point]) -> str:
    columns = [
        {
            f"{quantity}: {name.replace('_', ' ')}": time_ms
            for quantity, parts in (("TPOT", it.tpot_parts_ms), ("TTFT", it.ttft_parts_ms))
            if parts
            for name, time_ms in asdict(parts).items()
        }
        for it in points
    ]
    rows = [
        [name, *(f"{column[name]:,.2f}" for column in columns)]
        for name in columns[0]
        if any(column[name] for column in columns)
    ]
    return text_table(["ms at concurrency", *(f"{it.concurrency:,}" for it in points)], rows)
