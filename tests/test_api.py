import doctest
import json

import pytest

import met as package
from met import api
from met.planner.settings import Settings
from met.report.text import record_json


def test_the_examples_in_the_docstrings_hold():
    result = doctest.testmod(api)
    assert result.attempted >= 3 and not result.failed


def test_a_plan_is_what_the_command_prints(met):
    printed = met(
        "plan", "Qwen/Qwen3-8B", "--device", "l40s", "--rows", 8, "--tp", 2, "--format", "json"
    )
    assert (
        json.loads(record_json(package.plan("Qwen/Qwen3-8B", "l40s", rows=8, tp=2))) == printed.json
    )


def test_every_server_flag_is_typed():
    assert set(api.ServerFlags.__annotations__) == set(Settings.__struct_fields__) - {
        "draft_tokens"
    }


@pytest.mark.parametrize("flags", [{"tp": "2"}, {"tp": 0}, {"kv_type": "fp8"}, {"mode": "fast"}])
def test_bad_arguments_raise_the_public_error(flags):
    with pytest.raises(package.MetError, match="Fix: "):
        package.plan("Qwen/Qwen3-8B", "l40s", **flags)
