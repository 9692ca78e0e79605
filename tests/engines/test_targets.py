import pytest

from met.engines.reach import check_rules
from met.engines.targets import resolve_target
from met.errors import MetError
from tests.engines import queries as q

SHAPE = {"layers": 7, "hidden": 64, "vocab": 100, "experts": 0}
RULE = '[[rule]]\nid = "tuned"\nop = "linear"\nkernel = "tuned"\nwhy = "for this model"\n'


def add(team, name, checkpoint, owner="hopper", layers=7, head="", tail=""):
    text = f'{head}checkpoints = ["{checkpoint}"]\n[shape]\nlayers = {layers}\nhidden = 64\n{tail}'
    return team.write(f"{owner}/{name}/MODEL.toml", text)


def resolve(team, checkpoint, device_class="hopper", **changes):
    classes = team.registry.classes
    return resolve_target(team.tree, classes[device_class], checkpoint, SHAPE | changes)


def test_a_listed_id_wins_among_targets_of_one_shape(team):
    add(team, "old", "org/Old")
    add(team, "new", "org/New")
    assert [resolve(team, it).name for it in ("org/Old", "org/new", "org--New")] == [
        "old",
        "new",
        "new",
    ]
    unlisted = resolve(team, "org/Finetune")
    assert (unlisted.target, unlisted.name) == (None, "(none)")
    assert "new and old" in unlisted.note


def test_an_unlisted_checkpoint_takes_the_only_target_of_its_shape(team):
    add(team, "small", "org/Small")
    add(team, "large", "org/Large", layers=9)
    found = resolve(team, "org/Finetune", layers=9)
    assert found.name == "large"
    assert "only large" in found.note
    assert "(none)" in resolve(team, "org/Finetune", layers=11).note


def test_a_listed_checkpoint_of_another_shape_is_an_error(team):
    path = add(team, "small", "org/Small")
    with pytest.raises(MetError, match="layers is 8, not 7") as caught:
        resolve(team, "org/Small", layers=8)
    assert (caught.value.file, caught.value.line) == (path, 3)


def test_targets_are_inherited_and_the_nearest_class_wins(team):
    add(team, "model", "org/Model", owner="ampere")
    assert resolve(team, "org/Model").target.class_id == "ampere"
    assert resolve(team, "org/Model", "turing").target is None
    add(team, "model", "org/Model", owner="ada")
    assert resolve(team, "org/Model").target.class_id == "ada"


def test_two_targets_of_a_class_cannot_list_one_checkpoint(team):
    add(team, "a", "org/Model")
    add(team, "b", "org/Model")
    with pytest.raises(MetError, match="listed by both a and b"):
        resolve(team, "org/Model")


def test_a_misspelt_dimension_is_refused(team):
    add(team, "a", "org/Model", tail="kvheads = 2\n")
    with pytest.raises(MetError, match="did you mean kv_heads"):
        resolve(team, "org/Model")


def test_a_targets_rules_go_first_for_its_engines_alone(team):
    add(team, "model", "org/Model", head='engines = ["sglang"]\n', tail=RULE)
    target = resolve(team, "org/Model").target
    kernels = [
        team.catalog(engine=engine, target=target).choose(q.linear(q.BF16)).kernel
        for engine in ("sglang", "vllm")
    ]
    assert kernels == ["tuned", "torch_linear"]


def test_a_targets_rule_must_be_reachable_on_its_own_class(team):
    for needs, expected in (("wgmma", []), ("tcgen05", ["tuned"])):
        add(team, "model", "org/Model", tail=f'{RULE}needs = "{needs}"\n')
        target = resolve(team, "org/Model").target
        assert [it.rule for it in check_rules(team.tree, team.registry, "vllm", target)] == expected
