"""Compare a vLLM catalog with what that version's own selectors pick.

    python -m tools.oracles.vllm_check vllm@0.35 [--source UNPACKED_WHEEL]

Without `--source`, the wheel is downloaded into .cache/. Exits 1 on any disagreement.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import msgspec

from met.engines.catalog import Catalog
from met.engines.query import Query
from met.formats import Scheme
from met.hardware.registry import load_registry
from met.tree import Tree
from tools.catalogs import load_catalog
from tools.releases.source import wheel_source

ROOT = Path(__file__).resolve().parents[2]
DEVICES = ("t4", "a100-sxm-80", "a10g", "l40s", "h100-sxm", "b200", "b300", "rtx-5090", "gb10")
CT = "compressed_tensors"
BOTH = [
    ("fp8_static", Scheme("fp8/tensor", "fp8/tensor", "fp8", static=True)),
    ("fp8", Scheme("fp8/channel", "fp8/token", CT)),
    ("fp8_block", Scheme("fp8/block128", "fp8/g128", "fp8")),
    ("mxfp8", Scheme("mxfp8/g32", "mxfp8/g32", CT)),
    ("nvfp4", Scheme("nvfp4/g16", "nvfp4/g16", CT)),
    ("nvfp4_a16", Scheme("nvfp4/g16", "bf16", CT)),
    ("int8", Scheme("int8/channel", "int8/token", CT)),
    ("int_a16", Scheme("int4/g128", "bf16", CT)),
]
LINEAR = [
    ("fp8_a16", Scheme("fp8/channel", "bf16", CT)),
    ("mxfp4", Scheme("mxfp4/g32", "mxfp4/g32", CT)),
    ("int4_fp8", Scheme("int4/g128", "fp8/token", CT)),
    ("int_a16", Scheme("int4/g128", "fp16", "awq", zero_points=True)),
    ("int_a16", Scheme("int4/g32", "bf16", CT)),
    ("int_a16", Scheme("int8/channel", "bf16", CT)),
    ("int_a16", Scheme("int8/g128", "bf16", "gptq")),
]
MOE = [
    ("unquantised", Scheme("bf16", "bf16")),
    ("mxfp4_a16", Scheme("mxfp4/g32", "bf16", "mxfp4")),
    ("mxfp4_a8", Scheme("mxfp4/g32", "mxfp8/g32", "fp8")),
]
EXPERTS = [
    {},
    {"moe_ep": 8},
    {"moe_ep": 8, "dp": 8},
    {"renormalise": False},
    {"scoring": "sigmoid", "score_bias": True, "expert_groups": 8},
    {"scoring": "sqrtsoftplus", "score_bias": True},
    {"activation": "gelu_tanh"},
    {"activation": "swiglu_oai", "bias": True},
    {"activation": "relu2", "gated": False},
]
FORCED = {
    "linear": ("marlin", "cutlass", "triton", "deep_gemm", "flashinfer_cutlass", "machete"),
    "moe": ("marlin", "cutlass", "triton", "deep_gemm", "flashinfer_cutlass", "flashinfer_trtllm"),
    "attention": ("flash_attn", "flashinfer", "triton_attn"),
    "mla": ("triton_mla", "flashmla", "cutlass_mla"),
    "sparse_mla": (),
}
# Our kernel's name and vLLM's agree if they hold the same one of these first.
BACKENDS = (
    *("triton.*flash", "flashinfer.*trtllm", "flashinfer.*cutedsl", "flashinfer", "deepgemm"),
    *("marlin", "machete"),
    *("humming", "allspark", "exllama", "cutlass", "triton", "torch", "emulation", "flashattn"),
    *("flashmla", "flex", "tokenspeed"),
)


def grid(dtype: str) -> Iterator[tuple[str, Query, str]]:
    """(family, query, forced backend) for each case."""

    def flags(op: str, forced: bool = True) -> tuple[str, ...]:
        return ("", *FORCED[op]) if forced else ("",)

    for (family, scheme), (n, k) in product(BOTH + LINEAR, [(4096, 4096), (96, 4096), (2880, 384)]):
        query = Query(op="linear", dtype=dtype, scheme=scheme, n=n, k=k)
        yield from ((family, query, each) for each in flags("linear", n == 4096))
        yield family, msgspec.structs.replace(query, model_type="qwen3_5_text"), ""
    for (family, scheme), options in product(BOTH + MOE, EXPERTS):
        shape = {"n": 1536, "k": 4096, "experts": 128, "topk": 8}
        query = Query(op="moe", dtype=dtype, scheme=scheme, **shape, **options)
        forced = not options or (family == "mxfp4_a16" and query.bias)
        yield from ((family, query, each) for each in flags("moe", forced))
    for kv_format in (dtype, "fp8"):
        common = {"dtype": dtype, "kv_format": kv_format}
        for size, sinks in product((64, 80, 96, 128, 192, 256, 512), (False, True)):
            shape = {"heads": 32, "kv_heads": 8, "head_dim": size, "sinks": sinks}
            query = Query(op="attention", **common, **shape)
            yield from (("", query, each) for each in flags("attention", size == 128))
            yield "", msgspec.structs.replace(query, image_prefix=True), ""
        for op, heads, (size, nope) in product(
            ("mla", "sparse_mla"), (16, 128), [(576, 128), (576, 192), (320, 64), (288, 64)]
        ):
            shape = {"heads": heads, "kv_heads": 1, "head_dim": size, "nope_dim": nope}
            topk = 2048 * (op == "sparse_mla")
            query = Query(op=op, **common, **shape, v_head_dim=128, index_topk=topk)
            yield from (("", query, each) for each in flags(op, nope == 128))


def disagreements(catalog: Catalog, source: Path) -> tuple[int, list[str]]:
    """How many cases were compared on the catalog's device, and each that differs."""
    capability = catalog.device_class.capability or 0
    cases = list(grid("bf16" if capability >= 80 else "fp16"))
    sent = [msgspec.to_builtins(query) | {"family": f, "forced": b} for f, query, b in cases]
    worker = [sys.executable, "-m", "tools.oracles.vllm_selectors", str(source), str(capability)]
    output = subprocess.run(
        worker, input=json.dumps(sent), stdout=subprocess.PIPE, text=True, check=True, cwd=ROOT
    ).stdout
    rules = {rule.id: rule for rule in catalog.rules}
    compared, found = 0, []
    for (family, query, forced), theirs in zip(cases, json.loads(output), strict=True):
        choice = catalog.choose(query, forced)
        if choice.rule.startswith("gate."):
            continue  # the selectors run after the gates
        compared += 1
        # A rule that "picks and then raises" still names what the selector picked.
        picked = rules[choice.rule].outcome.kernel if choice.rule in rules else None
        ours = choice.kernel or picked
        if _backend(ours, query) != _backend(theirs, query):
            changed = _changed(query)
            found.append(f"{family} {changed} {forced or 'auto'}: ours {ours}, theirs {theirs}")
    return compared, found


def _backend(name: str | None, query: Query) -> str | None:
    if name is None:
        return None
    plain = name.lower().replace("_", "")
    if query.op == "attention":
        plain = plain.replace("trtllm", "")  # one backend, whichever kernels it calls
    return next((each for each in BACKENDS if re.search(each, plain)), plain)


def _changed(query: Query) -> str:
    default = Query(op="")
    fields = msgspec.structs.asdict(query) | {"scheme": query.scheme and query.scheme.weight}
    return " ".join(f"{key}={it}" for key, it in fields.items() if it != getattr(default, key))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine")
    parser.add_argument("--source", type=Path)
    arguments = parser.parse_args()
    registry, failed = load_registry(Tree()), False
    for name in DEVICES:
        catalog = load_catalog(Tree(), registry, arguments.engine, registry.device(name))
        source = arguments.source or wheel_source("vllm", catalog.engine.partition("@")[2] + ".0")
        compared, found = disagreements(catalog, source)
        print(f"{name}: {compared - len(found)} of {compared} agree", *found, sep="\n  ")
        failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
