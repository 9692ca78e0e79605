"""Configs of each family and dialect, with what transformers counts in them."""

import tomllib
from pathlib import Path

CASES = tomllib.loads(Path(__file__).with_name("families.toml").read_text())
# What transformers 5.27.1 builds beside the language model; test_oracle.py takes them again.
TOWERS = {
    "Qwen--Qwen3-VL-2B-Instruct": 406_957_056,
    "Qwen--Qwen3.5-35B-A3B": 446_571_248,
    "RedHatAI--Llama-4-Scout-17B-16E-Instruct-FP8-dynamic": 871_932_416,
    "google--gemma-3-27b-it": 423_060_336,
    "google--gemma-4-26B-A4B": 572_792_112,
    "google--gemma-4-E4B-it": 478_087_456,
    "moonshotai--Kimi-K2.5": 471_143_920,
    "nvidia--MiniMax-M3-NVFP4": 865_567_232,
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
MIXED = NVFP4 | {"quant_algo": "MIXED_PRECISION"}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = AWQ | {"quant_method": "gptq"}
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}


def config_of(case):
    return {key: value for key, value in CASES[case].items() if key != "counts"}


def tensors(*groups, ignore=()):
    """compressed-tensors, from pairs of targets and bits."""
    table = {
        str(index): {"targets": targets, "weights": {"num_bits": bits, "group_size": 128}}
        for index, (targets, bits) in enumerate(groups)
    }
    return {"quant_method": "compressed-tensors", "config_groups": table, "ignore": list(ignore)}


LINEAR = (["Linear"], 4)
