"""`met device measure`: run the probes on the GPU, and make a registry entry of the rates."""

import re
from typing import cast

from msgspec.structs import asdict

from met.commands.measure.text import DeviceEntry, MeasureDocument
from met.cuda.assemble import assembles, guard_macros
from met.cuda.compiler import INSTALL, find_compiler
from met.cuda.driver import Gpu
from met.cuda.rates import PEAK_PROBES, peak_tflops, read_gb_per_s
from met.errors import MetError
from met.hardware.device import Device, Measured, Peak
from met.hardware.registry import Registry, load_registry
from met.progress import Progress
from met.tree import BUILT_IN, Tree

PROBES_SOURCE = BUILT_IN / "engines" / "reference" / "probes.cu"
# Cards of one arch and SM count are told apart by memory, which drivers move a little.
_MEMORY_TOLERANCE = 0.03


def measure_device(tree: Tree, device_name: str | None, progress: Progress) -> MeasureDocument:
    registry = load_registry(tree)
    named = registry.device(device_name) if device_name else None
    gpu = Gpu()
    device = _identify(registry, gpu, named)
    compiler = find_compiler()
    guards = {each.id: each.instruction for each in registry.guards.values()}
    built = compiler.compile(PROBES_SOURCE, gpu.arch, guard_macros(compiler, gpu.arch, guards))
    if built.cubin is None:
        raise MetError(f"the probes do not compile for {gpu.arch}: {built.error}", fix=INSTALL)
    module = gpu.load(built.cubin)
    # Only the arch's fastest family reaches its peaks: mma.sync does not on Hopper or B200.
    fastest = (it for it in ("tcgen05", "wgmma") if assembles(compiler, gpu.arch, it))
    family = next(fastest, "mma_sync")
    probes = [
        each
        for each in PEAK_PROBES
        if each.instruction.startswith(family) and assembles(compiler, gpu.arch, each.instruction)
    ]
    dram_gb_per_s = round(read_gb_per_s(gpu, module), 1)
    peaks: dict[Peak, float] = {}
    for done, probe in enumerate(probes):
        progress(done, len(probes))
        peaks[cast(Peak, probe.peak)] = round(peak_tflops(gpu, module, probe), 1)
    measured = Measured(dram_gb_per_s, peaks, f"met device measure, on {gpu.name}")
    notes = [] if probes else [f"there is no peak probe for {family}; only bandwidth was measured"]
    if device:
        return MeasureDocument(DeviceEntry(id=device.id, measured=measured), tuple(notes))
    classes = [each.id for each in registry.classes.values() if each.arch == gpu.arch]
    notes.append(
        "no single device of the registry matches, so this is a new one; --device names one"
    )
    if not classes:
        notes.append(f"add a class for {gpu.arch}, and name it in `class`")
    if not probes:
        notes.append("add its peak_tflops from the datasheet")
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

    def is_it(device: Device) -> bool:
        near = abs(device.memory_bytes / gpu.memory_bytes - 1) <= _MEMORY_TOLERANCE
        return (device.arch, device.sms) == (gpu.arch, gpu.sms) and (near or device is named)

    if named and not is_it(named):
        raise MetError(
            f"{named.id} is {named.arch} with {named.sms} SMs, and this GPU ({gpu.name}) is "
            f"{gpu.arch} with {gpu.sms}",
            field="--device",
            fix="name the device that is here, or leave --device out",
        )
    alike = [named] if named else list(filter(is_it, registry.devices.values()))
    return alike[0] if len(alike) == 1 else None
