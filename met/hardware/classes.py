"""Read each `<class>/HARDWARE.toml` and resolve what it inherits."""

from functools import reduce
from pathlib import Path

from msgspec import Struct

from met.errors import suggest
from met.files import convert, error_at, read_versioned_toml
from met.hardware.device import DeviceClass
from met.tree import Tree, overlay


class _Entry(Struct, frozen=True, forbid_unknown_fields=True):
    parent: str | None = None
    vendor: str | None = None
    arch: str | None = None
    family: bool = False  # only a parent: it builds no arch
    fp8_encoding: str | None = None
    instructions: tuple[str, ...] = ()
    emulated: tuple[str, ...] = ()
    lacks: tuple[str, ...] = ()
    defines: tuple[str, ...] = ()
    undefines: tuple[str, ...] = ()


def load_classes(tree: Tree) -> dict[str, DeviceClass]:
    entries: dict[str, tuple[Path, _Entry]] = {}
    for paths in tree.glob("*/HARDWARE.toml").values():
        merged = reduce(overlay, map(read_versioned_toml, paths))
        entries[paths[-1].parent.name] = (paths[-1], convert(merged, _Entry, paths[-1]))
    return {name: _resolve(_chain(name, entries), entries) for name in entries}


def _chain(name: str, entries: dict[str, tuple[Path, _Entry]]) -> tuple[str, ...]:
    chain = [name]
    while parent := entries[chain[-1]][1].parent:
        path = entries[chain[-1]][0]
        if parent in chain:
            cause = f"classes inherit in a cycle: {' -> '.join([*chain, parent])}"
            fix = "remove one of those `parent` lines"
        elif parent not in entries:
            cause, fix = f"there is no class {parent!r}", suggest(parent, entries)
        else:
            chain.append(parent)
            continue
        raise error_at(path, "parent", cause, fix=fix)
    return tuple(chain)


def _resolve(chain: tuple[str, ...], entries: dict[str, tuple[Path, _Entry]]) -> DeviceClass:
    vendor, arch, encoding = "nvidia", None, "e4m3fn"
    native: frozenset[str] = frozenset()
    emulated: frozenset[str] = frozenset()
    macros: frozenset[str] = frozenset()
    for name in reversed(chain):
        entry = entries[name][1]
        vendor = entry.vendor or vendor
        arch = None if entry.family else entry.arch or arch
        encoding = entry.fp8_encoding or encoding
        native = native.difference(entry.lacks, entry.emulated).union(entry.instructions)
        emulated = emulated.difference(entry.lacks, entry.instructions).union(entry.emulated)
        macros = macros.difference(entry.undefines).union(entry.defines)
    return DeviceClass(
        id=chain[0],
        chain=chain,
        vendor=vendor,
        arch=arch,
        instructions=native,
        emulated=emulated,
        macros=macros,
        fp8_encoding=encoding,
    )
