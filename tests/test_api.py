import doctest
from pathlib import Path

import numpy as np
import pytest

import met as package
from met import api

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_examples_in_the_docstrings_hold():
    result = doctest.testmod(api)
    assert result.attempted >= 3 and not result.failed


SHAPE = "Qwen/Qwen3-8B --device l40s --input-tokens 512 --output-tokens 64"


@pytest.mark.parametrize(
    ("words", "call"),
    [
        (
            ["plan", "Qwen/Qwen3-8B", "--device", "l40s", "--rows", "8", "--tp", "2"],
            lambda: package.plan("Qwen/Qwen3-8B", "l40s", rows=8, tp=2),
        ),
        (f"estimate {SHAPE} --concurrency 4".split(), lambda: estimate()),
        (f"search {SHAPE} --max-gpus 1".split(), lambda: search()),
        (["check", EXAMPLES / "deploy"], lambda: package.check(EXAMPLES / "deploy")),
        (["diagnose", EXAMPLES / "crash.log"], lambda: package.diagnose(EXAMPLES / "crash.log")),
    ],
    ids=["plan", "estimate", "search", "check", "diagnose"],
)
def test_a_record_as_a_dict_is_what_the_command_prints(met, words, call):
    assert package.to_dict(call()) == met(*words, "--format", "json").json


def test_a_part_of_a_record_is_that_part_of_its_dict():
    plan = package.plan("Qwen/Qwen3-8B", "l40s")
    assert package.to_dict(plan.memory) == package.to_dict(plan)["memory"]


@pytest.mark.parametrize("flags", [{"tp": "2"}, {"tp": 0}, {"kv_type": "fp8"}, {"mode": "fast"}])
def test_bad_arguments_raise_the_public_error(flags):
    with pytest.raises(package.MetError, match="Fix: "):
        package.plan("Qwen/Qwen3-8B", "l40s", **flags)


LOAD = {"input_tokens": 512, "output_tokens": 64}


def estimate(**flags):
    return package.estimate("Qwen/Qwen3-8B", "l40s", **LOAD | {"concurrency": 4} | flags)


def search(**flags):
    return package.search("Qwen/Qwen3-8B", **LOAD | {"devices": "l40s", "max_gpus": 1} | flags)


@pytest.mark.parametrize(
    ("function", "key", "value"),
    [
        (estimate, "input_tokens", "512"),
        (estimate, "output_tokens", 6.5),
        (estimate, "concurrency", [1, 8]),
        (estimate, "concurrency", True),
        (estimate, "tpot_ms", "30"),
        (estimate, "alpha", None),
        (estimate, "tree", 3),
        (search, "max_gpus", 1.5),
        (search, "prices", {"l40s": "2"}),
        (search, "devices", [4090]),
        (search, "ttft_ms", "fast"),
        (search, "draft_tokens", 2),
    ],
)
def test_an_ill_typed_argument_is_named(function, key, value):
    with pytest.raises(package.MetError, match=f"met.{function.__name__}: {key}"):
        function(**{key: value})


def test_numpys_numbers_are_numbers():
    assert estimate(concurrency=np.int64(4), alpha=np.float64(0.1)) == estimate()
    assert search(prices={"l40s": np.float32(2)}).ranked_by == "cost_per_million_tokens"


@pytest.mark.parametrize("flags", [{"draft_tokens": 2}, {"acceptance": 0.7}])
def test_drafts_and_their_acceptance_go_together(flags):
    with pytest.raises(package.MetError, match="go together"):
        estimate(**flags)
    assert estimate(draft_tokens=2, acceptance=0.7).tpot_ms < estimate().tpot_ms
