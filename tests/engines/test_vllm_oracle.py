"""The vLLM catalogs against vLLM's own selectors, run from its wheels."""

import subprocess

import pytest

from tools.oracles.vllm_check import DEVICES, disagreements
from tools.releases.source import wheel_source


@pytest.fixture(scope="module", params=["0.24", "0.35"])
def release(request):
    try:
        return f"vllm@{request.param}", wheel_source("vllm", f"{request.param}.0")
    except subprocess.CalledProcessError:
        pytest.skip("needs to download vLLM's wheel")


@pytest.mark.parametrize("device", DEVICES)
def test_the_rules_pick_what_the_selectors_pick(catalog, release, device):
    engine, source = release
    compared, found = disagreements(catalog(device, engine), source)
    assert compared > 350
    assert found == []


def test_another_versions_rules_disagree(catalog, release):
    engine, source = release
    other = "vllm@0.35" if engine == "vllm@0.24" else "vllm@0.24"
    assert disagreements(catalog("h100-sxm", other), source)[1]
