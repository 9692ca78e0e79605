"""The page of `met circuit diff`."""

from collections.abc import Iterator

from met.commands.diff.text import PlanDiff, fact_words, headline, side
from met.commands.plan.memory import extent_bytes, memory_bar
from met.commands.plan.page import plan_tiles
from met.commands.plan.text import microseconds, title
from met.render.markup import Html, bullets, caption, facts, join, meter, section, table, tag
from met.render.page import Tile, page, tiles
from met.render.text import Row


def diff_page(diff: PlanDiff) -> str:
    plans = {"Before": diff.old, "After": diff.new}
    scale_bytes = max(map(extent_bytes, plans.values()))
    memory = ((tag("h3", name), memory_bar(plan, scale_bytes)) for name, plan in plans.items())
    return page(
        "circuit diff",
        headline(diff),
        tag("div", facts((name, title(plan)) for name, plan in plans.items()), class_="lead"),
        tiles(_tiles(diff)),
        section("Sites that moved", site_changes(diff)),
        section("Time of the step", _times(diff)),
        section("Memory of the fullest GPU", memory),
        section("Other facts that moved", other_changes(diff)),
    )


def site_changes(diff: PlanDiff) -> Html:
    rows = [(each.site, side(each.before), side(each.after)) for each in diff.sites]
    return table(("site", "before", "after"), rows, look="moved")


def other_changes(diff: PlanDiff) -> Html:
    return join(
        bullets(map(fact_words, diff.facts)),
        (
            (tag("h3", heading), bullets(lines))
            for heading, lines in (("No longer", diff.removed), ("Now", diff.added))
            if lines
        ),
    )


def _tiles(diff: PlanDiff) -> Iterator[Tile]:
    for was, now in zip(plan_tiles(diff.old), plan_tiles(diff.new), strict=True):
        detail = "as before" if was.value == now.value else f"was {was.value}"
        yield Tile(now.label, now.value, detail, now.alarm)


def _times(diff: PlanDiff) -> Html:
    old, new = diff.old.time, diff.new.time
    times_us = {
        "roofline": (old.roofline_us, new.roofline_us),
        "estimate": (old.estimate_us, new.estimate_us),
        "at most": (old.upper_us, new.upper_us),
    }
    longest_us = max(each or 0 for pair in times_us.values() for each in pair)

    def row(name: str, when: str, time_us: float | None, look: str) -> Row:
        return name, when, microseconds(time_us), meter(time_us or 0, longest_us, look)

    rows = (
        each
        for name, (before, after) in times_us.items()
        if before or after
        for each in (row(name, "before", before, "striped"), row("", "after", after, "solid"))
    )
    return join(
        table(("figure", "plan", "time", ""), rows, ("time",), "bars"),
        caption(f"Basis of the estimate: {old.basis} before, {new.basis} after."),
    )
