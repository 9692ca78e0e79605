"""Check a `Model`'s fields against each other, whether it came from a config or a pin."""

import math
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from met.checkpoint import parts
from met.checkpoint.model import MAX_LAYERS, Model, Tower
from met.errors import MetError
from met.formats import CACHE_FORMATS, Scheme, parse_format

_MAX_AMOUNT = 1 << 50  # of bytes, parameters or tokens
_STATES = ("", "bf16", "fp16", "fp32")
FieldFault = tuple[str, str]  # the field, and what is wrong with it


def faults(model: Model) -> Iterator[FieldFault]:
    indices = sorted(layer for group in model.groups for layer in group.layers)
    if not 0 < len(indices) <= MAX_LAYERS or indices != list(range(len(indices))):
        yield "groups", "do not cover each layer once"
    if model.kv_format not in ("", *CACHE_FORMATS):
        yield "kv_format", f"is not one of {', '.join(CACHE_FORMATS)}"
    matrices = [(item.module, layer) for item in model.stored for layer in item.layers or (None,)]
    if len(set(matrices)) < len(matrices):
        yield "stored", "gives one matrix two formats"
    yield from _within(model, "")


def _within(record: Struct, path: str) -> Iterator[FieldFault]:
    yield from ((path + field, cause) for field, cause in _own(record))
    for name in record.__struct_fields__:
        value: Any = getattr(record, name)
        if isinstance(value, Struct):
            yield from _within(value, f"{path}{name}.")
        elif isinstance(value, tuple) and value and isinstance(value[0], Struct):
            for index, item in enumerate(value):
                yield from _within(item, f"{path}{name}[{index}].")
        elif isinstance(value, float) and not math.isfinite(value):
            yield path + name, "is not a finite number"
        elif isinstance(value, int) and abs(value) > _MAX_AMOUNT:
            yield path + name, "is absurdly large"


def _own(record: Struct) -> Iterator[FieldFault]:
    match record:
        case parts.Attention() if record.heads % record.kv_heads:
            yield "kv_heads", f"does not divide the {record.heads} query heads"
        case parts.Attention(rope=parts.Rope() as rope) if rope.dim > record.head_dim:
            yield "rope.dim", f"is wider than a head of {record.head_dim}"
        case parts.GatedDelta() if record.v_heads % record.k_heads:
            yield "k_heads", f"does not divide the {record.v_heads} value heads"
        case parts.Mamba2() if record.heads % record.groups:
            yield "groups", f"does not divide the {record.heads} Mamba heads"
        case parts.CompressedAttention() if record.heads % record.out_groups:
            yield "out_groups", f"does not divide the {record.heads} heads"
        case parts.CompressedAttention() if record.indexer and not record.ratio:
            yield "ratio", "is needed by its indexer"
        case parts.GatedDelta() | parts.Mamba2() if record.state_format not in _STATES:
            yield "state_format", "is not one of bf16, fp16 and fp32"
        case parts.Router() if record.topk > record.experts:
            yield "topk", f"is more than the {record.experts} experts"
        case parts.Mlp() if len(record.projections) not in (2, 3):
            yield "projections", "does not name two or three matrices"
        case parts.Mlp() if record.width > parts.MAX_DIMENSION:
            yield "width", "is absurdly large"
        case parts.Tensor() if not record.shape:
            yield "shape", "is empty"
        case Tower() if min(record.split_parameters, record.whole_parameters) < 0:
            yield "split_parameters", "or whole_parameters is negative"
        case Scheme():
            for field, text in (("weight", record.weight), ("activation", record.activation)):
                try:
                    if (usual := str(parse_format(text))) != text:
                        yield field, f"is {text!r}, which is written {usual}"
                except MetError as error:
                    yield field, f"{error.cause} ({error.fix})"
