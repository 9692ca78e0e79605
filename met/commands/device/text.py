"""The device registry, for people and for scripts."""

from msgspec import Struct, field

from met.hardware.device import Device, Roofline
from met.render.text import Row, csv_text, facts_text, plural, size, text_table

_PEAKS = ("bf16", "fp8", "nvfp4", "int8")
_CSV_HEADER = (
    *("id", "class", "arch", "memory_mib", "dram_gb_per_s"),
    *(f"{name}_tflops" for name in _PEAKS),
    *("roofline", "unverified"),
)


class DeviceRow(Device, frozen=True, kw_only=True):
    """A device as DEVICES.toml gives it, and the roofline that plans use."""

    roofline_used: Roofline = field(name="roofline")


class DevicesDocument(Struct, frozen=True):
    devices: tuple[DeviceRow, ...]


class DeviceDocument(DeviceRow, frozen=True, kw_only=True):
    """One device, and what its class adds."""

    class_chain: tuple[str, ...]  # its class, then that one's ancestors
    instructions: tuple[str, ...]
    emulated: tuple[str, ...]


def devices_csv(document: DevicesDocument) -> str:
    def row(device: Device) -> Row:
        peaks = (_peaks(device).get(name) for name in _PEAKS)
        facts = (device.id, device.class_id, device.arch, device.memory_mib, device.dram_gb_per_s)
        return (*facts, *peaks, device.roofline.basis, " ".join(device.unverified))

    return csv_text(_CSV_HEADER, map(row, document.devices))


def devices_table(document: DevicesDocument) -> str:
    def row(device: Device) -> Row:
        peaks = {"bf16": _peaks(device).get("fp16")} | _peaks(device)
        rates = (f"{rate:.0f}" if (rate := peaks.get(name)) else "-" for name in _PEAKS)
        name = device.id + "?" * bool(device.unverified)
        memory = f"{device.memory_mib / 1024:.1f}"
        return (
            name,
            device.arch,
            memory,
            f"{device.dram_gb_per_s:g}",
            *rates,
            device.roofline.basis,
        )

    header = ("device", "arch", "GiB", "GB/s", "16-bit", *_PEAKS[1:], "roofline")
    legend = (
        "Peaks are dense datasheet TFLOPS.\n`met device show` names the unverified (?) figures."
    )
    return f"{text_table(header, map(row, document.devices))}\n{legend}\n"


def device_text(device: DeviceDocument) -> str:
    roofline = device.roofline

    def marked(field: str, text: str) -> str:
        marks = [word for word in ("unverified", "derived") if _marks(getattr(device, word), field)]
        return f"{text} ({', '.join(marks)})" if marks else text

    def rate(field: str, unit: str) -> str:
        value = getattr(device, field)
        return marked(field, f"{value:g} {unit}") if value else "-"

    peaks = (
        marked(f"peak_tflops.{name}", f"{name} {rate:g}") for name, rate in _peaks(device).items()
    )
    source = f", by {device.measured.source}" if device.measured else ""
    lines = {
        "device": f"{device.id} ({device.name})" if device.name else device.id,
        "class": " < ".join(device.class_chain),
        "arch": f"{device.arch}, {plural(device.sms, 'unit')}, {device.mma_family}",
        "instructions": ", ".join(device.instructions),
        "emulated": ", ".join(device.emulated) or "-",
        "memory": marked("memory_mib", size(device.memory_bytes)),
        "bandwidth": rate("dram_gb_per_s", "GB/s"),
        "dense TFLOPS": ", ".join(peaks),
        "roofline": f"{roofline.basis}, {roofline.dram_gb_per_s:g} GB/s{source}",
        "L2": rate("l2_mb", "MB"),
        "link": rate("link_gb_per_s", "GB/s to each peer" if device.link_per_peer else "GB/s"),
        "PCIe": rate("pcie_gb_per_s", "GB/s"),
        "node": plural(device.gpus_per_node, "device"),
        "network": rate("network_gb_per_s", "GB/s"),
        "power": rate("watts", "W"),
        "source": device.source,
        "note": device.note,
    }
    return facts_text(lines)


def _peaks(device: Device) -> dict[str, float]:
    return {str(name): rate for name, rate in device.peak_tflops.items()}


def _marks(fields: tuple[str, ...], field: str) -> bool:
    return field in fields or field.partition(".")[0] in fields
