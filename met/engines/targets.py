"""Kernel targets: a class's rules for one model, in `<class>/<target>/MODEL.toml`."""

from pathlib import Path

from msgspec import Struct

from met.engines.documents import Layer, read_layer
from met.errors import MetError, suggest
from met.files import error_at
from met.hardware.device import DeviceClass
from met.tree import Tree

SHAPE_KEYS = ("layers", "hidden", "vocab", "heads", "kv_heads", "head_dim", "experts")
NO_TARGET = "(none)"


class Target(Struct, frozen=True):
    id: str
    class_id: str
    path: Path
    checkpoints: tuple[str, ...]
    shape: tuple[tuple[str, int], ...]
    engines: tuple[str, ...]  # Its rules apply to these and their children, or to all if empty.
    layers: tuple[Layer, ...]

    def mismatches(self, shape: dict[str, int]) -> list[str]:
        return [
            f"{key} is {shape.get(key)}, not {size}"
            for key, size in self.shape
            if shape.get(key) != size
        ]


class Resolution(Struct, frozen=True):
    target: Target | None
    note: str  # "" where nothing was assumed: a listed id, or a class with no targets

    @property
    def name(self) -> str:
        return self.target.id if self.target else NO_TARGET


def list_targets(tree: Tree, device_class: DeviceClass) -> list[Target]:
    """A class's targets by name; one of its own hides an ancestor's of the same name."""
    targets: dict[str, Target] = {}
    for paths in tree.glob("*/*/MODEL.toml").values():
        name, owner = paths[0].parent.name, paths[0].parent.parent.name
        if owner not in device_class.chain:
            continue
        rank = device_class.chain.index
        if name not in targets or rank(owner) < rank(targets[name].class_id):
            targets[name] = _read(name, owner, paths)
    return [targets[name] for name in sorted(targets)]


def resolve_target(
    tree: Tree, device_class: DeviceClass, checkpoint_id: str, shape: dict[str, int]
) -> Resolution:
    """A listed id wins; an unlisted checkpoint takes the only target of its shape."""
    targets = list_targets(tree, device_class)
    wanted = _plain(checkpoint_id)
    if listing := [each for each in targets if wanted in map(_plain, each.checkpoints)]:
        return Resolution(_listed(listing, device_class, checkpoint_id, shape), "")
    alike = [each for each in targets if not each.mismatches(shape)]
    if len(alike) == 1:
        note = f"no kernel target lists this checkpoint; only {alike[0].id} has its shape"
        return Resolution(alike[0], note)
    if alike:
        names = " and ".join(each.id for each in alike)
        note = f"kernel target {NO_TARGET}: {names} have this shape, and none lists the checkpoint"
        return Resolution(None, note)
    note = f"kernel target {NO_TARGET}: no target of {device_class.id} has this shape"
    return Resolution(None, note if targets else "")


def _listed(
    listing: list[Target], device_class: DeviceClass, checkpoint_id: str, shape: dict[str, int]
) -> Target:
    first, *others = sorted(listing, key=lambda each: device_class.chain.index(each.class_id))
    if others and others[0].class_id == first.class_id:
        cause = f"{checkpoint_id} is listed by both {first.id} and {others[0].id}"
        raise error_at(others[0].path, "checkpoints", cause, fix="list it in one target")
    if mismatches := first.mismatches(shape):
        cause = f"{checkpoint_id} is listed here, but its {'; '.join(mismatches)}"
        fix = "mend the shape, or take the checkpoint off this target's list"
        raise error_at(first.path, "shape", cause, fix=fix)
    return first


def _read(name: str, class_id: str, paths: list[Path]) -> Target:
    layers = tuple(read_layer(path, ("version", "extends", "timings")) for path in paths)
    checkpoints: tuple[str, ...] = ()
    engines: tuple[str, ...] = ()
    shape: dict[str, int] = {}
    for *_, document in layers:
        header, path = document.header, document.path
        for key in header.shape:
            if key not in SHAPE_KEYS:
                fix = suggest(key, SHAPE_KEYS)
                raise error_at(path, f"shape.{key}", "is not a dimension", fix=fix, near=key)
        checkpoints, engines = header.checkpoints or checkpoints, header.engines or engines
        shape |= header.shape
    if not shape:
        fix = f"add a [shape] table with any of {', '.join(SHAPE_KEYS)}"
        raise MetError("is missing", file=paths[-1], field="shape", fix=fix)
    return Target(
        id=name,
        class_id=class_id,
        path=paths[-1],
        checkpoints=checkpoints,
        shape=tuple(shape.items()),
        engines=engines,
        layers=layers,
    )


def _plain(checkpoint_id: str) -> str:
    """The Hub ignores letter case, and folders spell `org/name` as `org--name`."""
    return checkpoint_id.lower().replace("--", "/")
