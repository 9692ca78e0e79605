import json
from types import SimpleNamespace

import pytest
from jsonschema import Draft202012Validator

from met.commands import measure
from met.commands.app import COMMANDS
from tests.kernelsim.dumps import mosaic, start, wait
from tools.oracles.logits_weights import seeded, write_checkpoint
from tools.schemas import DOCUMENTS, FOLDER, schema_path, schema_text

MODEL = "Qwen/Qwen3-8B"
LOAD = "--input-tokens 512 --output-tokens 64"
EXAMPLES = [
    ("check", "start.sh --device t4"),
    ("circuit plan", f"{MODEL} --device h100-sxm --tp 2"),
    ("circuit plan", "deepseek-ai/DeepSeek-R1 --device t4"),
    ("circuit estimate", f"{MODEL} --device h100-sxm {LOAD} --concurrency 8 --tpot-ms 30"),
    ("circuit estimate", f"{MODEL} --device t4 {LOAD} --concurrency 1,8"),
    ("circuit search", f"{MODEL} --device h100-sxm --max-gpus 2 {LOAD} --price h100-sxm=2"),
    ("circuit search", f"{MODEL} --device l40s --max-gpus 1 {LOAD} --tpot-ms 1"),
    ("circuit matrix", "--check"),
    ("circuit diff", "l40s.plan b200.plan"),
    ("circuit run", "tiny --device b200 --prompt-tokens 1,2 --max-new-tokens 1 --weights fp8"),
    ("sim", "kernel.mlir --device tpu-v5e"),
    ("diagnose", "server.log --device l4"),
    ("cost fit", "gemm.csv --out fitted"),
    ("cost predict", "gemm.csv --out priced.csv"),
    ("cost score", "gemm.csv"),
    ("device list", ""),
    ("device show", "gb10"),
    ("device measure", ""),
    ("kernels check", ""),
    ("kernels scan", "kernel.cu --device t4"),
    ("model list", ""),
    ("model show", MODEL),
    ("model show", f"{MODEL} --graph"),
]


@pytest.fixture
def inputs(met, tmp_path, monkeypatch):
    """A folder with a tree and every file that the examples name, and a GPU that is made up."""
    monkeypatch.chdir(tmp_path)
    met("init")
    for device in ("l40s", "b200"):
        met("plan", MODEL, "--device", device, "--format", "plan", "--out", f"{device}.plan")
    write_checkpoint(tmp_path / "tiny", *seeded("llama"))
    (tmp_path / "start.sh").write_text(f"vllm serve {MODEL}\nvllm serve $UNSET")
    (tmp_path / "server.log").write_text(f"vllm non-default args: {{'model': '{MODEL}'}}\nKilled")
    (tmp_path / "kernel.mlir").write_text(mosaic(start(), wait()))
    (tmp_path / "kernel.cu").write_text('#include "absent.h"\n__global__ void k() {}\n')
    rows = (
        f"l40s,bf16,{m},{n},{n},{10 + m * n / 1e4}\n" for m in (1, 64, 512) for n in (512, 4096)
    )
    (tmp_path / "gemm.csv").write_text("device,format,m,n,k,latency_us\n" + "".join(rows))
    gpu = SimpleNamespace(name="Toy", arch="sm_89", sms=3, memory_bytes=1 << 30, load=bytes)
    compiler = SimpleNamespace(compile=lambda *_: SimpleNamespace(cubin=b""))
    answers = {"Gpu": gpu, "find_compiler": compiler, "guard_macros": (), "assembles": True}
    for name, answer in (answers | {"read_gb_per_s": 100.0, "peak_tflops": 10.0}).items():
        monkeypatch.setattr(measure, name, lambda *_, answer=answer: answer)


def validator(command):
    schema = json.loads(schema_path(command).read_text())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_the_shipped_schemas_are_current():
    shipped = {path: path.read_text() for path in FOLDER.iterdir()}
    current = {schema_path(command): schema_text(command) for command in DOCUMENTS}
    assert shipped == current, "run `make schemas`"


def test_every_command_that_prints_json_has_a_schema_and_an_example(met):
    # Of a command's two spellings, the longer comes later.
    spelled = {function: words for words, (function, _) in COMMANDS.items()}
    reporting = {each for each in spelled.values() if "--format" in met(*each.split(), "-h").out}
    assert reporting == DOCUMENTS.keys() == dict(EXAMPLES).keys()


@pytest.mark.parametrize(("command", "arguments"), EXAMPLES)
def test_real_output_validates(met, inputs, command, arguments):
    document = met(*command.split(), *arguments.split(), "--format", "JSON").json
    schema = validator(command)
    schema.validate(document)
    # Controls: the schema's number is checked, and every key is required and typed.
    assert not schema.is_valid(document | {"schema": 2})
    for key in document.keys() - {"graph"}:
        assert not schema.is_valid({name: it for name, it in document.items() if name != key}), key
        assert not schema.is_valid(document | {key: [[]]}), key


def test_a_wrong_value_deep_in_a_document_does_not_validate(met):
    plan = met("plan", MODEL, "--device", "l40s", "--format", "json").json
    plan["groups"][-1]["execution"] = "magic"
    (error,) = validator("circuit plan").iter_errors(plan)
    assert error.path[-1] == "execution"
