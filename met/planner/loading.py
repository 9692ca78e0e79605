"""A checkpoint as an engine loads it: its type, context, encoders and draft head."""

from operator import attrgetter
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from met.checkpoint import parts
from met.checkpoint.model import Model, Tower
from met.circuit.build import has_experts, mixers
from met.circuit.overrides import with_weights
from met.engines.catalog import Catalog
from met.engines.defaults import EngineDefaults
from met.engines.settings import MAX_TOKENS, SETTINGS, Settings, parse_json_setting
from met.errors import MetError, suggest

Tokens = Annotated[int, Meta(gt=0, le=MAX_TOKENS)]
_DTYPES = parts.DTYPES | {name: name for name in parts.DTYPES.values()}
_USUAL_ITEMS = 999  # vLLM allows this many of each modality, unless it is told otherwise.
_MODALITIES = {"vision": ("image", "video"), "audio": ("audio",)}
# The settings that `as_loaded` reads.
LOADING_SETTINGS = attrgetter(
    *("dtype", "quantization", "hf_overrides", "disable_sliding_window", "mamba_ssm_cache_dtype"),
    *("language_model_only", "limit_mm_per_prompt", "mm_encoder_tp_mode"),
    *("draft_method", "draft_model", "runner", "convert"),
)


class _Scaling(Struct, frozen=True):
    rope_type: str = ""
    type: str = ""  # This is the older name of `rope_type`.
    factor: Annotated[float, Meta(gt=0, le=1e6)] = 1.0
    original_max_position_embeddings: Tokens | None = None


class Overrides(Struct, frozen=True):
    """The keys of `--hf-overrides` that met follows."""

    max_position_embeddings: Tokens | None = None
    rope_parameters: _Scaling | None = None
    rope_scaling: _Scaling | None = None
    text_config: "Overrides | None" = None

    @property
    def scaling(self) -> _Scaling | None:
        return self.rope_parameters or self.rope_scaling


def as_loaded(model: Model, settings: Settings, catalog: Catalog) -> Model:
    server = catalog.server
    weights, activations = server.online_methods.get(settings.quantization or "", ("", ""))
    if weights and not model.stored and (has_experts(model) or "experts=" not in weights):
        model = replace(with_weights(model, weights, activations), notes=model.notes)
    if settings.mamba_ssm_cache_dtype != "auto":
        model = _with_states(model, choose(settings, "mamba_ssm_cache_dtype", _DTYPES))
    towers = [tower for tower in model.towers if takes(settings, tower.name)]
    if settings.mm_encoder_tp_mode == "data":
        towers = list(map(_unsplit, towers))
    uses_head = not (settings.draft_model or draft_method(settings).startswith(("ngram", "suffix")))
    return replace(
        model,
        dtype=_dtype(model, settings, catalog),
        max_tokens=_context_tokens(model, settings, server),
        unstretched_tokens=0 if _overrides(settings).scaling else model.unstretched_tokens,
        towers=tuple(towers),
        draft=model.draft if uses_head else None,
        pooling=pools(settings, model),
        tied=model.tied or pools(settings, model),  # Such a server builds no output head.
    )


def choose(settings: Settings, name: str, choices: dict[str, str]) -> str:
    """What a setting's value stands for."""
    if (value := getattr(settings, name).strip().lower().partition("/")[0]) not in choices:
        fix = suggest(value, ("auto", *choices))
        raise MetError(
            f"is {value!r}, which is not a known type", field=SETTINGS[name].flag, fix=fix
        )
    return choices[value]


def draft_method(settings: Settings) -> str:
    """As in vLLM, a drafter's name may give the method. Families have older names for `mtp`."""
    name = (settings.draft_model or "").lower()
    named = (method for method in ("eagle3", "eagle", "dflash", "ngram") if method in name)
    method = (settings.draft_method or next(named, "draft_model" if name else "mtp")).lower()
    return "mtp" if method.endswith("mtp") else method


def pools(settings: Settings, model: Model) -> bool:
    """Whether the server returns vectors or scores in place of text."""
    if settings.runner != "auto":
        return settings.runner == "pooling"
    return model.pooling or settings.convert not in ("auto", "none")


def takes(settings: Settings, tower: str) -> bool:
    """An encoder is left out if a prompt may hold nothing for it to read."""
    return any(most_items(settings, modality) for modality in _MODALITIES.get(tower, ("image",)))


def most_items(settings: Settings, modality: str) -> int:
    """How many images, videos or sounds a prompt may hold."""
    text = settings.limit_mm_per_prompt or "{}"
    limits = parse_json_setting(text, dict[str, int | dict[str, int]], "--limit-mm-per-prompt")
    limit = 0 if settings.language_model_only else limits.get(modality, _USUAL_ITEMS)
    return limit.get("count", _USUAL_ITEMS) if isinstance(limit, dict) else limit


def unread_overrides(settings: Settings) -> list[str]:
    table = parse_json_setting(settings.hf_overrides or "{}", dict[str, Any], "--hf-overrides")
    keys = (*table, *(table.get("text_config") or ()))
    return [key for key in keys if key not in Overrides.__struct_fields__]


def _overrides(settings: Settings) -> Overrides:
    keys = parse_json_setting(settings.hf_overrides or "{}", Overrides, "--hf-overrides")
    return keys.text_config or keys


def _dtype(model: Model, settings: Settings, catalog: Catalog) -> str:
    if settings.dtype.lower() != "auto":
        return choose(settings, "dtype", _DTYPES)
    if model.dtype != "bf16" or "bf16" in catalog.device.peak_tflops:
        return model.dtype
    return "fp32" if model.overflows_fp16 else "fp16"


def _context_tokens(model: Model, settings: Settings, server: EngineDefaults) -> int:
    """The longest context that the engine grants, as in vLLM's `_get_and_verify_max_len`."""
    keys = _overrides(settings)
    stated = keys.max_position_embeddings or model.stated_tokens or model.max_tokens
    if settings.disable_sliding_window:
        stated = min([stated, *filter(None, (getattr(one, "window", 0) for one in mixers(model)))])
    ropes = (rope for one in mixers(model) if (rope := getattr(one, "rope", None)))
    if given := keys.scaling:
        kind, factor = given.rope_type or given.type, given.factor
        original = given.original_max_position_embeddings
    elif own := next((rope for rope in ropes if rope.kind != "default"), None):
        kind, factor, original = own.kind, own.factor, own.original_tokens
    else:
        kind, factor, original = "default", 1, None
    states_all = kind in ("su", "longrope", "llama3") or (
        kind == "yarn" and not server.yarn_stretches
    )
    if states_all or model.model_type in server.unstretched_types:
        return stated
    if keys == Overrides() and not settings.disable_sliding_window:
        return model.max_tokens
    return min(max(int(((kind == "yarn" and original) or stated) * factor), 1), MAX_TOKENS)


def _unsplit(tower: Tower) -> Tower:
    whole = tower.split_parameters + tower.whole_parameters
    return replace(tower, split_parameters=0, whole_parameters=whole)


def _with_states(model: Model, state_format: str) -> Model:
    def changed(one: parts.Sublayer) -> parts.Sublayer:
        if not isinstance(one.mixer, parts.GatedDelta | parts.Mamba2):
            return one
        return replace(one, mixer=replace(one.mixer, state_format=state_format))

    groups = (replace(one, sublayers=tuple(map(changed, one.sublayers))) for one in model.groups)
    return replace(model, groups=tuple(groups))
