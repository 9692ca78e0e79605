"""What `met circuit estimate` reports. These records are its JSON."""

from typing import Self

from msgspec import Struct

from met.circuit.layout import Layout
from met.serving.load import Load, Targets
from met.serving.server import ServingEstimate


class LoadFacts(Struct, frozen=True):
    input_tokens: int
    output_tokens: int
    prefix_tokens: int
    draft_tokens: int
    acceptance: float
    alpha: float

    @classmethod
    def of(cls, load: Load) -> Self:
        return cls(*(getattr(load, name) for name in cls.__struct_fields__))


class Setup(Struct, frozen=True):
    checkpoint: str
    guessed: bool  # the architecture was mapped by its fields alone
    device: str
    engine: str
    gpus: int
    layout: Layout
    kv_format: str
    max_model_len: int


class Point(ServingEstimate, frozen=True, kw_only=True):
    meets_targets: bool | None  # at the bound; None if none was given
    check_command: str  # the benchmark that would measure this point


class EstimateDocument(Point, frozen=True, kw_only=True):
    """For one concurrency."""

    setup: Setup
    load: LoadFacts
    targets: Targets


class SweepDocument(Struct, frozen=True):
    """For several concurrencies."""

    setup: Setup
    load: LoadFacts
    targets: Targets
    points: tuple[Point, ...]
    notes: tuple[str, ...]  # those of every point, each once
