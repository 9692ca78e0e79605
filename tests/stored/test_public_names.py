"""The Python names that the released docs offer still import, and take the same arguments."""

from pkgutil import resolve_name

import pytest

import met

RELEASED = {
    "met": "plan estimate search MetError",
    "met.checkpoint.common": (
        "dtype activation rope attention latent_attention windows mlp router experts "
        "routed_layers feed_forwards layer with_extra appended_draft model"
    ),
    "met.checkpoint.family": "Family",
    "met.checkpoint.fields": "Fields",
    "met.checkpoint.model": "Model",
    "met.checkpoint.parts": "Extra",
    # Another executor needs every type that the protocol's methods take or return.
    "met.executor.protocol": (
        "Executor Profile Fault Value Segment Call LastRow Unsupported Snapshot Diagnosis "
        "DeviceError"
    ),
    "met.executor.modelled": "ModelledExecutor",
    "met.executor.diagnostics": "plan_readback Shard Range ReadbackPlan Scratch CudaDiagnostics",
}
SERVER_FLAGS = {
    "engine": "vllm",
    "precision": "declared",
    "weights": "dense=fp8",
    "tp": 1,
    "pp": 1,
    "dp": 1,
    "expert_parallel": False,
    "kv_dtype": "auto",
    "gpu_memory_utilization": 0.8,
    "max_model_len": 2048,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 2048,
    "offload_gib": 0,
    "linear_backend": None,
    "moe_backend": None,
    "attention_backend": None,
    "enforce_eager": False,
}
COMMON = SERVER_FLAGS | {"revision": None, "tree": "kernels"}
LOAD = {"input_tokens": 128, "output_tokens": 32, "alpha": 0.2, "tpot_ms": 500, "ttft_ms": 5000}


@pytest.mark.parametrize(
    "name", [f"{module}:{name}" for module, names in RELEASED.items() for name in names.split()]
)
def test_a_released_name_imports(name):
    assert callable(resolve_name(name))


def test_plan_takes_its_released_keywords(team):
    step = {"mode": "multi_seq", "rows": 4, "context": 64}
    plan = met.plan(checkpoint="acme/support", device="my-h100", **step, **COMMON)
    assert (plan.step.rows, plan.server.max_num_seqs, plan.memory.fits) == (4, 8, True)
    assert plan.time.upper_us > 0
    with pytest.raises(met.MetError, match="no_such_flag"):
        met.plan("acme/support", "my-h100", no_such_flag=1)


def test_estimate_takes_its_released_keywords(team):
    requests = {"concurrency": 4, "prefix_tokens": 16, "equal_lengths": True}
    drafts = {"draft_tokens": 0, "acceptance": None}
    keywords = requests | drafts | LOAD | COMMON
    found = met.estimate(checkpoint="acme/support", device="my-h100", **keywords)
    assert (found.load.prefix_tokens, found.meets_targets) == (16, True)


def test_search_takes_its_released_keywords(team):
    scope = {"devices": ["my-h100"], "max_gpus": 1, "prices": {"my-h100": 3.0}, "top": 1}
    found = met.search(checkpoint="acme/support", requests_per_s=1, **scope, **LOAD, **COMMON)
    assert found.candidates[0].command == ""  # No flag of vLLM would load this what-if.
    plain = met.search(checkpoint="acme/support", **scope, **LOAD, **COMMON | {"weights": None})
    assert plain.candidates[0].command.startswith("vllm serve acme/support")
