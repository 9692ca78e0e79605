"""What each release of an engine has: its flags, variables, architectures and model types.

`python -m tools.releases` reads them from the wheels. A row holds for a run of releases.
"""

import re
from functools import cache, cached_property
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from met.files import KERNELS, read_bytes
from met.findings import Level

RELEASES = KERNELS / "releases"
TableName = Literal["options", "variables", "architectures", "model_types", "traits"]


class Option(Struct, frozen=True, kw_only=True):
    """One flag, as the engine's parser declares it."""

    aliases: tuple[str, ...] = ()
    takes: Literal["0", "1", "?", "+", "*"] = "1"  # This counts its values, as argparse does.
    # A `count` may be 32k, and a `name` is read in any letter case.
    kind: Literal["text", "name", "int", "count", "float", "json"] = "text"
    choices: tuple[str, ...] = ()
    bounds: dict[Literal["gt", "ge", "lt", "le"], float] = {}
    keys: tuple[str, ...] = ()  # The dotted keys of its JSON, where it refuses any other.
    default: str | None = None
    optional: bool = False  # "None" and "" leave it unset.
    negatable: bool = False  # It has a `--no-` form.
    inverse: str = ""  # The `--disable-` form of an `--enable-` flag, or the reverse.
    removed: bool = False  # It is declared only to stop the launch.
    instead: tuple[str, ...] = ()


class _Shipped(Struct):
    versions: list[str]  # The oldest is first.
    tables: dict[str, Raw]  # A plan decodes only those that it needs.


def version_key(version: str) -> tuple[int, ...]:
    """A version's numbers, such as (0, 30, 1) for "v0.30.1rc1". Other text has none."""
    found = re.match(r"v?(\d{1,6})\.(\d{1,6})(?:\.(\d{1,6}))?", version)
    return tuple(int(part) for part in found.groups() if part) if found else ()


class Release:
    """One version of an engine. If met has not read it, its nearest neighbours stand for it."""

    def __init__(self, engine: str, version: str) -> None:
        self.engine, self.name = engine, f"{engine} {version}"
        self._shipped = msgspec.json.decode(read_bytes(RELEASES / f"{engine}.json"), type=_Shipped)
        versions, asked = self._shipped.versions, version_key(version)
        series = [one for one in versions if version_key(one)[: len(asked)] == asked]
        older = [one for one in versions if version_key(one) < asked]
        newer = [one for one in versions if version_key(one) > asked]
        self.read = series[-1:] or older[-1:] + newer[:1]  # The releases that stand for this one.
        self.is_read = bool(series)
        self.is_bounded = bool(series or (older and newer))
        self.is_too_old = not (series or older)
        self._tables: dict[str, list[dict[str, Any]]] = {}

    def _sides(self, table: TableName) -> list[dict[str, Any]]:
        if table not in self._tables:
            rows = msgspec.json.decode(self._shipped.tables.get(table, b"[]"))
            order = {version: index for index, version in enumerate(self._shipped.versions)}
            self._tables[table] = [
                {
                    name: value
                    for name, first, last, value in rows
                    if order[first] <= at <= order[last]
                }
                for at in map(order.__getitem__, self.read)
            ]
        return self._tables[table]

    def table(self, table: TableName) -> dict[str, Any]:
        """Every entry that this version may have."""
        sides = self._sides(table)
        return sides[0] if len(sides) == 1 else sides[1] | sides[0]

    def lacks(self, table: TableName, name: str) -> Level | None:
        """`refused` if the entry is surely absent, `unknown` if it may be, and else None."""
        held = [name in side for side in self._sides(table)]
        if all(held):
            return None
        return "refused" if self.is_bounded and not any(held) else "unknown"

    def onwards(self) -> list[str]:
        """This release and every later one, each as NAME@VERSION."""
        versions = self._shipped.versions
        return [f"{self.engine}@{one}" for one in versions[versions.index(self.read[0]) :]]

    def versions_with(self, flag: str) -> str:
        """The versions that have a flag, such as "0.5.0 to 0.17.0"; "" if none does."""
        rows = [
            row for row in msgspec.json.decode(self._shipped.tables["options"]) if row[0] == flag
        ]
        return f"{self.engine} {rows[0][1]} to {rows[-1][2]}" if rows else ""

    @cached_property
    def options(self) -> dict[str, Option]:
        return msgspec.convert(self.table("options"), dict[str, Option])

    def has(self, spelling: str) -> bool:
        """Whether it takes a variable, a flag, or a key of a flag such as `--flag.key`."""
        flag = spelling.partition(".")[0]
        if not flag.startswith("-"):
            return flag in self.table("variables")
        return flag in self.options and not self.options[flag].removed


@cache
def release_of(name: str) -> Release | None:
    """The release that NAME@VERSION stands for, if met ships that engine's releases."""
    engine, _, version = name.partition("@")
    return Release(engine, version) if (RELEASES / f"{engine}.json").is_file() else None
