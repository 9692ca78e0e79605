"""The lines that met prints pass its own check and vLLM's parser; so do others' launches."""

import os
import shlex
from functools import cache

import pytest

from tools.accuracy.deployments import checked, figures, lasting, recipes, starts
from tools.oracles.parser_check import ask

LOAD = "--device h100-sxm --input-tokens 1024 --output-tokens 256 --tpot-ms 100 --format json"
REMOTE = "nvidia--Llama-3_3-Nemotron-Super-49B-v1"
SEARCHES = [
    ("Qwen/Qwen3-32B --weights fp8 --tp 1", "--quantization fp8"),
    ("Qwen/Qwen3.6-35B-A3B-FP8 --draft-tokens 2 --acceptance 0.7 --tp 1", "--speculative-"),
    ("Qwen/Qwen3-8B --attention-backend triton_attn --tp 2", "--attention-backend triton"),
    ("Qwen/Qwen3-30B-A3B --dp 2 --tp 1 --enforce-eager --no-enable-prefix-caching", "-size 2"),
    (f"{{shared}}/checkpoints/{REMOTE} --tp 2", "--trust-remote-code"),
]
SLIPS = ["", "--tensor-paralel-size 2", "-tp 3", "-tp 4 --swap-space 4", "-tp 4 --max-model-len 1M"]
VLLM = {"vllm@0.24": "0.24.0", "vllm@0.35": "0.35.0"}


def searched(met, shared, engine):
    for words, held in SEARCHES:
        arguments = f"{words.format(shared=shared)} {LOAD} --engine {engine}".split()
        found = met("search", *arguments).json
        for candidate in found["candidates"] or [found["nearest"]]:
            assert held in candidate["command"]
            yield candidate["command"], candidate["device"]


@cache
def mended(engine):
    """The mends of the public launches that vLLM refuses, with the device of each."""
    failures = [one for one in starts() if one.server.engine == "vllm" and not one.starts]
    launches = [(one.command, one.server.device) for one in failures]
    launches += [(f"vllm serve Qwen/Qwen3-32B {words}", "l40s") for words in SLIPS]
    lines = [(checked(line, device, engine).command, device) for line, device in launches]
    return [(line, device) for line, device in lines if line]


@pytest.mark.parametrize("engine", [*VLLM, "sglang@0.5.14", "sglang@1.0"])
def test_a_searched_line_holds_what_the_plan_assumed_and_passes_the_check(met, shared, engine):
    for line, device in searched(met, shared, engine):
        assert checked(line, device, engine).verdict == "yes", line


def test_a_what_if_that_needs_another_checkpoint_has_no_line(met):
    for words in ("Qwen/Qwen3-8B --weights int4", "Qwen/Qwen3-32B-AWQ --weights fp8"):
        found = met("search", *f"{words} --tp 1 {LOAD}".split()).json
        assert found["candidates"][0]["command"] == ""
    load = LOAD.removesuffix(" --format json")
    assert met("search", *f"{words} --tp 1 {load} --emit compose".split()).refused("--emit")


def test_a_checkpoints_own_config_class_must_be_trusted(shared):
    line = f"vllm serve {shared}/checkpoints/{REMOTE} -tp 2 --max-model-len 8192"
    server = checked(line, "h100-sxm")
    assert server.findings[0].code == "remote_code_untrusted"
    assert server.command == f"{line} --trust-remote-code"


@pytest.mark.parametrize("engine", VLLM)
def test_a_mended_line_passes_the_check(shared, engine):
    lines = mended(engine)
    assert len(lines) >= 8
    assert [line for line, device in lines if checked(line, device, engine).verdict != "yes"] == []


@pytest.mark.skipif("MET_ORACLE_PYTHON" not in os.environ, reason="needs the oracle's Python")
@pytest.mark.parametrize("engine", VLLM)
def test_vllms_own_parser_takes_every_printed_line(met, shared, engine):
    lines = [shlex.split(line) for line, _ in (*searched(met, shared, engine), *mended(engine))]
    arguments = [["a/b", *line[line.index("serve") + 2 :]] for line in lines]
    *answers, control = ask(VLLM[engine], [*arguments, ["a/b", "--tp-size", "2"]])
    assert [answer["refusal"] for answer in answers if "refusal" in answer] == []
    assert "refusal" in control


def test_public_launches_get_their_real_outcome(shared):
    found = figures(lasting(starts()))
    assert found["wrong"] <= 1
    assert found["unknown"] <= 0.2 * found["launches"]
    assert found["named"] >= 0.75 * found["failures"]


def test_vllms_own_recipes_start(shared):
    found = figures(recipes())
    assert found["wrong"] <= 0.05 * found["launches"]
    assert found["right"] >= 0.75 * found["launches"]


def test_a_bare_line_is_unknown_where_recent_versions_disagree(shared):
    line = "vllm serve Qwen/Qwen3-8B --calculate-kv-scales"
    engines = (None, "vllm@0.24", "vllm@latest")
    assert [checked(line, "h100-sxm", one).verdict for one in engines] == ["unknown", "yes", "no"]
    assert checked("vllm serve Qwen/Qwen3-8B --swap-space 4", "h100-sxm").verdict == "no"
