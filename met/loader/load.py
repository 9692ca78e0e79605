"""Load a `Model` from a folder, a config.json, a pinned name or a Hub id."""

import os
from contextlib import suppress
from pathlib import Path

from met.checkpoint.model import Model
from met.checkpoint.pins import MEND_PIN, find_pin, is_id, pinned, read_pin
from met.circuit.build import build_circuit
from met.errors import MetError, closest
from met.progress import Progress, silent
from met.tree import Tree

_USUAL_FIX = "give a name from `met model list`, a folder, a config.json or a Hub id like ORG/NAME"
_MOST_NEIGHBOURS = 2000  # names beside a missing path that are searched for a near one


def load_model(
    tree: Tree, checkpoint: str, revision: str | None = None, progress: Progress = silent
) -> Model:
    """A path that exists comes first, then a pin, then the Hub. A revision skips the pins.

    `progress` is told how many of the safetensors headers have been read.
    """
    if not checkpoint.strip():
        raise MetError("the checkpoint's name is empty", fix=_USUAL_FIX)
    path = Path(os.path.expanduser(checkpoint))  # noqa: PTH111 (Path's raises on an unknown user)
    exists = os.path.exists(path)  # noqa: PTH110 (Path's raises on a name that is too long)
    name = _hub_id(checkpoint)
    if not exists and not revision and (pin := find_pin(tree, name)):
        return load_pin(pin)
    # A pinned model needs none of the families or dialects, so they load only here.
    from met.checkpoint.hub_requests import NotOnHub
    from met.loader.files import from_hub, from_path

    if exists and revision:
        cause = "is on this machine, and only a Hub id has revisions"
        raise MetError(cause, file=path, fix="leave out --revision")
    if exists:
        return from_path(path, progress)
    if "/" not in name or not is_id(name) or name.endswith(".json"):
        cause = f"there is no pinned name, folder or file {checkpoint[:200]!r}"
        raise MetError(cause, fix=_did_you_mean(tree, name, path) or _USUAL_FIX)
    try:
        return from_hub(name, revision, progress)
    except NotOnHub as error:
        if near := _did_you_mean(tree, name, path):
            raise NotOnHub(error.cause, fix=f"{near} If not, {error.fix}") from None
        raise


def folder_in(checkpoints: Path | None, name: str) -> Path | None:
    """A checkpoint's folder within a folder of them, where it is ORG--NAME or ORG/NAME."""
    if checkpoints is None or not is_id(name):
        return None
    folders = (checkpoints / name.replace("/", "--"), checkpoints / name)
    return next((folder for folder in folders if (folder / "config.json").is_file()), None)


def names_in(checkpoints: Path | None) -> list[str]:
    """The name of every checkpoint that `folder_in` finds."""
    if checkpoints is None:
        return []
    configs = (*checkpoints.glob("*/config.json"), *checkpoints.glob("*/*/config.json"))
    folders = (config.parent.relative_to(checkpoints).as_posix() for config in configs)
    return [name for folder in folders if is_id(name := folder.replace("--", "/", 1))]


def load_pin(path: Path) -> Model:
    """Read a pin and check its module names, as a misspelt one would count as unquantised."""
    model = read_pin(path)
    if model.stored:
        matrices = {
            (node.module, layer)
            for block in build_circuit(model).blocks
            for node in block.nodes
            if node.role
            for layer in block.layers or (None,)
        }
        for index, stored in enumerate(model.stored):
            if any((stored.module, layer) not in matrices for layer in stored.layers or (None,)):
                cause = f"{stored.module!r} is not a matrix of each of its `layers`"
                raise MetError(cause, file=path, field=f"stored[{index}].module", fix=MEND_PIN)
    return model


def _hub_id(checkpoint: str) -> str:
    """People paste a repository's address as often as its id."""
    name = checkpoint.strip().removeprefix("https://")
    for site in ("huggingface.co/", "hf.co/", "hf://"):
        name = name.removeprefix(site)
    return name.removesuffix("/")


def _did_you_mean(tree: Tree, name: str, path: Path) -> str:
    near = []
    with suppress(OSError, ValueError):
        missing = next(part for part in (path, *path.parents) if part.parent.is_dir())
        beside = sorted(entry.name for entry in missing.parent.iterdir())[:_MOST_NEIGHBOURS]
        for other in closest(missing.name, beside):
            candidate = missing.parent / other / path.relative_to(missing)
            if (candidate / "config.json").is_file() or (
                candidate.suffix == ".json" and candidate.is_file()
            ):
                near.append(str(candidate))
    names = pinned(tree)
    near += [pin for pin in names if pin.lower().endswith(f"/{name.lower()}")]
    near += [pin for pin in closest(name, names) if pin != name and pin not in near]
    return f"did you mean {' or '.join(near[:3])}?" if near else ""
