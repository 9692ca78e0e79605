"""A search for people, and as rows."""

from met.commands.findings import findings_text
from met.commands.search.document import Candidate, SearchDocument, SeparatePools
from met.render.text import Row, csv_text, notes_text, paragraph, plain, text_table

_COLUMNS = (
    *("device", "gpus", "tp", "pp", "dp", "expert_parallel", "kv_dtype", "concurrency", "at_risk"),
    *("ttft_ms", "ttft_upper_ms", "tpot_ms", "tpot_upper_ms", "tokens_per_s_per_gpu", "basis"),
    *("cost_per_million_tokens", "replicas", "command"),
)
_MOST_ROWS = 12


def search_csv(document: SearchDocument) -> str:
    rows = ([getattr(each, name) for name in _COLUMNS] for each in document.candidates)
    return csv_text(_COLUMNS, rows)


def search_title(document: SearchDocument) -> str:
    load, targets = document.load, document.targets
    wanted = (("TPOT", targets.tpot_ms), ("TTFT", targets.ttft_ms))
    limits = "".join(f", {name} within {time_ms:g} ms" for name, time_ms in wanted if time_ms)
    tokens = f"{load.input_tokens:,} tokens in, {load.output_tokens:,} out"
    guessed = " (architecture GUESSED)" if document.guessed else ""
    return f"{document.checkpoint}{guessed}, {document.engine}: {tokens}{limits}"


def search_table(document: SearchDocument) -> str:
    sections = [paragraph("", search_title(document))]
    shown = _leading(document.candidates)
    for at_risk, heading in ((False, "These hold at the bound:"), (True, "These are at risk:")):
        if rows := [each for each in shown if each.at_risk == at_risk]:
            risks = dict.fromkeys(each.risk for each in rows if each.risk)
            why = paragraph("Risk", f"{'; or '.join(risks)}.") if risks else ""
            sections.append(f"{heading}\n{_rows(rows)}{why}")
    if document.nearest:
        heading = "Nothing meets the targets. The nearest is:"
        limit = paragraph("Limit", document.limited_by or "")
        sections.append(f"{heading}\n{_rows([document.nearest])}{limit}")
    if best := next(iter(document.candidates), document.nearest):
        line = (
            best.command
            or "No line starts this plan. A what-if may need a checkpoint that is stored so."
        )
        sections.append(f"Serve   {plain(line)}\n")
    if document.separate_pools:
        sections.append(paragraph("Pools", pools_words(document.separate_pools)))
    notes = []
    if any(each.basis == "borrowed" for each in (*shown, document.nearest) if each):
        notes.append("* marks an estimate that borrows the timings of another device or kernel.")
    if hidden := len(document.candidates) - len(shown):
        notes.append(f"--format csv or json has {hidden} more candidates, and every command.")
    return "\n".join([*sections, findings_text(document.findings) + notes_text(notes)])


def pools_words(pools: SeparatePools) -> str:
    prefill, decode = (
        f"{pool.servers} x ({pool.layout})" for pool in (pools.prefill, pools.decode)
    )
    return (
        f"Not calibrated: on {pools.device}, {prefill} for prefill and {decode} for decode give "
        f"{pools.tokens_per_s_per_gpu:,.0f} tok/s/GPU, against "
        f"{pools.shared_tokens_per_s_per_gpu:,.0f} on shared GPUs. TPOT is {pools.tpot_ms:.1f} ms, "
        f"and TTFT {pools.ttft_ms:,.0f} ms, of which {pools.transfer_ms:.1f} moves the cache."
    )


def cost_words(candidate: Candidate) -> str:
    cost = candidate.cost_per_million_tokens
    return "-" if cost is None else f"{cost:.3f}"


def _leading(candidates: tuple[Candidate, ...]) -> list[Candidate]:
    """Too many for a screen become each device's best: all that hold, and a few at risk."""
    if len(candidates) <= _MOST_ROWS:
        return list(candidates)
    firsts: dict[tuple[bool, str], Candidate] = {}
    for candidate in candidates:
        firsts.setdefault((candidate.at_risk, candidate.device), candidate)
    safe = [each for each in firsts.values() if not each.at_risk]
    risky = [each for each in firsts.values() if each.at_risk]
    return safe + risky[: max(_MOST_ROWS - len(safe), 3)]


def _rows(candidates: list[Candidate]) -> str:
    priced = any(each.cost_per_million_tokens is not None for each in candidates)
    replicated = candidates[0].replicas is not None

    header = ["device", "layout", "users", "TPOT", "upper", "TTFT up", "tok/s/GPU"]
    header += (["cost/M"] if priced else []) + (["replicas"] if replicated else [])

    def row(candidate: Candidate) -> Row:
        return (
            candidate.device + ("*" if candidate.basis == "borrowed" else ""),
            *(candidate.layout, f"{candidate.concurrency:,}"),
            *(f"{candidate.tpot_ms:.1f}", f"{candidate.tpot_upper_ms:.1f}"),
            *(f"{candidate.ttft_upper_ms:,.0f}", f"{candidate.tokens_per_s_per_gpu:,.0f}"),
            *([cost_words(candidate)] if priced else []),
            *([candidate.replicas] if replicated else []),
        )

    return text_table(header, map(row, candidates))
