"""A plan for people: one screen of text, or Markdown."""

import re
from collections.abc import Iterable, Iterator
from math import fsum

from met.commands.findings import findings_markdown, findings_text, verdict_word
from met.commands.plan.document import Group, PlanDocument
from met.render.text import (
    Row,
    duration,
    markdown,
    markdown_table,
    paragraph,
    plural,
    screen_columns,
    size,
    text_table,
)

# Ops with no choice of kernel worth a row of their own.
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


def requests_words(plan: PlanDocument) -> str:
    count = plan.memory.max_concurrency
    return f"{count:g} request{'s' * (count != 1)} of {plan.server.max_model_len:,} tokens"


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
            sections.append(
                paragraph("", heading) + "".join(paragraph("  -", each, 4) for each in losses)
            )
    return "\n".join(section for section in sections if section)


def plan_markdown(plan: PlanDocument, *, explain: bool = False) -> str:
    def bullets(lines: Iterable[str]) -> str:
        return "".join(f"- {markdown(line)}\n" for line in lines)

    sections = {
        "Kernels": markdown_table(SITE_HEADER, site_rows(plan)) + "\n" + bullets(reasons(plan)),
        "Gaps": markdown_table(GAP_HEADER, gap_rows(plan)),
        "Runtime routes": bullets(routes(plan)),
        "Why earlier rules lost": "\n".join(
            f"{markdown(heading)}\n\n{bullets(losses)}"
            for heading, losses in (explanations(plan) if explain else ())
        ),
        "Notes": findings_markdown(plan.all_findings, explain=explain),
    }
    head = "".join(f"- **{label}:** {markdown(text)}\n" for label, text in summary(plan))
    head += f"- **Target:** {markdown(plan.target)}\n- **Digest:** `{plan.digest}`\n"
    body = "".join(f"\n## {name}\n\n{text}" for name, text in sections.items() if text)
    return f"# {markdown(title(plan))}\n\n{head}{body}"


def summary(plan: PlanDocument) -> list[tuple[str, str]]:
    memory, server, step, time = plan.memory, plan.server, plan.step, plan.time
    overhead = memory.activation_bytes + memory.non_torch_bytes + memory.graph_bytes
    offloaded = (
        f" (and {size(memory.offloaded_bytes)} on the host)" if memory.offloaded_bytes else ""
    )
    model = f"{plan.model.architecture}, {plan.model.text_parameters / 1e9:.2f}B parameters"
    needs = (
        f"one request of {server.max_model_len:,} tokens needs {size(memory.request_cache_bytes)}"
    )
    lines = [
        ("Model", f"{model}, {plan.precision} precision{', GUESSED' * plan.model.guessed}"),
        *([("Starts", verdict_word(plan.verdict))] if plan.verdict else []),
        ("Runs", "yes" if plan.runs else "NO"),
        ("Fits", f"yes: {requests_words(plan)}" if memory.fits else f"NO: {needs}"),
        (
            "Memory",
            f"weights {size(memory.weights_bytes)}{offloaded}, overhead {size(overhead)}, "
            f"{server.kv_format} cache {size(memory.kv_cache_bytes)}; "
            f"utilization {server.gpu_memory_utilization:g} of {size(memory.total_bytes)}",
        ),
        (
            "Step",
            f"{step.mode}, {plural(step.rows, 'row')}, context "
            f"{step.context_tokens:,}: roofline {microseconds(time.roofline_us)} "
            f"({plan.device.roofline}, {plan.device.dram_gb_per_s:g} GB/s; {time.bound_by}-bound)",
        ),
    ]
    if time.estimate_us is not None:
        bound = (
            f", at most {microseconds(time.upper_us)} ({time.bound_level:.0%} bound)"
            if time.bound_level
            else ""
        )
        lines.append(
            ("Time", f"estimate {microseconds(time.estimate_us)}{bound}; basis: {time.basis}")
        )
    if streams := _streams(plan):
        lines.append(("Waits", streams))
    return lines


def _streams(plan: PlanDocument) -> str:
    parts = []
    for each in plan.streams:
        times_us = {"exposed": each.exposed_us, "hidden": each.hidden_us}
        if words := [f"{microseconds(us)} {name}" for name, us in times_us.items() if us]:
            parts.append(f"{each.stream} {', '.join(words)}")
    if bubbles := [each.idle_us for each in plan.streams if each.stream.startswith("stage")]:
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
        formats = (group.weight_format, group.kv_format, group.activation_format)
        shown = next(each for each in formats if each != "none")
        time, runs_as = microseconds(group.roofline_us), execution_words(group.execution)
        yield (
            group.site,
            group.count,
            shown,
            group.kernel or "MISSING",
            runs_as,
            time,
            group.bound_by,
        )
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
    """Sites by their share of the step, largest first."""
    return [
        (
            group.site,
            group.kernel or "-",
            group.gap,
            execution_words(group.device_execution),
            microseconds(group.estimate_us),
            f"{group.share:.1%}",
        )
        for group in sorted(main_groups(plan), key=lambda group: -group.share)
    ]


def routes(plan: PlanDocument, *, moving_only: bool = False) -> Iterator[str]:
    for arm in plan.routes:
        moves = [f"{each.site} takes {each.kernel or 'no kernel'}" for each in arm.kernels]
        if moves or not moving_only:
            eager = ", without a graph" * arm.eager
            yield f"If {arm.why} ({arm.id}): {', '.join(moves) or 'the same kernels'}{eager}."


def explanations(plan: PlanDocument) -> Iterator[tuple[str, list[str]]]:
    sites: dict[tuple[str, str | None, tuple[str, ...]], list[str]] = {}
    for group in main_groups(plan):
        losses = tuple(f"{loss.kernel} ({loss.rule}) {loss.reason}" for loss in group.losses)
        sites.setdefault((group.rule, group.kernel, losses), []).append(group.site)
    for (rule, kernel, losses), names in sites.items():
        heading = f"{', '.join(dict.fromkeys(names))}: {kernel or 'no kernel'}, by rule {rule}"
        yield heading, list(losses) or ["no earlier rule applies"]
