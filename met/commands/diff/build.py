"""`met circuit diff`: compare two saved plans."""

from pathlib import Path

from msgspec.structs import asdict

from met.commands.diff.text import FactChange, PlanDiff, SiteChange
from met.commands.plan.document import Group, PlanDocument
from met.commands.plan.file import parse_plan, plan_file
from met.commands.plan.text import routes
from met.files import read_text


def read_plan(path: Path) -> PlanDocument:
    return parse_plan(read_text(path), path)


def compare(old: PlanDocument, new: PlanDocument) -> PlanDiff:
    before, after = _by_site(old), _by_site(new)
    sites = []
    for site in after | before:
        was, now = before.get(site, []), after.get(site, [])
        if list(map(_choice, was)) != list(map(_choice, now)):
            sites.append(SiteChange(site, tuple(was), tuple(now)))
    # Rounding follows the product that it feeds, which is already listed.
    products = [each for each in sites if (each.before + each.after)[0].op != "quantise"]
    facts_before, facts_after = _facts(old), _facts(new)
    words_before, words_after = [*routes(old), *old.notes], [*routes(new), *new.notes]
    return PlanDiff(
        differs=plan_file(old) != plan_file(new),
        kernels_differ=old.digest != new.digest,
        sites=tuple(products or sites),
        facts=tuple(
            FactChange(key, value, facts_after[key])
            for key, value in facts_before.items()
            if value != facts_after[key]
        ),
        removed=tuple(line for line in words_before if line not in words_after),
        added=tuple(line for line in words_after if line not in words_before),
        old=old,
        new=new,
    )


def _by_site(plan: PlanDocument) -> dict[str, list[Group]]:
    sites: dict[str, list[Group]] = {}
    for group in plan.groups:
        sites.setdefault(group.site, []).append(group)
    return sites


def _choice(group: Group) -> tuple[object, ...]:
    formats = (group.weight_format, group.activation_format, group.kv_format)
    return (group.layers, group.kernel, group.rule, group.execution, group.gap, *formats)


def _facts(plan: PlanDocument) -> dict[str, str | float | bool | None]:
    facts = {key: getattr(plan, key) for key in ("engine", "target", "precision", "runs")}
    for table in ("model", "device", "layout", "step", "server", "memory", "time"):
        for key, value in asdict(getattr(plan, table)).items():
            if not isinstance(value, dict | tuple):
                facts[f"{table}.{key}"] = value
    return facts
