"""A file gives the same answer when Windows or a spreadsheet has saved it.

Configs, pins, rules, devices, saved plans, kernel dumps, CUDA sources, kernel timings and texts are
held to this beside their other tests.
"""

import json
import re
from pathlib import Path

import pytest

from tests.clone import ROOT

MODEL = "Qwen/Qwen3-8B"
CHECK = "check {} --device l40s --env TP=1"
REPLAY = f"estimate {MODEL} --device h100-sxm --max-num-seqs 2 --traffic {{}}"
DIAGNOSE = "diagnose {} --device h100-sxm"
SCAN = f"kernels scan {ROOT}/examples/fp8_quantise.cu --compile-commands {{}}"


def example(name):
    return (ROOT / "examples" / name).read_text()


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def requests(**more):
    lengths = {"input_length": 30, "output_length": 4, "hash_ids": [0, 1]}
    return json_lines(*({"timestamp": time, **lengths, **more} for time in (0, 1500)))


SGLANG_RESULT = json.loads(example("benchmark.json")) | {
    "backend": "sglang",
    "total_output_tokens_retokenized": 10200,
    "num_prompts": 8,
    "completed": 8,
}
SGLANG_LOG = f"""\
[2026-03-02 09:14:01] server_args=ServerArgs(model_path='{MODEL}', mem_fraction_static=0.1)
[2026-03-02 09:15:00] Load weight end. type=A, avail mem=63.00 GB, mem usage=15.30 GB.
ValueError: Loaded weights leave no GPU memory for the KV cache under --mem-fraction-static=0.1.
"""
COMPOSE = f"""\
services:
  chat:
    image: vllm/vllm-openai:v0.24.0
    command: >
      {MODEL}
      --max-model-len 8192
"""
BUILD = {
    "directory": f"{ROOT}/examples",
    "file": "fp8_quantise.cu",
    "command": "nvcc -arch=sm_89 -c fp8_quantise.cu",
}
FILES = {
    "chat.yaml": (CHECK, example("deploy/chat.yaml")),
    "start.sh": (CHECK, example("deploy/start.sh")),
    "compose.yaml": (CHECK, COMPOSE),
    "Dockerfile": (CHECK, f"FROM python\nCMD vllm serve \\\n  {MODEL} --max-model-len 8192\n"),
    "chat.service": (CHECK, f"[Service]\nExecStart=vllm serve \\\n  {MODEL} -tp 2\n"),
    "config.yaml": (CHECK, f"model: {MODEL}\ntensor-parallel-size: 2\nmax-model-len: 8192\n"),
    "notes.md": (CHECK, f"# Chat\n\n```sh\nvllm serve {MODEL} -tp 2\n```\n"),
    "vllm.log": (DIAGNOSE, example("crash.log")),
    "sglang.log": (DIAGNOSE, SGLANG_LOG),
    "vllm.json": (DIAGNOSE, example("benchmark.json")),
    "sglang.jsonl": (DIAGNOSE, json_lines(SGLANG_RESULT, SGLANG_RESULT | {"max_concurrency": 4})),
    "result.json": ("cost score {}", example("benchmark.json")),
    "runs.csv": ("cost score {}", example("serving_runs.csv")),
    "ours.csv": (REPLAY, "arrival_s,input_tokens,output_tokens\n0,100,7\n1.5,600,9\n"),
    "azure.csv": (
        REPLAY,
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2024-01-01 10:00:00,100,7\n2024-01-01 10:00:02,600,9\n",
    ),
    "burstgpt.csv": (REPLAY, "Timestamp,Request tokens,Response tokens\n5,100,7\n6.5,600,9\n"),
    "vidur.csv": (REPLAY, "arrived_at,num_prefill_tokens,num_decode_tokens\n0,100,7\n1.5,600,9\n"),
    "lengths.csv": (f"{REPLAY} --concurrency 2", "input_length,output_length\n100,7\n600,9\n"),
    "mooncake.jsonl": (REPLAY, requests()),
    "bailian.jsonl": (REPLAY, requests(chat_id=0)),
    "compile_commands.json": (SCAN, json.dumps([BUILD], indent=2)),
}


def notepad(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


def powershell(text):
    return text.replace("\n", "\r\n").encode("utf-16")


def spreadsheet(text):
    """As a German one saves a table, with a title above it and an empty row below."""
    table = re.sub(r"(?<=\d)\.(?=\d)", ",", text.replace(",", ";"))
    return f"Läufe im März\n\n{table};;\n".replace("\n", "\r\n").encode("cp1252")


@pytest.fixture
def answer(met, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def answer(name, data):
        Path(name).write_bytes(data)
        return met(*(word.format(name) for word in FILES[name][0].split()), "--format", "json")

    return answer


@pytest.mark.parametrize("name", FILES)
def test_a_file_saved_by_windows_or_a_spreadsheet_gives_the_clean_result(answer, name):
    _, text = FILES[name]
    clean = answer(name, text.encode()).json
    for save in (notepad, powershell, *([spreadsheet] if name.endswith(".csv") else [])):
        assert answer(name, save(text)).json == clean, save.__name__
    # The control is a file with other digits, which must not give that result.
    altered = answer(name, text.translate(str.maketrans("4789", "5610")).encode())
    assert altered.code == 2 or altered.json != clean


@pytest.mark.parametrize("first_line", ["```json", "# The runs of Monday"])
def test_a_result_under_a_stray_line_is_not_taken_for_a_log(answer, first_line):
    _, text = FILES["sglang.jsonl"]
    assert answer("sglang.jsonl", f"{first_line}\n{text}".encode()).refused("not valid JSON", ":1")


def test_a_build_with_no_arch_is_named_as_the_cause(answer):
    text = json.dumps([BUILD | {"command": "nvcc -c fp8_quantise.cu"}])
    assert answer("compile_commands.json", text.encode()).refused("compile_commands.json", "arch")
