"""`met device list` and `show`."""

from typing import Annotated, Literal

import typer

from met.cli.shared import TreeOption, emit, open_tree


def list_devices(
    format: Annotated[Literal["table", "json", "csv"], typer.Option("--format")] = "table",
    tree: TreeOption = None,
) -> None:
    """List the devices of the registry.

    Example: met device list --format csv
    """
    from met.hardware.registry import load_registry
    from met.report import device as report
    from met.report.text import csv_text, json_text

    registry = load_registry(open_tree(tree))
    devices = list(registry.devices.values())
    for device in devices:
        registry.class_of(device)  # a device with no class is an error here too
    renderers = {
        "table": lambda: report.devices_table(devices),
        "json": lambda: json_text({"devices": list(map(report.device_document, devices))}),
        "csv": lambda: csv_text(report.CSV_HEADER, map(report.csv_row, devices)),
    }
    emit(renderers[format]())


def show(
    name: Annotated[str, typer.Argument(metavar="ID", help="An id, or a name such as H100.")],
    format: Annotated[Literal["table", "json"], typer.Option("--format")] = "table",
    tree: TreeOption = None,
) -> None:
    """Show one device: its figures, their sources, and its class's instructions.

    Example: met device show "DGX Spark"
    """
    from met.hardware.registry import load_registry
    from met.report.device import device_document, device_text
    from met.report.text import json_text

    registry = load_registry(open_tree(tree))
    device = registry.device(name)
    device_class = registry.class_of(device)
    if format == "json":
        instructions = sorted(device_class.instructions)
        emit(json_text({**device_document(device), "instructions": instructions}))
    else:
        emit(device_text(device, device_class))
