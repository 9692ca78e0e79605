"""What `met device measure` reports."""

from msgspec import UNSET, Struct, UnsetType, field, to_builtins

from met.hardware.device import Measured, Peak


class DeviceEntry(Struct, frozen=True, kw_only=True):
    """One [[device]] of a team's DEVICES.toml. A known device has only `id` and `measured`."""

    id: str
    name: str | UnsetType = UNSET
    class_id: str | UnsetType = field(name="class", default=UNSET)
    arch: str | UnsetType = UNSET
    mma_family: str | UnsetType = UNSET
    sms: int | UnsetType = UNSET
    memory_mib: int | UnsetType = UNSET
    dram_gb_per_s: float | UnsetType = UNSET
    source: str | UnsetType = UNSET
    peak_tflops: dict[Peak, float] | UnsetType = UNSET
    measured: Measured


class MeasureDocument(Struct, frozen=True):
    device: DeviceEntry
    notes: tuple[str, ...]


def entry_toml(document: MeasureDocument) -> str:
    """Text to add to the end of a DEVICES.toml."""
    import tomli_w

    # tomli_w would write a short list of tables inline, which cannot be appended to a file.
    table = tomli_w.dumps({"device": to_builtins(document.device)})
    return "\n[[device]]" + table.removeprefix("[device]")
