"""Write the built-in pins from the configs in ../shared: `python -m tools.pins`."""

from pathlib import Path

from met.checkpoint.pins import pin_path, pin_text
from met.files import write_text
from met.loader.load import load_model
from met.tree import BUILT_IN, Tree

CONFIGS = Path(__file__).resolve().parents[2] / "shared" / "checkpoints"
PINNED = (
    "Qwen/Qwen2.5-7B-Instruct",
    "Qwen/Qwen3-0.6B",
    "Qwen/Qwen3-8B",
    "Qwen/Qwen3-32B",
    "Qwen/Qwen3-32B-AWQ",
    "Qwen/Qwen3-32B-FP8",
    "Qwen/Qwen3-30B-A3B",
    "Qwen/Qwen3-235B-A22B",
    "Qwen/Qwen3-235B-A22B-FP8",
    "Qwen/Qwen3.5-35B-A3B",
    "Qwen/Qwen3.5-397B-A17B",
    "Qwen/Qwen3.6-35B-A3B-FP8",
    "deepseek-ai/DeepSeek-R1",
    "google/gemma-3-27b-it",
    "meta-llama/Llama-3.1-8B-Instruct",
    "meta-llama/Llama-3.1-70B",
    "mistralai/Mistral-7B-v0.1",
    "mistralai/Mixtral-8x7B-v0.1",
    "moonshotai/Kimi-K2.5",
    "nvidia/Llama-3.1-8B-Instruct-NVFP4",
    "nvidia/Llama-3.1-70B-Instruct-FP8",
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4",
    "nvidia/Qwen3.6-35B-A3B-NVFP4",
    "openai/gpt-oss-20b",
    "openai/gpt-oss-120b",
    "unsloth/Qwen3.8-27B-NVFP4",
    "zai-org/GLM-5-FP8",
)


def fresh_pin(name: str) -> str:
    return pin_text(load_model(Tree(), str(CONFIGS / name.replace("/", "--"))))


def main() -> None:
    if not CONFIGS.is_dir():
        raise SystemExit("The pins are made from ../shared/checkpoints, which is missing.")
    for name in PINNED:
        write_text(pin_path(BUILT_IN, name), fresh_pin(name))


if __name__ == "__main__":
    main()
