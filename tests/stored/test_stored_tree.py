"""A released tree and pin open whole: every entry in them still has its effect."""

import shutil
import tomllib
from pathlib import Path

import pytest

import met as api

pytestmark = pytest.mark.usefixtures("team")
PIN = "kernels/models/acme--support.toml"


def kernels(plan):
    return {group.site: group.kernel for group in plan.groups}


def test_the_tree_has_no_contradictions(met, edit):
    assert met("kernels", "check").code == 0
    edit("kernels/DEVICES.toml", 'mma_family = "wgmma"', 'mma_family = "tcgen05"')
    assert met("kernels", "check").code == 1


def test_every_field_of_a_device_is_read(met):
    for stored in tomllib.loads(Path("kernels/DEVICES.toml").read_text())["device"]:
        shown = met("device", "show", stored["id"], "--format", "json").json
        assert {key: shown[key] for key in stored} == stored


def test_a_rule_lies_over_a_built_in_engine():
    site = "self_attn.qkv_proj"
    assert kernels(api.plan("acme/support", "lab gpu", rows=8))[site] == "ours_fp8_gemv"
    assert kernels(api.plan("acme/support", "lab gpu", rows=9))[site] != "ours_fp8_gemv"


def test_a_teams_engine_keeps_its_rules_target_and_defaults():
    plan = api.plan("acme/support", "my-h100", engine="ours")
    assert plan.engine == "ours@2.1"
    assert (kernels(plan)["mlp.experts"], kernels(plan)["lm_head"]) == (
        "ours_experts",
        "tuned_head",
    )
    assert (plan.server.max_num_seqs, plan.server.max_num_batched_tokens) == (96, 3072)
    assert plan.memory.block_tokens == 32
    parent = api.plan("acme/support", "my-h100", engine="sglang")
    assert not {"ours_experts", "tuned_head"} & set(kernels(parent).values())


def test_a_teams_gate_refuses_what_it_matches():
    assert not api.plan("acme/support", "l40s", engine="ours").runs
    assert api.plan("acme/support", "l40s", engine="sglang").runs


def test_a_teams_name_for_a_backend_is_known(met):
    line = ["plan", "acme/support", "--device", "my-h100", "--moe-backend", "fused_by_us"]
    assert met(*line, "--engine", "ours").code == 0
    assert met(*line, "--engine", "sglang").refused("fused_by_us")


def test_a_recipe_is_applied():
    def head_format(precision):
        plan = api.plan("acme/support", "my-h100", precision=precision)
        return next(group.weight_format for group in plan.groups if group.site == "lm_head")

    assert (head_format("declared"), head_format("recipe")) == ("bf16", "fp8/channel")


def test_a_pin_holds_all_that_its_config_says(met, edit):
    def facts(checkpoint):
        shown = met("model", "show", checkpoint, "--format", "json").json
        return shown | {"checkpoint": None}

    from_config = facts("inputs/support")
    shutil.rmtree("inputs")
    assert facts("acme/support") == from_config
    attention = 2048 * (16 + 4 + 4 + 16) * 128 + 2 * 128
    experts = 16 * (3 * 2048 * 1024 + 2048)
    layers = 8 * (attention + 2 * 2048) + 3 * 2048 * 6144 + 7 * experts
    assert from_config["text_parameters"] == 2 * 32000 * 2048 + layers + 2048
    edit(PIN, "topk = 2", "topk = 4")
    assert facts("acme/support") != from_config


@pytest.mark.parametrize(
    "path", ["kernels/DEVICES.toml", "kernels/engines/vllm/KERNEL_FAMILIES.toml", PIN]
)
def test_a_later_schema_is_refused(met, edit, path):
    edit(path, "schema = 1", "schema = 99")
    assert met("plan", "acme/support", "--device", "my-h100").refused(Path(path).name, "schema")
