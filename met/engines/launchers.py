"""Write settings as an engine's command line."""

import shlex
from typing import Any

from msgspec import Struct

from met.engines.settings import Settings


class Launcher(Struct, frozen=True):
    words: tuple[str, ...]  # those before the checkpoint
    flags: dict[str, str]  # by the field of `Settings`, or `revision`
    kv_names: dict[str, str] = {}
    # Its tensor-parallel size counts every GPU, and these flags then split attention by data.
    attention_dp: tuple[str, ...] = ()
    always: tuple[str, ...] = ()


_VLLM_FLAGS = {
    "tp": "--tensor-parallel-size",
    "pp": "--pipeline-parallel-size",
    "dp": "--data-parallel-size",
    "expert_parallel": "--enable-expert-parallel",
    "kv_dtype": "--kv-cache-dtype",
    "gpu_memory_utilization": "--gpu-memory-utilization",
    "max_model_len": "--max-model-len",
    "max_num_seqs": "--max-num-seqs",
    "max_num_batched_tokens": "--max-num-batched-tokens",
    "offload_gib": "--cpu-offload-gb",
    "linear_backend": "--linear-backend",
    "moe_backend": "--moe-backend",
    "attention_backend": "--attention-backend",
    "enforce_eager": "--enforce-eager",
    "revision": "--revision",
}
# From vLLM's engine/arg_utils.py, SGLang's srt/server_args.py and TensorRT-LLM's commands/serve.py.
LAUNCHERS = {
    "vllm": Launcher(("vllm", "serve"), _VLLM_FLAGS, {"bf16": "bfloat16", "fp16": "float16"}),
    "sglang": Launcher(
        ("python", "-m", "sglang.launch_server", "--model-path"),
        {
            "tp": "--tp-size",
            "pp": "--pp-size",
            "dp": "--dp-size",
            "expert_parallel": "--ep-size",
            "kv_dtype": "--kv-cache-dtype",
            "gpu_memory_utilization": "--mem-fraction-static",
            "max_model_len": "--context-length",
            "max_num_seqs": "--max-running-requests",
            "max_num_batched_tokens": "--chunked-prefill-size",
            "offload_gib": "--cpu-offload-gb",
            "enforce_eager": "--disable-cuda-graph",
            "revision": "--revision",
        },
        {"fp8": "fp8_e4m3", "fp16": "auto", "nvfp4": "fp4_e2m1"},
        ("--enable-dp-attention",),
    ),
    "trtllm": Launcher(
        ("trtllm-serve",),
        {
            "tp": "--tp_size",
            "pp": "--pp_size",
            "expert_parallel": "--ep_size",
            "kv_dtype": "--kv_cache_dtype",
            "gpu_memory_utilization": "--kv_cache_free_gpu_memory_fraction",
            "max_model_len": "--max_seq_len",
            "max_num_seqs": "--max_batch_size",
            "max_num_batched_tokens": "--max_num_tokens",
            "revision": "--revision",
        },
        {"bf16": "auto", "fp16": "auto"},
        ("--enable_attention_dp",),
        ("--enable_chunked_prefill",),
    ),
}


def launch_command(
    engine: str, checkpoint: str, settings: Settings, revision: str | None = None
) -> str:
    """A line that a POSIX shell runs as written, whatever the checkpoint is called."""
    launcher = LAUNCHERS.get(engine, LAUNCHERS["vllm"])
    values: dict[str, Any] = {**settings.changed(), "revision": revision}
    extra = launcher.always
    if "kv_dtype" in values:
        values["kv_dtype"] = launcher.kv_names.get(settings.kv_dtype, settings.kv_dtype)
    if launcher.attention_dp:
        ranks = settings.tp * settings.dp
        values |= {"tp": ranks, "expert_parallel": settings.expert_parallel and ranks}
        extra += launcher.attention_dp * (settings.dp > 1)
    if "--enable-dp-attention" in extra:  # SGLang divides these two among the ranks
        shared = values.keys() & {"max_num_seqs", "max_num_batched_tokens"}
        values |= {field: values[field] * settings.dp for field in shared}
    words = [*launcher.words, f"./{checkpoint}" if checkpoint.startswith("-") else checkpoint]
    for field, flag in launcher.flags.items():
        if value := values.get(field):
            shown = f"{value:g}" if isinstance(value, float) else str(value)
            words += [flag] if value is True else [flag, shown]
    return shlex.join([*words, *extra])
