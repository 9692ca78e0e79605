"""Find a checkpoint's quantisation config, in vLLM's order, and hand it to its dialect."""

from collections.abc import Callable

from met.checkpoint.dialects import compressed_tensors, fp8, modelopt, weight_only
from met.checkpoint.dialects.declared import Declared, kv_format
from met.checkpoint.fields import Fields

_READERS: dict[str, Callable[[Fields, Fields], Declared]] = {
    "fp8": fp8.read,
    "fbgemm_fp8": fp8.read_fbgemm,
    "mxfp4": fp8.read_mxfp4,
    "mxfp8": modelopt.read_mxfp8,
    "compressed-tensors": compressed_tensors.read,
    "compressed_tensors": compressed_tensors.read,
    "modelopt": modelopt.read,
    "modelopt_fp4": modelopt.read,
    "modelopt_mixed": modelopt.read,
    "modelopt_mxfp8": modelopt.read_mxfp8,
    "awq": weight_only.read_awq,
    "gptq": weight_only.read_gptq,
    "bitsandbytes": weight_only.read_bitsandbytes,
}


def read_quantisation(top: Fields, text: Fields, side_file: Fields | None) -> Declared | None:
    """`side_file` is `hf_quant_config.json`, which stands in for a missing top-level table."""
    own = top.child("quantization_config")
    if side_file and (not own.table or modelopt.lacks_its_table(own)):
        return modelopt.read(side_file, text)
    places = (own, text.child("quantization_config"), top.child("compression_config"))
    q = next((place for place in places if place.table), None)
    if top.child("quantization").has("bits"):
        fix = "give the checkpoint that it was converted from"
        raise top.error("quantization", "is MLX's, which GPU engines do not load", fix)
    if q is None:
        return None
    declared = _READERS[_method(q)](q, text)
    if side_file and not declared.kv_format and kv_format(modelopt.settings(side_file)):
        top.note(
            "hf_quant_config.json asks for a quantised cache, but vLLM reads config.json first, "
            "which does not; pass --kv-dtype fp8 to get one."
        )
    return declared


def _method(q: Fields) -> str:
    if method := q.text("quant_method", among=_READERS):
        return method
    if q.has(("quant_algo", "quantization")):
        return "modelopt"
    if q.flag("load_in_4bit") or q.flag("load_in_8bit"):  # saved before the method was named
        return "bitsandbytes"
    raise q.error("quant_method", "is missing")
