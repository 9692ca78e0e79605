"""SmolLM2-135M's prefill and quality report, against transformers in float32, and peak memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tools.bench.harness import MET, ROOT, Result, timed
from tools.oracles.logits import torch_python
from tools.oracles.logits_cases import HUB_CACHE, SMOL

TOKENS = list(range(1000, 1128))
LONG_TOKENS = list(range(1000, 1512))
PARAMETERS = 134_515_008
# Idle BLAS threads spin, which would count as CPU time.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def measure() -> list[Result]:
    from huggingface_hub import snapshot_download

    files = ["*.json", "model.safetensors"]
    folder = snapshot_download(SMOL, allow_patterns=files, cache_dir=HUB_CACHE)
    ours = _prefill_seconds(sys.executable, "met", folder)
    theirs = _prefill_seconds(torch_python(), "transformers", folder)
    report = _prefill_seconds(sys.executable, "quality", folder)
    long_pass = _prefill_seconds(torch_python(), "transformers_long", folder)
    with tempfile.TemporaryDirectory() as scratch:
        peak_mb = timed(
            *(MET, "circuit", "run", folder, "--device", "h100-sxm", "--max-new-tokens", "1"),
            *("--prompt-tokens", ",".join(map(str, TOKENS)), "--logits", Path(scratch, "l.npy")),
            runs=1,
        ).peak_mb
    weights_mb = 4 * PARAMETERS / 1e6
    return [
        Result(
            "run: 128-token prefill, CPU time on one thread",
            f"{ours:.2f} s, {ours / theirs:.2f} x transformers' {theirs:.2f} s",
            "2 x",
            ours <= 2 * theirs,
        ),
        Result(
            "run: NVFP4 perplexity and KL on 512 tokens, loading included, CPU time on one thread",
            f"{report:.2f} s, {report / long_pass:.2f} x transformers' pass of {long_pass:.2f} s",
            "3 x",
            report <= 3 * long_pass,
        ),
        Result(
            "run: peak memory",
            f"{peak_mb:.0f} MB, {peak_mb / weights_mb:.2f} x the float32 weights",
            "2 x",
            peak_mb <= 2 * weights_mb,
        ),
    ]


def _prefill_seconds(python: str | Path, side: str, folder: str) -> float:
    command = [python, "-m", "tools.bench.run", side, folder]
    return float(subprocess.check_output(command, cwd=ROOT, env=os.environ | ONE_THREAD))


def _open(folder, device):
    from met.commands.run.checkpoint import Checkpoint
    from met.executor.modelled import ModelledExecutor
    from met.tree import Tree
    from met.workspace import Subject, Workspace

    return Checkpoint(Subject(Workspace(Tree()), folder), device, ModelledExecutor)


def _quality(folder):
    from met.commands.run.formats import Formats

    checkpoint = _open(folder, "b200")
    changed = [checkpoint.prepare(Formats("nvfp4"), len(LONG_TOKENS))]
    return lambda: checkpoint.compare(changed, [LONG_TOKENS], 0, exact=False)


def _met(folder):
    from met.commands.run.formats import Formats
    from met.executor.protocol import device_profile
    from met.executor.runner import Runner

    checkpoint = _open(folder, "h100-sxm")
    program = checkpoint.prepare(Formats(), len(TOKENS)).program
    executor = checkpoint.make_executor(device_profile(checkpoint.device))
    runner = Runner(program, executor, checkpoint.loader(Formats()), lambda done, total: None)

    def prefill():
        runner.start(len(TOKENS))
        runner.forward(TOKENS, every_logit=True)

    return prefill


def _transformers(folder, tokens=TOKENS):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return torch.inference_mode()(lambda: model(torch.tensor([tokens])))


if __name__ == "__main__":
    sides = {"met": _met, "quality": _quality, "transformers": _transformers}
    sides["transformers_long"] = lambda folder: _transformers(folder, LONG_TOKENS)
    prefill = sides[sys.argv[1]](sys.argv[2])
    seconds = []
    for _ in range(4):
        start = time.process_time()
        prefill()
        seconds.append(time.process_time() - start)
    print(statistics.median(seconds[1:]))
