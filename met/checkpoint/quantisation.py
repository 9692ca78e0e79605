"""Find a checkpoint's quantisation config, in vLLM's order, and hand it to its dialect."""

from collections.abc import Callable

from met.checkpoint.dialects import compressed_tensors, fp8, modelopt, weight_only
from met.checkpoint.dialects.declared import Declared, kv_format
from met.checkpoint.fields import Fields

_READERS: dict[str, Callable[[Fields, Fields], Declared]] = {
    "fp8": fp8.read,
    "mxfp4": fp8.read_mxfp4,
    "compressed-tensors": compressed_tensors.read,
    "compressed_tensors": compressed_tensors.read,
    "modelopt": modelopt.read,
    "modelopt_fp4": modelopt.read,
    "modelopt_mixed": modelopt.read,
    "awq": weight_only.read_awq,
    "gptq": weight_only.read_gptq,
    "bitsandbytes": weight_only.read_bitsandbytes,
}


def read_quantisation(top: Fields, text: Fields, side_file: Fields | None) -> Declared | None:
    """`side_file` is `hf_quant_config.json`, which counts only if the config declares nothing."""
    places = (
        (top, "quantization_config"),
        (text, "quantization_config"),
        (top, "compression_config"),
    )
    q = next((owner.child(key) for owner, key in places if owner.child(key).table), None)
    if q is None:
        return modelopt.read(side_file, text) if side_file else None
    method = q.text("quant_method", among=_READERS)
    if not method and not q.has(("quant_algo", "quantization")):
        raise q.error("quant_method", "is missing")
    declared = _READERS[method or "modelopt"](q, text)
    if side_file and not declared.kv_format and kv_format(side_file.child("quantization")):
        top.note(
            "hf_quant_config.json asks for a quantised cache, but vLLM reads config.json first, "
            "which does not; pass --kv-dtype fp8 to get one."
        )
    return declared
