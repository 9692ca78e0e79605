"""`met circuit estimate`."""

from typing import Annotated, Any, Literal

import typer

from met.cli.server_options import LOAD, RevisionOption, count_option, takes_settings
from met.cli.shared import (
    CheckpointArgument,
    DeviceOption,
    OutOption,
    TreeOption,
    emit,
    open_tree,
    say,
)
from met.errors import MetError
from met.planner.settings import Settings, parse_count

_MOST_POINTS = 1024


def _option(flag: str, help: str, metavar: str = "F") -> Any:
    return typer.Option(flag, metavar=metavar, help=help, rich_help_panel=LOAD)


@takes_settings
def estimate(
    settings: Settings,
    checkpoint: CheckpointArgument,
    device: DeviceOption,
    input_tokens: Annotated[
        int, count_option("--input-tokens", help="Of a prompt, its prefix included.", panel=LOAD)
    ],
    output_tokens: Annotated[int, count_option("--output-tokens", help="Of a reply.", panel=LOAD)],
    concurrency: Annotated[
        str, _option("--concurrency", "Requests in flight, over the whole server.", "N[,N...]")
    ],
    prefix_tokens: Annotated[
        int, count_option("--prefix-tokens", help="Cached, and shared by all.", panel=LOAD)
    ] = 0,
    draft_tokens: Annotated[
        int, count_option("--draft-tokens", help="Speculated in each step.", panel=LOAD)
    ] = 0,
    acceptance: Annotated[
        float | None, _option("--acceptance", "The chance that each next draft is kept.")
    ] = None,
    equal_lengths: Annotated[
        bool,
        typer.Option("--equal-lengths", help="No request is longer.", rich_help_panel=LOAD),
    ] = False,
    alpha: Annotated[float, _option("--alpha", "How often the bound may fail.")] = 0.1,
    tpot_ms: Annotated[
        float | None, _option("--tpot-ms", "Exit 1 unless TPOT's bound is within this.")
    ] = None,
    ttft_ms: Annotated[
        float | None, _option("--ttft-ms", "Exit 1 unless TTFT's bound is within this.")
    ] = None,
    format: Annotated[Literal["table", "json", "csv"], typer.Option("--format")] = "table",
    out: OutOption = None,
    revision: RevisionOption = None,
    tree: TreeOption = None,
) -> None:
    """Predict time to the first token, time per token and throughput, with upper bounds.

    \b
    Example: met estimate Qwen/Qwen3-32B-FP8 --device h100-sxm \\
        --input-tokens 1024 --output-tokens 256 --concurrency 1,8,32
    """
    from met.report.estimate import estimate_csv, estimate_table, points_of
    from met.report.estimate_document import Targets
    from met.report.text import record_json
    from met.serving.load import Load
    from met.workflows.estimate import estimate_model
    from met.workflows.workspace import Workspace

    if bool(draft_tokens) != (acceptance is not None):
        raise MetError(
            "--draft-tokens and --acceptance go together",
            fix="give both, such as --draft-tokens 2 --acceptance 0.7, or neither",
        )
    shape = (prefix_tokens, draft_tokens, acceptance or 0.0, alpha, equal_lengths)
    loads = [Load(input_tokens, output_tokens, each, *shape) for each in _counts(concurrency)]
    workspace = Workspace(open_tree(tree))
    gpu = workspace.registry.device(device)
    model = workspace.model(checkpoint, settings, revision)
    document = estimate_model(workspace, model, gpu, settings, loads, Targets(tpot_ms, ttft_ms))
    emit({"table": estimate_table, "csv": estimate_csv, "json": record_json}[format](document), out)
    if missed := [str(it.concurrency) for it in points_of(document) if it.meets_targets is False]:
        say(f"A target is not met at the bound, at concurrency {', '.join(missed)}.")
        raise typer.Exit(1)


def _counts(text: str) -> list[int]:
    words = text.split(",")
    if len(words) > _MOST_POINTS:
        cause = f"has {len(words):,} values, over the limit of {_MOST_POINTS:,}"
        raise MetError(cause, field="--concurrency", fix="give fewer")
    try:
        return [parse_count(word) for word in words]
    except ValueError as error:
        fix = "give counts with commas between, such as 1,8,32"
        raise MetError(str(error), field="--concurrency", fix=fix) from None
