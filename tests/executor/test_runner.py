import numpy as np
import pytest
from msgspec.structs import replace

from met.checkpoint.source import open_folder
from met.circuit.build import build_circuit
from met.commands.run.formats import Formats, prepare
from met.executor.modelled import ModelledExecutor
from met.executor.protocol import device_profile
from met.executor.runner import Runner, generate
from met.executor.tensors import TensorFiles, weight_files
from met.executor.weights import Weights
from met.loader.load import load_model
from met.tree import Tree
from met.workspace import Workspace
from tools.oracles.logits_cases import CASES, NEW_TOKENS, PROMPT
from tools.oracles.logits_weights import expected, seeded, write_checkpoint

KINDS = ["llama", "mistral", "gpt_oss", "deepseek_v3", "qwen3_next", "nemotron_h"]


def quiet(done, total):
    pass


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    workspace = Workspace(Tree())
    # It has no FP8 or FP4 units, so it unpacks quantised weights as transformers did.
    device = workspace.registry.device("a100-sxm-80")

    def runner(config, tensors, **limits):
        folder = write_checkpoint(tmp_path_factory.mktemp("tiny"), config, tensors)
        model, source = load_model(workspace.tree, str(folder)), open_folder(folder)
        program = prepare(workspace, model, device, "vllm", Formats(), len(PROMPT)).program
        weights = Weights(TensorFiles(source, weight_files(source)), build_circuit(model))
        executor = ModelledExecutor(replace(device_profile(device), **limits))
        return Runner(program, executor, weights.load, quiet)

    return runner


def prefill(runner, tokens=PROMPT):
    runner.start(len(tokens) + NEW_TOKENS)
    return runner.forward(tokens, every_logit=True)


def error(runner, case):
    return np.abs(prefill(runner) - expected(case)["logits"][: len(PROMPT)]).max()


@pytest.mark.parametrize("case", CASES)
def test_prefill_and_cached_decoding_agree_with_transformers_and_the_plan(load, case):
    runner, wanted = load(*seeded(case)), expected(case)
    rows = [prefill(runner), *(runner.forward([token]) for token in wanted["tokens"][:-1])]
    logits = np.concatenate(rows)
    assert logits.dtype == np.float32
    np.testing.assert_allclose(logits, wanted["logits"], atol=1e-4, rtol=0)
    assert logits[-NEW_TOKENS:].argmax(axis=1).tolist() == wanted["tokens"].tolist()
    assert runner.executor.snapshot().flops == runner.planned_flops > 0
    assert runner.executor.diagnose().findings == ()


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("mistral", {"sliding_window": 7}),
        ("llama", {"rope_scaling": None}),
        ("deepseek_v3", {"topk_group": 4}),
        ("gpt_oss", {"swiglu_limit": 1.0}),
    ],
)
def test_control_one_changed_attribute_shows_in_the_logits(load, case, change):
    config, tensors = seeded(case)
    assert error(load(config | change, tensors), case) > 1e-2


@pytest.mark.parametrize("case", KINDS)
def test_a_long_prompt_in_pieces_equals_it_whole(load, case):
    runner, tokens = load(*seeded(case)), PROMPT * 7
    whole = prefill(runner, tokens)
    runner.start(len(tokens))
    pieces = [tokens[:2], tokens[2:70], tokens[70:79], tokens[79:]]
    parts = [runner.forward(piece, every_logit=True) for piece in pieces]
    np.testing.assert_allclose(np.concatenate(parts), whole, atol=1e-4)
    assert runner.executor.snapshot().flops == runner.planned_flops


@pytest.mark.parametrize(
    "limits", [{"queue_depth": 3}, {"deadline_ticks": 1}, {"queue_bytes": 50_000}]
)
def test_a_run_flushes_before_the_queue_fills(load, limits):
    runner = load(*seeded("qwen3_next"), **limits)
    assert error(runner, "qwen3_next") < 1e-4
    assert runner.executor.snapshot().flushes > 5


def test_a_run_keeps_only_weights_and_caches_and_evicts_nothing(load):
    config, tensors = seeded("llama")
    runner = load(config, tensors, resident_bytes=200_000)  # the weights take 140,000
    tokens = generate(runner, PROMPT, NEW_TOKENS, quiet).tokens
    assert tokens == expected("llama")["tokens"].tolist()
    seen = runner.executor.snapshot()
    assert (seen.evictions, seen.queued, seen.readbacks) == (0, 0, NEW_TOKENS)
    assert seen.live_allocations == len(tensors) + config["num_hidden_layers"]


def test_a_planted_nan_is_traced_to_its_layer_with_one_readback(load):
    config, tensors = seeded("nemotron_h")
    tensors["backbone.layers.2.mixer.up_proj.weight"][1][5, 3] = np.nan
    runner = load(config, tensors)
    assert generate(runner, PROMPT, 4, quiet).stop == "not_finite"
    before = runner.executor.snapshot().readbacks
    first, *spread = runner.executor.diagnose().findings
    assert (first.site, first.kind, first.count) == ("layers.2.mixer.up_proj", "nan", len(PROMPT))
    assert spread[-1].site == "lm_head"
    assert runner.executor.snapshot().readbacks == before + 1


@pytest.mark.parametrize("root", ["model.language_model.", "language_model.model.", ""])
def test_the_language_model_is_found_under_another_root(load, root):
    config, tensors = seeded("qwen3_5")
    moved = {
        name.replace("model.language_model.", "model.").replace("model.", root): data
        for name, data in tensors.items()
    }
    assert error(load(config, moved), "qwen3_5") < 1e-4


@pytest.mark.parametrize("case", ["qwen3_5_moe_stacked", "mixtral_stacked"])  # oblong, square
def test_stacked_experts_may_be_transposed(load, case):
    config, tensors = seeded(case)
    turned = {
        name: (dtype, data.swapaxes(1, 2) if ".experts." in name else data)
        for name, (dtype, data) in tensors.items()
    }
    assert error(load(config, turned), case) < 1e-4


def test_a_multimodal_wrapper_runs_its_language_model(load):
    config, tensors = seeded("qwen3_5")
    wrapper = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    assert error(load(wrapper | {"text_config": config}, tensors), "qwen3_5") < 1e-4
