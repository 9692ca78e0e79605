"""What `met circuit estimate` reports. These records are its JSON."""

from typing import Any, Self

from msgspec import Struct
from msgspec.structs import asdict

from met.circuit.layout import Layout
from met.engines.settings import Settings
from met.findings import Finding, Verdict
from met.serving.load import Load, Targets
from met.serving.server import ServingEstimate


class LoadFacts(Struct, frozen=True):
    input_tokens: int
    output_tokens: int
    prefix_tokens: int
    draft_tokens: int
    acceptance: float
    alpha: float
    equal_lengths: bool

    @classmethod
    def of(cls, load: Load, settings: Settings) -> Self:
        values: dict[str, Any] = asdict(load) | {"draft_tokens": settings.draft_tokens}
        return cls(*(values[name] for name in cls.__struct_fields__))


class ServerSummary(Struct, frozen=True):
    checkpoint: str
    guessed: bool  # The architecture was mapped by its fields alone.
    device: str
    engine: str
    gpus: int
    layout: Layout
    kv_format: str
    max_model_len: int


class Point(ServingEstimate, frozen=True, kw_only=True):
    verdict: Verdict
    meets_targets: bool | None  # This is judged at the bound, and is None without a target.
    check_command: str  # The benchmark that would measure this point.


class EstimateDocument(Point, frozen=True, kw_only=True):
    """For one concurrency."""

    setup: ServerSummary
    load: LoadFacts
    targets: Targets


class SweepDocument(Struct, frozen=True):
    """For several concurrencies."""

    setup: ServerSummary
    load: LoadFacts
    targets: Targets
    points: tuple[Point, ...]
    notes: tuple[str, ...]
    verdict: Verdict
    findings: tuple[Finding, ...]  # Those of every point, each one once.
