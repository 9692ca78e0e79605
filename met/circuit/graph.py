"""A model's op graph as one GPU runs it, with repeated layers stored once."""

from collections.abc import Iterator
from math import prod
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from met.checkpoint.model import Model, Role
from met.circuit import ops
from met.circuit.layout import Layout, stage_layers
from met.circuit.step import Batch, Step
from met.formats import Scheme, matrix_bytes

Part = Literal["embedding", "layers", "head", "draft", "tower"]
_TEXT: tuple[Part, ...] = ("embedding", "layers", "head")


class Edge(Struct, frozen=True):
    """A value with one row per token. Names are unique within a block."""

    name: str
    width: int
    format: str

    def bytes(self, rows: int) -> int:
        return matrix_bytes(self.format, rows, self.width)


class Weight(Struct, frozen=True):
    name: str  # the checkpoint's tensor, with `{layer}` and `{expert}`
    shape: tuple[int, ...]  # this GPU's slice
    format: str
    zero_points: bool = False
    experts: int = 1  # how many such tensors this GPU holds
    copies: int = 1  # of the ranks that split it (`tp`, or `moe_tp`), those that hold this slice
    padding_rows: int = 0  # over all shards
    parameter: bool = True  # false for a buffer

    @property
    def elements(self) -> int:
        return self.experts * prod(self.shape)

    @property
    def bytes(self) -> int:
        rows, columns = prod(self.shape[:-1]), self.shape[-1]
        return self.experts * matrix_bytes(self.format, rows, columns, self.zero_points)


class Node(Struct, frozen=True):
    site: str  # the module's name within its layer, as the engine fuses it
    op: ops.Op
    inputs: tuple[Edge, ...]
    outputs: tuple[Edge, ...]
    weights: tuple[Weight, ...] = ()
    scheme: Scheme | None = None  # of a node that multiplies by a matrix
    module: str = ""  # the full name, with `{layer}`, of one that a checkpoint may quantise
    role: Role | None = None

    @property
    def matrices(self) -> tuple[Weight, ...]:
        return tuple(weight for weight in self.weights if len(weight.shape) == 2)

    def touched_bytes(self, step: Step) -> int:
        """Count the weights that a step reads. Unused table rows and experts are left out."""
        if isinstance(self.op, ops.Embedding):
            return self.outputs[0].bytes(step.rows)
        total = sum([weight.bytes for weight in self.weights])
        return int(total * self.op.share_touched(step)) if isinstance(self.op, ops.Moe) else total

    def traffic_bytes(self, step: Step, input_format: str | None = None) -> int:
        """Count the bytes that pass through memory, with each operand moved once."""
        op = self.op
        if isinstance(op, ops.View | ops.Collective):
            return 0
        rows = step.rows * (op.dp if isinstance(op, ops.Moe) else 1)
        first, *others = self.inputs + self.outputs
        moved = matrix_bytes(input_format or first.format, rows, first.width)
        for edge in others:
            moved += edge.bytes(rows)
        return self.touched_bytes(step) + moved + op.cache_traffic_bytes(step)


class Block(Struct, frozen=True):
    """Nodes in order. It reads `hidden` or `tokens`, and its last output is the next `hidden`."""

    part: Part
    nodes: tuple[Node, ...]
    layers: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return len(self.layers) or 1

    def step(self, step: Step) -> Step:
        """Return the rows that reach this block. The head may see only last tokens."""
        if self.part != "head" or step.every_logit:
            return step
        return Step((Batch(step.sequences, 1, 1),))


class Circuit(Struct, frozen=True):
    model: Model
    layout: Layout
    kv_format: str
    blocks: tuple[Block, ...]

    def of(self, *parts: Part) -> tuple[Block, ...]:
        return tuple(block for block in self.blocks if block.part in parts)

    def running(self, *, draft: bool = False) -> tuple[Block, ...]:
        """The blocks of one pass: through the model, or through its draft head."""
        return (*self.of("draft"), *self.of("head")) if draft else self.of(*_TEXT)

    def nodes(self) -> list[Node]:
        """The nodes of one pass through the model. Those of repeated layers come once."""
        return [node for block in self.running() for node in block.nodes]

    def stages(self) -> list[tuple[Block, ...]]:
        """List what each pipeline stage loads. vLLM builds a tower on every stage."""
        last = self.layout.pp - 1
        stages = []
        for stage, layers in enumerate(stage_layers(self.model.depth, self.layout.pp)):
            here = [
                replace(block, layers=mine)
                for block in self.of("layers")
                if (mine := tuple(layer for layer in block.layers if layer in layers))
            ]
            before = self.of("embedding") if stage == 0 else ()
            after = self.of("head", "draft") if stage == last else ()
            stages.append((*before, *here, *after, *self.of("tower")))
        return stages

    def parameters(self) -> int:
        """Count an unsharded language model's parameters, with tied weights counted once."""
        return sum(
            count * (weight.elements - weight.padding_rows * prod(weight.shape[1:]))
            for _, weight, count in distinct_weights(self.of(*_TEXT))
            if weight.parameter
        )

    def weight_bytes(self) -> int:
        """Size the language model and its head, before any kernel pads them."""
        return bytes_of(self.running())

    def flops(self, step: Step, *, draft: bool = False) -> int:
        return sum(
            block.count * node.op.flops(block.step(step))
            for block in self.running(draft=draft)
            for node in block.nodes
        )


def bytes_of(blocks: tuple[Block, ...]) -> int:
    return sum(count * weight.bytes for _, weight, count in distinct_weights(blocks))


def distinct_weights(blocks: tuple[Block, ...]) -> Iterator[tuple[Node, Weight, int]]:
    """Yield each weight with its number of layers. A weight that nodes share comes once."""
    seen = set()
    for block in blocks:
        for node in block.nodes:
            for weight in node.weights:
                if "{layer}" in weight.name:
                    yield node, weight, block.count
                elif weight.name not in seen:
                    seen.add(weight.name)
                    yield node, weight, 1
