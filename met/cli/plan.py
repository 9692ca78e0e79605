"""`met circuit plan`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from msgspec.structs import replace

from met.cli.server_options import STEP, RevisionOption, count_option, takes_settings
from met.cli.shared import (
    CHECKPOINT_HELP,
    DeviceOption,
    OutOption,
    TreeOption,
    emit,
    open_tree,
    pinned_names,
    progress,
    say,
)
from met.errors import MetError, suggest
from met.formats import Mode
from met.planner.settings import Settings

if TYPE_CHECKING:
    from met.report.plan_document import PlanDocument
    from met.sim.events import Span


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
    mode: Annotated[
        Mode | None, typer.Option("--mode", help="decode by default.", rich_help_panel=STEP)
    ] = None,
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
        Literal["table", "markdown", "plan", "json", "html", "tree"], typer.Option("--format")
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
    from met.report.plan import plan_markdown, plan_table
    from met.report.plan_file import plan_file
    from met.report.text import record_json
    from met.workflows.plan import REQUIREMENTS, Shown, plan_model, unmet
    from met.workflows.workspace import Workspace

    required = [name.strip() for each in require or () for name in each.split(",")]
    for name in required:
        if name not in REQUIREMENTS:
            raise MetError(
                f"{name!r} is not a check", field="--require", fix=suggest(name, REQUIREMENTS)
            )
    ignored: tuple[str, ...] = ()
    if from_command is not None:
        from met.planner.launch import read_command

        if checkpoint is not None:
            raise MetError("names a model too", field="--from-command", fix="leave CHECKPOINT out")
        command = read_command(from_command)
        checkpoint, revision, ignored = (
            command.checkpoint,
            revision or command.revision,
            command.ignored,
        )
        settings = settings.joined(command.settings, "--from-command")
    if checkpoint is None:
        raise MetError("no checkpoint is given", fix="name one, such as Qwen/Qwen3-8B")
    workspace = Workspace(open_tree(tree))
    gpu = workspace.registry.device(device)
    with progress("Reading the checkpoint") as update:
        model = workspace.model(checkpoint, settings, revision, update)
    result = plan_model(workspace, model, gpu, settings, Shown(mode, rows, context))
    document = result.document
    if ignored:
        note = f"These parts of the command were ignored: {', '.join(ignored)}."
        document = replace(document, notes=(note, *document.notes))
        if out or format != "table":
            say(note)
    renderers = {
        "table": lambda: plan_table(document, explain=explain),
        "markdown": lambda: plan_markdown(document, explain=explain),
        "plan": lambda: plan_file(document),
        "html": lambda: _page(document, result.timeline()),
        "tree": lambda: _tree(result.timeline()),
        "json": lambda: record_json(document),
    }
    if trace:
        from met.report.trace import trace_text

        emit(trace_text(result.timeline()), trace)
    emit(renderers[format](), out)
    if failures := unmet(document, required):
        say("\n".join(f"Required but not met, {failure}" for failure in failures))
        raise typer.Exit(1)


def _tree(timeline: "Span") -> str:
    from met.report.sim_events import streams_text, tree_text
    from met.sim.analysis import analyze

    return f"{streams_text(analyze(timeline))}\n{tree_text(timeline)}"


def _page(document: "PlanDocument", timeline: "Span") -> str:
    from met.report.html.plan import plan_page

    return plan_page(document, timeline)
