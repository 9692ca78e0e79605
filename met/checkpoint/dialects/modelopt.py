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


def read(outer: Fields, text: Fields) -> Declared:
    q = outer.child("quantization") if outer.has("quantization") else outer
    algorithm = q.text("quant_algo", among=(*ALGORITHMS, "mixed_precision"))
    if not algorithm:
        if kv_format(q):
            return Declared(lambda module: None, kv_format(q))
        raise q.error("quant_algo", "is missing")
    patterns = names.listed(q, ("exclude_modules", "ignore"))
    contains, wild = names.containing(patterns), names.globs(patterns)
    table = _table(q) if algorithm == "mixed_precision" else None
    if table is None and not patterns:
        q.note("The checkpoint excludes no module, so every linear layer is taken as quantised.")

    def of_part(part: str) -> Scheme | None:
        if table is None:
            return None if contains(part) or wild(part) else ALGORITHMS[algorithm]
        return table.get(_key(part))

    def scheme_of(module: Module) -> Scheme | None:
        if contains(module.name) or wild(module.name):
            return None
        return (table or {}).get(_key(module.name)) or agreed(q, module, of_part)

    return Declared(scheme_of, kv_format(q))


def _key(name: str) -> str:
    """All of a layer's routed experts share one entry."""
    head, found, _ = names.bare(name).partition(".experts.")
    return f"{head}.experts" if found else head


def _table(q: Fields) -> dict[str, Scheme]:
    layers = q.child("quantized_layers")
    if not layers.table:
        raise q.error("quantized_layers", "is missing, and MIXED_PRECISION needs it")
    table: dict[str, Scheme] = {}
    for name, entry in layers.table.items():
        if (key := _key(name)) not in table:
            algorithm = layers.wrap(name, entry).text("quant_algo", among=ALGORITHMS)
            if not algorithm:
                raise layers.error(f"{name}.quant_algo", "is missing")
            table[key] = replace(ALGORITHMS[algorithm], dialect="modelopt_mixed")
    return table
