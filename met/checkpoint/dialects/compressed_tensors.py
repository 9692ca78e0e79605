"""compressed-tensors: groups of targets, each with a weight and an activation scheme."""

from met.checkpoint.dialects import names
from met.checkpoint.dialects.declared import UNQUANTISED, Declared, agreed, kv_format
from met.checkpoint.fields import Fields
from met.checkpoint.model import Module, Role
from met.formats import Scheme

_STRATEGIES = ("tensor", "channel", "token", "group", "tensor_group", "block")
# The classes that a target can name. The output head is no `Linear` in vLLM.
_CLASSES: dict[Role, tuple[str, ...]] = {
    "dense": ("Linear",),
    "gates": ("Linear",),
    "experts": ("RoutedExperts", "Linear"),
    "head": ("ParallelLMHead",),
}
_USUAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# (type, bits, group size or 0 for any other) to the element type.
_ELEMENTS = {
    ("float", 8, 0): "fp8",
    ("float", 8, 32): "mxfp8",
    ("float", 4, 16): "nvfp4",
    ("float", 4, 32): "mxfp4",
    ("int", 8, 0): "int8",
    ("int", 4, 0): "int4",
}


def read(q: Fields, text: Fields) -> Declared:
    if q.child("sparsity_config").text("format", "dense") != "dense":
        cause = "2:4 sparse weights are not planned"
        raise q.error("sparsity_config", cause, "give a dense checkpoint")
    schemes = _targets(q)
    if not schemes and not kv_format(q):
        raise q.error("config_groups", "is missing, or quantises no weights")
    ignore, in_order = names.listed(q, "ignore"), list(schemes.values())
    fused_ignored = {names.bare(name) for name in ignore}
    ignored = names.first_match(q, "ignore", ignore)
    target = names.first_match(q, "config_groups", list(schemes))
    by_class = {
        role: next((schemes[name] for name in classes if name in schemes), None)
        for role, classes in _CLASSES.items()
    }

    def named(name: str) -> Scheme | None:
        index = target(name)
        return None if index is None else in_order[index]

    def scheme_of(module: Module) -> Scheme | None:
        if names.bare(module.name) in fused_ignored:
            return None
        routed, by_type = module.role == "experts", by_class[module.role]
        fused = None if routed else named(module.name)

        def of_part(part: str) -> Scheme | None:
            spellings = dict.fromkeys((part, _as_vllm_asks(part) if routed else part))
            if any(ignored(name) is not None for name in spellings):
                return None
            return fused or next(filter(None, map(named, spellings)), by_type)

        scheme = agreed(q, module, of_part)
        if scheme and by_type and not (fused or routed) and scheme != by_type:
            q.note(
                f"Targets name the parts of {module.name.rpartition('.')[2]}, but vLLM 0.24 gives "
                "a fused layer the scheme of `Linear` first, and may fail to load it."
            )
        return scheme

    if kv_format(q) and text.has("kv_lora_rank"):
        q.note("vLLM ignores kv_cache_scheme for latent attention; pass --kv-dtype fp8 for it.")
        return Declared(scheme_of)
    return Declared(scheme_of, kv_format(q))


def _targets(q: Fields) -> dict[str, Scheme]:
    """Read each target's scheme. If two groups list a target, the later scheme wins."""
    groups = q.child("config_groups")
    schemes: dict[str, Scheme] = {}
    for key, table in groups.table.items():
        group = groups.wrap(key, table)
        if not group.has("targets"):
            raise group.error("targets", "is missing")
        if group.has("weights"):
            schemes |= dict.fromkeys(names.listed(group, "targets"), _scheme(group))
    if "Embedding" in schemes:
        q.note("The config quantises the embedding, which the circuit counts unquantised.")
    return schemes


def _as_vllm_asks(expert_part: str) -> str:
    """vLLM asks about experts by the usual names, whatever the checkpoint calls them."""
    parent, _, name = expert_part.rpartition(".")
    return f"{parent}.{_USUAL_NAMES.get(name, name)}"


def _scheme(group: Fields) -> Scheme:
    weights, inputs = group.child("weights"), group.child("input_activations")
    if not weights.table:
        raise group.error("weights", "is empty")
    dynamic = inputs.raw("dynamic") == "local" or inputs.flag("dynamic")
    return Scheme(
        weight=_format(weights),
        activation=_format(inputs) if inputs.table else UNQUANTISED,
        dialect="compressed_tensors",
        static=bool(inputs.table) and not dynamic,
        zero_points=not weights.flag("symmetric", True),
        act_order=weights.raw("actorder") in (True, "group", "dynamic"),
    )


def _format(q: Fields) -> str:
    kind, bits = q.text("type", "int", among=("int", "float")), q.size("num_bits")
    size = 0 if q.raw("group_size") == -1 else q.count("group_size", most=1 << 16)
    element = _ELEMENTS.get((kind, bits, size)) or _ELEMENTS.get((kind, bits, 0))
    if element is None:
        known = "it plans FP8, INT8, INT4, NVFP4, MXFP4 and MXFP8"
        raise q.error("num_bits", f"{bits}-bit {kind} in groups of {size} is not planned", known)
    strategy = q.text("strategy", "group" if size else "tensor", among=_STRATEGIES)
    if strategy == "block":
        strategy = f"block{square_block(q, 'block_structure')}"
    elif strategy.endswith("group"):
        if q.raw("group_size") != -1 and not size:
            raise q.error("group_size", "is missing")
        strategy = f"g{size}" if size else "channel"
    if element not in ("fp8", "int8", "int4") and strategy != f"g{size}":
        raise q.error("strategy", f"is {strategy}, but {element} has a scale for each group")
    return f"{element}/{strategy}"


def square_block(q: Fields, key: str) -> int:
    sides = q.items(key, int)
    if len(sides) != 2 or sides[0] != sides[1]:
        fix = "met plans blocks like [128, 128]"
        raise q.error(key, f"is {sides[:4]}, not a square block", fix)
    return q.whole_number(key, sides[0], 1, 1 << 16)
