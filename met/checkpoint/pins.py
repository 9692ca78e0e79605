"""Pinned models: a `Model` stored as TOML under `models/`, so that planning needs no network."""

import re
from pathlib import Path
from typing import Any

import msgspec

from met.checkpoint.model import MAX_LAYERS, Model, spell_layers
from met.errors import MetError
from met.files import convert, read_versioned_toml
from met.tree.tree import Tree

SCHEMA = 1
_ID = re.compile(r"[A-Za-z0-9_][\w.-]{0,95}(/[A-Za-z0-9_][\w.-]{0,95})?", re.ASCII)
_RUN = re.compile(r"(\d{1,4})(?:-(\d{1,4}))?", re.ASCII)


def is_id(name: str) -> bool:
    """Whether this could be a Hub id, `org/name` or `name`."""
    return bool(_ID.fullmatch(name)) and ".." not in name


def pinned(tree: Tree) -> dict[str, Path]:
    """Each pin's file by its name. A team's pin replaces ours whole."""
    files = [paths[-1] for paths in tree.glob("models/*.toml").values()]
    return {path.stem.replace("--", "/", 1): path for path in files}


def find_pin(tree: Tree, name: str) -> Path | None:
    """Hub ids ignore letter case, and folders spell the slash as two dashes."""
    wanted = name.lower().replace("--", "/", 1)
    return next((path for each, path in pinned(tree).items() if each.lower() == wanted), None)


def pin_path(root: Path, checkpoint: str) -> Path:
    if not is_id(checkpoint):
        raise MetError(f"{checkpoint!r} cannot name a pin", fix="give --name ORG/NAME")
    return root / "models" / f"{checkpoint.replace('/', '--')}.toml"


def pin_text(model: Model) -> str:
    import tomli_w

    table = _with_layers(msgspec.to_builtins(model), spell_layers)
    header = "# Written by `met model pin`, from the publisher's config.\n"
    return header + tomli_w.dumps({"schema": SCHEMA, **table})


def read_pin(path: Path) -> Model:
    def layers(text: Any) -> list[int]:
        runs = [_RUN.fullmatch(run) for run in str(text).split(",")[: MAX_LAYERS + 1]]
        if not all(runs):
            raise MetError(f"{text!r} is not like 0-2,4", file=path, field="layers", fix=fix)
        return [n for run in runs if run for n in range(int(run[1]), int(run[2] or run[1]) + 1)]

    fix = "write it again with `met model pin`"
    model = convert(_with_layers(read_versioned_toml(path, SCHEMA), layers), Model, path)
    indices = sorted(layer for group in model.groups for layer in group.layers)
    if not 0 < len(indices) <= MAX_LAYERS or indices != list(range(len(indices))):
        raise MetError("do not cover each layer once", file=path, field="groups", fix=fix)
    return model


def _with_layers(data: Any, change: Any) -> Any:
    if isinstance(data, list | tuple):
        return [_with_layers(item, change) for item in data]
    if not isinstance(data, dict):
        return data
    return {
        key: change(value) if key == "layers" else _with_layers(value, change)
        for key, value in data.items()
    }
