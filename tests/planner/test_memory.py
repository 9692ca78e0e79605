import pytest
from hypothesis import given
from hypothesis import strategies as st

from met.checkpoint.pins import pinned
from met.circuit.layout import LayoutRefused
from met.engines.settings import Settings
from met.errors import MetError
from met.tree import Tree
from tests.checkpoint.files import LLAMA, write
from tests.plans import GIB, LLAMA_8B, QWEN_27B, plan, read_line, workspace

PINS = st.sampled_from(sorted(pinned(Tree())))


def fit(name, **settings):
    here, chosen = workspace(), Settings(**settings)
    return here.deploy(here.model(name, chosen), here.registry.device("h200"), chosen).memory


def test_the_cache_is_what_vllms_formula_leaves():
    memory = plan(LLAMA_8B, "h100-sxm", gpu_memory_utilization=0.5, max_model_len=8192).memory
    overhead = memory.activation_bytes + memory.non_torch_bytes + memory.graph_bytes
    assert memory.weights_bytes == 2 * 8_030_261_248
    assert memory.kv_cache_bytes == 81079 * 2**19 - memory.weights_bytes - overhead
    token_bytes = 32 * 2 * 8 * 128 * 2
    assert memory.request_cache_bytes == 8192 * token_bytes
    assert memory.kv_cache_tokens == memory.kv_cache_bytes // (16 * token_bytes) * 16


def test_a_hybrid_gets_blocks_as_large_as_its_state():
    # A state is 48 x 128 x 128 FP32 and 10,240 x 3 bf16; a token is 4 x 2 x 256 FP8.
    state_bytes, token_bytes = 48 * 128 * 128 * 4 + 10240 * 3 * 2, 2048
    memory = plan(QWEN_27B, "h100-sxm", max_model_len=4000).memory
    assert memory.block_tokens == 1568 and 1552 * token_bytes < state_bytes <= 1568 * token_bytes
    # Sixteen attention layers take three blocks each, and 48 recurrent ones take one.
    assert memory.request_cache_bytes == (16 * 3 + 48) * 1568 * token_bytes


def test_drafts_widen_a_hybrids_convolution_state():
    state_bytes, token_bytes = 48 * 128 * 128 * 4 + 10240 * (3 + 3) * 2, 2048
    assert 1584 * token_bytes < state_bytes <= 1600 * token_bytes
    assert fit(QWEN_27B, draft_tokens=3).fullest.pool.block_tokens == 1600


@pytest.mark.parametrize(("name", "format"), [("Glm", "fp16"), ("Glm4", "fp32")])
def test_glm_4_runs_in_fp32_where_there_is_no_bf16(tmp_path, name, format):
    config = LLAMA | {"architectures": [f"{name}ForCausalLM"], "model_type": name.lower()}
    assert plan(write(tmp_path / "m", config), "t4").server.kv_format == format


def test_windowed_layers_are_padded_into_groups():
    # Ten global layers, and 52 windowed ones in six groups of ten.
    memory = plan("google/gemma-3-27b-it", "h200", max_model_len=32768).memory
    page_bytes, window_blocks = 16 * 16 * 2 * 128 * 2, (1024 + 8192) // 16 + 1
    assert memory.request_cache_bytes == (10 * 2048 + 60 * window_blocks) * page_bytes


def test_each_remedy_fits_and_the_longest_context_is_the_longest():
    memory = plan(LLAMA_8B, "rtx-4090").memory
    assert not memory.fits
    assert memory.remedies == (f"--max-model-len {memory.longest_request_tokens}", "--tp 2")
    for flags in memory.remedies:
        assert plan(
            LLAMA_8B,
            "rtx-4090",
            **read_line(f"vllm serve x {flags.replace('--tp', '-tp')}").settings,
        ).memory.fits
    assert not plan(
        LLAMA_8B, "rtx-4090", max_model_len=memory.longest_request_tokens + 1
    ).memory.fits
    assert "--kv-dtype fp8" in plan(LLAMA_8B, "rtx-4090", max_model_len=65536).memory.remedies


def test_the_draft_head_is_loaded_only_to_speculate():
    usual, drafting = (plan(QWEN_27B, "h100-sxm", mode).memory for mode in ("decode", "draft"))
    layer = 5120 * (12288 + 2048 + 6144 + 3 * 17408) + 2 * 5120 + 2 * 256
    assert drafting.weights_bytes - usual.weights_bytes == 2 * (layer + 2 * 5120**2 + 3 * 5120)


@pytest.mark.parametrize(
    ("name", "table_bytes", "tables"),
    [(LLAMA_8B, 2 * 128256 * 4096, 0), ("openai/gpt-oss-20b", 2 * 201088 * 2880, 2)],
)
def test_some_families_load_both_tables_on_every_stage(name, table_bytes, tables):
    first, middle, *_ = fit(name, pp=4).stages
    layers_bytes = (fit(name).fullest.weights_bytes - 2 * table_bytes) / 4
    assert round((middle.weights_bytes - layers_bytes) / table_bytes, 3) == tables
    assert round((first.weights_bytes - layers_bytes) / table_bytes, 3) == max(tables, 1)


def test_shared_experts_are_whole_where_tokens_are_split_by_sequence():
    layout = {"tp": 2, "dp": 4, "expert_parallel": True}
    vllm, other = (
        fit("deepseek-ai/DeepSeek-R1", engine=engine, **layout).fullest.weights_bytes
        for engine in ("vllm", "sglang")
    )
    assert vllm - other == pytest.approx(58 * 3 * 7168 * 2048 / 2, rel=0.001)


def test_a_hybrids_groups_are_dealt_over_the_whole_model_not_each_stage():
    # Every sixth layer is global, so the first of 16 stages, with three layers, holds none.
    stages = fit("google/gemma-3-27b-it", pp=16).stages
    page_bytes, blocks = 16 * 16 * 2 * 128 * 2, 2048 + 6 * ((1024 + 8192) // 16 + 1)
    assert {stage.pool.request_bytes(32768, 8192) for stage in stages} == {blocks * page_bytes}


def test_offloading_moves_weights_to_the_host():
    usual, offloaded = (plan(LLAMA_8B, "l4", offload_gib=gib).memory for gib in (0, 4))
    assert usual.weights_bytes - offloaded.weights_bytes == offloaded.offloaded_bytes == 4 * GIB


def test_a_layout_that_spans_nodes_says_so_and_pays_for_the_network():
    def link_us(document):
        return sum(each.roofline_us for each in document.groups if each.op == "all_reduce")

    node, nodes = (plan("meta-llama/Llama-3.1-70B", "h100-sxm", rows=64, tp=tp) for tp in (8, 16))
    assert ["spans nodes" in " ".join(each.notes) for each in (node, nodes)] == [False, True]
    # A ring crosses between the nodes through all eight adapters of each.
    assert link_us(nodes) / link_us(node) == pytest.approx(
        450 / 400 * (15 / 16) / (7 / 8), rel=0.01
    )


def test_an_impossible_layout_gives_the_arithmetic_and_what_works(met):
    refused = met("plan", "Qwen/Qwen2.5-7B-Instruct", "--device", "h100", "--tp", "8")
    assert refused.refused("Qwen2.5-7B-Instruct", "--tp 8", "28 = 8 x 3 + 4", "one of 1, 2, 4 ")


@pytest.mark.parametrize(
    "settings",
    [{"pp": 33}, {"expert_parallel": True}, {"tp": 0}, {"gpu_memory_utilization": float("nan")}],
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(MetError):
        plan(LLAMA_8B, "h100", **settings)


@given(PINS, st.sampled_from(["tp", "pp", "dp"]), st.sampled_from([1, 2, 4, 8]))
def test_more_gpus_never_raise_weights_per_gpu(name, axis, size):
    try:
        fewer, more = fit(name, **{axis: size}), fit(name, **{axis: 2 * size})
    except LayoutRefused:
        return
    assert more.fullest.weights_bytes <= fewer.fullest.weights_bytes


@given(PINS, st.integers(1, 200_000), st.integers(1, 50_000))
def test_a_longer_context_never_lowers_a_requests_cache(name, tokens, more):
    short, long = (fit(name, max_model_len=each).request_bytes for each in (tokens, tokens + more))
    assert 0 < short <= long
