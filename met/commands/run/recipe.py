"""Write a change of formats as a recipe that leaves its worst layers in 16 bits."""

from pathlib import Path

import msgspec
import tomli_w

from met.checkpoint.model import Model
from met.circuit.overrides import Override
from met.circuit.schemes import modules
from met.commands.run.formats import Prepared
from met.errors import MetError
from met.executor.compare import LayerEffect
from met.files import read_text, write_text
from met.loader.instances import Recipe, read_instances


def keep_wide(stored: Model, prepared: Prepared, worst: list[LayerEffect]) -> tuple[Override, ...]:
    changed, why = prepared.program.circuit.model, f"as {prepared.formats.name} was tried"
    schemes = {pattern: module.scheme for pattern, _, module in modules(changed) if module.scheme}
    layered = [pattern for pattern in schemes if "{layer}" in pattern]
    if not layered:
        cause = "needs a format that quantises the layers' weights"
        raise MetError(cause, field="--recipe-out", fix="add one, such as --weights nvfp4")
    start = layered[0].partition("{layer}")[0]
    lines = [
        Override(f"{start}{one.layer}.*", "bf16", f"alone, it gives a KL divergence of {one.kl}")
        for one in worst
    ]
    lines += [
        Override(pattern.replace("{layer}", "*"), scheme.weight, why, scheme.activation)
        for pattern, scheme in schemes.items()
    ]
    if changed.kv_format != stored.kv_format:
        lines.append(Override("cache", changed.kv_format, why))
    return tuple(lines)


def refuse_second_recipe(path: Path, model: Model) -> None:
    name = model.checkpoint.lower()
    if path.exists() and any(name == one.checkpoint.lower() for one in read_instances(path).recipe):
        fix = "delete that [[recipe]], or give --recipe-out another file"
        raise MetError(f"already has a recipe for {model.checkpoint}", file=path, fix=fix)


def write_recipe(path: Path, model: Model, lines: tuple[Override, ...]) -> None:
    """The recipe is added to the file's end, so that a team's own entries and comments stay."""
    recipe = Recipe(f"{model.checkpoint}-worst-layers-wide", model.checkpoint, lines)
    before = read_text(path) if path.exists() else "schema = 1\n"
    # Given the one table alone, the writer would put it inline, where it could not be appended.
    fields = msgspec.to_builtins(recipe)
    text = "[[recipe]]\n" + tomli_w.dumps(fields).replace("[[formats]]", "[[recipe.formats]]")
    write_text(path, f"{before.rstrip()}\n\n{text}")
