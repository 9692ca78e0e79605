"""`met circuit plan`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from met.commands.output import emit, say, write
from met.commands.plan.build import PlanResult, StepChoice, plan_model
from met.commands.plan.document import PlanDocument
from met.commands.plan.file import plan_file
from met.commands.plan.text import plan_markdown, plan_table
from met.commands.server_options import STEP, count_option, option, takes_subject
from met.commands.shared import FORMAT, DeviceOption, OutOption
from met.errors import MetError, suggest
from met.formats import Mode
from met.timeline.analysis import analyze
from met.timeline.text import streams_text, tree_text
from met.timeline.trace import trace_text
from met.workspace import Subject

_REQUIREMENTS = ("starts", "runs", "fits", "native")
# These two refusals have a requirement of their own. Any other one fails every requirement.
_REQUIRED_APART = ("no_kernel", "no_room")


@takes_subject
def plan(
    subject: Subject,
    device: DeviceOption,
    mode: Annotated[
        Mode | None, option("--mode", help="The kind of step; decode by default.", panel=STEP)
    ] = None,
    rows: Annotated[
        int | None,
        count_option("--rows", help="The step's sequences, or the tokens of one.", panel=STEP),
    ] = None,
    context: Annotated[
        int | None, count_option("--context", help="The tokens in each sequence.", panel=STEP)
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say why each earlier rule lost.")
    ] = False,
    require: Annotated[
        list[str] | None,
        typer.Option(
            "--require", metavar=",".join(_REQUIREMENTS), help="Exit 1 unless these hold."
        ),
    ] = None,
    format: Annotated[
        Literal["table", "markdown", "plan", "json", "html", "tree"], FORMAT
    ] = "table",
    out: OutOption = None,
    trace: Annotated[
        Path | None,
        typer.Option(
            "--trace",
            metavar="FILE",
            help="Write this step's kernels as a Chrome trace. For traffic, see `met estimate`.",
        ),
    ] = None,
) -> None:
    """Say which kernels run a checkpoint on a device, whether it fits, and how fast a step is.

    Example: met plan Qwen/Qwen3-32B-FP8 --device h100-sxm --tp 2
    """
    required = [name.strip() for names in require or () for name in names.split(",")]
    for name in required:
        if name not in _REQUIREMENTS:
            fix = suggest(name, _REQUIREMENTS)
            raise MetError(f"{name!r} is not a check", field="--require", fix=fix)
    result = plan_model(subject, device, StepChoice(mode, rows, context))
    if out or format != "table":
        for finding in subject.findings:
            say(finding.text)
    if trace:
        write(trace_text(result.timeline()), trace)
    renderers: dict[str, Callable[[PlanDocument], str]] = {
        "table": partial(plan_table, explain=explain),
        "markdown": partial(plan_markdown, explain=explain),
        "plan": plan_file,
        "html": lambda _: _page(result),
        "tree": lambda _: _tree(result),
    }
    emit(result.document, format, out, renderers)
    failures = _failures(result.document)
    if unmet := [name for name in required if failures[name]]:
        say("\n".join(f"Required but not met, {name}: {failures[name]}" for name in unmet))
        raise typer.Exit(1)


def _failures(document: PlanDocument) -> dict[str, str]:
    """Why each requirement is not met. The text is empty where it is met."""
    doubts = [one for one in document.findings if one.level in ("refused", "unknown")]
    refusals = [one for one in doubts if one.level == "refused" and one.code not in _REQUIRED_APART]
    slow = (
        f"{group.site} is {group.execution}"
        for group in document.groups
        if group.execution != "native" and group.op != "quantise"
    )
    failures = {
        "starts": doubts[0].text if doubts else "",
        "runs": "" if document.has_kernels else "some op has no kernel",
        "fits": "" if document.memory.max_concurrency >= 1 else "it does not fit",
        "native": ", ".join(dict.fromkeys(slow)),
    }
    return {name: why or (refusals[0].text if refusals else "") for name, why in failures.items()}


def _tree(result: PlanResult) -> str:
    timeline = result.timeline()
    return f"{streams_text(analyze(timeline))}\n{tree_text(timeline)}"


def _page(result: PlanResult) -> str:
    from met.commands.plan.page import plan_page

    return plan_page(result.document, result.timeline())
