"""Read `circuits/INSTANCES.toml`: recipes, instances, their goldens and the matrix."""

import re
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from met.checkpoint.model import Model
from met.circuit.overrides import Override, UnmatchedPattern, with_recipe
from met.engines.settings import MAX_TOKENS, Settings
from met.errors import MetError, suggest
from met.files import convert, error_at, read_versioned_toml
from met.formats import Mode
from met.tree import Tree

FILE = "circuits/INSTANCES.toml"
Tokens = Annotated[int, Meta(gt=0, le=MAX_TOKENS)]
_FILE_NAME = re.compile(r"[A-Za-z0-9][\w.+@-]{0,199}", re.ASCII)


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    id: str
    checkpoint: str
    formats: Annotated[tuple[Override, ...], Meta(min_length=1)]


class Instance(Settings, frozen=True, kw_only=True):
    """A checkpoint with a server's settings, and the plans to keep of it."""

    id: str
    checkpoint: str
    devices: tuple[str, ...] = ()
    context: Tokens | None = None
    goldens: dict[Mode, tuple[Tokens, ...]] = {}  # The row counts to keep for each mode.
    # These hold the flags of `met estimate`. The matrix checks their keys as it simulates them.
    load: dict[str, Any] = {}
    targets: dict[str, Any] = {}


class Matrix(Settings, frozen=True, kw_only=True):
    """Every checkpoint and instance on every device. The settings are the checkpoints'."""

    devices: tuple[str, ...] = ()
    checkpoints: tuple[str, ...] = ()
    instances: tuple[str, ...] = ()


class Instances(Struct, frozen=True, forbid_unknown_fields=True):
    recipe: tuple[Recipe, ...] = ()
    instance: tuple[Instance, ...] = ()
    matrix: Matrix = Matrix()


def read_instances(path: Path) -> Instances:
    try:
        found = convert(read_versioned_toml(path), Instances, path)
    except MetError as error:
        raise error.at(file=path) from None
    recipes, instances = [each.id for each in found.recipe], [each.id for each in found.instance]
    checkpoints = [each.checkpoint for each in found.recipe]
    for field, names in (
        ("recipe.id", recipes),
        ("instance.id", instances),
        ("recipe.checkpoint", checkpoints),
    ):
        seen: set[str] = set()
        for name in names:
            if name.lower() in seen:
                raise error_at(path, field, f"{name!r} is given twice", fix="keep one", near=name)
            seen.add(name.lower())
    for entry in found.instance:
        has_target = bool(entry.targets.keys() - {"percentile"})
        if (entry.load or entry.targets) and not (entry.load and has_target and entry.devices):
            cause = "needs a load, a target and devices together, or nothing would be checked"
            fix = "give it `load`, `devices`, and `targets` with ttft_ms or tpot_ms"
            raise error_at(path, entry.id, cause, fix=fix, near=f'"{entry.id}"')
    for name in found.matrix.instances:
        if name not in instances:
            fix = suggest(name, instances, "add an [[instance]] with that id")
            cause = f"there is no instance {name!r}"
            raise error_at(path, "matrix.instances", cause, fix=fix, near=name)
    return found


def file_name(path: Path, name: str, field: str) -> str:
    """A name that is about to become part of a path under `plans/`."""
    if not _FILE_NAME.fullmatch(name):
        fix = "use letters, digits, dots and dashes, starting with a letter or digit"
        raise error_at(path, field, f"{name!r} cannot name a file", fix=fix, near=name)
    return name


def apply_recipe(tree: Tree, model: Model) -> Model:
    path, recipe = tree.files(FILE)[-1], find_recipe(tree, model)
    try:
        return with_recipe(model, recipe.formats)
    except MetError as error:
        text = error.pattern if isinstance(error, UnmatchedPattern) else recipe.id
        raise error_at(path, f"recipe {recipe.id}", error.cause, fix=error.fix, near=text) from None


def find_recipe(tree: Tree, model: Model) -> Recipe:
    """A team's INSTANCES.toml replaces ours whole."""
    path = tree.files(FILE)[-1]
    recipes = read_instances(path).recipe
    for recipe in recipes:
        if recipe.checkpoint.lower() == model.checkpoint.lower():
            return recipe
    having = ", ".join(recipe.checkpoint for recipe in recipes) or "none"
    raise MetError(
        f"has no recipe for {model.checkpoint}",
        file=path,
        fix=f"add a [[recipe]], or use --precision declared (recipes exist for: {having})",
    )
