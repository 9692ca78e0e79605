"""Expected values are vLLM's own, from running or reading each release."""

import json

import pytest

from met.engines.settings import Settings
from met.findings import verdict_of
from met.planner.mend import assess, mend
from met.workspace import Subject
from tests.checkpoint.files import LLAMA, write
from tests.plans import GIB, LLAMA_8B, plan, workspace

QWEN, HYBRID, H100, NEW = "Qwen/Qwen3-8B", "Qwen/Qwen3.5-35B-A3B", "h100-sxm", "vllm@0.35"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def judged(name, device=H100, **given):
    settings = Settings(**given)
    return assess(Subject(workspace(), str(name), settings).planner(device), settings)


def mended(name, device=H100, **given):
    settings = Settings(**given)
    return mend(Subject(workspace(), name, settings).planner(device), settings)


def codes(name, device=H100, level="refused", **given):
    return [one.code for one in judged(name, device, **given).findings if one.level == level]


def memory(name, device=H100, **given):
    return judged(name, device, **given).deployment.memory


@pytest.mark.parametrize(
    "flags",
    [
        [QWEN, "--max-model-len", "64K"],
        [QWEN, "--max-num-seqs", "512", "--max-num-batched-tokens", "256"],
        [
            HYBRID,
            "--max-model-len",
            "4K",
        ],  # Its default of 1,024 sequences is more than its blocks.
        [QWEN, "--gpu-memory-utilization", "1"],
    ],
)
@pytest.mark.parametrize("requirement", ["starts", "runs,fits"])
def test_a_server_that_vllm_refuses_fails_the_gate(met, flags, requirement):
    gate = ("--device", H100, "--require", requirement)
    assert met("plan", *flags, *gate).code == 1
    assert met("plan", flags[0], "--max-num-seqs", "8", "--max-model-len", "4K", *gate).code == 0


OLD_AND_NEW = [
    # (checkpoint, settings, 0.24's refusal, 0.35's)
    (QWEN, {"gpu_memory_utilization": 1.0}, "budget_above_free_memory", None),
    ("Qwen/Qwen3-235B-A22B-FP8", {"tp": 8}, "layout_refused", None),
    ("google/gemma-3-27b-it", {"gpu_memory_utilization": 0.92}, None, "no_room"),
    (QWEN, {"kv_dtype": "float16"}, None, "kv_dtype_refused"),
    (QWEN, {"kv_dtype": "int8_per_token_head"}, None, None),
    (QWEN, {"kv_dtype": "int4_per_token_head"}, "value_refused", None),
    ("Qwen/Qwen3-32B-FP8", {"kv_dtype": "fp8_e5m2"}, "kv_dtype_refused", "kv_dtype_refused"),
    ("google/gemma-3-27b-it", {"tp": 4, "dtype": "half"}, "dtype_refused", "dtype_refused"),
    ("Qwen/Qwen3-32B-AWQ", {"quantization": "awq_marlin"}, None, None),
    ("Qwen/Qwen3-32B-AWQ", {"quantization": "fp8"}, *["quantization_conflict"] * 2),
    (QWEN, {"quantization": "awq"}, *["quantization_needs_checkpoint"] * 2),
    (QWEN, {"block_size": 8}, "block_size_refused", "block_size_refused"),
    (QWEN, {"tp": 8, "dcp": 2}, "layout_refused", "layout_refused"),
    (QWEN, {"tp": 16, "dcp": 2}, None, None),
    (QWEN, {"draft_tokens": 2, "draft_method": "mtp"}, "no_draft_head", "no_draft_head"),
    (QWEN, {"draft_tokens": 2, "draft_method": "ngram"}, None, None),
    (QWEN, {"draft_tokens": 2, "draft_model": "Qwen/Qwen3-0.6B"}, None, None),
    (LLAMA_8B, {"draft_tokens": 2, "draft_model": "Qwen/Qwen3-0.6B"}, *["drafter_vocabulary"] * 2),
    (HYBRID, {"pp": 2, "draft_tokens": 1}, "drafts_with_stages", None),
    (QWEN, {"max_model_len": 65536, "allow_long_max_model_len": True}, None, None),
    (QWEN, {"kv_cache_memory_bytes": 70 * GIB}, "no_room", "no_room"),
    (
        QWEN,
        {"enable_chunked_prefill": False, "max_num_batched_tokens": 4096},
        *["context_above_batched_tokens"] * 2,
    ),
    (
        HYBRID,
        {"tp": 2, "enable_prefix_caching": True, "max_num_batched_tokens": 1024},
        "block_above_batched_tokens",
        None,
    ),
    (
        QWEN,
        {"hf_overrides": json.dumps({"rope_parameters": YARN}), "max_model_len": 131072},
        None,
        "context_beyond_model",
    ),
]


@pytest.mark.parametrize(("name", "given", "old", "new"), OLD_AND_NEW)
def test_each_release_refuses_what_its_own_code_does_and_a_mend_starts(name, given, old, new):
    for engine, expected in (("vllm", old), (NEW, new)):
        assert codes(name, engine=engine, **given)[:1] == ([expected] if expected else [])
        changes = mended(name, engine=engine, **given)
        assert bool(changes) == bool(expected)
        kept = {key: value for key, value in (given | changes).items() if value is not None}
        assert verdict_of(judged(name, engine=engine, **kept).findings) == "yes"


def test_the_newer_release_keeps_a_chunk_in_a_window_for_each_batch_in_flight():
    def request_bytes(**given):
        return memory("mistralai/Mistral-7B-v0.1", **given).request_bytes

    token_bytes = 32 * 2 * 8 * 128 * 2
    assert request_bytes() == (768 + 1) * 16 * token_bytes  # A window of 4,096 and a chunk of 8,192
    assert request_bytes(engine=NEW) == (320 + 1) * 64 * token_bytes
    assert request_bytes(engine=NEW, pp=2) == (448 + 1) * 64 * token_bytes // 2
    assert request_bytes(engine=NEW, async_scheduling=False) == (192 + 1) * 64 * token_bytes


def test_prefix_caching_gives_a_hybrids_request_more_states(shared):
    def requests(**given):
        folder = shared / "checkpoints" / "nvidia--Nemotron-H-56B-Base-8K"
        return memory(folder, tp=2, kv_cache_memory_bytes=8 * GIB, **given).concurrency(8192)

    assert requests() == pytest.approx(12.625, abs=0.01)
    assert requests(enable_prefix_caching=True) == pytest.approx(7.07, abs=0.01)
    assert requests(engine=NEW) == pytest.approx(5.0, abs=0.01)


def test_only_the_newer_release_caches_a_hybrids_prefixes_by_default(met):
    def hit_rate(*flags):
        load = ("--input-tokens", 8192, "--prefix-tokens", 7168, "--output-tokens", 16)
        question = ("Qwen/Qwen3.6-35B-A3B-FP8", "--device", H100, *load, "--concurrency", 1)
        return met("estimate", *question, *flags, "--format", "json").json["prefix_hit_rate"]

    assert hit_rate() == 0
    assert hit_rate("--enable-prefix-caching") > 0.5 and hit_rate("--engine", NEW) > 0.5


def test_only_the_older_release_stretches_the_context_by_yarn(tmp_path):
    write(tmp_path, LLAMA | {"max_position_embeddings": 40960, "rope_scaling": YARN})
    assert memory(tmp_path).limits.max_model_len == 131072
    assert memory(tmp_path, engine=NEW).limits.max_model_len == 40960
    stated = json.dumps({"max_position_embeddings": 131072})
    assert memory(tmp_path, engine=NEW, hf_overrides=stated).limits.max_model_len == 131072


def test_an_override_that_is_not_modelled_is_named():
    findings = judged(QWEN, hf_overrides='{"num_hidden_layers": 2}').findings
    assert findings[0].level == "unknown" and "num_hidden_layers" in findings[0].text


@pytest.mark.parametrize("flag", ["--hf-overrides", "--limit-mm-per-prompt"])
@pytest.mark.parametrize("text", ["{", "[1]", '{"text_config": "x", "image": "x"}', "[" * 5000])
def test_broken_json_gets_one_clear_error(met, flag, text):
    assert met("plan", HYBRID, "--device", H100, flag, text).refused(flag)


def test_flash_attention_does_not_read_an_e5m2_cache():
    def kernel(kv_dtype):
        groups = plan(QWEN, H100, kv_dtype=kv_dtype).groups
        return next(group.kernel for group in groups if group.op == "attention")

    assert (kernel("fp8"), kernel("fp8_e5m2")) == ("flash_attn_3", "flashinfer")


def test_an_auto_context_is_the_longest_that_fits(met):
    flags = (LLAMA_8B, "--device", "rtx-4090", "--format", "json")
    whole, fitted = met("plan", *flags).json, met("plan", *flags, "--max-model-len", "auto").json
    assert (whole["verdict"], fitted["verdict"]) == ("no", "yes")
    assert fitted["server"]["max_model_len"] == whole["memory"]["kv_cache_bytes"] // (16 << 17) * 16


@pytest.mark.parametrize(("name", "old", "new"), [(QWEN, 16, 64), (HYBRID, 1056, 1088)])
def test_blocks_are_each_releases_own(name, old, new):
    assert memory(name).fullest.pool.block_tokens == old
    assert memory(name, engine=NEW).fullest.pool.block_tokens == new


def test_the_newer_release_holds_one_block_back():
    given = {"block_size": 64, "max_model_len": 640}
    assert codes(QWEN, num_gpu_blocks_override=10, **given) == []
    assert codes(QWEN, engine=NEW, num_gpu_blocks_override=10, **given) == ["no_room"]
    assert codes(QWEN, engine=NEW, num_gpu_blocks_override=11, **given) == []


@pytest.mark.parametrize(
    ("name", "given", "gib"),
    [
        ("Qwen/Qwen3-30B-A3B", {"pp": 2}, 29.01),
        ("Qwen/Qwen3-30B-A3B", {"pp": 2, "engine": NEW}, 28.44),
        ("Qwen/Qwen3-235B-A22B-FP8", {"tp": 8, "engine": NEW}, 27.67),
        (QWEN, {"dtype": "float32"}, 30.51),
        (QWEN, {"quantization": "fp8"}, 8.79),  # Only the embedding and head stay in 16 bits.
        (QWEN, {"runner": "pooling"}, 14.10),  # It has no head.
    ],
)
def test_weights_are_those_that_the_release_builds(name, given, gib):
    assert memory(name, **given).fullest.weights_bytes / GIB == pytest.approx(gib, rel=0.005)


def test_lora_slots_take_memory():
    slots = {"enable_lora": True, "max_loras": 4, "max_lora_rank": 64}
    extra = memory(QWEN, tp=2, **slots).fullest.weights_bytes
    extra -= memory(QWEN, tp=2).fullest.weights_bytes
    assert 962_592_768 <= extra <= 1_200_160_768  # These are 0.35's buffers, and 0.24's.


def test_a_drafter_takes_weights_and_cache():
    alone, drafter = memory(QWEN), memory("Qwen/Qwen3-0.6B")
    both = memory(QWEN, draft_tokens=2, draft_model="Qwen/Qwen3-0.6B")
    assert both.fullest.weights_bytes == alone.fullest.weights_bytes + drafter.fullest.weights_bytes
    assert both.request_bytes == alone.request_bytes + drafter.request_bytes
    unread = {"draft_tokens": 2, "draft_model": "./no-such-eagle3"}
    assert memory(QWEN, **unread).request_bytes == alone.request_bytes * 37 // 36
    assert "drafter_assumed" in codes(QWEN, level="assumed", **unread)


def test_an_encoder_is_loaded_run_and_named_unless_it_is_left_out():
    small = {"max_num_seqs": 4, "max_num_batched_tokens": 2048}
    whole, text = memory(HYBRID, **small), memory(HYBRID, language_model_only=True, **small)
    assert whole.fullest.weights_bytes - text.fullest.weights_bytes == pytest.approx(0.89e9, 0.02)
    assert whole.activation_bytes > text.activation_bytes + GIB
    assert memory(HYBRID, limit_mm_per_prompt='{"image": 0, "video": 0}', **small) == text
    assert memory(HYBRID, limit_mm_per_prompt='{"video": 0}', **small) == whole
    assert "encoder_run_assumed" in codes("google/gemma-3-27b-it", level="assumed")
    assert "encoder_run_assumed" not in codes(HYBRID, level="assumed", language_model_only=True)


def test_ranks_of_a_dense_model_keep_no_communication_buffers():
    assert memory(QWEN, dp=2).fullest.cache_bytes == memory(QWEN).fullest.cache_bytes
    routed = "Qwen/Qwen3-30B-A3B"
    assert memory(routed, dp=2).non_torch_bytes > memory(routed).non_torch_bytes


def test_the_default_step_holds_no_more_than_its_requests():
    assert memory(QWEN, max_num_seqs=1, max_model_len=2048).limits.max_num_batched_tokens == 2048
    assert memory(QWEN, max_num_seqs=8, max_model_len=2048).limits.max_num_batched_tokens == 8192


def test_gpt_oss_captures_larger_graphs():
    assert memory("openai/gpt-oss-20b").limits.graph_rows[-1] == 1024
    assert memory(QWEN).limits.graph_rows[-1] == 512
    assert memory(QWEN, max_cudagraph_capture_size=64).limits.graph_rows[-1] == 64


def test_context_parallelism_splits_a_latent_cache():
    def request_bytes(dcp):
        return memory("deepseek-ai/DeepSeek-R1", "b200", tp=8, dcp=dcp).request_bytes

    assert request_bytes(1) == 8 * request_bytes(8) == 163840 * 61 * 576 * 2


def test_a_compressed_cache_needs_what_vllm_logged(shared):
    folder = shared / "checkpoints" / "deepseek-ai--DeepSeek-V4-Pro"
    needed = memory(folder, "mi300x", engine=NEW, tp=8, kv_dtype="fp8", aiter=True).request_bytes
    assert needed / GIB == pytest.approx(23.32, rel=0.03)


def test_having_no_rules_is_unknown():
    document = plan("Qwen/Qwen3-0.6B", "tpu-v6e")
    assert document.verdict == "unknown" and document.findings[0].code == "kernel_unknown"


def test_a_setting_that_an_engine_does_not_model_is_unknown():
    assert "flag_not_modelled" in codes(QWEN, level="unknown", engine="trtllm", enable_lora=True)
    assert codes(QWEN, level="unknown", enable_lora=True) == []


def test_a_fit_within_our_error_is_flagged_and_a_mend_is_not_one():
    longest = memory(LLAMA_8B, "l4").longest_tokens
    assert "thin_fit" in codes(LLAMA_8B, "l4", level="assumed", max_model_len=longest)
    changes = mended(LLAMA_8B, "l4")
    assert longest / 2 < changes["max_model_len"] < longest
    assert "thin_fit" not in codes(LLAMA_8B, "l4", level="assumed", **changes)


def test_a_mend_clears_a_doubt_that_it_can_and_changes_nothing_needless():
    wanted = {"max_model_len": 40960, "gpu_memory_utilization": 0.85}
    assert mended(QWEN, "gb10", max_model_len=65536) == wanted
    assert mended("Qwen/Qwen3-30B-A3B", tp=3) == {"tp": None, "pp": 3}
    assert mended("nvidia/Llama-3.1-8B-Instruct-NVFP4", "t4", max_model_len=4096) == {
        "kv_dtype": "fp16"
    }
    assert mended("nvidia/Llama-3.1-70B-Instruct-FP8", "a100-sxm-80") is None


def test_a_miss_gives_its_cause_in_numbers():
    assert "131,072 tokens needs 16.00 GiB" in judged(LLAMA_8B, "l4").findings[0].text
    fix = judged(LLAMA_8B, "l4").findings[0].fix
    assert "--tensor-parallel-size 2" in fix and "--tp " not in fix
    assert "weights (61.02 GiB)" in judged("Qwen/Qwen3-32B", "l4").findings[0].text


def test_unified_memory_is_not_all_free():
    def verdict(share):
        return verdict_of(judged(QWEN, "gb10", gpu_memory_utilization=share).findings)

    assert [verdict(0.85), verdict(0.92), verdict(0.98)] == ["yes", "unknown", "no"]


def test_a_team_can_add_a_refusal_and_a_misspelt_one_is_an_error(met, tmp_path):
    folder = tmp_path / "engines" / "vllm"
    folder.mkdir(parents=True)
    (tmp_path / "DEVICES.toml").write_text("schema = 1\n")

    def check(fact):
        entry = (
            f'id = "ours"\nwhen = {{ {fact} = {{ min = 2 }} }}\ntext = "We never use $pp stages."'
        )
        (folder / "KERNEL_FAMILIES.toml").write_text(f"schema = 1\n[[refusal]]\n{entry}\n")
        return met("plan", QWEN, "--device", H100, "--pp", 2, "--tree", tmp_path, "--format=json")

    assert check("pp").json["findings"][0]["text"] == "We never use 2 stages."
    assert check("dp").json["verdict"] == "yes"
    assert check("ppp").refused("ours", "pp")
