"""A plan for people: one screen of text, or Markdown."""

import re
from collections.abc import Iterator
from math import fsum

from met.commands.findings import findings_markdown, findings_text, verdict_word, yes_or_no
from met.commands.plan.document import Group, PlanDocument, RouteArm
from met.render.text import (
    Row,
    duration,
    markdown,
    markdown_bullets,
    markdown_table,
    paragraph,
    plural,
    screen_columns,
    size,
    text_table,
)

# These ops have no choice of kernel that is worth a row of its own.
_SMALL = ("norm", "rope", "activation", "add", "route", "quantise", "elementwise", "embedding")
_EXECUTIONS = {"exact_fp8_emulation": "FP8 emulation", "weight_only": "weight-only"}
_PARENT = re.compile(r"(self_attn|linear_attn|mlp|mixer|block_sparse_moe|feed_forward)\.")
SITE_HEADER = ("site", "n", "format", "kernel", "runs as", "roofline", "bound")
GAP_HEADER = ("site", "kernel", "gap", "silicon could", "estimate", "share")


def microseconds(time_us: float | None) -> str:
    return duration(None if time_us is None else time_us * 1e3)


def execution_words(execution: str) -> str:
    return _EXECUTIONS.get(execution, execution)


def main_groups(plan: PlanDocument) -> list[Group]:
    return [group for group in plan.groups if group.op not in _SMALL]


def slowest_first(plan: PlanDocument) -> list[Group]:
    return sorted(main_groups(plan), key=lambda group: -group.share)


def formats_of(group: Group) -> list[str]:
    """The formats that a site works in, the most telling one first."""
    formats = (group.weight_format, group.kv_format, group.activation_format)
    return [name for name in dict.fromkeys(formats) if name != "none"]


def room_words(plan: PlanDocument) -> str:
    """Say how many requests the cache holds or, if it holds none, what one would need."""
    memory, tokens = plan.memory, f"{plan.server.max_model_len:,} tokens"
    if not memory.fits and memory.max_concurrency >= 1:
        return f"the cache cannot hold the states of {plan.server.max_num_seqs:,} sequences"
    if not memory.fits:
        return f"one request of {tokens} needs {size(memory.request_cache_bytes)}"
    noun = "request" if memory.max_concurrency == 1 else "requests"
    return f"{memory.max_concurrency:g} {noun} of {tokens}"


def title(plan: PlanDocument) -> str:
    gpus = f"{plan.layout.gpus} x " if plan.layout.gpus > 1 else ""
    flags = f", {plan.layout.flags}" if gpus else ""
    return f"{plan.model.checkpoint} on {gpus}{plan.device.id}, {plan.engine}{flags}"


def plan_table(plan: PlanDocument, *, explain: bool = False) -> str:
    sections = [
        paragraph("", title(plan)),
        "".join(paragraph(label, text) for label, text in summary(plan)),
        _site_table(plan, screen_columns()),
        "".join(paragraph("-", text, 2) for text in reasons(plan)),
        "".join(paragraph("Gap", text) for text in fallbacks(plan))
        + "".join(paragraph("Route", text) for text in routes(plan, moving_only=not explain))
        + findings_text(plan.all_findings, explain=explain),
    ]
    if explain:
        sections.append(text_table(GAP_HEADER, gap_rows(plan)))
        for heading, losses in explanations(plan):
            listed = "".join(paragraph("  -", loss, 4) for loss in losses)
            sections.append(paragraph("", heading) + listed)
    return "\n".join(section for section in sections if section)


def plan_markdown(plan: PlanDocument, *, explain: bool = False) -> str:
    kernels = markdown_table(SITE_HEADER, site_rows(plan))
    sections = {
        "Kernels": f"{kernels}\n{markdown_bullets(reasons(plan))}",
        "Gaps": markdown_table(GAP_HEADER, gap_rows(plan)),
        "Runtime routes": markdown_bullets(routes(plan)),
        "Why earlier rules lost": "\n".join(
            f"{markdown(heading)}\n\n{markdown_bullets(losses)}"
            for heading, losses in (explanations(plan) if explain else ())
        ),
        "Notes": findings_markdown(plan.all_findings, explain=explain),
    }
    head = "".join(f"- **{label}:** {markdown(text)}\n" for label, text in summary(plan))
    head += f"- **Target:** {markdown(plan.target)}\n- **Digest:** `{plan.digest}`\n"
    body = "".join(f"\n## {name}\n\n{text}" for name, text in sections.items() if text)
    return f"# {markdown(title(plan))}\n\n{head}{body}"


def runs_word(plan: PlanDocument) -> str:
    unknown = plan.runs and any(finding.code == "kernel_unknown" for finding in plan.findings)
    return "unknown" if unknown else yes_or_no(plan.runs)


def summary(plan: PlanDocument) -> Iterator[tuple[str, str]]:
    model, memory, server, step, time = plan.model, plan.memory, plan.server, plan.step, plan.time
    parameters = f"{model.text_parameters / 1e9:.2f}B parameters"
    guessed = ", GUESSED" if model.guessed else ""
    yield "Model", f"{model.architecture}, {parameters}, {plan.precision} precision{guessed}"
    if plan.verdict:
        yield "Starts", verdict_word(plan.verdict)
    yield "Runs", runs_word(plan)
    yield "Fits", f"{yes_or_no(memory.fits)}: {room_words(plan)}"

    weights = f"weights {size(memory.weights_bytes)}"
    if memory.offloaded_bytes:
        weights += f" (and {size(memory.offloaded_bytes)} on the host)"
    cache = f"{server.kv_format} cache {size(memory.kv_cache_bytes)}"
    budget = f"utilization {server.gpu_memory_utilization:g} of {size(memory.total_bytes)}"
    yield "Memory", f"{weights}, overhead {size(memory.overhead_bytes)}, {cache}; {budget}"

    shape = f"{step.mode}, {plural(step.rows, 'row')}, context {step.context_tokens:,}"
    ceiling = f"{plan.device.roofline}, {plan.device.dram_gb_per_s:g} GB/s; {time.bound_by}-bound"
    yield "Step", f"{shape}: roofline {microseconds(time.roofline_us)} ({ceiling})"
    if time.estimate_us is not None:
        estimate = f"estimate {microseconds(time.estimate_us)}"
        if time.bound_level:
            estimate += f", at most {microseconds(time.upper_us)} ({time.bound_level:.0%} bound)"
        yield "Time", f"{estimate}; basis: {time.basis}"
    if streams := _streams(plan):
        yield "Waits", streams


def _streams(plan: PlanDocument) -> str:
    parts = []
    for use in plan.streams:
        times_us = {"exposed": use.exposed_us, "hidden": use.hidden_us}
        if words := [f"{microseconds(us)} {name}" for name, us in times_us.items() if us]:
            parts.append(f"{use.stream} {', '.join(words)}")
    if bubbles := [use.idle_us for use in plan.streams if use.stream.startswith("stage")]:
        parts.append(f"pipeline bubbles up to {microseconds(max(bubbles))} a stage")
    return "; ".join(parts)


def _site_table(plan: PlanDocument, width: int) -> str:
    """On a narrow screen, sites lose their parent module, and then the last columns go."""
    rows = list(site_rows(plan))
    short = [(_PARENT.sub("", str(site)), *rest) for site, *rest in rows]
    for shown, columns in ((rows, 7), (short, 7), (short, 6), (short, 5)):
        table = text_table(SITE_HEADER[:columns], (row[:columns] for row in shown))
        if max(map(len, table.splitlines())) <= width:
            break
    return table


def site_rows(plan: PlanDocument) -> Iterator[Row]:
    for group in main_groups(plan):
        kernel, runs_as = group.kernel or "MISSING", execution_words(group.execution)
        time = microseconds(group.roofline_us)
        yield group.site, group.count, formats_of(group)[0], kernel, runs_as, time, group.bound_by
    small = [group for group in plan.groups if group.op in _SMALL]
    time = microseconds(fsum(group.roofline_us for group in small))
    yield "small ops", sum(group.count for group in small), "", "", "", time, "memory"


def reasons(plan: PlanDocument) -> list[str]:
    whys = (f"{group.kernel or 'MISSING'}: {group.why}" for group in main_groups(plan))
    return list(dict.fromkeys(whys))


def fallbacks(plan: PlanDocument) -> Iterator[str]:
    shares: dict[tuple[str, str, str], float] = {}
    for group in main_groups(plan):
        if group.gap == "fallback":
            key = (group.weight_format, group.execution, group.device_execution)
            shares[key] = shares.get(key, 0) + group.share
    for (weights, execution, best), share in shares.items():
        yield (
            f"{weights} runs {execution_words(execution)} ({share:.0%} of kernel time); this "
            f"silicon could do {best.replace('_', ' ').replace('fp8', 'FP8')}."
        )


def gap_rows(plan: PlanDocument) -> list[Row]:
    """List the sites by their share of the step, largest first."""
    return [
        (
            group.site,
            group.kernel or "-",
            group.gap,
            execution_words(group.device_execution),
            microseconds(group.estimate_us),
            f"{group.share:.1%}",
        )
        for group in slowest_first(plan)
    ]


def routes(plan: PlanDocument, *, moving_only: bool = False) -> list[str]:
    return [route_words(arm) for arm in plan.routes if arm.kernels or not moving_only]


def route_words(arm: RouteArm) -> str:
    moves = [f"{move.site} takes {move.kernel or 'no kernel'}" for move in arm.kernels]
    eager = ", without a graph" if arm.eager else ""
    return f"If {arm.why} ({arm.id}): {', '.join(moves) or 'the same kernels'}{eager}."


def explanations(plan: PlanDocument) -> Iterator[tuple[str, list[str]]]:
    sites: dict[tuple[str, str | None, tuple[str, ...]], list[str]] = {}
    for group in main_groups(plan):
        losses = tuple(f"{loss.kernel} ({loss.rule}) {loss.reason}" for loss in group.losses)
        sites.setdefault((group.rule, group.kernel, losses), []).append(group.site)
    for (rule, kernel, losses), names in sites.items():
        heading = f"{', '.join(dict.fromkeys(names))}: {kernel or 'no kernel'}, by rule {rule}"
        yield heading, list(losses) or ["no earlier rule applies"]
