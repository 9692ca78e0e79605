import csv

import pytest

from met.tree import BUILT_IN
from tests.checkpoint.files import LLAMA, LLAMA_PARAMETERS, write

QWEN = "Qwen/Qwen3-32B-FP8"


@pytest.fixture
def team(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(tmp_path / "kernels", files={"DEVICES.toml": b"schema = 1\n"})


def test_list_gives_the_same_models_in_each_format(met):
    models = met("model", "list", "--format", "json").json["models"]
    names = [each["checkpoint"] for each in models]
    rows = list(csv.DictReader(met("model", "list", "--format", "csv").out.splitlines()))
    assert [row["checkpoint"] for row in rows] == names
    assert [line.split()[0] for line in met("model", "list").out.splitlines()[1:]] == names
    assert models[names.index(QWEN)]["text_parameters"] == 32_762_123_264


def test_show_gives_the_formats_by_site(met):
    shown = met("model", "show", QWEN, "--format", "json").json
    formats = {row["site"]: (row["weight_format"], row["layers"]) for row in shown["formats"]}
    assert (formats["mlp.down_proj"], formats["lm_head"]) == (
        ("fp8/block128", "0-63"),
        ("bf16", ""),
    )
    assert "graph" not in shown
    text = met("model", "show", QWEN).out
    assert "32,762,123,264" in text and "attention, 64 heads of 128, 8 KV; MLP of 25600" in text


def test_the_graph_shows_activation_quantisation_as_a_step(met):
    layers = met("model", "show", QWEN, "--graph", "--format", "json").json["graph"][1]
    rounding, product = layers["nodes"][1:3]
    assert (rounding["op"], rounding["inputs"][0]["format"]) == ("quantise", "bf16")
    assert rounding["outputs"] == product["inputs"]
    assert "5120 fp8/g128" in met("model", "show", QWEN, "--graph").out


def test_a_pin_goes_into_the_teams_tree_and_outlives_its_folder(met, team, tmp_path):
    folder = write(tmp_path / "tuned", LLAMA)
    assert met("model", "pin", folder, "--name", "acme/tiny").code == 0
    assert met("model", "pin", folder, "--name", "ACME/tiny").code == 0
    assert [path.name for path in (team / "models").iterdir()] == ["acme--tiny.toml"]
    (folder / "config.json").unlink()
    shown = met("model", "show", "acme/tiny", "--format", "json").json
    assert (shown["checkpoint"], shown["text_parameters"]) == ("acme/tiny", LLAMA_PARAMETERS)
    listed = met("model", "list", "--format", "json").json["models"]
    assert [each["checkpoint"] for each in listed if each["source"] == "team"] == ["acme/tiny"]


@pytest.mark.parametrize("name", ["../escape", "a/b/c", "a b", "a--b/c"])
def test_a_name_that_is_no_id_pins_nothing(met, team, name):
    assert met("model", "pin", QWEN, "--name", name).refused("--name ORG/NAME")
    assert not (team / "models").exists()


def test_without_a_tree_nothing_is_pinned_into_the_package(met, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert met("model", "pin", QWEN, "--name", "acme/copy").refused("met init")
    assert not (BUILT_IN / "models" / "acme--copy.toml").exists()
