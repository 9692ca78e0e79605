"""Parameter counts, against transformers'."""

import csv
from pathlib import Path

import pytest

from met.checkpoint.config import BY_TYPE, FAMILIES, WRAPPERS
from met.circuit.build import build_circuit
from tests.checkpoint.configs import CASES, TOWERS, config_of
from tests.checkpoint.files import load


def tower_parameters(model):
    return sum(tower.split_parameters + tower.whole_parameters for tower in model.towers)


@pytest.fixture(scope="module")
def published(shared):
    with (shared / "checkpoints" / "parameters.csv").open() as stream:
        counts = {row["checkpoint"]: row["text_parameters"] for row in csv.DictReader(stream)}
    return {name: (load(shared / "checkpoints" / name), count) for name, count in counts.items()}


def test_every_published_config_is_known_and_has_its_count(published):
    counted = {name: pair for name, pair in published.items() if pair[1]}
    ours = {name: build_circuit(model).parameters() for name, (model, _) in counted.items()}
    assert ours == {name: int(count) for name, (_, count) in counted.items()}
    assert len(ours) >= 93
    assert not [name for name, (model, _) in published.items() if model.guessed]


def test_only_the_mappings_that_nothing_confirms_say_so(published):
    noted = [name for name, (model, _) in published.items() if "unconfirmed" in str(model.notes)]
    steps = ["stepfun-ai--Step-3.7-Flash", "stepfun-ai--Step-3.7-Flash-FP8"]
    assert noted == ["moonshotai--Kimi-K3", *steps]


@pytest.mark.parametrize("name", TOWERS)
def test_a_tower_has_its_size(published, name):
    assert tower_parameters(published[name][0]) == pytest.approx(TOWERS[name], rel=2e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_family_with_no_published_config_has_its_count(tmp_path, case):
    model, (text, towers) = load(tmp_path, config_of(case)), CASES[case]["counts"]
    assert (build_circuit(model).parameters(), model.guessed) == (text, False)
    assert tower_parameters(model) == pytest.approx(towers, rel=2e-4)
    assert "were not used" not in str(model.notes)


def test_no_two_families_claim_one_name():
    names = [
        name for each in FAMILIES for name in f"{each.model_types} {each.architectures}".split()
    ]
    assert len(names) == len(set(names))


def test_the_manual_shows_a_real_family_and_lists_only_known_ones():
    root = Path(__file__).resolve().parents[2]
    manual = (root / "docs" / "checkpoints.md").read_text()
    assert (root / "met" / "checkpoint" / "families" / "olmoe.py").read_text() in manual
    table = manual.split("| `model_type` |")[1].split("\n\n")[0]
    listed = set(table.split("`")[1::2])
    assert len(listed) > 50 and listed <= {*BY_TYPE, *WRAPPERS}
