"""`met device list` and `show`."""

from typing import Annotated, Literal

import typer

from met.commands.shared import (
    FORMAT,
    OutOption,
    TreeOption,
    emit,
    open_tree,
)
from met.render.text import record_json


def list_devices(
    format: Annotated[Literal["table", "json", "csv"], FORMAT] = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """List the devices of the registry.

    Example: met device list --format csv
    """
    from met.commands.device import build as workflow
    from met.commands.device.text import devices_csv, devices_table

    document = workflow.list_devices(open_tree(tree))
    renderers = {"table": devices_table, "json": record_json, "csv": devices_csv}
    emit(renderers[format](document), out)


def show(
    name: Annotated[str, typer.Argument(metavar="ID", help="An id, or a name such as H100.")],
    format: Annotated[Literal["table", "json"], FORMAT] = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """Show one device: its figures, their sources, and its class's instructions.

    Example: met device show "DGX Spark"
    """
    from met.commands.device.build import describe_device
    from met.commands.device.text import device_text

    document = describe_device(open_tree(tree), name)
    renderers = {"table": device_text, "json": record_json}
    emit(renderers[format](document), out)
