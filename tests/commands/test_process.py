"""Whatever happens to the process or its streams, the exit code is a documented one."""

import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoint.files import LLAMA, write

ROOT = Path(__file__).resolve().parents[2]
PLAN = "met plan Qwen/Qwen3-8B --device b200 --format json"
ESCAPE = "\x1b[2J\x9b"


def shell(line, folder, setup=""):
    """Run a line in which `met` is this checkout's, after the Python statements in `setup`."""
    (folder / "start.py").write_text(f"{setup}\nfrom met.__main__ import main\nmain()\n")
    script = f'set -o pipefail; met() {{ "{sys.executable}" -B start.py "$@"; }}; {line}'
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        ["bash", "-c", script], cwd=folder, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "line",
    [
        f"ulimit -f 1; PYTHONUNBUFFERED=1 {PLAN} > plan.json",
        f"ulimit -f 1; {PLAN} > plan.json",
        f"ulimit -f 1; {PLAN} --out plan.json",
        "ulimit -f 1; met plan --help > help.txt",
    ],
)
def test_an_answer_that_is_cut_short_exits_2(tmp_path, line):
    done = shell(line, tmp_path)
    assert done.returncode == 2 and "no space" in done.stderr and "Traceback" not in done.stderr
    assert shell(line.replace("-f 1", "-f 1000"), tmp_path).returncode == 0  # control


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (f"{PLAN} >&-", 2),
        (f"{PLAN} --out plan.json >&- 2>&-", 0),
        ("met plan nothing --device b200 2>&-", 2),
        ("met plan nothing --device b200 2>&1 | true", 2),
        ("met --help | true", 0),
        (f"{PLAN} --max-model-len 1m --require starts | true", 1),
    ],
)
def test_a_closed_stream_gives_the_documented_code(tmp_path, line, code):
    done = shell(line, tmp_path)
    assert done.returncode == code and "Traceback" not in done.stderr


def signal_at(event, argument, name):
    return (
        "import os, signal, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "sent = []\n"
        "def hook(event, arguments):\n"
        f"    if event == {event!r} and {argument!r} in str(arguments[0]) and not sent:\n"
        f"        sent.append(event), signal.raise_signal(signal.{name})\n"
        "sys.addaudithook(hook)"
    )


def test_ctrl_c_during_the_imports_exits_130(tmp_path):
    done = shell(PLAN, tmp_path, signal_at("import", "typer", "SIGINT"))
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.parametrize(("event", "argument"), [("open", "/new/"), ("os.remove", ".plan")])
def test_sigterm_during_a_matrix_leaves_nothing_behind(tmp_path, event, argument):
    assert shell("met init && met circuit matrix", tmp_path).returncode == 0
    before = sorted(tmp_path.rglob("*"))
    done = shell("met circuit matrix", tmp_path, signal_at(event, argument, "SIGTERM"))
    assert done.returncode == 143 and sorted(tmp_path.rglob("*")) == before


def test_an_escape_character_in_a_name_stays_text(met, tmp_path):
    folder = write(tmp_path / f"model{ESCAPE}", LLAMA)
    search = ("search", folder, "--device", "l4", "--input-tokens", 8, "--output-tokens", 8)
    table, document = (met(*search, "--format", name).out for name in ("csv", "json"))
    assert not set(ESCAPE[::4]) & set(table + document)
    assert "model\\x1b[2J\\x9b" in next(csv.DictReader(io.StringIO(table)))["command"]
    assert ESCAPE in json.loads(document)["checkpoint"]
