"""`met check`: verdicts, mends, exit codes, outputs and secrets."""

import io
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import met as package
from met.hardware.local import local_gpu_name

CHAT = Path(__file__).resolve().parents[2] / "examples/deploy/chat.yaml"
SMALL = "vllm serve Qwen/Qwen3-8B"


@pytest.fixture
def server(met):
    def check(line, *flags, device="h100-sxm"):
        named = ("--device", device) if device else ()
        (found,) = met("check", "--command", line, *named, *flags, "--format", "json").json[
            "servers"
        ]
        return found

    return check


def codes(found, level):
    return [finding["code"] for finding in found["findings"] if finding["level"] == level]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_sample_deployments_give_their_facts(met, shared, tmp_path, encoding):
    samples = shared / "deployments/files"
    for path in samples.iterdir():
        newline = "\n" if encoding == "utf-8" else "\r\n"
        (tmp_path / path.name).write_text(path.read_text(), encoding, newline=newline)
    checked = met("check", tmp_path, "--checkpoints", shared / "checkpoints", "--format", "json")
    expected = tomllib.loads((samples / "expected.toml").read_text())["server"]
    for found, wanted in zip(checked.json["servers"], expected, strict=True):
        facts = found | found["settings"] | {"file": Path(found["file"]).name}
        facts["starts"] = found["verdict"] != "no"
        unstated = dict.fromkeys(("engine_version", "device", "gpus", "replicas"))
        wanted = unstated | {"starts": True, "unresolved": []} | wanted
        assert {key: facts[key] for key in wanted} == wanted


def test_the_exit_code_follows_the_worst_verdict(met):
    def code(line, *flags):
        return met("check", "--command", line, *flags).code

    assert code(SMALL, "--device", "h100-sxm") == 0
    assert (code(SMALL), code(SMALL, "--allow-unknown")) == (1, 0)
    assert code(f"{SMALL}; {SMALL} -tp 3", "--allow-unknown") == 1
    assert (code("ls"), code("ls", "--allow-empty")) == (2, 0)


@pytest.mark.parametrize(
    ("line", "device"),
    [
        ("vllm serve Qwen/Qwen3-32B-FP8 --seed 3", "l40s"),
        (f"{SMALL} --seed 3 -tp 3", "h100-sxm"),
        (f"{SMALL} --seed 3 --max-model-lenn 4096", "h100-sxm"),
        (f"{SMALL} --seed 3 --attention-backend NONESUCH", "h100-sxm"),
        (f"{SMALL} '--seed 3' --dtype bf16 --enable-prefix-caching true", "h100-sxm"),
        (f"CUDA_VISIBLE_DEVICES=0 {SMALL} --seed 3 -tp 2", "h100-sxm"),
        (f"docker run vllm/vllm-openai {SMALL} --seed 3", "h100-sxm"),
        (
            "cat >c.yaml <<E\nseed: 3\nmax-model-len: 999999\nE\n" + f"{SMALL} --config c.yaml",
            "l40s",
        ),
    ],
)
def test_a_no_comes_with_the_users_line_mended(server, line, device):
    found = server(line, device=device)
    assert found["verdict"] == "no" and "--seed 3" in found["command"]
    assert server(found["command"], device=device)["verdict"] == "yes"


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        ("-tp 2", "yes"),
        ("-tp 2 -dp 2", "no"),
        ("-tp 4 --nnodes 2", "yes"),
        ("-tp 8 --nnodes 2", "no"),
        ("-dp 8 --data-parallel-size-local 2", "yes"),
        ("-tp 4 --distributed-executor-backend ray", "unknown"),
    ],
)
def test_a_layout_is_held_to_the_gpus_given(server, flags, verdict):
    assert server(f"CUDA_VISIBLE_DEVICES=0,1 {SMALL} {flags}")["verdict"] == verdict


def test_only_a_variable_that_matters_is_unknown(server):
    line = "vllm serve Qwen/Qwen3-32B -tp $TP --port $PORT"
    found = server(line, device="l40s")
    assert (found["verdict"], found["unresolved"]) == ("unknown", ["TP"])
    assert server(line, "--env", "TP=4", device="l40s")["verdict"] == "yes"
    assert server(line, "--env", "TP=1", device="l40s")["verdict"] == "no"


def test_a_checkpoint_is_found_by_its_folders_name_or_is_unknown(server):
    assert codes(server("vllm serve /models/ours-v2"), "unknown") == ["checkpoint_unread"]
    found = server("vllm serve /models/Qwen3-8B")
    assert found["verdict"] == "yes" and "checkpoint_by_name" in codes(found, "assumed")


@pytest.mark.parametrize("folder", ["acme--ours-v2", "acme/ours-v2"])
def test_a_mounted_checkpoint_is_found_in_either_layout(server, tmp_path, folder):
    shutil.copytree(CHAT.parents[1] / "checkpoint", tmp_path / folder)
    found = server("vllm serve /models/ours-v2", "--checkpoints", tmp_path)
    assert found["memory"] and "checkpoint_by_name" in codes(found, "assumed")


def test_a_flag_overrides_the_files_version_and_a_bare_name_keeps_it(server):
    line = "docker run vllm/vllm-openai:v0.24.0 Qwen/Qwen3-8B --nonesuch"
    for engine, named in (("vllm", "0.24"), ("vllm@0.35", "0.35")):
        found = server(line, "--engine", engine)
        assert found["engine_version"] == "0.24.0" and named in found["findings"][0]["text"]
    assert "version_assumed" in codes(server(SMALL), "assumed")


def test_the_worst_of_the_allowed_gpus_decides(met, tmp_path):
    terms = (
        "[{matchExpressions: [{key: gpu.product, operator: In, values: [NVIDIA-H200, Tesla-T4]}]}]"
    )
    (tmp_path / "a.yaml").write_text(f"nodeSelectorTerms: {terms}\ncommand: {SMALL}")
    (found,) = met("check", tmp_path, "--format", "json").json["servers"]
    assert (found["device"], found["verdict"]) == ("t4", "no")


@pytest.mark.parametrize("format", ["table", "markdown", "json", "github"])
@pytest.mark.parametrize(
    "line",
    [
        f"HF_TOKEN=opensesame VLLM_API_KEY=opensesame {SMALL} --api-key a opensesame -tp 3",
        f"{SMALL} --hf-token=opensesame -tp 3",
        f"MY_PASSWORD=opensesame; {SMALL} --served-model-name $MY_PASSWORD -tp 3",
        f"{SMALL} --otlp-traces-endpoint https://me:opensesame@host/x?token=opensesame -tp 3",
        f'{SMALL} --model-loader-extra-config \'{{"secret_key": "opensesame"}}\' -tp 3',
        f"{SMALL} --served-model-name hf_opensesame0123456789 -tp 3",
        f"{SMALL} --served-model-name xoxb-12345-opensesame eyJhbGciOi.opensesame -tp 3",
        f'{SMALL} --model-loader-extra-config \'{{"x": "Bearer opensesame"}}\' -tp 3',
        f"{SMALL} '--api-key opensesame'",
        f"{SMALL} --api-kye opensesame",
        f"cat >c.yaml <<E\napi-key: opensesame\nE\n{SMALL} --config c.yaml -tp 3",
        "vllm serve https://me:opensesame@host/model",
    ],
)
def test_a_secret_never_reaches_the_output(met, line, format):
    checked = met("check", "--command", line, "--device", "h100-sxm", "--format", format)
    assert checked.code == 1 and "opensesame" not in checked.out + checked.err


def test_an_annotation_is_on_the_line_of_its_flag(met, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a,b.yaml").write_text(CHAT.read_text().replace("--served-model-name", "--served-name"))
    first = met("check", "a,b.yaml", "--format", "github").out.splitlines()[0]
    assert first.startswith("::error file=a%2Cb.yaml,line=20,title=met check (flag_unknown)::")


def test_standard_input_and_the_python_function_agree_with_a_file(met, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CHAT.read_bytes())))
    (piped,) = met("check", "-", "--format", "json").json["servers"]
    (called,) = package.check(CHAT).servers
    assert (piped["verdict"], piped["command"]) == ("no", called.command)


def test_bad_input_gets_one_error(met, tmp_path):
    (tmp_path / "web.yaml").write_text("image: nginx")
    assert met("check", tmp_path / "web.yaml").refused("web.yaml:1", "no model server")
    assert met("check", tmp_path).refused("no model server")
    assert met("check", tmp_path / "absent").refused("cannot be read")
    assert met("check").refused("nothing to check")
    assert met("check", CHAT, "--env", "TP").refused("--env")
    assert met("check", CHAT, "--device", "h1000").refused("no device")
    assert met("check", CHAT, "--engine", "nonesuch").refused("nonesuch")


def test_a_comment_in_a_launch_line_is_not_read(met):
    line = f"{SMALL} # --tensor-parallel-size 8"
    plan = met("plan", "--from-command", line, "--device", "h100-sxm", "--format", "json")
    assert plan.json["layout"]["tp"] == 1


@pytest.mark.parametrize(
    ("tool", "printed", "device"),
    [
        ("nvidia-smi", "NVIDIA L40S\\nNVIDIA L40S", "l40s"),
        ("amd-smi", '[{"asic": {"market_name": "AMD Instinct MI300X"}}]', "mi300x"),
        ("nvidia-smi", "NVIDIA L40S\\nTesla T4", "several kinds"),
        ("other", "", "neither"),
    ],
)
def test_the_local_device_is_the_drivers(met, tmp_path, monkeypatch, tool, printed, device):
    (tmp_path / tool).write_text(f"#!/bin/sh\nprintf '{printed}'")
    (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    local_gpu_name.cache_clear()
    shown = met("device", "show", "local")
    local_gpu_name.cache_clear()
    assert device in (shown.err if shown.code else shown.out.lower())


def test_the_starter_script_fails_on_a_server_that_will_not_start(met, tmp_path):
    met("init", tmp_path)
    (tmp_path / "chat.yaml").write_text(CHAT.read_text())
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path, "GITHUB_ACTIONS": "true"}
    done = subprocess.run(
        ["sh", "ci/met-check.sh"], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stdout.startswith("::error file=chat.yaml")
