"""met against vLLM's own answers, which tools/oracles/engine/differential.py recorded."""

from functools import cache

import pytest

from tools.oracles.engine.differential import agreement, compare


@cache
def outcomes(version):
    return list(compare(version, seed=1))


@pytest.mark.parametrize("version", ["0.24", "0.35"])
def test_verdicts_and_concurrency_agree_with_vllms(shared, version):
    found = agreement(outcomes(version))
    assert found.cases == 2000 and 800 < found.starts < 1400
    assert found.agree >= 0.97 and found.wrong < 0.01 and found.close >= 0.97


def test_one_releases_answers_do_not_pass_for_the_others(shared):
    newer = {one.case: one.vllm for one in outcomes("0.35")}
    crossed = [one._replace(vllm=newer[one.case]) for one in outcomes("0.24") if one.case in newer]
    found = agreement(crossed)
    assert found.wrong > 0.01 and found.close < 0.97
