import json
import re
import tomllib
from pathlib import Path
from string import Template

import msgspec
import pytest

import met as api
from met.commands.diagnose import command
from met.engines.settings import SETTINGS
from met.measurements.log_rules import load_log_rules
from met.tree import Tree
from tests.conftest import SHARED

CRASH = (Path(__file__).parents[2] / "examples" / "crash.log").read_text().replace("vllm-1  | ", "")
ARGUMENTS = "INFO 03-02 09:14:01 [utils.py:1] non-default args: {'model': 'Qwen/Qwen3-8B', %s}\n"
VLLM = ARGUMENTS % "'dtype': 'float16', 'quantization': 'awq', 'kv_cache_dtype': 'fp8_e5m2'"
SGLANG = (
    "[2026-03-02 09:14:01] server_args=ServerArgs(model_path='Qwen/Qwen3-8B', tp_size=2, "
    "api_key=None, context_length=None, mem_fraction_static=0.3, random_seed=5)\n"
)
ALARM = "ERROR 03-02 09:15:12 [core.py:1] EngineCore failed to start.\n"
WRAPPER = "RuntimeError: Engine core initialization failed. See root cause above.\n"
READY = "INFO:     Application startup complete.\n"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 22.03 GiB of which 1.50 GiB is free.\n"  # noqa: E501
GIB = 2**30


@pytest.fixture
def diagnose(met, tmp_path):
    def diagnose(text, *flags, encoding="utf-8"):
        path = tmp_path / "server.log"
        path.write_bytes(text.encode(encoding))
        return met("diagnose", path, "--format", "json", *flags)

    return diagnose


def test_a_crash_gives_its_cause_its_mend_and_the_plan(diagnose):
    found = diagnose(CRASH, "--device", "l4").json
    assert (found["engine"], found["engine_version"], found["started"]) == ("vllm", "0.24.0", False)
    assert (found["findings"][0]["code"], found["findings"][0]["level"]) == (
        found["cause"],
        "refused",
    )
    assert found["logged"]["kv_cache_bytes"] == 3.25 * GIB
    # 8.19 billion parameters of two bytes; and 36 layers of 8 heads of 128, for keys and values.
    assert found["planned"]["weights_bytes"] == pytest.approx(8.19e9 * 2, rel=0.01)
    assert found["planned"]["request_cache_bytes"] == 40960 * 36 * 8 * 128 * 2 * 2
    assert int(re.search(r"--max-model-len (\d+)", found["command"])[1]) <= 23664
    assert "--api-key" in found["findings"][-1]["text"]


def test_the_mended_command_fits_where_the_logged_one_did_not(diagnose, met):
    found = diagnose(CRASH, "--device", "l4").json
    plan = met("plan", "--from-command", found["command"], "--device", "l4", "--format", "json")
    assert (found["planned_verdict"], plan.json["verdict"]) == ("no", "yes")


def test_the_python_function_gives_the_commands_record(diagnose, tmp_path):
    printed = diagnose(CRASH, "--device", "l4").json
    record = api.diagnose(tmp_path / "server.log", "l4")
    assert {"schema": 1, **json.loads(msgspec.json.encode(record))} == printed


def test_a_log_without_its_arguments_is_planned_from_the_engines_config(diagnose):
    config = (
        "INFO 03-02 09:14:05 [core.py:1] Initializing a V1 LLM engine (v0.24.0) with config: "
        "model='Qwen/Qwen3-8B', max_seq_len=40960, tensor_parallel_size=2, seed=0\n"
    )
    found = diagnose(config + CRASH.split("\n", 2)[2], "--device", "l4").json
    assert found["planned"]["weights_bytes"] == pytest.approx(8.19e9, rel=0.02)
    assert "--tensor-parallel-size 2" in found["command"]


def test_the_plan_mends_only_a_cause_that_it_can_answer(diagnose):
    large = (ARGUMENTS % "'port': 80").replace("8B", "32B")
    assert "--tensor-parallel-size" in diagnose(large + OOM, "--device", "l40s").json["command"]
    taken = diagnose(large + "OSError: Address already in use", "--device", "l40s").json
    assert (taken["planned_verdict"], taken["command"]) == ("no", None)


def test_a_gap_from_the_plan_is_named(diagnose):
    def codes(text):
        return {finding["code"] for finding in diagnose(text, "--device", "l4").json["findings"]}

    assert "weights_gap" not in codes(CRASH)
    assert "weights_gap" in codes(CRASH.replace("15.27", "17.5"))


def test_a_folder_on_the_server_is_planned_as_its_namesake(diagnose):
    for folder in ("/models/Qwen3-8B", "/root/hub/models--Qwen--Qwen3-8B/snapshots/abc"):
        found = diagnose(CRASH.replace("Qwen/Qwen3-8B", folder), "--device", "l4").json
        assert (found["checkpoint"], bool(found["planned"]["weights_bytes"])) == (folder, True)
    found = diagnose(CRASH.replace("Qwen/Qwen3-8B", "/models/ours"), "--device", "l4").json
    assert (found["planned"]["weights_bytes"], found["cause"]) == (None, "cache_too_small")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda line: f"2026-03-02T09:14:01.5Z stderr F {line}",
        lambda line: line.replace(" ", "\xa0"),
        lambda line: f"[pod/vllm-7d9f/server] {line}",
        lambda line: f"Mar 02 09:14:01 host vllm[812]: #033[1;36m{line}#033[0m",
        lambda line: f"\x1b[36m(RayWorkerWrapper pid=9, ip=192.0.2.1)\x1b[0m {line}\r",
        lambda line: json.dumps({"log": f"\x1b[0m{line}\n", "stream": "stderr"}),
        lambda line: json.dumps({"MESSAGE": line, "PRIORITY": "6"}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_prefixes_and_encodings_change_nothing(diagnose, wrap, encoding):
    wrapped = "".join(wrap(line) + "\n" for line in CRASH.splitlines())
    assert diagnose(wrapped, encoding=encoding).json == diagnose(CRASH).json


@pytest.mark.parametrize(
    ("error", "code", "mended"),
    [
        (
            "ValueError: Free memory on device cuda:0 (40.0/80.0 GiB) on startup is less than "
            "desired GPU memory utilization (0.9, 72.0 GiB).",
            "gpu_memory_taken",
            "--gpu-memory-utilization 0.49",
        ),
        (
            "pydantic_core._pydantic_core.ValidationError: 1 validation error for ModelConfig\n"
            "  Value error, User-specified max_model_len (65536) is greater than the derived "
            "max_model_len (max_position_embeddings=40960.0 or model_max_length=None in",
            "context_beyond_model",
            "--max-model-len 40960",
        ),
        (
            "ValueError: The model's max seq len (32768) is larger than the maximum number of "
            "tokens that can be stored in KV cache (4112).",
            "cache_too_small",
            "--max-model-len 4112",
        ),
        (
            "ValueError: Chunked MM input disabled but max_tokens_per_mm_item (2496) is larger "
            "than max_num_batched_tokens (2048).",
            "step_too_small",
            "--max-num-batched-tokens 2496",
        ),
        (
            "RuntimeError: Worker failed with error 'max_num_seqs (256) exceeds available Mamba "
            "cache blocks (95).', please check the stack trace above for the root cause",
            "too_few_state_blocks",
            "--max-num-seqs 95",
        ),
        (
            "ValueError: fp8_e5m2 kv-cache is not supported with fp8 checkpoints.",
            "kv_dtype_refused",
            "8B",
        ),
        (
            "KeyError: 'qwen9'\nValueError: The checkpoint you are trying to load has model type "
            "`qwen9` but Transformers does not recognize this architecture.",
            "unknown_architecture",
            None,
        ),
        ("vllm: error: unrecognized arguments: --swap-space 4", "unknown_flag", None),
        ("RuntimeError: NCCL error: remote process exited\n" + OOM, "out_of_gpu_memory", None),
        (
            "RuntimeError: NCCL error: unhandled error (run with NCCL_DEBUG=INFO)",
            "nccl_failed",
            None,
        ),
        (
            "TypeError: first\nRuntimeError: NCCL error: x\nValueError: last",
            "unrecognised_error",
            None,
        ),
        ("", "cause_not_in_log", None),
    ],
)
def test_the_first_real_cause_is_found_under_the_wrapper(diagnose, error, code, mended):
    noise = "WARNING 03-02 09:14:05 [x.py:1] ImportError: no deep_gemm\nOSError: passing trouble\n"
    found = diagnose(VLLM + (noise if error else "") + ALARM + error + "\n" + WRAPPER).json
    if code == "nccl_failed":  # Any other error is preferred to one of NCCL.
        found = diagnose(VLLM + ALARM + error + "\n" + WRAPPER).json
    assert (found["started"], found["cause"]) == (False, code)
    assert (mended in found["command"]) if mended else found["command"] is None
    assert ("e5m2" in (found["command"] or "")) == bool(mended and code != "kv_dtype_refused")
    assert "$" not in found["findings"][0]["text"] + found["findings"][0]["fix"]
    assert ("TypeError: first" in found["findings"][0]["text"]) == (code == "unrecognised_error")


def test_the_advice_for_running_out_of_memory_depends_on_the_stage(diagnose):
    loading = VLLM + "INFO 03-02 09:14:09 [x.py:1] Starting to load model Qwen/Qwen3-8B...\n"
    capturing = loading + "Capturing CUDA graphs (decode, FULL):  10%\n"
    early, late = (diagnose(text + OOM).json["findings"][0] for text in (loading, capturing))
    assert "weights do not fit" in early["fix"]
    assert ("graph capture" in late["text"], "--enforce-eager" in late["fix"]) == (True, True)


def test_an_error_that_the_server_outlives_is_no_failure(diagnose):
    error = "ERROR 03-02 09:14:05 [x.py:1] ValueError: This prompt is too long.\n"
    loading = "INFO 03-02 09:14:09 [x.py:1] Model loading took 15.27 GiB memory\n"
    outcomes = {
        VLLM + error: (False, "unrecognised_error"),
        VLLM + error + loading: (None, None),
        VLLM + error + READY + error: (True, None),
        VLLM + READY + error + "EngineCore encountered a fatal error.\n" + OOM: (
            True,
            "out_of_gpu_memory",
        ),
        READY + CRASH: (False, "cache_too_small"),  # Another service shares the log.
        SGLANG + READY: (True, None),
        SGLANG + READY + OOM: (False, "out_of_gpu_memory"),
    }
    for text, outcome in outcomes.items():
        found = diagnose(text).json
        assert (found["started"], found["cause"]) == outcome


def test_of_several_starts_the_last_with_an_outcome_is_described(diagnose):
    again = CRASH.replace("0.24.0", "0.25.0").partition("(EngineCore pid=71) ERROR")[0]
    assert diagnose(CRASH + again).json["started"] is False
    found = diagnose(CRASH + again + READY).json
    assert (found["started"], found["cause"], found["engine_version"]) == (True, None, "0.25.0")


def test_sglang_sums_one_ranks_pools_and_mends_its_fraction(diagnose):
    lines = [
        f"[2026-03-02 09:15:00 TP{rank}] {line}\n"
        for line in (
            "Load weight end. type=A, avail mem=14.00 GB, mem usage=7.70 GB.",
            "Load weight end. type=B, avail mem=13.00 GB, mem usage=1.00 GB.",
            "KV Cache is allocated. #tokens: 5000, K size: 0.50 GB, V size: 0.50 GB",
            "KV Cache is allocated. #tokens: 5000, KV size: 0.25 GB",
        )
        for rank in (0, 1)
    ]
    logged = diagnose(SGLANG + "".join(lines)).json["logged"]
    assert (logged["draft_weights_bytes"], logged["kv_cache_bytes"]) == (GIB, 1.25 * GIB)
    error = (
        "ValueError: Loaded weights leave no GPU memory for the KV cache under "
        "--mem-fraction-static=0.3. Raise --mem-fraction-static above 0.36 (minimum viable"
    )
    as_dict = "server_args={'model_path': 'Qwen/Qwen3-8B', 'tp_size': 2, 'dp_size': 1}\n"
    for arguments in (SGLANG, as_dict):
        mended = diagnose(arguments + error).json["command"]
        assert mended.startswith("python -m sglang.launch_server --model-path Qwen/Qwen3-8B ")
        assert ("--tp-size 2" in mended, "--mem-fraction-static 0.39" in mended) == (True, True)


@pytest.mark.parametrize(
    "shown",
    [
        ARGUMENTS % "'api_key': ['other-one', 'SECRET']",
        ARGUMENTS % "'hf_token': 'SECRET'",
        ARGUMENTS % "'hf_overrides': {'password': 'SECRET'}",
        ARGUMENTS % "'tokenizer': 'https://user:SECRET@example.org/x'",
        ARGUMENTS % "'model_tag': 'https://example.org/x?sig=SECRET'",
        SGLANG.replace("api_key=None", "admin_api_key='SECRET'"),
        ARGUMENTS % "'proxy_auth': 'SECRET'",
        VLLM + "+ export HF_TOKEN=SECRET\n",
        VLLM + "+ vllm serve x --api-key SECRET\n",
        VLLM + "Authorization: Bearer SECRET\n",
        VLLM,
    ],
)
def test_a_secret_never_reaches_the_output(diagnose, shown):
    secret = "hf_AbCdEfGh0123456789" if shown == VLLM else "opensesame"
    errors = (
        "TypeError: could not use SECRET, said Fred",
        "ValueError: No valid attention backend found for SECRET, said Fred",
    )
    for error in errors:
        outcome = diagnose((shown + error).replace("SECRET", secret))
        assert secret not in outcome.out + outcome.err
        assert "said Fred" in outcome.out  # control: the rest of the message is repeated


def test_stray_bytes_in_a_log_do_no_harm(met, diagnose, tmp_path):
    (tmp_path / "cut.log").write_bytes(CRASH.encode() + "▏▏".encode()[:-1] + b"\0\0\n")
    assert met("diagnose", tmp_path / "cut.log", "--format", "json").json == diagnose(CRASH).json


def test_bad_input_gets_one_error(diagnose, monkeypatch):
    assert diagnose("Dear diary,\n").refused("server.log", "is not a log")
    assert diagnose("").refused("is not a log")
    assert diagnose(CRASH, "--device", "h9000").refused("h9000")
    monkeypatch.setattr(command, "MAX_FILE_BYTES", len(CRASH) - 1)
    assert diagnose(CRASH).refused("limit")


def test_a_team_adds_a_cause_of_its_own(diagnose, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "diagnose.md").read_text()
    rules = re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]
    tree, log = tmp_path / "kernels", VLLM + "ValueError: our plugin takes at most 7 sequences\n"
    (tree / "engines" / "vllm").mkdir(parents=True)
    (tree / "DEVICES.toml").write_text("schema = 1\n")
    assert diagnose(log, "--tree", tree).json["cause"] == "unrecognised_error"
    (tree / "engines" / "vllm" / "log.toml").write_text(rules)
    assert "--max-num-seqs 7" in diagnose(log, "--tree", tree).json["command"]
    (tree / "engines" / "vllm" / "log.toml").write_text(rules.replace("d+)", "d+"))
    assert diagnose(log, "--tree", tree).refused("log.toml", "not a regular expression")


def test_every_message_can_be_filled_in():
    derived = {"during", "memory_fix", "free_share", "roomy_share", *SETTINGS}
    for rules in load_log_rules(Tree()).values():
        for message in (*rules.cause, *rules.warning):
            texts = (message.text, message.fix, *message.mend.values())
            used = {name for text in texts for name in Template(text).get_identifiers()}
            assert used <= derived | re.compile(message.pattern).groupindex.keys()
            assert message.mend.keys() <= SETTINGS.keys()


LOGS = SHARED / "deployments" / "logs"
EXPECTED = tomllib.loads((LOGS / "expected.toml").read_text())["log"] if LOGS.is_dir() else [{}]
CAUSES = {
    "one request of": "cache_too_small",
    "the cache check": "cache_too_small",
    "no error line": "stopped_without_error",
    "no attention backend": "no_attention_kernel",
    "more sequences": "too_few_state_blocks",
    "the weights exceed": "no_room",
}


@pytest.mark.parametrize("expected", EXPECTED, ids=lambda expected: expected.get("file"))
def test_a_published_log_gives_its_expected_facts(shared, diagnose, expected, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    text = (LOGS / expected["file"]).read_bytes().decode()
    found = diagnose(text).json
    logged = {name.replace("_bytes", "_gib"): size for name, size in found["logged"].items()}
    logged |= {name: size and size / GIB for name, size in logged.items() if "_gib" in name}
    got = {"tp": 1} | found["settings"] | logged
    got |= {"model": found["checkpoint"], "engine": found["engine"], "starts": found["started"]}
    got |= {"kv_gib": got["kv_cache_gib"], "kv_tokens": got["kv_cache_tokens"]}
    got |= {"request_gib": got["request_cache_gib"], "mamba_blocks": got["state_blocks"]}
    if expected.get("version_in_file", True):
        assert found["engine_version"] == expected.get("version")
    unread = {"file", "source", "form", "note", "cause", "device", "device_name", "gpus"}
    for name in (expected.keys() | {"starts"}) - unread - {"version", "version_in_file"}:
        assert got[name] == pytest.approx(expected.get(name)), name
    codes = (code for words, code in CAUSES.items() if words in expected.get("cause", ""))
    assert found["cause"] == next(codes, None)
    assert diagnose(text.replace("\n", "\r\n"), encoding="utf-16").json == found
