import json
import re
from contextlib import suppress
from functools import cache

import pytest

from met.commands.app import main
from tests.kernelsim.dumps import loop, matmul, mosaic, start, wait
from tests.plans import QWEN_27B
from tests.render.names import CHECKPOINT, DEVICE, KERNEL

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 16,
    "num_hidden_layers": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
}
LOAD = ("--input-tokens", "512", "--output-tokens", "128", "--max-gpus", "1")


def run(*words):
    with suppress(SystemExit):
        main([str(each) for each in words])


@pytest.fixture(scope="session")
def commands(tmp_path_factory):
    """The command line of each page. Those named `marked` have markup in their names."""
    root = tmp_path_factory.mktemp("inputs")
    run("init", root)
    tree, model = root / "kernels", root / CHECKPOINT
    devices, instances = tree / "DEVICES.toml", tree / "circuits" / "INSTANCES.toml"
    entry = devices.read_text().partition("[[device]]")[2].replace('"my-h100"', json.dumps(DEVICE))
    devices.write_text(f"{devices.read_text()}\n[[device]]{entry}", "utf-8")
    wider = instances.read_text().replace('"my-h100", "b200"', '"my-h100", "b200", "t4"')
    wider = wider.replace('instances = ["qwen3-32b-fp8"]', 'instances = ["qwen3-32b-fp8", "odd"]')
    odd = f'[[instance]]\nid = "odd"\ncheckpoint = {json.dumps(str(model))}\n'
    instances.write_text(f"{wider}\n{odd}")
    model.mkdir()
    (model / "config.json").write_text(json.dumps(CONFIG))
    dump = mosaic(loop(100_000, start(), wait(), matmul(512), "tpu.novel %i : i32"))
    (root / "k.mlir").write_text(dump)
    (root / "marked.mlir").write_text(re.sub(r"@k\b", lambda _: f'@"{KERNEL}"', dump), "utf-8")
    marked = (model, "--device", DEVICE, "--tree", tree)
    plans = {
        "plan": ("plan", QWEN_27B, "--device", "h100-sxm", "--tp", "2"),
        "too big": ("plan", "meta-llama/Llama-3.1-70B", "--device", "l4", "--pp", "2"),
        "no kernel": ("plan", "openai/gpt-oss-20b", "--device", "t4"),
        "marked plan": ("plan", *marked),
    }
    for name, words in plans.items():
        run(*words, "--format", "plan", "--out", root / name)
    prices = ("--price", "l40s=1", "--price", "h100-sxm=3", "--requests-per-s", "50")
    few = ("--input-tokens", "512", "--output-tokens", "64", "--num-requests", "120")
    busy = ("--max-num-seqs", "8", "--rate", "4", "--percentile", "95", "--ttft-ms", "3000")
    return plans | {
        "estimate": ("estimate", "Qwen/Qwen3-8B", "--device", "l40s", *few, *busy),
        "marked estimate": ("estimate", *marked, *few, "--concurrency", "1,4"),
        "no estimate": ("estimate", "Qwen/Qwen3-32B", "--device", "l4", *few, "--rate", "1"),
        "diff": ("circuit", "diff", root / "too big", root / "plan"),
        "matrix": ("circuit", "matrix", "--check", "--tree", tree),
        "sim": ("sim", root / "k.mlir", "--device", "tpu-v5e"),
        "search": ("search", "Qwen/Qwen3-8B", *LOAD, "--tpot-ms", "30", *prices),
        "nearest": ("search", "Qwen/Qwen3-8B", *LOAD, "--tpot-ms", "1", "--device", "l40s"),
        "nothing fits": ("search", "Qwen/Qwen3-32B", *LOAD, "--device", "l4"),
        "marked diff": ("circuit", "diff", root / "plan", root / "marked plan"),
        "marked sim": ("sim", root / "marked.mlir", "--device", "tpu-v5e"),
        "marked search": ("search", *marked, *LOAD),
    }


@pytest.fixture(scope="session")
def written(commands, tmp_path_factory):
    """The file that a command writes in a format."""
    folder = tmp_path_factory.mktemp("pages")

    @cache
    def write(name, form="html"):
        run(*commands[name], "--format", form, "--out", folder / f"{name}.{form}")
        return folder / f"{name}.{form}"

    return write
