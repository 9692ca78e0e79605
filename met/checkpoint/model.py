"""The one frozen record that every config and quantisation dialect becomes."""

import re
from collections.abc import Callable, Iterable
from typing import Annotated, Literal

from msgspec import Meta

from met.checkpoint.parts import Extra, Fact, Layer, NormKind, Size
from met.formats import Scheme

MAX_LAYERS = 1024
_RUN = re.compile(r"(\d{1,4})(?:-(\d{1,4}))?", re.ASCII)
# `gates` are the narrow projections that quantisers usually leave alone.
Role = Literal["dense", "experts", "head", "gates"]


class LayerGroup(Fact, frozen=True):
    """Identical layers, stored once."""

    layers: tuple[int, ...]
    sublayers: Layer


class Names(Fact, frozen=True):
    """Where the checkpoint keeps its tensors."""

    root: str = "model."
    embedding: str = "embed_tokens"
    norm: str = "norm"
    head: str = "lm_head"  # not under the root


class Draft(Fact, frozen=True):
    """The multi-token prediction head, which shares the embedding and the output head."""

    group: LayerGroup
    prefix: str  # of its layers, with `{layer}`
    # The embedding's norm, the hidden state's, the projection that joins them, and the last norm.
    modules: tuple[str, str, str, str]


class Tower(Fact, frozen=True):
    """A vision or audio encoder: loaded, but no part of a text step."""

    name: str
    split_parameters: int  # sharded by tensor parallelism
    whole_parameters: int
    # These two are as the config spells them, and 0 where it uses other names.
    hidden_size: int = 0
    num_hidden_layers: int = 0


class Stored(Fact, frozen=True):
    """The scheme of one fused module in some layers. A module with none is not quantised."""

    module: str  # with `{layer}`
    scheme: Scheme
    layers: tuple[int, ...] = ()


class Model(Fact, frozen=True, kw_only=True):
    checkpoint: str = ""
    architecture: str = ""
    model_type: str = ""  # the language model's
    remote_model_type: str = ""  # the config's own, if it brings a class of its own to read it
    pooling: bool = False  # it returns vectors or scores, and has no output head of its own
    guessed: bool = False
    dtype: Literal["bf16", "fp16", "fp32"] = "bf16"
    overflows_fp16: bool = False
    hidden: Size
    vocab: Size
    max_tokens: Annotated[int, Meta(gt=0)]
    unstretched_tokens: Annotated[int, Meta(ge=0)] = 0  # under LongRoPE, the short context
    stated_tokens: Annotated[int, Meta(ge=0)] = 0  # the config's own, if RoPE's factor changes it
    norm: NormKind = "rms"
    epsilon: float
    tied: bool = False
    head_bias: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float = 0.0
    kv_format: str = ""  # the cache type that the checkpoint asks for, if any
    correction_bytes: int = 0  # what its safetensors headers hold beyond the circuit's count
    notes: tuple[str, ...] = ()
    names: Names = Names()
    groups: tuple[LayerGroup, ...]
    head_extras: tuple[Extra, ...] = ()
    draft: Draft | None = None
    towers: tuple[Tower, ...] = ()
    stored: tuple[Stored, ...] = ()

    @property
    def depth(self) -> int:
        return sum(len(group.layers) for group in self.groups)


class Module(Fact, frozen=True):
    """One matrix multiply of one layer, as a quantisation config names it."""

    name: str  # as the engine fuses it: model.layers.3.self_attn.qkv_proj
    parts: tuple[str, ...]  # as stored: q_proj, k_proj, v_proj; for experts, those of expert 0
    role: Role
    columns: int
    scheme: Scheme | None  # what it has now


SchemeOf = Callable[[Module], Scheme | None]  # None leaves a module unquantised


def group_layers(layers: Iterable[Layer]) -> tuple[LayerGroup, ...]:
    indices: dict[Layer, list[int]] = {}
    for index, layer in enumerate(layers):
        indices.setdefault(layer, []).append(index)
    return tuple(LayerGroup(tuple(where), layer) for layer, where in indices.items())


def spell_layers(layers: Iterable[int]) -> str:
    """Write sorted indices as text, such as `0-2,4`."""
    runs: list[list[int]] = []
    for layer in layers:
        if runs and runs[-1][1] == layer - 1:
            runs[-1][1] = layer
        else:
            runs.append([layer, layer])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def parse_layers(text: str) -> list[int] | None:
    """Read what `spell_layers` wrote. Malformed text, or too many layers, gives None."""
    runs = [_RUN.fullmatch(run.strip()) for run in text.split(",", MAX_LAYERS)]
    spans = [range(int(run[1]), int(run[2] or run[1]) + 1) for run in runs if run]
    if not (all(runs) and all(spans)) or sum(map(len, spans)) > MAX_LAYERS:
        return None
    return sorted(layer for span in spans for layer in span)
