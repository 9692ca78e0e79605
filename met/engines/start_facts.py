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
    "kv_format": str,
    "model_tokens": int,  # The longest context that the engine grants the model.
    "hybrid": bool,  # Some layers keep a recurrent state.
    "multimodal": bool,  # The checkpoint has an encoder.
}
START_FACTS = {name: (kind, name) for name, kind in _KINDS.items()} | DEVICE_FACTS
