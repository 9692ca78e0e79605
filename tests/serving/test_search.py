import json
import shlex

import pytest

from met.commands.search.build import Scope, Search
from met.engines.settings import Settings
from met.serving.load import Load, Targets
from met.serving.search import curve
from met.workspace import Subject
from tests.plans import QWEN_27B, read_line, workspace

DENSE, ROUTED = "Qwen/Qwen3-32B-FP8", "Qwen/Qwen3-235B-A22B-FP8"
LOAD = Load(1024, 256, 1)
FLAGS = ("--input-tokens", 1024, "--output-tokens", 256)


def search(checkpoint, tpot_ms=None, ttft_ms=None, **scope):
    targets = Targets(tpot_ms, ttft_ms)
    return Search(Subject(workspace(), checkpoint), LOAD, targets, Scope(**scope)).run()


def brute_force(checkpoint, device, targets, scope):
    """Each deployment's best rate at the bound, and at risk, from every one of its points."""
    rates = {False: [], True: []}
    for server in Search(Subject(workspace(), checkpoint), LOAD, targets, scope).servers(device):
        best = {}
        for it in curve(server, LOAD):
            means = zip((it.tpot_ms, it.ttft_ms), (targets.tpot_ms, targets.ttft_ms), strict=True)
            if all(time <= target for time, target in means if target):
                risky = it.basis == "extrapolated" or not it.meets(targets)
                best[risky] = max(best.get(risky, 0), it.tokens_per_s_per_gpu)
        for risky, rate in best.items():
            rates[risky].append(rate)
    safe, risky = (sorted(rates[each], reverse=True)[: scope.top] for each in (False, True))
    return safe + [rate for rate in risky if rate > max(safe, default=0)]


@pytest.mark.parametrize(("tpot_ms", "ttft_ms"), [(12, None), (30, None), (50, 400), (None, None)])
@pytest.mark.parametrize(
    ("checkpoint", "device"), [(DENSE, "h100-sxm"), (DENSE, "l40s"), (ROUTED, "b200")]
)
def test_the_search_equals_brute_force(checkpoint, device, tpot_ms, ttft_ms):
    scope = {"devices": (device,), "max_gpus": 4}
    found = search(checkpoint, tpot_ms, ttft_ms, **scope).candidates
    expected = brute_force(checkpoint, device, Targets(tpot_ms, ttft_ms), Scope(**scope))
    assert [each.tokens_per_s_per_gpu for each in found] == expected


@pytest.mark.parametrize("checkpoint", [DENSE, ROUTED, QWEN_27B])
def test_every_candidates_command_gives_the_same_estimate(met, checkpoint):
    found = met(
        "search", checkpoint, *FLAGS, "--tpot-ms", 25, "--device", "h100", "--format", "json"
    )
    assert len(found.json["candidates"]) >= 3
    for each in found.json["candidates"]:
        flags = [*FLAGS, "--device", each["device"], "--concurrency", each["concurrency"]]
        again = met("estimate", *shlex.split(each["command"])[2:], *flags, "--format", "json").json
        for key in (
            "ttft_ms",
            "ttft_upper_ms",
            "tpot_ms",
            "tpot_upper_ms",
            "tokens_per_s_per_gpu",
            "basis",
        ):
            assert again[key] == each[key]
        assert again["fits"] and again["setup"]["gpus"] == each["gpus"]


def test_a_tighter_target_never_gives_a_better_best():
    bests = [
        search(DENSE, ms, devices=("h100-sxm", "b200")).candidates[0] for ms in (80, 40, 25, 15, 10)
    ]
    ranks = [(not each.at_risk, each.tokens_per_s_per_gpu) for each in bests]
    assert ranks == sorted(ranks, reverse=True) and ranks[0] > ranks[-1]


def test_what_holds_at_the_bound_comes_before_what_is_at_risk():
    found = search(DENSE, 30, devices=("h100-sxm", "mi300x")).candidates
    flags = [each.at_risk for each in found]
    assert flags == sorted(flags) and len(set(flags)) == 2
    for each in found:
        assert each.tpot_ms <= 30
        assert each.at_risk == (each.tpot_upper_ms > 30 or each.basis == "extrapolated")


def test_layouts_that_are_refused_or_do_not_fit_are_out():
    found = search(ROUTED, devices=("h100-sxm",), top=100).candidates
    assert {each.gpus for each in found} == {4, 8}
    assert {each.expert_parallel for each in found if each.tp == 8} == {True}


def test_an_unreachable_target_shows_the_nearest_and_its_limit():
    found = search(DENSE, 0.5, devices=("h100-sxm", "l40s"))
    assert not found.candidates
    assert (found.nearest.device, found.nearest.concurrency) == ("h100-sxm", 1)
    assert found.limited_by.startswith("TPOT is")


def test_prices_change_the_ranking_and_a_rate_sizes_the_replicas():
    both = {"devices": ("h100-sxm", "b200")}
    assert search(DENSE, 30, **both).candidates[0].device == "b200"
    best = search(DENSE, 30, prices={"H100": 1.0, "b200": 100.0}, requests_per_s=500).candidates[0]
    assert best.device == "h100-sxm"
    assert best.cost_per_million_tokens == pytest.approx(
        1e6 / 3600 / best.tokens_per_s_per_gpu, rel=1e-4
    )
    assert (best.replicas - 1) * best.requests_per_s < 500 <= best.replicas * best.requests_per_s


def test_a_teams_tree_may_hold_the_prices(met, tmp_path):
    (tmp_path / "DEVICES.toml").write_text(
        'schema = 1\n[[device]]\nid = "l40s"\nprice_per_hour = 1\n'
    )
    found = met("search", DENSE, *FLAGS, "--tree", tmp_path, "--format", "json").json
    assert found["ranked_by"] == "cost_per_million_tokens"
    assert {each["device"] for each in found["candidates"]} == {"l40s"}


def test_separate_pools_count_the_cache_transfer_and_say_they_are_not_calibrated():
    subject = Subject(workspace(), DENSE, Settings(kv_dtype="bf16"))
    pools = Search(subject, LOAD, Targets(50), Scope(("h100-sxm",), 2)).run().separate_pools
    assert (pools.calibrated, pools.gpus) == (False, 2)
    assert pools.transfer_ms == pytest.approx(1024 * 64 * 2 * 8 * 128 * 2 / 450e6, abs=0.001)
    assert Search(subject, LOAD, Targets(50), Scope(("h100-sxm",), 1)).run().separate_pools is None


def test_a_flag_that_is_given_is_held_fixed(met):
    found = met(
        "search",
        DENSE,
        *FLAGS,
        "--device",
        "h100",
        "--tp",
        1,
        "--kv-dtype",
        "auto",
        "--format",
        "json",
    )
    assert {(each["tp"], each["kv_dtype"]) for each in found.json["candidates"]} == {(1, "auto")}


def test_shell_characters_in_a_name_stay_text_in_the_command(met, tmp_path):
    folder = tmp_path / "a b;$(id)'"
    folder.mkdir()
    sizes = {"hidden_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 64}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "llama", "intermediate_size": 512, **sizes})
    )
    found = met("search", folder, *FLAGS, "--device", "l4", "--max-gpus", 1, "--format", "json")
    assert read_line(found.json["candidates"][0]["command"]).checkpoint == str(folder)


@pytest.mark.parametrize(
    "flags",
    [
        ("--tpot-ms", "0"),
        ("--ttft-ms", "-5"),
        ("--tpot-ms", "nan"),
        ("--price", "h999=2"),
        ("--price", "h100"),
        ("--price", "h100=0"),
        ("--price", "h100=2", "--price", "h100-sxm=3"),
        ("--tp", "8", "--max-gpus", "4"),
        ("--max-model-len", "100"),
        ("--requests-per-s", "0"),
    ],
)
def test_bad_or_contradictory_flags_exit_2(met, flags):
    assert met("search", DENSE, *FLAGS, *flags).refused()
