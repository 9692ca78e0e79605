"""What `met circuit search` reports. These records are its JSON."""

from msgspec import Struct

from met.commands.estimate.document import LoadFacts
from met.findings import Finding, Verdict
from met.serving.estimate import AtPercentile, ServingEstimate
from met.serving.load import Targets


class Candidate(ServingEstimate, frozen=True, kw_only=True):
    device: str
    engine: str
    gpus: int  # The GPUs of one replica.
    tp: int
    pp: int
    dp: int
    expert_parallel: bool
    kv_dtype: str
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    layout: str  # The layout in a few words.
    at_risk: bool
    risk: str | None  # Why it is at risk.
    cost_per_million_tokens: float | None  # These are output tokens, in the prices' currency.
    replicas: int | None
    fleet_gpus: int | None  # The GPUs of all replicas.
    cost_per_hour: float | None
    command: str

    @property
    def judged(self) -> ServingEstimate | AtPercentile:
        """The times that the targets are for."""
        return self.at_percentile or self


class FrontierPoint(Struct, frozen=True):
    concurrency: int
    tokens_per_s_per_gpu: float
    tpot_ms: float
    tpot_upper_ms: float
    ttft_ms: float
    ttft_upper_ms: float


class Frontier(Struct, frozen=True):
    """One leading deployment under lighter and heavier loads."""

    device: str
    layout: str
    points: tuple[FrontierPoint, ...]


class PoolFacts(Struct, frozen=True):
    servers: int
    gpus: int  # The GPUs of each server.
    layout: str
    command: str


class SeparatePools(Struct, frozen=True):
    device: str
    calibrated: bool
    gpus: int
    prefill: PoolFacts
    decode: PoolFacts
    decode_concurrency: int  # The requests in flight on each server.
    transfer_ms: float
    ttft_ms: float  # This counts the transfer.
    tpot_ms: float
    tokens_per_s_per_gpu: float
    shared_tokens_per_s_per_gpu: float  # The best candidate's rate.
    pays: bool  # They hold where plain replicas do not, or need clearly fewer GPUs.
    candidate: Candidate  # Every figure of their run. Its settings are the decode workers'.


class SearchDocument(Struct, frozen=True, kw_only=True):
    checkpoint: str
    guessed: bool  # The architecture was mapped by its fields alone.
    engine: str  # That of the first candidate.
    load: LoadFacts
    targets: Targets
    ranked_by: str  # One of the candidates' keys.
    deployments: int  # How many were compared.
    candidates: tuple[Candidate, ...]
    nearest: Candidate | None  # This is given when there is no candidate.
    limited_by: str | None  # What keeps the nearest from the targets.
    separate_pools: SeparatePools | None
    frontier: tuple[Frontier, ...]
    notes: tuple[str, ...]
    verdict: Verdict  # That of the first candidate, or of the nearest one.
    findings: tuple[Finding, ...]
