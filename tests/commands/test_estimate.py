import csv
import io
import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

SETUP = ("Qwen/Qwen3-8B", "--device", "h100-sxm", "--input-tokens", "1K", "--output-tokens", 128)
KEYS = {"ttft_ms", "ttft_upper_ms", "tpot_ms", "tpot_upper_ms", "tokens_per_s_per_gpu"}


@pytest.fixture
def estimate(met):
    def run(*flags, concurrency=8, format="json"):
        return met(
            "circuit", "estimate", *SETUP, "--concurrency", concurrency, "--format", format, *flags
        )

    return run


def test_one_concurrency_is_flat_and_several_are_points(estimate):
    one, several = estimate().json, estimate(concurrency="1,8").json
    assert {*KEYS, "schema", "fits", "basis", "notes"} <= one.keys()
    assert [each["concurrency"] for each in several["points"]] == [1, 8]
    assert several["points"][1].items() <= one.items()
    rows = list(csv.DictReader(io.StringIO(estimate(concurrency="1,8", format="csv").out)))
    assert {key: float(rows[1][key]) for key in KEYS} == {key: one[key] for key in KEYS}


def test_the_table_shows_the_times_the_parts_and_the_benchmark(estimate):
    text, found = estimate(format="table").out, estimate().json
    for words in (f"{found['tpot_upper_ms']:.2f}", "TPOT: prefill stalls", found["check_command"]):
        assert words in text
    words = shlex.split(found["check_command"])
    assert words[:3] == ["vllm", "bench", "serve"]
    flags = ("--random-input-len", "--max-concurrency", "--num-prompts")
    assert [words[words.index(flag) + 1] for flag in flags] == ["1024", "8", "80"]


@pytest.mark.parametrize("time", ["tpot", "ttft"])
def test_a_target_is_met_only_at_the_bound(estimate, time):
    found = estimate().json
    mean_ms, upper_ms = found[f"{time}_ms"], found[f"{time}_upper_ms"]
    assert estimate(f"--{time}-ms", upper_ms).code == 0
    missed = estimate(f"--{time}-ms", (mean_ms + upper_ms) / 2)
    assert (missed.code, missed.json["meets_targets"]) == (1, False)


def test_not_fitting_is_an_answer_with_no_times(estimate):
    outcome = estimate("--gpu-memory-utilization", 0.1)
    assert (outcome.code, outcome.json["fits"]) == (0, False)
    assert {outcome.json[key] for key in KEYS} == {None}
    assert "does not fit" in outcome.json["notes"][0]
    assert estimate("--gpu-memory-utilization", 0.1, "--tpot-ms", 1000).code == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--alpha", 1), "alpha"),
        (("--alpha", "nan"), "alpha"),
        (("--tpot-ms", 0), "--tpot-ms"),
        (("--ttft-ms", -1), "--ttft-ms"),
        (("--prefix-tokens", 2000), "--prefix-tokens"),
        (("--draft-tokens", 2), "--acceptance"),
        (("--acceptance", 0.5), "--draft-tokens"),
        (("--draft-tokens", 2, "--acceptance", 70), "--acceptance"),
        (("--output-tokens", 0), "--output-tokens"),
        (("--concurrency", "8,,9"), "--concurrency"),
        (("--concurrency", "0"), "--concurrency"),
        (("--max-model-len", 1000), "--max-model-len"),
        (("--tp", 3), "--tp"),
    ],
)
def test_bad_input_is_refused(estimate, flags, words):
    assert estimate(*flags).refused(words)


def test_an_estimate_never_imports_numpy():
    arguments = ["estimate", *map(str, SETUP), "--concurrency", "8"]
    script = (
        "import sys\nfrom met.commands.app import main\n"
        f"try:\n    main({arguments})\nexcept SystemExit as stop:\n"
        "    sys.exit(stop.code or 'numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


@pytest.fixture
def simulate(met):
    def run(*flags, checkpoint="Qwen/Qwen3-8B", format="json"):
        return met("estimate", checkpoint, "--device", "h100-sxm", "--format", format, *flags)

    return run


LENGTHS = ("--input-tokens", 1024, "--output-tokens", 32)
TRACE = ("--traffic", Path(__file__).parents[2] / "examples" / "traffic.csv")
FEW = ("--num-requests", 300)


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def flag_of(found, flag):
    words = shlex.split(found["check_command"])
    return words[words.index(flag) + 1]


def codes_of(found):
    return {finding["code"] for finding in found["findings"]}


def test_the_percentiles_are_those_of_the_requests_that_are_written(simulate, tmp_path):
    path = tmp_path / "requests.csv"
    found = simulate(*LENGTHS, *FEW, "--rate", 12, "--burstiness", 0.5, "--per-request", path).json
    assert found["requests"] == len(rows_of(path)) == int(flag_of(found, "--num-prompts")) == 300
    assert (flag_of(found, "--request-rate"), flag_of(found, "--burstiness")) == ("12", "0.5")
    for name in ("ttft_ms", "tpot_ms", "e2e_ms"):
        times = [float(row[name]) for row in rows_of(path)]
        expected = [numpy.mean(times), *numpy.percentile(times, [50, 90, 95, 99])]
        assert list(found["latency"][name].values()) == pytest.approx(expected, abs=0.002)
    again = simulate("--traffic", path).json
    assert again["ttft_ms"] == pytest.approx(found["ttft_ms"], rel=0.01)


def test_a_seed_fixes_the_answer(simulate):
    first, again, other = (
        simulate(*LENGTHS, *FEW, "--rate", 9, "--seed", n).out for n in (1, 1, 2)
    )
    assert first == again != other


def test_capacity_is_the_highest_rate_that_meets_the_targets(simulate):
    flags = (*LENGTHS, *FEW, "--percentile", 95, "--ttft-ms", 600)
    found = simulate(*flags, "--rate", 2).json
    capacity = found["capacity_requests_per_s"]
    assert found["at_percentile"]["ttft_ms"] == found["latency"]["ttft_ms"]["p95"]
    assert "run_is_short" in codes_of(found)
    assert 2 < capacity < found["peak_requests_per_s"]
    assert [simulate(*flags, "--rate", share * capacity).code for share in (0.97, 1.1)] == [0, 1]


def test_near_and_past_saturation_it_says_so_and_gives_a_range(simulate):
    calm = simulate(*LENGTHS, *FEW, "--rate", 2).json
    assert (calm["saturated"], calm["ttft_range_ms"]) == (False, None)
    for share, code in ((0.95, "near_saturation"), (1.3, "saturated")):
        rate = share * calm["capacity_requests_per_s"]
        found = simulate(*LENGTHS, *FEW, "--rate", rate).json
        low_ms, high_ms = found["ttft_range_ms"]
        assert (code in codes_of(found), found["saturated"]) == (True, share > 1)
        assert low_ms < found["ttft_ms"] < high_ms <= found["ttft_upper_ms"]
    assert simulate(*LENGTHS, *FEW, "--rate", rate, "--tpot-ms", 1e6).code == 1


def test_a_trace_is_sped_up_and_written_for_the_benchmark(simulate, tmp_path):
    path = tmp_path / "requests.jsonl"
    plain, fast = (
        simulate(*TRACE).json,
        simulate(*TRACE, "--speedup", 3, "--benchmark-trace", path).json,
    )
    assert fast["load"]["rate"] == pytest.approx(3 * plain["load"]["rate"])
    assert fast["ttft_ms"] > plain["ttft_ms"]
    assert flag_of(fast, "--dataset-path") == str(path)
    last = json.loads(path.read_text().splitlines()[-1])
    assert last["timestamp"] == pytest.approx(239 / fast["load"]["rate"])
    assert simulate("--traffic", path).json["ttft_ms"] == pytest.approx(fast["ttft_ms"], rel=0.01)
    assert "requests a second" in simulate(*TRACE, format="table").out


def test_requests_longer_than_the_context_are_rejected_and_counted(simulate):
    rows = rows_of(TRACE[1])
    long = sum(int(row["input_tokens"]) + int(row["output_tokens"]) > 2000 for row in rows)
    found = simulate(*TRACE, "--max-model-len", 2000).json
    assert (found["rejected"], "requests_rejected" in codes_of(found)) == (long, True)
    assert simulate(*TRACE).json["rejected"] == 0
    assert simulate(*TRACE, "--max-model-len", 2).refused("--max-model-len")


def test_a_rejected_request_does_not_skew_the_others_figures(simulate, tmp_path):
    path = tmp_path / "traffic.csv"
    path.write_text(TRACE[1].read_text() + "30,20000000,5\n")
    clean, dirty = (
        simulate("--traffic", each, "--max-model-len", 8192).json for each in (TRACE[1], path)
    )
    assert (dirty["rejected"], dirty["tpot_parts_ms"]) == (1, clean["tpot_parts_ms"])
    assert dirty["peak_requests_per_s"] == pytest.approx(clean["peak_requests_per_s"], rel=0.01)


def test_the_context_covers_the_checks_longest_request_or_the_lengths_narrow(simulate):
    flags = ("--input-tokens", 1024, "--output-tokens", 256, "--concurrency", 2)
    assert simulate(*flags).json["setup"]["max_model_len"] == 1127 + 282
    tight = simulate(*flags, "--max-model-len", 1350).json
    assert (flag_of(tight, "--random-range-ratio"), tight["rejected"]) == ("0.05", 0)
    assert "lengths_narrowed" in codes_of(tight)


def test_a_hybrids_prefix_is_credited_only_if_the_engine_caches_it(simulate):
    flags = (
        "--input-tokens",
        8192,
        "--prefix-tokens",
        7168,
        "--output-tokens",
        8,
        "--concurrency",
        1,
    )
    off, on = (
        simulate(*flags, *more, checkpoint="Qwen/Qwen3.6-35B-A3B-FP8").json
        for more in ((), ("--enable-prefix-caching",))
    )
    assert (off["prefix_hit_rate"], "prefix_caching_off" in codes_of(off)) == (0, True)
    assert on["prefix_hit_rate"] > 0.7


def test_a_router_that_knows_the_prefixes_hits_more_of_them(simulate):
    flags = (
        *LENGTHS,
        *FEW,
        "--rate",
        8,
        "--prefix-tokens",
        900,
        "--prefix-groups",
        75,
        "--replicas",
        4,
    )
    blind, aware = (
        simulate(*flags, "--router", name).json for name in ("round-robin", "prefix-aware")
    )
    assert (blind["prefix_hit_rate"], blind["setup"]["gpus"]) == (0, 4)
    assert aware["prefix_hit_rate"] == pytest.approx(3 / 4 * 896 / 1024, abs=0.01)


def test_an_engine_that_does_not_pad_has_no_graph_between_two_sizes(simulate):
    flags = (
        "--engine",
        "trtllm",
        "--input-tokens",
        16,
        "--output-tokens",
        400,
        "--concurrency",
        40,
    )
    default, padded = (
        simulate(*flags, *more).json for more in ((), ("--max-cudagraph-capture-size", 128))
    )
    assert "batch_between_graphs" in codes_of(default) - codes_of(padded)
    assert default["tpot_ms"] > padded["tpot_ms"]


def test_separate_pools_spare_decoding_the_prompts_stalls(simulate):
    flags = (*LENGTHS, *FEW, "--rate", 20)
    pools = simulate(*flags, "--prefill", "workers=2", "--decode", "workers=1,tp=2").json
    shared = simulate(*flags, "--tp", 2, "--replicas", 2).json
    assert (pools["setup"]["gpus"], pools["setup"]["prefill"]["workers"]) == (4, 2)
    assert pools["latency"]["itl_ms"]["p99"] < 0.7 * shared["latency"]["itl_ms"]["p99"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((), "--input-tokens"),
        (LENGTHS, "--concurrency"),
        ((*LENGTHS, "--rate", 0), "--rate"),
        ((*LENGTHS, "--rate", "nan"), "--rate"),
        ((*LENGTHS, "--rate", 1, "--concurrency", 2), "--rate"),
        ((*LENGTHS, "--concurrency", 2, "--burstiness", 2), "--burstiness"),
        ((*LENGTHS, "--rate", 1, "--num-requests", "21m"), "--num-requests"),
        ((*LENGTHS, "--rate", 1, "--percentile", 0.95), "--percentile"),
        ((*LENGTHS, "--rate", 1, "--prefix-groups", 2), "--prefix-tokens"),
        ((*LENGTHS, "--concurrency", "1,2", "--per-request", "a.csv"), "--concurrency"),
        ((*TRACE, *LENGTHS), "--input-tokens"),
        ((*TRACE, "--per-request", TRACE[1]), "named twice"),
        ((*TRACE, "--replicas", 0), "--replicas"),
        ((*TRACE, "--prefill", "tp=1"), "--decode"),
        ((*TRACE, "--prefill", "tp=x", "--decode", "tp=1"), "--prefill"),
        ((*TRACE, "--prefill", "tp=1", "--decode", "worker=1"), "workers"),
        ((*TRACE, "--prefill", "tp=1", "--decode", "tp=4,ep=2"), "ep is 2"),
        ((*TRACE, "--prefill", "tp=3", "--decode", "tp=1"), "--prefill"),
        ((*TRACE, "--prefill", "kv_dtype=fp8", "--decode", "tp=1"), "--kv-dtype"),
    ],
)
def test_a_load_that_makes_no_sense_is_refused(simulate, flags, words):
    assert simulate(*flags).refused(words)
