"""Write pools of workers as a Compose file or as Kubernetes objects."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from met.errors import MetError
from met.manifests.engines import ENGINES, PLATFORMS

Platform = Literal["compose", "kubernetes"]
Role = Literal["server", "prefill", "decode"]
PORT = 8000
_LOADING_S = 1800  # A large checkpoint may take this long to download and to load.
_PROBE_S = 10
_HEALTH = f"import urllib.request as r; r.urlopen('http://localhost:{PORT}/health')"


class WorkerPool(Struct, frozen=True, kw_only=True):
    role: Role = "server"
    line: str  # One replica's launch line, as if all its GPUs were in one machine.
    engine: str  # This is NAME@VERSION.
    device: str
    vendor: str
    arch: str | None = None
    gpus: int  # The GPUs of one replica, which its nodes share evenly.
    nodes: int = 1
    replicas: int = 1
    folder: str | None = None  # A checkpoint on the host, which the container must see.


def write_deployment(platform: Platform, name: str, pools: Sequence[WorkerPool]) -> str:
    """`name` is the checkpoint's, and names the objects."""
    import yaml

    stem = re.sub("[^a-z0-9]+", "-", name.rstrip("/").rpartition("/")[2].lower())[:36].strip("-")
    stem = stem if stem[:1].isalpha() else f"llm-{stem}".strip("-")
    named = {stem if pool.role == "server" else f"{stem}-{pool.role}": pool for pool in pools}
    notes = [f"{key}: {pool.replicas} x {pool.gpus} {pool.device}." for key, pool in named.items()]
    if platform == "compose":
        services = [service for pair in named.items() for service in _services(*pair)]
        documents = [{"services": dict(services)}]
        if len(services) > 1:
            notes.append("Start each service on a machine of its own, with `--profile NAME`.")
        if any(pool.replicas > 1 for pool in pools):
            notes.append("Compose starts one replica, so run this once for each of them.")
    else:
        documents = [document for pair in named.items() for document in _objects(*pair)]
    if len(pools) > 1:
        notes.append("Add the engine's router, which sends each request to prefill and to decode.")
    text = yaml.safe_dump_all(documents, sort_keys=False, width=1000)
    return "".join(f"# {note}\n" for note in notes) + text


def _worker(
    pool: WorkerPool, rank: str, leader: str, address: str
) -> tuple[str, dict[str, str], list[str]]:
    """One node's image, variables and command. The three texts are in the platform's syntax."""
    name, _, version = pool.engine.partition("@")
    engine = ENGINES.get(name, {})
    images = engine.get("images", {})
    image = images.get(pool.arch) or images.get(pool.vendor)
    parts = [f"--host 0.0.0.0 --port {PORT}"]
    if pool.nodes > 1:
        parts += [
            engine.get("across_nodes"),
            "" if rank == "0" else engine.get("on_later_nodes", ""),
        ]
    if pool.role != "server":
        parts.append(engine.get("roles", {}).get(pool.role))
    if not image or not version or None in parts:
        where = f"on {pool.device}" if None not in parts else "across nodes or pools"
        cause = f"met cannot write a deployment of {pool.engine} {where}"
        raise MetError(cause, field="--emit", fix="leave it out, and use the launch line")
    added = " ".join(parts)
    for key, value in {
        "nodes": pool.nodes,
        "rank": rank,
        "leader": leader,
        "address": address,
    }.items():
        added = added.replace(f"{{{key}}}", str(value))
    # Both platforms fill in variables, and take `$$` for a plain dollar sign.
    words = [*shlex.split(pool.line.replace("$", "$$")), *added.split()]
    variables = dict(word.split("=", 1) for word in words if re.match(r"[A-Z_0-9]+=", word))
    command = [word for word in words if word.partition("=")[0] not in variables]
    command[0] = "python3" if command[0] == "python" else command[0]
    release = version + ".0" if version.count(".") == 1 else version
    return image.replace("{version}", release), variables, command


def _services(name: str, pool: WorkerPool) -> Iterator[tuple[str, dict[str, Any]]]:
    prefix = "" if pool.role == "server" else f"{pool.role.upper()}_"
    for rank in range(pool.nodes):
        leader = f"${{{prefix}LEADER_ADDRESS:?}}"
        image, variables, command = _worker(pool, str(rank), leader, "${NODE_ADDRESS:?}")
        files = PLATFORMS["vendors"][pool.vendor].get("device_files")
        reserved = {"driver": "nvidia", "count": pool.gpus // pool.nodes, "capabilities": ["gpu"]}
        if files:  # AMD's GPUs are given as device files, and chosen by a variable.
            variables["HIP_VISIBLE_DEVICES"] = ",".join(map(str, range(pool.gpus // pool.nodes)))
        key = f"{name}-node-{rank}" if pool.nodes > 1 else name
        is_alone = pool.nodes == 1 and pool.role == "server"
        health = {
            "test": ["CMD", "python3", "-c", _HEALTH],
            "interval": f"{_PROBE_S}s",
            "start_period": f"{_LOADING_S}s",
        }
        volumes = ["~/.cache/huggingface:/root/.cache/huggingface"]
        volumes += [f"{pool.folder}:{pool.folder}:ro".replace("$", "$$")] if pool.folder else []
        service = {
            "image": image,
            "profiles": None if is_alone else [key],
            "entrypoint": command[:1],
            "command": command[1:],
            "environment": {"HF_TOKEN": None, **variables},
            "ipc": "host",
            **({"ports": [f"{PORT}:{PORT}"]} if is_alone else {"network_mode": "host"}),
            "volumes": volumes,
            "devices": files and list(files),
            "deploy": None if files else {"resources": {"reservations": {"devices": [reserved]}}},
            "healthcheck": None if rank else health,
            "restart": "unless-stopped",
            "x-met": {"device": pool.device, "replicas": pool.replicas},
        }
        yield key, {field: value for field, value in service.items() if value}


def _objects(name: str, pool: WorkerPool) -> Iterator[dict[str, Any]]:
    """A workload and its Service. A replica that spans nodes needs a LeaderWorkerSet."""
    leader = {"metadata": {"labels": {"app": name}}, "spec": _pod(pool, is_leader=True)}
    kind = {"apiVersion": "apps/v1", "kind": "Deployment"}
    spec: dict[str, Any] = {"selector": {"matchLabels": {"app": name}}, "template": leader}
    if pool.nodes > 1:
        kind = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"}
        worker = {"spec": _pod(pool, is_leader=False)}
        group = {"size": pool.nodes, "leaderTemplate": leader, "workerTemplate": worker}
        spec = {"leaderWorkerTemplate": {"restartPolicy": "RecreateGroupOnPodRestart", **group}}
    metadata = {"name": name, "annotations": {"met/device": pool.device}}
    yield {**kind, "metadata": metadata, "spec": {"replicas": pool.replicas, **spec}}
    # A LeaderWorkerSet makes a Service of its own name, so this one takes another.
    service = {"selector": {"app": name}, "ports": [{"name": "http", "port": PORT}]}
    yield {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": f"{name}-api"},
        "spec": service,
    }


def _pod(pool: WorkerPool, *, is_leader: bool) -> dict[str, Any]:
    rank = "0" if is_leader else "$(LWS_WORKER_INDEX)"
    image, variables, command = _worker(pool, rank, "$(LWS_LEADER_ADDRESS)", "$(POD_IP)")
    vendor, product = PLATFORMS["vendors"][pool.vendor], PLATFORMS["products"].get(pool.device)
    token = {"secretKeyRef": {"name": "huggingface", "key": "token", "optional": True}}
    environment = [
        {"name": "HF_TOKEN", "valueFrom": token},
        {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        *({"name": name, "value": value} for name, value in variables.items()),
    ]
    volumes: list[dict[str, Any]] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    mounts = [{"name": "shm", "mountPath": "/dev/shm"}]
    if pool.folder:
        volumes.append({"name": "checkpoint", "hostPath": {"path": pool.folder}})
        mounts.append({"name": "checkpoint", "mountPath": pool.folder})
    container: dict[str, Any] = {
        "name": "engine",
        "image": image,
        "command": command[:1],
        "args": command[1:],
        "env": environment,
        "resources": {"limits": {vendor["resource"]: pool.gpus // pool.nodes}},
        "volumeMounts": mounts,
    }
    if is_leader:
        container["ports"] = [{"name": "http", "containerPort": PORT}]
        for kind, failures in (
            ("startup", _LOADING_S // _PROBE_S),
            ("readiness", 3),
            ("liveness", 6),
        ):
            probe = {
                "periodSeconds": _PROBE_S,
                "timeoutSeconds": _PROBE_S,
                "failureThreshold": failures,
            }
            container[f"{kind}Probe"] = {"httpGet": {"path": "/health", "port": PORT}, **probe}
    selector = {"nodeSelector": {vendor["label"]: product}} if product else {}
    # Kubernetes would otherwise set a variable such as VLLM_PORT for each Service's name.
    return {**selector, "enableServiceLinks": False, "containers": [container], "volumes": volumes}
