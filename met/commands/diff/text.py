"""What moved between two plans, in words."""

from collections.abc import Iterator

from msgspec import Struct

from met.commands.plan.document import Group, PlanDocument
from met.commands.plan.text import execution_words, microseconds
from met.render.text import markdown, markdown_table, plain, size


class SiteChange(Struct, frozen=True):
    """A side is empty where the site is in only one plan."""

    site: str
    before: tuple[Group, ...]
    after: tuple[Group, ...]


class FactChange(Struct, frozen=True):
    key: str  # its path in the plan's JSON
    before: str | float | bool | None
    after: str | float | bool | None


class PlanDiff(Struct, frozen=True):
    differs: bool
    kernels_differ: bool
    sites: tuple[SiteChange, ...]
    facts: tuple[FactChange, ...]
    removed: tuple[str, ...]  # notes and route arms
    added: tuple[str, ...]
    old: PlanDocument
    new: PlanDocument


def diff_lines(diff: PlanDiff) -> Iterator[str]:
    for change in diff.sites:
        yield f"{change.site}: {side(change.before)} -> {side(change.after)}"
    yield from _other_lines(diff)


def diff_text(diff: PlanDiff) -> str:
    return f"{headline(diff)}\n" + "".join(f"  {plain(line)}\n" for line in diff_lines(diff))


def diff_markdown(diff: PlanDiff) -> str:
    rows = [(each.site, side(each.before), side(each.after)) for each in diff.sites]
    parts = (
        f"**{headline(diff)}**\n",
        markdown_table(("site", "before", "after"), rows) if rows else "",
        "".join(f"- {markdown(line.replace(' -> ', ' → '))}\n" for line in _other_lines(diff)),
    )
    return "\n".join(part for part in parts if part)


def headline(diff: PlanDiff) -> str:
    if not diff.differs:
        return "The plans are the same."
    return (
        "Kernels or formats moved." if diff.kernels_differ else "Same kernels; other facts moved."
    )


def side(groups: tuple[Group, ...]) -> str:
    def words(group: Group) -> str:
        formats = (group.weight_format, group.kv_format, group.activation_format)
        shown = " x ".join(dict.fromkeys(each for each in formats if each != "none"))
        layers = f" in layers {group.layers}" if len(groups) > 1 else ""
        details = f"{shown}, {execution_words(group.execution)}, {group.gap}; rule {group.rule}"
        return f"{group.kernel or 'no kernel'} ({details}){layers}"

    return " and ".join(map(words, groups)) or "absent"


def fact_words(change: FactChange) -> str:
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
    yield from map(fact_words, diff.facts)
    yield from (f"no longer: {line}" for line in diff.removed)
    yield from (f"now: {line}" for line in diff.added)
