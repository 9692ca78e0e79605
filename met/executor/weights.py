"""Find each of a circuit's weights in a checkpoint, unpack it, and give it the circuit's format."""

import numpy as np
from msgspec.structs import replace

from met.circuit import ops
from met.circuit.graph import Circuit, Node, Weight
from met.errors import MetError
from met.executor.protocol import Stack
from met.executor.quantise import (
    E2M1,
    E4M3,
    ELEMENTS,
    FLOATS,
    Array,
    Quantised,
    Tensor,
    dequantise,
    quantise,
    round_float,
    to_float32,
)
from met.executor.tensors import TensorFiles
from met.formats import Format, Scheme, ceil_div, parse_format

# Where wrappers, and versions of transformers, put the language model.
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "backbone.", "")
_HEADS = ("lm_head.", "language_model.lm_head.")
_BYTES, _WORDS = np.dtype(np.uint8), np.dtype(np.int32)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of a word that holds each of its eight columns
Dims = tuple[int, ...]


def refuse_unreadable(circuit: Circuit) -> None:
    """Name a stored format that cannot be unpacked. It needs no weights."""
    for node in circuit.nodes():
        scheme = node.scheme
        if scheme and _quantised(scheme.weight) and (name := _unreadable_layout(scheme)):
            raise _cannot_unpack(f"stores {node.site} as {name}").at(file=circuit.model.checkpoint)


def _cannot_unpack(what: str) -> MetError:
    fix = "run the unquantised checkpoint, with --weights for a format"
    return MetError(f"{what}, which `met circuit run` cannot unpack", fix=fix)


class Weights:
    """`circuit` is the checkpoint's own, so its formats say how each tensor is stored."""

    def __init__(self, tensors: TensorFiles, circuit: Circuit) -> None:
        self._tensors, self._names = tensors, circuit.model.names
        self._stored = {
            (weight.name, layer): (node, weight)
            for block in circuit.running()
            for node in block.nodes
            for weight in node.weights
            for layer in block.layers or (None,)
        }
        self._recent_layer: int | None = None
        self._recent: dict[str, Tensor] = {}
        roots = (self._names.root, *_ROOTS)
        self._root = next((each for each in roots if tensors.any_under(f"{each}layers.")), roots[0])

    def load(
        self,
        weight: Weight,
        layer: int | None,
        *,
        round_to: str = "",
        stored_inputs: bool = True,
        fast: bool = False,
    ) -> Tensor | Stack:
        """`round_to` is a 16-bit type for matrices; `stored_inputs` keeps their input scales."""
        node, own = self._stored[weight.name, layer]
        name = self._locate(weight.name.replace("{layer}", str(layer)))

        def converted(tensor: Tensor) -> Tensor:
            if isinstance(tensor, Quantised) and tensor.format == weight.format:
                return tensor if stored_inputs else replace(tensor, input_scale=0.0)
            values = dequantise(tensor)
            if _quantised(weight.format):
                return quantise(values, weight.format, fast=fast)
            return round_float(values, round_to) if round_to and values.ndim == 2 else values

        if not isinstance(node.op, ops.Moe):
            # A comparison loads each layer once for each format, one after the other.
            if layer != self._recent_layer:
                self._recent_layer, self._recent = layer, {}
            if name not in self._recent:
                self._recent[name] = self._read(name, node, own)
            return converted(self._recent[name])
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
        matrix = read_matrix(self._tensors, name.removesuffix(".weight"), shape, node.scheme)
        if not weight.padding_rows:
            return matrix
        codes, scales = (
            np.concatenate((part, np.zeros_like(part, shape=(weight.padding_rows, part.shape[1]))))
            for part in (matrix.codes, matrix.scales)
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
            half = slice(index * op.width, (index + 1) * op.width)
            rows = slice(index, None, 2) if op.activation == "swiglu_oai" else half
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
            raise _cannot_unpack(f"is stacked experts in {format}").at(field=stem)
        grid = (*shape[:2], ceil_div(shape[2], 32))
        blocks = self._tensors.read(f"{stem}_blocks", (*grid, 16), _BYTES).reshape(*shape[:2], -1)
        scales = _read_scales(self._tensors.read(f"{stem}_scales", grid, _BYTES))
        return [
            Quantised(format, _unpack_e2m1(codes[rows])[:, : shape[2]], scale[rows].copy())
            for codes, scale in zip(blocks, scales, strict=True)
        ]


def _quantised(format: str) -> bool:
    return parse_format(format).quantised


def _unreadable_layout(scheme: Scheme) -> str:
    """The name of a stored layout that `read_matrix` does not unpack; empty if it does."""
    format, name = parse_format(scheme.weight), f"{scheme.dialect} {scheme.weight}"
    if scheme.act_order:
        return f"{name} in activation order"
    if scheme.zero_points != (scheme.dialect == "awq"):
        return f"{name} {'with' if scheme.zero_points else 'without'} zero points"
    if format.element not in ELEMENTS or scheme.dialect == "bitsandbytes":
        return name
    return name if scheme.dialect == "awq" and format.bits != 4 else ""


def read_matrix(tensors: TensorFiles, module: str, shape: Dims, scheme: Scheme) -> Quantised:
    """`module` is the tensors' name up to `.weight`."""
    format = parse_format(scheme.weight)
    read = {"gptq": _read_gptq, "awq": _read_awq}.get(scheme.dialect, _read_rows)
    return read(tensors, module, shape, format)


def _read_rows(tensors: TensorFiles, module: str, shape: Dims, format: Format) -> Quantised:
    """The layout that fp8, ModelOpt and compressed-tensors share: a row for each output."""
    (rows, columns), dtype = shape, ELEMENTS[format.element].dtype
    name = tensors.first(f"{module}.weight", f"{module}.weight_packed")
    if dtype == E2M1:
        codes = _unpack_e2m1(tensors.read(name, (rows, ceil_div(columns, 2)), _BYTES))[:, :columns]
    elif name.endswith("_packed") or format.bits == 4:
        words = tensors.read(name, (rows, ceil_div(columns * format.bits, 32)), _WORDS)
        codes = _signed(words, format.bits)[:, :columns]
    else:
        codes = tensors.read(name, shape, dtype)
    name = tensors.first(f"{module}.weight_scale", f"{module}.weight_scale_inv")
    height = {"tensor": rows, "block": format.size}.get(format.granularity, 1)
    grid = (ceil_div(rows, height), ceil_div(columns, format.size or columns))
    scales = _read_scales(tensors.read(name, grid, E4M3, _BYTES, *FLOATS.values()))
    overall = 1.0
    if format.element == "nvfp4":
        overall = _scalar(tensors, f"{module}.weight_scale_2", f"{module}.weight_global_scale")
    inputs = (f"{module}.input_scale", f"{module}.input_global_scale")
    input_scale = _scalar(tensors, *inputs) if tensors.first(*inputs) in tensors else 0.0
    scales = np.repeat(scales, height, axis=0)[:rows]
    return Quantised(str(format), codes, scales, overall, input_scale)


def _read_gptq(tensors: TensorFiles, module: str, shape: Dims, format: Format) -> Quantised:
    rows, columns = shape
    words = tensors.read(f"{module}.qweight", (ceil_div(columns * format.bits, 32), rows), _WORDS)
    codes = _signed(words.T, format.bits)[:, :columns]
    return Quantised(str(format), codes, _scales_by_column(tensors, module, shape, format))


def _read_awq(tensors: TensorFiles, module: str, shape: Dims, format: Format) -> Quantised:
    (rows, columns), group = shape, format.size or shape[1]

    def read(name: str, height: int) -> Array:
        words = tensors.read(f"{module}.{name}", (height, ceil_div(rows, 8)), _WORDS)
        nibbles = _signed(words, 4).reshape(height, -1, 8)[..., _AWQ_ORDER]
        return nibbles.reshape(height, -1)[:, :rows].T

    zeros = np.repeat(read("qzeros", ceil_div(columns, group)), group, axis=1)[:, :columns]
    codes = np.ascontiguousarray(read("qweight", columns) - zeros)
    return Quantised(str(format), codes, _scales_by_column(tensors, module, shape, format))


def _unpack_e2m1(packed: Array) -> Array:
    """Two codes a byte, the low nibble first."""
    codes: Array = _nibbles(packed).view(E2M1)
    return codes


def _read_scales(stored: Array) -> Array:
    """Scales as float32. Plain bytes are E8M0: a power of two, biased by 127."""
    if stored.dtype != _BYTES:
        return to_float32(stored)
    powers: Array = np.ldexp(np.float32(1), np.minimum(stored, 254).astype(np.int32) - 127)
    powers[stored == 255] = np.nan
    return powers


def _nibbles(packed: Array) -> Array:
    return np.stack((packed & 15, packed >> 4), axis=-1).reshape(len(packed), -1)


def _signed(words: Array, bits: int) -> Array:
    """Integers packed along each row, lowest bits first, and stored with half their range added."""
    packed = np.ascontiguousarray(words).view(_BYTES)
    unsigned = _nibbles(packed) if bits == 4 else packed
    signed: Array = (unsigned - np.uint8(1 << bits - 1)).view(np.int8)
    return signed


def _scales_by_column(tensors: TensorFiles, module: str, shape: Dims, format: Format) -> Array:
    grid = (ceil_div(shape[1], format.size or shape[1]), shape[0])
    return np.ascontiguousarray(tensors.read_floats(f"{module}.scales", grid).T)


def _scalar(tensors: TensorFiles, name: str, reciprocal: str) -> float:
    """ModelOpt stores a tensor's scale, and compressed-tensors its reciprocal."""
    found = tensors.first(name, reciprocal)
    value = tensors.read_floats(found, (1,))[0]
    if not 0 < value < np.inf:
        raise tensors.error(found, f"is {value}, which is not a positive, finite scale")
    return float(value if found == name else 1 / value)
