"""The facts that a `[[refusal]]` may test. planner/refusals.py gives their values."""

from met.engines.facts import DEVICE_FACTS
from met.engines.settings import SETTINGS

_KINDS: dict[str, type] = {
    # Every setting is a fact. One that is not given reads as 0, false or "".
    **{name: int if one.kind is float else one.kind for name, one in SETTINGS.items()},
    "given": str,  # The names of the settings that are not at their defaults.
    "turned_off": str,  # The names of those that are given as false.
    "utilization_permille": int,
    "model_type": str,
    "architecture": str,
    "op": str,  # Every kind of op in the model.
    "dialect": str,  # Every dialect of its quantised weights.
    "weight": str,  # Every format of them.
    "checkpoint_dialect": str,  # The dialects that the checkpoint itself stores, or "".
    "kv_format": str,
    "model_tokens": int,  # The longest context that the engine grants the model.
    "hybrid": bool,  # Some layers keep a recurrent state.
    "windowed": bool,  # Some layers attend to a sliding window.
    "multimodal": bool,  # An encoder is loaded.
    "pooling": bool,
    "overflows_fp16": bool,
    "vocab": int,
    "verified_tokens": int,  # The tokens of a step in which every sequence verifies its drafts.
    "draft_head": bool,  # The checkpoint's own MTP head is loaded.
    "drafter_vocab": int,  # This is 0 unless met has read a separate drafter's config.
    "state_mode": str,  # One of none, align and all.
    "block_tokens": int,
    "item_tokens": int,  # The largest image or video that a step must hold whole.
    "cache_per_weights_permille": int,
    "unbudgeted_mib": int,  # What the utilization leaves to other users of the memory.
}
START_FACTS = {name: (kind, name) for name, kind in _KINDS.items()} | DEVICE_FACTS
