"""An instance's load and targets, as a team's CI checks them."""

from pathlib import Path

import pytest

LOAD = "load = { input_tokens = 512, output_tokens = 64, rate = 4, num_requests = 100 }"
TARGETS = "targets = { percentile = 95, ttft_ms = 1000 }"


@pytest.fixture
def check(met, tmp_path, monkeypatch):
    """Give a team one instance with these lines, and run its check."""
    monkeypatch.chdir(tmp_path)
    assert met("init").code == 0

    def run(*lines, flags=("--check",), devices='["h100-sxm"]'):
        head = 'schema = 1\n[[instance]]\nid = "chat"\ncheckpoint = "Qwen/Qwen3-8B"'
        lines = f"devices = {devices}", *lines
        (tmp_path / "kernels/circuits/INSTANCES.toml").write_text("\n".join([head, *lines]))
        return met("circuit", "matrix", *flags)

    return run


def test_a_change_that_breaks_a_target_fails_the_check_and_says_why(check):
    held = check(LOAD, TARGETS)
    assert (held.code, "chat on h100-sxm meets its targets" in held.out) == (0, True)
    broken = (LOAD, TARGETS, "max_num_seqs = 1")
    assert check(*broken, flags=()).code == 0  # Writing the goldens again does not clear it.
    for form in ("table", "markdown", "html"):
        missed = check(*broken, flags=("--check", "--format", form))
        assert missed.code == 1
        for words in ("misses its targets", "p95 TTFT is", "its target is 1000", "saturated"):
            assert words in missed.out
    assert check(*broken, flags=("--check", "--kernels-only")).code == 0


def test_the_check_judges_the_same_run_as_the_estimate_at_its_bound(check, met):
    flags = "--input-tokens 512 --output-tokens 64 --rate 4 --num-requests 100 --format json"
    alone = met("estimate", "Qwen/Qwen3-8B", "--device", "h100-sxm", *flags.split()).json
    between_ms = (alone["tpot_ms"] + alone["tpot_upper_ms"]) / 2
    found = check(LOAD, f"targets.tpot_ms = {between_ms}", flags=("--check", "--format", "json"))
    (entry,) = found.json["targets"]
    assert (found.code, entry["estimate"]["latency"]) == (1, alone["latency"])
    assert "Mean TPOT is" in entry["misses"][0] and "and may be" in entry["misses"][0]
    assert check(LOAD, f"targets.tpot_ms = {alone['tpot_upper_ms']}").code == 0


def test_a_context_that_rejects_some_of_a_trace_is_a_miss(check, tmp_path, monkeypatch):
    Path("day.csv").write_text("arrival_s,input_tokens,output_tokens\n0,100,9\n5,3000,9\n9,80,9\n")
    monkeypatch.chdir(tmp_path / "kernels")  # The trace is found from the tree.
    lines = 'load.traffic = "day.csv"', TARGETS
    assert check(*lines).code == 0
    short = check(*lines, "max_model_len = 2048")
    assert (short.code, "1 of 3 requests are rejected" in short.out) == (1, True)


def test_a_server_that_does_not_start_is_a_miss(check):
    missed = check(LOAD, TARGETS, "gpu_memory_utilization = 0.1")
    assert (missed.code, "No time can be estimated" in missed.out) == (1, True)


def test_a_load_may_have_pools(check):
    pools = LOAD.replace(" }", ', prefill = "workers=1", decode = "workers=1" }')
    (entry,) = check(pools, TARGETS, flags=("--format", "json")).json["targets"]
    assert "pool_placement_assumed" in [each["code"] for each in entry["estimate"]["findings"]]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ((LOAD,), "together"),
        ((TARGETS,), "together"),
        ((LOAD, "targets.percentile = 95"), "together"),
        ((LOAD, "targets.ttft = 9"), "targets.ttft: is not a known key"),
        ((LOAD, "targets.ttft_ms = -1"), "ttft-ms"),
        ((LOAD.replace("rate", "rates"), TARGETS), "load.rates: is not a known key"),
        ((LOAD.replace("= 4", '= "4"'), TARGETS), "load.rate"),
        (("load.rate = 4", TARGETS), "input-tokens: is missing"),
    ],
)
def test_a_bad_load_or_target_is_one_error_in_its_file(check, lines, words):
    assert check(*lines).refused("INSTANCES.toml", "chat", words)


def test_targets_on_no_device_cannot_pass_unchecked(check):
    assert check(LOAD, TARGETS, devices="[]").refused("devices")
