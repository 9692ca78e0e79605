"""Findings and verdicts as every report shows them."""

from collections.abc import Iterable

from met.findings import Finding, Verdict, gravest_first
from met.render.markup import Html, bullets, join, tag
from met.render.text import markdown, paragraph

_LABELS = {"refused": "Refused", "unknown": "Unknown"}


def verdict_word(verdict: Verdict | None) -> str:
    """A plan from before there were verdicts has none."""
    return "NO" if verdict == "no" else verdict or "-"


def yes_or_no(holds: bool) -> str:
    return "yes" if holds else "NO"


def findings_text(findings: Iterable[Finding], *, explain: bool = False) -> str:
    return "".join(paragraph(label, text) for label, text in _labelled(findings, explain))


def findings_markdown(findings: Iterable[Finding], *, explain: bool = False) -> str:
    return "".join(
        f"- {markdown(text)}\n" if label == "Note" else f"- **{label}:** {markdown(text)}\n"
        for label, text in _labelled(findings, explain)
    )


def findings_html(findings: Iterable[Finding]) -> Html:
    """A page has the room to show routine findings whole."""
    return bullets(
        text if label == "Note" else join(tag("strong", f"{label}: "), text)
        for label, text in _labelled(findings, explain=True)
    )


def _labelled(findings: Iterable[Finding], explain: bool) -> list[tuple[str, str]]:
    """List refusals, then unknowns, then the rest. Routine findings share the last line."""
    lines, briefs = [], []
    for finding in gravest_first(findings):
        if finding.brief and finding.level not in _LABELS and not explain:
            briefs.append(finding.brief)
        else:
            lines.append((_LABELS.get(finding.level, "Note"), finding.with_fix))
    if briefs:
        lines.append(("Assumes", f"{'; '.join(dict.fromkeys(briefs))}."))
    return lines
