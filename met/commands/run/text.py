"""What `met circuit run` reports, as JSON and as text."""

from msgspec import Struct

from met.executor.checks import KINDS, Anomaly
from met.executor.compare import Change
from met.executor.diagnostics import ReadbackPlan
from met.executor.protocol import Snapshot
from met.formats import Execution
from met.render.text import notes_text, plain, size, text_table

_SITES_SHOWN = 3  # of each kind


class Products(Struct, frozen=True):
    """Matrix products that were all done one way."""

    weight_format: str
    activation_format: str
    execution: Execution
    kernel: str | None
    count: int


class RunDocument(Struct, frozen=True):
    checkpoint: str
    device: str
    engine: str
    executor: str
    prompt_tokens: list[int]
    tokens: list[int]
    text: str | None  # None without a tokeniser
    stop: str
    products: tuple[Products, ...]
    counters: Snapshot
    planned_flops: int
    findings: tuple[Anomaly, ...]
    diagnostics: ReadbackPlan
    cuda_calls: list[str] | None
    change: Change | None  # these three are None without a what-if
    reference_tokens: list[int] | None
    reference_text: str | None
    notes: tuple[str, ...]


def run_text(document: RunDocument) -> str:
    sections = [
        _generated(document.text, document.tokens),
        _summary(document),
        text_table(
            ("products", "weights", "activations", "execution", "kernel"),
            (
                (it.count, it.weight_format, it.activation_format, it.execution, it.kernel or "-")
                for it in document.products
            ),
        ),
        _counters(document),
        _change(document, document.change) if document.change else "",
        _findings(document.findings),
        notes_text(document.notes),
    ]
    return "\n".join(filter(None, sections))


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
    def figure(value: float | None, layout: str) -> str:
        return "not finite" if value is None else format(value, layout)

    worst = (f"{it.layer} ({figure(it.relative_error, '.2%')})" for it in change.worst_layers)
    same = document.reference_tokens == document.tokens
    before = _generated(document.reference_text, document.reference_tokens or [])
    return (
        f"Change against the checkpoint as stored, over {change.positions} positions\n"
        f"  KL divergence: {figure(change.kl_divergence, 'g')} nats on average, "
        f"{figure(change.max_kl_divergence, 'g')} at most\n"
        f"  Top-1 agreement: {change.top1_agreement:.1%}\n"
        f"  Worst layers, by their own error: {', '.join(worst)}\n"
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
        rows += [
            (kind, it.site, f"{it.count:,}", f"{it.count / it.checked:.2%}", it.first_token)
            for it in alike[:_SITES_SHOWN]
        ]
    table = text_table(("finding", "site", "values", "share", "first token"), rows)
    more = len(findings) - len(rows)
    return table + (f"and {more:,} more, which --format json lists\n" if more else "")
