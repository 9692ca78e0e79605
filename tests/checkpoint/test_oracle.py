"""The recorded counts are transformers' own, and what it saves reads as what it was given."""

import copy
import json

import pytest

from met.circuit.build import build_circuit
from tests.checkpoint.configs import CASES, TOWERS, config_of
from tests.checkpoint.files import load

torch = pytest.importorskip("torch", reason="needs torch and transformers, the oracle")
transformers = pytest.importorskip("transformers", reason="needs transformers, the oracle")


def build(config):
    config = copy.deepcopy(config)
    for table in (config, config.get("text_config", {})):
        table.pop("quantization_config", None)
    kind = getattr(transformers, config["architectures"][0].replace("KimiK25", "Kimi_K25"))
    with torch.device("meta"):
        return kind(kind.config_class.from_dict(config))


def counts(model):
    """The parameters of the language model, and of everything beside it."""
    found = [0, 0]
    for name, parameter in model.named_parameters():
        top = name.removeprefix("model.").partition(".")[0]
        beside = any(word in top for word in ("vis", "audio", "projector", "patch_merge"))
        found[beside] += parameter.numel()
    return found


def published(shared, name):
    return json.loads((shared / "checkpoints" / name / "config.json").read_text())


@pytest.mark.parametrize("case", CASES)
def test_a_familys_recorded_counts_are_transformers(tmp_path, case):
    model = build(config_of(case))
    assert counts(model) == CASES[case]["counts"]
    model.config.save_pretrained(tmp_path)
    assert build_circuit(load(tmp_path)).parameters() == counts(model)[0]


@pytest.mark.parametrize("name", TOWERS)
def test_a_towers_recorded_size_is_transformers(shared, name):
    assert counts(build(published(shared, name)))[1] == TOWERS[name]


@pytest.mark.parametrize(
    "name",
    [
        "google--gemma-4-26B-A4B",
        "deepseek-ai--DeepSeek-V4-Flash",
        "Qwen--Qwen3-VL-30B-A3B-Instruct",
    ],
)
def test_a_config_that_transformers_saved_again_keeps_its_count(shared, tmp_path, name):
    model = build(published(shared, name))
    model.config.save_pretrained(tmp_path)
    assert build_circuit(load(tmp_path)).parameters() == counts(model)[0]
