"""`met circuit search`."""

from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from met.commands import server_options as flags
from met.commands.estimate.command import estimate
from met.commands.estimate.loads import LoadFlags
from met.commands.output import emit, progress, write
from met.commands.search.build import Scope, Search
from met.commands.search.page import search_page
from met.commands.search.text import search_csv, search_table
from met.commands.server_options import (
    LOAD,
    SEARCH,
    count_option,
    number_option,
    option,
    takes_subject,
)
from met.commands.shared import FORMAT, OutOption
from met.errors import MetError
from met.serving.load import Targets
from met.workspace import Subject


def _takes_load(command: Callable[..., None]) -> Callable[..., None]:
    """Replace `**load` with the flags that `met estimate` has for a load, but for its replicas."""
    *own, _ = signature(command).parameters.values()
    taken = set(LoadFlags.__struct_fields__) - {"replicas", *(one.name for one in own)}
    shared = [one for one in signature(estimate).parameters.values() if one.name in taken]
    parameters = [one.replace(kind=Parameter.KEYWORD_ONLY) for one in (*shared, *own)]
    command.__dict__["__signature__"] = Signature(parameters)
    return command


@takes_subject
@_takes_load
def search(
    subject: Subject,
    concurrency: Annotated[
        int | None,
        count_option("--concurrency", help="The requests in flight, on all replicas.", panel=LOAD),
    ] = None,
    requests_per_s: Annotated[
        float | None,
        number_option("--requests-per-s", "Scale the best closed loop up to this rate."),
    ] = None,
    tpot_ms: flags.TpotTarget = None,
    ttft_ms: flags.TtftTarget = None,
    percentile: Annotated[
        float | None, number_option("--percentile", "The targets are for this, not for the mean.")
    ] = None,
    device: Annotated[
        list[str] | None,
        option("--device", metavar="ID", help="Search only these; repeat it.", panel=SEARCH),
    ] = None,
    max_gpus: Annotated[
        int, option("--max-gpus", metavar="N", help="The most GPUs of one replica.", panel=SEARCH)
    ] = 8,
    price: Annotated[
        list[str] | None,
        option("--price", metavar="ID=PER_HOUR", help="Rank by this GPU price.", panel=SEARCH),
    ] = None,
    top: Annotated[
        int | None,
        option("--top", metavar="N", help="Candidates to keep for each device.", panel=SEARCH),
    ] = None,
    engines: Annotated[
        list[str] | None,
        option("--engines", metavar="NAME,...", help="Search these engines.", panel=SEARCH),
    ] = None,
    pools: Annotated[
        bool, option("--pools/--no-pools", help="Weigh prefill and decode pools too.", panel=SEARCH)
    ] = True,
    format: Annotated[Literal["table", "json", "csv", "html"], FORMAT] = "table",
    platform: Annotated[
        Literal["compose", "kubernetes"] | None,
        option("--emit", help="Write the winner as a file to deploy, to --out.", panel=SEARCH),
    ] = None,
    out: OutOption = None,
    **load: Any,
) -> None:
    """Find the cheapest fleet that meets a latency target at the bound.

    With a trace, a rate or a concurrency, it finds the fewest replicas. With lengths alone, it
    finds the most clients of one replica. A server flag that you give is held fixed.

    \b
    Example: met search Qwen/Qwen3-32B-FP8 --input-tokens 1024 \\
        --output-tokens 256 --rate 40 --percentile 95 --ttft-ms 800
    """
    prices = _prices(price or [])
    scope = Scope(_names(device), max_gpus, prices, requests_per_s, top, _names(engines), pools)
    asked, targets = (
        LoadFlags(concurrency=concurrency, **load),
        Targets(tpot_ms, ttft_ms, percentile),
    )
    if out and asked.traffic and out.resolve() == Path(asked.traffic).resolve():
        raise MetError("is the trace", file=out, fix="give --out a file of its own")
    with progress("Searching") as update:
        found = Search(subject, asked, targets, scope)
        document = found.run(update, frontier=format in ("json", "html"))
    if platform:
        from met.commands.search.deployment import deployment_text

        write(deployment_text(platform, document, subject), out)
        if out is None:  # The file went to stdout, where a report would spoil it.
            return
        out = None
    emit(document, format, out, {"table": search_table, "csv": search_csv, "html": search_page})


def _names(entries: list[str] | None) -> tuple[str, ...]:
    return tuple(name.strip() for listed in entries or () for name in listed.split(","))


def _prices(entries: list[str]) -> dict[str, float]:
    prices: dict[str, float] = {}
    for entry in entries:
        name, equals, amount = entry.rpartition("=")
        try:
            price = float(amount if equals else "")
        except ValueError:
            cause = f"{entry!r} is not a device and a number"
            raise MetError(cause, field="--price", fix="write it like h100-sxm=2.50") from None
        if name in prices and prices[name] != price:
            raise MetError(f"gives {name} two prices", field="--price", fix="keep one")
        prices[name] = price
    return prices
