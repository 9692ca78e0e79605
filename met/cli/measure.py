"""`met device measure`."""

from enum import StrEnum
from typing import Annotated

import typer

from met.cli.shared import OutOption, TreeOption, emit, open_tree, progress, say


class Format(StrEnum):
    toml = "toml"
    json = "json"


def measure(
    device: Annotated[
        str | None,
        typer.Option("--device", metavar="ID", help="The GPU's id, if it is not recognised."),
    ] = None,
    tree: TreeOption = None,
    output: Annotated[Format, typer.Option("--format", help="How to print it.")] = Format.toml,
    out: OutOption = None,
) -> None:
    """Measure this machine's NVIDIA GPU, and print its roofline as an entry for DEVICES.toml.

    Example: met device measure --device gb10
    """
    from met.report.kernels import device_toml
    from met.report.text import json_text
    from met.workflows.measure import measure_device

    opened = open_tree(tree)
    with progress("Measuring") as update:
        result = measure_device(opened, device, update)
    if output is Format.json:
        emit(json_text({"device": result.entry, "notes": result.notes}), out)
        return
    emit("\n" + device_toml(result.entry), out)
    for note in result.notes:
        say(f"Note: {note}")
