import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

MET = Path(sys.executable).with_name("met")


def test_version(met):
    assert met("--version").out == f"met {version('met-planner')}\n"


def test_no_arguments_show_the_commands(met):
    assert "estimate" in met().out and "matrix" in met("circuit").out


def test_a_command_is_imported_only_when_it_is_chosen():
    def imported(*words):
        script = "import sys\nfrom met.commands.app import main\n"
        script += "try: main(sys.argv[1:])\nfinally: print(*sys.modules)"
        done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True)
        prefix = b"met.commands."
        return {name.removeprefix(prefix) for name in done.stdout.split() if prefix in name}

    frame = {b"app", b"output"}
    assert imported("--help") == imported("circuit", "--help") == frame
    assert b"init" in imported("init", "--help") - frame


def test_run_says_which_extra_it_needs_and_its_help_needs_none():
    def without_the_extra(*words):
        script = "import sys\nfrom met.commands.app import main\n"
        script += "sys.modules.update(ml_dtypes=None, tokenizers=None)\nmain()"
        command = [sys.executable, "-c", script, "circuit", "run", *words]
        return subprocess.run(command, capture_output=True, text=True)

    assert "--prompt" in without_the_extra("--help").stdout
    refused = without_the_extra("x", "--device", "t4", "--prompt", "Hi")
    assert refused.returncode == 2 and ".[run]" in refused.stderr


def test_a_misspelt_command_is_one_error(met):
    assert met("circuit", "plon").refused("plan")


def test_the_shell_completes_commands_and_devices():
    def completions(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        env = os.environ | words | {"_MET_COMPLETE": "complete_bash"}
        return subprocess.run([MET], env=env, capture_output=True, text=True).stdout.split()

    assert completions("met circuit ma") == ["matrix"]
    assert completions("met plan x --device h200-s") == ["h200-sxm"]
    assert completions("met plan unsloth/") == ["unsloth/Qwen3.8-27B-NVFP4"]


def test_a_reader_that_leaves_early_causes_no_noise():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([MET, "device", "list"], stdout=writing, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")
