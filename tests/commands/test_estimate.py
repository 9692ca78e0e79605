import csv
import io
import shlex
import subprocess
import sys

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
