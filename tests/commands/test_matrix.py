import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from met.commands.diff import read_plan
from met.commands.matrix.build import MATRIX, make_goldens
from met.commands.matrix.plans_folder import find_drifts
from met.engines.settings import Settings
from met.loader.instances import FILE, read_instances
from met.progress import silent
from met.tree import BUILT_IN
from tests.plans import workspace

PLANS = BUILT_IN.parent / "plans"
RULES = "kernels/engines/vllm/KERNEL_FAMILIES.toml"
DECODE = "plans/my-h100/qwen3-32b-fp8-decode-n1.plan"


@pytest.fixture
def team(met, tmp_path, monkeypatch):
    """A new user's repository, after `met init` and a first `matrix`."""
    (tmp_path / "repo").mkdir()
    monkeypatch.chdir(tmp_path / "repo")
    assert met("init").code == met("circuit", "matrix").code == 0
    assert met("circuit", "matrix", "--check").code == 0
    return tmp_path / "repo"


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def no_float_sums(monkeypatch):
    """Python 3.12 changed how `sum` rounds floats, so nothing that is stored may use it on them."""
    real = sum

    def checked(values, start=0):
        values = list(values)
        assert float not in map(type, values), "use math.fsum"
        return real(values, start)

    monkeypatch.setattr("builtins.sum", checked)
    with pytest.raises(AssertionError):
        sum([0.5])


def test_every_golden_matches_byte_for_byte(no_float_sums):
    goldens = make_goldens(workspace(), silent)
    assert [drift.path for drift in find_drifts(PLANS, goldens)] == [], "run `make goldens`"
    stale = [
        name
        for name, golden in goldens.files.items()
        if (PLANS / name).read_bytes() != golden.text.encode()
    ]
    assert stale == [], "only wording differs; run `make goldens`"
    assert sum(name.startswith("gb10/") for name in goldens.files) == 78


def test_some_goldens_have_two_arms_with_different_kernels():
    golden = read_plan(PLANS / "gb10/qwen3.8-27b-recipe-multi_seq-n16.plan")
    usual = {group.site: group.kernel for group in golden.groups}
    moved = [each for arm in golden.routes for each in arm.kernels]
    assert golden.engine == "reference" and moved
    assert all(each.kernel != usual[each.site] for each in moved)


def test_h100_and_h200_have_different_matrix_rows():
    rows = [line.split("|") for line in (PLANS / MATRIX).read_text().splitlines()]
    h100, h200 = [row[3:-2] for row in rows if row[1:2] == [" qwen3.6-35b-a3b-fp8-recipe "]][:2]
    assert h100 != h200 and h100[-1] == h200[-1]  # but for the digest


def test_every_matrix_model_resolves_to_a_target_or_to_none():
    here, instances = workspace(), read_instances(BUILT_IN / FILE)
    gb10 = here.registry.device("gb10")

    def target(checkpoint, settings):
        return here.catalogs.target(here.model(checkpoint, settings), gb10).name

    for checkpoint in instances.matrix.checkpoints:
        name = target(checkpoint, Settings())
        assert name == "(none)" or (BUILT_IN / "gb10" / name / "MODEL.toml").is_file()
    for instance in instances.instance:
        assert (
            target(instance.checkpoint, instance)
            == target(instance.checkpoint, Settings())
            != "(none)"
        )
    # Control: the model type alone cannot tell these two targets apart.
    pair = ("Qwen/Qwen3.5-35B-A3B", "Qwen/Qwen3.6-35B-A3B-FP8")
    assert len({here.model(each, Settings()).model_type for each in pair}) == 1
    assert [target(each, Settings()) for each in pair] == ["qwen3.5-35b-a3b", "qwen3.6-35b-a3b"]


def test_goldens_are_the_same_under_another_seed_locale_zone_and_folder(tmp_path):
    for name in ("kernels", "plans"):
        shutil.copytree(BUILT_IN.parent / name, tmp_path / "é dir" / name)
    elsewhere = {
        "PYTHONHASHSEED": "7",
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "TZ": "Asia/Tokyo",
        "COLUMNS": "41",
    }
    done = subprocess.run(
        [sys.executable, "-m", "met", "circuit", "matrix", "--check"],
        cwd=tmp_path / "é dir/plans",
        env=os.environ | elsewhere,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_init_never_overwrites(met, team):
    (team / "kernels/DEVICES.toml").write_text("mine")
    assert "kept  kernels/DEVICES.toml" in met("init").err
    assert (team / "kernels/DEVICES.toml").read_text() == "mine"


def test_the_starter_tree_passes_its_own_ci_script(team):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    assert (
        subprocess.run(["sh", "ci/met-check.sh"], env=os.environ | {"PATH": path}).returncode == 0
    )


@pytest.mark.parametrize("flags", [[], ["--kernels-only"], ["--format", "markdown"]])
def test_a_changed_rule_is_explained_and_nothing_is_written(met, team, flags):
    head, example = (team / RULES).read_text().split("# [[rule]]")
    (team / RULES).write_text(head + "[[rule]]" + example.replace("# ", ""))
    before = contents(team)
    checked = met("circuit", "matrix", "--check", *flags)
    assert checked.code == 1 and contents(team) == before
    for words in (
        "mlp.down_proj",
        "flashinfer",
        "ours_fp8_gemv",
        "rule ours.fp8_block",
        "time.estimate_us",
    ):
        assert words in checked.out
    assert "met circuit matrix" in checked.out and "prefill" not in checked.out


def test_a_new_device_is_missing_until_it_is_written(met, team):
    edit("kernels/circuits/INSTANCES.toml", '"b200"]', '"b200", "l40s"]')
    assert "missing: plans/hw/l40s/qwen3-32b-fp8.md" in met("circuit", "matrix", "--check").out
    assert met("circuit", "matrix").code == met("circuit", "matrix", "--check").code == 0


@pytest.mark.parametrize("path", [DECODE, "plans/hw/MATRIX.md", "plans/hw/b200/qwen3-32b-fp8.md"])
def test_one_changed_byte_fails_the_check(met, team, path):
    data = (team / path).read_bytes()
    for changed in (
        data.replace(b"3", b"4", 1),
        data + b"\n",
        data[:-1],
        data.replace(b"\n", b"\r\n", 1),
    ):
        (team / path).write_bytes(changed)
        checked = met("circuit", "matrix", "--check")
        assert checked.code == 1 and f"changed: {path}\n  " in checked.out


def test_kernels_only_lets_figures_move(met, team):
    edit("kernels/DEVICES.toml", "= 3350", "= 3000")
    assert met("circuit", "matrix", "--check", "--kernels-only").code == 0
    checked = met("circuit", "matrix", "--check")
    assert checked.code == 1 and "time.roofline_us" in checked.out


def test_left_overs_fail_the_check_and_only_goldens_are_removed(met, team):
    for name in ("old.plan", "notes.txt"):
        (team / "plans" / name).write_text("mine")
    assert met("circuit", "matrix", "--check").out.count("left over") == 2
    assert "notes.txt" in met("circuit", "matrix").err
    assert (
        not (team / "plans/old.plan").exists() and (team / "plans/notes.txt").read_text() == "mine"
    )


@pytest.mark.parametrize(("method", "calls"), [("write_bytes", 2), ("rename", 0), ("rename", 1)])
def test_an_interrupted_matrix_leaves_the_old_goldens_whole(met, team, monkeypatch, method, calls):
    edit("kernels/DEVICES.toml", "= 3350", "= 3000")
    before, real, count = contents(team), getattr(Path, method), iter(range(99))

    def interrupted(*arguments):
        if next(count) == calls:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(Path, method, interrupted)
    assert met("circuit", "matrix").code == 130
    assert contents(team) == before


def test_a_tree_cannot_write_outside_plans(met, team):
    edit("kernels/circuits/INSTANCES.toml", '"qwen3-32b-fp8"', '"../../../escape"')
    assert met("circuit", "matrix").refused("INSTANCES.toml:", "cannot name a file")
    assert [path.name for path in team.parent.iterdir()] == ["repo"]


def test_a_link_in_plans_is_never_followed(met, team):
    outside = team.parent / "outside"
    outside.mkdir()
    (outside / "kept.plan").write_text("mine")
    (team / "plans/link").symlink_to(outside)
    assert met("circuit", "matrix").refused("link")
    assert (outside / "kept.plan").read_text() == "mine"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("max_model_len = 8192", "tp = 3", ["INSTANCES.toml:", "64 attention heads"]),
        ("max_model_len = 8192", "tp = 0", ["INSTANCES.toml", "tp"]),
        ("max_model_len", "max_len", ["max_len", "did you mean max_model_len"]),
        ('"b200"', '"b201"', ["INSTANCES.toml:20", "did you mean b200"]),
        ('instances = ["qwen3', 'instances = ["gwen3', ["matrix.instances", "did you mean"]),
        ("decode = [1]", "decode = [1, 1]", ["twice"]),
    ],
)
def test_a_bad_instance_is_named(met, team, old, new, words):
    edit("kernels/circuits/INSTANCES.toml", old, new)
    assert met("circuit", "matrix").refused(*words)


def test_a_recipe_pattern_that_matches_nothing_is_named_with_its_line(met, team):
    arguments = ("plan", "Qwen/Qwen3-32B-FP8", "--device", "my-h100", "--precision", "recipe")
    assert met(*arguments).code == 0
    edit("kernels/circuits/INSTANCES.toml", '"lm_head"', '"lm_haed"')
    assert met(*arguments).refused("INSTANCES.toml:8", "lm_haed", "matches no layer")


def test_there_is_nothing_to_write_without_a_tree(met, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert met("circuit", "matrix").refused("met init")
