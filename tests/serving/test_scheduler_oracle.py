"""Against vLLM's own scheduler, as `python -m tools.oracles.scheduler` recorded it."""

import pytest
from msgspec.structs import replace

from met.serving.load import Load
from tools.accuracy.scheduler import recorded, worst_errors
from tools.oracles.scheduler.cases import VERSIONS, Case, case_of, service_of, simulated


@pytest.mark.parametrize("version", VERSIONS)
def test_the_simulator_takes_vllms_steps(version):
    answers, errors = recorded(version, "plain"), worst_errors(version, "plain")
    assert len(answers) == 50
    assert sum(row["preemptions"] != "0" for row in answers) >= 15
    assert sum(bool(case_of("plain", seed).load.prefix_tokens) for seed in range(50)) >= 15
    assert max(errors["steps"], errors["computed_tokens"], errors["ttft_ms"]) <= 0.02
    assert errors["preemptions"] <= 0.15


def test_a_simulator_with_no_prefix_cache_would_fail_that():
    def forgetful(service):
        cache = replace(service.pool.cache, keeps_prefixes=False)
        return replace(service, pool=replace(service.pool, cache=cache))

    assert worst_errors(VERSIONS[0], "plain", forgetful)["computed_tokens"] > 0.02


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("kind", "tokens"), [("pipeline", 0.05), ("recurrent", 0.02), ("windows", 0.2)]
)
def test_other_caches_and_pipelines_stay_near(version, kind, tokens):
    errors = worst_errors(version, kind)
    assert errors["steps"] <= 0.05
    assert errors["computed_tokens"] <= tokens


def test_as_many_hybrid_requests_run_at_once_as_in_vllm():
    flags = {"language_model_only": True, "max_model_len": 8192, "max_num_seqs": 256}
    flags["kv_cache_memory_bytes"] = int(23.4 * 2**30)
    case = Case(
        "Qwen/Qwen3.5-27B", flags, Load(1024, 256, 256, equal_lengths=True, num_requests=384)
    )
    assert simulated(service_of(case, "0.35.0"), case.load)["most_running"] == 91
