"""Write the built-in pins from the configs in ../shared: `python -m tools.pins`."""

from pathlib import Path

from msgspec.structs import replace

from met.checkpoint.model import Model
from met.checkpoint.pins import pin_path, pin_text
from met.files import write_text
from met.loader.load import load_model
from met.tree import BUILT_IN, Tree

CONFIGS = Path(__file__).resolve().parents[2] / "shared" / "checkpoints"
PINNED = (
    "MiniMaxAI/MiniMax-M2.5",
    "Qwen/Qwen2.5-72B",
    "Qwen/Qwen2.5-7B-Instruct",
    "Qwen/Qwen2.5-VL-7B-Instruct",
    "Qwen/Qwen3-0.6B",
    "Qwen/Qwen3-14B",
    "Qwen/Qwen3-235B-A22B",
    "Qwen/Qwen3-235B-A22B-FP8",
    "Qwen/Qwen3-30B-A3B",
    "Qwen/Qwen3-30B-A3B-FP8",
    "Qwen/Qwen3-30B-A3B-Instruct-2507",
    "Qwen/Qwen3-32B",
    "Qwen/Qwen3-32B-AWQ",
    "Qwen/Qwen3-32B-FP8",
    "Qwen/Qwen3-4B",
    "Qwen/Qwen3-8B",
    "Qwen/Qwen3-Coder-30B-A3B-Instruct",
    "Qwen/Qwen3-Coder-480B-A35B-Instruct",
    "Qwen/Qwen3-Next-80B-A3B-Instruct",
    "Qwen/Qwen3.5-122B-A10B",
    "Qwen/Qwen3.5-27B",
    "Qwen/Qwen3.5-35B-A3B",
    "Qwen/Qwen3.5-397B-A17B",
    "Qwen/Qwen3.5-9B",
    "Qwen/Qwen3.6-27B-FP8",
    "Qwen/Qwen3.6-35B-A3B",
    "Qwen/Qwen3.6-35B-A3B-FP8",
    "deepseek-ai/DeepSeek-R1",
    "deepseek-ai/DeepSeek-V2-Lite",
    "deepseek-ai/DeepSeek-V3",
    "deepseek-ai/DeepSeek-V3.2",
    "deepseek-ai/DeepSeek-V4-Flash",
    "deepseek-ai/DeepSeek-V4-Pro",
    "google/gemma-3-27b-it",
    "google/gemma-4-26B-A4B",
    "google/gemma-4-E4B-it",
    "ibm-granite/granite-3.3-8b-instruct",
    "meta-llama/Llama-3.1-70B",
    "meta-llama/Llama-3.1-70B-Instruct",
    "meta-llama/Llama-3.1-8B",
    "meta-llama/Llama-3.1-8B-Instruct",
    "meta-llama/Llama-3.2-1B-Instruct",
    "meta-llama/Llama-3.2-3B-Instruct",
    "meta-llama/Llama-3.3-70B-Instruct",
    "meta-llama/Meta-Llama-3.1-8B-Instruct",
    "microsoft/Phi-3-mini-128k-instruct",
    "mistralai/Mistral-7B-v0.1",
    "mistralai/Mistral-Nemo-Instruct-2407",
    "mistralai/Mixtral-8x7B-v0.1",
    "moonshotai/Kimi-K2-Instruct",
    "moonshotai/Kimi-K2.5",
    "nvidia/DeepSeek-V4-Flash-NVFP4",
    "nvidia/GLM-5.2-NVFP4",
    "nvidia/Gemma-4-26B-A4B-NVFP4",
    "nvidia/Kimi-K2.6-NVFP4",
    "nvidia/Llama-3.1-70B-Instruct-FP8",
    "nvidia/Llama-3.1-8B-Instruct-NVFP4",
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4",
    "nvidia/Qwen3.6-27B-NVFP4",
    "nvidia/Qwen3.6-35B-A3B-NVFP4",
    "openai/gpt-oss-120b",
    "openai/gpt-oss-20b",
    "unsloth/Qwen3.8-27B-NVFP4",
    "zai-org/GLM-4.5-Air",
    "zai-org/GLM-5-FP8",
    "zai-org/GLM-5.2-FP8",
)
# These take another checkpoint's config. Meta's model list gives Llama 3.3 the shape of 3.1, and
# the Hub redirects the other name.
SAME_CONFIG = {
    "meta-llama/Llama-3.3-70B-Instruct": "meta-llama/Llama-3.1-70B-Instruct",
    "meta-llama/Meta-Llama-3.1-8B-Instruct": "meta-llama/Llama-3.1-8B-Instruct",
}


def fresh_model(name: str) -> Model:
    folder = CONFIGS / SAME_CONFIG.get(name, name).replace("/", "--")
    return replace(load_model(Tree(), str(folder)), checkpoint=name)


def fresh_pin(name: str) -> str:
    return pin_text(fresh_model(name))


def main() -> None:
    if not CONFIGS.is_dir():
        raise SystemExit("The pins are made from ../shared/checkpoints, which is missing.")
    for name in PINNED:
        write_text(pin_path(BUILT_IN, name), fresh_pin(name))


if __name__ == "__main__":
    main()
