"""Choose the series that price a call: its own, or a blend of the nearest timed ones."""

from collections.abc import Sequence
from math import frexp

from msgspec import Struct
from msgspec.structs import replace

from met.cost.calibration import ResidualSet, Series, key_of
from met.cost.fixed import log2
from met.cost.kernel_call import KernelCall
from met.cost.kernel_model import STORED_OCTAVE
from met.cost.kernel_tables import COMMUNICATION, COMPUTE_TERMS, MEMORY_TERMS, KernelTable
from met.cost.table_formats import FORMATS
from met.errors import MetError
from met.hardware.device import Device
from met.hardware.registry import Registry

# Distances from a call to a series. They add up, and the series within _BLEND of the least blend.
_SIBLING, _COUSIN, _SAME_CLASS, _SAME_MMA, _OTHER_DEVICE, _OTHER_LINK = 10, 20, 30, 60, 80, 200
_KINDRED_KERNEL, _OTHER_KERNEL, _OTHER_ENGINE = 10, 25, 35
_KINDRED_FORMAT, _SAME_WIDTH, _OTHER_FORMAT, _OTHER_UNITS = 15, 60, 80, 110
_OTHER_GPUS, _OTHER_KIND, _UNFIT = 25, 1000, 500
_BLEND = 10
# Where one SM would lose half of a peak. Chosen by leaving out each generation of devices.
_SM_GB_PER_S, _SM_TFLOPS = 100.0, 50.0

# Labels that share a word run much the same code.
_KERNEL_WORDS = ("marlin", "deepgemm", "triton", "cutlass", "trtllm", "fa2", "fa3", "flashinfer")
# vLLM's labels for DeepGEMM, which the other engines timed on the same devices under a graph.
_DEEPGEMM_LABELS = ("DeepGemmFp8BlockScaledMMKernel", "FlashInferFp8BlockScaledMMKernel")
# SGLang's MLA prefill mostly runs the absorbed form, which the other engines do not.
_UNLIKE_OTHERS = (("mla", "sglang"),)
_SAME_KERNELS = ({"bf16", "fp16"}, {"nvfp4", "mxfp4"}, {"int8", "int8_sq"})
_ENGINES = ("vllm", "sglang", "trtllm")
_FAST_LINK_GB_PER_S = 100


class FittedCurves(Struct, frozen=True):
    """Coefficients for a call, the shapes they were fitted on, and how far they were borrowed."""

    coefficients: tuple[int, ...]
    low: tuple[int, ...]
    high: tuple[int, ...]
    families: int
    pools: tuple[ResidualSet, ...]  # the widest of these bounds it
    measured: bool
    team: bool


class SeriesQuery(Struct, frozen=True):
    device: Device
    engine: str
    call: KernelCall
    planned: bool  # a plan's call, where no label means an untimed kernel; else a table's row


def sources_for(
    table: KernelTable, series: Sequence[Series], want: SeriesQuery, registry: Registry
) -> list[FittedCurves]:
    """The call's own series, the best attested first; else one blend of the nearest."""
    call, key = want.call, key_of(table, want.call)
    own = [
        each
        for each in series
        if each.setting[::2] == (want.device.id, key)
        and (each.engine == want.engine or table.name == "collectives")
        and (each.kernel in call.labels or not each.kernel or not (call.labels or want.planned))
        and _on_own_link(want)
    ]
    replayed = want.planned and call.graph
    if usable := [each for each in own if not (each.host_bound and replayed)]:
        usable = [each for each in usable if each.team] or usable
        usable.sort(key=lambda each: -each.rows)
        return [_blend([each], ("family",), measured=True) for each in usable]
    donors, pools = _nearest(table, series, want, registry)
    same_code = any(each.kernel in _DEEPGEMM_LABELS for each in own) and pools == ("kernel",)
    moved = [_moved(table, each, registry.devices[each.device], want.device) for each in donors]
    return [_blend(moved, pools, measured=same_code)]


def _blend(
    donors: Sequence[Series], pools: tuple[ResidualSet, ...], *, measured: bool
) -> FittedCurves:
    """The mean of logarithms, which is the geometric mean of each curve."""
    count = len(donors)
    columns = zip(*(each.coefficients for each in donors), strict=True)
    return FittedCurves(
        tuple([(sum(each) + count // 2) // count for each in columns]),
        tuple(map(min, zip(*(each.low for each in donors), strict=True))),
        tuple(map(max, zip(*(each.high for each in donors), strict=True))),
        max(each.families for each in donors),
        pools,
        measured,
        all(each.team for each in donors),
    )


def _nearest(
    table: KernelTable, series: Sequence[Series], want: SeriesQuery, registry: Registry
) -> tuple[list[Series], tuple[ResidualSet, ...]]:
    wanted_key = key_of(table, want.call)
    known = [each for each in series if each.device in registry.devices]
    if not known:
        raise MetError(f"there are no {table.name} timings to borrow from", fix="reinstall met")
    devices = {
        name: _device_distance(table, want, registry.devices[name], registry)
        for name in {each.device for each in known}
    }
    keys = {
        key: sum(map(_key_distance, table.keys, wanted_key, key))
        for key in {each.key for each in known}
    }
    kernels = {label: _kernel_distance(want, label) for label in {each.kernel for each in known}}

    def distance(each: Series) -> int:
        engine = _engine_distance(table, want.engine, each.engine)
        unwanted_host = each.host_bound and (want.planned or engine or keys[each.key])
        # The only weight-only GEMMs that were timed are an old plugin's, quite unlike Marlin.
        unlike = table.name == "gemm" and engine and FORMATS[each.key[0]].unpacked
        kind = keys[each.key] + kernels[each.kernel] + engine
        return devices[each.device] + kind + _UNFIT * bool(unwanted_host or unlike) - each.team

    ranked = sorted(((distance(each), each) for each in known), key=lambda pair: pair[0])
    near = [each for far, each in ranked if far < ranked[0][0] + _BLEND]
    near = [each for each in near if each.team] if ranked[0][1].team else near
    # One series for each device and engine: the one with most rows is its usual kernel.
    usual = {(each.device, each.engine): each for each in sorted(near, key=lambda e: e.rows)}
    donors = list(usual.values())
    pools: list[ResidualSet] = []
    if farthest := max(devices[each.device] for each in donors):
        pools.append("sibling" if farthest <= _COUSIN else "device")
    if "format" in table.keys and any(
        each.key[table.keys.index("format")] != want.call.format for each in donors
    ):
        pools.append("format")
    other_kernel = any(
        kernels[each.kernel] or each.key != wanted_key or each.engine not in (want.engine, "nccl")
        for each in donors
    )
    # A left-out generation ran other kernels too, so its residuals already hold that error.
    if not pools or (other_kernel and "device" not in pools):
        pools.append("kernel")
    return donors, tuple(pools)


def _moved(table: KernelTable, series: Series, donor: Device, device: Device) -> Series:
    """A series for another device. The more that each SM must do, the less of a peak it reaches."""

    def strain(each: Device) -> tuple[float, float]:
        return (
            1 + each.dram_gb_per_s / each.sms / _SM_GB_PER_S,
            1 + each.roofline.tflops("bf16") / each.sms / _SM_TFLOPS,
        )

    memory, compute = (
        round(STORED_OCTAVE * log2(*frexp(ours / theirs)))
        for ours, theirs in zip(strain(device), strain(donor), strict=True)
    )
    weights = [
        weight + memory * (term in MEMORY_TERMS) + compute * (term in COMPUTE_TERMS)
        for term, weight in zip(table.terms, series.coefficients, strict=False)
    ]
    return replace(series, coefficients=(*weights, *series.coefficients[len(weights) :]))


def _on_own_link(want: SeriesQuery) -> bool:
    call, device = want.call, want.device
    if call.table not in COMMUNICATION:
        return True
    own_link = call.link_gb_per_s in (0, device.peer_gb_per_s(call.gpus))
    return own_link and call.gpus <= device.gpus_per_node


def _device_distance(
    table: KernelTable, want: SeriesQuery, donor: Device, registry: Registry
) -> int:
    device, call = want.device, want.call
    if table.name in COMMUNICATION:
        link = call.link_gb_per_s or device.peer_gb_per_s(call.gpus)
        # A network carries traffic as a switch does; it is PCIe's shared host that is different.
        fast = link >= _FAST_LINK_GB_PER_S or call.gpus > device.gpus_per_node
        if fast != (donor.peer_gb_per_s(2) >= _FAST_LINK_GB_PER_S):
            return _OTHER_LINK
        if link != donor.peer_gb_per_s(2):
            return _SAME_CLASS if donor.class_id == device.class_id else _OTHER_DEVICE
    if donor.id == device.id:
        return 0
    if donor.mma_family != device.mma_family:
        return _OTHER_DEVICE
    generations = {(registry.class_of(each).capability or 0) // 10 for each in (device, donor)}
    pairs = [(each.sms, each.roofline.tflops("bf16")) for each in (device, donor)]
    alike = all(max(pair) <= 1.2 * min(pair) for pair in zip(*pairs, strict=True))
    if donor.class_id == device.class_id:
        return _SIBLING if alike else _SAME_CLASS
    return _COUSIN if alike and len(generations) == 1 else _SAME_MMA


def _engine_distance(table: KernelTable, wanted: str, engine: str) -> int:
    if engine in (wanted, "nccl"):
        return 0
    if engine == "vllm" and wanted not in _ENGINES:
        return 1
    return _OTHER_ENGINE + 2 * _BLEND * ((table.name, engine) in _UNLIKE_OTHERS)


def _kernel_distance(want: SeriesQuery, label: str) -> int:
    labels = want.call.labels
    if not label or label in labels or not (labels or want.planned):
        return 0
    # A weight-only kernel that nobody named is most often Marlin.
    named = " ".join(labels).lower() or ("marlin" if FORMATS[want.call.format].unpacked else "")
    named += " deepgemm" * any(each in _DEEPGEMM_LABELS for each in labels)
    kindred = any(word in named and word in label.lower() for word in _KERNEL_WORDS)
    return _KINDRED_KERNEL if kindred else _OTHER_KERNEL


def _key_distance(name: str, wanted: str, found: str) -> int:
    if wanted == found:
        return 0
    if name == "gpus":
        return _OTHER_GPUS * (1 + abs(int(wanted).bit_length() - int(found).bit_length()))
    if wanted not in FORMATS or found not in FORMATS:
        return _OTHER_KIND
    ours, theirs = FORMATS[wanted], FORMATS[found]
    widths = ours.weight_bytes, theirs.weight_bytes
    same_width = max(widths) < 1.5 * min(widths)
    if same_width and ours.unpacked == theirs.unpacked:
        kindred = ours.unpacked or {wanted, found} in _SAME_KERNELS
        return _KINDRED_FORMAT if kindred else _SAME_WIDTH
    if ours.unpacked and theirs.unpacked:
        return _SAME_WIDTH
    return _OTHER_FORMAT if ours.peak == theirs.peak else _OTHER_UNITS + _BLEND * theirs.unpacked
