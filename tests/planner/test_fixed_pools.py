"""SGLang's memory. Expected values are worked by hand from its source, or are from its logs."""

import pytest

from met.engines.settings import Settings
from met.workspace import Subject
from tests.plans import GIB, LLAMA_8B, QWEN_35B_FP8, plan, workspace

GEMMA = "google/gemma-3-27b-it"


def sglang(checkpoint, device, engine="sglang", **settings):
    return plan(checkpoint, device, engine=engine, **settings)


def codes(document):
    return {finding.code for finding in document.findings}


def test_a_pool_shorter_than_the_context_still_starts():
    document = sglang(LLAMA_8B, "rtx-4090")
    # A token takes 32 layers x 2 x 8 heads x 128 x 2 bytes.
    assert document.memory.longest_request_tokens == document.memory.kv_cache_bytes // 131072
    assert document.memory.longest_request_tokens == pytest.approx(36_000, rel=0.05)
    assert document.verdict == "yes" and "context_shrunk" in codes(document)
    assert plan(LLAMA_8B, "rtx-4090").verdict == "no"  # Control: vLLM needs one whole context.
    assert sglang(LLAMA_8B, "rtx-4090", gpu_memory_utilization=0.6).verdict == "no"


def test_states_get_a_fixed_share_and_five_slots_a_request():
    document = sglang(QWEN_35B_FP8, "h100-sxm", max_model_len=4096)
    state_bytes = 30 * (32 * 128 * 128 * 4 + 8192 * 3 * 2)
    slots = int(document.memory.kv_cache_bytes * 0.9 / 1.9 // state_bytes)
    assert document.memory.max_concurrency == document.server.max_num_seqs == slots // 5
    assert sglang(QWEN_35B_FP8, "h100-sxm", rows=slots // 5).step.graph
    assert slots // 5 == pytest.approx(41, abs=2)
    assert document.verdict == "yes"
    unshared = sglang(QWEN_35B_FP8, "h100-sxm", max_model_len=4096, enable_prefix_caching=False)
    assert unshared.server.max_num_seqs == slots


def test_only_listed_models_save_memory_on_windows():
    gemma = sglang(GEMMA, "h200-sxm", max_model_len=32768).memory
    assert gemma.kv_cache_tokens == gemma.kv_cache_bytes // (62 * 2 * 16 * 128 * 2)
    assert gemma.max_concurrency == pytest.approx(4.1, abs=0.1)
    listed = sglang("openai/gpt-oss-120b", "h200-sxm").memory
    assert listed.kv_cache_tokens == int(listed.kv_cache_bytes // (18 * 2048 * (1 + 0.8)))
    assert listed.max_concurrency == pytest.approx(8.1, abs=0.1)


@pytest.mark.parametrize(("backend", "window_share"), [("triton", 0.8), ("fa3", 1)])
def test_version_1_gives_gemma_a_window_pool_except_on_fa3(backend, window_share):
    memory = sglang(GEMMA, "h200-sxm", "sglang@1.0", attention_backend=backend).memory
    token_bytes = (10 + 52 * window_share) * 8192
    assert memory.kv_cache_tokens == pytest.approx(memory.kv_cache_bytes / token_bytes, abs=1)


def test_a_vision_tower_lowers_the_default_fraction():
    # SigLIP has 27 layers of 1,152, which is 1.424 times ViT-L.
    expected = 0.903 * 0.95 * (1 - 0.0424)
    assert sglang(GEMMA, "h200-sxm").server.gpu_memory_utilization == round(expected, 3)
    given = sglang(GEMMA, "h200-sxm", gpu_memory_utilization=0.9)
    assert given.server.gpu_memory_utilization == 0.9


def test_data_parallel_ranks_share_the_chunk_and_reserve_more():
    server = sglang("deepseek-ai/DeepSeek-R1", "h200-sxm", dp=8, expert_parallel=True).server
    reserved_mib = 976 + 1.5 * 8192 + 2 * 512 + 8 * 128 + 8 * 512 * 4.5
    assert server.gpu_memory_utilization == round(1 - reserved_mib / 143155, 3)
    assert server.max_num_batched_tokens == 8192 // 8


def test_version_1_gives_small_cards_larger_chunks():
    old, new = (sglang(LLAMA_8B, "rtx-4090", name).server for name in ("sglang", "sglang@1.0"))
    assert (old.max_num_batched_tokens, new.max_num_batched_tokens) == (2048, 4096)
    assert new.gpu_memory_utilization == round(1 - (912 + 6144 + 256 + 128) / 24080, 3)


def test_aiter_lowers_even_a_given_fraction_for_long_contexts():
    def static_bytes(tokens):
        memory = sglang(LLAMA_8B, "mi300x", gpu_memory_utilization=0.8, max_model_len=tokens).memory
        return memory.weights_bytes + memory.kv_cache_bytes

    assert static_bytes(8193) == pytest.approx(0.85 * static_bytes(8192))


def test_aiters_workspace_must_fit_outside_the_pools():
    # 4,096 requests x 64 heads x 512 partitions x 130 floats are 65 GiB.
    flags = {"gpu_memory_utilization": 0.9, "kv_dtype": "fp8"}
    refused = sglang("meta-llama/Llama-3.1-70B", "mi325x", max_num_seqs=4096, **flags)
    [finding] = [one for one in refused.findings if one.code == "no_room_for_workspace"]
    assert "65.0 GiB" in finding.text and refused.verdict == "no"
    assert sglang("meta-llama/Llama-3.1-70B", "mi325x", max_num_seqs=256, **flags).verdict == "yes"


def test_a_fraction_that_leaves_nothing_is_doubted():
    assert "little_room_left" in codes(sglang(LLAMA_8B, "h100-sxm", gpu_memory_utilization=0.995))
    assert "little_room_left" not in codes(sglang(LLAMA_8B, "h100-sxm"))


def test_the_pool_is_close_to_a_logged_one(shared):
    folder = shared / "checkpoints/Qwen--Qwen3-14B"
    memory = sglang(folder, "rtx-4090", tp=4, gpu_memory_utilization=0.8).memory
    assert memory.kv_cache_bytes / GIB == pytest.approx(11.38, rel=0.05)
    assert memory.kv_cache_tokens == pytest.approx(298_447, rel=0.05)


def test_sparse_attention_gets_an_fp8_cache_from_blackwell_on():
    plans = (sglang("zai-org/GLM-5-FP8", device, tp=8) for device in ("b200", "h200-sxm"))
    assert [document.server.kv_format for document in plans] == ["fp8", "bf16"]


@pytest.mark.parametrize(
    ("checkpoint", "device", "settings", "code"),
    [
        (QWEN_35B_FP8, "h100-sxm", {"pp": 2, "draft_tokens": 1}, "drafts_with_stages"),
        (QWEN_35B_FP8, "mi300x", {}, "state_buffer_on_rocm"),
        ("zai-org/GLM-5-FP8", "b200", {"tp": 8, "kv_dtype": "fp8_e5m2"}, "kv_dtype_refused"),
        ("deepseek-ai/DeepSeek-V4-Pro", "h200-sxm", {"tp": 8}, "fp4_experts_need_backend"),
    ],
)
def test_sglang_has_its_own_refusals(checkpoint, device, settings, code):
    assert code in codes(sglang(checkpoint, device, **settings))
    assert code not in codes(sglang(LLAMA_8B, device))


@pytest.mark.parametrize(
    ("free_gib", "fraction", "weights_gib", "pools_gib"),
    [
        # Public logs of Laguna-S-2.1 on a GB10, whose two pools are K and V of each kind of layer.
        (115.36, 0.85, 67.56 + 1.58, 2 * (10.21 + 4.25)),
        (115.26, 0.88, 115.26 - 18.98, 2 * (1.81 + 0.76)),
    ],
)
def test_the_static_rule_gives_the_logged_pools(free_gib, fraction, weights_gib, pools_gib):
    server = (
        Subject(workspace(), LLAMA_8B, Settings(engine="sglang")).planner("gb10").catalog.server
    )
    others = dict.fromkeys(("activation_bytes", "non_torch_bytes", "graph_bytes"), 0)
    cache_bytes = server.cache_bytes(
        int(free_gib * GIB), fraction, weights_bytes=int(weights_gib * GIB), **others
    )
    assert cache_bytes / GIB == pytest.approx(pools_gib, abs=0.05)
