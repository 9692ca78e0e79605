"""`met check` on one manifest and on a folder of 200, beside a cold plan."""

import tempfile
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path

from tools.bench.harness import MET, ROOT, Result, timed

_EXAMPLE_MODEL = "meta-llama/Llama-3.1-8B-Instruct"
_MODELS = (
    "Qwen/Qwen3-8B",
    "Qwen/Qwen3-32B-FP8",
    "Qwen/Qwen3-0.6B",
    "openai/gpt-oss-20b",
    "meta-llama/Llama-3.3-70B-Instruct",
)
_CARDS = ("NVIDIA-L40S", "NVIDIA-H100-80GB-HBM3", "NVIDIA-A100-SXM4-80GB", "NVIDIA-B200")


def measure() -> Iterator[Result]:
    plan_s = timed(MET, "plan", _EXAMPLE_MODEL, "--device", "l4", runs=9).seconds
    example = ROOT / "examples/deploy/chat.yaml"
    with tempfile.TemporaryDirectory() as folder:
        write_manifests(Path(folder), example.read_text())
        cases = (("one manifest", example, 9, 2), ("200 manifests", folder, 3, 25))
        for name, path, runs, most in cases:
            # Some of these servers are refused and mended, which is exit code 1.
            command = ("sh", "-c", '"$0" check "$1"; test $? -le 1', MET, path)
            seconds = timed(*command, runs=runs).seconds
            measured = f"{seconds:.2f} s, {seconds / plan_s:.1f} times a plan"
            yield Result(
                f"check of {name}", measured, f"under {most} times", seconds < most * plan_s
            )


def write_manifests(folder: Path, example: str) -> None:
    """No two are alike, so that each one has to be planned."""
    choices = product(range(4096, 1 << 16, 4096), ("0.24.0", "0.35.0"), _CARDS, _MODELS)
    for index, (tokens, version, card, model) in enumerate(islice(choices, 200)):
        text = example.replace("65536", str(tokens)).replace("0.35.0", version)
        text = text.replace("NVIDIA-L4", card).replace(_EXAMPLE_MODEL, model)
        (folder / f"{index:03}.yaml").write_text(text)
