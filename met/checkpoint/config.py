"""Turn a `config.json` into an unquantised `Model`, or say exactly why not."""

import re
from typing import Any

from msgspec.structs import replace

from met.checkpoint import common
from met.checkpoint.families import (
    deepseek,
    gemma,
    kimi_linear,
    llama,
    llama4,
    mimo,
    minimax,
    mixtral,
    nemotron_h,
    qwen,
    step,
)
from met.checkpoint.family import Family
from met.checkpoint.fields import Fields
from met.checkpoint.guess import guess
from met.checkpoint.model import Model
from met.checkpoint.source import diffusion_error, lora_error
from met.checkpoint.towers import UNKNOWN_WRAPPER, WRAPPERS, Wrapper, conformer
from met.errors import MetError

_MODULES = (
    deepseek,
    gemma,
    kimi_linear,
    llama,
    llama4,
    mimo,
    minimax,
    mixtral,
    nemotron_h,
    qwen,
    step,
)
FAMILIES: tuple[Family, ...] = tuple(family for module in _MODULES for family in module.FAMILIES)
_BY_TYPE = {name: family for family in FAMILIES for name in family.model_types.split()}
_BY_ARCHITECTURE = {name: family for family in FAMILIES for name in family.architectures.split()}

# Fields about training, generation or bookkeeping, which give a model no other shape.
_NOT_STRUCTURAL = re.compile(
    r"_.*|.*_token_(id|ids|index)|.*(dropout|pdrop|_version|jitter_noise|_loss_coef|_loss_alpha)"
    r"|.*(_penalty|suppress_tokens|ngram_size)|(initializer|output|return|id2|label2|unsloth).*"
    r"|architectures|model_type|auto_map|use_cache|cache_implementation|pretraining_tp|ep_size"
    r"|seq_aux|max_length|num_beams|num_beam_groups|num_return_sequences|temperature|top_k|top_p"
    r"|typical_p|num_logits_to_keep|is_llama_config|tokenizer_class|transformers\.js_config"
    r"|(quantization|compression|vision)_config|torch_dtype|dtype|is_decoder|name_or_path"
)
_NOT_A_DECODER = re.compile(
    r".*(For(Masked|Sequence|Token|Question|Image|Audio|CTC|PreTr).*|Model)"
)
_ENCODERS = re.compile(r".*(bert|electra|mpnet|clip|siglip|vit|dinov2|wav2vec2|t5|bart|whisper).*")


def read_config(table: Any, file: str) -> tuple[Model, Fields, Fields]:
    """The model, the config's top table, and the table that describes the language model."""
    if not isinstance(table, dict):
        raise MetError("is not a JSON object", file=file, fix="give a model's config.json")
    top = Fields(table, file)
    architecture = next(iter(top.items("architectures", str)), "")
    outer_type = top.text("model_type").lower()
    _refuse_other_kinds(top, architecture, outer_type)
    nested = top.has(("text_config", "llm_config", "language_config"))
    text = top.child(("text_config", "llm_config", "language_config")) if nested else top
    wrapper = WRAPPERS.get(outer_type) or (UNKNOWN_WRAPPER if nested else None)
    model_type = text.text("model_type").lower() or (wrapper.text_type if wrapper else "")
    if wrapper and model_type == outer_type:
        model_type = wrapper.text_type
    family = _BY_ARCHITECTURE.get(architecture) or _BY_TYPE.get(model_type)
    if family is None and not (architecture or model_type):
        raise top.error("architectures", "is missing, and so is model_type")
    # An engine picks its code by the architecture, so a known type alone is not enough.
    named = wrapper or not architecture or architecture in _BY_ARCHITECTURE
    guessed = family is None or not named or wrapper is UNKNOWN_WRAPPER
    if family:
        text.defaults = family.defaults
        text.skip(*family.ignored.split())
    try:
        model = (family.read if family else guess)(text)
    except MetError:
        if family is None:
            _account_for_unread(text, architecture or model_type, refuse=True)
        raise
    _account_for_unread(
        text, architecture or model_type, refuse=guessed or model_type not in _BY_TYPE
    )
    if guessed:
        top.note(
            f"{architecture or model_type} is not a known architecture: it was mapped by its "
            "fields alone, so every figure is a guess."
        )
    if wrapper:
        model = _wrap(model, top, text, wrapper)
    model = replace(
        model,
        architecture=architecture or model_type,
        model_type=model_type,
        guessed=guessed,
        dtype=_served_dtype(top, text),
    )
    return replace(model, notes=tuple(top.notes)), top, text


def _refuse_other_kinds(top: Fields, architecture: str, model_type: str) -> None:
    if top.has("peft_type"):
        raise lora_error(top.file, top.text("base_model_name_or_path"))
    if top.has(("_diffusers_version", "_class_name")):
        raise diffusion_error(top.file)
    decodes = architecture.endswith(("ForCausalLM", "LMHeadModel"))
    encodes = _NOT_A_DECODER.fullmatch(architecture) or _ENCODERS.fullmatch(model_type)
    if top.flag("is_encoder_decoder") or (encodes and not decodes):
        raise top.error(
            "architectures",
            f"{architecture or model_type} is an encoder, encoder-decoder or scoring model",
            "give a decoder-only language model: met plans text generation",
        )


def _account_for_unread(text: Fields, name: str, *, refuse: bool) -> None:
    unread = [
        text.path + key
        for key, value in text.table.items()
        if value and key not in text.read and not _NOT_STRUCTURAL.fullmatch(key[:200])
    ]
    if not unread:
        return
    listed = ", ".join(sorted(unread)[:20])
    if refuse:
        raise MetError(
            f"{name} is not a known architecture, and these fields may change its shape: {listed}",
            file=text.file,
            fix="upgrade met, or add the family as docs/checkpoints.md shows",
        )
    text.note(f"These config fields were not used, and may matter: {listed}.")


def _wrap(model: Model, top: Fields, text: Fields, wrapper: Wrapper) -> Model:
    towers = []
    for key, size_of in (("vision_config", wrapper.vision), ("audio_config", conformer)):
        if top.has(key) and not top.flag("language_model_only"):
            towers.append(size_of(top.child(key), model.hidden))
    if not towers:
        top.note("The config describes no vision tower, so none is counted.")
    draft, root = model.draft, wrapper.names.root
    if draft and draft.prefix.startswith("model."):
        draft = replace(draft, prefix=root + draft.prefix.removeprefix("model."))
    # The language model's own word comes first, then the wrapper's, then the family's.
    tied = (
        model.tied
        if text.has("tie_word_embeddings")
        else top.flag("tie_word_embeddings", model.tied)
    )
    return replace(model, names=wrapper.names, towers=tuple(towers), tied=tied, draft=draft)


def _served_dtype(top: Fields, text: Fields) -> str:
    keys = ("dtype", "torch_dtype")
    stored = common.dtype(top, keys) or common.dtype(text, keys)
    if stored in ("bf16", "fp16"):
        return stored
    says = "says float32" if stored else "gives no dtype"
    top.note(f"The config {says}; it is planned in bf16, as vLLM serves it.")
    return "bf16"
