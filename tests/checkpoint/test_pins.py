import pytest

from met.checkpoint.pins import pin_path, pinned
from met.errors import MetError
from met.loader.load import load_model
from met.tree import BUILT_IN, Tree
from tools.pins import PINNED, fresh_model, fresh_pin

NAME = "Qwen/Qwen3-32B-FP8"


def test_the_built_in_pins_are_those_that_the_tool_lists():
    assert sorted(pinned(Tree())) == sorted(PINNED)


@pytest.mark.parametrize("name", PINNED)
def test_a_pin_equals_a_fresh_reading(shared, name):
    assert pin_path(BUILT_IN, name).read_text() == fresh_pin(name), "run `python -m tools.pins`"
    assert load_model(Tree(), name) == fresh_model(name)


@pytest.fixture
def edited(tmp_path):
    def reading(old, new, encoding="utf-8"):
        text, path = pin_path(BUILT_IN, NAME).read_text(), pin_path(tmp_path, NAME)
        assert old in text
        path.parent.mkdir(exist_ok=True)
        path.write_text(text.replace(old, new, 1), encoding)
        return load_model(Tree(tmp_path), NAME.lower())

    return reading


def test_a_teams_pin_replaces_ours_however_it_is_saved(edited):
    assert edited("hidden = 5120", "hidden = 1024", "utf-16").hidden == 1024


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("hidden = 5120", "hidden = 0", "hidden"),
        ("hidden = 5120", "hiden = 5120", "did you mean hidden"),
        ("hidden = 5120", 'hidden = 5120\nkv_format = "fp9"', "kv_format"),
        ("epsilon = 1e-06", "epsilon = nan", "finite"),
        ("schema = 1", "schema = 2", "upgrade met"),
        ('"0-63"', '"1-63"', "each layer once"),
        ('"0-63"', '"63-0"', "layers"),
        ('"0-63"', '"0-9999"', "1024 layers"),
        ('"0-63"', '"0-31"', "not a matrix of each"),
        ("kv_heads = 8", "kv_heads = 7", "does not divide"),
        ("width = 25600", "width = 25600\nprojections = []", "projections"),
        ("fp8/block128", "fp9/block128", "not a format"),
        ("fp8/block128", "FP8/block128", "is written fp8/block128"),
        ("mlp.down_proj", "mlp.dwon_proj", "dwon_proj"),
        ("mlp.down_proj", "mlp.gate_up_proj", "two formats"),
    ],
)
def test_a_pin_that_was_edited_wrongly_is_refused(edited, old, new, words):
    with pytest.raises(MetError, match=words) as caught:
        edited(old, new)
    assert "Qwen--Qwen3-32B-FP8.toml" in str(caught.value)
