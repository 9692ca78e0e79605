"""Each dialect's lists, matched as in vLLM 0.24's `model_executor/layers/quantization`."""

import pytest

from met.checkpoint.dialects import names
from met.errors import MetError
from tests.checkpoint.configs import AWQ, BNB, FP8, GPTQ, LINEAR, MIXED, NVFP4, tensors
from tests.checkpoint.files import LLAMA, ROUTED, load, schemes

FIRST = "model.layers.0"
QKV = [f"{FIRST}.self_attn.{letter}_proj" for letter in "qkv"]


@pytest.fixture
def read(tmp_path):
    return lambda q, base=LLAMA: load(tmp_path, base | {"quantization_config": q})


def unquantised(model):
    """As `0.o_proj`, in one string."""
    plain = (name.split(".") for name, scheme in schemes(model).items() if scheme is None)
    return " ".join(".".join(parts[2:3] + parts[-1:]) for parts in plain)


@pytest.mark.parametrize(
    ("quantisation", "expected"),
    [
        (FP8, "lm_head"),
        (FP8 | {"ignored_layers": ["o_proj", FIRST]}, "lm_head"),
        (FP8 | {"modules_to_not_convert": QKV}, "0.qkv_proj lm_head"),
        (FP8 | {"ignored_layers": ["x"], "modules_to_not_convert": QKV}, "lm_head"),
        (FP8 | {"ignored_layers": [f"{FIRST}.mlp.gate_up_proj"]}, "0.gate_up_proj lm_head"),
        (NVFP4, ""),
        (NVFP4 | {"ignore": ["o_proj"]}, "0.o_proj 1.o_proj"),
        (NVFP4 | {"ignore": ["*.1.mlp.d*", "lm_head"]}, "1.down_proj lm_head"),
        (NVFP4 | {"ignore": ["0.self_attn*"]}, "0.qkv_proj 0.o_proj"),
        (NVFP4 | {"ignore": QKV}, "0.qkv_proj"),
        (tensors(LINEAR), "lm_head"),
        (tensors((["Linear", "lm_head"], 4), ignore=["o_proj", "re:o_proj"]), ""),
        (tensors(LINEAR, ignore=["re:.*o_proj"]), "0.o_proj 1.o_proj lm_head"),
        (tensors(LINEAR, ignore=[f"{FIRST}.self_attn.qkv_proj"]), "0.qkv_proj lm_head"),
        (tensors(LINEAR, ignore=[r"re:(?!model\.layers)"]), "lm_head"),
        (tensors((["re:.*(qkv|gate_up|down)_proj"], 4)), "0.o_proj 1.o_proj lm_head"),
        (AWQ | {"modules_to_not_convert": ["1.mlp"]}, "1.gate_up_proj 1.down_proj lm_head"),
        (AWQ | {"lm_head": True}, ""),
        (GPTQ | {"lm_head": True}, ""),
        (GPTQ | {"dynamic": {"-:.*0.self_attn.qkv_proj": {}, "-:mlp": {}}}, "0.qkv_proj lm_head"),
        (
            GPTQ | {"lm_head": True, "modules_in_block_to_quantize": [["self_attn"], ["0.mlp"]]},
            "1.gate_up_proj 1.down_proj lm_head",
        ),
        (BNB | {"llm_int8_skip_modules": ["o_proj", "down"]}, "0.o_proj 1.o_proj lm_head"),
        (BNB | {"llm_int8_skip_modules": [f"{FIRST}.mlp"]}, "0.gate_up_proj 0.down_proj lm_head"),
    ],
)
def test_a_list_excludes_what_it_does_in_vllm(read, quantisation, expected):
    assert unquantised(read(quantisation)) == expected


@pytest.mark.parametrize(
    ("quantisation", "expected"),
    [
        (FP8 | {"ignored_layers": [f"{FIRST}.mlp.experts.3.up_proj"]}, "0.experts lm_head"),
        (FP8 | {"ignored_layers": [f"{FIRST}.mlp.gate"]}, "lm_head"),
        (NVFP4 | {"ignore": [f"{FIRST}.mlp.experts.3.up_proj"]}, "0.experts"),
        (tensors(LINEAR, ignore=["re:.*0.mlp.experts"]), "0.experts lm_head"),
        (GPTQ | {"modules_in_block_to_quantize": ["self_attn"]}, "lm_head"),
        (
            {"quant_method": "mxfp4", "modules_to_not_convert": ["experts"]},
            "0.qkv_proj 1.qkv_proj 0.o_proj 1.o_proj lm_head",
        ),
    ],
)
def test_a_layers_experts_go_together(read, quantisation, expected):
    assert unquantised(read(quantisation, ROUTED)) == expected


@pytest.mark.parametrize(
    "quantisation",
    [
        FP8 | {"ignored_layers": QKV[:1]},
        NVFP4 | {"ignore": QKV[:1]},
        MIXED
        | {"quantized_layers": {QKV[0]: {"quant_algo": "FP8"}, QKV[1]: {"quant_algo": "NVFP4"}}},
        tensors(LINEAR, ignore=QKV[:1]),
        AWQ | {"modules_to_not_convert": ["k_proj"]},
        GPTQ | {"modules_in_block_to_quantize": ["q_proj"]},
    ],
)
def test_the_parts_of_a_fused_layer_must_agree(read, quantisation):
    with pytest.raises(MetError, match=r"parts of model.layers.0.self_attn.qkv_proj differ"):
        read(quantisation)


def test_the_first_target_wins_but_a_repeated_one_takes_the_later_scheme(read):
    down = f"{FIRST}.mlp.down_proj"
    assert schemes(read(tensors((["re:.*down"], 8), ([down], 4))))[down].weight == "int8/g128"
    assert schemes(read(tensors(([down], 8), ([down], 4))))[down].weight == "int4/g128"
    assert schemes(read(tensors(LINEAR, ([down], 8))))[down].weight == "int8/g128"


def test_named_parts_under_a_linear_target_warn_that_vllm_differs(read):
    assert "may fail to load" in read(tensors(LINEAR, (QKV, 8))).notes[0]
    assert not read(tensors((QKV, 8))).notes


def test_gptq_overrides_change_bits_by_pattern(read):
    found = schemes(read(GPTQ | {"dynamic": {"+:.*1.mlp": {"bits": 8}}}))
    weights = [found[f"model.layers.{layer}.mlp.down_proj"].weight for layer in (0, 1)]
    assert weights == ["int4/g128", "int8/g128"]


def test_a_mixed_table_leaves_the_unlisted_unquantised_and_may_be_in_the_side_file(tmp_path):
    table = {"quantized_layers": {QKV[0]: {"quant_algo": "FP8"}}}
    side = {"hf_quant_config.json": {"quantization": MIXED | table}}
    found = schemes(load(tmp_path, LLAMA | {"quantization_config": MIXED}, side))
    assert [name for name in found if found[name]] == [f"{FIRST}.self_attn.qkv_proj"]


def test_the_config_outranks_the_side_file_which_outranks_the_older_key(tmp_path):
    side = {"hf_quant_config.json": {"quantization": NVFP4 | {"kv_cache_quant_algo": "FP8"}}}
    first = load(tmp_path, LLAMA | {"quantization_config": AWQ}, side)
    assert (first.stored[0].scheme.dialect, first.kv_format) == ("awq", "")
    second = load(tmp_path, LLAMA | {"compression_config": AWQ}, side)
    assert (second.stored[0].scheme.dialect, second.kv_format) == ("modelopt", "fp8")
    assert load(tmp_path / "alone", LLAMA | {"compression_config": AWQ}).stored == first.stored


def test_a_cache_scheme_turns_the_cache_to_fp8(read):
    assert (
        read(tensors(LINEAR) | {"kv_cache_scheme": {"type": "float", "num_bits": 8}}).kv_format
        == "fp8"
    )
    integer = read(tensors(LINEAR) | {"kv_cache_scheme": {"type": "int", "num_bits": 8}})
    assert integer.kv_format == "" and "does not turn on" in integer.notes[0]


def test_compressed_tensors_turns_on_no_latent_cache(read):
    latent = ROUTED | {"architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2"}
    latent |= dict.fromkeys(
        (
            "kv_lora_rank",
            "qk_rope_head_dim",
            "qk_nope_head_dim",
            "v_head_dim",
            "moe_intermediate_size",
        ),
        128,
    )
    cache = {"kv_cache_scheme": {"type": "float", "num_bits": 8}}
    model = read(tensors(LINEAR) | cache, latent)
    assert model.kv_format == "" and "ignores kv_cache_scheme" in str(model.notes)
    assert read(NVFP4 | cache, latent).kv_format == "fp8"


def test_overlapping_groups_make_the_unsloth_27bs_last_mlps_fp8(shared):
    found = schemes(load(shared / "checkpoints" / "unsloth--Qwen3.8-27B-NVFP4"))
    weights = [found[f"model.language_model.layers.{i}.mlp.down_proj"].weight for i in range(64)]
    assert weights == ["nvfp4/g16"] * 56 + ["fp8/channel"] * 8


def test_the_table_beats_the_groups_so_nvidias_35b_is_weight_only(shared):
    found = schemes(load(shared / "checkpoints" / "nvidia--Qwen3.6-35B-A3B-NVFP4"))
    experts = found["model.language_model.layers.0.mlp.experts"]
    assert (experts.weight, experts.activation) == ("nvfp4/g16", "bf16")


@pytest.mark.parametrize(
    ("quantisation", "words"),
    [
        ({"quant_method": "aqlm"}, "aqlm"),
        ({"bits": 4}, "quant_method: is missing"),
        (AWQ | {"bits": 5}, "bits"),
        (NVFP4 | {"group_size": 32}, "group_size"),
        (FP8 | {"weight_block_size": [128, 0]}, "weight_block_size"),
        (tensors(LINEAR, ignore=["re:("]), "not a regular expression"),
        (tensors(LINEAR, ignore=["re:(.|.|..)*(.|..)*(?<=!)\\1"]), "too long to match"),
        (tensors(LINEAR, ignore=["re:((a{999}){999}){999}"]), "too long to compile"),
        (tensors(LINEAR, ignore=["re:" + "(" * 40 + "a" + ")+" * 40]), "too long to compile"),
        (tensors(LINEAR, ignore=["re:(?x)(a{9 9 9 9}){9 9 9 9}"]), "too long to compile"),
        (tensors(LINEAR, ignore=["re:(?R)"]), "too long to compile"),
        (NVFP4 | {"ignore": ["a" * 3000]}, "longer than"),
    ],
)
def test_what_cannot_be_planned_or_could_hang_is_refused(read, quantisation, words):
    with pytest.raises(MetError, match=words):
        read(quantisation)


@pytest.mark.parametrize(
    "quantisation",
    [
        tensors(LINEAR, ignore=["re:a", "re:b"]),
        GPTQ | {"dynamic": {"-:a": {}}},
        NVFP4 | {"ignore": ["*a?b"]},
        AWQ | {"modules_to_not_convert": ["zzz"]},
    ],
)
def test_matches_that_are_each_quick_have_a_limit_between_them(read, monkeypatch, quantisation):
    read(quantisation)
    ticks = iter(range(10**6))
    monkeypatch.setattr(names, "process_time", lambda: next(ticks) * names.LIST_SECONDS / 5)
    with pytest.raises(MetError, match="for all the modules"):
        read(quantisation)
