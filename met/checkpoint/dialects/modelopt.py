"""NVIDIA ModelOpt: one algorithm with exclusions, or a table of them by module."""

from msgspec.structs import replace

from met.checkpoint.dialects import names
from met.checkpoint.dialects.declared import UNQUANTISED, Declared, agreed, kv_format
from met.checkpoint.fields import Fields
from met.checkpoint.model import Module
from met.formats import Scheme

ALGORITHMS = {
    "fp8": Scheme("fp8/tensor", "fp8/tensor", "modelopt", static=True),
    "fp8_per_channel_per_token": Scheme("fp8/channel", "fp8/token", "modelopt"),
    "fp8_pb_wo": Scheme("fp8/block128", "fp8/g128", "modelopt"),
    "nvfp4": Scheme("nvfp4/g16", "nvfp4/g16", "modelopt"),
    "w4a16_nvfp4": Scheme("nvfp4/g16", UNQUANTISED, "modelopt"),
    "mxfp8": Scheme("mxfp8/g32", "mxfp8/g32", "modelopt"),
}
_MIXED = "mixed_precision"


def settings(outer: Fields) -> Fields:
    """hf_quant_config.json nests its settings, and config.json does not."""
    return outer.child("quantization") if outer.has("quantization") else outer


def lacks_its_table(outer: Fields) -> bool:
    """Some exports keep `quantized_layers` only in the side file, where vLLM then looks."""
    q = settings(outer)
    return q.text("quant_algo").lower() == _MIXED and not q.has("quantized_layers")


def read(outer: Fields, text: Fields, usual: str = "") -> Declared:
    q = settings(outer)
    algorithm = q.text("quant_algo", usual, among=(*ALGORITHMS, _MIXED))
    if not algorithm:
        if kv_format(q):
            q.note("The checkpoint names no quant_algo, so only its cache is taken as quantised.")
            return Declared(lambda module: None, kv_format(q))
        raise q.error("quant_algo", "is missing")
    if "nvfp4" in algorithm and q.count("group_size", 16) != 16:
        raise q.error("group_size", "is not 16", "NVFP4 has one scale for each 16 values")
    keys = ("exclude_modules", "ignore", "ignored_layers")
    key = next(filter(q.has, keys), keys[0])
    patterns = names.listed(q, keys)
    excluded = _exclusions(q, key, patterns)
    table = _table(q) if algorithm == _MIXED else {}
    if not (table or patterns):
        q.note("The checkpoint excludes no module, so every linear layer is taken as quantised.")

    def scheme_of(module: Module) -> Scheme | None:
        if excluded(module.name):
            return None
        usual = _listed(q, table, module) if table else ALGORITHMS[algorithm]
        if usual is None or module.parts == (module.name,):
            return usual
        return agreed(q, module, lambda part: None if excluded(part) else usual)

    return Declared(scheme_of, kv_format(q))


def read_mxfp8(q: Fields, text: Fields) -> Declared:
    """`quant_method: mxfp8`, which vLLM loads as ModelOpt's."""
    return read(q, text, "mxfp8")


def _exclusions(q: Fields, key: str, patterns: list[str]) -> names.Matcher:
    # vLLM drops a last `*`, and then finds what is left anywhere in a name.
    stems = [pattern.removesuffix("*") or pattern for pattern in patterns]
    wild = [glob for glob, stem in zip(patterns, stems, strict=True) if set(stem) & set("*?[")]
    exact, contains = names.exactly(patterns), names.containing(q, key, stems)
    matches = names.globs(q, key, wild)
    return lambda name: exact(name) or contains(name) or matches(name)


def _listed(q: Fields, table: dict[str, Scheme], module: Module) -> Scheme | None:
    """A fused module takes its own entry, or that of whichever of its parts are listed."""
    name = names.bare(module.name)
    if name in table:
        return table[name]
    parts = [names.bare(part) for part in module.parts]
    if module.role == "experts":  # stacked experts may be listed as their parent's matrices
        parts = [part.replace(".experts.0.", ".") for part in parts]
    found = tuple(part for part in parts if part in table)
    return agreed(q, replace(module, parts=found), table.get) if found else None


def _table(q: Fields) -> dict[str, Scheme]:
    layers = q.child("quantized_layers")
    if not layers.table:
        raise q.error("quantized_layers", "is missing, and MIXED_PRECISION needs it")
    table: dict[str, Scheme] = {}
    # As in vLLM, the first of a layer's routed experts speaks for them all.
    firsts = {names.whole_experts(name): name for name in reversed(list(layers.table))}
    for module, name in firsts.items():
        algorithm = layers.wrap(name, layers.table[name]).text("quant_algo", among=ALGORITHMS)
        if not algorithm:
            raise layers.error(f"{name}.quant_algo", "is missing")
        table[names.bare(module)] = replace(ALGORITHMS[algorithm], dialect="modelopt_mixed")
    return table
