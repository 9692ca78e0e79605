"""The groups that a deployment shares its coefficients with: its hardware, engine and era."""

import re

from msgspec import Struct

from met.engines.releases import version_key
from met.formats import Mode
from met.hardware.topology import Topology
from met.planner.deployment import Deployment

# The release that begins each era, and its month, as recalled from the projects' release notes.
_ERAS = {
    "vllm": {
        "0.8": "2025-03",
        "0.10": "2025-07",
        "0.14": "2026-01",
        "0.17": "2026-03",
        "0.19": "2026-04",
    },
    "sglang": {
        "0.4": "2024-12",
        "0.5": "2025-08",
        "0.5.7": "2026-01",
        "0.5.8": "2026-02",
        "0.5.9": "2026-03",
        "0.5.12": "2026-05",
    },
    "trtllm": {"1.0": "2025-07", "1.1": "2025-10", "1.2": "2025-12", "1.3": "2026-02"},
}


# From these releases on, an engine overlaps its scheduling by default, and has piecewise graphs.
_OVERLAPS_FROM = {"vllm": "0.14", "sglang": "0.4"}
_PIECEWISE_FROM = {"vllm": "0.8"}


class Platform(Struct, frozen=True):
    """Each group's name begins with its level, such as `class hopper`."""

    groups: tuple[str, ...]
    # A team's runs speak for their model, and then for others there. Schema 1 had wider keys too.
    owners: tuple[str, ...]


def platform_of(deployment: Deployment) -> Platform:
    catalog, settings, layout = deployment.catalog, deployment.settings, deployment.circuit.layout
    engine, device, own = catalog.timings, deployment.device, catalog.device_class
    # Cards that differ only in their memory share a group, so the better one is never the slower.
    chip = f"{own.id} with {device.sms} SMs and {device.roofline.tflops('bf16'):.0f} TFLOPS"
    groups = ["all", f"engine {engine}", f"vendor {own.vendor}", f"device {chip}"]
    groups += [f"class {name}" for name in own.chain]
    groups.append(f"port {engine} on {own.id}")
    # Routing is more even in some architectures than in others, and their small kernels differ.
    groups.append(f"architecture {deployment.circuit.model.model_type}")
    for era in later_eras(settings.engine):
        groups += [f"era {engine} before {era}", f"port-era {engine} before {era} on {own.id}"]
    # Whoever sizes the graphs for their batch is following a tuned recipe.
    if settings.max_cudagraph_capture_size:
        groups += ["recipe", f"recipe {engine}", f"recipe {engine} on {device.mma_family}"]
    if layout.gpus > 1:
        groups.append(f"link {Topology(device).spanning(layout.gpus).kind} {own.vendor}")
    if layout.dp > 1 and layout.moe_tp * layout.moe_ep > 1:
        groups.append("layout wide experts" if layout.wide_experts else "layout shared experts")
    # Each GPU waits for the busiest one's experts, which no timing of a collective shows.
    if layout.moe_tp * layout.moe_ep > 1:
        groups.append("layout split experts")
    if layout.pp > 1:
        groups.append("pipeline")
    owner = f"{engine} on {device.card}"
    model = deployment.circuit.model.checkpoint
    return Platform(tuple(groups), (f"{owner} with {model}", owner, engine, "*"))


def overlaps_steps(deployment: Deployment) -> bool:
    """Whether the host schedules the next step while the GPU runs this one."""
    settings = deployment.settings
    if settings.async_scheduling is not None:
        return settings.async_scheduling
    return _OVERLAPS_FROM.get(deployment.catalog.timings) not in later_eras(settings.engine)


def replays_pieces(deployment: Deployment, mode: Mode, rows: int) -> bool:
    """Whether a step with prompts in it is small enough for graphs of all but its attention."""
    sizes, first = (
        deployment.memory.limits.graph_rows,
        _PIECEWISE_FROM.get(deployment.catalog.timings),
    )
    has_pieces = first is not None and first not in later_eras(deployment.settings.engine)
    return has_pieces and mode == "prefill" and bool(sizes) and rows <= sizes[-1]


def later_eras(engine: str) -> list[str]:
    """The eras that began after the release in NAME@VERSION. With no version, there are none."""
    name, _, version = engine.partition("@")
    own = version_key(version)
    return [first for first in _ERAS.get(name, ()) if own and own < version_key(first)]


def engine_release(engine: str, version: str, date: str) -> str:
    """NAME@VERSION for a run: the version that it names, or else the one current at its date."""
    if "@" in engine:
        return engine
    # An image's tag that has no `v` is the version of a wrapper, such as Dynamo.
    if numbered := re.search(r"(?:^v?|:v)(\d{1,4}\.\d{1,4}(?:\.\d{1,4})?)", version):
        return f"{engine}@{numbered[1]}"
    month, eras = re.search(r"\d{4}-\d\d", f"{version} {date}"), _ERAS.get(engine, {})
    if not (month and eras):
        return engine
    begun = [first for first, began in eras.items() if began <= month[0]]
    return f"{engine}@{(begun or list(eras))[-1 if begun else 0]}"
