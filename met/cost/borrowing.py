"""Choose the series that price a call: its own, or a blend of the nearest timed ones."""

from collections.abc import Sequence
from math import frexp
from pathlib import Path

import tomli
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

_RULES = tomli.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_DISTANCE: dict[str, int] = _RULES["distance"]
SHARED_LIBRARY: str = _RULES["shared_library"]
# One SM would lose half of a peak at these rates. They were fitted by leaving out each generation.
_SM_GB_PER_S, _SM_TFLOPS = 100.0, 50.0
_FAST_LINK_GB_PER_S = 100  # This is assumed to part PCIe from the links that are built for GPUs.


class FittedCurves(Struct, frozen=True):
    """Coefficients for a call, the shapes they were fitted on, and how far they were borrowed."""

    coefficients: tuple[int, ...]
    low: tuple[int, ...]
    high: tuple[int, ...]
    families: int
    pools: tuple[ResidualSet, ...]  # The widest of these gives the bound.
    measured: bool
    team: bool


class SeriesQuery(Struct, frozen=True):
    device: Device
    engine: str
    call: KernelCall
    planned: bool  # In a plan, no label means an untimed kernel. In a table, it means any kernel.


def sources_for(
    table: KernelTable, series: Sequence[Series], query: SeriesQuery, registry: Registry
) -> list[FittedCurves]:
    """The call's own series, the best attested first; else one blend of the nearest."""
    call, key = query.call, key_of(table, query.call)
    if query.planned:
        series = [
            one for one in series if one.team or [one.device, one.kernel] not in _RULES["untuned"]
        ]
    own = [
        timed
        for timed in series
        if timed.setting[::2] == (query.device.card, key)
        and (timed.engine == query.engine or table.name == "collectives")
        and (timed.kernel in call.labels or not timed.kernel or not (call.labels or query.planned))
        and _on_own_link(query, registry)
    ]
    replayed = query.planned and call.graph
    if usable := [each for each in own if not (each.host_bound and replayed)]:
        usable = [each for each in usable if each.team] or usable
        usable.sort(key=lambda each: -each.rows)
        return [_blend([each], ("family",), measured=True) for each in usable]
    donors, pools = _nearest(table, series, query, registry)
    same_code = any(each.kernel in _RULES["deepgemm_labels"] for each in own) and pools == (
        "kernel",
    )
    moved = [_moved(table, each, registry.devices[each.device], query.device) for each in donors]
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
    table: KernelTable, series: Sequence[Series], query: SeriesQuery, registry: Registry
) -> tuple[list[Series], tuple[ResidualSet, ...]]:
    wanted_key = key_of(table, query.call)
    known = [each for each in series if each.device in registry.devices]
    if not known:
        raise MetError(f"there are no {table.name} timings to borrow from", fix="reinstall met")
    devices = {
        name: _device_distance(table, query, registry.devices[name], registry)
        for name in {each.device for each in known}
    }
    keys = {
        key: sum(map(_key_distance, table.keys, wanted_key, key))
        for key in {each.key for each in known}
    }
    kernels = {label: _kernel_distance(query, label) for label in {each.kernel for each in known}}

    # In a plan, a card with no timings chooses as its timed twin does, or it could seem the faster.
    twin = _DISTANCE["sibling"] if query.planned and min(devices.values()) else 0

    def distance(donor: Series) -> int:
        engine = _engine_distance(table, query.engine, donor.engine)
        unwanted_host = donor.host_bound and (query.planned or engine or keys[donor.key])
        # The only weight-only GEMMs that were timed are an old plugin's, quite unlike Marlin.
        unlike = table.name == "gemm" and engine and FORMATS[donor.key[0]].unpacked
        device = 0 if devices[donor.device] == twin else devices[donor.device]
        total = device + keys[donor.key] + kernels[donor.kernel] + engine
        total += _DISTANCE["unfit"] if unwanted_host or unlike else 0
        return total - 1 if donor.team else total  # A team's own timings win a tie.

    ranked = sorted(((distance(each), each) for each in known), key=lambda pair: pair[0])
    near = [each for far, each in ranked if far < ranked[0][0] + _DISTANCE["blend"]]
    near = [each for each in near if each.team] if ranked[0][1].team else near
    # One series for each device and engine: the one with most rows is its usual kernel.
    usual = {(each.device, each.engine): each for each in sorted(near, key=lambda each: each.rows)}
    donors = list(usual.values())
    pools: list[ResidualSet] = []
    if farthest := max(devices[each.device] for each in donors):
        pools.append("sibling" if farthest <= _DISTANCE["cousin"] else "device")
    if "format" in table.keys and any(
        donor.key[table.keys.index("format")] != query.call.format for donor in donors
    ):
        pools.append("format")
    other_kernel = any(
        kernels[donor.kernel]
        or donor.key != wanted_key
        or donor.engine not in (query.engine, SHARED_LIBRARY)
        for donor in donors
    )
    # A left-out generation ran other kernels too, so its residuals already hold that error.
    if not pools or (other_kernel and "device" not in pools):
        pools.append("kernel")
    return donors, tuple(pools)


def _moved(table: KernelTable, series: Series, donor: Device, device: Device) -> Series:
    """A series for another device. The more that each SM must do, the less of a peak it reaches."""

    def strain(gpu: Device) -> tuple[float, float]:
        return (
            1 + gpu.dram_gb_per_s / gpu.sms / _SM_GB_PER_S,
            1 + gpu.roofline.tflops("bf16") / gpu.sms / _SM_TFLOPS,
        )

    memory, compute = (
        round(STORED_OCTAVE * log2(*frexp(ours / theirs)))
        for ours, theirs in zip(strain(device), strain(donor), strict=True)
    )
    shifts = dict.fromkeys(MEMORY_TERMS, memory) | dict.fromkeys(COMPUTE_TERMS, compute)
    weights = [
        weight + shifts.get(term, 0)
        for term, weight in zip(table.terms, series.coefficients, strict=False)
    ]
    return replace(series, coefficients=(*weights, *series.coefficients[len(weights) :]))


def _on_own_link(query: SeriesQuery, registry: Registry) -> bool:
    call, device = query.call, query.device
    if call.table not in COMMUNICATION:
        return True
    timed = registry.devices.get(device.card, device).peer_gb_per_s(call.gpus)
    own_link = (call.link_gb_per_s or device.peer_gb_per_s(call.gpus)) == timed
    return own_link and call.gpus <= device.gpus_per_node


def _device_distance(
    table: KernelTable, query: SeriesQuery, donor: Device, registry: Registry
) -> int:
    device, call = query.device, query.call
    if table.name in COMMUNICATION:
        link = call.link_gb_per_s or device.peer_gb_per_s(call.gpus)
        # A network carries traffic as a switch does; it is PCIe's shared host that is different.
        fast = link >= _FAST_LINK_GB_PER_S or call.gpus > device.gpus_per_node
        if fast != (donor.peer_gb_per_s(2) >= _FAST_LINK_GB_PER_S):
            return _DISTANCE["other_link"]
        if link != donor.peer_gb_per_s(2):
            return _DISTANCE["same_class" if donor.class_id == device.class_id else "other_device"]
    if donor.id == device.card:
        return 0
    if donor.mma_family != device.mma_family:
        return _DISTANCE["other_device"]
    generations = {(registry.class_of(each).capability or 0) // 10 for each in (device, donor)}
    pairs = [(each.sms, each.roofline.tflops("bf16")) for each in (device, donor)]
    alike = all(max(pair) <= 1.2 * min(pair) for pair in zip(*pairs, strict=True))
    if donor.class_id == device.class_id:
        return _DISTANCE["sibling" if alike else "same_class"]
    return _DISTANCE["cousin" if alike and len(generations) == 1 else "same_mma"]


def _engine_distance(table: KernelTable, wanted: str, engine: str) -> int:
    if engine in (wanted, SHARED_LIBRARY):
        return 0
    if engine == _RULES["default_engine"] and wanted not in _RULES["timed_engines"]:
        return _DISTANCE["default_engine"]
    unlike = [table.name, engine] in _RULES["unlike_others"]
    return _DISTANCE["unlike_engine" if unlike else "other_engine"]


def _kernel_distance(query: SeriesQuery, label: str) -> int:
    labels = query.call.labels
    if not label or label in labels or not (labels or query.planned):
        return 0
    # A weight-only kernel that nobody named is most often Marlin.
    named = " ".join(labels).lower() or ("marlin" if FORMATS[query.call.format].unpacked else "")
    if any(each in _RULES["deepgemm_labels"] for each in labels):
        named += " deepgemm"
    kindred = any(word in named and word in label.lower() for word in _RULES["kernel_words"])
    return _DISTANCE["kindred_kernel" if kindred else "other_kernel"]


def _key_distance(name: str, wanted: str, found: str) -> int:
    if wanted == found:
        return 0
    if name == "gpus":
        doublings = abs(int(wanted).bit_length() - int(found).bit_length())
        return _DISTANCE["other_gpus"] * (1 + doublings)
    if wanted not in FORMATS or found not in FORMATS:
        return _DISTANCE["other_kind"]
    ours, theirs = FORMATS[wanted], FORMATS[found]
    widths = ours.weight_bytes, theirs.weight_bytes
    same_width = max(widths) < 1.5 * min(widths)
    if same_width and ours.unpacked == theirs.unpacked:
        kindred = ours.unpacked or {wanted, found} in map(set, _RULES["kindred_formats"])
        return _DISTANCE["kindred_format" if kindred else "same_width"]
    if ours.unpacked and theirs.unpacked:
        return _DISTANCE["same_width"]
    if ours.peak == theirs.peak:
        return _DISTANCE["other_format"]
    return _DISTANCE["other_units_unpacked" if theirs.unpacked else "other_units"]
