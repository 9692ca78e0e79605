import contextlib
import json
import math

import pytest

from met.checkpoint.config import BY_TYPE, WRAPPERS, read_config
from met.checkpoint.family import Family, Wrapper
from met.checkpoint.faults import faults
from met.checkpoint.model import Tower
from met.checkpoint.quantisation import read_quantisation
from met.circuit.build import build_circuit
from met.circuit.schemes import assign_schemes
from met.errors import MetError
from tests.checkpoint.configs import GPTQ, LINEAR, NVFP4, config_of, tensors
from tests.checkpoint.files import LLAMA, LLAMA_PARAMETERS, ROUTED, load, write

TEXT = json.dumps(LLAMA, indent=2)
NEW = LLAMA | {"architectures": ["NextForCausalLM"], "model_type": "next"}
DIMENSIONS = [key for key, value in LLAMA.items() if isinstance(value, int)]


def without(config, *keys):
    return {key: value for key, value in config.items() if key not in keys}


@pytest.fixture
def show(met, tmp_path):
    return lambda config, *flags: met("model", "show", write(tmp_path / "m", config), *flags)


def test_the_count_is_the_one_worked_out_by_hand(tmp_path):
    assert build_circuit(load(tmp_path, LLAMA)).parameters() == LLAMA_PARAMETERS


@pytest.mark.parametrize(
    "saved",
    [
        *(TEXT.encode(each) for each in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("torch_dtype", "dtype").encode(),
        TEXT.replace(": 256", ": 256.0").encode(),
        LLAMA | {"rope_scaling": None, "quantization_config": None, "text_config": None},
        LLAMA | {"rope_theta": math.nan, "initializer_range": math.inf, "clip": math.inf},
    ],
    ids=range(9),
)
def test_a_config_as_people_save_it_reads_as_the_clean_one(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, LLAMA)


def test_an_endless_window_is_none(tmp_path):
    mistral = LLAMA | {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    found = [load(tmp_path, mistral | {"sliding_window": each}) for each in (math.inf, None, 64)]
    assert found[0] == found[1] != found[2]


@pytest.mark.parametrize("key", DIMENSIONS)
@pytest.mark.parametrize("value", [0, -4, 10**12, 2.5, "64", True, [64], math.nan, math.inf])
def test_a_dimension_that_is_no_size_is_refused_by_name(tmp_path, key, value):
    with pytest.raises(MetError) as caught:
        load(tmp_path, LLAMA | {key: value})
    assert caught.value.field == key


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (LLAMA | {"num_hidden_layers": 1025}, "1 to 1,024"),
        (LLAMA | {"hidden_size": 10**6}, "hidden_size"),
        (LLAMA | {"num_key_value_heads": 3}, "does not divide"),
        (ROUTED | {"num_experts_per_tok": 5}, "num_experts_per_tok"),
        (without(LLAMA, "hidden_size") | {"hiden_size": 256}, "if hiden_size is meant"),
        (without(LLAMA, "head_dim") | {"Head_Dim": 32}, "write head_dim"),
        (without(LLAMA, "architectures", "model_type"), "architectures: is missing"),
        (LLAMA | {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config"),
        (LLAMA | {"quantization": {"bits": 4}}, "MLX"),
        (TEXT[:-20].encode(), "not valid JSON"),
        (b"[1]", "not a JSON object"),
        (TEXT.replace("{", '{"hidden_size": 8,').encode(), "given twice"),
        (TEXT.replace("{", '{"x":' + "[" * 40 + "]" * 40 + ",").encode(), "nested deeper"),
        (b"[" * 100_000, "nested deeper"),
        (b" " * (17 << 20), "limit of 16 MiB"),
    ],
    ids=range(15),
)
def test_a_broken_config_names_the_file_and_the_cause(show, config, words):
    assert show(config).refused("config.json", words)


def test_a_default_that_stands_in_for_a_dimension_is_noted(tmp_path):
    assert load(tmp_path, LLAMA).notes == ()
    (note,) = load(tmp_path, without(LLAMA, "num_key_value_heads")).notes
    assert "omits num_key_value_heads" in note


@pytest.mark.parametrize("config", [NEW, NEW | {"model_type": "llama"}])
def test_an_unknown_architecture_with_known_fields_is_a_labelled_guess(tmp_path, config):
    model = load(tmp_path, config)
    assert model.guessed and "NextForCausalLM is not a known architecture" in model.notes[0]
    assert build_circuit(model).parameters() == LLAMA_PARAMETERS


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (NEW | {"conv_width": 4, "loops": 2}, "conv_width, loops"),
        (NEW | {"output_gate": True}, "output_gate"),
        (NEW | {"gated_mlp": False}, "gated_mlp"),
        (NEW | {"hidden_act": "relu2"}, "MLP is gated"),
        (NEW | {"layer_types": ["full_attention", "conv"]}, "'conv'"),
        (LLAMA | {"model_type": "next", "loops": 2}, "loops"),
        ({"architectures": ["GPT2LMHeadModel"], "n_embd": 768, "n_layer": 12}, "n_embd, n_layer"),
    ],
)
def test_an_unknown_architecture_with_unknown_fields_is_refused_by_name(show, config, words):
    assert show(config).refused("not a known architecture", words)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("Qwen2.5-7B-Instruct", 7_615_616_512),
        ("Qwen3-8B", 8_190_735_360),
        ("Qwen3-30B-A3B", 30_532_122_624),
    ],
)
def test_a_renamed_qwen_is_guessed_with_its_published_count(shared, tmp_path, name, count):
    config = json.loads((shared / "checkpoints" / f"Qwen--{name}" / "config.json").read_text())
    model = load(tmp_path, config | {key: NEW[key] for key in ("architectures", "model_type")})
    assert model.guessed and build_circuit(model).parameters() == count


def test_a_known_family_notes_a_field_that_it_does_not_use(tmp_path):
    model = load(tmp_path, LLAMA | {"loops": 2})
    assert not model.guessed and "loops" in model.notes[0]


def test_an_unknown_wrapper_is_a_guess_and_names_what_it_cannot_size(tmp_path):
    outer = {"architectures": ["SeeForConditionalGeneration"], "model_type": "see"}
    model = load(tmp_path, outer | {"text_config": LLAMA, "vision_config": {"n_blocks": 3}})
    assert model.guessed and "vision_config are not counted" in model.notes[-1]


def test_a_wrappers_word_on_the_tied_head_comes_first(tmp_path):
    config = config_of("ministral3")
    assert load(tmp_path, config).tied
    assert not load(tmp_path, config | {"tie_word_embeddings": False}).tied


def test_gemma_4s_shapes_by_layer_read_as_its_own_fields_do(tmp_path):
    gemma = LLAMA | {"architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4_text"}
    gemma |= {"layer_types": ["sliding_attention", "full_attention"], "attention_k_eq_v": True}
    own = load(tmp_path, gemma | {"global_head_dim": 96, "num_global_key_value_heads": 1})
    by_layer = {"per_layer_config": {"1": {"head_dim": 96, "num_key_value_heads": 1}}}
    assert load(tmp_path, gemma | by_layer) == own != load(tmp_path, gemma)


def test_names_from_a_config_stay_text(show):
    shown = show(LLAMA | {"architectures": ["\x1b[2JEvil\n"]})
    assert shown.code == 0 and "\x1b" not in shown.out and "\\x1b[2JEvil\\n" in shown.out
    assert "\\ud800" in show(LLAMA | {"\ud800": 1}, "--format", "json").json["notes"][0]


def places(table):
    for key, value in list(table.items() if isinstance(table, dict) else enumerate(table[:1])):
        yield table, key
        if isinstance(value, dict | list):
            yield from places(value)


@pytest.mark.parametrize(
    "config",
    [
        ROUTED | {"quantization_config": tensors(LINEAR, ignore=["lm_head"])},
        LLAMA | {"quantization_config": GPTQ | {"dynamic": {"+:.*mlp": {"bits": 8}}}},
        NEW | {"quantization_config": NVFP4 | {"ignore": ["lm_head"]}},
        config_of("granitemoehybrid"),
        config_of("step3p7"),
        config_of("glm4_moe_lite") | {"num_hidden_layers": 3, "moe_layer_freq": 1},
    ],
    ids=range(6),
)
def test_no_wrong_value_of_any_field_crashes(config):
    config, outcomes = json.loads(json.dumps(config)), []
    for table, key in places(config):
        kept = table[key]
        for table[key] in (None, 0, -1, 3, 1.5, 10**400, math.nan, True, "x", [], [None], {"a": 1}):
            outcomes.append(False)
            with contextlib.suppress(MetError):
                model, top, text = read_config(config, "config.json")
                if declared := read_quantisation(top, text, None):
                    model = assign_schemes(model, declared.scheme_of)
                outcomes[-1] = not list(faults(model)) and build_circuit(model).parameters() > 0
        table[key] = kept
    assert set(outcomes) == {True, False}


@pytest.mark.parametrize("text_type", [{"model_type": "gemma3_text"}, {}])
def test_a_rope_factor_does_not_stretch_gemma3s_context(text_type):
    stretch = {"max_position_embeddings": 1000, "rope_scaling": {"type": "linear", "factor": 8}}
    gemma = {"model_type": "gemma3", "text_config": stretch | text_type}
    assert read_config(gemma, "config.json")[0].max_tokens == 1000
    assert read_config(LLAMA | stretch, "config.json")[0].max_tokens == 8000  # the control


def test_a_family_carries_its_own_wrapper_respelling_and_caveat(monkeypatch):
    family = Family(
        BY_TYPE["llama"].read,
        "next",
        "",
        wrapper=Wrapper("next_vl", "next", lambda vision, hidden: Tower("vision", 7, 0)),
        respell=lambda c: {"vocab_size": c.size("tokens")},
        caveats={"NextVl": "Nobody has counted it."},
    )
    monkeypatch.setitem(BY_TYPE, "next", family)
    monkeypatch.setitem(WRAPPERS, "next_vl", family.wrapper)
    text = {key: LLAMA[key] for key in LLAMA.keys() - {"model_type", "vocab_size"}}
    config = {
        "architectures": ["NextVl"],
        "model_type": "next_vl",
        "text_config": text | {"tokens": 640},
        "vision_config": {"depth": 1},
    }
    model = read_config(config, "config.json")[0]
    assert (model.vocab, model.towers, model.guessed) == (640, (Tower("vision", 7, 0),), False)
    assert "Nobody has counted it." in model.notes


@pytest.mark.parametrize("name", ["LlamaModel", "LlamaForSequenceClassification"])
def test_a_decoder_that_pools_has_its_layers_and_no_head(name):
    whole = read_config(LLAMA | {"tie_word_embeddings": False}, "config.json")[0]
    model = read_config(LLAMA | {"architectures": [name]}, "config.json")[0]
    assert (model.groups, model.architecture) == (whole.groups, name)
    assert (model.pooling, model.tied, model.guessed) == (True, True, False)
    assert not whole.pooling and not whole.tied
    with pytest.raises(MetError, match="encoder"):
        read_config(LLAMA | {"architectures": [name.replace("Llama", "Bert")]}, "config.json")


def test_a_config_that_brings_its_own_class_is_marked():
    own = LLAMA | {"auto_map": {"AutoConfig": "configuration.Config"}}
    assert [read_config(one, "c")[0].remote_model_type for one in (own, LLAMA)] == ["llama", ""]
