"""`met device list` and `met device show`."""

from typing import Annotated

import typer
from msgspec import Struct, field
from msgspec.structs import asdict

from met.commands.output import emit
from met.commands.shared import OutOption, TableFormat, TextFormat, TreeOption, open_tree
from met.hardware.device import Device, Roofline
from met.hardware.registry import load_registry
from met.render.text import Row, csv_text, facts_text, plural, size, text_table

_PEAKS = ("bf16", "fp8", "nvfp4", "int8")


class DeviceRow(Device, frozen=True, kw_only=True):
    """A device as DEVICES.toml gives it, and the roofline that plans use."""

    roofline_used: Roofline = field(name="roofline")


class DevicesDocument(Struct, frozen=True):
    devices: tuple[DeviceRow, ...]


class DeviceDocument(DeviceRow, frozen=True, kw_only=True):
    """One device, and what its class adds."""

    class_chain: tuple[str, ...]  # its class, followed by the ancestors of that class
    instructions: tuple[str, ...]
    emulated: tuple[str, ...]


def list_devices(
    format: TableFormat = "table", out: OutOption = None, tree: TreeOption = None
) -> None:
    """List the devices of the registry.

    Example: met device list --format csv
    """
    registry = load_registry(open_tree(tree))
    rows = []
    for device in registry.devices.values():
        registry.class_of(device)  # A device with no class is an error here too.
        rows.append(DeviceRow(**asdict(device), roofline_used=device.roofline))
    emit(DevicesDocument(tuple(rows)), format, out, {"table": _list_text, "csv": _list_csv})


def show(
    name: Annotated[str, typer.Argument(metavar="ID", help="An id, or a name such as H100.")],
    format: TextFormat = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """Show one device: its figures, their sources, and its class's instructions.

    Example: met device show "DGX Spark"
    """
    registry = load_registry(open_tree(tree))
    device = registry.device(name)
    device_class = registry.class_of(device)
    document = DeviceDocument(
        **asdict(device),
        roofline_used=device.roofline,
        class_chain=device_class.chain,
        instructions=tuple(sorted(device_class.instructions)),
        emulated=tuple(sorted(device_class.emulated)),
    )
    emit(document, format, out, {"table": _show_text})


def _list_csv(document: DevicesDocument) -> str:
    def row(device: Device) -> Row:
        peaks = (_peaks(device).get(name) for name in _PEAKS)
        facts = (device.id, device.class_id, device.arch, device.memory_mib, device.dram_gb_per_s)
        return (*facts, *peaks, device.roofline.basis, " ".join(device.unverified))

    peaks = (f"{name}_tflops" for name in _PEAKS)
    header = (
        "id",
        "class",
        "arch",
        "memory_mib",
        "dram_gb_per_s",
        *peaks,
        "roofline",
        "unverified",
    )
    return csv_text(header, map(row, document.devices))


def _list_text(document: DevicesDocument) -> str:
    def row(device: Device) -> Row:
        peaks = {"bf16": _peaks(device).get("fp16")} | _peaks(device)
        rates = (f"{rate:.0f}" if (rate := peaks.get(name)) else "-" for name in _PEAKS)
        name = f"{device.id}?" if device.unverified else device.id
        memory, bandwidth = f"{device.memory_mib / 1024:.1f}", f"{device.dram_gb_per_s:g}"
        return name, device.arch, memory, bandwidth, *rates, device.roofline.basis

    header = ("device", "arch", "GiB", "GB/s", "16-bit", *_PEAKS[1:], "roofline")
    return text_table(header, map(row, document.devices)) + (
        "\nPeaks are dense datasheet TFLOPS.\n`met device show` names the unverified (?) figures.\n"
    )


def _show_text(device: DeviceDocument) -> str:
    roofline = device.roofline

    def marked(field: str, text: str) -> str:
        names = {field, field.partition(".")[0]}  # A mark on a table covers all its entries.
        marks = [word for word in ("unverified", "derived") if names & set(getattr(device, word))]
        return f"{text} ({', '.join(marks)})" if marks else text

    def rate(field: str, unit: str) -> str:
        value = getattr(device, field)
        return marked(field, f"{value:g} {unit}") if value else "-"

    peaks = (
        marked(f"peak_tflops.{name}", f"{name} {rate:g}") for name, rate in _peaks(device).items()
    )
    source = f", by {device.measured.source}" if device.measured else ""
    unbridged = device.bridge and not device.link_gb_per_s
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
        "bridge": f"optional; name it as {device.id}-nvlink" if unbridged else "",
        "PCIe": rate("pcie_gb_per_s", "GB/s"),
        "host link": rate("host_link_gb_per_s", "GB/s") if device.host_link_gb_per_s else "",
        "node": plural(device.gpus_per_node, "device"),
        "network": rate("network_gb_per_s", "GB/s"),
        "power": rate("watts", "W"),
        "source": device.source,
        "note": device.note,
    }
    return facts_text(lines)


def _peaks(device: Device) -> dict[str, float]:
    return {str(name): rate for name, rate in device.peak_tflops.items()}
