import csv
import json

import pytest

MODEL, GPU = "Qwen/Qwen3-8B", "h100-sxm"


def vllm_result(ttft_ms=80.0, tpot_ms=9.0, **changes):
    return {
        "model_id": MODEL,
        "request_rate": "inf",
        "max_concurrency": 8,
        "duration": 20.0,
        "completed": 80,
        "total_input_tokens": 80 * 2048,
        "total_output_tokens": 80 * 64,
        "mean_ttft_ms": ttft_ms,
        "mean_tpot_ms": tpot_ms,
    } | changes


SGLANG = vllm_result(
    backend="sglang",
    model_id=None,
    total_output_tokens_retokenized=5000,
    server_info={"model_path": MODEL, "tp_size": 1, "api_key": "opensesame"},
)
GUIDELLM = {
    "args": {"model": MODEL},
    "benchmarks": [
        {
            "config": {"strategy": {"type_": "concurrent", "streams": 8}},
            "duration": 20.0,
            "metrics": {"request_totals": {"successful": 80}}
            | {
                name: {"successful": {"mean": mean}}
                for name, mean in {
                    "prompt_token_count": 2048,
                    "output_token_count": 64,
                    "time_to_first_token_ms": 80.0,
                    "inter_token_latency_ms": 9.0,
                    "time_per_output_token_ms": 10.1,
                }.items()
            },
        }
    ],
}
AIPERF = {
    "input_config": {"endpoint": {"model_names": [MODEL]}, "loadgen": {"concurrency": 8}},
    "request_count": {"avg": 80.0},
    "benchmark_duration": {"avg": 20.0},
    "input_sequence_length": {"avg": 2048.0},
    "output_sequence_length": {"avg": 64.0},
    "time_to_first_token": {"avg": 80.0},
    "inter_token_latency": {"avg": 9.0},
}


@pytest.fixture
def diagnose(met, tmp_path):
    def diagnose(result, *flags):
        (tmp_path / "result.json").write_text(json.dumps(result, indent=1))
        return met("diagnose", tmp_path / "result.json", "--format", "json", *flags)

    return diagnose


def codes(outcome):
    return [finding["code"] for finding in outcome.json["findings"]]


@pytest.mark.parametrize("result", [vllm_result(), SGLANG, GUIDELLM, AIPERF])
def test_each_tool_gives_the_same_run_to_diagnose_and_to_cost(met, tmp_path, diagnose, result):
    outcome = diagnose(result | {"device": GPU})
    [run] = outcome.json["runs"]
    assert run["load"] == {
        "load": "closed",
        "concurrency": 8,
        "num_prompts": 80,
        "input_tokens": 2048,
        "output_tokens": 64,
    }
    rates = {"requests_per_s": 4, "output_tokens_per_s": 256}
    assert run["measured"] == {"ttft_ms": 80, "tpot_ms": 9, **rates}
    assert outcome.json["engine"] == ("sglang" if result is SGLANG else "vllm")
    priced = met("cost", "predict", tmp_path / "result.json").out
    [row] = csv.DictReader(priced.splitlines())
    assert float(row["estimate_tpot_ms"]) == pytest.approx(run["predicted"]["tpot_ms"], rel=0.01)
    assert "opensesame" not in outcome.out + priced


@pytest.mark.parametrize(
    ("changes", "load"),
    [
        ({"max_concurrency": None, "request_rate": 4.0}, "poisson"),
        ({"max_concurrency": None, "request_rate": 4.0, "burstiness": 0.5}, "gamma"),
        ({"max_concurrency": None, "mean_ttft_ms": 9000.0}, "burst"),
        ({"max_concurrency": None}, "poisson"),  # Three of 80 in flight: a trace, and not a wave.
    ],
)
def test_the_kind_of_load_follows_from_the_result(diagnose, changes, load):
    assert diagnose(vllm_result(**changes)).json["runs"][0]["load"]["load"] == load


@pytest.mark.parametrize(
    ("code", "run", "fault"),
    [
        ("cache_hits", {"tp": 1}, {"prefix_tokens": 1800}),
        ("more_gpus", {}, {"tp": 4}),
        ("no_graphs", {"model_id": "Qwen/Qwen3-0.6B"}, {"enforce_eager": True}),
        ("slower_link", {"tp": 4, "max_concurrency": 32}, {"device": f"{GPU}+link=0+pcie=12"}),
        ("saturation", {"max_concurrency": None, "request_rate": 15.0}, {"request_rate": 20.0}),
    ],
)
def test_a_planted_cause_is_found_and_a_sound_run_has_none(diagnose, code, run, fault):
    if code == "saturation":
        run |= {"completed": 400, "total_input_tokens": 400 * 2048, "total_output_tokens": 400 * 64}

    def measured_on(server):
        times = diagnose(vllm_result(device=GPU, **run) | server).json["runs"][0]["predicted"]
        return diagnose(vllm_result(times["ttft_ms"], times["tpot_ms"], device=GPU, **run))

    assert codes(measured_on(fault))[0] == code
    assert codes(measured_on({}))[0] == "as_predicted"


def test_a_gap_that_nothing_explains_is_not_given_a_cause(diagnose):
    assert codes(diagnose(vllm_result(tpot_ms=900.0), "--device", GPU))[0] == "gap_unexplained"


def test_the_command_line_says_what_the_result_does_not(diagnose):
    bare = diagnose(vllm_result(model_id=None))
    assert (codes(bare), bare.json["runs"][0]["predicted"]) == (["not_planned"], {})
    found = [
        diagnose(vllm_result(model_id=None), "--device", GPU, "--from-command", line).json
        for line in (f"vllm serve {MODEL}", f"vllm serve {MODEL} -tp 2")
    ]
    one, two = (each["runs"][0]["predicted"]["tpot_ms"] for each in found)
    assert two < one


def test_a_bad_result_gets_one_error(diagnose):
    assert diagnose({"name": "x"}).refused("result.json", "is not a result")
    assert diagnose([]).refused("has no results")
    assert diagnose(vllm_result(completed=0)).refused("completed", "not a positive number")
    assert diagnose(vllm_result(ttft_ms="fast")).refused("mean_ttft_ms")


@pytest.mark.parametrize(
    ("name", "runs", "load", "figure", "value"),
    [
        ("vllm-bench-serve.2025-05.open-loop.json", 1, "gamma", "tpot_ms", 18.434),
        ("vllm-bench-serve.2025-09.closed.json", 1, "closed", "ttft_p99_ms", 1001.939),
        ("vllm-bench-serve.2024.detailed.first40.json", 1, "poisson", "ttft_ms", 1486.394),
        ("guidellm-0.6.sweep.json", 5, "closed", "tpot_ms", 26.046),
        ("guidellm-0.6.sweep.json", 5, "closed", "e2e_ms", 1678.904),
        ("sglang-bench-serving.2024-12.jsonl", 7, "poisson", "ttft_p50_ms", 85.745),
        ("aiperf.2025-10.summary.json", 1, "closed", "ttft_ms", 2343.219),
        ("aiperf.2025-10.requests.jsonl", 1, "closed", "ttft_ms", 2343.219),
        ("aiperf.2025-10.summary.json", 1, "closed", "ttft_p99_ms", 3833.389),
        ("aiperf.2025-10.requests.jsonl", 1, "closed", "ttft_p99_ms", 3833.389),
    ],
)
def test_published_results_are_read(met, shared, name, runs, load, figure, value):
    found = met("diagnose", shared / "traffic" / "results" / name, "--format", "json").json["runs"]
    assert (len(found), found[0]["load"]["load"]) == (runs, load)
    assert found[0]["measured"][figure] == value


def test_a_prediction_does_not_follow_the_measured_times(diagnose):
    def predicted(ttft_ms, tpot_ms):
        run = vllm_result(ttft_ms, tpot_ms, device=GPU, max_concurrency=None, request_rate=15.0)
        return diagnose(run).json["runs"][0]["predicted"]

    assert predicted(80.0, 9.0) == predicted(900.0, 60.0)
