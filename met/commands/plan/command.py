"""`met circuit plan`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from msgspec.structs import replace

from met.commands.server_options import STEP, count_option, option, takes_settings
from met.commands.shared import (
    CHECKPOINT_HELP,
    FORMAT,
    DeviceOption,
    OutOption,
    RevisionOption,
    TreeOption,
    emit,
    open_tree,
    pinned_names,
    progress,
    say,
)
from met.engines.settings import Settings
from met.errors import MetError
from met.formats import Mode
from met.render.text import record_json

if TYPE_CHECKING:
    from met.commands.plan.document import PlanDocument
    from met.timeline.events import Span


@takes_settings
def plan(
    settings: Settings,
    device: DeviceOption,
    checkpoint: Annotated[
        str | None, typer.Argument(help=CHECKPOINT_HELP, autocompletion=pinned_names)
    ] = None,
    from_command: Annotated[
        str | None,
        typer.Option("--from-command", metavar="LINE", help="Plan this `vllm serve` line."),
    ] = None,
    mode: Annotated[Mode | None, option("--mode", help="decode by default.", panel=STEP)] = None,
    rows: Annotated[
        int | None, count_option("--rows", help="Sequences, or tokens of one.", panel=STEP)
    ] = None,
    context: Annotated[
        int | None, count_option("--context", help="Tokens in each sequence.", panel=STEP)
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say why each earlier rule lost.")
    ] = False,
    require: Annotated[
        list[str] | None,
        typer.Option("--require", metavar="runs,fits,native", help="Exit 1 unless these hold."),
    ] = None,
    format: Annotated[
        Literal["table", "markdown", "plan", "json", "html", "tree"], FORMAT
    ] = "table",
    out: OutOption = None,
    trace: Annotated[
        Path | None, typer.Option("--trace", metavar="FILE", help="Write a Chrome trace.")
    ] = None,
    revision: RevisionOption = None,
    tree: TreeOption = None,
) -> None:
    """Say which kernels run a checkpoint on a device, whether it fits, and how fast a step is.

    Example: met plan Qwen/Qwen3-32B-FP8 --device h100-sxm --tp 2
    """
    from met.commands.plan.build import StepChoice, plan_model, requirements, unmet
    from met.commands.plan.file import plan_file
    from met.commands.plan.text import plan_markdown, plan_table
    from met.workspace import Workspace

    required = requirements(require or [])
    ignored: tuple[str, ...] = ()
    if from_command is not None:
        from met.engines.launch import read_command

        if checkpoint is not None:
            raise MetError("names a model too", field="--from-command", fix="leave CHECKPOINT out")
        command = read_command(from_command)
        checkpoint, ignored = command.checkpoint, command.ignored
        revision = revision or command.revision
        settings = settings.joined(command.settings, "--from-command")
    if checkpoint is None:
        raise MetError("no checkpoint is given", fix="name one, such as Qwen/Qwen3-8B")
    workspace = Workspace(open_tree(tree), progress)
    gpu = workspace.registry.device(device)
    model = workspace.model(checkpoint, settings, revision)
    result = plan_model(workspace, model, gpu, settings, StepChoice(mode, rows, context))
    document = result.document
    if ignored:
        note = f"These parts of the command were ignored: {', '.join(ignored)}."
        document = replace(document, notes=(note, *document.notes))
        if out or format != "table":
            say(note)
    renderers: dict[str, Callable[[PlanDocument], str]] = {
        "table": partial(plan_table, explain=explain),
        "markdown": partial(plan_markdown, explain=explain),
        "plan": plan_file,
        "json": record_json,
        "html": lambda document: _page(document, result.timeline()),
        "tree": lambda _: _tree(result.timeline()),
    }
    if trace:
        from met.timeline.trace import trace_text

        emit(trace_text(result.timeline()), trace)
    emit(renderers[format](document), out)
    if failures := unmet(document, required):
        say("\n".join(f"Required but not met, {failure}" for failure in failures))
        raise typer.Exit(1)


def _tree(timeline: "Span") -> str:
    from met.timeline.analysis import analyze
    from met.timeline.text import streams_text, tree_text

    return f"{streams_text(analyze(timeline))}\n{tree_text(timeline)}"


def _page(document: "PlanDocument", timeline: "Span") -> str:
    from met.commands.plan.page import plan_page

    return plan_page(document, timeline)
