"""A cold estimate beside aiconfigurator's, and how fast a warm server answers."""

import time
from collections.abc import Iterator

from met.engines.settings import Settings
from met.serving.load import Load
from met.tree import Tree
from met.workspace import Workspace
from tools.bench.harness import MET, Result, peer_estimate, timed

CHECKPOINT = "Qwen/Qwen3-32B-FP8"
POINT_US = 500


def measure() -> Iterator[Result]:
    peer = peer_estimate()
    ours = timed(
        *(MET, "circuit", "estimate", CHECKPOINT, "--device", "h100-sxm", "--tp", "2"),
        *("--input-tokens", "1024", "--output-tokens", "1024", "--concurrency", "32"),
        runs=9,
    )
    ratio = peer.seconds / ours.seconds
    beside = f"{ours.seconds:.2f} s against {peer.seconds:.1f} s, {ratio:.0f} times faster"
    yield Result("cold estimate", beside, "20 times", ratio >= 20)
    point_us = _point_us()
    yield Result(
        "one more concurrency", f"{point_us:.0f} us", f"{POINT_US} us", point_us <= POINT_US
    )


def _point_us() -> float:
    workspace, settings = Workspace(Tree()), Settings(tp=2, max_model_len=2048)
    model, device = workspace.model(CHECKPOINT, settings), workspace.registry.device("h100-sxm")
    server = workspace.server(workspace.deploy(model, device, settings))
    loads = [Load(1024, 1024, concurrency) for concurrency in range(1, 201)]
    server.sketch(loads[0])
    start = time.process_time()
    for load in loads:
        server.sketch(load)
    return (time.process_time() - start) / len(loads) * 1e6
