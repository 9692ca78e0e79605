"""The facts that a rule may test, and their values for one device and one query."""

from typing import Annotated, get_args, get_origin

from msgspec import structs

from met.engines.query import Query
from met.formats import Dialect, Mode, Scheme, parse_format
from met.hardware.device import Device, DeviceClass

Value = bool | int | str
Facts = dict[str, Value | frozenset[str]]

# Fact: (its type, what a reason calls it).
DEVICE_FACTS: dict[str, tuple[type, str]] = {
    "vendor": (str, "vendor"),
    "class": (str, "class"),  # A class also counts as each of its ancestors.
    "arch": (str, "arch"),
    "instruction": (str, "instruction"),
    "capability": (int, "compute capability"),
    "fp8_encoding": (str, "FP8 encoding"),
    "device": (str, "device"),
    "memory_mib": (int, "memory in MiB"),
    "shared_memory": (bool, "memory shared with the CPU"),
    "linked": (bool, "a link between all of a node's GPUs"),
}
SCHEME_FACTS: dict[str, tuple[type, str]] = {
    "op": (str, "op"),
    "family": (str, "family"),
    "weight": (str, "weights"),
    "input": (str, "activations"),
    "dialect": (str, "dialect"),
    "static": (bool, "static activation scales"),
    "zero_points": (bool, "zero points"),
    "act_order": (bool, "act-order"),
}
_QUERY_FIELDS: dict[str, tuple[type, str]] = {
    field.name: (type(field.default), field.type.__metadata__[0])
    for field in structs.fields(Query)
    if get_origin(field.type) is Annotated
}
_DERIVED: dict[str, tuple[type, str]] = {
    "kv_format": (str, "cache type"),
    "routing": (str, "routing"),
    "k_in_groups": (bool, "K in whole scale groups"),
    "n_in_groups": (bool, "N in whole scale groups"),
    "uneven_heads": (bool, "key and value heads of different sizes"),
    "forced": (str, "the backend flag"),
    "fell_back": (bool, "a backend flag that has no kernel for the format"),
}
FACTS = DEVICE_FACTS | SCHEME_FACTS | _QUERY_FIELDS | _DERIVED
# These cache types have kernels of their own, so their element type does not describe them.
_SPECIAL_CACHES = (
    *("fp8_e5m2", "fp8_inc", "fp8_ds_mla", "nvfp4_ds_mla", "nvfp4_4over6", "mxfp4_mla"),
    *("int4_per_token_head", "int8_per_token_head", "fp8_per_token_head", "ultraquant_4bit"),
    *("turboquant_k8v4", "turboquant_4bit_nc", "turboquant_k3v4_nc", "turboquant_3bit_nc"),
    *("octave_k3v4", "octave_k3v3", "octave_k3v3_compact"),
)
# Where the values are few and fixed, a misspelt one is an error, not a rule that never fires.
CHOICES: dict[str, tuple[str, ...]] = {
    "op": (
        *("linear", "moe", "attention", "mla", "sparse_mla", "compressed_attention", "indexer"),
        *("gated_delta", "kda", "mamba2", "conv1d", "all_reduce", "all_gather", "all_to_all"),
        *("reduce_scatter", "send", "embedding", "norm", "rope", "activation", "add", "route"),
        *("quantise", "elementwise"),
    ),
    "mode": get_args(Mode),
    "dialect": get_args(Dialect),
    "dtype": ("bf16", "fp16", "fp32"),
    "aiter": ("", "on", "off"),
    "kv_format": ("bf16", "fp16", "fp32", "fp8", "nvfp4", *_SPECIAL_CACHES),
}


def device_facts(device: Device, device_class: DeviceClass) -> Facts:
    return {
        "vendor": device_class.vendor,
        "class": frozenset(device_class.chain),
        "arch": device_class.arch or "",
        "instruction": device_class.instructions,
        "capability": device_class.capability or 0,
        "fp8_encoding": device_class.fp8_encoding,
        "device": device.card,
        "memory_mib": device.memory_mib,
        "shared_memory": device.shared_memory,
        "linked": device.link_gb_per_s > 0 and (device.link_gpus or 8) > 2,
    }


def scheme_facts(op: str, scheme: Scheme | None) -> Facts:
    """An op with no scheme reads as unquantised."""
    scheme = scheme or Scheme("bf16", "bf16")
    return {
        "op": op,
        "weight": str(parse_format(scheme.weight)),
        "input": str(parse_format(scheme.activation)),
        "dialect": scheme.dialect,
        "static": scheme.static,
        "zero_points": scheme.zero_points,
        "act_order": scheme.act_order,
    }


def fields_behind(facts: set[str]) -> list[str]:
    """The fields of a query from which `query_facts` makes these facts."""
    derived = {
        "routing": ("scoring", "score_bias", "renormalise"),
        "k_in_groups": ("k",),
        "n_in_groups": ("n",),
        "uneven_heads": ("head_dim", "v_head_dim"),
        "kv_format": ("kv_format", "kv_dtype"),
    }
    own = facts & _QUERY_FIELDS.keys()
    return sorted({"dtype", *own, *(field for fact in facts for field in derived.get(fact, ()))})


def query_facts(query: Query, forced: str, fell_back: bool) -> Facts:
    facts: Facts = {name: getattr(query, name) for name in _QUERY_FIELDS}
    group = (parse_format(query.scheme.weight).size if query.scheme else 0) or 1
    special = query.kv_dtype in _SPECIAL_CACHES
    facts["kv_format"] = query.kv_dtype if special else query.kv_format or query.dtype
    steps = {query.scoring: True, "bias": query.score_bias, "renormalise": query.renormalise}
    facts["routing"] = "+".join(step for step, is_taken in steps.items() if is_taken)
    facts["k_in_groups"] = query.k % group == 0
    facts["n_in_groups"] = query.n % group == 0
    facts["uneven_heads"] = query.v_head_dim not in (0, query.head_dim)
    facts["forced"] = forced
    facts["fell_back"] = fell_back
    return facts
