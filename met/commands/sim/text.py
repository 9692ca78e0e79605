"""What `met sim` prints."""

from msgspec.structs import asdict

from met.kernelsim.kernel import Dialect, Simulation, Spread
from met.render.text import csv_text, duration, facts_text, notes_text, plain, size
from met.timeline.analysis import Analysis
from met.timeline.text import (
    TreeNode,
    stalls_text,
    streams_text,
    tree_node,
    tree_text,
    units_text,
)

DIALECTS = {"mosaic": "Mosaic", "llo": "LLO", "ttgir": "TTGIR"}


class SimDocument(Analysis, frozen=True, kw_only=True):
    """On a GPU, the tree is of the SM that finishes last; FLOPs and bytes are the grid's."""

    kernel: str
    dialect: Dialect
    device: str
    bound_by: str
    roofline_ns: int
    unknown_ops: tuple[str, ...]
    spread: Spread | None
    notes: tuple[str, ...]
    tree: TreeNode


def summary_text(result: Simulation) -> str:
    analysis, spread = result.analysis, result.spread
    flops = f"{analysis.flops:,}"
    if analysis.padded_flops != analysis.flops:
        flops += f" ({analysis.padded_flops:,} with padding)"
    unknown = ", ".join(f"{name} ({count:,})" for name, count in result.unknown_ops.items())
    facts = {
        "Simulated": f"{duration(analysis.total_ns)}, bound by {result.bound_by}",
        "Roofline": duration(result.roofline_ns),
        "Stalled": f"{duration(analysis.stall_ns)}, {duration(analysis.dma_stall_ns)} of it on DMA",
        "Matrix FLOPs": flops,
        "Memory": f"{size(analysis.loaded_bytes)} loaded, {size(analysis.stored_bytes)} stored",
        "Unknown ops": f"{unknown}; each priced as one plain op" if unknown else "none",
    }
    if spread:
        facts["Blocks"] = f"{spread.blocks:,} on {spread.sms} SMs; below is the SM that ends last"
    title = f"{result.kernel} ({DIALECTS[result.dialect]}) on {result.device}"
    sections = [
        plain(title) + "\n",
        facts_text(facts),
        streams_text(analysis) if analysis.streams else "",
        units_text(analysis) if analysis.units else "",
        stalls_text(analysis) if analysis.stalls else "",
        notes_text(result.notes),
    ]
    return "\n".join(section for section in sections if section)


def summary_and_tree_text(result: Simulation) -> str:
    return f"{summary_text(result)}\n{tree_text(result.tree)}"


def stalls_csv(result: Simulation) -> str:
    header = ("kind", "stream", "cause", "waits_for", "line", "source", "count", "total_ns")
    return csv_text(header, ([getattr(s, key) for key in header] for s in result.analysis.stalls))


def sim_document(result: Simulation) -> SimDocument:
    return SimDocument(
        **asdict(result.analysis),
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
