"""Seeded random launches: a checkpoint of ../shared, a GPU and some flags. This needs no torch."""

import json
import random
import zlib
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

DEVICES_GIB = {
    "t4": 14,
    "l40s": 44,
    "a100-sxm-80": 79,
    "h100-sxm": 79,
    "b200": 178,
    "rtx-5090": 31,
}
# Each has its rough size in GiB, which only steers the draw toward layouts that may fit, and
# whether it has experts (e), an MTP head (m) or an encoder (v).
CHECKPOINTS = {
    "01-ai--Yi-34B": (64, ""),
    "MiniMaxAI--MiniMax-M2.5": (214, "e"),
    "Qwen--Qwen2.5-0.5B": (1, ""),
    "Qwen--Qwen2.5-7B-Instruct": (14, ""),
    "Qwen--Qwen2.5-VL-7B-Instruct": (15, "v"),
    "Qwen--Qwen3-0.6B": (1, ""),
    "Qwen--Qwen3-4B-AWQ": (3, ""),
    "Qwen--Qwen3-8B": (15, ""),
    "Qwen--Qwen3-30B-A3B": (57, "e"),
    "Qwen--Qwen3-30B-A3B-FP8": (29, "e"),
    "Qwen--Qwen3-32B-FP8": (32, ""),
    "Qwen--Qwen3-Next-80B-A3B-Instruct": (150, "em"),
    "Qwen--Qwen3-VL-2B-Instruct": (4, "v"),
    "Qwen--Qwen3.5-9B": (17, "mv"),
    "Qwen--Qwen3.5-35B-A3B-GPTQ-Int4": (21, "emv"),
    "Qwen--Qwen3.6-27B-FP8": (28, "mv"),
    "Qwen--Qwen3.6-35B-A3B-FP8": (34, "emv"),
    "RedHatAI--Llama-4-Scout-17B-16E-Instruct-FP8-dynamic": (105, "ev"),
    "deepseek-ai--DeepSeek-R1": (630, "em"),
    "deepseek-ai--DeepSeek-V2-Lite": (29, "e"),
    "google--gemma-2-2b-it": (5, ""),
    "google--gemma-2-9b": (17, ""),
    "google--gemma-3-1b-it": (2, ""),
    "google--gemma-3-27b-it": (51, "v"),
    "google--gemma-4-26B-A4B": (48, "ev"),
    "google--gemma-4-E2B-it": (9, "v"),
    "ibm-granite--granite-3.3-8b-instruct-FP8": (8, ""),
    "meta-llama--Llama-2-7b-hf": (13, ""),
    "meta-llama--Llama-3.1-8B-Instruct": (15, ""),
    "meta-llama--Llama-3.2-1B-Instruct": (2, ""),
    "microsoft--Phi-3-mini-128k-instruct": (7, ""),
    "microsoft--Phi-3.5-MoE-instruct": (78, "e"),
    "mistralai--Mistral-7B-v0.1": (13, ""),
    "mistralai--Mixtral-8x7B-v0.1": (87, "e"),
    "nvidia--Llama-3.1-8B-Instruct-NVFP4": (6, ""),
    "nvidia--Llama-3.1-70B-Instruct-FP8": (68, ""),
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (59, "e"),
    "nvidia--Nemotron-H-56B-Base-8K": (105, ""),
    "nvidia--Qwen3.6-35B-A3B-NVFP4": (20, "emv"),
    "openai--gpt-oss-20b": (13, "e"),
    "unnamed--Qwen2-1.5B-W8A8-INT8": (2, ""),
    "zai-org--GLM-4.5-Air": (200, "em"),
}
FOLDER = "CHECKPOINTS"  # In a flag, this stands for the folder that holds them.
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
_OVERRIDES = (
    {"rope_parameters": _YARN | {"rope_theta": 1000000}},
    {"rope_parameters": _YARN | {"rope_theta": 1000000}, "max_position_embeddings": 131072},
    {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000}},
    {"max_position_embeddings": 65536},
)
# Flag: (how often it is given, its values).
_FLAGS = {
    "--max-model-len": (0.7, (1024, 2048, 4096, 4096, 8192, "16k", "32K", 65536, "auto", "auto")),
    "--max-num-seqs": (0.5, (1, 4, 16, 64, 128, 256, 512)),
    "--max-num-batched-tokens": (0.25, (256, 1024, 2048, 4096, 16384, 32768)),
    "--kv-cache-dtype": (
        0.25,
        (*["fp8"] * 4, "fp8_e4m3", "fp8_e5m2", "bfloat16", "float16", "int8_per_token_head"),
    ),
    "--dtype": (0.12, ("float16", "half", "bfloat16", "bfloat16", "float32")),
    "--quantization": (
        0.08,
        ("fp8", "fp8", "fp8", "awq", "gptq", "modelopt", "compressed-tensors"),
    ),
    "--block-size": (0.1, (8, 16, 32, 64, 128, 256)),
    "--attention-backend": (0.07, ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "TRITON_MLA")),
    "--decode-context-parallel-size": (0.05, (2, 2, 4)),
    "--performance-mode": (0.04, ("throughput", "interactivity")),
    "--mamba-ssm-cache-dtype": (0.04, ("float16", "float32")),
    "--num-gpu-blocks-override": (0.02, (64, 512)),
    "--runner": (0.03, ("pooling",)),
}
_SWITCHES = {
    "--enforce-eager": 0.12,
    "--enable-prefix-caching": 0.12,
    "--no-enable-prefix-caching": 0.1,
    "--no-enable-chunked-prefill": 0.05,
    "--no-async-scheduling": 0.05,
    "--disable-sliding-window": 0.02,
    "--disable-hybrid-kv-cache-manager": 0.03,
    "--enable-lora": 0.06,
}


class Case(NamedTuple):
    checkpoint: str
    device: str
    flags: tuple[str, ...]
    cache_share: float  # The cache takes this share of the memory that the weights leave.

    @property
    def key(self) -> str:
        return f"{zlib.crc32(json.dumps(self).encode()):08x}"

    def words(self, folder) -> list[str]:
        """What follows `vllm serve`."""
        flags = (flag.replace(FOLDER, str(folder)) for flag in self.flags)
        return [f"{folder}/{self.checkpoint}", *flags]


def draw(seed: int) -> Iterator[Case]:
    for index in count():
        if case := _case(random.Random(f"{seed}/{index}")):
            yield case


def _case(rng: random.Random) -> Case | None:
    checkpoint, device = rng.choice(list(CHECKPOINTS)), rng.choice(list(DEVICES_GIB))
    gib, traits = CHECKPOINTS[checkpoint]
    tp, pp = rng.choice((1, 1, 1, 1, 2, 2, 4, 8)), rng.choice((1,) * 12 + (2, 2, 3))
    while gib > 0.75 * tp * pp * DEVICES_GIB[device] and rng.random() < 0.95:
        tp *= 2
    if tp > 8:
        return None
    flags = ["-tp", rng.choice((tp,) * 40 + (3, 16)), "-pp", pp]
    if rng.random() < 0.06:
        flags += ["-dp", 2]
    if rng.random() < (0.3 if "e" in traits else 0.01):
        flags.append("--enable-expert-parallel")
    if "v" in traits:  # The encoder's limits come from files that ../shared lacks.
        flags.append("--language-model-only")
    elif rng.random() < 0.06:
        flags += ["--hf-overrides", json.dumps(rng.choice(_OVERRIDES))]
    for flag, (chance, values) in _FLAGS.items():
        if rng.random() < chance:
            flags += [flag, rng.choice(values)]
    flags += [flag for flag, chance in _SWITCHES.items() if rng.random() < chance]
    if rng.random() < (0.3 if "m" in traits else 0.08):
        ways = [{"method": "mtp"}] * (8 if "m" in traits else 1)
        ways += [{"method": "ngram", "prompt_lookup_max": 4}] * 2
        ways += [{"model": f"{FOLDER}/Qwen--Qwen3-0.6B"}] * (2 if "Qwen3-" in checkpoint else 1)
        speculation = rng.choice(ways) | {"num_speculative_tokens": rng.choice((1, 2, 3, 5))}
        flags += ["--speculative-config", json.dumps(speculation)]
    return Case(checkpoint, device, tuple(map(str, flags)), rng.choice((0.03, 0.2, 0.5, 1.0, 1.0)))
