"""The page of `met circuit search`."""

from met.commands.search.document import Candidate, SearchDocument
from met.commands.search.frontier import frontier
from met.commands.search.text import cost_words, pools_words, search_title
from met.render.markup import Html, bullets, caption, join, section, table, tag
from met.render.page import Tile, page, tiles
from met.render.text import Row, plural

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
        section("Serve it", tag("pre", ranked[0].command) if ranked else None),
        section("Throughput against latency", frontier(document, ranked)),
        (section(heading, _candidates(group)) for heading, group in groups.items() if group),
        section("Separate prefill and decode pools", pools_words(pools) if pools else None),
        section("Notes", bullets(notes)),
    )


def _tiles(best: Candidate, limited_by: str | None) -> list[Tile]:
    doubt = limited_by or best.risk
    standing = "Nearest miss" if limited_by else "Best, at risk" if best.at_risk else "Best"
    setup = f"{best.layout}, {plural(best.concurrency, 'user')}"
    figures = [
        Tile(standing, f"{best.gpus} x {best.device}", doubt or setup, bool(doubt)),
        Tile("Tokens/s for each GPU", f"{best.tokens_per_s_per_gpu:,.0f}", f"basis: {best.basis}"),
        Tile("TPOT", f"{best.tpot_ms:,.1f} ms", f"at most {best.tpot_upper_ms:,.1f} ms"),
        Tile("TTFT", f"{best.ttft_ms:,.0f} ms", f"at most {best.ttft_upper_ms:,.0f} ms"),
    ]
    if best.cost_per_million_tokens is not None:
        figures.append(Tile("Cost", cost_words(best), "for a million output tokens"))
    if best.replicas is not None:
        figures.append(Tile("Replicas", f"{best.replicas:,}", "for --requests-per-s"))
    return figures


def _candidates(group: _Placed) -> Html:
    priced = any(candidate.cost_per_million_tokens is not None for _, candidate in group)
    replicated = group[0][1].replicas is not None
    risks = dict.fromkeys(candidate.risk for _, candidate in group if candidate.risk)

    def row(place: int, candidate: Candidate) -> Row:
        return (
            *(place, candidate.device, candidate.layout, f"{candidate.concurrency:,}"),
            f"{candidate.tokens_per_s_per_gpu:,.0f}",
            *([cost_words(candidate)] if priced else []),
            *([candidate.replicas] if replicated else []),
            *(f"{each:,.1f}" for each in (candidate.tpot_ms, candidate.tpot_upper_ms)),
            *(f"{each:,.0f}" for each in (candidate.ttft_ms, candidate.ttft_upper_ms)),
            candidate.basis,
        )

    figures = ["users", "tok/s/GPU"]
    figures += (["cost/M"] if priced else []) + (["replicas"] if replicated else [])
    figures += ["TPOT ms", "TPOT upper", "TTFT ms", "TTFT upper"]
    commands = (
        (caption(f"{place}. {candidate.device}, {candidate.layout}"), tag("pre", candidate.command))
        for place, candidate in group
    )
    return join(
        caption(f"Risk: {'; or '.join(risks)}.") if risks else None,
        table(
            ("#", "device", "layout", *figures, "basis"), (row(*pair) for pair in group), figures
        ),
        tag("details", tag("summary", "Their commands"), commands),
    )
