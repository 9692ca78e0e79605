"""Turn a `config.json` into an unquantised `Model`, or say exactly why not."""

import re
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from msgspec.structs import replace

from met.checkpoint import common, families, towers
from met.checkpoint.family import Family, Wrapper
from met.checkpoint.fields import Fields, MisspeltField, is_unbounded
from met.checkpoint.guess import ADD_THE_FAMILY, GUESSED_FROM, guess
from met.checkpoint.model import Model, Tower
from met.checkpoint.source import diffusion_error, lora_error
from met.errors import MetError

FAMILIES: tuple[Family, ...] = tuple(
    family
    for module in iter_modules(families.__path__)
    for family in import_module(f"{families.__name__}.{module.name}").FAMILIES
)
BY_TYPE = {name: family for family in FAMILIES for name in family.model_types.split()}
BY_ARCHITECTURE = {name: family for family in FAMILIES for name in family.architectures.split()}
WRAPPERS = {family.wrapper.model_type: family.wrapper for family in FAMILIES if family.wrapper}

_NESTED = ("text_config", "llm_config", "language_config")
_HAS_WEIGHTS = ("hidden_size", "d_model", "width", "text_config")  # fields of a nested model
_MAX_NAME_CHARACTERS = 200
# These fields are about training, generation or bookkeeping, and do not change a model's shape.
_NOT_STRUCTURAL = re.compile(
    r"_.*|.*_token_(id|ids|index)|.*(dropout|pdrop|_version|jitter_noise|_loss_coef|_loss_alpha)"
    r"|.*(_penalty|suppress_tokens|ngram_size)|(initializer|return|id2|label2|unsloth).*"
    r"|output_(attentions|hidden_states|scores|past|router_logits)|do_sample|use_bfloat16"
    r"|architectures|model_type|auto_map|use_cache|cache_implementation|pretraining_tp|ep_size"
    r"|seq_aux|max_length|num_beams|num_beam_groups|num_return_sequences|temperature|top_k|top_p"
    r"|typical_p|num_logits_to_keep|is_llama_config|tokenizer_class|transformers\.js_config"
    r"|(quantization|compression|vision)_config|torch_dtype|dtype|is_decoder|name_or_path"
    r"|attn_implementation|gradient_checkpointing|task_specific_params|tie_encoder_decoder"
)
# These switches matter when they are off, because the usual decoder has what they name.
_USUALLY_ON = re.compile(r"(?!.*(interleave|mrope)).*(rope|rotary|gate|glu|rms|pre_?norm|causal).*")
_NOT_A_DECODER = re.compile(
    r".*(For(Masked|Sequence|Token|Question|Image|Audio|CTC|PreTr).*|(?<!ChatGLM)Model)"
)
_POOLING = re.compile(r"(For(Sequence|Token)Classification|For(Process)?RewardModel|Model)\Z")
_ENCODERS = re.compile(r".*(bert|electra|mpnet|clip|siglip|vit|dinov2|wav2vec2|t5|bart|whisper).*")


def read_config(table: Any, file: str) -> tuple[Model, Fields, Fields]:
    """Return the model, the config's top table, and the table that describes the language model."""
    if not isinstance(table, dict):
        raise MetError("is not a JSON object", file=file, fix="give a model's config.json")
    top = Fields(table, file)
    architecture = next(iter(top.items("architectures", str)), "")[:_MAX_NAME_CHARACTERS]
    outer_type = _type_of(top)
    # A decoder that embeds or scores has the layers of the one that generates.
    decoder = _POOLING.sub("ForCausalLM", architecture, count=1)
    pooling = decoder != architecture and decoder in BY_ARCHITECTURE
    if not pooling:
        decoder = architecture
        _refuse_other_kinds(top, architecture, outer_type)
    text = top.child(_NESTED) if top.has(_NESTED) else top
    wrapper = _wrapper(top, outer_type)
    model_type = _type_of(text)
    if wrapper and wrapper.text_type and model_type in ("", outer_type):
        model_type = wrapper.text_type
    name = architecture or model_type
    if not name:
        raise top.error("architectures", "is missing, and so is model_type")
    family = BY_ARCHITECTURE.get(decoder) or BY_TYPE.get(model_type)
    # An engine picks its code by the architecture, so a known type alone is not enough.
    named = not architecture or decoder in BY_ARCHITECTURE
    guessed = family is None or (not wrapper.text_type if wrapper else not named)
    if family:
        text.defaults = family.defaults
        text.skip(*family.ignored.split())
        _respell(text, family)
        model = family.read(text)
    else:
        model = _guess(text, name)
    _account_for_unread(text, name, refuse=guessed or model_type not in BY_TYPE)
    if guessed:
        top.note(
            f"{name} is not a known architecture: it was mapped by its fields alone, so every "
            "figure is a guess."
        )
    if family and architecture in family.caveats:
        top.note(family.caveats[architecture])
    if wrapper:
        model = _wrap(model, top, text, wrapper)
    if pooling:
        model = replace(model, pooling=True, tied=True, draft=None)
        top.note(f"{name} embeds or scores and generates no text, so only its prefill is real.")
    if isinstance(classes := table.get("auto_map"), dict) and "AutoConfig" in classes:
        model = replace(model, remote_model_type=outer_type)
    dtype = _served_dtype(top, text)
    model = replace(model, architecture=name, model_type=model_type, guessed=guessed, dtype=dtype)
    return replace(model, notes=tuple(top.notes)), top, text


def _type_of(c: Fields) -> str:
    return c.text("model_type").lower()[:_MAX_NAME_CHARACTERS]


def _wrapper(top: Fields, outer_type: str) -> Wrapper | None:
    """Find the multimodal wrapper, if there is one. An unknown one has no `text_type`."""
    if outer_type in WRAPPERS:
        return WRAPPERS[outer_type]
    if top.has(_NESTED):
        return Wrapper(outer_type, "", towers.any_vision, towers.INSIDE)
    return Wrapper(outer_type, "", towers.any_vision) if top.has("vision_config") else None


def _respell(text: Fields, family: Family) -> None:
    """Add the publisher's fields to a config that transformers saved under its own names."""
    if family.respell:
        text.table = {**family.respell(text), **text.table}
    if text.table.get("per_layer_config") and "per_layer_config" not in text.read:
        fix = "met cannot plan this family with shapes by layer; give the publisher's config.json"
        raise text.error("per_layer_config", "changes the shape of some layers", fix)


def _guess(text: Fields, name: str) -> Model:
    try:
        return guess(text)
    except MetError as error:
        # A missing field is usually there under another name, so list the unread ones too.
        fix = error.fix if isinstance(error, MisspeltField) else ADD_THE_FAMILY
        cause = f"{error.cause}. {name} is not a known architecture"
        foreign = [key for key in _unread(text, strictly=True) if not GUESSED_FROM.fullmatch(key)]
        if foreign:
            cause += f", and these fields may change its shape: {_listed(text, foreign)}"
        raise MetError(cause, file=error.file, field=error.field, fix=fix) from None


def _refuse_other_kinds(top: Fields, architecture: str, model_type: str) -> None:
    if top.has("peft_type"):
        raise lora_error(top.file, top.text("base_model_name_or_path"))
    if top.has(("_diffusers_version", "_class_name")):
        raise diffusion_error(top.file)
    decodes = architecture.endswith(("ForCausalLM", "LMHeadModel"))
    encodes = _NOT_A_DECODER.fullmatch(architecture) or _ENCODERS.fullmatch(model_type)
    if top.flag("is_encoder_decoder") or (encodes and not decodes):
        cause = f"{architecture or model_type} is an encoder, encoder-decoder or scoring model"
        fix = "give a decoder-only language model: met plans text generation"
        raise top.error("architectures", cause, fix)


def _unread(text: Fields, *, strictly: bool) -> list[str]:
    def may_matter(key: str, value: Any) -> bool:
        if _NOT_STRUCTURAL.fullmatch(key) or is_unbounded(value):
            return False
        return bool(value) or (strictly and value is False and bool(_USUALLY_ON.fullmatch(key)))

    unread = {key[:100]: value for key, value in text.table.items() if key not in text.read}
    return sorted(key for key, value in unread.items() if may_matter(key, value))


def _listed(text: Fields, keys: list[str]) -> str:
    more = f" and {len(keys) - 20} more" if len(keys) > 20 else ""
    return ", ".join(text.path + key for key in keys[:20]) + more


def _account_for_unread(text: Fields, name: str, *, refuse: bool) -> None:
    listed = _listed(text, _unread(text, strictly=refuse))
    if listed and refuse:
        cause = f"{name} is not a known architecture, and these fields may change its shape"
        raise MetError(f"{cause}: {listed}", file=text.file, fix=ADD_THE_FAMILY)
    if listed:
        text.note(f"These config fields were not used, and may matter: {listed}.")


def _towers(top: Fields, wrapper: Wrapper, hidden: int) -> tuple[Tower, ...]:
    if top.flag("language_model_only"):
        top.note("The config asks for the language model alone, so no tower is counted.")
        return ()
    counted, uncounted = [], []
    for key, size_of in (("vision_config", wrapper.vision), ("audio_config", towers.conformer)):
        try:
            if top.has(key):
                table = top.child(key)
                sizes = {name: table.count(name) for name in ("hidden_size", "num_hidden_layers")}
                counted.append(replace(size_of(table, hidden), **sizes))
        except MetError:
            if wrapper.text_type:
                raise
            uncounted.append(key)  # an unknown wrapper may name its fields in any way
    uncounted += [
        key
        for key in _unread(top, strictly=False)
        if isinstance(own := top.table.get(key), dict) and not own.keys().isdisjoint(_HAS_WEIGHTS)
    ]
    if uncounted:
        top.note(f"Any weights of {_listed(top, uncounted)} are not counted.")
    elif not counted:
        top.note("The config describes no vision tower, so none is counted.")
    return tuple(counted)


def _wrap(model: Model, top: Fields, text: Fields, wrapper: Wrapper) -> Model:
    counted = _towers(top, wrapper, model.hidden)
    draft, root = model.draft, wrapper.names.root
    if draft and draft.prefix.startswith("model."):
        draft = replace(draft, prefix=root + draft.prefix.removeprefix("model."))
    tied = top.flag("tie_word_embeddings", model.tied)  # as in vLLM, the wrapper's word comes first
    return replace(model, names=wrapper.names, towers=counted, tied=tied, draft=draft)


def _served_dtype(top: Fields, text: Fields) -> str:
    keys = ("dtype", "torch_dtype")
    stored = common.dtype(top, keys) or common.dtype(text, keys)
    if stored in ("bf16", "fp16"):
        return stored
    says = "says float32" if stored else "gives no dtype"
    top.note(f"The config {says}; it is planned in bf16, as vLLM serves it.")
    return "bf16"
