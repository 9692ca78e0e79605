"""The record that `met diagnose` prints."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from met.errors import MetError
from met.findings import Finding, Verdict, sentence


class Figures(Struct, frozen=True, kw_only=True):
    """One GPU's memory, as a log gives it or as a plan does."""

    total_bytes: int | None = None
    weights_bytes: int | None = None
    draft_weights_bytes: int | None = None  # SGLang logs these apart, and a plan does not.
    activation_bytes: int | None = None
    non_torch_bytes: int | None = None
    graph_bytes: int | None = None
    kv_cache_bytes: int | None = None
    request_cache_bytes: int | None = None
    kv_cache_tokens: int | None = None
    max_concurrency: float | None = None
    state_blocks: int | None = None


class Run(Struct, frozen=True, kw_only=True):
    """One run of a benchmark. Its figures are keyed as the columns of a serving table are."""

    load: dict[str, str | float]
    measured: dict[str, float]
    predicted: dict[str, float]


class DiagnoseDocument(Struct, frozen=True, kw_only=True):
    engine: str | None
    engine_version: str | None
    checkpoint: str | None
    device: str | None
    started: bool | None
    cause: str | None = None  # This is the code of the finding that says why the server failed.
    findings: tuple[Finding, ...]
    command: str | None = None
    settings: dict[str, Any]
    logged: Figures = Figures()
    planned: Figures = Figures()
    planned_verdict: Verdict | None = None
    runs: tuple[Run, ...] = ()


def not_planned(error: MetError, hide: Callable[[str], str] = str) -> Finding:
    """What the file says is still worth showing when met has nothing to put beside it."""
    text = f"met has no figures of its own to compare: {error.cause}."
    return Finding("not_planned", "info", hide(text), hide(sentence(error.fix)))
