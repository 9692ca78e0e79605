import pytest

GIB = 2**30
USED = {"weights_bytes": 20 * GIB, "activation_bytes": 4 * GIB}
USED |= {"non_torch_bytes": GIB, "graph_bytes": GIB}


@pytest.mark.parametrize(
    ("engine", "device", "tokens", "seqs"),
    [
        ("vllm", "h100-sxm", 8192, 1024),
        ("vllm", "gb10", 2048, 256),
        ("vllm", "a100-sxm-80", 2048, 256),
        ("vllm", "l40s", 2048, 256),
        ("vllm@0.35", "h200-sxm", 8192, 1024),
        ("vllm@0.35", "gb10", 2048, 256),
        ("vllm@0.35", "b200", 16384, 1024),
    ],
)
def test_batch_defaults_follow_the_device(catalog, engine, device, tokens, seqs):
    server = catalog(device, engine).server
    assert (server.max_num_batched_tokens, server.max_num_seqs) == (tokens, seqs)


def test_graph_sizes_are_each_engines_own(catalog):
    vllm = catalog("h100-sxm").server
    assert vllm.graph_sizes() == (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
    assert vllm.graph_sizes(max_num_seqs=16) == (1, 2, 4, 8, 16, 24, 32)
    sglang = catalog("h100-sxm", "sglang")
    assert sglang.server.graph_sizes() == (1, 2, 4, 8, 12, *range(16, 257, 8))
    assert sglang.server_for(tp=4).graph_sizes()[-1] == 512
    assert catalog("h100-sxm", "trtllm").server.graph_sizes() == (*range(1, 33), 64, 128)


def test_only_some_models_graphs_sit_outside_the_budget(catalog):
    assert not catalog("l4").server.graphs_in_budget("llama")
    assert catalog("l4").server.graphs_in_budget("qwen3_moe")
    assert catalog("l4", "vllm@0.35").server.graphs_in_budget("llama")


@pytest.mark.parametrize(
    ("engine", "utilization", "cache_gib"),
    [
        ("vllm", 0.5, 40 - 26),
        ("vllm@0.35", 0.5, 40 - 26),
        ("vllm@0.35", 1.0, 80 - 3 - 26),  # the margin is three quarters of the activations
        ("sglang", 0.5, 39.5 - 20),
        ("trtllm", 0.5, (80 - 26) / 2),
    ],
)
def test_memory_rules_match_arithmetic_by_hand(catalog, engine, utilization, cache_gib):
    server = catalog("h100-sxm", engine).server
    assert server.cache_bytes(80 * GIB, utilization, **USED) == cache_gib * GIB


def test_sglang_derives_its_fraction_from_a_reserve(catalog):
    # 512 + 8192 x 1.5 + 256 x 2 + 128 + 58 prefill graphs x 8 = 13904 MiB
    assert catalog("h100-sxm", "sglang").server.default_utilization(81559) == 0.83
    assert catalog("h100-sxm").server.default_utilization(81559) == 0.92
