"""Schemes and queries that the catalog's tests share."""

from met.engines.query import Query
from met.formats import Scheme

CT = "compressed_tensors"
BF16 = Scheme("bf16", "bf16")
FP8_STATIC = Scheme("fp8/tensor", "fp8/tensor", "fp8", static=True)
FP8_MODELOPT = Scheme("fp8/tensor", "fp8/tensor", "modelopt", static=True)
FP8_CHANNEL = Scheme("fp8/channel", "fp8/token", CT)
FP8_BLOCK = Scheme("fp8/block128", "fp8/g128", "fp8")
NVFP4 = Scheme("nvfp4/g16", "nvfp4/g16", "modelopt")
NVFP4_CT = Scheme("nvfp4/g16", "nvfp4/g16", CT)
NVFP4_A16 = Scheme("nvfp4/g16", "bf16", "modelopt_mixed")
MXFP4_CT = Scheme("mxfp4/g32", "mxfp4/g32", CT)
MXFP4_GPT_OSS = Scheme("mxfp4/g32", "bf16", "mxfp4")
MXFP4_A8 = Scheme("mxfp4/g32", "mxfp8/g32", "fp8")
INT8 = Scheme("int8/channel", "int8/token", CT)
AWQ = Scheme("int4/g128", "fp16", "awq", zero_points=True)
GPTQ = Scheme("int4/g128", "fp16", "gptq")
W4A8 = Scheme("int4/g128", "fp8/token", CT)
NF4 = Scheme("nf4/g64", "bf16", "bitsandbytes")


def linear(scheme, **fields):
    return Query(**{"op": "linear", "scheme": scheme, "n": 4096, "k": 4096} | fields)


def moe(scheme, **fields):
    return linear(scheme, **{"op": "moe", "experts": 128, "topk": 8} | fields)


def attention(head_dim=128, **fields):
    return Query(**{"op": "attention", "heads": 32, "kv_heads": 8, "head_dim": head_dim} | fields)


def mla(**fields):
    shape = {"op": "mla", "heads": 128, "head_dim": 576, "nope_dim": 128, "v_head_dim": 128}
    return Query(**shape | fields)
