"""Read `DEVICES.toml`, and find a device by its id or an everyday name."""

import re
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from met.errors import MetError, suggest
from met.files import convert, read_versioned_toml
from met.hardware.classes import load_classes
from met.hardware.device import Device, DeviceClass, Guard, Instruction
from met.tree import Tree, overlay_by_id

T = TypeVar("T")
_KINDS = ("device", "guard", "instruction")


class Registry(Struct, frozen=True):
    devices: dict[str, Device]
    classes: dict[str, DeviceClass]
    guards: dict[str, Guard]
    instructions: dict[str, Instruction]
    files: dict[str, Path]  # by device id: the last file that set any of its fields

    def device(self, name: str) -> Device:
        if name in self.devices:
            return self.devices[name]
        wanted = _plain(name)
        everyone = self.devices.values()
        found = [each for each in everyone if _plain(each.id) == wanted] or [
            each
            for each in everyone
            if wanted and wanted in map(_plain, (each.name, *each.aliases))
        ]
        if len(found) == 1:
            return found[0]
        if found:
            raise MetError(
                f"{name!r} could be any of {len(found)} devices, and their figures differ",
                fix=f"use one of {', '.join(each.id for each in found)}",
            )
        raise MetError(
            f"there is no device {name!r}",
            fix=suggest(name, self.devices, "pick one from `met device list`"),
        )

    def class_of(self, device: Device) -> DeviceClass:
        if device.class_id not in self.classes:
            raise MetError(
                f"there is no class {device.class_id!r}",
                file=self.files[device.id],
                field=f"device {device.id}.class",
                fix=suggest(device.class_id, self.classes),
            )
        return self.classes[device.class_id]


def load_registry(tree: Tree) -> Registry:
    documents = [(path, read_versioned_toml(path)) for path in tree.files("DEVICES.toml")]
    for path, document in documents:
        for key in sorted(document.keys() - set(_KINDS)):
            raise MetError("is not a known key", file=path, field=key, fix=suggest(key, _KINDS))

    def entries(kind: str) -> dict[str, tuple[Path, dict[str, Any]]]:
        return overlay_by_id([(path, each.get(kind, [])) for path, each in documents], kind)

    def records(kind: str, record: type[T]) -> dict[str, T]:
        return {
            name: convert(entry, record, path, f"{kind} {name}")
            for name, (path, entry) in entries(kind).items()
        }

    files = {name: path for name, (path, _) in entries("device").items()}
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
    return Registry(devices, load_classes(tree), guards, instructions, files)


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|amd|[^a-z0-9]", "", name.lower())
