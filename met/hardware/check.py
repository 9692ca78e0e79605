"""Check that each device's claims agree with its class, and each class's guards with its arch."""

from collections.abc import Iterator

from msgspec import Struct

from met.hardware.device import Device, DeviceClass
from met.hardware.registry import Registry

# Other vendors' classes build no C++, so they have no macros to check.
_BUILDS_SOURCES = ("nvidia", "amd")


class Contradiction(Struct, frozen=True):
    """One contradiction in a tree."""

    subject: str  # a device, class, guard or rule
    problem: str
    fix: str
    file: str = ""  # within its tree
    line: int | None = None


def check_registry(registry: Registry) -> list[Contradiction]:
    found = []
    for guard in registry.guards.values():
        if guard.instruction not in registry.instructions:
            problem = f"protects {guard.instruction!r}, which is no instruction"
            fix = "name an [[instruction]], or add it"
            found.append(Contradiction(f"guard {guard.id}", problem, fix, "DEVICES.toml"))
    for device_class in registry.classes.values():
        subject, file = subject_of(registry, device_class), f"{device_class.id}/HARDWARE.toml"
        for problem, fix in _class_problems(registry, device_class):
            found.append(Contradiction(subject, problem, fix, file))
    for device in registry.devices.values():
        for problem, fix in _device_problems(registry, device):
            found.append(Contradiction(device.id, problem, fix, "DEVICES.toml"))
    return found


def subject_of(registry: Registry, device_class: DeviceClass) -> str:
    """Name a class by the devices that are built with it."""
    devices = registry.devices.values()
    built = [device.id for device in devices if device.class_id == device_class.id]
    return ", ".join(built) or f"class {device_class.id}"


def _class_problems(registry: Registry, device_class: DeviceClass) -> Iterator[tuple[str, str]]:
    name, arch = device_class.id, device_class.arch
    assembles = device_class.instructions | device_class.emulated
    for unknown in sorted(assembles - registry.instructions.keys()):
        yield f"class {name} lists {unknown!r}, which is no instruction", "mend it, or add it"
    if arch is None or device_class.vendor not in _BUILDS_SOURCES:
        return
    if device_class.vendor == "nvidia" and device_class.capability is None:
        yield f"class {name} builds {arch!r}, which is no CUDA arch", 'write it like "sm_90a"'
    for guard in registry.guards.values():
        defined = guard.id in device_class.macros
        if defined and guard.instruction in assembles:
            yield (
                f"class {name} defines {guard.id}, though {arch} has {guard.instruction}",
                f"add {guard.id} to its `undefines`",
            )
        elif not defined and guard.instruction in registry.instructions.keys() - assembles:
            yield (
                f"class {name} does not define {guard.id}, though {arch} lacks {guard.instruction}",
                f"add {guard.id} to its `defines`",
            )


def _device_problems(registry: Registry, device: Device) -> Iterator[tuple[str, str]]:
    device_class = registry.classes.get(device.class_id)
    builders = [other.id for other in registry.classes.values() if other.arch == device.arch]
    other_class = f'set `class = "{builders[0]}"`' if builders else f"add a class for {device.arch}"
    if device_class is None:
        yield f"there is no class {device.class_id!r}", other_class
        return
    if device_class.arch != device.arch:
        builds = device_class.arch or "no arch"
        yield f"is {device.arch}, but class {device_class.id} builds {builds}", other_class
        return
    instructions = registry.instructions.values()
    native = [mma for mma in instructions if mma.id in device_class.instructions]
    families = sorted({mma.mma_family for mma in native if mma.mma_family})
    if device.mma_family not in families:
        yield (
            f"claims the MMA family {device.mma_family}, which {device.arch} lacks",
            f"use {' or '.join(families)}" if families else "list its class's `instructions`",
        )
    own = [mma for mma in instructions if mma.mma_family == device.mma_family]
    peaks = device.peak_tflops | device.roofline.peak_tflops
    for peak in peaks:
        delivering = [mma for mma in native if peak in mma.peaks]
        emulated = [mma.id for mma in own if peak in mma.peaks and mma.id in device_class.emulated]
        if not delivering and peak != "fp32":  # FP32 needs no tensor core
            yield (
                f"claims a peak for {peak}, but {device.arch} has no instruction for it",
                f"remove `{peak}` from its peak_tflops",
            )
        elif emulated and not any(mma in own for mma in delivering):
            yield (
                f"claims a peak for {peak} through {emulated[0]}, which {device.arch} emulates",
                f'set `mma_family = "{delivering[0].mma_family}"`',
            )
    by_id = {mma.id: mma for mma in own if mma.peaks}
    for guard in registry.guards.values():
        if instruction := by_id.get(guard.instruction):
            claimed = not peaks.keys().isdisjoint(instruction.peaks)
            # Another instruction of the family may deliver the same peak.
            covered = any(mma in native and {*mma.peaks} & {*instruction.peaks} for mma in own)
            if claimed and guard.id in device_class.macros and not covered:
                yield (
                    f"claims {instruction.id}, which contradicts the build of class "
                    f"{device_class.id}: that defines {guard.id}",
                    "mend its mma_family and peak_tflops, or its class",
                )
            elif not claimed and instruction in native:
                yield (
                    f"has no {instruction.peaks[0]} peak, but class {device_class.id} builds "
                    f"{instruction.id} kernels for it: that leaves {guard.id} undefined",
                    f"add `{instruction.peaks[0]}` to its peak_tflops",
                )
