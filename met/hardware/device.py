"""Devices, their classes, and the instructions and guards that tie the two together."""

from typing import Annotated, Literal, cast

from msgspec import Meta, Struct, field

from met.formats import Execution, parse_format
from met.hardware.cores import Multiprocessor, TensorCore

# The upper limits also refuse TOML's `inf`.
Count = Annotated[int, Meta(gt=0, le=10**9)]
Rate = Annotated[float, Meta(ge=0.001, le=1e9)]
Peak = Literal["fp32", "fp16", "bf16", "fp8", "int8", "nvfp4", "mxfp4"]
MmaFamily = Literal["mma_sync", "wgmma", "tcgen05", "mfma", "mxu"]

# These are assumed for a device that gives no figure, and a plan that uses one says so.
ASSUMED_PCIE_GB_PER_S = 32.0
ASSUMED_NETWORK_GB_PER_S = 50.0


class Instruction(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    mma_family: MmaFamily | None = None
    peaks: tuple[Peak, ...] = ()  # the formats whose peak it delivers


class Guard(Struct, frozen=True, forbid_unknown_fields=True):
    id: str  # the macro that a class's build defines where the instruction is absent
    instruction: str


class DeviceClass(Struct, frozen=True):
    """One arch, with all that it inherits. A family, such as `blackwell`, has no arch."""

    id: str
    chain: tuple[str, ...]  # itself, then its ancestors
    vendor: str
    arch: str | None
    instructions: frozenset[str]  # one hardware instruction each
    emulated: frozenset[str]  # the assembler accepts these, and expands them to slower ones
    macros: frozenset[str]  # the guard macros that its build defines
    fp8_encoding: str

    @property
    def capability(self) -> int | None:
        """CUDA's compute capability, such as 90 for sm_90a. Engines test it, and guards do not."""
        digits = (self.arch or "").removeprefix("sm_").rstrip("af")
        return int(digits) if self.vendor == "nvidia" and digits.isdecimal() else None

    @property
    def nvcc_builds(self) -> bool:
        """CUDA 13 builds for compute capability 7.5 and later."""
        return (self.capability or 0) >= 75


class Measured(Struct, frozen=True, forbid_unknown_fields=True):
    dram_gb_per_s: Rate
    peak_tflops: dict[Peak, Rate]
    source: str


class Bridge(Struct, frozen=True, forbid_unknown_fields=True):
    """An NVLink bridge that is sold apart from the cards, and so is not assumed."""

    gb_per_s: Rate
    gpus: Count = 2


class Roofline(Struct, frozen=True):
    basis: Literal["measured", "datasheet"]
    dram_gb_per_s: float
    peak_tflops: dict[Peak, float]

    def tflops(self, element: str) -> float:
        """The peak for an element type; one without a peak computes in 16 bits."""
        peaks = cast(dict[str, float], self.peak_tflops)
        wanted = "fp8" if element == "mxfp8" else element
        return peaks.get(wanted) or peaks.get("bf16") or peaks["fp16"]


class Device(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    class_id: str = field(name="class")
    arch: str
    mma_family: MmaFamily
    sms: Count
    memory_mib: Count  # what a CUDA process sees
    dram_gb_per_s: Rate
    source: str
    peak_tflops: dict[Peak, Rate]  # dense; a format with no peak is not native
    name: str = ""
    aliases: tuple[str, ...] = ()
    instance_types: tuple[str, ...] = ()  # the cloud machines that hold it, as globs
    link_gb_per_s: Annotated[float, Meta(ge=0, le=1e9)] = 0  # per direction; 0 means PCIe alone
    link_gpus: Count | None = None  # how many GPUs the link joins, if fewer than a node
    link_per_peer: bool = False  # a mesh: `link_gb_per_s` is one peer's link
    bridge: Bridge | None = None
    pcie_gb_per_s: Rate | None = None
    host_link_gb_per_s: Rate | None = None  # NVLink-C2C to the CPU's memory, in place of PCIe
    gpus_per_node: Count = 8
    network_gb_per_s: Rate | None = None  # between nodes, per GPU
    l2_mb: Rate | None = None
    watts: Rate | None = None
    price_per_hour: Rate | None = None  # of one GPU; a team's own, as we ship none
    shared_memory: bool = False  # the CPU uses the same memory
    unverified: tuple[str, ...] = ()  # fields that were recalled, with no source seen
    derived: tuple[str, ...] = ()  # fields computed from other published figures
    note: str = ""
    measured: Measured | None = None
    tensor_core: TensorCore | None = None
    multiprocessor: Multiprocessor | None = None

    @property
    def card(self) -> str:
        """The id that timings go by, which a bridge or a user's own links do not change."""
        plain = self.id.partition("+")[0]
        return plain.removesuffix("-nvlink") if self.bridge else plain

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib << 20

    @property
    def host_gb_per_s(self) -> float:
        return self.host_link_gb_per_s or self.pcie_gb_per_s or ASSUMED_PCIE_GB_PER_S

    @property
    def roofline(self) -> Roofline:
        if self.measured is None:
            return Roofline("datasheet", self.dram_gb_per_s, self.peak_tflops)
        peaks = self.peak_tflops | self.measured.peak_tflops
        return Roofline("measured", self.measured.dram_gb_per_s, peaks)

    def peer_gb_per_s(self, gpus: int) -> float:
        """Each GPU's bandwidth, one way, in a collective that spans `gpus` neighbours."""
        if gpus > self.gpus_per_node:
            return self.network_gb_per_s or ASSUMED_NETWORK_GB_PER_S
        if not self.link_gb_per_s or gpus > (self.link_gpus or gpus):
            return self.pcie_gb_per_s or ASSUMED_PCIE_GB_PER_S
        return self.link_gb_per_s * (max(gpus - 1, 1) if self.link_per_peer else 1)

    def best_execution(self, weight_format: str, activation_format: str) -> Execution:
        """Say how this hardware could best run two formats, whatever kernels an engine has."""
        weight, activation = parse_format(weight_format), parse_format(activation_format)
        if not weight.quantised:
            return "native"
        if not activation.quantised:
            return "weight_only"
        if {"mxfp8": "fp8"}.get(activation.element, activation.element) in self.peak_tflops:
            return "native"
        # Every E2M1 value is exact in E4M3, so FP8 units can multiply FP4 operands.
        if activation.element in ("nvfp4", "mxfp4") and "fp8" in self.peak_tflops:
            return "exact_fp8_emulation"
        return "weight_only"
