import json
import shlex

import pytest

from met.engines.launch import changed_variables, read_arguments, rewrite
from met.engines.settings import Settings
from met.findings import verdict_of
from tests.plans import workspace
from tools.oracles.parser_check import RECORDS, difference

NEW = "vllm@0.35"


def engine(name):
    return next(workspace().engines(name))


def read(words, name=NEW, **more):
    return read_arguments(engine(name), ["a/b", *shlex.split(words)], **more)


def said(command):
    return " ".join(f"{finding.text} {finding.fix}" for finding in command.findings)


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("--tensor-parallel 2", {"tp": 2}),
        ("--tensor_parallel_size=2", {"tp": 2}),
        ("-tp 4 -tp=2", {"tp": 2}),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("--disable-prefix-caching", {"enable_prefix_caching": False}),
        ("--max-model-len -1", {"max_model_len": -1}),
        ("--max-model-len 25.6k", {"max_model_len": 25600}),
        ("--kv-cache-memory-bytes 8G", {"kv_cache_memory_bytes": 8 << 30}),
        ("-qfp8", {"quantization": "fp8"}),
        ("-O3", {}),
        ("-O0", {"cudagraph_mode": "NONE"}),
        ("-cc.cudagraph_capture_sizes+=1,64,8", {"max_cudagraph_capture_size": 64}),
        ("--cudagraph-capture-sizes 1 64 8", {"max_cudagraph_capture_size": 64}),
        ("--limit-mm-per-prompt.video 0", {"limit_mm_per_prompt": '{"video": 0}'}),
        ("--attention_config.backend FLASHINFER", {"attention_backend": "FLASHINFER"}),
        (
            """-sc '{"method": "mtp", "num_speculative_tokens": 3}'""",
            {"draft_method": "mtp", "draft_tokens": 3},
        ),
        # Dotted keys replace a whole JSON, wherever they stand.
        ("""-sc.method ngram -sc '{"num_speculative_tokens": 3}'""", {"draft_method": "ngram"}),
        ("--served-model-name x y --offload-group-size 0 --load-format safetensors", {}),
    ],
)
def test_flags_are_read_as_vllm_reads_them(words, settings):
    command = read(words)
    assert command.settings == settings | {"trust_remote_code": False}
    assert verdict_of(command.findings) == "yes"


@pytest.mark.parametrize(
    ("name", "words", "told"),
    [
        (NEW, "--max-model-length 8", "Did you mean --max-model-len?"),
        (NEW, "--max-num 8", "begins several flags"),
        (NEW, "--swap-space 4", "no flag --swap-space"),
        (NEW, "--dtype bf16", "no choice 'bf16'"),
        (NEW, "--max-num-seqs 1k", "not a whole number"),
        (NEW, "--gpu-memory-utilization 90", "at most 1"),
        (NEW, "--enforce-eager true", "belongs to no flag"),
        (NEW, "--enforce-eager=true", "takes no value"),
        (NEW, "'--max-model-len 4096'", "joined in one argument"),
        (NEW, "--model c/d", "two checkpoints"),
        (NEW, "-sc {method:mtp}", "not a JSON object"),
        (NEW, "-sc.num_speculative_token 3", "Did you mean num_speculative_tokens?"),
        (NEW, "-cc.pass_config.fuse_all 1", "no key pass_config.fuse_all"),
        (NEW, "--enable-auto-tool-choice", "needs --tool-call-parser"),
        (NEW, "--enable-auto-tool-choice --tool-call-parser hermez", "hermes"),
        ("vllm@0.19", "--linear-backend auto", "no flag --linear-backend"),
        ("sglang", "--tp_size 2", "Did you mean --tp-size?"),
        ("sglang", "--tp 4 --dp 3 --enable-dp-attention", "3 data-parallel ranks of 4"),
        ("sglang@1.0", "--enable-dp-attention", "--attn-dp-size"),
    ],
)
def test_what_the_engine_refuses_is_a_finding_with_its_cause(name, words, told):
    command = read(words, name)
    assert verdict_of(command.findings) == "no"
    assert told in said(command)


@pytest.mark.parametrize(
    ("name", "words", "environment", "named"),
    [
        (NEW, "--enable-eplb", {}, "--enable-eplb"),
        (NEW, "--load-format tensorizer", {}, "--load-format"),
        (NEW, "-sc.draft_tensor_parallel_size 1", {}, "config.draft_tensor_parallel_size"),
        (NEW, "", {"VLLM_MLA_DISABLE": "1"}, "VLLM_MLA_DISABLE"),
        (NEW, "", {"VLLM_ROCM_USE_AITER": None}, "$VLLM_ROCM_USE_AITER"),
        (NEW, "--config c.yaml", {}, "--config"),
        ("vllm@0.99", "--a-future-flag 1", {}, "--a-future-flag"),
        ("trtllm", "--max_beam_width 4", {}, "--max_beam_width"),
    ],
)
def test_what_met_does_not_model_is_unknown_by_name(name, words, environment, named):
    command = read(words, name, environment=environment)
    assert verdict_of(command.findings) == "unknown"
    assert named in said(command)


def test_a_variable_counts_only_in_a_release_that_reads_it():
    environment = {"VLLM_ATTENTION_BACKEND": "FLASHINFER", "VLLM_MLA_DISABLE": "0"}
    assert read("", "vllm@0.11", environment=environment).settings["attention_backend"]
    new = read("", environment=environment)
    assert "attention_backend" not in new.settings and verdict_of(new.findings) == "yes"
    assert "does not read VLLM_ATTENTION_BACKEND" in said(new)


def test_a_parser_from_a_plugin_is_not_refused():
    words = "--enable-auto-tool-choice --tool-call-parser ours --tool-parser-plugin ours.py"
    assert verdict_of(read(words).findings) == "yes"


def test_an_unset_variable_matters_only_where_its_flag_does():
    assert verdict_of(read("--port $PORT", unset={2: "PORT"}).findings) == "yes"
    doubted = read("-tp $TP", unset={2: "TP"})
    assert verdict_of(doubted.findings) == "unknown" and "$TP" in said(doubted)
    for words in (["a/b", "--served-model-name", "x", "$MORE"], ["--model", "a/b", "$MORE"]):
        more = read_arguments(engine(NEW), words, unset={len(words) - 1: "MORE"})
        assert verdict_of(more.findings) == "unknown" and "$MORE" in said(more)


def test_no_value_of_a_secret_is_repeated():
    command = read("--api-keyy=hunter2 --hf-token a hunter2 '--api-key hunter2'")
    assert verdict_of(command.findings) == "no" and "hunter2" not in said(command)


def test_the_command_line_overrides_the_config_file():
    config = {"tensor_parallel_size": 4, "max-model-len": "8k", "enable-prefix-caching": False}
    new, old = (read("--config c.yaml -tp 2", name, config=config) for name in (NEW, "vllm"))
    assert (new.settings["tp"], new.settings["max_model_len"]) == (2, 8000)
    assert new.settings["enable_prefix_caching"] is False
    assert "enable_prefix_caching" not in old.settings  # Before 0.28, vLLM drops a false value.


def test_sglangs_data_parallel_size_is_whole_copies_unless_attention_is_split():
    copies = read("--tp 4 --dp 2", "sglang")
    assert (copies.settings["tp"], copies.copies, "dp" in copies.settings) == (4, 2, False)
    old = read("--tp 4 --dp 2 --enable-dp-attention", "sglang")
    new = read("--tp 4 --attn-dp-size 2", "sglang@1.0")
    assert old.settings == new.settings and (new.settings["tp"], new.settings["dp"]) == (2, 2)


def test_each_release_is_written_in_its_own_spelling():
    settings = Settings(dp=2, enforce_eager=True, kv_dtype="nvfp4", draft_tokens=2)
    old, new = (engine(name).launch.line("a/b", settings) for name in ("sglang", "sglang@1.0"))
    assert "--enable-dp-attention" in old and "--disable-cuda-graph" in old and "fp4_e2m1" in old
    assert "--attn-dp-size 2" in new and "--dp-size" not in new.split()
    assert "--disable-decode-cuda-graph" in new and "--kv-cache-dtype nvfp4" in new


def test_a_rewrite_changes_only_the_words_of_the_changed_settings():
    command = read(
        """--max_model_len=8K --port 1 --spec-tokens 4 -tp 1 -tp 2 -cc '{"mode": 3}' --dtype half"""
    )
    changes = {"max_model_len": 4096, "tp": 4, "dtype": None, "cudagraph_mode": "NONE"}
    changes |= {"draft_tokens": None, "enforce_eager": True, "aiter": True}
    assert shlex.join(rewrite(engine(NEW), command, changes)) == (
        "a/b --max-model-len 4096 --port 1 --tensor-parallel-size 4 "
        """--compilation-config '{"mode":3,"cudagraph_mode":"NONE"}' --enforce-eager"""
    )
    assert changed_variables(engine(NEW), command, changes) == ["VLLM_ROCM_USE_AITER=1"]
    assert rewrite(engine(NEW), command, {}) == list(command.arguments)


@pytest.mark.parametrize(
    ("name", "words", "mended"),
    [
        (NEW, "--max-model-length=8 --swap-space 4 -tp 2", "--max-model-len=8 -tp 2"),
        ("sglang@1.0", "--tp 4 --dp 4 --enable-dp-attention", "--tp 4 --attn-dp-size 4"),
        ("sglang@1.0", "--show-time-cost --tp_size 2", "--tp-size 2"),
    ],
)
def test_a_flag_that_the_release_lacks_is_respelt_or_dropped(name, words, mended):
    command = read(words, name)
    indexed = enumerate(command.arguments)
    respelt = [new for index, word in indexed for new in command.respelt.get(index, [word])]
    assert " ".join(respelt[1:]) == mended
    assert verdict_of(read(mended, name).findings) == "yes"


@pytest.mark.parametrize("version", ["0.24.0", "0.35.0"])
def test_random_lines_are_read_as_vllms_own_parser_read_them(version):
    lines = (RECORDS / f"vllm-{version}.jsonl").read_text().splitlines()
    records = [json.loads(line) for line in lines]

    def differences(name, records):
        rules = engine(name)
        found = (difference(read_arguments(rules, words), answer) for words, answer in records)
        return list(filter(None, found))

    assert differences(f"vllm@{version}", records) == []
    assert differences("vllm@0.19", records[:100])  # control: another release's flags


def test_only_old_releases_take_pairs_in_place_of_json():
    old, new = (read("--limit-mm-per-prompt image=2,video=0", name) for name in ("vllm@0.8", NEW))
    assert old.settings["limit_mm_per_prompt"] == '{"image": 2, "video": 0}'
    assert verdict_of(new.findings) == "no"
