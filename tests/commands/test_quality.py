"""`met circuit run --text`: its figures, its ranking of layers, its fast path and its recipe."""

import numpy as np
import pytest

from met.executor.compare import mean_and_error, score
from met.executor.quantise import dequantise, quantise
from tests.commands.tiny import smol_folder, write_tiny
from tools.oracles import logits_cases as cases
from tools.oracles.logits_weights import expected

WORDS = " ".join(f"w{token}" for token in cases.PROMPT)


@pytest.fixture
def report(met, tmp_path):
    (tmp_path / "text.txt").write_text(WORDS)

    def run(checkpoint, *flags, text=tmp_path / "text.txt"):
        usual = ("--device", "b200", "--text", text, "--format", "json")
        return met("circuit", "run", checkpoint, *usual, *flags)

    return run


def test_smollm2s_figures_and_worst_layers_agree_with_torch(report):
    flags = ("--weights", "nvfp4", "--text-tokens", cases.PROSE_TOKENS)
    found = report(smol_folder(), *flags, text=cases.PROSE).json["quality"]
    wanted = expected("quality")
    assert found["reference_perplexity"] == pytest.approx(wanted["reference_perplexity"], rel=1e-3)
    # A value on the edge between two FP4 codes may round either way, and that spreads.
    assert found["perplexity"] == pytest.approx(wanted["perplexity"], rel=0.15)
    assert found["kl"] == pytest.approx(wanted["kl"], rel=0.15)
    worst = {effect["layer"] for effect in found["layers"][:5]}
    assert len(worst & set(np.argsort(-wanted["layer_kls"])[:5].tolist())) >= 4


def test_perplexity_is_that_of_transformers_logits(report, tmp_path):
    logits = expected("llama")["logits"][: len(cases.PROMPT) - 1].astype(float)
    likelihoods = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    wanted = np.exp(-np.log(likelihoods[np.arange(len(logits)), cases.PROMPT[1:]]).mean())
    found = report(write_tiny(tmp_path)).json["quality"]
    assert found["perplexity"] == found["reference_perplexity"] == pytest.approx(wanted, rel=1e-3)
    assert (found["kl"], found["layers"]) == (0, [])


def test_the_layer_that_a_format_cannot_hold_is_first(report, met, tmp_path):
    def silence_others(tensors):
        for name, (_, values) in tensors.items():
            writes_residual = name.endswith(("down_proj.weight", "o_proj.weight"))
            if writes_residual and ".layers.1." not in name:
                values[:] = 0

    folder = write_tiny(tmp_path, edit=silence_others)
    quality = report(folder, "--weights", "nvfp4").json["quality"]
    assert [(one["layer"], one["kl"]) for one in quality["layers"]] == [(1, quality["kl"]), (0, 0)]
    assert quality["kl"] > 0
    flags = ("--device", "b200", "--prompt", WORDS, "--weights", "nvfp4", "--format", "json")
    assert met("circuit", "run", folder, *flags).json["change"]["worst_layers"][0]["layer"] == 1


@pytest.mark.parametrize(
    "format", ["fp8/tensor", "fp8/block128", "mxfp8/g32", "nvfp4/g16", "mxfp4/g32", "int4/g32"]
)
def test_the_fast_path_rounds_to_the_same_values_bit_for_bit(format):
    random = np.random.default_rng(0)
    matrix = (random.normal(size=(256, 250)) * 4.0 ** random.integers(-8, 3, (256, 250))).astype(
        "f4"
    )
    matrix[:16] = random.integers(-48, 49, (16, 250)) / 8  # Many of these are ties.
    exact, fast = (dequantise(quantise(matrix, format, fast=fast)) for fast in (False, True))
    assert np.array_equal(exact, fast) and not np.array_equal(exact, matrix)


@pytest.mark.parametrize("case", ["llama", "qwen3_moe", "deepseek_v3", "nemotron_h"])
def test_the_fast_path_reports_what_the_exact_one_does(report, tmp_path, case):
    folder, formats = write_tiny(tmp_path, case), ("--weights", "nvfp4", "--weights", "fp8")
    fast, exact = (report(folder, *formats, *more).json for more in ((), ("--exact",)))
    pairs = zip(*([one["quality"], *one["comparisons"]] for one in (fast, exact)), strict=True)
    for ours, wanted in pairs:
        for key in ("kl", "perplexity"):
            assert ours[key] == pytest.approx(wanted[key], rel=2e-3)
    assert fast["quality"]["kl"] > 2 * fast["comparisons"][0]["kl"] > 0  # control


def test_a_recipe_is_written_then_verified_by_run_and_priced_by_plan(
    report, met, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert met("init").code == 0
    folder, instances = write_tiny(tmp_path), tmp_path / "kernels/circuits/INSTANCES.toml"
    before = instances.read_text()
    flags = ("--weights", "nvfp4", "--recipe-out", instances, "--wide-layers", 1)
    written = report(folder, *flags).json
    narrow, (mixed,) = written["quality"], written["comparisons"]
    assert instances.read_text().startswith(before.rstrip())
    assert (
        mixed["kl"] == narrow["layers"][1]["kl"]
        and mixed["weights_bytes"] > narrow["weights_bytes"]
    )
    assert report(folder, "--precision", "recipe").json["quality"]["kl"] == mixed["kl"]
    plan = met("plan", folder, "--device", "b200", "--precision", "recipe", "--format", "json").json
    downs = {one["layers"]: one["weight_format"] for one in plan["groups"] if one["op"] == "linear"}
    worst, other = (str(effect["layer"]) for effect in narrow["layers"])
    assert (downs[worst], downs[other]) == ("bf16", "nvfp4/g16")
    assert report(folder, *flags).refused("already has a recipe")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_saved_on_windows_gives_the_same_report(report, tmp_path, encoding):
    folder, saved = write_tiny(tmp_path), tmp_path / "windows.txt"
    saved.write_bytes(WORDS.replace(" ", "\r\n").encode(encoding))
    assert report(folder, text=saved).json == report(folder).json


def test_bad_requests_are_refused(report, met, tmp_path):
    folder = write_tiny(tmp_path)
    (tmp_path / "word.txt").write_text("w3")
    assert report(folder, text=tmp_path / "word.txt").refused("word.txt", "one token")
    assert report(folder, text=tmp_path / "absent.txt").refused("absent.txt")
    assert report(folder, "--prompt", "w1").refused("--text")
    assert report(folder, "--recipe-out", tmp_path / "r.toml").refused("--weights nvfp4")
    twice = ("--prompt", "w1", "--weights", "fp8", "--weights", "int8")
    assert met("circuit", "run", folder, "--device", "b200", *twice).refused("--text")


def test_kl_divergence_is_from_the_reference():
    p, q = np.log([[0.5, 0.5]]), np.log([[0.9, 0.1]]) + 7
    found = score(p, q, [1])
    assert found.divergences == pytest.approx([np.log(5 / 3)])
    assert found.surprises == pytest.approx([np.log(10)])


def test_the_sampling_error_counts_that_near_tokens_are_alike():
    # Three batches have the means 0, 3 and 6, whose standard deviation is 3.
    assert mean_and_error(np.repeat([0.0, 3, 6], 3)) == pytest.approx((3, 3 / 3**0.5))
    assert mean_and_error(np.tile([0.0, 3, 6], 3)) == (3, 0)
