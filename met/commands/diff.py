"""`met circuit diff`: what moved between two saved plans."""

from collections import Counter
from collections.abc import Hashable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Literal

import typer
from msgspec import Struct

from met.commands.output import emit
from met.commands.plan.document import Group, PlanDocument
from met.commands.plan.file import COLUMNS, parse_plan, stored_facts
from met.commands.plan.page import extent_bytes, memory_bar, plan_tiles
from met.commands.plan.text import execution_words, formats_of, microseconds, route_words, title
from met.commands.shared import FORMAT, OutOption
from met.files import read_text
from met.render.markup import Html, bullets, caption, facts, join, meter, section, table, tag
from met.render.page import Tile, page, tiles
from met.render.text import Row, markdown_bullets, markdown_table, plain, sections, size

_SITE_HEADER = ("site", "before", "after")
_STORED = attrgetter(*COLUMNS)
# A site is listed as moved only for a change that its line would show.
_CHOICE = attrgetter(*(name for name in COLUMNS if name not in ("op", "count", "device_execution")))
_Remark = tuple[Hashable, str]  # This pairs the identity of a finding or a route with its words.


class SiteChange(Struct, frozen=True):
    """A side is empty where the site is in only one plan."""

    site: str
    before: tuple[Group, ...]
    after: tuple[Group, ...]


class FactChange(Struct, frozen=True):
    key: str  # This is the fact's path in the plan's JSON.
    before: str | float | bool | None
    after: str | float | bool | None


class PlanDiff(Struct, frozen=True):
    differs: bool
    kernels_differ: bool
    sites: tuple[SiteChange, ...]
    facts: tuple[FactChange, ...]
    removed: tuple[str, ...]  # These are findings and runtime routes, in words.
    added: tuple[str, ...]
    old: PlanDocument
    new: PlanDocument


def diff(
    old: Annotated[Path, typer.Argument(help="A plan saved with --format plan or json.")],
    new: Annotated[Path, typer.Argument(help="The plan to compare it with.")],
    format: Annotated[Literal["table", "markdown", "json", "html"], FORMAT] = "table",
    out: OutOption = None,
) -> None:
    """Say what moved between two saved plans. Exit 1 if they differ.

    Example: met circuit diff h100.plan b200.plan --format markdown
    """
    document = compare(read_plan(old), read_plan(new))
    renderers = {"table": _diff_text, "markdown": diff_markdown, "html": _diff_page}
    emit(document, format, out, renderers)
    if document.differs:
        raise typer.Exit(1)


def read_plan(path: Path) -> PlanDocument:
    return parse_plan(read_text(path), path)


def compare(old: PlanDocument, new: PlanDocument) -> PlanDiff:
    """Compare what both plans hold. Neither wording nor a key that one lacks is a difference."""
    before, after = stored_facts(old), stored_facts(new)
    # A plan from before verdicts has no codes, so its notes can be held only against their like.
    alike = (old.verdict is None) == (new.verdict is None)
    skipped = ("digest",) if alike else ("digest", "verdict")
    moved = [key for key in before if before[key] != after[key] and key not in skipped]
    old_remarks, new_remarks = _remarks(old, alike), _remarks(new, alike)
    removed, added = _only_in(old_remarks, new_remarks), _only_in(new_remarks, old_remarks)
    same_groups = list(map(_STORED, old.groups)) == list(map(_STORED, new.groups))
    return PlanDiff(
        differs=bool(moved or removed or added or old.digest != new.digest or not same_groups),
        kernels_differ=old.digest != new.digest,
        sites=_moved_sites(old, new),
        facts=tuple(FactChange(key, before[key], after[key]) for key in moved),
        removed=removed,
        added=added,
        old=old,
        new=new,
    )


def _moved_sites(old: PlanDocument, new: PlanDocument) -> tuple[SiteChange, ...]:
    changes = []
    for site in dict.fromkeys(group.site for group in new.groups + old.groups):
        before = tuple(group for group in old.groups if group.site == site)
        after = tuple(group for group in new.groups if group.site == site)
        if list(map(_CHOICE, before)) != list(map(_CHOICE, after)):
            changes.append(SiteChange(site, before, after))
    # Quantising an input follows the product that it feeds, which is already listed.
    products = [change for change in changes if (change.before + change.after)[0].op != "quantise"]
    return tuple(products or changes)


def _remarks(plan: PlanDocument, with_findings: bool) -> list[_Remark]:
    remarks: list[_Remark] = [
        ((arm.id, arm.eager, arm.kernels), route_words(arm)) for arm in plan.routes
    ]
    for finding in plan.all_findings if with_findings else ():
        remarks.append(((finding.code or finding.text, finding.level), finding.text))
    return remarks


def _only_in(remarks: list[_Remark], others: list[_Remark]) -> tuple[str, ...]:
    """Several findings may share a code, so they are counted."""
    surplus = Counter(key for key, _ in remarks) - Counter(key for key, _ in others)
    return tuple(words for key, words in remarks if key in surplus and (key, words) not in others)


def diff_lines(diff: PlanDiff) -> Iterator[str]:
    yield from (f"{site}: {before} -> {after}" for site, before, after in _site_rows(diff))
    yield from _other_lines(diff)


def _diff_text(diff: PlanDiff) -> str:
    return f"{headline(diff)}\n" + "".join(f"  {plain(line)}\n" for line in diff_lines(diff))


def diff_markdown(diff: PlanDiff) -> str:
    return sections(
        f"**{headline(diff)}**\n",
        markdown_table(_SITE_HEADER, _site_rows(diff)) if diff.sites else "",
        markdown_bullets(line.replace(" -> ", " → ") for line in _other_lines(diff)),
    )


def headline(diff: PlanDiff) -> str:
    if not diff.differs:
        return "The plans are the same."
    if diff.kernels_differ:
        return "Kernels or formats moved."
    return "Same kernels; other facts moved."


def _site_rows(diff: PlanDiff) -> list[Row]:
    return [(change.site, _side(change.before), _side(change.after)) for change in diff.sites]


def _side(groups: tuple[Group, ...]) -> str:
    def words(group: Group) -> str:
        shown = " x ".join(formats_of(group))
        layers = f" in layers {group.layers}" if len(groups) > 1 else ""
        details = f"{shown}, {execution_words(group.execution)}, {group.gap}; rule {group.rule}"
        return f"{group.kernel or 'no kernel'} ({details}){layers}"

    return " and ".join(map(words, groups)) or "absent"


def _fact_words(change: FactChange) -> str:
    def shown(value: str | float | None) -> str:
        if value is None or isinstance(value, str):
            return "-" if value is None else value
        if isinstance(value, bool):
            return "yes" if value else "no"
        if change.key.endswith("_bytes"):
            return size(int(value))
        return microseconds(value) if change.key.endswith("_us") else f"{value:,}"

    before, after = change.before, change.after
    words = f"{change.key}: {shown(before)} -> {shown(after)}"
    amount = change.key.endswith(("_bytes", "_us", "_tokens"))
    if amount and before and isinstance(before, int | float) and isinstance(after, int | float):
        words += f" ({(after - before) / abs(before):+.1%})"
    return words


def _other_lines(diff: PlanDiff) -> Iterator[str]:
    yield from map(_fact_words, diff.facts)
    yield from (f"no longer: {line}" for line in diff.removed)
    yield from (f"now: {line}" for line in diff.added)


def _diff_page(diff: PlanDiff) -> str:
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
    return table(_SITE_HEADER, _site_rows(diff), look="moved")


def other_changes(diff: PlanDiff) -> Html:
    remarks = {"No longer": diff.removed, "Now": diff.added}
    lists = ((tag("h3", heading), bullets(lines)) for heading, lines in remarks.items() if lines)
    return join(bullets(map(_fact_words, diff.facts)), lists)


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
    longest_us = max(time_us or 0 for pair in times_us.values() for time_us in pair)
    rows: list[Row] = []
    for name, (before, after) in times_us.items():
        if before or after:
            bars = meter(before or 0, longest_us, "striped"), meter(after or 0, longest_us)
            rows.append((name, "before", microseconds(before), bars[0]))
            rows.append(("", "after", microseconds(after), bars[1]))
    return join(
        table(("figure", "plan", "time", ""), rows, ("time",), "bars"),
        caption(f"Basis of the estimate: {old.basis} before, {new.basis} after."),
    )
