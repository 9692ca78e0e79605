"""Find each of a circuit's weights in a checkpoint, and give it in the circuit's format."""

import numpy as np
from msgspec.structs import replace

from met.circuit import ops
from met.circuit.graph import Circuit, Node, Weight
from met.errors import MetError
from met.executor import stored
from met.executor.protocol import Stack
from met.executor.quantise import Array, Quantised, Tensor, dequantise, quantise, round_float
from met.executor.tensors import Tensors
from met.formats import ceil_div, parse_format

# Where wrappers, and versions of transformers, put the language model.
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
_HEADS = ("lm_head.", "language_model.lm_head.")


def refuse_unreadable(circuit: Circuit) -> None:
    """Name a stored format that cannot be unpacked. It needs no weights."""
    for block in circuit.running():
        for node in block.nodes:
            scheme = node.scheme
            if scheme and _quantised(scheme.weight) and (name := stored.refusal(scheme)):
                raise MetError(
                    f"stores {node.site} as {name}, which `met circuit run` cannot unpack",
                    file=circuit.model.checkpoint,
                    fix="run the unquantised checkpoint, with --weights for a format",
                )


class Weights:
    """`circuit` is the checkpoint's own, so its formats say how each tensor is stored."""

    def __init__(self, tensors: Tensors, circuit: Circuit) -> None:
        self._tensors, self._names = tensors, circuit.model.names
        self._stored = {
            (weight.name, layer): (node, weight)
            for block in circuit.running()
            for node in block.nodes
            for weight in node.weights
            for layer in block.layers or (None,)
        }
        roots = (self._names.root, *_ROOTS)
        self._root = next((each for each in roots if tensors.any_under(f"{each}layers.")), roots[0])

    def load(
        self, weight: Weight, layer: int | None, *, round_to: str = "", stored_inputs: bool = True
    ) -> Tensor | Stack:
        """`round_to` is a 16-bit type for matrices; `stored_inputs` keeps their input scales."""
        node, own = self._stored[weight.name, layer]
        name = self._locate(weight.name.replace("{layer}", str(layer)))

        def converted(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Quantised) and tensor.format == weight.format:
                return tensor if stored_inputs else replace(tensor, input_scale=0.0)
            if _quantised(weight.format):
                return quantise(dequantise(tensor), weight.format)
            values = dequantise(tensor)
            return round_float(values, round_to) if round_to and values.ndim == 2 else values

        if not isinstance(node.op, ops.Moe):
            return converted(self._read(name, node, own))
        if stack := self._stacked(name, node, own):
            return tuple(map(converted, stack))
        names = (name.replace("{expert}", str(expert)) for expert in range(own.experts))
        return tuple(converted(self._read(each, node, own)) for each in names)

    def _locate(self, name: str) -> str:
        head = f"{self._names.head}."
        if name.startswith(head):
            found = next((each for each in (head, *_HEADS) if self._tensors.any_under(each)), head)
            return found + name.removeprefix(head)
        name = self._root + name.removeprefix(self._names.root)
        # transformers 5 keeps Mixtral's experts under `mlp`, and can save them so.
        layer, found, rest = name.partition("block_sparse_moe.")
        moved = found and self._tensors.any_under(f"{layer}mlp.")
        return f"{layer}mlp.{rest}" if moved else name

    def _read(self, name: str, node: Node, weight: Weight) -> Tensor:
        shape = (weight.shape[0] - weight.padding_rows, *weight.shape[1:])
        if not (node.scheme and _quantised(weight.format)):
            return self._tensors.read_floats(name, shape, weight.padding_rows)
        matrix = stored.read_matrix(self._tensors, name.removesuffix(".weight"), shape, node.scheme)
        if not weight.padding_rows:
            return matrix
        codes, scales = (
            np.concatenate((each, np.zeros_like(each, shape=(weight.padding_rows, each.shape[1]))))
            for each in (matrix.codes, matrix.scales)
        )
        return replace(matrix, codes=codes, scales=scales)

    def _stacked(self, name: str, node: Node, weight: Weight) -> list[Tensor]:
        """Every expert's share of a tensor that holds them all; nothing if there is none."""
        op, tensors = node.op, self._tensors
        assert isinstance(op, ops.Moe)
        parent, inputs = name.partition("{expert}")[0], 2 if op.gated else 1
        wide = parent + ("gate_up_proj" if op.gated else "up_proj")
        if wide not in tensors and f"{wide}_blocks" not in tensors:
            return []
        index = node.weights.index(weight) % (inputs + 1)
        stem, parts = (wide, inputs) if index < inputs else (f"{parent}down_proj", 1)
        shape = (weight.experts, parts * weight.shape[0], *weight.shape[1:])
        rows = slice(None)
        if parts == 2:  # gpt-oss's activation takes its gate and value from alternate columns
            alternate = op.activation == "swiglu_oai"
            rows = (
                slice(index, None, 2)
                if alternate
                else slice(index * op.width, (index + 1) * op.width)
            )
        if len(weight.shape) == 1:
            return list(tensors.read_floats(f"{stem}_bias", shape)[:, rows])
        if _quantised(weight.format):
            return self._blocks(stem, shape, rows, weight.format)
        if self._transposed(op, wide, f"{parent}down_proj"):
            whole = tensors.read_floats(stem, (shape[0], shape[2], shape[1])).swapaxes(1, 2)
        else:
            whole = tensors.read_floats(stem, shape)
        return [each[rows].copy() for each in whole]

    def _transposed(self, op: ops.Moe, wide: str, down: str) -> bool:
        """Whether stacked matrices have a row for each input. A square one cannot say."""
        wide_rows = op.width * (2 if op.gated else 1)
        if wide_rows != op.hidden:
            return self._tensors.shape(wide)[1:] == (op.hidden, wide_rows)
        return op.gated and self._tensors.shape(down)[1:] == (op.width, op.hidden)

    def _blocks(self, stem: str, shape: tuple[int, ...], rows: slice, format: str) -> list[Tensor]:
        """gpt-oss's MXFP4: 16 bytes of codes and one of scale for each 32 columns."""
        if parse_format(format).element != "mxfp4":
            raise MetError(
                f"is stacked experts in {format}, which `met circuit run` cannot unpack",
                field=stem,
                fix="run the unquantised checkpoint, with --weights for a format",
            )
        grid, raw = (*shape[:2], ceil_div(shape[2], 32)), np.dtype(np.uint8)
        blocks = self._tensors.read(f"{stem}_blocks", (*grid, 16), raw).reshape(*shape[:2], -1)
        scales: Array = stored.read_scales(self._tensors.read(f"{stem}_scales", grid, raw))
        return [
            Quantised(format, stored.unpack_e2m1(codes[rows])[:, : shape[2]], scale[rows].copy())
            for codes, scale in zip(blocks, scales, strict=True)
        ]


def _quantised(format: str) -> bool:
    return parse_format(format).quantised
