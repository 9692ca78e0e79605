"""What people logged and reported, from `reference/field_cases.toml`."""

from statistics import median

import pytest

from met.circuit.layout import LayoutRefused
from met.tree import BUILT_IN
from tests.plans import GIB, plan, stored_as, workspace
from tools.calibration.memory import refit
from tools.field_cases import field_cases

# docs/accuracy.md explains each.
WEIGHTS_MISS = {"gpt-oss-20b-h100-tp2"}
CACHE_MISS = {"qwen36-27b-nvfp4-gb10", "deepseek-v3-b300-dp8-ep"}


@pytest.fixture(scope="module")
def cases(shared):
    return field_cases()


def plan_of(case, **changes):
    return plan(case.folder, case.device, **case.settings | changes)


def logged(cases, key):
    found = [case for case in cases.values() if case.recent and key in case.facts]
    return [(case, plan_of(case).memory) for case in found]


def test_weights_are_within_two_percent(cases):
    errors = {
        case.id: abs(memory.weights_bytes / GIB / case.facts["weights_gib"] - 1)
        for case, memory in logged(cases, "weights_gib")
    }
    assert len(errors) >= 16
    assert {name for name, error in errors.items() if error > 0.02} == WEIGHTS_MISS


def test_the_cache_is_within_one_and_a_half_gib(cases):
    errors = {
        case.id: abs(memory.kv_cache_bytes / GIB - case.facts["kv_gib"])
        for case, memory in logged(cases, "kv_gib")
    }
    assert len(errors) >= 15
    assert {name for name, error in errors.items() if error > 1.5} <= CACHE_MISS
    assert median(errors.values()) <= 0.6


def test_a_token_costs_what_the_log_implies_where_layers_are_alike(cases):
    alike = [
        (case, memory)
        for case, memory in logged(cases, "kv_tokens")
        if len(case.deploy(workspace()).memory.fullest.pool.groups) == 1
    ]
    assert len(alike) >= 9
    for case, memory in alike:
        expected = case.facts["kv_gib"] * GIB / case.facts["kv_tokens"]
        ours = memory.request_cache_bytes / case.facts["max_model_len"]
        assert ours == pytest.approx(expected, rel=0.005), case.id


def test_what_started_fits_and_what_did_not_does_not(cases):
    for case, memory in logged(cases, "weights_gib"):
        assert memory.fits == ("does not start" not in case.facts.get("outcome", "")), case.id


def test_a_hybrids_logged_tokens_follow_from_its_logged_cache(cases):
    case = cases["qwen36-27b-nvfp4-gb10"]
    requests = case.facts["kv_gib"] * GIB / plan_of(case).memory.request_cache_bytes
    assert requests * case.facts["max_model_len"] == pytest.approx(
        case.facts["kv_tokens"], rel=0.03
    )


@pytest.mark.parametrize("name", ["gpt-oss-120b-h100-131k", "llama31-8b-3090-29k"])
def test_one_request_is_larger_than_the_cache_that_an_old_engine_left(cases, name):
    facts, needed_gib = cases[name].facts, plan_of(cases[name]).memory.request_cache_bytes / GIB
    assert needed_gib > facts["kv_gib"]
    by_token = (
        facts.get("kv_needed_gib") or facts["kv_gib"] / facts["kv_tokens"] * facts["max_model_len"]
    )
    assert needed_gib == pytest.approx(by_token, rel=0.005)


def test_the_awq_checkpoint_has_its_stored_size(cases):
    assert plan_of(cases["qwen3-32b-awq-size"]).memory.weights_bytes / GIB == pytest.approx(
        18.0, abs=0.05
    )


def test_none_of_the_calculators_mistakes_is_ours(cases):
    def token_bytes(name):
        short, long = (plan_of(cases[name], max_model_len=n).memory for n in (16_896, 33_792))
        return (long.request_cache_bytes - short.request_cache_bytes) / 16_896

    assert token_bytes("calc-head-dim-qwen3-4b") == 36 * 2 * 8 * 128 * 2  # not 2560 / 32 = 80
    assert token_bytes("calc-mla-kimi-k25") == 61 * 576 * 2
    assert token_bytes("calc-sliding-gemma3-1b") == 4 * 2 * 256 * 2  # only the global layers grow
    assert token_bytes("calc-hybrid-qwen35") == 10 * 2 * 2 * 256 * 2
    assert plan_of(cases["calc-nested-text-config"]).memory.weights_bytes > 54e9


def test_kernel_outcomes_match(cases):
    def kernels(name, element, **changes):
        return {each.kernel for each in stored_as(plan_of(cases[name], **changes), element)}

    assert kernels("qwen38-27b-nvfp4-5090-native", "nvfp4") == {"flashinfer_cutlass"}
    assert kernels("qwen36-27b-nvfp4-gb10-marlin", "nvfp4") == {"marlin"}
    assert all("flashinfer" in each for each in kernels("qwen36-27b-nvfp4-gb10-marlin", "fp8"))
    assert all("triton" in each for each in kernels("gpt-oss-20b-h100-tp2", "mxfp4"))


def test_marlins_padding_explains_the_old_engines_weights(cases):
    case = cases["gpt-oss-120b-h100-marlin"]
    padded, plain = (
        plan_of(case, moe_backend=each).memory.weights_bytes for each in ("marlin", None)
    )
    assert padded / GIB == pytest.approx(case.facts["weights_gib"], rel=0.02)
    assert plain / GIB != pytest.approx(case.facts["weights_gib"], rel=0.02)


def test_refusals_match(cases):
    with pytest.raises(LayoutRefused, match=r"192, is not a multiple of the FP8 block, 128"):
        plan_of(cases["qwen3-235b-fp8-tp8"])
    assert plan_of(cases["qwen3-235b-fp8-tp8"], expert_parallel=True).runs
    with pytest.raises(LayoutRefused, match="32 attention heads do not split over 3"):
        plan_of(cases["gemma3-27b-tp3"])
    assert not plan_of(cases["gpt-oss-120b-sm75"]).runs


def test_the_shipped_overhead_is_the_fit(shared):
    assert refit()["memory.toml"] == (BUILT_IN / "calibration/memory.toml").read_text()
