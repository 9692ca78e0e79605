"""The matrix of models and devices, a report for each cell, and what has drifted from them."""

from typing import Literal

from msgspec import Struct

from met.commands.diff.text import PlanDiff, diff_lines, diff_markdown
from met.commands.plan.document import PlanDocument
from met.commands.plan.file import plan_file
from met.commands.plan.text import execution_words, main_groups, microseconds, plan_markdown
from met.render.text import Row, csv_text, markdown, markdown_table, plain, plural, size

REGENERATE = "met circuit matrix"
_FENCE = "~~~~"  # no line of a plan starts with it


class Cell(Struct, frozen=True):
    model: str
    device: str
    path: str  # of its report, under plans/
    plan: PlanDocument


class Drift(Struct, frozen=True):
    path: str
    kind: Literal["changed", "missing", "left over"]
    diff: PlanDiff | None = None
    lines: tuple[str, ...] = ()  # where no plan explains it: the text that differs


class MatrixDocument(Struct, frozen=True):
    files: int
    drifts: tuple[Drift, ...]
    cells: tuple[Cell, ...]


_HEADER = (
    *("model", "device", "GPUs", "runs", "fits", "execution"),
    *("weights", "cache", "roofline", "estimate", "digest"),
)
_CSV_HEADER = (
    *("model", "device", "gpus", "runs", "fits", "execution", "weights_bytes", "kv_cache_bytes"),
    *("roofline_us", "estimate_us", "digest"),
)


def execution_summary(plan: PlanDocument) -> str:
    """How the quantised layers run; every layer, if none is quantised."""
    if not plan.runs:
        return "no kernel"
    products = [each for each in main_groups(plan) if each.weight_format != "none"]
    quantised = [each for each in products if "/" in each.weight_format] or products
    words = (
        f"{each.weight_format.partition('/')[0]} {execution_words(each.execution)}"
        for each in quantised
    )
    return ", ".join(sorted(set(words)))


def matrix_markdown(document: MatrixDocument) -> str:
    return cells_markdown(document.cells)


def cells_markdown(cells: tuple[Cell, ...]) -> str:
    def row(cell: Cell) -> Row:
        plan = cell.plan
        return (
            *(cell.model, cell.device, plan.layout.gpus),
            *("yes" if each else "NO" for each in (plan.runs, plan.memory.fits)),
            execution_summary(plan),
            *map(size, (plan.memory.weights_bytes, plan.memory.kv_cache_bytes)),
            f"{microseconds(plan.time.roofline_us)} ({plan.device.roofline})",
            microseconds(plan.time.estimate_us),
            plan.digest[:8],
        )

    head, rule, *rows = markdown_table(_HEADER, map(row, cells)).splitlines()
    linked = (
        f"{line} [open]({cell.path.removeprefix('hw/')}) |"
        for line, cell in zip(rows, cells, strict=True)
    )
    intro = (
        f"Written by `{REGENERATE}`. Each row is one decode step, on the fewest GPUs that hold\n"
        "the model. Sizes are those of one GPU."
    )
    return "\n".join(
        ["# Models and devices\n", f"{intro}\n", f"{head} report |", f"{rule} --- |", *linked, ""]
    )


def matrix_csv(document: MatrixDocument) -> str:
    def row(cell: Cell) -> Row:
        plan, memory = cell.plan, cell.plan.memory
        return (
            *(cell.model, cell.device, plan.layout.gpus, plan.runs, memory.fits),
            *(execution_summary(plan), memory.weights_bytes, memory.kv_cache_bytes),
            *(plan.time.roofline_us, plan.time.estimate_us, plan.digest),
        )

    return csv_text(_CSV_HEADER, map(row, document.cells))


def cell_markdown(plan: PlanDocument) -> str:
    """The report, then the plan itself, so that a later check can say what moved."""
    saved = f"{_FENCE}text\n{plan_file(plan)}{_FENCE}\n"
    return f"{plan_markdown(plan)}\n<details><summary>Plan</summary>\n\n{saved}\n</details>\n"


def embedded_plan(report: str) -> str:
    """The plan inside a cell's report, on its own lines, so that errors point at the right one."""
    before, fence, rest = report.partition(f"{_FENCE}text\n")
    return "\n" * (before + fence).count("\n") + rest.partition(f"\n{_FENCE}")[0]


def drift_text(document: MatrixDocument) -> str:
    lines = []
    for drift, paths in grouped_drifts(document.drifts):
        lines += [f"{drift.kind}: plans/{plain(path)}" for path in paths]
        details = diff_lines(drift.diff) if drift.diff else drift.lines
        lines += [f"  {plain(line)}" for line in details]
    return "\n".join([*lines, drift_verdict(document), ""])


def drift_markdown(document: MatrixDocument) -> str:
    parts = [f"## Plans\n\n{drift_verdict(document)}\n"]
    for drift, paths in grouped_drifts(document.drifts):
        parts.append(f"### {drift.kind.capitalize()}: {markdown(', '.join(paths))}\n")
        if drift.diff:
            parts.append(diff_markdown(drift.diff))
        elif drift.lines:
            parts.append("".join(f"- {markdown(line)}\n" for line in drift.lines))
    return "\n".join(parts)


def drift_verdict(document: MatrixDocument) -> str:
    if not document.drifts:
        return f"All {document.files} files under plans/ are current."
    files = plural(len(document.drifts), "file")
    return f"{files} out of date. If that is intended, run `{REGENERATE}`."


def grouped_drifts(drifts: tuple[Drift, ...]) -> list[tuple[Drift, list[str]]]:
    """Files that moved in the same words are told once."""
    groups: dict[tuple[str, ...], tuple[Drift, list[str]]] = {}
    for drift in drifts:
        words = tuple(diff_lines(drift.diff)) if drift.diff else drift.lines
        groups.setdefault((drift.kind, *words), (drift, []))[1].append(drift.path)
    return list(groups.values())
