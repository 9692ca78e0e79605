"""compressed-tensors: groups of targets, each with a weight and an activation scheme."""

from met.checkpoint.dialects import names
from met.checkpoint.dialects.declared import UNQUANTISED, Declared, agreed, kv_format
from met.checkpoint.fields import Fields
from met.checkpoint.model import Module
from met.formats import Scheme

_STRATEGIES = ("tensor", "channel", "token", "group", "tensor_group", "block")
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
        raise q.error(
            "sparsity_config", "2:4 sparse weights are not planned", "give a dense checkpoint"
        )
    groups, ignored = q.child("config_groups"), _matcher(q, "ignore")
    if not groups.table and not kv_format(q):
        raise q.error("config_groups", "is missing")
    by_name, by_class = [], []
    for key in groups.table:
        group = groups.child(key)
        if not group.has("weights"):
            continue
        scheme = _scheme(group)
        by_name.append((_matcher(group, "targets"), scheme))
        if "Linear" in group.items("targets", str):
            by_class.append(scheme)

    def scheme_of(module: Module) -> Scheme | None:
        # The output head is not a `Linear` in vLLM, so only its name can target it.
        fallback = by_class[0] if by_class and module.role != "head" else None

        def of_part(part: str) -> Scheme | None:
            if ignored(part):
                return None
            return next((scheme for matches, scheme in by_name if matches(part)), fallback)

        return agreed(q, module, of_part)

    return Declared(scheme_of, kv_format(q))


def _matcher(q: Fields, key: str) -> names.Matcher:
    entries = names.listed(q, key)
    exact = names.exactly(entries)
    matched = names.regexes(q, key, [each[3:] for each in entries if each.startswith("re:")])
    return lambda name: exact(name) or matched(name)


def _scheme(group: Fields) -> Scheme:
    weights, inputs = group.child("weights"), group.child("input_activations")
    return Scheme(
        weight=_format(weights),
        activation=_format(inputs) if inputs.table else UNQUANTISED,
        dialect="compressed_tensors",
        static=bool(inputs.table) and not inputs.raw("dynamic"),
        zero_points=not weights.flag("symmetric", True),
        act_order=weights.raw("actorder") in (True, "group", "dynamic"),
    )


def _format(a: Fields) -> str:
    kind, bits = a.text("type", "int", among=("int", "float")), a.size("num_bits")
    size = 0 if a.raw("group_size") == -1 else a.count("group_size", most=1 << 16)
    element = _ELEMENTS.get((kind, bits, size)) or _ELEMENTS.get((kind, bits, 0))
    if element is None:
        known = "it plans FP8, INT8, INT4, NVFP4, MXFP4 and MXFP8"
        raise a.error("num_bits", f"{bits}-bit {kind} in groups of {size} is not planned", known)
    strategy = a.text("strategy", "group" if size else "tensor", among=_STRATEGIES)
    if strategy == "block":
        return f"{element}/block{square_block(a, 'block_structure')}"
    if strategy.endswith("group"):
        return f"{element}/g{a.size('group_size')}" if size else f"{element}/channel"
    return f"{element}/{strategy}"


def square_block(q: Fields, key: str) -> int:
    sides = q.items(key, int)
    if len(sides) != 2 or sides[0] != sides[1]:
        raise q.error(
            key, f"is {sides[:4]}, not a square block", "met plans blocks like [128, 128]"
        )
    return q.whole_number(key, sides[0], 1, 1 << 16)
