"""Every command that the manual or the help shows is run."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest

from met.commands.app import COMMANDS
from tests.conftest import SHARED

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def script(page):
    """A page's shell blocks, less those that set up the project. `# exits N` is checked."""
    text = "".join(each for each in blocks(page, "sh") if re.search("^met ", each, re.MULTILINE))
    joined = text.replace("\\\n", " ")
    return re.sub(r"(?m)^(.*?) +# exits (\d+)$", r"code=0; \1 || code=$?; test $code = \2", joined)


def run(text, folder):
    command = ["bash", "-e", "-x", "-o", "pipefail", "-c", text]
    return subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/examples").symlink_to(ROOT / "examples")
    (tmp_path / "shared").symlink_to(SHARED)
    return tmp_path / "work"


@pytest.mark.parametrize(
    "page", [each for each in PAGES if script(each)], ids=lambda page: page.name
)
def test_a_pages_commands_work_in_order(page, folder, request):
    text = script(page)
    if "../shared" in text:
        request.getfixturevalue("shared")
    done = run(text, folder)
    if done.returncode and "the Hub is unreachable" in done.stderr:
        pytest.skip("needs the Hub")
    assert done.returncode == 0, done.stderr[-2000:]


def test_a_wrong_exit_code_fails_a_page(tmp_path):
    for line, code in (
        ("met --version  # exits 1", 1),
        ("met nothing", 2),
        ("met x  # exits 2", 0),
    ):
        (tmp_path / "page.md").write_text(f"```sh\n{line}\n```\n")
        assert run(script(tmp_path / "page.md"), tmp_path).returncode == code


def test_the_python_example_runs(capsys):
    (example,) = blocks(ROOT / "docs/formats.md", "python")
    exec(example)
    assert "vllm serve Qwen/Qwen3-8B" in capsys.readouterr().out


def test_the_readme_shows_real_output(met, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    printed = met("plan", "unsloth/Qwen3.8-27B-NVFP4", "--device", "h100-sxm").out.splitlines()
    shown = blocks(ROOT / "README.md", "text")[0].splitlines()
    assert len(shown) > 15 and [line for line in shown if line not in [*printed, "..."]] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_has_an_example_of_its_own_flags(met, command):
    words, (function, _) = command.split(), COMMANDS[command]
    docstring = resolve_name(f"met.commands.{function}").__doc__
    example = shlex.split(docstring.partition("Example:")[2].replace("\\\n", " "))
    shown = met(*words, "--help")
    assert shown.code == 0 and "Example: met " in shown.out and words[-1] in example
    options = shown.out.partition("Options:")[2]
    assert [word for word in example if word.startswith("--") and word not in options] == []
    assert max(map(len, shown.out.splitlines())) <= 80
