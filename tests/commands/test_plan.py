import json
import re
import subprocess
import sys

import pytest

from tests.plans import LLAMA_8B, QWEN_27B

DEMO = ("circuit", "plan", QWEN_27B, "--device", "h100-sxm", "--max-num-seqs", "256")
CONTRACT = {
    "model": "checkpoint architecture text_parameters guessed",
    "device": "id",
    "memory": "weights_bytes kv_cache_bytes kv_cache_tokens request_cache_bytes "
    "max_concurrency fits",
    "time": "roofline_us estimate_us upper_us basis bound_level",
}


@pytest.mark.snapshot
@pytest.mark.parametrize(
    "arguments",
    [
        DEMO,
        (*DEMO, "--explain", "--tp", "2"),
        ("plan", LLAMA_8B, "--device", "4090", "--require", "runs,fits"),
        ("plan", "nvidia/Llama-3.1-70B-Instruct-FP8", "--device", "a100-sxm-80"),
        ("plan", "Qwen/Qwen3-235B-A22B-FP8", "--device", "h100", "--tp", "8"),
        ("device", "show", "gb10"),
    ],
    ids=["demo", "explain", "does not fit", "does not run", "refused", "device"],
)
def test_output(met, snapshot, monkeypatch, arguments):
    monkeypatch.setenv("COLUMNS", "100")
    done = met(*arguments)
    assert f"exit {done.code}\n--- stdout\n{done.out}--- stderr\n{done.err}" == snapshot


def test_json_has_the_contracts_keys(met):
    document = met(*DEMO, "--format", "json").json
    assert {"schema", "digest", "engine", "runs", "notes"} <= document.keys()
    for table, keys in CONTRACT.items():
        assert set(keys.split()) <= document[table].keys()
    keys = "site op count kernel weight_format activation_format execution device_execution gap"
    assert set(keys.split()) <= document["groups"][0].keys()


@pytest.mark.parametrize("format", ["table", "markdown", "plan", "json"])
def test_every_report_says_where_its_roofline_comes_from(met, format):
    for device, basis in (("gb10", "measured"), ("l40s", "datasheet")):
        text = met("plan", LLAMA_8B, "--device", device, "--format", format).out
        assert re.search(rf'roofline[^\n]*[(="]{basis}', text)


def test_a_plan_fits_eighty_columns(met, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert max(map(len, met(*DEMO).out.splitlines())) <= 80


def test_require_sets_the_exit_code(met):
    assert met(*DEMO, "--require", "runs,fits").code == 0
    unmet = met(*DEMO, "--require", "native")
    assert unmet.code == 1 and "mlp.down_proj is weight_only" in unmet.err and unmet.out
    assert met(*DEMO, "--require", "fit").refused("did you mean fits")


def test_vllms_spellings_and_sizes_are_aliases(met):
    ours = met(*DEMO, "--tp", "2", "--kv-dtype", "bf16", "--max-model-len", "32768")
    theirs = (
        "--tensor-parallel-size",
        "2",
        "--kv-cache-dtype",
        "bfloat16",
        "--max-model-len",
        "32K",
    )
    assert met(*DEMO, *theirs) == ours != met(*DEMO)


def test_a_serve_line_plans_as_its_flags_do(met):
    line = f"vllm serve {LLAMA_8B} -tp 2 --max-model-len 8k --port 80"
    read = met("plan", "--device", "l4", "--from-command", line, "--format", "json")
    flags = met(
        "plan", LLAMA_8B, "--device", "l4", "--tp", 2, "--max-model-len", 8000, "--format", "json"
    )
    assert read.json["memory"] == flags.json["memory"]
    assert "--port" in read.err and "--port" in read.json["notes"][0]
    assert met("plan", "--device", "l4", "--from-command", line, "--tp", 4).refused("--tp")


@pytest.mark.parametrize(
    "flags",
    [
        ("--rows", "0"),
        ("--rows", "many"),
        ("--mode", "fast"),
        ("--kv-dtype", "int3"),
        ("--engine", "tgi"),
        ("--moe-backend", "x"),
        ("--precison",),
    ],
)
def test_a_bad_flag_is_one_error_with_a_fix(met, flags):
    assert met(*DEMO, *flags).refused()


def test_out_holds_what_stdout_would(met, tmp_path):
    assert met(*DEMO, "--format", "plan", "--out", tmp_path / "a/b.plan").out == ""
    assert (tmp_path / "a/b.plan").read_text() == met(*DEMO, "--format", "plan").out
    assert met(*DEMO, "--out", tmp_path).refused("cannot be written")


def test_names_from_a_config_stay_text(met, tmp_path):
    folder = tmp_path / "[red]x|<img>`\x1b[2J"
    folder.mkdir()
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
    config = {"model_type": "llama", "intermediate_size": 512, "vocab_size": 64, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    table, markdown, saved = (
        met("plan", folder, "--device", "l4", "--format", each).out
        for each in ("table", "markdown", "plan")
    )
    assert "[red]x|<img>`" in table and "\x1b" not in table + markdown + saved
    assert r"\[red\]x\|\<img\>\`" in markdown


def test_a_plan_imports_nothing_heavy():
    script = "import sys\nfrom met.commands.app import main\n"
    script += "try: main(sys.argv[1:])\nfinally: print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, *DEMO], capture_output=True, text=True)
    loaded = set(done.stdout.split())
    assert "msgspec" in loaded and not {"numpy", "huggingface_hub", "rich"} & loaded


def test_waits_leave_out_what_is_zero(met):
    command = ("plan", "Qwen/Qwen3-8B", "--device", "h100-sxm", "--tp", 2)
    streams = met(*command, "--format", "json").json["streams"]
    assert any(each["hidden_us"] == 0 for each in streams)
    (waits,) = (line for line in met(*command).out.splitlines() if line.startswith("Waits"))
    assert "exposed" in waits and " 0 ns" not in waits
