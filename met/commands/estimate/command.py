"""`met circuit estimate`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

import typer

from met.commands import server_options as flags
from met.commands.estimate.benchmark import request_lines, trace_lines
from met.commands.estimate.build import Question, estimate_model
from met.commands.estimate.loads import LoadFlags
from met.commands.estimate.page import estimate_page
from met.commands.estimate.text import estimate_csv, estimate_table, points_of
from met.commands.output import progress, render, say, write
from met.commands.server_options import LOAD, count_option, number_option, option, takes_subject
from met.commands.shared import FORMAT, DeviceOption, OutOption
from met.cost.conformal import DEFAULT_ALPHA
from met.engines.settings import check_range, parse_count
from met.errors import MetError
from met.files import atomic_writer
from met.serving.load import MAX_CONCURRENCY, Router, Targets
from met.workspace import Subject

_FLEET = "Replicas and pools"
_POOL = "workers=N,tp=N,..."
_MOST_POINTS = 1024


@takes_subject
def estimate(
    subject: Subject,
    device: DeviceOption,
    traffic: Annotated[
        str | None, option("--traffic", metavar="FILE", help="A trace of requests.", panel=LOAD)
    ] = None,
    input_tokens: Annotated[
        int | None,
        count_option("--input-tokens", help="The mean prompt, its prefix included.", panel=LOAD),
    ] = None,
    output_tokens: Annotated[
        int | None, count_option("--output-tokens", help="The mean reply.", panel=LOAD)
    ] = None,
    concurrency: Annotated[
        str | None,
        option("--concurrency", metavar="N[,N...]", help="The requests in flight.", panel=LOAD),
    ] = None,
    rate: Annotated[
        float | None, number_option("--rate", "Requests a second. A trace is scaled to it.")
    ] = None,
    burstiness: Annotated[
        float | None, number_option("--burstiness", "1 is a Poisson process, and less is burstier.")
    ] = None,
    speedup: Annotated[
        float | None, number_option("--speedup", "Play a trace this many times as fast.")
    ] = None,
    num_requests: Annotated[
        int | None, count_option("--num-requests", help="How many requests to send.", panel=LOAD)
    ] = None,
    prefix_tokens: Annotated[
        int, count_option("--prefix-tokens", help="The start that prompts share.", panel=LOAD)
    ] = 0,
    prefix_groups: Annotated[
        int, count_option("--prefix-groups", help="How many such starts there are.", panel=LOAD)
    ] = 1,
    images: Annotated[
        int | None, count_option("--images", help="Images added to each prompt.", panel=LOAD)
    ] = None,
    image_size: Annotated[
        str | None, option("--image-size", metavar="WxH", help="Their size in pixels.", panel=LOAD)
    ] = None,
    acceptance: flags.Acceptance = None,
    equal_lengths: Annotated[
        bool, option("--equal-lengths", help="Every request has the mean length.", panel=LOAD)
    ] = False,
    seed: Annotated[
        int, option("--seed", metavar="N", help="It fixes arrivals and lengths.", panel=LOAD)
    ] = 0,
    alpha: flags.Alpha = DEFAULT_ALPHA,
    tpot_ms: flags.TpotTarget = None,
    ttft_ms: flags.TtftTarget = None,
    percentile: Annotated[
        float | None, number_option("--percentile", "The targets are for this, not for the mean.")
    ] = None,
    replicas: Annotated[
        int, count_option("--replicas", help="Copies that share the load.", panel=_FLEET)
    ] = 1,
    router: Annotated[
        Router, option("--router", help="How a request finds its replica.", panel=_FLEET)
    ] = "round-robin",
    prefill: Annotated[
        str | None, option("--prefill", metavar=_POOL, help="A pool for prompts.", panel=_FLEET)
    ] = None,
    decode: Annotated[
        str | None, option("--decode", metavar=_POOL, help="The pool that decodes.", panel=_FLEET)
    ] = None,
    per_request: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write every request's times.")
    ] = None,
    benchmark_trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE.jsonl", help="Write the trace that the check replays."),
    ] = None,
    format: Annotated[Literal["table", "json", "csv", "html"], FORMAT] = "table",
    out: OutOption = None,
) -> None:
    """Simulate requests, for latency and its percentiles, throughput and capacity.

    Give a trace, or lengths with a rate or a concurrency. It exits 1 if an upper bound misses a
    target that you give.

    \b
    Example: met estimate Qwen/Qwen3-8B --device h100-sxm --input-tokens 1024 \\
        --output-tokens 256 --rate 12 --percentile 95 --ttft-ms 800
    """
    counts = [] if concurrency is None else _counts(concurrency)
    if len(counts) > 1 and (per_request or benchmark_trace):
        cause = "has several values, and a file of requests holds one run"
        raise MetError(cause, field="--concurrency", fix="give one")
    _check_distinct(traffic and Path(traffic), per_request, benchmark_trace, out)
    load = LoadFlags(
        traffic=traffic,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        concurrency=counts[0] if counts else None,
        rate=rate,
        speedup=speedup,
        burstiness=burstiness,
        num_requests=num_requests,
        prefix_tokens=prefix_tokens,
        prefix_groups=prefix_groups,
        equal_lengths=equal_lengths,
        images=images,
        image_size=image_size,
        acceptance=acceptance,
        replicas=replicas,
        router=router,
        seed=seed,
        alpha=alpha,
    )
    if benchmark_trace and not traffic:
        fix = "leave it out, as the check makes up these requests itself"
        raise MetError("needs --traffic", field="--benchmark-trace", fix=fix)
    targets = Targets(tpot_ms, ttft_ms, percentile)
    trace_file = str(benchmark_trace) if benchmark_trace else None
    question = Question(load, targets, prefill, decode, counts, trace_file)
    with progress("Simulating requests") as update:
        answer = estimate_model(subject, device, question, update)
        renderers = {
            "table": estimate_table,
            "csv": estimate_csv,
            "html": lambda _: estimate_page(answer),
        }
        report = render(answer.document, format, renderers)  # A page simulates more runs.
    if per_request and answer.run:
        _write(per_request, request_lines(answer.run))
    if benchmark_trace and answer.run:
        _write(benchmark_trace, trace_lines(answer.run, answer.load))
    write(report, out)
    if (per_request or benchmark_trace) and not answer.run:
        say("The server does not start, so no requests were written.")
    points = points_of(answer.document)
    if missed := [str(point.concurrency) for point in points if point.meets_targets is False]:
        where = f", at concurrency {', '.join(missed)}" if counts else ""
        say(f"A target is not met at the bound{where}.")
        raise typer.Exit(1)


def _check_distinct(*paths: Path | Literal[""] | None) -> None:
    """No output may replace the trace, or another output."""
    resolved = [path.resolve() for path in paths if path]
    for path in resolved:
        if resolved.count(path) > 1:
            raise MetError("is named twice", file=path, fix="give each output a file of its own")


def _write(path: Path, lines: Iterable[str]) -> None:
    with atomic_writer(path) as file:
        file.writelines(map(str.encode, lines))


def _counts(text: str) -> list[int]:
    words = text.split(",")
    if len(words) > _MOST_POINTS:
        cause = f"has {len(words):,} values, over the limit of {_MOST_POINTS:,}"
        raise MetError(cause, field="--concurrency", fix="give fewer")
    try:
        counts = [parse_count(word) for word in words]
    except ValueError as error:
        fix = "give counts with commas between, such as 1,8,32"
        raise MetError(str(error), field="--concurrency", fix=fix) from None
    for count in counts:
        check_range("--concurrency", count, 1, MAX_CONCURRENCY)
    return counts
