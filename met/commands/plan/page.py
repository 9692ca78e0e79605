"""The page of `met circuit plan`."""

from met.commands.plan import text as words
from met.commands.plan.document import PlanDocument
from met.commands.plan.memory import memory_bar
from met.commands.plan.roofline import roofline
from met.commands.plan.text import microseconds
from met.render.markup import Html, bullets, caption, facts, join, section, table, tag
from met.render.page import Tile, page, tiles
from met.render.text import plural, size
from met.timeline.events import Span
from met.timeline.html import timeline


def plan_page(plan: PlanDocument, step: Span) -> str:
    order = caption("Layers that run alike are drawn together, not in the model's order.")
    identity = [("Target", plan.target), ("Digest", tag("code", plan.digest))]
    return page(
        "circuit plan",
        words.title(plan),
        tiles(plan_tiles(plan)),
        section("Roofline", roofline(plan)),
        section("Memory of the fullest GPU", memory_bar(plan)),
        section("Notes", bullets([*words.fallbacks(plan), *plan.notes])),
        section("The step's timeline", (order, timeline(step)) if plan.runs else None),
        section("Kernels", kernel_table(plan), bullets(words.reasons(plan))),
        section("Gaps", table(words.GAP_HEADER, words.gap_rows(plan), ("estimate", "share"))),
        section("Runtime routes", bullets(words.routes(plan))),
        section("Why earlier rules lost", explanations(plan)),
        section("The plan", facts([*words.summary(plan), *identity])),
    )


def plan_tiles(plan: PlanDocument) -> list[Tile]:
    memory, time, step = plan.memory, plan.time, plan.step
    tokens = f"{plan.server.max_model_len:,} tokens"
    room = (
        words.requests_words(plan)
        if memory.fits
        else f"one request of {tokens} needs {size(memory.request_cache_bytes)}"
    )
    if memory.kv_cache_bytes <= 0:
        room = "no room for a cache"
    shown = f"{step.mode}, {plural(step.rows, 'row')}"
    guessed = "; the architecture is GUESSED" * plan.model.guessed
    level = f"{time.bound_level:.0%} bound on its error" if time.bound_level else "no bound"
    ceiling = f"{plan.device.roofline} ceiling, {time.bound_by}-bound"
    return [
        Tile("Runs", "yes" if plan.runs else "NO", shown + guessed, not plan.runs),
        Tile("Fits", "yes" if memory.fits else "NO", room, not memory.fits),
        Tile("Step estimate", microseconds(time.estimate_us), f"basis: {time.basis}"),
        Tile("At most", microseconds(time.upper_us), level),
        Tile("Roofline", microseconds(time.roofline_us), ceiling),
    ]


def kernel_table(plan: PlanDocument) -> Html:
    return table(words.SITE_HEADER, words.site_rows(plan), ("n", "roofline"))


def explanations(plan: PlanDocument) -> Html:
    return join(
        tag("details", tag("summary", heading), bullets(losses))
        for heading, losses in words.explanations(plan)
    )
