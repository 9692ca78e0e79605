"""Match what a launch asks for with what it is given: its GPUs, their kind, and its checkpoint."""

import re
from collections.abc import Iterator

from met.checkpoint.pins import pinned
from met.findings import Finding, variable_unset
from met.hardware.registry import Registry
from met.loader.load import folder_in, names_in
from met.manifests.site import Launch
from met.manifests.values import count, gaps, shown
from met.render.text import plural
from met.workspace import Workspace

GIVE_DEVICE = "Give --device, with an id from `met device list`."


def devices_of(launch: Launch, registry: Registry) -> tuple[list[str], list[Finding]]:
    """The devices that a launch may get, or why they are not known."""
    found = {name: registry.named(name) for name in launch.site.devices}
    unclear = [name for name, devices in found.items() if len(devices) != 1]
    if found and not unclear:
        return list(dict.fromkeys(devices[0].id for devices in found.values())), []
    text = "Nothing says which GPU it runs on."
    if unclear:
        ids = " or ".join(device.id for device in found[unclear[0]])
        doubt = f"may be {ids}" if ids else "is not one that met knows"
        text = f"The GPU {shown(unclear[0])} {doubt}."
    return [], [Finding("device_unknown", "unknown", text, GIVE_DEVICE)]


def gpu_findings(launch: Launch, replica_gpus: int, ranks: int) -> Iterator[Finding]:
    """Compare the GPUs that a layout takes, in `ranks` data-parallel ranks, with the file's."""
    site, option = launch.site, launch.option
    nodes = option("--nnodes", "-n") or "1"
    local = option("--data-parallel-size-local", "-dpl")
    if local is None and option("--data-parallel-rank", "-dpn"):
        local = "1"
    if site.gpus is None:
        return
    if names := gaps(nodes, local or ""):
        yield variable_unset(names[-1])
        return
    needed = replica_gpus * site.nodes // (count(nodes) or site.nodes)
    if local and count(nodes) == 1:
        needed = replica_gpus // ranks * (count(local) or 0) * site.nodes
    elif count(nodes) == 1:
        needed = replica_gpus
    text = f"Its layout takes {plural(needed, 'GPU')}, and it is given {site.gpus:,}."
    uses_ray = "ray" in (
        option("--distributed-executor-backend"),
        option("--data-parallel-backend"),
    )
    if needed > site.gpus and uses_ray and site.nodes == 1:
        fix = "See that the other nodes of the Ray cluster hold the rest."
        yield Finding("gpus_elsewhere", "unknown", text, fix, "tp")
    elif needed > site.gpus:
        fix = f"Give it {plural(needed, 'GPU')}, or make the layout smaller."
        yield Finding("too_few_gpus", "refused", text, fix, "tp")
    elif needed < site.gpus:
        yield Finding("gpus_idle", "info", f"{text} The rest stay idle.", setting="tp")


def locate(checkpoint: str, launch: Launch, workspace: Workspace) -> tuple[str, list[Finding]]:
    """What to load for a checkpoint, which is often a folder on a machine that is not this one."""
    path = launch.site.host_path(checkpoint)
    if path and (path / "config.json").is_file():
        return str(path), []
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)", checkpoint):
        return f"{cached[1]}/{cached[2]}", []
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", checkpoint):
        return checkpoint, []
    name = re.split("/|--", checkpoint.rstrip("/"))[-1].lower()
    known = {*names_in(workspace.checkpoints), *pinned(workspace.tree)}
    alike = sorted(one for one in known if one.rpartition("/")[2].lower() == name)
    alike = [one for one in alike if one in checkpoint.replace("--", "/")] or alike
    if len(alike) != 1:
        return checkpoint, []
    text = f"{shown(checkpoint)} is not on this machine, so it is taken to hold {alike[0]}."
    found = Finding("checkpoint_by_name", "assumed", text, setting="checkpoint")
    return str(folder_in(workspace.checkpoints, alike[0]) or alike[0]), [found]
