"""Every command of the manual runs in a bare clone. docs/contributing.md gives the rules."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest

from met.commands.app import COMMANDS
from tests.clone import ROOT, clone_into

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
JOBS = ("check", "diagnose", "choosing-gpus", "ci", "kernel-tools")
NEEDS = re.compile(r"# This needs (the Hub|a GPU)\.\n")
# The suite cannot run itself, and tests/test_install.py does the installing. So `make` only says
# what it would do, and of that only the demo's own command is run.
SET_UP = """
make() {
    command make --dry-run "$@" > recipe
    if [ "$1" = demo ]; then sed -n 's|^.venv/bin/met |met |p' recipe | bash -e; fi
}
pip() { test "$1" = install; }
"""
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    found = re.findall(rf"(?ms)^```(?:{language})\n(.*?)^```\n", page.read_text())
    return [re.sub(r" *\\\n *", " ", block) for block in found]


def scripts(page):
    """What a page runs, by what it needs. Its blocks that need nothing run as one, in order."""
    found = {}
    for block in blocks(page, "sh"):
        need = NEEDS.match(block)
        key = need[1] if need else "nothing"
        found[key] = found.get(key, "") + block
    return found


def run(script, folder, **variables):
    checked = re.sub(
        r"(?m)^(.*?) +# exits (\d+)$", r"code=0; \1 || code=$?; test $code = \2", script
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-e", "-x", "-o", "pipefail", "-c", SET_UP + checked],
        cwd=folder,
        env=os.environ | {"PATH": path, "COLUMNS": "100"} | variables,
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A copy of the tracked files to import, so that no other file of this checkout can help."""
    return clone_into(tmp_path_factory.mktemp("installed") / "met")


@pytest.fixture
def in_a_clone(installed, tmp_path):
    def in_a_clone(script, need="nothing"):
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
        variables = {} if need == "the Hub" else offline
        return run(script, clone_into(tmp_path / "clone"), PYTHONPATH=str(installed), **variables)

    return in_a_clone


@pytest.mark.parametrize(
    ("page", "need"),
    [
        pytest.param(page, need, id=f"{page.name} needs {need}")
        for page in PAGES
        for need in scripts(page)
    ],
)
def test_a_pages_commands_work_in_order_and_print_what_it_shows(page, need, in_a_clone):
    if need == "a GPU" and not shutil.which("nvidia-smi"):
        pytest.skip("needs a GPU")
    done = in_a_clone(scripts(page)[need], need)
    if need == "the Hub" and "the Hub is unreachable" in done.stderr:
        pytest.skip("needs the Hub")
    assert done.returncode == 0, done.stderr[-2000:]
    if need == "nothing":
        assert unprinted(page, done.stdout) == []


def unprinted(page, printed):
    """The lines that a page shows as output, and that its commands did not print."""
    outputs = re.findall(r"```sh\n(?:(?!```).*\n)*```\n\n```text\n((?s:.*?))```", page.read_text())
    if page.name == "README.md":  # All of its text is output, wherever it stands.
        outputs = blocks(page, "text")
    known = {"", "...", *printed.splitlines()}
    return [line for shown in outputs for line in shown.splitlines() if line not in known]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("met --version  # exits 1", 1),
        ("met x  # exits 2", 0),
        ("met nothing", 2),
        ("make nothing", 2),
        ("test -d ../shared", 1),
        ("test -d .venv", 1),
        ("met plan Qwen/Qwen3-8B --revision main --device l4", 2),  # The Hub is off.
    ],
)
def test_a_wrong_command_fails_a_page(in_a_clone, line, code):
    assert in_a_clone(line).returncode == code


def test_output_that_was_not_printed_fails_a_page(tmp_path):
    (tmp_path / "page.md").write_text("```sh\nmet x\n```\n\n```text\nold\n...\nsame\n```\n")
    assert unprinted(tmp_path / "page.md", "new\nsame\n") == ["old"]


def hidden_commands(page):
    """Commands that no test runs, and that have no word in capitals to show them as a pattern."""
    lines = "".join(blocks(page, "text|bash|shell|console")).splitlines()
    commands = [line for line in lines if re.match(r"(\$ )?(met|make|pip|python|vllm) ", line)]
    return [line for line in commands if not re.search(r" [A-Z_]{2,}(\.\.\.)?( |$)", line)]


@every_page
def test_a_command_outside_a_shell_block_is_plainly_a_pattern(page):
    assert hidden_commands(page) == []


def test_a_hidden_command_is_found(tmp_path):
    (tmp_path / "page.md").write_text("```text\nmet sim FILE\nmet plan Qwen/Qwen3-8B\n```\n")
    assert hidden_commands(tmp_path / "page.md") == ["met plan Qwen/Qwen3-8B"]


@pytest.mark.parametrize("job", JOBS)
def test_each_job_begins_with_a_command_on_an_example(job):
    page = ROOT / f"docs/{job}.md"
    first = blocks(page, "sh")[0]
    assert "examples/" in first and not NEEDS.match(first)
    assert page.read_text().partition("```sh")[0].count("\n") <= 10


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?ms)^```.*?^```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@every_page
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_link_to_no_file_or_no_heading_is_found(tmp_path):
    (tmp_path / "page.md").write_text("# Is it `here`?\n[a](#is-it-here) [b](#gone) [c](gone.md)")
    assert broken_links(tmp_path / "page.md") == ["#gone", "gone.md"]


def test_the_python_example_runs(capsys):
    (example,) = blocks(ROOT / "docs/formats.md", "python")
    exec(example)
    assert "vllm serve Qwen/Qwen3-8B" in capsys.readouterr().out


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
