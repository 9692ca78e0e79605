import json
import shlex
from math import inf

import pytest

from met.commands.estimate.loads import LoadFlags
from met.commands.search.build import Scope, Search
from met.engines.settings import Settings
from met.serving.load import Targets
from met.workspace import Subject
from tests.plans import QWEN_27B, read_line, workspace

DENSE, ROUTED, SMALL = "Qwen/Qwen3-32B-FP8", "Qwen/Qwen3-235B-A22B-FP8", "Qwen/Qwen3-8B"
LENGTHS = {"input_tokens": 1024, "output_tokens": 256}
LOAD = LoadFlags(**LENGTHS)
FLAGS = ("--input-tokens", 1024, "--output-tokens", 256)
TRACE = ("--traffic", "examples/traffic.csv")
JSON = ("--format", "json")
UNTUNED = Settings(max_num_seqs=48, max_num_batched_tokens=4096)
FIGURES = (
    *("ttft_ms", "ttft_upper_ms", "tpot_ms", "tpot_upper_ms", "tokens_per_s_per_gpu", "basis"),
    *("latency", "at_percentile", "steps", "concurrency", "saturated"),
)


def searcher(checkpoint, targets, load=LOAD, settings=None, **scope):
    subject = Subject(workspace(), checkpoint, settings or Settings())
    return Search(subject, load, targets, Scope(**{"pools": False} | scope))


def search(checkpoint, tpot_ms=None, ttft_ms=None, load=LOAD, **scope):
    return searcher(checkpoint, Targets(tpot_ms, ttft_ms), load, **scope).run(frontier=False)


def estimates_that_hold(replica, sizes):
    """Every size is simulated, with no help from the closed form."""
    goal = replica.goal
    for size in sizes:
        estimate = replica.estimator.estimate(goal.at(size), goal.targets)
        if estimate.meets(goal.targets):
            yield size, estimate


@pytest.mark.parametrize(
    ("checkpoint", "device", "targets"),
    [
        (DENSE, "h100-sxm", Targets(30)),
        (DENSE, "h100-sxm", Targets(50, 600)),
        (ROUTED, "b200", Targets(25)),
    ],
)
def test_a_closed_loops_search_equals_brute_force(checkpoint, device, targets):
    found = searcher(checkpoint, targets, LOAD, UNTUNED, devices=(device,), max_gpus=2, top=1)
    (replicas,) = found.tiers(device)
    rates = [
        estimate.tokens_per_s_per_gpu
        for replica in replicas
        if replica.is_trusted
        for _, estimate in estimates_that_hold(replica, replica.client_counts)
    ]
    assert len(set(rates)) > 5
    assert found.run(frontier=False).candidates[0].tokens_per_s_per_gpu == max(rates)


@pytest.mark.parametrize(
    ("load", "targets"),
    [
        (LoadFlags(**LENGTHS, rate=40, num_requests=300), Targets(20)),
        (LoadFlags(**LENGTHS, rate=30, burstiness=0.2, num_requests=300), Targets(None, 500, 99)),
        (LoadFlags(traffic="examples/traffic.csv", rate=50), Targets(50, 800, 95)),
        (LoadFlags(**LENGTHS, concurrency=100, num_requests=300), Targets(15)),
    ],
)
def test_a_fleets_search_equals_brute_force(load, targets):
    found = searcher(SMALL, targets, load, UNTUNED, devices=("h100-sxm",), max_gpus=2, top=1)
    (replicas,) = found.tiers("h100-sxm")
    fleets = [
        next((size for size, one in holding if not one.saturated), inf) * replica.gpus
        for replica in replicas
        if replica.is_trusted
        for holding in [estimates_that_hold(replica, range(1, 13))]
    ]
    assert 1 < min(fleets) < inf  # control: one GPU is not enough
    assert found.run(frontier=False).candidates[0].fleet_gpus == min(fleets)


@pytest.mark.parametrize(
    ("checkpoint", "load"),
    [
        (DENSE, FLAGS),
        (QWEN_27B, FLAGS),
        (SMALL, (*FLAGS, "--rate", 30, "--num-requests", 300, "--prefix-tokens", 512)),
        (SMALL, (*TRACE, "--speedup", 15, "--percentile", 95, "--router", "least-loaded")),
    ],
)
def test_every_candidates_command_starts_and_gives_the_same_estimate(met, checkpoint, load):
    scope = ("--device", "h100", "--max-gpus", 2, "--top", 2, "--no-pools")
    found = met("search", checkpoint, *load, "--tpot-ms", 25, *scope, *JSON).json
    assert len(found["candidates"]) >= 2
    for each in found["candidates"]:
        size = ("--replicas", each["replicas"])
        size = size if each["replicas"] else ("--concurrency", each["concurrency"])
        server = ("--from-command", each["command"], "--device", each["device"])
        again = met("estimate", *server, *load, *size, *JSON).json
        figures = [key for key in FIGURES if key != "at_percentile"]
        assert [again[key] for key in figures] == [each[key] for key in figures]
        assert (
            again["rejected"] == 0
            and again["setup"]["gpus"] == each["gpus"] * again["load"]["replicas"]
        )
        assert met("check", "--command", each["command"], "--device", each["device"]).code == 0


def test_a_survey_finds_the_winner_of_a_full_search():
    scope = {"devices": ("l4", "l40s", "a100-sxm-80", "h100-sxm", "h20"), "max_gpus": 2}
    scope["prices"] = dict(zip(scope["devices"], (0.1, 0.9, 1.2, 9.0, 1.5), strict=True))
    survey, full = (search(SMALL, 25, top=top, **scope).candidates for top in (None, 1))
    assert survey[0] == full[0] and len(survey) < len(full)


def test_a_closed_loop_is_ruled_out_only_if_it_cannot_win():
    found = searcher(SMALL, Targets(15), LOAD, UNTUNED, devices=("h100-sxm",), max_gpus=2)
    for replica in next(found.tiers("h100-sxm")):
        cost = replica.best(False, inf).cost
        assert replica.may_beat(cost) and not replica.may_beat(cost / 4)


def test_the_context_covers_the_longest_request():
    best = search(SMALL, 12, devices=("h100-sxm",), max_gpus=1, top=1).candidates[0]
    assert best.max_model_len == 1127 + 282  # Both lengths vary by a tenth, rounded up.
    assert "--max-model-len 1409" in best.command


def test_one_replica_fewer_misses_the_target(met):
    load = (*TRACE, "--rate", 60, "--percentile", 95, "--ttft-ms", 800, "--device", "h100")
    best = met("search", SMALL, *load, "--max-gpus", 1, *JSON).json["candidates"][0]
    enough, short = (
        met("estimate", "--from-command", best["command"], *load, "--replicas", replicas, *JSON)
        for replicas in (best["replicas"], best["replicas"] - 1)
    )
    assert (enough.code, short.code) == (0, 1)
    assert enough.json["at_percentile"] == best["at_percentile"]


def test_the_batch_limit_is_raised_where_it_is_what_holds_a_replica_back():
    load = LoadFlags(input_tokens=16, output_tokens=64, concurrency=400, num_requests=1200)
    scope = {"devices": ("l40s",), "max_gpus": 1, "top": 1}
    fixed = searcher("Qwen/Qwen3-0.6B", Targets(), load, Settings(max_num_seqs=256), **scope)
    assert fixed.run(frontier=False).candidates[0].replicas == 2
    best = search("Qwen/Qwen3-0.6B", load=load, **scope).candidates[0]
    assert best.replicas == 1 and f"--max-num-seqs {best.max_num_seqs}" in best.command


def test_engines_are_searched_only_if_asked():
    scope = {"devices": ("h100-sxm",), "max_gpus": 1, "top": 4}
    for engines, expected in (((), {"vllm"}), (("vllm", "sglang"), {"vllm", "sglang"})):
        found = search(SMALL, 12, engines=engines, **scope).candidates
        assert {each.engine.partition("@")[0] for each in found} == expected
        assert all(each.engine.partition("@")[0] in each.command for each in found)


def test_a_tighter_target_never_gives_a_better_best():
    bests = [
        search(DENSE, ms, devices=("h100-sxm",), top=1).candidates[0] for ms in (60, 40, 25, 15)
    ]
    ranks = [(not each.at_risk, each.tokens_per_s_per_gpu) for each in bests]
    assert ranks == sorted(ranks, reverse=True) and ranks[0] > ranks[-1]


def test_what_holds_at_the_bound_comes_before_what_is_at_risk():
    found = search(DENSE, 30, devices=("h100-sxm", "mi300x"), max_gpus=2, top=1).candidates
    flags = [each.at_risk for each in found]
    assert flags == sorted(flags) and len(set(flags)) == 2
    for each in found:
        assert each.tpot_ms <= 30
        assert each.at_risk == (each.tpot_upper_ms > 30 or each.basis == "extrapolated")


def test_layouts_that_are_refused_or_do_not_fit_are_out():
    found = searcher(ROUTED, Targets(), top=1).tiers("h100-sxm")
    settings = {replica.deployment.settings: replica.gpus for tier in found for replica in tier}
    assert set(settings.values()) == {4, 8}
    assert {each.expert_parallel for each in settings if each.tp == 8} == {True}


def test_an_unreachable_target_shows_the_nearest_and_its_limit():
    found = search(DENSE, 0.5, devices=("h100-sxm", "l40s"))
    assert not found.candidates
    assert (found.nearest.device, found.nearest.concurrency) == ("h100-sxm", 1)
    assert found.limited_by.startswith("TPOT is")


def test_prices_change_the_ranking_and_a_rate_sizes_the_replicas():
    both = {"devices": ("h100-sxm", "b200"), "top": 1}
    assert search(DENSE, 30, **both).candidates[0].device == "b200"
    best = search(DENSE, 30, prices={"H100": 1.0, "b200": 100.0}, requests_per_s=500, top=1)
    best = best.candidates[0]
    assert best.device == "h100-sxm"
    assert best.cost_per_million_tokens == pytest.approx(
        1e6 / 3600 / best.tokens_per_s_per_gpu, rel=1e-4
    )
    assert (best.replicas - 1) * best.requests_per_s < 500 <= best.replicas * best.requests_per_s


def test_a_teams_tree_may_hold_the_prices(met, tmp_path):
    (tmp_path / "DEVICES.toml").write_text(
        'schema = 1\n[[device]]\nid = "l40s"\nprice_per_hour = 1\n'
    )
    found = met(
        "search", DENSE, *FLAGS, "--tree", tmp_path, "--tpot-ms", 40, "--top", 1, "--format", "json"
    ).json
    assert found["ranked_by"] == "cost_per_million_tokens"
    assert {each["device"] for each in found["candidates"]} == {"l40s"}


def test_separate_pools_count_the_cache_transfer():
    def pools(max_gpus):
        scope = {"devices": ("h100-sxm",), "max_gpus": max_gpus, "top": 1, "pools": True}
        found = searcher(DENSE, Targets(30), LOAD, Settings(kv_dtype="bf16"), **scope)
        return found.run(frontier=False).separate_pools

    found = pools(2)
    assert found.gpus == 2
    assert found.transfer_ms == pytest.approx(1024 * 64 * 2 * 8 * 128 * 2 / 450e6, rel=0.3)
    assert pools(1) is None


# Long prompts stall every reply on a shared GPU, and the target leaves no room for that.
STALLED = (
    *(SMALL, "--input-tokens", 8000, "--output-tokens", 32, "--rate", 4, "--num-requests", 200),
    *("--percentile", 99, "--tpot-ms", 20, "--device", "h100-sxm"),
)
LIMITS = ("--max-num-batched-tokens", 8192, "--max-num-seqs", 64)
STALLED_SCOPE = ("--max-gpus", 4, "--top", 1, *LIMITS)


def test_a_light_load_does_not_pay_for_pools(met):
    load = (*FLAGS, "--rate", 2, "--num-requests", 100, "--tpot-ms", 50)
    report = met("search", SMALL, *load, "--device", "h100", "--max-gpus", 2, "--top", 1).out
    assert "Separate pools do not pay" in report and "1 GPU: 1 replica of 1 x h100-sxm" in report


def test_pools_that_pay_give_the_same_estimate(met):
    found = met("search", *STALLED, *STALLED_SCOPE, *JSON).json
    pools = found["separate_pools"]
    whole = pools["candidate"]
    assert pools["pays"] and whole["fleet_gpus"] < found["candidates"][0]["fleet_gpus"]
    flags = ["--replicas", whole["replicas"], "--kv-dtype", whole["kv_dtype"], *LIMITS]
    for role in ("prefill", "decode"):
        flags += [f"--{role}", f"workers={pools[role]['servers']},tp={pools[role]['gpus']}"]
    again = met("estimate", *STALLED, *flags, *JSON).json
    assert [again[key] for key in FIGURES] == [whole[key] for key in FIGURES]


@pytest.mark.parametrize("platform", ["compose", "kubernetes"])
@pytest.mark.parametrize("pooled", [False, True])
def test_an_emitted_file_passes_check_with_the_searched_settings(met, tmp_path, platform, pooled):
    flags = (*STALLED_SCOPE, "--pools" if pooled else "--no-pools", "--emit", platform)
    found = met("search", *STALLED, *flags, "--out", tmp_path / "out.yaml", *JSON).json
    best, pools = found["candidates"][0], found["separate_pools"]
    expected = [(best["command"], best["gpus"], best["replicas"])]
    if pooled:
        expected = [
            (pool["command"], pool["gpus"], pool["servers"] * pools["candidate"]["replicas"])
            for pool in (pools["prefill"], pools["decode"])
        ]
    checked = met("check", tmp_path / "out.yaml", *JSON)
    assert checked.code == 0
    for server, (line, gpus, replicas) in zip(checked.json["servers"], expected, strict=True):
        assert (server["device"], server["gpus"]) == ("h100-sxm", gpus)
        assert server["replicas"] == replicas
        searched = {name: value for name, value in read_line(line).settings.items() if value}
        assert searched.items() <= server["settings"].items()


@pytest.mark.parametrize(("tpot_ms", "first"), [(1, "Nothing meets"), (30, SMALL)])
def test_the_report_says_first_that_nothing_holds_and_names_the_device(met, tpot_ms, first):
    scope = ("--device", "h100-sxm", "--max-gpus", 1, "--top", 1)
    lines = met("search", SMALL, *FLAGS, "--tpot-ms", tpot_ms, *scope).out.splitlines()
    assert lines[0].startswith(first)
    (serve,) = (number for number, line in enumerate(lines) if line.startswith("Serve"))
    assert "1 x h100-sxm" in lines[serve - 1]


def test_a_flag_that_is_given_is_held_fixed(met):
    found = met(
        "search",
        DENSE,
        *FLAGS,
        "--device",
        "h100",
        "--tp",
        1,
        "--tpot-ms",
        30,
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
    found = met("search", folder, *FLAGS, "--device", "l4", "--max-gpus", 1, "--rate", 1, *JSON)
    assert shlex.split(found.json["candidates"][0]["command"])[2] == str(folder)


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
        ("--requests-per-s", "5", "--rate", "5"),
        ("--engines", "sglang", "--engine", "vllm"),
        ("--engines", "nonesuch"),
        ("--percentile", "100"),
        ("--rate", "0"),
        ("--concurrency", "0"),
        TRACE,
    ],
)
def test_bad_or_contradictory_flags_exit_2(met, flags):
    assert met("search", DENSE, *FLAGS, *flags).refused()
