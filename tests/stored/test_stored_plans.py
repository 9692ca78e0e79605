"""Released plans and goldens open whole. Their estimates are not pinned, as ours may improve."""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("team")
SAVED = "saved/support.plan"
TUNED = "plans/my-h100/support-tuned-multi_seq-n16.plan"


def test_the_goldens_still_name_todays_kernels(met, edit):
    check = ["circuit", "matrix", "--check", "--kernels-only"]
    assert met(*check).code == 0
    edit("kernels/engines/ours/KERNEL_FAMILIES.toml", "ours_experts", "newer_experts")
    stale = met(*check)
    assert stale.code == 1
    assert "newer_experts" in stale.out


def test_the_instances_give_the_same_goldens_with_the_same_settings(met):
    def settings(path):
        lines = [line.split() for line in path.read_text().splitlines()]
        kept = [words for words in lines if words[0] in ("layout", "step", "server")]
        return {(words[0], pair) for words in kept for pair in words[1:]}

    released = {path: settings(path) for path in Path("plans").rglob("*.plan")}
    assert len(released) == 5
    shutil.rmtree("plans")
    assert met("circuit", "matrix").code == 0
    for path, pairs in released.items():
        assert pairs and pairs <= settings(path), path
    assert f"offloaded_bytes={2**30 // 8} " in Path(TUNED).read_text()


def test_a_plan_reads_the_same_from_both_formats(met):
    assert met("circuit", "diff", SAVED, "saved/support.json").code == 0
    assert met("circuit", "diff", TUNED, "saved/support.json").code == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("engine=vllm@0.24", "engine=vllm@0.35"),
        ("text_parameters=957616128", "text_parameters=957616129"),
        ("arch=sm_90a", "arch=sm_100a"),
        ("moe_ep=1", "moe_ep=2"),
        ("graph=true", "graph=false"),
        ("max_model_len=8192", "max_model_len=4096"),
        ("fits=true", "fits=false"),
        ("bound_level=0.", "bound_level=0.0"),
        ("ours_fp8_gemv", "another_gemv"),
        ("fp8/block128", "fp8/channel"),
    ],
)
def test_each_kind_of_fact_in_a_saved_plan_is_read(met, edit, old, new):
    shutil.copy(SAVED, "before.plan")
    edit(SAVED, old, new)
    assert met("circuit", "diff", "before.plan", SAVED, "--format", "json").json["differs"]


def test_a_plan_that_was_cut_short_is_refused(met, edit):
    edit(SAVED, "\nend\n", "\n")
    assert met("circuit", "diff", SAVED, TUNED).refused("support.plan")
