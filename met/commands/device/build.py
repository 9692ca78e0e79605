"""`met device list` and `show`."""

from msgspec.structs import asdict

from met.commands.device.text import DeviceDocument, DeviceRow, DevicesDocument
from met.hardware.registry import load_registry
from met.tree import Tree


def list_devices(tree: Tree) -> DevicesDocument:
    registry = load_registry(tree)
    rows = []
    for device in registry.devices.values():
        registry.class_of(device)  # a device with no class is an error here too
        rows.append(DeviceRow(**asdict(device), roofline_used=device.roofline))
    return DevicesDocument(tuple(rows))


def describe_device(tree: Tree, name: str) -> DeviceDocument:
    registry = load_registry(tree)
    device = registry.device(name)
    device_class = registry.class_of(device)
    return DeviceDocument(
        **asdict(device),
        roofline_used=device.roofline,
        class_chain=device_class.chain,
        instructions=tuple(sorted(device_class.instructions)),
        emulated=tuple(sorted(device_class.emulated)),
    )
