"""The page of `met circuit matrix`: a heat map whose cells open their plans."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise

from met.commands.diff.page import other_changes, site_changes
from met.commands.diff.text import headline
from met.commands.matrix import text as words
from met.commands.matrix.text import Cell, Drift, MatrixDocument
from met.commands.plan.document import PlanDocument
from met.commands.plan.memory import memory_bar
from met.commands.plan.page import kernel_table
from met.commands.plan.roofline import EXECUTION_LOOKS, execution_entry
from met.commands.plan.text import main_groups, microseconds, summary, title
from met.render.markup import (
    Html,
    bullets,
    caption,
    facts,
    join,
    key,
    scrolling,
    section,
    swatch,
    tag,
)
from met.render.page import page
from met.render.text import plural

# Fixed, so that a shade means the same time in every team's matrix.
_SHADE_STARTS_MS = (4, 8, 16, 32, 64)
_STARS = {"measured": "", "borrowed": " *"}


def matrix_page(document: MatrixDocument) -> str:
    drifts = [_drift(drift, paths) for drift, paths in words.grouped_drifts(document.drifts)]
    cells = document.cells
    return page(
        "circuit matrix",
        "Models and devices",
        tag("p", words.drift_verdict(document).replace("`", ""), class_="lead"),
        section("Estimate of one decode step", _heat_map(cells) if cells else None),
        section("Out of date", drifts),
        (_details(cell.plan, f"cell-{index}") for index, cell in enumerate(cells)),
    )


def _drift(drift: Drift, paths: list[str]) -> Html:
    diff = drift.diff
    changes = (caption(headline(diff)), site_changes(diff), other_changes(diff)) if diff else None
    more = f" and {len(paths) - 1} more" * (len(paths) > 1)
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
        tag("tr", tag("th", model, scope="row"), (tag("td", row.get(each)) for each in devices))
        for model, row in by_model.items()
    )
    starts = _SHADE_STARTS_MS
    shades = [f"under {starts[0]}", *(f"{a} to {b}" for a, b in pairwise(starts))]
    shades.append(f"{starts[-1]} ms and over")
    used = {each for cell in cells for each in _executions(cell.plan)}
    return join(
        caption(
            "Each model is on the fewest GPUs that hold it. Select a cell for its plan. The basis "
            "is measured, but * is borrowed and ** is extrapolated or the roofline."
        ),
        key((f"heat-{index}", text) for index, text in enumerate(shades)),
        tag(
            "div", key(execution_entry(it) for it in EXECUTION_LOOKS if it in used), class_="inked"
        ),
        scrolling(tag("table", tag("thead", head), tag("tbody", rows), class_="heat")),
    )


def _cell(plan: PlanDocument, target: str) -> Html:
    time_us, gpus = plan.time.estimate_us, plan.layout.gpus
    if not plan.runs or not plan.memory.fits or time_us is None:
        verdict = "no kernel" if not plan.runs else "does not fit" if not plan.memory.fits else "-"
        return tag("button", verdict, class_="out", popovertarget=target)
    return tag(
        "button",
        tag("b", (swatch(EXECUTION_LOOKS[each].classes) for each in _executions(plan))),
        tag("strong", microseconds(time_us)),
        tag("small", plural(gpus, "GPU"), _STARS.get(plan.time.basis, " **")),
        class_=f"heat-{bisect_right(_SHADE_STARTS_MS, time_us / 1e3)}",
        popovertarget=target,
        title=words.execution_summary(plan),
    )


def _executions(plan: PlanDocument) -> list[str]:
    """Native only if every site is."""
    others = {group.execution for group in main_groups(plan)} - {"native"}
    return (sorted(others) or ["native"]) if plan.runs else []


def _details(plan: PlanDocument, name: str) -> Html:
    return tag(
        "div",
        tag("button", "Close", popovertarget=name, popovertargetaction="hide"),
        tag("h2", title(plan)),
        facts([*summary(plan), ("Digest", plan.digest[:8])]),
        memory_bar(plan),
        kernel_table(plan),
        bullets(plan.notes),
        id=name,
        popover="auto",
    )
