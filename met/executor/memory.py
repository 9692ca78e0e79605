"""Refuse a run that this machine, or the modelled device, cannot hold."""

from contextlib import suppress
from math import prod
from pathlib import Path

from met.circuit.graph import Circuit, distinct_weights
from met.errors import MetError
from met.executor.kernels.table import cache_shape
from met.hardware.device import Device
from met.render.text import size

_FLOAT_BYTES = 4
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_bytes(circuit: Circuit, tokens: int, rows: int, logit_rows: int) -> int:
    """Weights and caches in float32, and the larger of what loading and a step of `rows` take."""
    blocks = circuit.running()
    weights = [(each, count) for _, each, count in distinct_weights(blocks)]
    resident = sum(count * each.elements for each, count in weights)
    resident += sum(
        block.count * prod(cache_shape(node.op, tokens)) for block in blocks for node in block.nodes
    )
    loading = max(each.elements for each, _ in weights)
    widest = max(
        sum(edge.width for node in block.nodes for edge in node.outputs)
        for block in circuit.of("layers")
    )
    stepping = rows * widest + 2 * logit_rows * circuit.model.vocab
    return _FLOAT_BYTES * (resident + max(loading, stepping))


def sweep_bytes(circuit: Circuit, versions: int, hidden_rows: int, logit_rows: int) -> int:
    """What a comparison holds: one stage's weights for each version, its streams and logits."""
    stage = max(
        sum(weight.elements for node in block.nodes for weight in node.weights)
        for block in circuit.running()
    )
    streams = 2 * hidden_rows * circuit.model.hidden + 3 * logit_rows * circuit.model.vocab
    return _FLOAT_BYTES * ((versions + 3) * stage + streams)


def available_bytes() -> int:
    import psutil

    limits = [psutil.virtual_memory().available]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return int(min(limits))


def refuse_too_large(circuit: Circuit, device: Device, needed_bytes: int) -> None:
    name, free_bytes = circuit.model.checkpoint, available_bytes()
    if needed_bytes > free_bytes:
        raise MetError(
            f"is too large for this machine's memory: in float32 the run needs "
            f"{size(needed_bytes)}, and {size(free_bytes)} is available",
            file=name,
            fix="run a smaller model of the same family, or fewer tokens; `met plan` needs neither",
        )
    stored_bytes = circuit.weight_bytes()
    if stored_bytes > device.memory_bytes:
        raise MetError(
            f"has {size(stored_bytes)} of weights, and {device.id} has {size(device.memory_bytes)}",
            file=name,
            fix="choose a --device with more memory",
        )
