"""Tiny configs of each family, in the spelling that their publishers use."""

from pathlib import Path

HUB_CACHE = Path(__file__).resolve().parents[2] / ".cache/hub"
VOCAB = 40  # not a multiple of 64, so that the head is padded
PROMPT = [(7 * index * index + 3 * index + 5) % VOCAB for index in range(20)]
NEW_TOKENS = 20
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_PROMPT = "The capital of France is Paris, and the capital of Japan is"
PROSE, PROSE_TOKENS = Path(__file__).resolve().parents[2] / "examples/prose.txt", 128
SMOL_STRIDE = 193  # of its 49,152 logits a row, every this many are kept

_BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
    "dtype": "bfloat16",
}
_ORIGINAL = "original_max_position_embeddings"
_YARN = {"rope_type": "yarn", "factor": 4.0, _ORIGINAL: 64}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, _ORIGINAL: 64}
_ALTERNATE = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_TOP2 = {"num_experts_per_tok": 2}
_QWEN_MOE = _TOP2 | {"num_experts": 4, "moe_intermediate_size": 24}
_SHARED = {"shared_expert_intermediate_size": 48}
_GEMMA = {"head_dim": 8, "tie_word_embeddings": True, "query_pre_attn_scalar": 12}
_GROUPED = _TOP2 | {
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_LATENT = _GROUPED | {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rms_norm_eps": 1e-6,
}
_DELTA = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_conv_kernel_dim": 4,
    "partial_rotary_factor": 0.25,
}
_MAMBA = {
    "head_dim": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 12,
    "n_groups": 2,
    "ssm_state_size": 6,
    "conv_kernel": 4,
    "chunk_size": 8,
    "layer_norm_epsilon": 1e-5,
}
# transformers reads `layer_types`, `mlp_layer_types` and `rope_parameters`; vLLM, the others.
_MIMO = {
    "head_dim": 24,
    "v_head_dim": 16,
    "swa_head_dim": 24,
    "swa_v_head_dim": 16,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "swa_rope_theta": 20.0,
    "partial_rotary_factor": 0.334,
    "hybrid_layer_pattern": [1, 0],
    "mlp_layer_types": ["dense", "sparse"],
    "add_swa_attention_sink_bias": True,
    "attention_value_scale": 0.7,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "n_shared_experts": None,
    "rope_parameters": {
        kind: {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": 0.334}
        for kind, theta in (("sliding_attention", 20.0), ("full_attention", 100.0))
    },
}
_MIXTRAL = _TOP2 | {"num_local_experts": 4, "intermediate_size": 32}


def _case(model_type, prefix, *tables, **fields):
    config = _BASE | {"model_type": model_type, "architectures": [f"{prefix}ForCausalLM"]}
    for table in (*tables, fields):
        config |= table
    return config


def _llama(**fields):
    return _case("llama", "Llama", **fields)


def _phi3(original_tokens):
    factors = {
        "short_factor": [1 + index / 10 for index in range(6)],
        "long_factor": [1.0 + index for index in range(6)],
    }
    fields = {_ORIGINAL: original_tokens, "partial_rotary_factor": 0.75}
    return _case("phi3", "Phi3", fields, rope_scaling={"type": "longrope", **factors})


def _deepseek(version, mscale, **fields):
    scaling = _YARN | {"mscale": mscale, "mscale_all_dim": 0.7}
    names = (f"deepseek_v{version}", f"DeepseekV{version}")
    return _case(*names, _LATENT, rope_scaling=scaling, **fields)


FAMILIES = {
    "llama": _llama(rope_scaling={"rope_type": "llama3", **_LLAMA3}),
    "llama_biased": _llama(
        attention_bias=True,
        mlp_bias=True,
        hidden_act="gelu",
        tie_word_embeddings=True,
        rope_scaling={"rope_type": "dynamic", "factor": 2.0},
    ),
    "mistral": _case("mistral", "Mistral", sliding_window=6, head_dim=24),
    "ministral": _case("ministral", "Ministral", _ALTERNATE, head_dim=16),
    "granite": _case(
        "granite",
        "Granite",
        attention_multiplier=0.1,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        logits_scaling=2.0,
    ),
    "phi3": _phi3(64),
    "phi3_long": _phi3(16),
    "smollm3": _case("smollm3", "SmolLM3", no_rope_layers=[1, 0]),
    "olmo2": _case("olmo2", "Olmo2"),
    # At its published theta: transformers gives windowed layers that one whatever the config says.
    "olmo3": _case(
        "olmo3", "Olmo3", _ALTERNATE, rope_theta=5e5, rope_scaling=_YARN | {"attention_factor": 1.2}
    ),
    "gemma": _case("gemma", "Gemma", _GEMMA, hidden_act="gelu_pytorch_tanh"),
    "gemma2": _case(
        "gemma2",
        "Gemma2",
        _GEMMA,
        sliding_window=6,
        attn_logit_softcapping=3.0,
        final_logit_softcapping=5.0,
    ),
    "gemma3": _case(
        "gemma3_text",
        "Gemma3",
        _GEMMA,
        _ALTERNATE,
        rope_local_base_freq=20.0,
        rope_scaling={"rope_type": "linear", "factor": 4.0},
    ),
    "qwen2": _case(
        "qwen2", "Qwen2", use_sliding_window=True, sliding_window=6, max_window_layers=1
    ),
    "qwen3": _case("qwen3", "Qwen3", head_dim=24, rope_scaling=_YARN),
    "qwen2_moe": _case("qwen2_moe", "Qwen2Moe", _QWEN_MOE, _SHARED),
    "qwen3_moe": _case(
        "qwen3_moe", "Qwen3Moe", _QWEN_MOE, norm_topk_prob=True, mlp_only_layers=[0]
    ),
    "mixtral": _case("mixtral", "Mixtral", _MIXTRAL),
    "gpt_oss": _case(
        "gpt_oss",
        "GptOss",
        _MIXTRAL,
        _ALTERNATE,
        head_dim=16,
        intermediate_size=64,
        swiglu_limit=7.0,
        rope_scaling=_YARN | {"truncate": False},
    ),
    "minimax_m2": _case("minimax_m2", "MiniMaxM2", _MIXTRAL, head_dim=16),
    "glm4_moe": _case(
        "glm4_moe", "Glm4Moe", _GROUPED, head_dim=16, use_qk_norm=True, attention_bias=True
    ),
    "deepseek_v2": _deepseek(2, 0.7, q_lora_rank=None, topk_method="group_limited_greedy"),
    "deepseek_v3": _deepseek(3, 1.0, norm_topk_prob=True),
    "glm4_moe_lite": _case("glm4_moe_lite", "Glm4MoeLite", _LATENT, norm_topk_prob=True),
    "mimo_v2": _case("mimo_v2_flash", "MiMoV2Flash", _GROUPED, _ALTERNATE, _MIMO),
    "qwen3_next": _case("qwen3_next", "Qwen3Next", _DELTA, _QWEN_MOE, _SHARED),
    "qwen3_5": _case("qwen3_5_text", "Qwen3_5", _DELTA),
    "qwen3_5_moe": _case("qwen3_5_moe_text", "Qwen3_5Moe", _DELTA, _QWEN_MOE, _SHARED),
    "nemotron_h": _case(
        "nemotron_h", "NemotronH", _MAMBA, hybrid_override_pattern="M*-M", num_hidden_layers=4
    ),
    "nemotron_3": _case(
        "nemotron_h",
        "NemotronH",
        _MAMBA,
        _GROUPED,
        hybrid_override_pattern="ME*",
        num_hidden_layers=3,
        n_shared_experts=1,
        moe_shared_expert_intermediate_size=48,
        moe_latent_size=16,
    ),
}
# Saved as transformers holds them in memory, with each layer's experts in one tensor.
STACKED = {f"{name}_stacked": FAMILIES[name] for name in ("mixtral", "qwen3_5_moe", "nemotron_3")}


def _compressed(layout, bits, kind, strategy, **weights):
    weights |= {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights}},
    }


# A layout of `logits_weights.LAYOUTS`, and how a config declares it.
DECLARATIONS = {
    "fp8_block": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [32, 32],
    },
    "fp8_tensor": _compressed("float-quantized", 8, "float", "tensor"),
    "fp8_channel": _compressed("float-quantized", 8, "float", "channel"),
    "int8_channel": _compressed("int-quantized", 8, "int", "channel"),
    "int4_packed": _compressed("pack-quantized", 4, "int", "group", group_size=32),
    "nvfp4_packed": _compressed("nvfp4-pack-quantized", 4, "float", "tensor_group", group_size=16),
    "mxfp4_packed": _compressed("mxfp4-pack-quantized", 4, "float", "group", group_size=32),
    "mxfp4_blocks": {"quant_method": "mxfp4"},
}
QUANTISED = {
    layout: FAMILIES["gpt_oss" if layout == "mxfp4_blocks" else "llama"]
    | {"quantization_config": declared}
    for layout, declared in DECLARATIONS.items()
}
CASES = FAMILIES | STACKED | QUANTISED
