"""What an engine is known to refuse is a verdict, and a server is described once."""

import shlex

import pytest

import met as api
from met.api import ServerFlags
from met.engines.settings import SETTINGS

QWEN = ("Qwen/Qwen3-8B", "--device", "h100-sxm")
LOAD = ("--input-tokens", 1024, "--output-tokens", 256)
JSON = ("--format", "json")


def codes(document, level):
    return [finding["code"] for finding in document["findings"] if finding["level"] == level]


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (("--max-model-len", 100000), "context_beyond_model"),
        (("--max-num-seqs", 4096, "--max-num-batched-tokens", 512), "seqs_above_batched_tokens"),
    ],
)
def test_a_refusal_is_a_no_in_plan_estimate_and_search(met, flags, code):
    for requirement in ("starts", "runs", "fits"):
        assert met("plan", *QWEN, *flags, "--require", requirement).code == 1
        assert met("plan", *QWEN, "--require", requirement).code == 0  # control
    plan = met("plan", *QWEN, *flags, *JSON).json
    estimate = met("estimate", *QWEN, *flags, *LOAD, "--concurrency", 8, *JSON).json
    search = met("search", *QWEN, *flags, *LOAD, *JSON).json
    for document in (plan, estimate, search):
        assert (document["verdict"], codes(document, "refused")) == ("no", [code])
        assert document["notes"][0] == document["findings"][0]["text"]
    assert not plan["runs"] and estimate["tpot_ms"] is None and search["candidates"] == []


def test_a_hybrid_with_fewer_state_blocks_than_sequences_is_refused_until_it_is_mended(met):
    hybrid = ("plan", "unsloth/Qwen3.8-27B-NVFP4", "--device", "h100-sxm", *JSON)
    refused = met(*hybrid, "--max-num-seqs", 4096).json
    assert codes(refused, "refused") == ["too_few_state_blocks"]
    assert not refused["memory"]["fits"]
    assert met(*hybrid, *refused["memory"]["remedies"][0].split()).json["verdict"] == "yes"


def test_a_flag_that_is_not_modelled_makes_the_verdict_unknown(met):
    def read(flags):
        line = f"vllm serve Qwen/Qwen3-8B {flags}"
        return met("plan", "--device", "h100-sxm", "--from-command", line, *JSON).json

    doubted = read("--enable-sleep-mode-of-our-own")
    assert doubted["verdict"] != "yes"
    assert "--enable-sleep-mode-of-our-own" in doubted["notes"][0]
    assert read("--port 8000")["verdict"] == "yes"  # control


def test_a_default_that_was_given_still_contradicts_a_pasted_line(met):
    pasted = ("plan", "--device", "l4", "--from-command", "vllm serve Qwen/Qwen3-8B -tp 2")
    assert met(*pasted, "--tp", 1).refused("--tp", "says 2")
    assert met(*pasted, "--tp", 2).code == 0


def test_every_setting_is_an_api_keyword_and_an_error_names_the_keyword():
    assert ServerFlags.__annotations__ == {name: one.hint for name, one in SETTINGS.items()}
    with pytest.raises(api.MetError, match=r"^met\.plan: max_model_len: is 0"):
        api.plan("Qwen/Qwen3-8B", "h100-sxm", max_model_len=0)


def test_a_benchmark_records_every_flag_and_the_load_is_reported_whole(met):
    flags = ("--enforce-eager", "--offload-gib", 2, "--concurrency", 8, "--equal-lengths")
    estimate = met("estimate", *QWEN, *LOAD, *flags, *JSON).json
    assert {"enforce_eager=true", "offload_gib=2"} <= set(shlex.split(estimate["check_command"]))
    assert estimate["load"]["equal_lengths"] is True


def test_a_serve_line_holds_a_flag_or_a_finding_says_that_it_does_not(met):
    search = ("search", *QWEN, *LOAD, *JSON, "--attention-backend")
    spelt = met(*search, "triton", "--engine", "sglang").json
    assert "--attention-backend triton" in spelt["candidates"][0]["command"]
    assert codes(spelt, "unknown") == []
    unspelt = met(*search, "auto", "--engine", "trtllm", "--enforce-eager").json
    assert (unspelt["verdict"], set(codes(unspelt, "unknown"))) == ("unknown", {"flag_not_spelt"})


def test_a_message_names_the_engine_that_it_is_about(met):
    notes = met("plan", "Qwen/Qwen3-0.6B", "--device", "t4", "--engine", "trtllm", *JSON).json[
        "notes"
    ]
    assert any("trtllm@1.3 runs the model in fp16" in note for note in notes)


def add_engine(tree, name, text):
    folder = tree / "engines" / name
    folder.mkdir(parents=True)
    (tree / "DEVICES.toml").write_text("schema = 1\n")
    (folder / "KERNEL_FAMILIES.toml").write_text(f"schema = 1\n{text}")


def test_a_teams_engine_writes_and_reads_its_own_launch_line(met, tmp_path):
    add_engine(
        tmp_path,
        "acme",
        """extends = "vllm"
        [launch]
        command = ["acme-serve", "--weights"]
        programs = []
        [launch.options]
        checkpoint = []
        tp = ["--shards"]
        max_model_len = ["--window"]
        """,
    )
    here = ("--tree", tmp_path, *JSON)
    found = met("search", *QWEN, *LOAD, "--engine", "acme", "--tp", 2, "--kv-dtype", "auto", *here)
    line = found.json["candidates"][0]["command"]
    assert line.startswith("acme-serve --weights Qwen/Qwen3-8B --shards 2 --window ")
    plan = met("plan", "--device", "h100-sxm", "--from-command", line, *here).json
    assert (plan["engine"], plan["layout"]["tp"]) == ("acme", 2)


def test_an_engine_inherits_the_line_of_the_one_that_it_extends(met, tmp_path):
    add_engine(tmp_path, "fork", 'extends = "sglang"\ntimings = "fork"\n')
    found = met("search", *QWEN, *LOAD, "--engine", "fork", "--tree", tmp_path, *JSON).json
    assert "sglang.launch_server" in found["candidates"][0]["command"]


def test_a_row_for_no_setting_is_refused(met, tmp_path):
    add_engine(tmp_path, "acme", 'extends = "vllm"\n[launch.options]\ntpp = ["--shards"]\n')
    refusal = met("plan", *QWEN, "--engine", "acme", "--tree", tmp_path)
    assert refusal.refused("KERNEL_FAMILIES.toml:3", "did you mean tp")
