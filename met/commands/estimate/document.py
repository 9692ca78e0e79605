"""What `met circuit estimate` reports. These records are its JSON."""

from typing import Any, Self

from msgspec import Struct
from msgspec.structs import asdict

from met.circuit.layout import Layout
from met.engines.settings import Settings
from met.findings import Finding, Verdict
from met.serving.estimate import ServingEstimate
from met.serving.load import Images, Load, Router, Targets


class LoadFacts(Struct, frozen=True):
    input_tokens: int
    output_tokens: int
    prefix_tokens: int
    draft_tokens: int
    acceptance: float
    alpha: float
    equal_lengths: bool
    traffic: str | None  # With a trace, the lengths above are its means.
    rate: float | None  # Requests are offered at this rate, which a closed loop does not have.
    burstiness: float
    prefix_groups: int
    replicas: int
    router: Router
    seed: int
    images: Images | None  # `input_tokens` includes their tokens.

    @classmethod
    def of(cls, load: Load, settings: Settings) -> Self:
        values: dict[str, Any] = asdict(load) | {"draft_tokens": settings.draft_tokens}
        values |= {"traffic": load.traffic and load.traffic.name, "rate": load.requests_per_s}
        return cls(*(values[name] for name in cls.__struct_fields__))


class PoolSummary(Struct, frozen=True):
    workers: int
    layout: Layout


class ServerSummary(Struct, frozen=True):
    checkpoint: str
    guessed: bool  # The architecture was mapped by its fields alone.
    device: str
    engine: str
    gpus: int  # This counts every pool of every replica.
    layout: Layout  # With separate pools, this is a decode worker's.
    kv_format: str
    max_model_len: int
    prefill: PoolSummary | None = None
    decode: PoolSummary | None = None


class Point(ServingEstimate, frozen=True, kw_only=True):
    verdict: Verdict
    meets_targets: bool | None  # This is judged at the bound, and is None without a target.
    check_command: str  # The benchmark that would measure this point.


class EstimateDocument(Point, frozen=True, kw_only=True):
    """For one load."""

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
