"""`quant_method: fp8`, by tensor or by block, FBGEMM's FP8, and gpt-oss's `mxfp4`."""

from met.checkpoint.dialects import modelopt, names
from met.checkpoint.dialects.compressed_tensors import square_block
from met.checkpoint.dialects.declared import UNQUANTISED, Declared, agreed
from met.checkpoint.fields import Fields
from met.checkpoint.model import Module
from met.formats import Scheme

_MXFP4 = Scheme("mxfp4/g32", UNQUANTISED, "mxfp4")


def read(q: Fields, text: Fields) -> Declared:
    static = q.text("activation_scheme", among=("static", "dynamic")) == "static"
    if q.has("weight_block_size"):
        side = square_block(q, "weight_block_size")
        dense = Scheme(f"fp8/block{side}", f"fp8/g{side}", "fp8")
    else:
        dense = Scheme("fp8/tensor", "fp8/tensor" if static else "fp8/token", "fp8", static)
    routed = _MXFP4 if q.text("store_dtype") == "mxfp4" else dense
    # DeepSeek-V4 stores its experts in four bits under this method, and keeps FP8 activations.
    if text.text("expert_dtype", among=("fp4", "fp8")) == "fp4":
        routed = Scheme(_MXFP4.weight, dense.activation, "fp8")
    if algorithm := q.text("moe_quant_algo", among=modelopt.ALGORITHMS):
        routed = modelopt.ALGORITHMS[algorithm]
    return _unless_ignored(q, dense, routed)


def read_fbgemm(q: Fields, text: Fields) -> Declared:
    q.note("FBGEMM's FP8 is planned as compressed-tensors', whose formats it shares.")
    scheme = Scheme("fp8/channel", "fp8/token", "compressed_tensors")
    return _unless_ignored(q, scheme, scheme)


def _unless_ignored(q: Fields, dense: Scheme, routed: Scheme) -> Declared:
    entries = names.listed(q, "ignored_layers") or names.listed(q, "modules_to_not_convert")
    ignored = names.exactly(entries)

    def scheme_of(module: Module) -> Scheme | None:
        if module.role == "head" or ignored(module.name):
            return None
        scheme = routed if module.role == "experts" else dense
        return agreed(q, module, lambda part: None if ignored(part) else scheme)

    return Declared(scheme_of)


def read_mxfp4(q: Fields, text: Fields) -> Declared:
    return Declared(lambda module: _MXFP4 if module.role == "experts" else None)
