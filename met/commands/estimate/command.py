"""`met circuit estimate`."""

from typing import Annotated, Literal

import typer

from met.commands.server_options import LOAD, count_option, option, takes_settings
from met.commands.shared import (
    FORMAT,
    CheckpointArgument,
    DeviceOption,
    OutOption,
    RevisionOption,
    TreeOption,
    emit,
    open_tree,
    progress,
    say,
)
from met.engines.settings import Settings, parse_count
from met.errors import MetError
from met.render.text import record_json

_MOST_POINTS = 1024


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
        str,
        option(
            "--concurrency",
            metavar="N[,N...]",
            help="Requests in flight, over the whole server.",
            panel=LOAD,
        ),
    ],
    prefix_tokens: Annotated[
        int, count_option("--prefix-tokens", help="Cached, and shared by all.", panel=LOAD)
    ] = 0,
    acceptance: Annotated[
        float | None,
        option(
            "--acceptance", metavar="F", help="The chance that each next draft is kept.", panel=LOAD
        ),
    ] = None,
    equal_lengths: Annotated[
        bool, option("--equal-lengths", help="No request is longer.", panel=LOAD)
    ] = False,
    alpha: Annotated[
        float, option("--alpha", metavar="F", help="How often the bound may fail.", panel=LOAD)
    ] = 0.1,
    tpot_ms: Annotated[
        float | None,
        option(
            "--tpot-ms", metavar="F", help="Exit 1 unless TPOT's bound is within this.", panel=LOAD
        ),
    ] = None,
    ttft_ms: Annotated[
        float | None,
        option(
            "--ttft-ms", metavar="F", help="Exit 1 unless TTFT's bound is within this.", panel=LOAD
        ),
    ] = None,
    format: Annotated[Literal["table", "json", "csv"], FORMAT] = "table",
    out: OutOption = None,
    revision: RevisionOption = None,
    tree: TreeOption = None,
) -> None:
    """Predict time to the first token, time per token and throughput, with upper bounds.

    \b
    Example: met estimate Qwen/Qwen3-32B-FP8 --device h100-sxm \\
        --input-tokens 1024 --output-tokens 256 --concurrency 1,8,32
    """
    from met.commands.estimate.build import acceptance_of, estimate_model
    from met.commands.estimate.text import estimate_csv, estimate_table, points_of
    from met.serving.load import Load, Targets
    from met.workspace import Workspace

    loads = [
        Load(
            input_tokens,
            output_tokens,
            each,
            prefix_tokens=prefix_tokens,
            draft_tokens=settings.draft_tokens,
            acceptance=acceptance_of(settings.draft_tokens, acceptance),
            alpha=alpha,
            equal_lengths=equal_lengths,
        )
        for each in _counts(concurrency)
    ]
    targets = Targets(tpot_ms, ttft_ms)
    workspace = Workspace(open_tree(tree), progress)
    gpu = workspace.registry.device(device)
    model = workspace.model(checkpoint, settings, revision)
    document = estimate_model(workspace, model, gpu, settings, loads, targets)
    renderers = {"table": estimate_table, "json": record_json, "csv": estimate_csv}
    emit(renderers[format](document), out)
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
