"""`met device measure`: run the probes on the GPU, and make a registry entry of the rates."""

import re
from typing import Annotated, Literal, cast

import tomli_w
import typer
from msgspec import UNSET, Struct, UnsetType, field, to_builtins
from msgspec.structs import asdict

from met.commands.output import emit, progress, say_notes
from met.commands.shared import FORMAT, OutOption, TreeOption, open_tree
from met.cuda.assemble import assembles, guard_macros
from met.cuda.compiler import INSTALL, find_compiler
from met.cuda.driver import Gpu
from met.cuda.rates import PEAK_PROBES, peak_tflops, read_gb_per_s
from met.errors import MetError
from met.hardware.device import Device, Measured, Peak
from met.hardware.registry import Registry, load_registry
from met.progress import Progress
from met.tree import BUILT_IN

PROBES_SOURCE = BUILT_IN / "engines" / "reference" / "probes.cu"
# Cards with the same arch and SM count are told apart by their memory, which varies a little
# with the driver. This share of it is assumed.
_MEMORY_TOLERANCE = 0.03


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


def measure(
    device: Annotated[
        str | None, typer.Option(metavar="ID", help="The GPU's id, if it is not recognised.")
    ] = None,
    tree: TreeOption = None,
    format: Annotated[Literal["toml", "json"], FORMAT] = "toml",
    out: OutOption = None,
) -> None:
    """Measure this machine's NVIDIA GPU, and print its roofline as an entry for DEVICES.toml.

    Example: met device measure --device gb10
    """
    registry = load_registry(open_tree(tree))
    with progress("Measuring") as update:
        document = _measure(registry, registry.device(device) if device else None, update)
    emit(document, format, out, {"toml": _entry_toml})
    if format == "toml":
        say_notes(document.notes)


def _measure(registry: Registry, named: Device | None, update: Progress) -> MeasureDocument:
    gpu = Gpu()
    device = _identify(registry, gpu, named)
    compiler = find_compiler()
    guards = {guard.id: guard.instruction for guard in registry.guards.values()}
    built = compiler.compile(PROBES_SOURCE, gpu.arch, guard_macros(compiler, gpu.arch, guards))
    if built.cubin is None:
        raise MetError(f"the probes do not compile for {gpu.arch}: {built.error}", fix=INSTALL)
    module = gpu.load(built.cubin)
    # Only the arch's fastest family reaches its peaks: mma.sync does not on Hopper or B200.
    fastest = (name for name in ("tcgen05", "wgmma") if assembles(compiler, gpu.arch, name))
    family = next(fastest, "mma_sync")
    of_family = [probe for probe in PEAK_PROBES if probe.instruction.startswith(family)]
    probes = [probe for probe in of_family if assembles(compiler, gpu.arch, probe.instruction)]
    dram_gb_per_s = round(read_gb_per_s(gpu, module), 1)
    peaks: dict[Peak, float] = {}
    for done, probe in enumerate(probes):
        update(done, len(probes))
        peaks[cast(Peak, probe.peak)] = round(peak_tflops(gpu, module, probe), 1)
    measured = Measured(dram_gb_per_s, peaks, f"met device measure, on {gpu.name}")
    notes = [] if probes else [f"There is no peak probe for {family}; only bandwidth was measured."]
    if device:
        return MeasureDocument(DeviceEntry(id=device.id, measured=measured), tuple(notes))
    classes = [each.id for each in registry.classes.values() if each.arch == gpu.arch]
    notes.append("No single device matches, so this is a new one. Use --device to name one.")
    if not classes:
        notes.append(f"Add a class for {gpu.arch}, and name it in `class`.")
    if not probes:
        notes.append("Add its peak_tflops from the datasheet.")
    entry = DeviceEntry(
        id=re.sub(r"[^a-z0-9]+", "-", gpu.name.lower()).strip("-"),
        name=gpu.name,
        class_id=classes[0] if classes else gpu.arch,
        arch=gpu.arch,
        mma_family=family,
        sms=gpu.sms,
        memory_mib=gpu.memory_bytes >> 20,
        **asdict(measured),
        measured=measured,
    )
    return MeasureDocument(entry, tuple(notes))


def _identify(registry: Registry, gpu: Gpu, named: Device | None) -> Device | None:
    """A measured roofline belongs to one device, so it must not be filed under another."""

    def matches(device: Device) -> bool:
        near = abs(device.memory_bytes / gpu.memory_bytes - 1) <= _MEMORY_TOLERANCE
        return (device.arch, device.sms) == (gpu.arch, gpu.sms) and (near or device is named)

    if named and not matches(named):
        raise MetError(
            f"{named.id} is {named.arch} with {named.sms} SMs, and this GPU ({gpu.name}) is "
            f"{gpu.arch} with {gpu.sms}",
            field="--device",
            fix="name the device that is here, or leave --device out",
        )
    alike = [named] if named else list(filter(matches, registry.devices.values()))
    return alike[0] if len(alike) == 1 else None


def _entry_toml(document: MeasureDocument) -> str:
    """Text to add to the end of a DEVICES.toml."""
    # tomli_w would write a short list of tables inline, which cannot be appended to a file.
    table = tomli_w.dumps({"device": to_builtins(document.device)})
    return "\n[[device]]" + table.removeprefix("[device]")
