"""AWQ, GPTQ and bitsandbytes: packed weights, 16-bit arithmetic."""

from met.checkpoint.dialects import names
from met.checkpoint.dialects.declared import UNQUANTISED, Declared, agreed
from met.checkpoint.fields import Fields
from met.checkpoint.model import Module
from met.formats import Scheme


def _integer_format(q: Fields, base: Fields | None = None) -> str:
    bit_keys, group_keys = ("bits", "w_bit"), ("group_size", "q_group_size")
    bits = (q if base is None or q.has(bit_keys) else base).size(bit_keys)
    grouped = q if base is None or q.has(group_keys) else base
    if bits not in (2, 3, 4, 8):
        raise q.error("bits", f"is {bits}", "met plans 2, 3, 4 and 8 bits")
    if grouped.raw(group_keys) == -1:
        return f"int{bits}/channel"
    return f"int{bits}/g{grouped.size(group_keys, most=1 << 16)}"


def read_awq(q: Fields, text: Fields) -> Declared:
    scheme = Scheme(_integer_format(q), UNQUANTISED, "awq", zero_points=q.flag("zero_point", True))
    key, head = "modules_to_not_convert", q.flag("lm_head")
    skipped = names.containing(q, key, names.listed(q, key))

    def scheme_of(module: Module) -> Scheme | None:
        if skipped(module.name) or (module.role == "head" and not head):
            return None
        if module.role == "experts":
            return scheme
        return agreed(q, module, lambda part: None if skipped(part) else scheme)

    return Declared(scheme_of)


def read_gptq(q: Fields, text: Fields) -> Declared:
    def scheme(own: Fields) -> Scheme:
        weight = _integer_format(own, q)
        # With one group there is no order to keep, and vLLM drops the flag.
        reordered = own.flag("desc_act", q.flag("desc_act")) and not weight.endswith("channel")
        symmetric = own.flag("sym", q.flag("sym", True))
        return Scheme(weight, UNQUANTISED, "gptq", zero_points=not symmetric, act_order=reordered)

    dynamic, usual, head = q.child("dynamic"), scheme(q), q.flag("lm_head")
    rules = list(dynamic.table)
    names.check_list(q, "dynamic", rules)
    rule_of = names.first_match(
        q, "dynamic", ["re:" + rule.removeprefix("-:").removeprefix("+:") for rule in rules]
    )
    overrides = [
        None if rule.startswith("-:") else scheme(dynamic.wrap(rule, dynamic.table[rule] or {}))
        for rule in rules
    ]
    key = "modules_in_block_to_quantize"
    rows = q.items(key, list, str, most=names.MAX_PATTERNS)
    listed = [str(name) for row in rows for name in ([row] if isinstance(row, str) else row)]
    names.check_list(q, key, listed)
    allowed = names.containing(q, key, listed)

    def scheme_of(module: Module) -> Scheme | None:
        if module.role == "head" and not head:
            return None
        fused_rule = rule_of(module.name)

        def of_part(part: str) -> Scheme | None:
            # vLLM does not hold routed experts against the list.
            if listed and module.role != "experts" and not allowed(part):
                return None
            rule = rule_of(part) if fused_rule is None else fused_rule
            return usual if rule is None else overrides[rule]

        return agreed(q, module, of_part)

    return Declared(scheme_of)


def read_bitsandbytes(q: Fields, text: Fields) -> Declared:
    eight = q.flag(("load_in_8bit", "_load_in_8bit"))
    if not eight and q.text("bnb_4bit_quant_type", "fp4") != "nf4":
        q.note("bitsandbytes FP4 is shown as nf4: the two have one size and one kernel.")
    scheme = Scheme("int8/channel" if eight else "nf4/g64", UNQUANTISED, "bitsandbytes")
    skips = {names.bare(name) for name in names.listed(q, "llm_int8_skip_modules")}

    def of_part(part: str) -> Scheme | None:
        # An entry names one component of a module's path, or the path up to any component.
        pieces = names.bare(part).split(".")
        paths = {".".join(pieces[: end + 1]) for end in range(len(pieces))}
        return None if skips & {*pieces, *paths} else scheme

    def scheme_of(module: Module) -> Scheme | None:
        if module.role == "experts":  # vLLM does not hold them against the list
            return scheme
        if module.role == "head" or of_part(module.name) is None:
            return None
        return agreed(q, module, of_part)

    return Declared(scheme_of)
