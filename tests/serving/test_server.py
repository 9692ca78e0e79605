from itertools import pairwise

import pytest
from msgspec.structs import astuple, replace

from met.circuit.step import Batch
from met.serving.closed_form import ClosedForm, Demand
from met.serving.estimator import Estimator
from met.serving.load import Load
from met.serving.step_timer import StepShape
from met.timeline.analysis import analyze
from met.timeline.scheduler import step_tree
from met.timeline.stream import LINK
from met.tree import Tree
from met.workspace import Workspace
from tests.serving.servers import LOAD, SETUPS, WORKSPACE, estimate, plan_time, serve


def most_clients(server, load):
    return ClosedForm(server, load, Demand.of(load, load.tokens, None)).most_clients


@pytest.mark.parametrize(("checkpoint", "device", "flags"), SETUPS)
def test_a_serving_step_takes_as_long_as_the_plan_of_it(checkpoint, device, flags):
    server = serve(checkpoint, device, **flags)
    planned = plan_time(server.deployment, "multi_seq", 4, 2048 + 128 + 1)
    # A plan may hide the router under a collective, where a serving step runs them in turn.
    in_turn_ns = planned.estimate_ns + analyze(step_tree(planned.items)).stream(LINK).hidden_ns
    assert server.step_ns(StepShape(4, 4 * 2177)) == pytest.approx(in_turn_ns, rel=0.03)
    planned = plan_time(server.deployment, "prefill", 2048, 2048)
    if "dp" not in flags:  # a plan gives every rank a prompt
        prompt = StepShape(chunks=(Batch(1, 2048, 2048),))
        assert server.step_ns(prompt) == pytest.approx(planned.estimate_ns, rel=0.1)


def test_the_parts_add_up_and_throughput_follows_from_the_times():
    found = estimate(tp=2)
    assert sum(astuple(found.tpot_parts_ms)) == pytest.approx(found.tpot_ms, abs=0.01)
    assert sum(astuple(found.ttft_parts_ms)) == pytest.approx(found.ttft_ms, abs=0.01)
    request_s = (found.ttft_ms + 255 * found.tpot_ms) / 1e3
    # Clients that have sent their last request are idle until the run ends.
    assert 0.95 < found.tokens_per_s_per_gpu / (16 * 256 / request_s / 2) <= 1


def test_beyond_the_cache_requests_queue_and_throughput_stays():
    server = serve()
    # 64 layers of 8 heads of 128 keys and values, in bf16.
    held = server.deployment.memory.fullest.usable_bytes // (LOAD.tokens * 64 * 8 * 128 * 2 * 2)
    assert most_clients(server, LOAD) == held
    roomy, over, far = (
        Estimator(server).estimate(replace(LOAD, concurrency=each))
        for each in (held * 9 // 10, 2 * held, 4 * held)
    )
    assert (roomy.limited_by, roomy.ttft_parts_ms.queue, roomy.preemptions) == (None, 0, 0)
    assert (over.limited_by, over.saturated, roomy.saturated) == ("cache", True, False)
    # The engine admits a request if its prompt fits, and preempts it if its reply then does not.
    assert held < over.running <= held * LOAD.tokens / (0.95 * LOAD.input_tokens)
    assert far.tokens_per_s_per_gpu == pytest.approx(over.tokens_per_s_per_gpu, rel=0.03)
    assert far.ttft_ms > 2 * 255 * far.tpot_ms
    assert {"requests_queue", "requests_preempted"} <= {each.code for each in over.findings}


def test_max_num_seqs_limits_the_batch():
    assert (estimate(max_num_seqs=4).running, estimate().running) == (4, 16)


def test_a_cached_prefix_shortens_prefill_and_is_stored_once():
    cached = replace(LOAD, prefix_tokens=1536)
    assert estimate(cached).ttft_parts_ms.prefill < 0.5 * estimate().ttft_parts_ms.prefill
    assert most_clients(serve(), cached) >= 2.9 * most_clients(serve(), LOAD)  # 2304 / 768


def test_speculation_pays_only_if_drafts_are_kept():
    flags = {"checkpoint": "deepseek-ai/DeepSeek-R1", "device": "h200-sxm", "tp": 8}
    kept, lost = (
        estimate(replace(LOAD, acceptance=each), draft_tokens=2, **flags) for each in (0.9, 0)
    )
    assert kept.tpot_ms < estimate(**flags).tpot_ms < lost.tpot_ms
    assert kept.tpot_parts_ms.draft > 0


def test_ranks_of_a_dense_model_are_replicas():
    equal = replace(LOAD, equal_lengths=True)
    doubled, single = estimate(replace(equal, concurrency=32), dp=2), estimate(equal)
    assert (doubled.tpot_ms, doubled.ttft_ms) == (single.tpot_ms, single.ttft_ms)
    assert doubled.tokens_per_s_per_gpu == pytest.approx(single.tokens_per_s_per_gpu)


def test_pipeline_stages_do_not_speed_up_a_lone_request():
    alone = replace(LOAD, concurrency=1)
    assert 1 <= estimate(alone, pp=2).tpot_ms / estimate(alone).tpot_ms < 1.15
    assert estimate(alone, tp=2).tpot_ms < 0.9 * estimate(alone).tpot_ms


def test_offloaded_weights_cross_pcie_in_every_step():
    host_gb_per_s = WORKSPACE.registry.device("h100-sxm").host_gb_per_s
    assert estimate(offload_gib=10).tpot_ms > 10 * 2**30 / host_gb_per_s / 1e6


@pytest.mark.parametrize(
    ("load", "flags", "words"),
    [
        (LOAD, {"pp": 2}, "pipeline stages"),
        (LOAD, {"dp": 32}, "so many nodes"),
        (LOAD, {"device": "mi300x"}, "vllm on this vendor's GPUs"),
        (LOAD, {"enforce_eager": True}, "without graphs"),
        (replace(LOAD, input_tokens=70_000, concurrency=1), {}, "over 65,536 tokens"),
    ],
)
def test_outside_the_calibrated_runs_it_says_so_and_widens_the_bound(load, flags, words):
    inside, outside = estimate(LOAD), estimate(load, **flags)
    assert (inside.basis, outside.basis) == ("measured", "extrapolated")
    assert words in outside.notes[0]
    assert outside.tpot_upper_ms / outside.tpot_ms > 1.1 * inside.tpot_upper_ms / inside.tpot_ms


@pytest.mark.parametrize(
    ("device", "tokens", "basis", "widenings"),
    [
        ("h100-sxm", 1024, "measured", 0),
        ("a100-sxm-80", 1024, "measured", 0),
        ("gb10", 1024, "borrowed", 0),
        ("h20", 1024, "borrowed", 1),
        ("t4", 1024, "extrapolated", 2),
    ],
)
def test_a_plan_and_a_server_share_a_basis_and_note_each_widening(device, tokens, basis, widenings):
    load = Load(tokens, 16, 1)
    server = serve("Qwen/Qwen3-0.6B", device, load)
    served = Estimator(server).estimate(load)
    planned = plan_time(server.deployment, "decode", 1, tokens)
    assert (served.basis, len(served.notes)) == (basis, widenings)
    assert (planned.basis, planned.findings) == (basis, served.findings)
    margin = planned.upper_ns / planned.estimate_ns
    assert margin == pytest.approx(served.tpot_upper_ms / served.tpot_ms, rel=0.001)
    assert margin > {"measured": 1.1, "borrowed": 1.15, "extrapolated": 1.3}[basis]


def test_a_smaller_alpha_widens_the_bound_and_reports_the_level_reached():
    points = [estimate(replace(LOAD, alpha=each)) for each in (0.3, 0.1, 0.0001)]
    assert all(a.tpot_upper_ms < b.tpot_upper_ms for a, b in pairwise(points))
    count = min(len(WORKSPACE.serving.residuals[name]["model"]) for name in ("tpot", "ttft"))
    levels = [0.7, 0.9, count / (count + 1)]
    assert [each.bound_level for each in points] == pytest.approx(levels, abs=1e-4)


def test_shared_prices_change_no_figure():
    for flags in ({"kv_dtype": "fp8"}, {"pp": 2}, {"linear_backend": "triton"}, {}):
        assert estimate(**flags) == estimate(workspace=Workspace(Tree()), **flags)
