"""What `met circuit run` reports, as text."""

from met.commands.run.build import Change, RunDocument
from met.commands.run.quality import Quality, QualityDocument
from met.executor.checks import KINDS, Anomaly
from met.render.text import Row, notes_text, paragraph, plain, sections, size, text_table

_SITES_SHOWN = 3  # This many are shown for each kind of finding.
_LAYERS_SHOWN = 8


def run_text(document: RunDocument) -> str:
    products = (
        (row.count, row.weight_format, row.activation_format, row.execution, row.kernel or "-")
        for row in document.products
    )
    return sections(
        _generated(document.text, document.tokens),
        _summary(document),
        text_table(("products", "weights", "activations", "execution", "kernel"), products),
        _counters(document),
        _change(document, document.change) if document.change else "",
        _findings(document.findings),
        notes_text(document.notes),
    )


def quality_text(document: QualityDocument) -> str:
    def row(quality: Quality) -> Row:
        return (
            *(quality.format, size(quality.weights_bytes)),
            _figure(quality.perplexity, quality.perplexity_error),
            _figure(quality.perplexity_ratio, quality.perplexity_ratio_error),
            *(_figure(quality.kl, quality.kl_error), f"{quality.top1_agreement:.1%}"),
        )

    first, layers = document.quality, ""
    if worst := first.layers[:_LAYERS_SHOWN]:
        alone = f"each alone in {first.format} on {document.ranked_tokens:,} tokens"
        rows = ((effect.layer, _figure(effect.kl, effect.kl_error)) for effect in worst)
        layers = paragraph("", f"These layers matter most, {alone}:")
        layers += text_table(("layer", "KL, nats"), rows)
    title = (
        f"{document.checkpoint} on {document.device}, as {document.engine} plans it. Its stored "
        f"perplexity on {document.text_tokens:,} tokens is {_figure(first.reference_perplexity)}. "
        "Each +/- is one standard error."
    )
    header = ("format", "weights", "perplexity", "times stored", "KL, nats", "same top token")
    table = text_table(header, map(row, (first, *document.comparisons)))
    return sections(paragraph("", title), table, layers, notes_text(document.notes))


def _figure(value: float | None, error: float | None = None) -> str:
    if value is None:
        return "not finite"
    return f"{value:g} +/- {error:.2g}" if error else f"{value:g}"


def _generated(text: str | None, tokens: list[int]) -> str:
    lines = (" ".join(map(str, tokens)) if text is None else text).expandtabs(4).split("\n")
    return "".join(plain(line) + "\n" for line in lines) if tokens else ""


def _summary(document: RunDocument) -> str:
    ended = {
        "eos": ", up to an end-of-sequence token",
        "not_finite": "; it stopped at logits that are not finite",
    }
    return (
        f"{plain(document.checkpoint)} on {plain(document.device)} ({plain(document.executor)}), "
        f"as {plain(document.engine)} plans it\n"
        f"Tokens: {len(document.prompt_tokens)} in, {len(document.tokens)} out"
        f"{ended.get(document.stop, '')}\n"
    )


def _counters(document: RunDocument) -> str:
    counts, plan = document.counters, document.diagnostics
    return (
        f"FLOPs: {counts.flops:,} counted, {document.planned_flops:,} planned\n"
        f"Counters: accepted {counts.accepted:,}, flushes {counts.flushes:,}, "
        f"readbacks {counts.readbacks:,}, evictions {counts.evictions:,}, "
        f"failed reads {counts.failed_reads:,}\n"
        f"Diagnostics: {size(plan.raw_bytes)} checked, {size(plan.host_bytes)} read back\n"
    )


def _change(document: RunDocument, change: Change) -> str:
    worst = (f"{row.layer} ({_figure(row.kl)})" for row in change.worst_layers)
    same = document.reference_tokens == document.tokens
    before = _generated(document.reference_text, document.reference_tokens or [])
    return (
        f"Change against the checkpoint as stored, over {change.positions} positions\n"
        f"  KL divergence: {_figure(change.kl_divergence)} nats on average, "
        f"{_figure(change.max_kl_divergence)} at most\n"
        f"  Top-1 agreement: {change.top1_agreement:.1%}\n"
        f"  Worst layers, by the divergence that each causes alone: {', '.join(worst)}\n"
        + ("  It generates the same tokens.\n" if same else f"  As stored, it generates:\n{before}")
    )


def _findings(findings: tuple[Anomaly, ...]) -> str:
    if not findings:
        return "Findings: none\n"
    rows = []
    for kind in KINDS:
        alike = [each for each in findings if each.kind == kind]
        # A NaN or an infinity spreads from the first site to have one; the others do not.
        if kind in ("saturation", "underflow"):
            alike.sort(key=lambda each: -each.count / each.checked)
        for anomaly in alike[:_SITES_SHOWN]:
            share = f"{anomaly.count / anomaly.checked:.2%}"
            rows.append((kind, anomaly.site, f"{anomaly.count:,}", share, anomaly.first_token))
    table = text_table(("finding", "site", "values", "share", "first token"), rows)
    more = len(findings) - len(rows)
    return table + (f"and {more:,} more, which --format json lists\n" if more else "")
