"""Write a tiny checkpoint from seeds. The bytes come from SHAKE-256, so no version changes them."""

import hashlib
import json
from math import prod, sqrt
from pathlib import Path

import numpy as np

from tools.oracles.logits_cases import CASES

EXPECTED = Path(__file__).resolve().parents[2] / "tests/executor/expected"


def random_bytes(seed, *shape):
    data = hashlib.shake_256(seed.encode()).digest(prod(shape))
    return np.frombuffer(data, np.uint8).reshape(shape)


def uniform(seed, *shape):
    """Float32, from -1 to 1."""
    words = random_bytes(seed, *shape, 2).view("<u2")[..., 0]
    return words.astype(np.float32) / 32768 - 1


def uneven_matrix():
    """For the quantisers: each row and column has a magnitude of its own."""
    exponents = (random_bytes("rows", 8, 1) % 6 + random_bytes("columns", 1, 64) % 4).astype(int)
    return np.ldexp(uniform("matrix", 8, 64), exponents - 5)


def _values(name, shape):
    """Sized so that every tensor matters to the logits, and no activation grows or dies."""
    values = uniform(name, *shape)
    if len(shape) == 1 or name.endswith("bias"):
        return 1 + values / 2 if name.endswith((".weight", ".D")) else values / 2
    return values * np.float32(sqrt(3 / shape[-1]))


def _powers(name, middle, *shape):
    """Scales that are powers of two, so that a reader which works in bf16 loses nothing."""
    return "F32", np.ldexp(np.float32(1), random_bytes(name, *shape).astype(int) % 3 + middle - 1)


def _e4m3(name, *shape):
    return "F8_E4M3", random_bytes(name, *shape) & 0xBF  # below 2, and never a NaN


def _e8m0(name, *shape):
    return "U8", random_bytes(f"{name}.scale", *shape) % 3 + 121


def _fp8(scale_name, grid_of):
    def layout(name, rows, columns):
        scale = _powers(f"{name}.scale", -2, *grid_of(rows, columns))
        return {".weight": _e4m3(name, rows, columns), scale_name: scale}

    return layout


def _int8(name, rows, columns):
    codes = random_bytes(name, rows, columns).view(np.int8)
    return {".weight": ("I8", codes), ".weight_scale": _powers(f"{name}.scale", -9, rows, 1)}


def _int4(name, rows, columns):
    return {
        ".weight_packed": ("I32", random_bytes(name, rows, columns // 2).view("<i4")),
        ".weight_scale": _powers(f"{name}.scale", -5, rows, columns // 32),
        ".weight_shape": ("I64", np.array([rows, columns], "<i8")),
    }


def _nvfp4(name, rows, columns):
    return {
        ".weight_packed": ("U8", random_bytes(name, rows, columns // 2)),
        ".weight_scale": ("F8_E4M3", random_bytes(f"{name}.scale", rows, columns // 16) % 16 + 48),
        ".weight_global_scale": _powers(f"{name}.global", 5, 1),
    }


def _mxfp4(name, rows, columns):
    return {
        ".weight_packed": ("U8", random_bytes(name, rows, columns // 2)),
        ".weight_scale": _e8m0(name, rows, columns // 32),
    }


def _blocks(name, experts, columns, rows):
    grid = (experts, rows, columns // 32)
    return {"_blocks": ("U8", random_bytes(name, *grid, 16)), "_scales": _e8m0(name, *grid)}


LAYOUTS = {
    "fp8_block": _fp8(".weight_scale_inv", lambda rows, columns: (rows // 32, columns // 32)),
    "fp8_tensor": _fp8(".weight_scale", lambda rows, columns: (1,)),
    "fp8_channel": _fp8(".weight_scale", lambda rows, columns: (rows, 1)),
    "int8_channel": _int8,
    "int4_packed": _int4,
    "nvfp4_packed": _nvfp4,
    "mxfp4_packed": _mxfp4,
    "mxfp4_blocks": _blocks,
}


def tensors_of(case, shapes):
    """Each tensor's safetensors type and its data, from the shapes that transformers saves."""
    layout, tensors = LAYOUTS.get(case), {}
    for name, shape in shapes.items():
        if layout and name.endswith("_proj" if layout is _blocks else "_proj.weight"):
            stem = name.removesuffix(".weight")
            tensors |= {stem + suffix: data for suffix, data in layout(stem, *shape).items()}
        else:
            tensors[name] = ("F32", _values(name, shape))
    return tensors


def write_safetensors(path, tensors):
    header, offset = {}, 0
    for name, (dtype, data) in tensors.items():
        span = [offset, offset + data.nbytes]
        header[name] = {"dtype": dtype, "shape": data.shape, "data_offsets": span}
        offset += data.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    body = b"".join(data.tobytes() for _, data in tensors.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + body)


def write_checkpoint(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_safetensors(folder / "model.safetensors", tensors)
    return folder


def expected(case):
    """What `make oracles` stored: the shapes, the greedy tokens and the logits."""
    with np.load(EXPECTED / f"{case}.npz") as stored:
        return dict(stored)


def seeded(case):
    """A case's config and tensors, with no need of transformers."""
    return CASES[case], tensors_of(case, json.loads(expected(case)["shapes"].tobytes()))
