"""What `met sim` reports, as a record, as text and as a page."""

from collections.abc import Iterable

from msgspec.structs import asdict

from met.findings import VERDICTS, Finding
from met.kernelsim.gpu import Spread
from met.kernelsim.kernel import IrDialect, Simulation
from met.kernelsim.resources import Resources
from met.render.markup import Html, bullets, caption, join, meter, section, table
from met.render.page import Tile, page, tiles
from met.render.text import (
    duration,
    facts_text,
    notes_text,
    plain,
    plural,
    records_csv,
    sections,
    size,
)
from met.timeline.analysis import Analysis
from met.timeline.html import timeline
from met.timeline.text import TreeNode, stalls_text, streams_text, tree_node, units_text

DIALECTS = {"mosaic": "Mosaic", "llo": "LLO", "ttgir": "TTGIR"}
MOST_STALLS = 30


class SimDocument(Analysis, frozen=True, kw_only=True):
    """On a GPU, the tree is of the SM that finishes last; FLOPs and bytes are the grid's."""

    total_ns: int | None  # type: ignore[assignment]  # None on a GPU where it cannot launch
    upper_ns: int | None
    bound_level: float | None
    launchable: bool | None
    findings: tuple[Finding, ...]
    resources: Resources | None
    kernel: str
    dialect: IrDialect
    device: str
    bound_by: str
    roofline_ns: int
    unknown_ops: tuple[str, ...]
    spread: Spread | None
    notes: tuple[str, ...]
    tree: TreeNode


def sim_document(result: Simulation) -> SimDocument:
    figures = asdict(result.analysis)
    figures["total_ns"] = result.total_ns
    return SimDocument(
        **figures,
        upper_ns=result.upper_ns,
        bound_level=result.bound_level,
        launchable=result.launchable,
        findings=result.findings,
        resources=result.resources,
        kernel=plain(result.kernel),
        dialect=result.dialect,
        device=result.device,
        bound_by=result.bound_by,
        roofline_ns=result.roofline_ns,
        unknown_ops=tuple(result.unknown_ops),
        spread=result.spread,
        notes=result.notes,
        tree=tree_node(result.tree),
    )


def summary_text(result: Simulation) -> str:
    analysis, spread = result.analysis, result.spread
    flops = f"{analysis.flops:,}"
    if analysis.padded_flops != analysis.flops:
        flops += f" ({analysis.padded_flops:,} with padding)"
    unknown = ", ".join(f"{name} ({count:,})" for name, count in result.unknown_ops.items())
    title = plain(_title(result)) + "\n"
    notes = notes_text(finding.with_fix for finding in result.findings)
    if result.total_ns is None:
        return sections(title, facts_text(_launch_facts(result)), notes)
    facts = {
        "Simulated": f"{duration(analysis.total_ns)}, bound by {result.bound_by}",
        **_launch_facts(result),
        "Roofline": duration(result.roofline_ns),
        "Stalled": f"{duration(analysis.stall_ns)}, {duration(analysis.dma_stall_ns)} of it on DMA",
        "Matrix FLOPs": flops,
        "Memory": f"{size(analysis.loaded_bytes)} loaded, {size(analysis.stored_bytes)} stored",
        "Unknown ops": f"{unknown}; each priced as one plain op" if unknown else "none",
    }
    if spread:
        facts["Blocks"] = f"{spread.blocks:,} on {spread.sms} SMs; below is the SM that ends last"
    return sections(
        title,
        facts_text(facts),
        streams_text(analysis) if analysis.streams else "",
        units_text(analysis) if analysis.units else "",
        stalls_text(analysis) if analysis.stalls else "",
        notes,
    )


def _launch_facts(result: Simulation) -> dict[str, str]:
    facts = {}
    if result.upper_ns is not None:
        facts["At most"] = f"{duration(result.upper_ns)}, at a level of {result.bound_level:.0%}"
    if result.resources or not result.launchable:
        facts["Launches"] = VERDICTS[result.launchable]
    if needs := result.resources:
        shared = f"{size(needs.shared_bytes)} of shared memory"
        facts["A block"] = (
            f"{needs.warps} warps, {shared}, about {needs.registers} registers a thread"
        )
    if needs and result.total_ns is not None:
        blocks = plural(needs.resident_blocks, "block")
        facts["Occupancy"] = f"room for {blocks} on an SM, limited by {needs.limited_by}"
    return facts


def stalls_csv(result: Simulation) -> str:
    header = ("kind", "stream", "cause", "waits_for", "line", "source", "count", "total_ns")
    return records_csv(header, result.analysis.stalls)


def sim_page(result: Simulation) -> str:
    analysis, spread = result.analysis, result.spread
    blocks = None
    if spread:
        blocks = caption(
            f"{spread.blocks:,} blocks on {spread.sms} SMs. Timeline, streams, units and stalls "
            "are those of the SM that ends last."
        )
    streams = ((use.stream, use.busy_ns, use.utilisation) for use in analysis.streams)
    units = ((use.unit, use.busy_ns, use.utilisation) for use in analysis.units)
    unknown = [(name, f"{count:,}") for name, count in result.unknown_ops.items()]
    return page(
        "sim",
        _title(result),
        tiles(_tiles(result)),
        section("Timeline", blocks, timeline(result.tree) if analysis.total_ns else None),
        section("Where it waits", _stalls(analysis)),
        section("Streams", _utilisation("stream", streams)),
        section("Units", _utilisation("unit", units)),
        section("Unknown ops, each priced as one plain op", table(("op", "n"), unknown, ("n",))),
        section("Notes", bullets(finding.with_fix for finding in result.findings)),
    )


def _tiles(result: Simulation) -> list[Tile]:
    analysis = result.analysis
    if result.total_ns is None:
        return [Tile("Launches", "no", result.findings[0].text, True)]
    flops = f"{analysis.flops:,} matrix FLOPs"
    if analysis.padded_flops != analysis.flops:
        flops += f"; {analysis.padded_flops:,} with padding"
    unknown = Tile("Unknown ops", f"{len(result.unknown_ops):,}", "their cost is a guess", True)
    return [
        Tile("Simulated", duration(analysis.total_ns), f"bound by {result.bound_by}"),
        *([Tile("At most", duration(result.upper_ns), "upper bound")] if result.upper_ns else []),
        Tile("Roofline", duration(result.roofline_ns), flops),
        Tile("Stalled", duration(analysis.stall_ns), f"{duration(analysis.dma_stall_ns)} on DMA"),
        Tile("Loaded", size(analysis.loaded_bytes), f"{size(analysis.stored_bytes)} stored"),
        *([unknown] if result.unknown_ops else []),
    ]


def _utilisation(kind: str, uses: Iterable[tuple[str, int, float]]) -> Html:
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


def _title(result: Simulation) -> str:
    return f"{result.kernel} ({DIALECTS[result.dialect]}) on {result.device}"
