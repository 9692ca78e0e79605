"""A plan as it is reported and stored. Fields are JSON keys, so never rename one."""

from msgspec import Struct

from met.circuit.layout import Layout
from met.cost.kernel_call import Basis
from met.cost.plan_pricing import Gap
from met.engines.query import Loss
from met.findings import Finding, Verdict
from met.formats import Execution, Mode


class ModelFacts(Struct, frozen=True):
    checkpoint: str
    architecture: str
    text_parameters: int
    guessed: bool


class DeviceFacts(Struct, frozen=True):
    id: str
    arch: str
    roofline: str  # This is "measured" or "datasheet".
    dram_gb_per_s: float
    peak_tflops: dict[str, float] = {}


class StepFacts(Struct, frozen=True):
    mode: Mode
    rows: int
    context_tokens: int
    graph: bool


class ServerFacts(Struct, frozen=True):
    kv_format: str
    gpu_memory_utilization: float
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int


class Group(Struct, frozen=True):
    """Sites of one name that run alike. Work and times are summed over all `count` of them."""

    site: str
    op: str
    count: int
    layers: str
    kernel: str | None
    weight_format: str
    activation_format: str  # This is the format that the kernel multiplies in.
    kv_format: str
    execution: Execution
    device_execution: Execution
    gap: Gap
    rule: str
    why: str = ""
    losses: tuple[Loss, ...] = ()
    flops: int = 0
    traffic_bytes: int = 0
    roofline_us: float = 0
    bound_by: str = ""
    estimate_us: float | None = None
    basis: Basis | None = None
    share: float = 0  # This is a fraction of the summed time of all sites.


class ArmKernel(Struct, frozen=True):
    site: str
    kernel: str | None
    rule: str


class RouteArm(Struct, frozen=True):
    id: str
    eager: bool
    why: str
    kernels: tuple[ArmKernel, ...] = ()  # Only kernels that differ from the plan's are listed.


class Memory(Struct, frozen=True):
    total_bytes: int
    weights_bytes: int
    offloaded_bytes: int
    activation_bytes: int
    non_torch_bytes: int
    graph_bytes: int
    kv_cache_bytes: int  # This is negative when the weights and overhead do not fit.
    kv_cache_tokens: int
    request_cache_bytes: int
    block_tokens: int
    max_concurrency: float
    longest_request_tokens: int
    fits: bool
    remedies: tuple[str, ...] = ()  # Each one is a set of flags that makes the model fit.

    @property
    def overhead_bytes(self) -> int:
        return self.activation_bytes + self.non_torch_bytes + self.graph_bytes


class Time(Struct, frozen=True):
    roofline_us: float
    bound_by: str
    estimate_us: float | None
    upper_us: float | None
    basis: Basis
    bound_level: float | None


class Stream(Struct, frozen=True):
    stream: str
    busy_us: float
    idle_us: float  # On a pipeline stage, this is the time lost to bubbles.
    exposed_us: float | None  # The time for which this stream is busy while nothing computes.
    hidden_us: float | None


class PlanDocument(Struct, frozen=True, kw_only=True):
    digest: str
    engine: str
    target: str
    precision: str
    runs: bool
    verdict: Verdict | None = None  # A plan that was saved before verdicts existed has none.
    model: ModelFacts
    device: DeviceFacts
    layout: Layout
    step: StepFacts
    server: ServerFacts
    groups: tuple[Group, ...]
    routes: tuple[RouteArm, ...] = ()
    memory: Memory
    time: Time
    streams: tuple[Stream, ...] = ()
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def all_findings(self) -> tuple[Finding, ...]:
        """The findings, and one with no code for each note that is only text."""
        texts = {finding.text for finding in self.findings}
        uncoded = (Finding("", "info", note) for note in self.notes if note not in texts)
        return (*self.findings, *uncoded)

    @property
    def has_kernels(self) -> bool:
        return all(group.kernel for group in self.groups)
