import csv
import json
import shlex

import pytest

HEADER = "model,device,engine,tp,input_tokens,output_tokens,concurrency,tpot_ms,ttft_ms"
ROW = "Qwen/Qwen3-8B,h100-sxm,vllm,1,1024,256,8,9,80"


@pytest.fixture
def table(tmp_path):
    def write(*rows, header=HEADER):
        path = tmp_path / "runs.csv"
        path.write_text("\n".join((header, *rows)) + "\n")
        return path

    return write


@pytest.fixture
def estimate(met):
    def run(*flags, concurrency=8, device="h100-sxm"):
        load = ("--input-tokens", 1024, "--output-tokens", 256, "--concurrency", concurrency)
        return met(
            "estimate", "Qwen/Qwen3-8B", "--device", device, *load, "--format", "json", *flags
        )

    return run


@pytest.fixture
def team(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "DEVICES.toml").write_text("schema = 1\n")
    return tmp_path / "kernels"


def predicted(met, path, *flags):
    outcome = met("cost", "predict", path, *flags)
    assert outcome.code == 0, outcome.err
    return list(csv.DictReader(outcome.out.splitlines()))


def bench_result(**changes):
    """The keys that vLLM 0.24's benchmarks/serve.py saves."""
    return {
        "model_id": "Qwen/Qwen3-8B",
        "backend": "openai",
        "request_rate": "inf",
        "max_concurrency": 8,
        "duration": 24.0,
        "completed": 80,
        "total_input_tokens": 80 * 1024,
        "total_output_tokens": 80 * 256,
        "mean_ttft_ms": 80.0,
        "mean_tpot_ms": 9.0,
    } | changes


def test_predict_gives_the_figures_of_estimate_and_a_reason_for_the_rest(met, table, estimate):
    bad = [
        ROW.replace("Qwen/Qwen3-8B", "no/such-model"),
        ROW.replace("h100-sxm", "h9000"),
        ROW.replace(",1024,", ",1.000,"),
        ROW.replace("Qwen/Qwen3-8B", "deepseek-ai/DeepSeek-R1"),
    ]
    rows, found = predicted(met, table(ROW, *bad)), estimate().json
    assert float(rows[0]["estimate_tpot_ms"]) == found["tpot_ms"]
    assert float(rows[0]["upper_ttft_ms"]) == found["ttft_upper_ms"]
    assert rows[0]["reason"] == ""
    for row, words in zip(rows[1:], ("--checkpoints", "h9000", "input_tokens", "fit"), strict=True):
        assert (row["estimate_tpot_ms"], words in row["reason"]) == ("", True)


def test_checkpoints_holds_the_models_that_are_not_pinned(met, table, shared):
    path = table(ROW.replace("Qwen/Qwen3-8B", "codellama/CodeLlama-34b-Instruct-hf"))
    assert predicted(met, path)[0]["reason"]
    assert predicted(met, path, "--checkpoints", shared / "checkpoints")[0]["reason"] == ""


def test_a_label_overrides_the_checkpoint(met, table):
    wide, narrow = predicted(met, table(f"{ROW},bf16", f"{ROW},fp8", header=f"{HEADER},precision"))
    assert float(narrow["estimate_tpot_ms"]) < 0.9 * float(wide["estimate_tpot_ms"])


def test_score_skips_flagged_runs(met, table, estimate):
    row = ROW.replace(",9,", f",{2 * estimate().json['tpot_ms']},")
    path = table(f"{row},", f"{ROW},overloaded", header=f"{HEADER},flag")
    score = met("cost", "score", path, "--format", "json").json["scores"][0]
    assert (score["rows"], score["median_error"], score["coverage"]) == (1, 0.5, 0)


@pytest.mark.parametrize("time", ["0", "-3", "fast", "0.001"])
def test_a_bad_time_is_reported_with_its_row(met, table, time):
    path = table(ROW, ROW.replace(",9,", f",{time},"))
    assert met("cost", "score", path).refused("row 2, tpot_ms")


def test_a_missing_column_is_named(met, table):
    path = table(ROW, header=HEADER.replace("concurrency", "users"))
    assert met("cost", "predict", path).refused("concurrency")


@pytest.mark.parametrize(
    "flags",
    [
        "--tp 2 --dp 2 --kv-dtype fp8 --prefix-tokens 512",
        "--enforce-eager",
        "--offload-gib 4",
        "--weights dense=fp8 --kv-dtype fp8_e4m3",
        "--weights fp8/block128 --linear-backend triton",
    ],
)
def test_the_benchmark_that_estimate_prints_is_read_back(met, tmp_path, estimate, flags):
    found = estimate(*flags.split()).json
    assert found["tpot_ms"] != estimate().json["tpot_ms"]  # control: the flags move the figure
    words = shlex.split(found["check_command"])
    metadata = dict(pair.split("=", 1) for pair in words[words.index("--metadata") + 1 :])
    path = tmp_path / "result.json"
    path.write_text(json.dumps(bench_result(**metadata), indent=1))
    [row] = predicted(met, path)
    assert (float(row["tpot_ms"]), float(row["estimate_tpot_ms"])) == (9, found["tpot_ms"])


@pytest.mark.parametrize(
    ("flags", "cells"),
    [
        (["--enforce-eager"], {"enforce_eager": "true"}),
        (["--offload-gib", 4], {"offload_gib": "4"}),
        (["--weights", "fp8"], {"weights": "fp8"}),
        (["--max-num-seqs", 2], {"max_num_seqs": "2.0"}),
        (["--dp", 2], {"dp": "2"}),
        (["--kv-dtype", "fp8"], {"kv_dtype": "FP8_E4M3"}),
    ],
)
def test_a_setting_is_read_from_a_column_and_from_metadata(
    met, tmp_path, table, estimate, flags, cells
):
    expected = estimate(*flags).json["tpot_ms"]
    assert expected != estimate().json["tpot_ms"]  # control: the setting moves the figure
    result = tmp_path / "result.json"
    result.write_text(json.dumps(bench_result(device="h100-sxm", **cells)))
    runs = table(",".join([ROW, *cells.values()]), header=",".join([HEADER, *cells]))
    for path in (result, runs):
        assert float(predicted(met, path)[0]["estimate_tpot_ms"]) == expected


@pytest.mark.parametrize(
    ("column", "cell"),
    [("enforce_eager", "maybe"), ("pp", "0"), ("max_num_seqs", "1.000"), ("attention_dp", "1.5")],
)
def test_a_bad_setting_is_refused_by_its_column(met, table, column, cell):
    path = table(f"{ROW},{cell}", header=f"{HEADER},{column}")
    assert met("cost", "score", path).refused(f"row 1, {column}")


def test_appended_results_at_a_request_rate_get_their_mean_concurrency(met, tmp_path):
    paced = bench_result(device="H100 SXM", max_concurrency=None, request_rate=1.7, duration=47.5)
    path = tmp_path / "result.json"
    path.write_text(f"{json.dumps(bench_result(device='h100-sxm'))}\n{json.dumps(paced)}")
    # 80 requests of 80 + 255 x 9 ms, in 47.5 s.
    assert [row["concurrency"] for row in predicted(met, path)] == ["8", "4"]


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (bench_result(), "--metadata device="),
        (bench_result(device="h100-sxm", completed=0), "completed"),
        (bench_result(device="h100-sxm", mean_tpot_ms="n/a"), "mean_tpot_ms"),
        ({"architectures": []}, "is not a result"),
        ([], "no results"),
    ],
)
def test_a_bad_result_file_is_refused(met, tmp_path, result, words):
    (tmp_path / "result.json").write_text(json.dumps(result))
    assert met("cost", "score", tmp_path / "result.json").refused(words)


@pytest.mark.parametrize("pace", [2.0, 0.9])
def test_a_teams_runs_recalibrate_their_device_alone(met, table, estimate, team, pace):
    points = estimate(concurrency="1,2,4,16,32,64").json["points"]
    rows = [
        ROW.replace("8,9,80", f"{it['concurrency']},{pace * it['tpot_ms']},{pace * it['ttft_ms']}")
        for it in points
    ]
    [fit] = met("cost", "fit", table(*rows), "--out", team, "--format", "json").json["fits"]
    assert fit["left_out_error"] < 0.05
    ours, theirs = estimate().json, estimate("--tree", team).json
    assert theirs["tpot_ms"] == pytest.approx(pace * ours["tpot_ms"], rel=0.05)
    margins = [found["tpot_upper_ms"] / found["tpot_ms"] for found in (ours, theirs)]
    assert margins[1] > 0.999 * margins[0]  # One model cannot tighten the bound.
    assert estimate("--tree", team, device="b200").json == estimate(device="b200").json


def test_a_later_fit_keeps_the_devices_that_it_does_not_time(met, table, team):
    for row in (ROW, ROW.replace("h100-sxm", "rtx-4090")):
        assert met("cost", "fit", table(row), "--out", team).code == 0
    engines = json.loads((team / "calibration" / "serving.json").read_text())["engines"]
    assert {"vllm on h100-sxm", "vllm on rtx-4090"} < engines.keys()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"residuals": {"tpot": {"team": [1, 3, 2]}}}, "not sorted"),
        ({"residuals": {"tpot": {"team": []}}}, "no residuals"),
        ({"engines": {"vllm": {"linear": -1}}}, "linear"),
        ({"schema": 3}, "schema"),
    ],
)
def test_a_broken_calibration_is_refused(met, table, estimate, team, change, words):
    met("cost", "fit", table(ROW), "--out", team)
    path = team / "calibration" / "serving.json"
    assert estimate("--tree", team).code == 0
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert estimate("--tree", team).refused("serving.json", words)


@pytest.mark.parametrize("command", ["score", "fit"])
def test_a_row_that_cannot_be_priced_is_named_and_the_rest_are_used(met, table, team, command):
    path = table(ROW, ROW.replace("Qwen3-8B", "Qwen3-8B."), ROW.replace(",9,80", ",9,"))
    flags = ("--out", team) if command == "fit" else ()
    outcome = met("cost", command, path, *flags, "--format", "json")
    blank, skipped = outcome.json["notes"]
    assert "ttft_ms is blank in 1 of 3 rows, from row 3" in blank
    assert "row 2, model" in skipped
    assert "Qwen3-8B." in outcome.err
    used = outcome.json["fits"][0]["rows"] if flags else outcome.json["scores"][0]["priced"]
    assert used == 2
    assert met("cost", command, table(ROW), *flags, "--format", "json").json["notes"] == []


def test_three_slow_runs_settle_their_own_model_and_only_nudge_another(met, table, estimate, team):
    rows = [
        ROW.replace("8,9,80", f"{one['concurrency']},{2 * one['tpot_ms']},{2 * one['ttft_ms']}")
        for one in estimate(concurrency="1,4,8").json["points"]
    ]
    fitted = met("cost", "fit", table(*rows), "--out", team, "--format", "json").json
    assert "2 times as long" in fitted["notes"][0]
    own_ms = estimate("--tree", team).json["tpot_ms"]
    assert own_ms == pytest.approx(2 * estimate().json["tpot_ms"], rel=0.05)
    load = ("--input-tokens", 512, "--output-tokens", 64, "--concurrency", 2, "--format", "json")
    other = ("estimate", "Qwen/Qwen3-32B-FP8", "--device", "h100-sxm", *load)
    ours, theirs = met(*other).json, met(*other, "--tree", team).json
    assert 1.05 < theirs["tpot_ms"] / ours["tpot_ms"] < 1.3
    assert theirs["basis"] != "measured"
    assert theirs["tpot_upper_ms"] > 1.9 * ours["tpot_ms"]  # It may well be as slow as theirs.


def test_a_fit_before_init_says_why_it_has_no_effect(met, table, estimate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before_ms = estimate().json["tpot_ms"]
    path = table(ROW.replace(",9,", ",20,"))
    assert "no effect yet" in met("cost", "fit", path, "--out", "kernels/calibration").err
    assert met("init").code == 0
    assert estimate().json["tpot_ms"] > 1.5 * before_ms
    assert "no effect" not in met("cost", "fit", path, "--out", "kernels/calibration").err


def test_an_open_load_needs_no_concurrency_and_gets_percentiles(met, table):
    header = "model,device,engine,input_tokens,output_tokens,load,request_rate,num_prompts"
    rows = [f"Qwen/Qwen3-8B,h100-sxm,vllm,500.5,64,poisson,{rate},60" for rate in (1, 30, "")]
    slow, fast, refused = predicted(met, table(*rows, header=header))
    assert float(slow["estimate_ttft_p99_ms"]) < float(fast["estimate_ttft_p99_ms"])
    assert float(fast["estimate_e2e_ms"]) < float(fast["estimate_e2e_p99_ms"])
    assert refused["reason"].startswith("request_rate: is missing")


def test_a_replay_is_read_from_beside_its_table(met, table, tmp_path):
    header = "model,device,engine,input_tokens,output_tokens,load,replay_file"
    for name, gap_s in (("apart", 10), ("together", 0.001)):
        lines = [f"{index * gap_s},4000,8" for index in range(6)]
        text = "\n".join(["arrival_s,input_tokens,output_tokens", *lines])
        (tmp_path / f"{name}.csv").write_text(text)
    names = ("apart", "together", "gone")
    rows = [f"Qwen/Qwen3-8B,h100-sxm,vllm,4000,8,replay,{name}.csv" for name in names]
    apart, together, gone = predicted(met, table(*rows, header=header))
    assert float(together["estimate_ttft_ms"]) > 2 * float(apart["estimate_ttft_ms"])
    assert gone["reason"]


def test_separate_pools_keep_prompts_out_of_the_decoding_steps(met, table):
    header = "model,device,engine,input_tokens,output_tokens,concurrency,prefill_workers"
    header += ",decode_workers,decode_flags"
    cells = ("", "", ""), (1, 1, ""), (1, 1, "max-num-seqs=2; enforce-eager=False")
    rows = [f"Qwen/Qwen3-8B,h100-sxm,vllm,4000,32,8,{','.join(map(str, row))}" for row in cells]
    plain, pooled, limited = predicted(met, table(*rows, header=header))
    assert float(pooled["estimate_tpot_ms"]) < 0.5 * float(plain["estimate_tpot_ms"])
    assert limited["estimate_e2e_ms"] != pooled["estimate_e2e_ms"]


def test_a_runs_flags_and_release_are_read(met, table, estimate):
    cells = (",,", "--enforce-eager,,", ",0.8.5,", ",,2025-04-30", "--tp '2,,")
    header = f"{HEADER},server_flags,engine_version,date"
    plain, eager, old, dated, bad = predicted(
        met, table(*(f"{ROW},{c}" for c in cells), header=header)
    )
    assert float(eager["estimate_tpot_ms"]) == estimate("--enforce-eager").json["tpot_ms"]
    assert old["estimate_tpot_ms"] == dated["estimate_tpot_ms"]
    assert float(old["estimate_tpot_ms"]) > float(plain["estimate_tpot_ms"])
    assert bad["reason"].startswith("server_flags")
