"""The page of `met circuit search`."""

from met.commands.search.document import Candidate, SearchDocument
from met.commands.search.frontier import frontier
from met.commands.search.text import (
    figure_columns,
    fleet_words,
    pools_words,
    search_title,
    time_cells,
)
from met.render.markup import Html, bullets, caption, join, section, table, tag
from met.render.page import Tile, page, tiles
from met.render.text import plural

MOST_CANDIDATES = 200

_Placed = list[tuple[int, Candidate]]


def search_page(document: SearchDocument) -> str:
    nearest, pools = document.nearest, document.separate_pools
    ranked = [nearest] if nearest else list(document.candidates[:MOST_CANDIDATES])
    placed = list(enumerate(ranked, 1))
    groups = (
        {"Nothing meets the targets; this is the nearest": placed}
        if nearest
        else {
            "These hold at the bound": [each for each in placed if not each[1].at_risk],
            "These are at risk": [each for each in placed if each[1].at_risk],
        }
    )
    notes = list(document.notes)
    if hidden := len(document.candidates[MOST_CANDIDATES:]):
        notes.append(f"--format csv or json has {hidden:,} more candidates.")
    return page(
        "circuit search",
        search_title(document),
        tiles(_tiles(ranked[0], document.limited_by)) if ranked else None,
        section("Serve it", _serve(ranked[0]) if ranked else None),
        section("Throughput against latency", frontier(document, ranked)),
        (section(heading, _candidates(group)) for heading, group in groups.items() if group),
        section("Separate prefill and decode pools", pools_words(pools) if pools else None),
        section("Notes", bullets(notes)),
    )


def _serve(best: Candidate) -> Html:
    return join(caption(fleet_words(best)), tag("pre", best.command))


def _tiles(best: Candidate, limited_by: str | None) -> list[Tile]:
    doubt = limited_by or best.risk
    standing = "Nearest miss" if limited_by else "Best, at risk" if best.at_risk else "Best"
    setup = f"{best.layout}, {plural(best.concurrency, 'user')}"
    tpot, tpot_upper, ttft, ttft_upper = time_cells(best)
    figures = [
        Tile(standing, f"{best.gpus} x {best.device}", doubt or setup, bool(doubt)),
        Tile("Tokens/s for each GPU", f"{best.tokens_per_s_per_gpu:,.0f}", f"basis: {best.basis}"),
        Tile("TPOT", f"{tpot} ms", f"at most {tpot_upper} ms"),
        Tile("TTFT", f"{ttft} ms", f"at most {ttft_upper} ms"),
    ]
    if best.cost_per_million_tokens is not None:
        figures.append(
            Tile("Cost", f"{best.cost_per_million_tokens:.3f}", "for a million output tokens")
        )
    if best.replicas is not None:
        figures.append(Tile("Replicas", f"{best.replicas:,}", f"{best.fleet_gpus:,} GPUs in all"))
    return figures


def _candidates(group: _Placed) -> Html:
    columns = figure_columns([candidate for _, candidate in group])
    risks = dict.fromkeys(candidate.risk for _, candidate in group if candidate.risk)
    figures = [*columns, "TPOT ms", "TPOT upper", "TTFT ms", "TTFT upper"]
    rows = (
        (place, one.device, one.layout, *cells, *time_cells(one), one.basis)
        for (place, one), *cells in zip(group, *columns.values(), strict=True)
    )
    commands = (
        (caption(f"{place}. {candidate.device}, {candidate.layout}"), tag("pre", candidate.command))
        for place, candidate in group
    )
    return join(
        caption(f"Risk: {'; or '.join(risks)}.") if risks else None,
        table(("#", "device", "layout", *figures, "basis"), rows, figures),
        tag("details", tag("summary", "Their commands"), commands),
    )
