"""Pinned models: a `Model` stored as TOML under `models/`, so that planning needs no network."""

import re
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import fields, replace

from met.checkpoint.faults import faults
from met.checkpoint.model import MAX_LAYERS, Model, parse_layers, spell_layers
from met.errors import MetError
from met.files import convert, read_versioned_toml
from met.tree import Tree

SCHEMA = 1
MEND_PIN = "undo the edit, or delete the file and write it again with `met model pin`"
_ID = re.compile(r"[A-Za-z0-9_][\w.-]{0,95}(/[A-Za-z0-9_][\w.-]{0,95})?", re.ASCII)


def is_id(name: str) -> bool:
    """Say whether this could be a Hub id, `org/name` or `name`."""
    return bool(_ID.fullmatch(name)) and ".." not in name


def pinned(tree: Tree) -> dict[str, Path]:
    """Map each pin's name to its file. A team's pin replaces ours whole."""
    files = [paths[-1] for paths in tree.glob("models/*.toml").values()]
    return {_name_of(path): path for path in files}


def find_pin(tree: Tree, name: str) -> Path | None:
    """Hub ids ignore letter case, and folders spell the slash as two dashes."""
    wanted = name.lower().replace("--", "/", 1)
    return next((path for pin, path in pinned(tree).items() if pin.lower() == wanted), None)


def pin_path(root: Path, checkpoint: str) -> Path:
    if not is_id(checkpoint) or "--" in checkpoint:
        raise MetError(f"{checkpoint!r} cannot name a pin", fix="give --name ORG/NAME")
    return root / "models" / f"{checkpoint.replace('/', '--')}.toml"


def pin_text(model: Model) -> str:
    import tomli_w

    table = _with_layers(msgspec.to_builtins(_plain_defaults(model)), spell_layers)
    header = "# Written by `met model pin`, from the publisher's config.\n"
    return header + tomli_w.dumps({"schema": SCHEMA, **table})


def read_pin(path: Path) -> Model:
    """A pin may have been edited by hand, so it is checked as a config is."""

    def layers(text: Any) -> list[int]:
        if (found := parse_layers(str(text))) is None:
            cause = f"{str(text)[:40]!r} is not like 0-2,4, or is over {MAX_LAYERS} layers"
            raise MetError(cause, file=path, field="layers", fix=MEND_PIN)
        return found

    model = convert(_with_layers(read_versioned_toml(path, SCHEMA), layers), Model, path)
    for field, cause in faults(model):
        raise MetError(cause, file=path, field=field, fix=MEND_PIN)
    return replace(model, checkpoint=_name_of(path))


def _name_of(path: Path) -> str:
    return path.stem.replace("--", "/", 1)


def _plain_defaults(value: Any) -> Any:
    """msgspec leaves a default out only if it is the very object, not an equal one."""
    if isinstance(value, tuple):
        return tuple(map(_plain_defaults, value))
    if not isinstance(value, msgspec.Struct):
        return value
    changes = {}
    for field in fields(value):
        own = getattr(value, field.name)
        changes[field.name] = field.default if own == field.default else _plain_defaults(own)
    return replace(value, **changes)


def _with_layers(data: Any, change: Any) -> Any:
    if isinstance(data, list | tuple):
        return [_with_layers(item, change) for item in data]
    if not isinstance(data, dict):
        return data
    return {
        key: change(value) if key == "layers" else _with_layers(value, change)
        for key, value in data.items()
    }
