"""The package as users get it: from a wheel, and from a Git URL."""

import json
import os
import shutil
import subprocess
import sys
import venv

import pytest

from tests.clone import ROOT, tracked_files
from tests.plans import QWEN_27B

# Any use of a socket ends the process.
NO_NETWORK = (
    "import os, sys; "
    "sys.addaudithook(lambda event, _: event.startswith('socket.') and os._exit(99))\n"
)


def call(*command, **options):
    return subprocess.run(
        [str(each) for each in command], capture_output=True, text=True, **options
    )


def wheel(folder):
    built = call(
        sys.executable, "-m", "build", "--no-isolation", "--wheel", "--outdir", folder, ROOT
    )
    assert built.returncode == 0, built.stderr
    return next(folder.glob("*.whl"))


def git_url(folder):
    tracked_files()  # This skips outside a Git checkout.
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_met_works_from_another_folder_with_no_network(tmp_path, source):
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env/bin"
    installed = call(programs / "pip", "install", "--quiet", "--no-compile", source(tmp_path))
    if "No matching distribution" in installed.stderr:
        pytest.skip("needs a package index")
    assert installed.returncode == 0, installed.stderr
    (next((tmp_path / "env/lib").glob("*/site-packages")) / "offline.pth").write_text(NO_NETWORK)
    here = {"cwd": tmp_path, "env": {"PATH": os.environ["PATH"]}}
    assert (
        call(programs / "python", "-c", "import socket; socket.socket()", **here).returncode == 99
    )

    def answer(line, code=0):
        done = call(programs / "met", *line.split(), "--format", "json", **here)
        assert (done.returncode, done.stderr) == (code, ""), line
        return json.loads(done.stdout)

    for example in ("deploy/chat.yaml", "deploy/start.sh", "traffic.csv", "crash.log"):
        shutil.copy(ROOT / "examples" / example, tmp_path)
    assert answer("check chat.yaml", code=1)["servers"][0]["verdict"] == "no"
    assert answer("check start.sh --device l40s --env TP=2")["servers"][0]["verdict"] == "yes"
    assert answer("diagnose crash.log --device l4")["started"] is False
    plan = answer(f"circuit plan {QWEN_27B} --device gb10 --engine reference")
    assert "nvfp4/g16" in json.dumps(plan)
    assert answer("plan Qwen/Qwen3-8B --device h100-sxm")["verdict"] == "yes"
    served = "Qwen/Qwen3-8B --device h100-sxm --traffic traffic.csv"
    requests = len((tmp_path / "traffic.csv").read_text().splitlines()) - 1
    assert answer(f"estimate {served}")["requests"] == requests
    lengths = "--input-tokens 256 --output-tokens 32"
    found = answer(f"search Qwen/Qwen3-8B --device l40s --max-gpus 1 {lengths} --tpot-ms 50")
    assert found["candidates"][0]["command"].startswith("vllm serve Qwen/Qwen3-8B")
    for words in ("--help", "init", "circuit matrix", "circuit matrix --check", "kernels check"):
        assert call(programs / "met", *words.split(), **here).returncode == 0, words
