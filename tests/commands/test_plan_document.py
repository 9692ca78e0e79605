import json

import pytest

from met.commands.plan.file import parse_plan, plan_file
from met.engines.settings import Settings
from met.errors import MetError
from met.timeline.trace import trace_text
from tests.plans import GIB, LLAMA_8B, QWEN_27B, plan, planned, workspace


def test_every_shared_config_plans_in_every_mode_that_it_has(shared):
    folders = sorted((shared / "checkpoints").glob("*--*"))
    assert len(folders) >= 100
    for folder in folders:
        has_draft = workspace().model(str(folder), Settings()).draft is not None
        for mode in ("decode", "multi_seq", "verify", "prefill", *["draft"] * has_draft):
            document = plan(folder, "h200", mode)
            assert document.time.roofline_us > 0 and not document.model.guessed, folder.name
            assert plan_file(parse_plan(plan_file(document), folder)) == plan_file(document)


def test_a_model_without_a_draft_head_has_no_draft_step():
    with pytest.raises(MetError, match="no draft step"):
        plan(LLAMA_8B, "h100", "draft")


def test_a_decode_roofline_is_the_weights_over_the_bandwidth():
    read_bytes = 2 * (8_030_261_248 - 128256 * 4096) + 1024 * 32 * 4096
    time = plan(LLAMA_8B, "h100-sxm").time
    assert time.roofline_us == pytest.approx(read_bytes / 3350e3, rel=0.002)
    assert time.bound_by == "memory"


def test_a_long_prefill_is_bound_by_compute():
    flops = 2 * 8192 * 32 * 218_103_808 + 32 * 4 * 4096 * 8192 * 8193 // 2
    document = plan(LLAMA_8B, "h100-sxm", "prefill", 8192)
    products = sum(each.roofline_us for each in document.groups if each.bound_by == "compute")
    assert products == pytest.approx(flops / 989.5e6, rel=0.001)
    assert document.time.bound_by == "compute"


@pytest.mark.parametrize("tp", [1, 4])
def test_a_plan_with_nothing_to_overlap_takes_the_sum_of_its_kernels(tp):
    document = plan(LLAMA_8B, "h100-sxm", rows=8, tp=tp)
    assert document.time.roofline_us == pytest.approx(sum(g.roofline_us for g in document.groups))


def test_an_offloaded_plan_is_bound_by_pcie():
    document = plan(LLAMA_8B, "rtx-4090", offload_gib=8)
    assert document.time.bound_by == "pcie"
    assert document.time.roofline_us == pytest.approx(8 * GIB / 32e3, rel=0.01)
    host = next(each for each in document.streams if each.stream == "host")
    assert host.exposed_us > 10 * host.hidden_us > 0


def test_pipeline_stages_wait_for_each_other():
    document = plan(LLAMA_8B, "h100-sxm", pp=2)
    stages = [each for each in document.streams if each.stream.startswith("stage")]
    assert len(stages) == 2
    assert stages[0].idle_us >= stages[1].busy_us and stages[1].idle_us >= stages[0].busy_us


def test_a_plans_trace_has_its_kernels_on_their_streams():
    events = json.loads(trace_text(planned(QWEN_27B, "h100", tp=2).timeline()))["traceEvents"]
    threads = {each["name"]: each["tid"] for each in events if each["ph"] == "X"}
    assert threads["mlp.down_proj"] == threads["lm_head"] != threads["residual.all_reduce"]
