"""Read `DEVICES.toml` and each class's `HARDWARE.toml`, and find a device by its name."""

import re
from fnmatch import fnmatchcase
from functools import reduce
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from met.errors import MetError, closest, suggest
from met.files import convert, error_at, read_versioned_toml
from met.hardware.cores import Multiprocessor
from met.hardware.device import Device, DeviceClass, Guard, Instruction
from met.hardware.topology import with_links
from met.tree import Tree, overlay, overlay_by_id

T = TypeVar("T")
_KINDS = ("device", "guard", "instruction", "multiprocessor")


class _ClassEntry(Struct, frozen=True, forbid_unknown_fields=True):
    parent: str | None = None
    vendor: str | None = None
    arch: str | None = None
    family: bool = False  # a family is only a parent, and builds no arch
    fp8_encoding: str | None = None
    instructions: tuple[str, ...] = ()
    emulated: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    defines: tuple[str, ...] = ()
    undefines: tuple[str, ...] = ()


_ClassFiles = dict[str, tuple[Path, _ClassEntry]]


class Registry(Struct, frozen=True):
    devices: dict[str, Device]
    classes: dict[str, DeviceClass]
    guards: dict[str, Guard]
    instructions: dict[str, Instruction]
    files: dict[str, Path]  # by device id: the last file that set any of its fields

    def device(self, name: str) -> Device:
        if name in self.devices:
            return self.devices[name]
        if name == "local":
            from met.hardware.local import local_gpu_name

            name = local_gpu_name()
        found = self.named(name)
        if "=" in name and "+" in name:
            card, _, overrides = name.partition("+")
            return with_links(self.device(card), overrides)
        if len(found) == 1:
            return found[0]
        if found:
            cause = f"{name!r} could be any of {len(found)} devices, and their figures differ"
            raise MetError(cause, fix=f"use one of {', '.join(device.id for device in found)}")
        # A near name with other numbers in it, such as H100 for H800, is another card.
        numbers = re.findall(r"\d+", name)
        alike = [known for known in self.devices if re.findall(r"\d+", known) == numbers]
        unfinished = [known for known in self.devices if known.startswith(name.lower())]
        # Cards have round numbers, so one such as 201 is a slip of the finger.
        slipped = any(len(number) > 2 and number[-1] != "0" for number in numbers)
        near = " or ".join(closest(name, self.devices if slipped else unfinished or alike))
        pick = f"did you mean {near}?" if near else "see `met device list`."
        fix = f"{pick} Any other card needs its own [[device]] in your DEVICES.toml"
        raise MetError(f"there is no device {name!r}", fix=fix)

    def named(self, name: str) -> list[Device]:
        """The devices that an id, a driver's name, a node label or an instance type may mean."""
        wanted, devices = _plain(name), self.devices.values()
        found = [device for device in devices if _plain(device.id) == wanted] or [
            device
            for device in devices
            if (wanted and wanted in map(_plain, (device.name, *device.aliases)))
            or any(fnmatchcase(name.lower(), glob.lower()) for glob in device.instance_types)
        ]
        if found or not wanted.endswith("nvlink") or wanted.endswith("nvlinknvlink"):
            return found
        return [
            replace(card, id=f"{card.id}-nvlink", link_gb_per_s=link.gb_per_s, link_gpus=link.gpus)
            for card in self.named(wanted.removesuffix("nvlink"))
            if (link := card.bridge)
        ]

    def class_of(self, device: Device) -> DeviceClass:
        if device.class_id not in self.classes:
            raise MetError(
                f"there is no class {device.class_id!r}",
                file=self.files[device.card],
                field=f"device {device.card}.class",
                fix=suggest(device.class_id, self.classes),
            )
        return self.classes[device.class_id]


def load_registry(tree: Tree) -> Registry:
    documents = [(path, read_versioned_toml(path)) for path in tree.files("DEVICES.toml")]
    for path, document in documents:
        for key in sorted(document.keys() - set(_KINDS)):
            raise MetError("is not a known key", file=path, field=key, fix=suggest(key, _KINDS))

    entries = {
        kind: overlay_by_id([(path, document.get(kind, [])) for path, document in documents], kind)
        for kind in _KINDS
    }

    def records(kind: str, record: type[T]) -> dict[str, T]:
        return {
            name: convert(entry, record, path, f"{kind} {name}")
            for name, (path, entry) in entries[kind].items()
        }

    files = {name: path for name, (path, _) in entries["device"].items()}
    for arch, (path, entry) in entries["multiprocessor"].items():
        shared = {key: value for key, value in entry.items() if key != "id"}
        convert(shared, Multiprocessor, path, f"multiprocessor {arch}")
        for name, (file, card) in entries["device"].items():
            if str(card.get("arch")).rstrip("af") == arch:
                entries["device"][name] = (file, overlay({"multiprocessor": shared}, card))
    devices = records("device", Device)
    for device in devices.values():
        if not {"bf16", "fp16"} & device.peak_tflops.keys():
            raise MetError(
                "has no 16-bit peak",
                file=files[device.id],
                field=f"device {device.id}.peak_tflops",
                fix="add its dense bf16 (or fp16) TFLOPS",
            )
    guards, instructions = records("guard", Guard), records("instruction", Instruction)
    return Registry(devices, _load_classes(tree), guards, instructions, files)


def _load_classes(tree: Tree) -> dict[str, DeviceClass]:
    entries: _ClassFiles = {}
    for paths in tree.glob("*/HARDWARE.toml").values():
        merged = reduce(overlay, map(read_versioned_toml, paths))
        entries[paths[-1].parent.name] = (paths[-1], convert(merged, _ClassEntry, paths[-1]))
    return {name: _resolve(_chain(name, entries), entries) for name in entries}


def _chain(name: str, entries: _ClassFiles) -> tuple[str, ...]:
    chain = [name]
    while parent := entries[chain[-1]][1].parent:
        path = entries[chain[-1]][0]
        if parent in chain:
            cause = f"classes inherit in a cycle: {' -> '.join([*chain, parent])}"
            fix = "remove one of those `parent` lines"
        elif parent not in entries:
            cause, fix = f"there is no class {parent!r}", suggest(parent, entries)
        else:
            chain.append(parent)
            continue
        raise error_at(path, "parent", cause, fix=fix)
    return tuple(chain)


def _resolve(chain: tuple[str, ...], entries: _ClassFiles) -> DeviceClass:
    vendor, arch, encoding = "nvidia", None, "e4m3fn"
    native = emulated = macros = frozenset[str]()
    for name in reversed(chain):
        entry = entries[name][1]
        vendor = entry.vendor or vendor
        arch = None if entry.family else entry.arch or arch
        encoding = entry.fp8_encoding or encoding
        native = native.difference(entry.lacks, entry.emulated).union(entry.instructions)
        emulated = emulated.difference(entry.lacks, entry.instructions).union(entry.emulated)
        macros = macros.difference(entry.undefines).union(entry.defines)
    return DeviceClass(
        id=chain[0],
        chain=chain,
        vendor=vendor,
        arch=arch,
        instructions=native,
        emulated=emulated,
        macros=macros,
        fp8_encoding=encoding,
    )


def _plain(name: str) -> str:
    """Drop the brand, and the suffixes that drivers and node labels add to a card's own name."""
    return re.sub(r"nvidia|geforce|amd|instinct|[ _-](oam|vf|hf)\b|[^a-z0-9]", "", name.lower())
