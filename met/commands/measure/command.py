"""`met device measure`."""

from typing import Annotated, Literal

import typer

from met.commands.shared import (
    FORMAT,
    OutOption,
    TreeOption,
    emit,
    open_tree,
    progress,
    say_notes,
)
from met.render.text import record_json


def measure(
    device: Annotated[
        str | None,
        typer.Option("--device", metavar="ID", help="The GPU's id, if it is not recognised."),
    ] = None,
    tree: TreeOption = None,
    format: Annotated[Literal["toml", "json"], FORMAT] = "toml",
    out: OutOption = None,
) -> None:
    """Measure this machine's NVIDIA GPU, and print its roofline as an entry for DEVICES.toml.

    Example: met device measure --device gb10
    """
    from met.commands.measure.build import measure_device
    from met.commands.measure.text import entry_toml

    opened = open_tree(tree)
    with progress("Measuring") as update:
        document = measure_device(opened, device, update)
    renderers = {"toml": entry_toml, "json": record_json}
    emit(renderers[format](document), out)
    if format == "toml":
        say_notes(document.notes)
