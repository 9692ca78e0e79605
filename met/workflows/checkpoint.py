"""From what the user typed to a `Model`: a folder, a config.json or a pinned name."""

from pathlib import Path

from msgspec.structs import replace

from met.checkpoint.model import Model
from met.checkpoint.pins import find_pin, pinned, read_pin
from met.circuit.schemes import assign_schemes
from met.errors import MetError, suggest
from met.files import read_json
from met.tree.tree import Tree


def load_model(tree: Tree, checkpoint: str, revision: str | None = None) -> Model:
    path = Path(checkpoint)
    if path.exists():
        return _from_files(path if path.is_file() else path / "config.json")
    if pin := find_pin(tree, checkpoint):
        return read_pin(pin)
    raise MetError(
        f"there is no checkpoint {checkpoint!r}",
        fix=suggest(checkpoint, pinned(tree), "give a folder, or a name from `met model list`"),
    )


def _from_files(config: Path) -> Model:
    # A pinned model needs none of the families or dialects, so they load only here.
    from met.checkpoint.config import read_config
    from met.checkpoint.quantisation import read_quantisation

    model, top, text = read_config(read_json(config), str(config))
    side_path, side = config.with_name("hf_quant_config.json"), None
    if side_path.is_file():
        side = top.wrap("hf_quant_config.json", read_json(side_path))
        side.file, side.path = str(side_path), ""
    if declared := read_quantisation(top, text, side):
        model = assign_schemes(model, declared.scheme_of)
        model = replace(model, kv_format=declared.kv_format or model.kv_format)
    name = config.resolve().parent.name.replace("--", "/", 1)
    return replace(model, checkpoint=name, notes=tuple(top.notes))
