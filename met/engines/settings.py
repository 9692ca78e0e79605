"""One server's flags, each declared once, with which of them were given and where.

A field that vLLM has keeps vLLM's meaning, and None stands for the engine's own default. The
command-line options, the ranges, the keys of an instance and a benchmark's metadata all derive
from `Settings`. Its field names are stored in teams' trees, so they may not change.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args

from msgspec import DecodeError, Struct, json, structs

from met.errors import MetError

T = TypeVar("T")
MAX_GPUS = 4096
MAX_TOKENS = 1 << 25
MAX_DRAFT_TOKENS = 64
AUTO_LEN = -1  # As `max_model_len`, this asks for the longest context that fits.
_COUNT = re.compile(r"(\d{1,15}(?:\.\d{1,6})?)([kKmMgGtT]?)")
# As in vLLM, a small letter is decimal and a capital is binary.
_UNITS = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
_UNITS |= {"g": 1000**3, "G": 1024**3, "t": 1000**4, "T": 1024**4}
TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Declared(Struct, frozen=True):
    """What a field of `Settings` says about itself, beside its type and its default."""

    help: str
    alias: str = ""  # vLLM's own flag, where it differs from the field's name.
    within: tuple[float, float] | None = None
    metavar: str | None = None
    for_engine: bool = True  # A setting that only steers met has no place in a launch line.


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    engine: Annotated[
        str, Declared("The engine, as NAME or NAME@VERSION.", metavar="NAME", for_engine=False)
    ] = "vllm"
    precision: Annotated[
        Literal["declared", "recipe"],
        Declared("Use the checkpoint's own formats, or the tree's recipe.", for_engine=False),
    ] = "declared"
    weights: Annotated[
        str | None,
        Declared(
            "Plan as if the weights had another format, such as fp8 or experts=nvfp4.",
            metavar="FORMAT",
            for_engine=False,
        ),
    ] = None
    tp: Annotated[
        int, Declared("How many GPUs share each layer.", "--tensor-parallel-size", (1, MAX_GPUS))
    ] = 1
    pp: Annotated[
        int, Declared("The number of pipeline stages.", "--pipeline-parallel-size", (1, MAX_GPUS))
    ] = 1
    dp: Annotated[
        int, Declared("The number of data-parallel ranks.", "--data-parallel-size", (1, MAX_GPUS))
    ] = 1
    expert_parallel: Annotated[
        bool, Declared("Keep each expert whole on one GPU.", "--enable-expert-parallel")
    ] = False
    kv_dtype: Annotated[
        str,
        Declared(
            "The cache's type, such as auto, bf16 or fp8.", "--kv-cache-dtype", metavar="TYPE"
        ),
    ] = "auto"
    gpu_memory_utilization: Annotated[
        float | None, Declared("The share of GPU memory to use.", within=(0.001, 1))
    ] = None
    max_model_len: Annotated[
        int | None,
        Declared("The longest request in tokens; 32k, 32K and auto work.", within=(1, MAX_TOKENS)),
    ] = None
    max_num_seqs: Annotated[
        int | None, Declared("The most sequences in one step.", within=(1, 1 << 20))
    ] = None
    max_num_batched_tokens: Annotated[
        int | None, Declared("The most tokens in one step.", within=(1, MAX_TOKENS))
    ] = None
    offload_gib: Annotated[
        float, Declared("GiB of weights to keep on the host.", "--cpu-offload-gb", (0, 1 << 20))
    ] = 0
    linear_backend: Annotated[
        str | None, Declared("Force the kernel of linear layers.", metavar="K")
    ] = None
    moe_backend: Annotated[str | None, Declared("Force the experts' kernel.", metavar="K")] = None
    attention_backend: Annotated[
        str | None, Declared("Force the attention kernel.", metavar="K")
    ] = None
    enforce_eager: Annotated[bool, Declared("Capture no CUDA graphs.")] = False
    # Above 0, the draft head is loaded and has its own cache.
    draft_tokens: Annotated[
        int,
        Declared("Tokens to speculate a step.", "--spec-tokens", (0, MAX_DRAFT_TOKENS)),
    ] = 0
    draft_method: Annotated[
        str | None, Declared("How to draft, such as mtp, eagle3 or ngram.", "--spec-method")
    ] = None
    draft_model: Annotated[
        str | None, Declared("The checkpoint of a separate drafter.", "--spec-model")
    ] = None
    dcp: Annotated[
        int,
        Declared(
            "How many GPUs share each request's cache.",
            "--decode-context-parallel-size",
            (1, MAX_GPUS),
        ),
    ] = 1
    dtype: Annotated[str, Declared("The activations' type, such as bfloat16.")] = "auto"
    quantization: Annotated[
        str | None, Declared("The checkpoint's method, or one to apply as it loads.")
    ] = None
    hf_overrides: Annotated[
        str | None, Declared("Keys that replace the config's, such as RoPE's.", metavar="JSON")
    ] = None
    allow_long_max_model_len: Annotated[bool, Declared("Allow a context past the model's.")] = False
    # A launch line that lacks the flag gives False. With None, met adds the flag where needed.
    trust_remote_code: Annotated[bool | None, Declared("Run the checkpoint's own code.")] = None
    runner: Annotated[str, Declared("Use `pooling` to embed or to score.")] = "auto"
    convert: Annotated[str, Declared("Adapt the model to `embed` or `classify`.")] = "auto"
    kv_cache_memory_bytes: Annotated[
        int | None, Declared("The cache's size on each GPU, such as 8G.", within=(1, 1 << 50))
    ] = None
    num_gpu_blocks_override: Annotated[
        int | None, Declared("The cache's size in blocks.", within=(1, 1 << 40))
    ] = None
    block_size: Annotated[
        int | None, Declared("The tokens in a block of the cache.", within=(1, 1 << 20))
    ] = None
    enable_prefix_caching: Annotated[bool | None, Declared("Reuse cached prefixes.")] = None
    enable_chunked_prefill: Annotated[bool | None, Declared("Split prompts over steps.")] = None
    async_scheduling: Annotated[bool | None, Declared("Schedule during the last step.")] = None
    disable_sliding_window: Annotated[bool, Declared("Cap the context at the window.")] = False
    disable_hybrid_kv_cache_manager: Annotated[
        bool | None, Declared("Keep every token in layers that have a window.")
    ] = None
    mamba_cache_mode: Annotated[
        str | None, Declared("Which recurrent states to keep: none, align or all.")
    ] = None
    mamba_ssm_cache_dtype: Annotated[str, Declared("The recurrent states' type.")] = "auto"
    enable_lora: Annotated[bool, Declared("Keep slots for LoRA adapters.")] = False
    max_loras: Annotated[int | None, Declared("The LoRA slots.", within=(1, 1 << 16))] = None
    max_lora_rank: Annotated[int | None, Declared("Each slot's rank.", within=(1, 1 << 16))] = None
    language_model_only: Annotated[bool, Declared("Load no vision or audio encoder.")] = False
    limit_mm_per_prompt: Annotated[
        str | None, Declared("The most images, videos and sounds in a prompt.", metavar="JSON")
    ] = None
    mm_encoder_tp_mode: Annotated[
        str, Declared("Use `data` to keep the whole encoder on every GPU.")
    ] = "weights"
    skip_mm_profiling: Annotated[bool, Declared("Keep no memory for running the encoder.")] = False
    max_cudagraph_capture_size: Annotated[
        int | None, Declared("The most rows in a captured graph.", within=(0, MAX_TOKENS))
    ] = None
    cudagraph_mode: Annotated[
        str | None, Declared("Which graphs to capture, such as PIECEWISE or NONE.")
    ] = None
    performance_mode: Annotated[str, Declared("One of balanced, interactivity and throughput.")] = (
        "balanced"
    )
    aiter: Annotated[bool | None, Declared("Use AMD's AITER kernels.")] = None
    sources: tuple[tuple[str, str], ...] = ()  # Each given field, with where it was given.

    def __post_init__(self) -> None:
        for name, least, most in _RANGES:
            if (name, value := getattr(self, name)) != ("max_model_len", AUTO_LEN):
                check_range(name, value, least, most)

    def changed(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        values = {name: getattr(self, name) for name in SETTINGS}
        return {name: value for name, value in values.items() if value != SETTINGS[name].default}

    def given(self) -> dict[str, Any]:
        """The fields that someone chose, even if they chose the default."""
        return self.changed() | {name: getattr(self, name) for name, _ in self.sources}

    def joined(self, values: Mapping[str, Any], source: str) -> "Settings":
        """These settings and some from `source`, which may not contradict what was given."""
        for name, mine in self.given().items():
            if values.get(name, mine) != mine:
                cause = f"is {mine}, but {source} says {values[name]}"
                raise MetError(cause, field=SETTINGS[name].flag, fix="give it only once")
        sources = dict.fromkeys(values, source) | dict(self.sources)
        try:
            return Settings(**(self.changed() | dict(values)), sources=tuple(sources.items()))
        except MetError as error:
            raise error.at(field=SETTINGS[str(error.field)].flag) from None

    def backend(self, op: str) -> str | None:
        """The backend flag that may govern an op. The catalog knows which ops heed it."""
        forced = {"linear": self.linear_backend, "moe": self.moe_backend}
        return forced.get(op, self.attention_backend)


class Setting(Struct, frozen=True):
    """One field of `Settings`, for the code that derives something from all of them."""

    flag: str
    hint: Any  # The field's type as it is written.
    kind: type  # One of bool, int, float and str.
    default: Any
    declared: Declared


def _describe(field: structs.FieldInfo) -> Setting:
    hint, declared = get_args(field.type)
    kinds = (kind for kind in (bool, int, float) if kind in (hint, *get_args(hint)))
    flag = f"--{field.name.replace('_', '-')}"
    return Setting(flag, hint, next(kinds, str), field.default, declared)


SETTINGS = {
    field.name: _describe(field) for field in structs.fields(Settings) if field.name != "sources"
}
_RANGES = [(name, *one.declared.within) for name, one in SETTINGS.items() if one.declared.within]


def parse_setting(name: str, text: str) -> Any:
    """Read one field's value from text. Raises `ValueError` with the reason."""
    kind = SETTINGS[name].kind
    if name == "max_model_len" and text.strip().lower() in ("auto", "-1"):
        return AUTO_LEN
    if kind is int:
        return parse_count(text)
    try:
        return TRUTHS[text.strip().lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        wanted = "true or false" if kind is bool else "a number"
        raise ValueError(f"{text!r} is not {wanted}") from None


def parse_json_setting(text: str, kind: type[T], flag: str) -> T:
    try:
        return json.decode(text, type=kind)
    except (DecodeError, RecursionError) as error:
        fix = "give a JSON object in single quotes, as the engine takes it"
        raise MetError(f"cannot be read ({error})", field=flag, fix=fix) from None


def format_setting(value: Any) -> str:
    """Write a value so that `parse_setting` reads it back."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def parse_count(text: str) -> int:
    match = _COUNT.fullmatch(text.strip().replace("_", ""))
    count = float(match[1]) * _UNITS[match[2]] if match else None
    if count is None or abs(count - round(count)) > 1e-6:
        raise ValueError(f"{text!r} is not a count such as 4096, 32k (32,000) or 32K (32,768)")
    return round(count)


def check_range(field: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise MetError(f"is {value}", field=field, fix=f"give a value from {least:,} to {most:,}")


def check_positive(field: str, value: float | None) -> None:
    if value is not None and not 0 < value <= 1e15:
        raise MetError(f"is {value}", field=field, fix="give a number above 0")
