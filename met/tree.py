"""A kernel tree: the built-in one, and a team's own laid over it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from msgspec import Struct

from met.errors import MetError
from met.files import KERNELS, PACKAGE, error_at, read_toml, refuse_other_case

BUILT_IN = KERNELS
STARTER = PACKAGE / "starter"  # the files that `met init` copies


class Tree(Struct, frozen=True):
    team: Path | None = None  # the team's `kernels/` folder

    @property
    def roots(self) -> tuple[Path, ...]:
        """The built-in root comes first, because a later root overrides an earlier one."""
        overlaid = self.team is not None and self.team.resolve() != BUILT_IN
        return (BUILT_IN, self.top) if overlaid else (self.top,)

    @property
    def top(self) -> Path:
        return self.team or BUILT_IN

    def files(self, relative: str) -> list[Path]:
        """Each root's copy of one file, built-in first."""
        return [root / relative for root in self.roots if (root / relative).is_file()]

    def glob(self, pattern: str) -> dict[str, list[Path]]:
        """The copies of every matching file, by its sorted path within the tree."""
        found = {p.relative_to(root).as_posix() for root in self.roots for p in root.glob(pattern)}
        return {relative: self.files(relative) for relative in sorted(found)}


def find_tree(given: Path | None, start: Path) -> Tree:
    """The tree that `--tree` names, else the nearest one at or above `start`."""
    if given is not None:
        for root in (given, given / "kernels"):
            if (root / "DEVICES.toml").is_file():
                return Tree(root)
        fix = "give --tree a kernels folder, or make one with `met init`"
        raise MetError("holds no DEVICES.toml", file=given, fix=fix)
    for folder in (start, *start.parents):
        registry = folder / "kernels" / "DEVICES.toml"
        if registry.is_file() and _is_ours(registry):
            return Tree(registry.parent)
    return Tree()


def _is_ours(registry: Path) -> bool:
    """Other projects use this file name too; ours are the ones with a schema number."""
    return registry.parent == BUILT_IN or "schema" in map(str.lower, read_toml(registry))


def overlay(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Merge tables field by field; any other value, a list too, is replaced whole."""
    merged = dict(base)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = overlay(base[key], value) if both_tables else value
    return merged


def overlay_by_id(
    layers: Iterable[tuple[Path, Any]], kind: str
) -> dict[str, tuple[Path, dict[str, Any]]]:
    """Merge each file's `[[kind]]` entries by id, keeping the last file that touched each."""
    merged: dict[str, tuple[Path, dict[str, Any]]] = {}
    for path, entries in layers:
        if not isinstance(entries, list) or not all(isinstance(item, dict) for item in entries):
            fix = f"begin each entry with [[{kind}]], in double brackets"
            raise MetError("is not a list of tables", file=path, field=kind, fix=fix)
        seen: set[str] = set()
        for index, entry in enumerate(entries):
            refuse_other_case(entry, "id", path)
            name, field = entry.get("id"), f"{kind}[{index}].id"
            if not isinstance(name, str) or not name:
                fix = 'add `id = "..."`'
                raise MetError("is missing or is not text", file=path, field=field, fix=fix)
            if name in seen:
                fix = "rename or remove one of the two"
                raise error_at(path, field, f"{name!r} is defined twice", fix=fix, near=f'"{name}"')
            seen.add(name)
            merged[name] = (path, overlay(merged[name][1], entry) if name in merged else entry)
    return merged
