"""How a server is started. A field that vLLM has keeps vLLM's meaning; None is its default."""

import re
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from met.errors import MetError

MAX_GPUS = 4096
MAX_TOKENS = 1 << 25
MAX_DRAFT_TOKENS = 64
_RANGES: dict[str, tuple[float, float]] = {
    "tp": (1, MAX_GPUS),
    "pp": (1, MAX_GPUS),
    "dp": (1, MAX_GPUS),
    "max_model_len": (1, MAX_TOKENS),
    "max_num_seqs": (1, 1 << 20),
    "max_num_batched_tokens": (1, MAX_TOKENS),
    "gpu_memory_utilization": (0.001, 1),
    "offload_gib": (0, 1 << 20),
    "draft_tokens": (0, MAX_DRAFT_TOKENS),
}
_COUNT = re.compile(r"(\d{1,12}(?:\.\d{1,6})?)([kKmM]?)")
# As in vLLM: a small letter is decimal, a capital binary.
_UNITS = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    engine: str = "vllm"
    precision: Literal["declared", "recipe"] = "declared"
    weights: str | None = None
    tp: int = 1
    pp: int = 1
    dp: int = 1
    expert_parallel: bool = False
    kv_dtype: str = "auto"
    gpu_memory_utilization: float | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    offload_gib: float = 0
    linear_backend: str | None = None
    moe_backend: str | None = None
    attention_backend: str | None = None
    enforce_eager: bool = False
    draft_tokens: int = 0  # above 0, the draft head is loaded and has its cache

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            check_range(_flag(name), getattr(self, name), least, most)

    def changed(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        usual = asdict(Settings())
        return {name: getattr(self, name) for name in usual if getattr(self, name) != usual[name]}

    def joined(self, others: dict[str, Any], source: str) -> "Settings":
        """These settings and some from elsewhere, which may not contradict them."""
        for name, mine in self.changed().items():
            if others.get(name, mine) != mine:
                cause = f"is {mine}, but {source} says {others[name]}"
                raise MetError(cause, field=_flag(name), fix="give it only once")
        return replace(self, **others)

    def backend(self, op: str) -> str | None:
        """The backend flag that may govern an op; the catalog knows which ops heed it."""
        forced = {"linear": self.linear_backend, "moe": self.moe_backend}
        return forced.get(op, self.attention_backend)


def _flag(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def check_range(flag: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise MetError(f"is {value}", field=flag, fix=f"give a value from {least:,} to {most:,}")


def parse_count(text: str) -> int:
    match = _COUNT.fullmatch(text.strip().replace("_", ""))
    count = float(match[1]) * _UNITS[match[2]] if match else None
    if count is None or abs(count - round(count)) > 1e-6:
        raise ValueError(f"{text!r} is not a count such as 4096, 32k (32,000) or 32K (32,768)")
    return round(count)


def check_positive(flag: str, value: float | None) -> None:
    if value is not None and not 0 < value <= 1e15:
        raise MetError(f"is {value}", field=flag, fix="give a number above 0")
