"""The winner of a search as a file to deploy."""

import shlex
from math import ceil
from pathlib import Path

from msgspec.structs import replace

from met.commands.search.document import PoolFacts, SearchDocument
from met.errors import MetError
from met.manifests.write import Platform, Role, WorkerPool, write_deployment
from met.workspace import Subject

_MOST_GPUS_IN_A_MACHINE = 8
_GPUS_IN_A_TRAY = 4  # An NVL72 rack is one NVLink domain, but each of its trays is a machine.


def deployment_text(platform: Platform, document: SearchDocument, subject: Subject) -> str:
    best, pools = next(iter(document.candidates), None), document.separate_pools
    if pools and pools.pays:
        best = pools.candidate
        roles: dict[Role, PoolFacts] = {"prefill": pools.prefill, "decode": pools.decode}
    elif best:
        roles = {"server": PoolFacts(1, best.gpus, best.layout, best.command)}
    else:
        cause = "no deployment meets the targets, so there is none to write"
        raise MetError(cause, field="--emit", fix="leave it out, to see the nearest one")
    if not best.command:
        cause = "no launch line starts this plan, so there is none to write"
        fix = "search with a checkpoint that is stored that way"
        raise MetError(cause, field="--emit", fix=fix)
    workers = [
        replace(
            worker_pool(subject, best.engine, best.device, facts.command, facts.gpus),
            role=role,
            replicas=facts.servers * (best.replicas or 1),
        )
        for role, facts in roles.items()
    ]
    warning = f"# At risk: {best.risk}.\n" if best.risk else ""
    return warning + write_deployment(platform, document.checkpoint, workers)


def worker_pool(
    subject: Subject, engine: str, device_name: str, line: str, gpus: int
) -> WorkerPool:
    """One replica of a launch line, on as few machines as share its GPUs evenly."""
    registry = subject.workspace.registry
    device = registry.device(device_name)
    in_a_machine = device.gpus_per_node
    in_a_machine = in_a_machine if in_a_machine <= _MOST_GPUS_IN_A_MACHINE else _GPUS_IN_A_TRAY
    nodes = next(one for one in range(ceil(gpus / in_a_machine), gpus + 1) if gpus % one == 0)
    path, folder = Path(subject.checkpoint), None
    if path.exists():
        folder = (path if path.is_dir() else path.parent).resolve().as_posix()
        named = (subject.checkpoint, f"./{subject.checkpoint}")
        line = shlex.join(folder if word in named else word for word in shlex.split(line))
    return WorkerPool(
        line=line,
        engine=engine,
        device=device.id,
        vendor=registry.class_of(device).vendor,
        arch=device.arch,
        gpus=gpus,
        nodes=nodes,
        folder=folder,
    )
