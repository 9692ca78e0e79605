"""What a step moves outside its kernels: activations between stages, and offloaded weights."""

from math import ceil

from met.circuit.graph import Block, Circuit
from met.circuit.step import Step
from met.hardware.device import Device
from met.planner.memory import Stage


def send_ns(circuit: Circuit, device: Device, rows: int) -> int:
    """From one pipeline stage to the next."""
    row_bytes = 2 * 2 * circuit.model.hidden  # the hidden state and the residual, in 16 bits
    return ceil(rows * row_bytes / device.peer_gb_per_s(circuit.layout.gpus))


def fetched_bytes(block: Block, held: tuple[Block, ...], stage: Stage, step: Step) -> int:
    """For one run of a block that a stage holds. Each layer has a like share offloaded."""
    if block.part != "layers" or not stage.offloaded_bytes:
        return 0
    layer_bytes = sum(each.count * _weight_bytes(each) for each in held if each.part == "layers")
    touched_bytes = sum(node.touched_bytes(step) for node in block.nodes)
    return touched_bytes * min(stage.offloaded_bytes, layer_bytes) // layer_bytes


def fetch_ns(device: Device, size_bytes: int) -> int:
    return ceil(size_bytes / device.host_gb_per_s)


def _weight_bytes(block: Block) -> int:
    return sum(weight.bytes for node in block.nodes for weight in node.weights)
