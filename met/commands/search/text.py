"""A search for people, and as rows."""

from collections.abc import Sequence

from met.commands.findings import findings_text
from met.commands.search.document import Candidate, SearchDocument, SeparatePools
from met.render.text import csv_text, notes_text, paragraph, plain, plural, text_table

_COLUMNS = (
    *("device", "gpus", "tp", "pp", "dp", "expert_parallel", "kv_dtype", "concurrency", "at_risk"),
    *("ttft_ms", "ttft_upper_ms", "tpot_ms", "tpot_upper_ms", "tokens_per_s_per_gpu", "basis"),
    *("cost_per_million_tokens", "replicas", "command"),
    *("engine", "fleet_gpus", "cost_per_hour"),
)
_MOST_ROWS = 12
_NO_LINE = "No line starts this plan. A what-if may need a checkpoint that is stored so."


def search_csv(document: SearchDocument) -> str:
    rows = ([getattr(each, name) for name in _COLUMNS] for each in document.candidates)
    return csv_text(_COLUMNS, rows)


def search_title(document: SearchDocument) -> str:
    load, targets = document.load, document.targets
    at = f"p{targets.percentile:g} " if targets.percentile else ""
    wanted = (("TPOT", targets.tpot_ms), ("TTFT", targets.ttft_ms))
    parts = [f"{load.input_tokens:,} tokens in, {load.output_tokens:,} out"]
    parts += [f"{load.rate:,.4g} requests a second"] if load.rate else []
    parts += [f"{at}{name} within {time_ms:g} ms" for name, time_ms in wanted if time_ms]
    guessed = " (architecture GUESSED)" if document.guessed else ""
    return f"{document.checkpoint}{guessed}, {document.engine}: {', '.join(parts)}"


def search_table(document: SearchDocument) -> str:
    best, pools = next(iter(document.candidates), document.nearest), document.separate_pools
    sections = [paragraph("", search_title(document))]
    if best and best.at_risk:
        nothing = "No plain replica" if pools and not pools.candidate.at_risk else "Nothing"
        sure = " for certain" if document.candidates else ""
        sections.insert(0, f"{nothing} meets the targets{sure}.\n")
    shown = _leading(document.candidates)
    for at_risk, heading in ((False, "These hold at the bound:"), (True, "These are at risk:")):
        if rows := [each for each in shown if each.at_risk == at_risk]:
            risks = dict.fromkeys(each.risk for each in rows if each.risk)
            why = paragraph("Risk", f"{'; or '.join(risks)}.") if risks else ""
            sections.append(f"{heading}\n{_rows(rows)}{why}")
    if document.nearest:
        limit = paragraph("Limit", document.limited_by or "")
        sections.append(f"The nearest is:\n{_rows([document.nearest])}{limit}")
    if best:
        label = "Nearest" if document.nearest else "At risk" if best.at_risk else "Best"
        line = plain(best.command) or _NO_LINE
        sections.append(f"{paragraph(label, fleet_words(best))}Serve   {line}\n")
    if pools:
        roles = {"Prefill": pools.prefill, "Decode": pools.decode} if pools.pays else {}
        lines = (f"{role:8}{plain(pool.command) or _NO_LINE}\n" for role, pool in roles.items())
        sections.append(paragraph("Pools", pools_words(pools)) + "".join(lines))
    notes = []
    if any(each.basis == "borrowed" for each in (*shown, document.nearest) if each):
        notes.append("* marks an estimate that borrows the timings of another device or kernel.")
    if hidden := len(document.candidates) - len(shown):
        notes.append(f"--format csv or json has {hidden} more candidates, and every command.")
    return "\n".join([*sections, findings_text(document.findings) + notes_text(notes)])


def fleet_words(candidate: Candidate) -> str:
    replica = f"{candidate.gpus} x {candidate.device}"
    if not candidate.replicas:
        return f"{replica}, for {plural(candidate.concurrency, 'user')} at once."
    cost = f", at {candidate.cost_per_hour:,.2f} an hour" if candidate.cost_per_hour else ""
    gpus = plural(candidate.gpus * candidate.replicas, "GPU")
    return f"{gpus}: {plural(candidate.replicas, 'replica')} of {replica}{cost}."


def pools_words(pools: SeparatePools) -> str:
    prefill, decode = (
        f"{pool.servers} x ({pool.layout})" for pool in (pools.prefill, pools.decode)
    )
    whole, times = pools.candidate, pools.candidate.judged
    verdict = "Separate pools pay" if pools.pays else "Separate pools do not pay"
    risk = f" They are at risk: {whole.risk}." if whole.risk else ""
    return (
        f"{verdict}{'' if pools.calibrated else ' (not calibrated)'}. The best has {prefill} for "
        f"prefill and {decode} for decode, and takes {fleet_words(whole)} It gives "
        f"{pools.tokens_per_s_per_gpu:,.0f} tok/s/GPU, against "
        f"{pools.shared_tokens_per_s_per_gpu:,.0f} on shared GPUs. TPOT is {times.tpot_ms:.1f} ms, "
        f"and TTFT {times.ttft_ms:,.0f} ms, of which {pools.transfer_ms:.1f} moves the cache.{risk}"
    )


def time_cells(candidate: Candidate) -> tuple[str, ...]:
    """TPOT and TTFT, each followed by its bound if it has one."""
    times = candidate.judged
    return (
        *(_cell(time_ms, ",.1f") for time_ms in (times.tpot_ms, times.tpot_upper_ms)),
        *(_cell(time_ms, ",.0f") for time_ms in (times.ttft_ms, times.ttft_upper_ms)),
    )


def _cell(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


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


def figure_columns(candidates: Sequence[Candidate]) -> dict[str, list[str]]:
    """What the candidates serve and cost. A column that none of them has is left out."""
    formats = {
        "users": ("concurrency", ","),
        "tok/s/GPU": ("tokens_per_s_per_gpu", ",.0f"),
        "cost/M": ("cost_per_million_tokens", ".3f"),
        "replicas": ("replicas", ","),
        "GPUs": ("fleet_gpus", ","),
    }
    columns = {}
    for heading, (key, spec) in formats.items():
        values = [getattr(candidate, key) for candidate in candidates]
        if any(value is not None for value in values):
            columns[heading] = [_cell(value, spec) for value in values]
    return columns


def _device_words(candidate: Candidate) -> str:
    return candidate.device + ("*" if candidate.basis == "borrowed" else "")


def _rows(candidates: list[Candidate]) -> str:
    columns = figure_columns(candidates)
    rows = (
        (_device_words(one), one.layout, *time_cells(one), *cells)
        for one, *cells in zip(candidates, *columns.values(), strict=True)
    )
    return text_table(["device", "layout", "TPOT", "upper", "TTFT", "upper", *columns], rows)
