"""What `met circuit search` reports. These records are its JSON."""

from msgspec import Struct

from met.commands.estimate.document import LoadFacts
from met.serving.load import Targets
from met.serving.server import ServingEstimate


class Candidate(ServingEstimate, frozen=True, kw_only=True):
    device: str
    gpus: int  # of one replica
    tp: int
    pp: int
    dp: int
    expert_parallel: bool
    kv_dtype: str
    max_model_len: int
    max_num_seqs: int
    layout: str  # in a few words
    at_risk: bool
    risk: str | None  # why
    cost_per_million_tokens: float | None  # output tokens, in the currency of the prices
    replicas: int | None
    command: str


class FrontierPoint(Struct, frozen=True):
    concurrency: int
    tokens_per_s_per_gpu: float
    tpot_ms: float
    tpot_upper_ms: float
    ttft_ms: float
    ttft_upper_ms: float


class Frontier(Struct, frozen=True):
    """One leading deployment at each concurrency."""

    device: str
    layout: str
    points: tuple[FrontierPoint, ...]


class PoolFacts(Struct, frozen=True):
    servers: int
    gpus: int  # of each
    layout: str


class SeparatePools(Struct, frozen=True):
    device: str
    calibrated: bool
    gpus: int
    prefill: PoolFacts
    decode: PoolFacts
    decode_concurrency: int  # of each server
    transfer_ms: float
    ttft_ms: float  # the transfer included, and no queue
    tpot_ms: float
    tokens_per_s_per_gpu: float
    shared_tokens_per_s_per_gpu: float  # the best candidate's


class SearchDocument(Struct, frozen=True, kw_only=True):
    checkpoint: str
    guessed: bool  # the architecture was mapped by its fields alone
    engine: str
    load: LoadFacts
    targets: Targets
    ranked_by: str  # a key of the candidates
    deployments: int  # that fit, and that have kernels
    candidates: tuple[Candidate, ...]
    nearest: Candidate | None  # when there is no candidate
    limited_by: str | None  # what keeps the nearest from the targets
    separate_pools: SeparatePools | None
    frontier: tuple[Frontier, ...]
    notes: tuple[str, ...]
