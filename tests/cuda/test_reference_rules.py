import json

import pytest

from met.engines.query import Query
from met.engines.targets import list_targets
from met.formats import Scheme
from met.tree import Tree
from tools.catalogs import load_catalog

NVFP4 = Scheme("nvfp4/g16", "nvfp4/g16", "compressed_tensors")
FP8 = Scheme("fp8/channel", "fp8/token", "compressed_tensors")


@pytest.fixture
def choose(registry):
    def run(device, target=None, engine="reference", **query):
        catalog = load_catalog(Tree(), registry, engine, registry.device(device), target)
        return catalog.choose(Query(**{"op": "linear", "n": 5120, "k": 17408} | query))

    return run


@pytest.mark.parametrize("rows", [1, 16, 128, 8192])
def test_nvfp4_is_native_where_the_guard_passes_and_emulated_on_hopper(choose, rows):
    for device, kernel, execution in (
        ("gb10", "nvfp4_mma_gemm", "native"),
        ("rtx-5090", "nvfp4_mma_gemm", "native"),
        ("h100-sxm", "nvfp4_via_fp8_gemm", "exact_fp8_emulation"),
        ("h200-sxm", "nvfp4_via_fp8_gemm", "exact_fp8_emulation"),
    ):
        choice = choose(device, scheme=NVFP4, rows=rows)
        assert (choice.kernel, choice.execution) == (kernel, execution)


@pytest.mark.parametrize(
    ("device", "scheme", "rows"),
    [
        ("b200", NVFP4, 1),
        ("l4", NVFP4, 1),
        ("h100-sxm", FP8, 1),
        ("gb10", FP8, 33),
        ("mi300x", FP8, 1),
    ],
)
def test_what_our_kernels_do_not_serve_falls_to_vllm(choose, device, scheme, rows):
    ours, theirs = (
        choose(device, None, it, scheme=scheme, rows=rows) for it in ("reference", "vllm")
    )
    assert ours.rule == theirs.rule
    assert choose("gb10", scheme=scheme, rows=32).rule.startswith("reference.")


def test_fragmented_slots_take_another_kernel(choose):
    step = {"op": "gated_delta", "mode": "multi_seq", "model_type": "qwen3_5_text", "head_dim": 128}
    assert choose("gb10", **step).kernel == "gated_delta_step"
    assert choose("gb10", route="fragmented_slots", **step).kernel == "gated_delta_step_gather"


def test_a_target_changes_only_the_reference_engine(choose, registry):
    target = list_targets(Tree(), registry.classes["gb10"])[-1]
    assert choose("gb10", target, scheme=NVFP4).kernel == "nvfp4_mma_gemm_split_k"
    assert choose("gb10", target, scheme=NVFP4, k=5120).kernel == "nvfp4_mma_gemm"
    assert choose("gb10", target, "vllm", scheme=NVFP4).rule.startswith("linear.")


def test_each_targets_shape_is_that_of_the_checkpoints_it_lists(registry, shared):
    keys = {
        "layers": "num_hidden_layers",
        "hidden": "hidden_size",
        "vocab": "vocab_size",
        "heads": "num_attention_heads",
        "kv_heads": "num_key_value_heads",
        "head_dim": "head_dim",
        "experts": "num_experts",
    }
    listed = [
        (t, name) for t in list_targets(Tree(), registry.classes["gb10"]) for name in t.checkpoints
    ]
    assert len(listed) == 5
    for target, name in listed:
        path = shared / "checkpoints" / name.replace("/", "--") / "config.json"
        config = json.loads(path.read_text())["text_config"]
        assert dict(target.shape) == {ours: config.get(theirs, 0) for ours, theirs in keys.items()}
