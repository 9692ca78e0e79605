"""`met circuit search`."""

from typing import TYPE_CHECKING, Annotated, Literal

from met.commands.server_options import LOAD, SEARCH, count_option, option, takes_settings
from met.commands.shared import (
    FORMAT,
    CheckpointArgument,
    OutOption,
    RevisionOption,
    TreeOption,
    emit,
    open_tree,
    progress,
)
from met.engines.settings import Settings
from met.errors import MetError
from met.render.text import record_json

if TYPE_CHECKING:
    from met.commands.search.document import SearchDocument


@takes_settings
def search(
    settings: Settings,
    checkpoint: CheckpointArgument,
    input_tokens: Annotated[int, count_option("--input-tokens", help="Of a prompt.", panel=LOAD)],
    output_tokens: Annotated[int, count_option("--output-tokens", help="Of a reply.", panel=LOAD)],
    requests_per_s: Annotated[
        float | None,
        option("--requests-per-s", metavar="F", help="Sizes the number of replicas.", panel=LOAD),
    ] = None,
    tpot_ms: Annotated[
        float | None,
        option("--tpot-ms", metavar="F", help="The most time for each token.", panel=SEARCH),
    ] = None,
    ttft_ms: Annotated[
        float | None,
        option("--ttft-ms", metavar="F", help="The most time to the first.", panel=SEARCH),
    ] = None,
    alpha: Annotated[
        float, option("--alpha", metavar="F", help="How often a bound may fail.", panel=SEARCH)
    ] = 0.1,
    device: Annotated[
        list[str] | None,
        option("--device", metavar="ID", help="Search only these; repeat it.", panel=SEARCH),
    ] = None,
    max_gpus: Annotated[
        int, option("--max-gpus", metavar="N", help="Of one replica.", panel=SEARCH)
    ] = 8,
    price: Annotated[
        list[str] | None,
        option("--price", metavar="ID=PER_HOUR", help="Of one GPU; ranks by cost.", panel=SEARCH),
    ] = None,
    top: Annotated[
        int, option("--top", metavar="N", help="Candidates to keep for each device.", panel=SEARCH)
    ] = 3,
    format: Annotated[Literal["table", "json", "csv", "html"], FORMAT] = "table",
    out: OutOption = None,
    revision: RevisionOption = None,
    tree: TreeOption = None,
) -> None:
    """Find the cheapest deployment that meets a latency target at the bound.

    A layout or cache flag that you give is held fixed, and the others are searched.

    \b
    Example: met search Qwen/Qwen3-32B-FP8 --input-tokens 1024 \\
        --output-tokens 1024 --tpot-ms 30
    """
    from met.commands.search.build import Scope, search_model
    from met.commands.search.text import search_csv, search_table
    from met.serving.load import Load, Targets
    from met.workspace import Workspace

    fixed = frozenset(settings.given())
    names = tuple(name.strip() for each in device or () for name in each.split(","))
    scope = Scope(names, max_gpus, _prices(price or []), requests_per_s, top, fixed)
    load, targets = Load(input_tokens, output_tokens, alpha=alpha), Targets(tpot_ms, ttft_ms)
    workspace = Workspace(open_tree(tree), progress)
    with progress("Searching") as update:
        document = search_model(
            workspace, checkpoint, settings, load, targets, scope, revision, update
        )
    renderers = {"table": search_table, "json": record_json, "csv": search_csv, "html": _page}
    emit(renderers[format](document), out)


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


def _page(document: "SearchDocument") -> str:
    from met.commands.search.page import search_page

    return search_page(document)
