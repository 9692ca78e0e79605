"""`met circuit search`."""

from typing import Annotated, Literal

from met.commands import server_options as flags
from met.commands.estimate.loads import acceptance_of
from met.commands.output import emit, progress, write
from met.commands.search.build import Scope, Search
from met.commands.search.page import search_page
from met.commands.search.text import search_csv, search_table
from met.commands.server_options import SEARCH, number_option, option, takes_subject
from met.commands.shared import FORMAT, OutOption
from met.cost.conformal import DEFAULT_ALPHA
from met.errors import MetError
from met.serving.load import Load, Targets
from met.workspace import Subject


@takes_subject
def search(
    subject: Subject,
    input_tokens: flags.InputTokens,
    output_tokens: flags.OutputTokens,
    requests_per_s: Annotated[
        float | None, number_option("--requests-per-s", "The rate that the replicas must serve.")
    ] = None,
    acceptance: flags.Acceptance = None,
    tpot_ms: flags.TpotTarget = None,
    ttft_ms: flags.TtftTarget = None,
    alpha: flags.Alpha = DEFAULT_ALPHA,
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
        int, option("--top", metavar="N", help="Candidates to keep for each device.", panel=SEARCH)
    ] = 3,
    format: Annotated[Literal["table", "json", "csv", "html"], FORMAT] = "table",
    platform: Annotated[
        Literal["compose", "kubernetes"] | None,
        option("--emit", help="Write the winner as a file to deploy, to --out.", panel=SEARCH),
    ] = None,
    out: OutOption = None,
) -> None:
    """Find the cheapest deployment that meets a latency target at the bound.

    A layout or cache flag that you give is held fixed, and the others are searched.

    \b
    Example: met search Qwen/Qwen3-32B-FP8 --input-tokens 1024 \\
        --output-tokens 1024 --tpot-ms 30
    """
    names = tuple(name.strip() for listed in device or () for name in listed.split(","))
    scope = Scope(names, max_gpus, _prices(price or []), requests_per_s, top)
    kept = acceptance_of(subject.settings, acceptance)
    load = Load(
        input_tokens,
        output_tokens,
        acceptance=kept,
        alpha=alpha,
    )
    with progress("Searching") as update:
        document = Search(subject, load, Targets(tpot_ms, ttft_ms), scope).run(update)
    if platform:
        from met.commands.search.deployment import deployment_text

        write(deployment_text(platform, document, subject), out)
        if out is None:  # The file went to stdout, where a report would spoil it.
            return
        out = None
    emit(document, format, out, {"table": search_table, "csv": search_csv, "html": search_page})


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
