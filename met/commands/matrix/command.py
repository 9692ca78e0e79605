"""`met circuit matrix`: its flags, and its report as text, as CSV and as a heat map."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal

import typer
from msgspec import Struct

from met.commands.diff import diff_lines, diff_markdown, headline, other_changes, site_changes
from met.commands.findings import findings_html
from met.commands.matrix.build import (
    REGENERATE,
    Cell,
    cells_markdown,
    execution_summary,
    make_goldens,
)
from met.commands.matrix.plans_folder import Drift, find_drifts, write_plans
from met.commands.matrix.targets import TargetCheck, check_targets
from met.commands.output import emit, progress, say
from met.commands.plan.document import PlanDocument
from met.commands.plan.page import EXECUTION_LOOKS, execution_legend, kernel_table, memory_bar
from met.commands.plan.text import main_groups, microseconds, summary, title
from met.commands.shared import FORMAT, OutOption, TreeOption, open_tree
from met.errors import MetError
from met.render import markup
from met.render.markup import Html, bullets, caption, join, section, tag
from met.render.page import page
from met.render.text import Row, csv_text, markdown, markdown_bullets, plain, plural
from met.workspace import Workspace

_CSV_HEADER = (
    *("model", "device", "gpus", "runs", "fits", "execution", "weights_bytes", "kv_cache_bytes"),
    *("roofline_us", "estimate_us", "digest", "verdict"),
)
# These are fixed, so that a shade means the same time in every team's matrix.
_SHADE_STARTS_MS = (4, 8, 16, 32, 64)
_STARS = {"measured": "", "borrowed": " *"}


class MatrixDocument(Struct, frozen=True):
    files: int
    drifts: tuple[Drift, ...]
    cells: tuple[Cell, ...]
    targets: tuple[TargetCheck, ...] = ()


def matrix(
    check: Annotated[
        bool,
        typer.Option("--check", help="Write nothing; exit 1 on a stale plan or missed target."),
    ] = False,
    kernels_only: Annotated[
        bool,
        typer.Option("--kernels-only", help="With --check, compare only the choices of kernel."),
    ] = False,
    format: Annotated[Literal["table", "markdown", "json", "csv", "html"], FORMAT] = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """Write every golden plan and the matrix under plans/, or check that they are current.

    Example: met circuit matrix --check --format markdown
    """
    if kernels_only and not check:
        raise MetError("only narrows a check", field="--kernels-only", fix="add --check")
    found = open_tree(tree)
    if found.team is None:
        fix = "run `met init`, or give --tree"
        raise MetError("there is no kernel tree here or above", fix=fix)
    folder = found.team.resolve().parent / "plans"
    workspace = Workspace(found)
    with progress("Planning") as update:
        goldens = make_goldens(workspace, update)
        targets = () if kernels_only else tuple(check_targets(workspace, update))
    drifts = find_drifts(folder, goldens, kernels_only=kernels_only) if check else []
    if not check:
        for name in write_plans(folder, goldens):
            say(f"plans/{name} is not a golden; it was kept, and --check will report it.")
    renderers = {
        "table": _drift_text,
        "markdown": _drift_markdown if check else lambda _: cells_markdown(goldens.cells),
        "csv": _matrix_csv,
        "html": _matrix_page,
    }
    document = MatrixDocument(len(goldens.files), tuple(drifts), goldens.cells, targets)
    emit(document, format, out, renderers)
    if missed := sum(bool(each.misses) for each in targets):
        say(f"Targets are missed by {plural(missed, 'deployment')}; new goldens do not mend that.")
    if drifts or (check and missed):
        raise typer.Exit(1)


def _matrix_csv(document: MatrixDocument) -> str:
    def row(cell: Cell) -> Row:
        plan, memory = cell.plan, cell.plan.memory
        return (
            *(cell.model, cell.device, plan.layout.gpus, plan.runs, memory.fits),
            *(execution_summary(plan), memory.weights_bytes, memory.kv_cache_bytes),
            *(plan.time.roofline_us, plan.time.estimate_us, plan.digest, plan.verdict),
        )

    return csv_text(_CSV_HEADER, map(row, document.cells))


def _drift_text(document: MatrixDocument) -> str:
    lines = []
    for drift, paths in _grouped_drifts(document.drifts):
        lines += [f"{drift.kind}: plans/{plain(path)}" for path in paths]
        details = diff_lines(drift.diff) if drift.diff else drift.lines
        lines += [f"  {plain(line)}" for line in details]
    return "\n".join([*lines, _conclusion(document), *map(plain, _target_lines(document)), ""])


def _drift_markdown(document: MatrixDocument) -> str:
    parts = [f"## Plans\n\n{_conclusion(document)}\n"]
    for drift, paths in _grouped_drifts(document.drifts):
        parts.append(f"### {drift.kind.capitalize()}: {markdown(', '.join(paths))}\n")
        if drift.diff:
            parts.append(diff_markdown(drift.diff))
        elif drift.lines:
            parts.append(markdown_bullets(drift.lines))
    if document.targets:
        parts.append(f"## Targets\n\n{markdown_bullets(_target_lines(document))}")
    return "\n".join(parts)


def _target_lines(document: MatrixDocument) -> list[str]:
    return [
        f"{held.instance} on {held.device} {'misses' if held.misses else 'meets'} its targets."
        + "".join(f" {reason}" for reason in held.misses)
        for held in document.targets
    ]


def _conclusion(document: MatrixDocument) -> str:
    if not document.drifts:
        return f"All {document.files} files under plans/ are current."
    files = plural(len(document.drifts), "file")
    return f"{files} out of date. If that is intended, run `{REGENERATE}`."


def _grouped_drifts(drifts: tuple[Drift, ...]) -> list[tuple[Drift, list[str]]]:
    """Group the files that moved in the same way, so that the change is described once."""
    groups: dict[tuple[str, ...], tuple[Drift, list[str]]] = {}
    for drift in drifts:
        words = tuple(diff_lines(drift.diff)) if drift.diff else drift.lines
        groups.setdefault((drift.kind, *words), (drift, []))[1].append(drift.path)
    return list(groups.values())


def _matrix_page(document: MatrixDocument) -> str:
    drifts = [_drift_html(drift, paths) for drift, paths in _grouped_drifts(document.drifts)]
    cells = document.cells
    return page(
        "circuit matrix",
        "Models and devices",
        tag("p", _conclusion(document).replace("`", ""), class_="lead"),
        section("Estimate of one decode step", _heat_map(cells) if cells else None),
        section("Targets", bullets(_target_lines(document))),
        section("Out of date", drifts),
        (_details(cell.plan, f"cell-{index}") for index, cell in enumerate(cells)),
    )


def _drift_html(drift: Drift, paths: list[str]) -> Html:
    diff = drift.diff
    changes = (caption(headline(diff)), site_changes(diff), other_changes(diff)) if diff else None
    more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
    return tag(
        "details",
        tag("summary", f"{drift.kind}: plans/{paths[0]}{more}"),
        changes or bullets(drift.lines),
        caption("Also ", ", ".join(paths[1:])) if more else None,
    )


def _heat_map(cells: Sequence[Cell]) -> Html:
    devices = list(dict.fromkeys(cell.device for cell in cells))
    by_model: dict[str, dict[str, Html]] = {}
    for index, cell in enumerate(cells):
        by_model.setdefault(cell.model, {})[cell.device] = _cell(cell.plan, f"cell-{index}")
    head = tag("tr", (tag("th", name, scope="col") for name in ("model", *devices)))
    rows = (
        tag("tr", tag("th", model, scope="row"), (tag("td", row.get(name)) for name in devices))
        for model, row in by_model.items()
    )
    starts = _SHADE_STARTS_MS
    shades = [f"under {starts[0]}", *(f"{low} to {high}" for low, high in pairwise(starts))]
    shades.append(f"{starts[-1]} ms and over")
    used = {execution for cell in cells for execution in _executions(cell.plan)}
    return join(
        caption(
            "Each model is on the fewest GPUs that hold it. Select a cell for its plan. The basis "
            "is measured, but * is borrowed and ** is extrapolated or the roofline."
        ),
        markup.key((f"heat-{index}", text) for index, text in enumerate(shades)),
        tag("div", markup.key(execution_legend(used)), class_="inked"),
        markup.scrolling(tag("table", tag("thead", head), tag("tbody", rows), class_="heat")),
    )


def _cell(plan: PlanDocument, target: str) -> Html:
    time_us, gpus = plan.time.estimate_us or 0, plan.layout.gpus
    if failure := _failure(plan):
        return tag("button", failure, class_="out", popovertarget=target)
    doubt = ", may not start" if plan.verdict == "unknown" else None
    return tag(
        "button",
        tag("b", (markup.swatch(EXECUTION_LOOKS[name].classes) for name in _executions(plan))),
        tag("strong", microseconds(time_us)),
        tag("small", plural(gpus, "GPU"), _STARS.get(plan.time.basis, " **"), doubt),
        class_=f"heat-{bisect_right(_SHADE_STARTS_MS, time_us / 1e3)}",
        popovertarget=target,
        title=execution_summary(plan),
    )


def _failure(plan: PlanDocument) -> str | None:
    if not plan.has_kernels:
        return "no kernel"
    if not plan.memory.fits:
        return "does not fit"
    if plan.verdict == "no":
        return "will not start"
    return "-" if plan.time.estimate_us is None else None


def _executions(plan: PlanDocument) -> list[str]:
    """A plan counts as native only if every site is."""
    others = {group.execution for group in main_groups(plan)} - {"native"}
    return (sorted(others) or ["native"]) if plan.has_kernels else []


def _details(plan: PlanDocument, name: str) -> Html:
    return tag(
        "div",
        tag("button", "Close", popovertarget=name, popovertargetaction="hide"),
        tag("h2", title(plan)),
        markup.facts([*summary(plan), ("Digest", plan.digest[:8])]),
        memory_bar(plan),
        kernel_table(plan),
        findings_html(plan.all_findings),
        id=name,
        popover="auto",
    )
