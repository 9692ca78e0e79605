"""The page of `met sim`."""

from collections.abc import Iterable

from met.commands.sim import text as words
from met.kernelsim.kernel import Simulation
from met.render.markup import Html, bullets, caption, join, meter, section, table
from met.render.page import Tile, page, tiles
from met.render.text import duration, size
from met.timeline.analysis import Analysis
from met.timeline.html import timeline

MOST_STALLS = 30


def sim_page(result: Simulation) -> str:
    analysis, spread = result.analysis, result.spread
    blocks = None
    if spread:
        blocks = caption(
            f"{spread.blocks:,} blocks on {spread.sms} SMs. Timeline, streams, units and stalls "
            "are those of the SM that ends last."
        )
    streams = ((each.stream, each.busy_ns, each.utilisation) for each in analysis.streams)
    units = ((each.unit, each.busy_ns, each.utilisation) for each in analysis.units)
    unknown = [(name, f"{count:,}") for name, count in result.unknown_ops.items()]
    return page(
        "sim",
        f"{result.kernel} ({words.DIALECTS[result.dialect]}) on {result.device}",
        tiles(_tiles(result)),
        section("Timeline", blocks, timeline(result.tree)),
        section("Where it waits", _stalls(analysis)),
        section("Streams", _use("stream", streams)),
        section("Units", _use("unit", units)),
        section("Unknown ops, each priced as one plain op", table(("op", "n"), unknown, ("n",))),
        section("Notes", bullets(result.notes)),
    )


def _tiles(result: Simulation) -> list[Tile]:
    analysis = result.analysis
    padded = f"; {analysis.padded_flops:,} with padding" * (analysis.padded_flops != analysis.flops)
    unknown = Tile("Unknown ops", f"{len(result.unknown_ops):,}", "their cost is a guess", True)
    return [
        Tile("Simulated", duration(analysis.total_ns), f"bound by {result.bound_by}"),
        Tile("Roofline", duration(result.roofline_ns), f"{analysis.flops:,} matrix FLOPs{padded}"),
        Tile("Stalled", duration(analysis.stall_ns), f"{duration(analysis.dma_stall_ns)} on DMA"),
        Tile("Loaded", size(analysis.loaded_bytes), f"{size(analysis.stored_bytes)} stored"),
        *([unknown] if result.unknown_ops else []),
    ]


def _use(kind: str, uses: Iterable[tuple[str, int, float]]) -> Html:
    rows = [(name, duration(ns), f"{used:.0%}", meter(used, 1)) for name, ns, used in uses]
    return table((kind, "busy", "used", ""), rows, ("busy", "used"), "bars")


def _stalls(analysis: Analysis) -> Html:
    rows = [
        (
            *(stall.waits_for, duration(stall.total_ns), f"{stall.count:,}"),
            *(stall.kind, stall.line or "-", stall.source or "-"),
            meter(stall.total_ns, analysis.total_ns, "striped"),
        )
        for stall in analysis.stalls[:MOST_STALLS]
    ]
    header = ("waits for", "total", "times", "stall", "line", "source", "")
    more = len(analysis.stalls[MOST_STALLS:])
    return join(
        table(header, rows, ("total", "times", "line"), "bars"),
        caption(f"And {more:,} shorter ones; --format csv lists them all.") if more else None,
    )
