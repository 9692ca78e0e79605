import shlex
import subprocess

import pytest

from met.engines.settings import Settings
from met.errors import MetError
from tests.plans import read_line, workspace

EVERYTHING = Settings(
    tp=2,
    pp=2,
    dp=4,
    expert_parallel=True,
    kv_dtype="fp8",
    gpu_memory_utilization=0.85,
    max_model_len=4096,
    max_num_seqs=64,
    max_num_batched_tokens=1024,
    offload_gib=2.0,
    moe_backend="triton",
    enforce_eager=True,
)


def launch_of(engine):
    return next(workspace().engines(engine)).launch


def launch_command(engine, *arguments):
    return launch_of(engine).line(*arguments)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_a_written_command_reads_back_as_the_settings_that_the_engine_can_spell(engine):
    command = read_line(launch_command(engine, "a/b", EVERYTHING, "v1"))
    assert command.engine.startswith(engine)
    assert (command.checkpoint, command.revision) == ("a/b", "v1")
    assert [finding for finding in command.findings if finding.level != "info"] == []
    lost = set(launch_of(engine).unspelt(EVERYTHING))
    assert lost == (
        {"offload_gib", "moe_backend", "enforce_eager"} if engine == "trtllm" else set()
    )
    expected = {name: value for name, value in EVERYTHING.changed().items() if name not in lost}
    if engine == "trtllm":  # Its flag splits attention over every GPU.
        expected |= {"tp": 1, "dp": 8}
    assert command.settings == expected | {"trust_remote_code": False}


@pytest.mark.parametrize("name", ["a b; touch x", "$(id)`id`", 'it\'s "so"\n'])
def test_a_shell_takes_any_name_as_one_word(name):
    line = launch_command("vllm", name, Settings()).replace("vllm serve", "printf %s", 1)
    assert subprocess.run(["sh", "-c", line], capture_output=True, text=True).stdout == name


def test_other_engines_count_every_gpu_in_their_tensor_size():
    sglang, trtllm = (launch_command(each, "a/b", EVERYTHING) for each in ("sglang", "trtllm"))
    assert "--tp-size 8 --pp-size 2 --dp-size 4 --ep-size 8 --kv-cache-dtype fp8_e4m3" in sglang
    assert "--max-running-requests 256" in sglang and "--enable-dp-attention" in shlex.split(sglang)
    assert "--tp_size 8 --pp_size 2 --ep_size 8" in trtllm and "--enable_attention_dp" in trtllm


def test_a_pasted_line_is_read_and_the_rest_is_named_without_its_values():
    command = read_line(
        "HF_TOKEN=secret vllm serve Qwen/Qwen3-8B \\\n  -tp 2 --max_model_len=32K "
        "--api-key secret --trust-remote-code --no-enforce-eager > log"
    )
    given = {"tp": 2, "max_model_len": 32768, "enforce_eager": False, "trust_remote_code": True}
    assert command.settings == given
    (finding,) = command.findings
    assert finding.text.endswith("ignored: --api-key.")


@pytest.mark.parametrize(
    "line",
    ["", "ollama run x", "vllm serve", "vllm serve 'a", "vllm serve a -tp", "vllm serve a -tp x"],
)
def test_a_line_that_cannot_be_read_is_refused(line):
    with pytest.raises(MetError, match="--from-command"):
        read_line(line)
