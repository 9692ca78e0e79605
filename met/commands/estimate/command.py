"""`met circuit estimate`."""

from typing import Annotated, Literal

import typer

from met.commands import server_options as flags
from met.commands.estimate.build import acceptance_of, estimate_model
from met.commands.estimate.text import estimate_csv, estimate_table, points_of
from met.commands.output import emit, say
from met.commands.server_options import LOAD, count_option, option, takes_subject
from met.commands.shared import FORMAT, DeviceOption, OutOption
from met.cost.conformal import DEFAULT_ALPHA
from met.engines.settings import parse_count
from met.errors import MetError
from met.serving.load import Load, Targets
from met.workspace import Subject

_MOST_POINTS = 1024


@takes_subject
def estimate(
    subject: Subject,
    device: DeviceOption,
    input_tokens: flags.InputTokens,
    output_tokens: flags.OutputTokens,
    concurrency: Annotated[
        str,
        option("--concurrency", metavar="N[,N...]", help="The requests in flight.", panel=LOAD),
    ],
    prefix_tokens: Annotated[
        int, count_option("--prefix-tokens", help="The cached start of every prompt.", panel=LOAD)
    ] = 0,
    acceptance: flags.Acceptance = None,
    equal_lengths: Annotated[
        bool, option("--equal-lengths", help="Every request has the mean length.", panel=LOAD)
    ] = False,
    alpha: flags.Alpha = DEFAULT_ALPHA,
    tpot_ms: flags.TpotTarget = None,
    ttft_ms: flags.TtftTarget = None,
    format: Annotated[Literal["table", "json", "csv"], FORMAT] = "table",
    out: OutOption = None,
) -> None:
    """Predict time to the first token, time per token and throughput, with upper bounds.

    It exits 1 if an upper bound misses a target that you give.

    \b
    Example: met estimate Qwen/Qwen3-32B-FP8 --device h100-sxm \\
        --input-tokens 1024 --output-tokens 256 --concurrency 1,8,32
    """
    loads = [
        Load(
            input_tokens,
            output_tokens,
            clients,
            prefix_tokens=prefix_tokens,
            acceptance=acceptance_of(subject.settings, acceptance),
            alpha=alpha,
            equal_lengths=equal_lengths,
        )
        for clients in _counts(concurrency)
    ]
    document = estimate_model(subject, device, loads, Targets(tpot_ms, ttft_ms))
    emit(document, format, out, {"table": estimate_table, "csv": estimate_csv})
    if missed := [
        str(one.concurrency) for one in points_of(document) if one.meets_targets is False
    ]:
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
