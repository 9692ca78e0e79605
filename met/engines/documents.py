"""Read rule files, and merge the entries of several by id into one order."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from met.engines.rules import Place
from met.errors import MetError, suggest
from met.files import convert, error_at, line_of, read_bytes, read_versioned_toml
from met.tree import overlay, overlay_by_id

Table = dict[str, Any]
KINDS = ("family", "gate", "rule", "route", "flag", "tier", "refusal")
MAX_ENTRIES = 2000
# With these keys, an entry stands on its own and is no mere change to an earlier one.
_WHOLE = {"rule": {"op", "kernel", "why"}, "gate": {"op", "why"}, "route": {"why"}, "flag": {"ops"}}
_INCLUDABLE = ("defaults", "launch", "server")


class Header(Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of a rule file that are not lists of entries."""

    version: str = ""
    extends: str = ""
    timings: str = ""
    include: tuple[str, ...] = ()
    server: Table = {}
    launch: Table = {}
    scheduler: Table = {}
    defaults: Table = {}  # Each new rule and gate of this file starts from these keys.
    # The rest belong only in a MODEL.toml.
    checkpoints: tuple[str, ...] = ()
    engines: tuple[str, ...] = ()
    shape: dict[str, int] = {}


class Document(Struct, frozen=True, eq=False):
    """One parsed file. It compares by identity, so that merged engines can be cached."""

    path: Path
    header: Header
    entries: dict[str, dict[str, Table]]  # These are keyed by kind, and then by id.


# The files that one root holds for one engine or target; new entries keep their order within it.
Layer = tuple[Document, ...]


def read_layer(path: Path, foreign_keys: Iterable[str]) -> Layer:
    """A file, after the files that it includes. It may not hold `foreign_keys`."""
    main = _read(path, read_bytes(path))
    _refuse(main, foreign_keys)
    included = []
    for name in main.header.include:
        part = path.parent / name
        if not part.is_file():
            fix = "give a path from this file's folder"
            raise error_at(path, "include", f"there is no file {name!r}", fix=fix, near=f'"{name}"')
        included.append(_read(part, read_bytes(part)))
        _refuse(included[-1], (key for key in Header.__struct_fields__ if key not in _INCLUDABLE))
    return (*included, main)


def merge(layers: Iterable[Layer], kind: str) -> list[tuple[Place, Table]]:
    """Each entry of one kind, in order. A layer's new entries go before those of earlier layers.

    A removed entry keeps its place until the end, as later layers may still change it, remove it
    again, or place others beside it.
    """
    removed: set[str] = set()
    merged: dict[str, tuple[Place, Table]] = {}
    order: list[str] = []
    for layer in layers:
        front: list[str] = []
        moves: list[tuple[Place, Table]] = []
        for place, entry, defaults in _entries(layer, kind):
            if place.id in removed and _WHOLE.get(kind, {"when"}) <= {*defaults, *entry}:
                removed.remove(place.id)
                order.remove(place.id)
                del merged[place.id]
            known = place.id in merged
            base = merged[place.id][1] if known else defaults
            fields = {key: entry[key] for key in entry if key not in ("after", "before", "remove")}
            if isinstance(entry.get("source"), str):
                fields["source"] = str(place.file.parent / entry["source"])
            merged[place.id] = (place, overlay(base, fields))
            if not known:
                front.append(place.id)
            if len(fields) < len(entry):
                moves.append((place, entry))
        earlier, order = order, front + order
        for place, entry in moves:
            _move(order, place, entry, earlier)
        removed.update(place.id for place, entry in moves if "remove" in entry)
    return [merged[name] for name in order if name not in removed]


def _entries(layer: Layer, kind: str) -> Iterable[tuple[Place, Table, Table]]:
    seen: dict[str, Path] = {}
    for document in layer:
        defaults = document.header.defaults if kind in ("rule", "gate") else {}
        for name, entry in document.entries[kind].items():
            place = Place(document.path, kind, name)
            if seen.setdefault(name, document.path) != document.path:
                raise place.error("id", f"is also in {seen[name].name}", "rename one of the two")
            yield place, entry, defaults


def _move(order: list[str], place: Place, entry: Table, earlier: list[str]) -> None:
    if "remove" in entry:
        if entry["remove"] is not True:
            raise place.error("remove", "is not true", "write `remove = true`, or leave it out")
        if place.id not in earlier:
            fix = suggest(place.id, earlier, "delete this entry")
            raise place.error("remove", f"there is no earlier {place.kind} of this id", fix)
        return
    if "after" in entry and "before" in entry:
        raise place.error("before", "is given with `after`", "keep one of the two")
    key = "after" if "after" in entry else "before"
    order.remove(place.id)
    if entry[key] not in order:
        fix = suggest(str(entry[key]), order, f"give the id of another {place.kind}")
        raise place.error(key, f"there is no other {place.kind} {entry[key]!r}", fix)
    order.insert(order.index(entry[key]) + (key == "after"), place.id)


@lru_cache(maxsize=128)
def _read(path: Path, _content: bytes) -> Document:
    """The content is part of the cache's key, so an edited file is parsed again."""
    table = read_versioned_toml(path)
    known = (*KINDS, *Header.__struct_fields__)
    for key in table:
        if key not in known:
            fix = suggest(key, known)
            line = line_of(path, f"[{key}]") or line_of(path, f"{key} =")
            raise MetError("is not a known key", file=path, line=line, field=key, fix=fix)
    entries = {}
    for kind in KINDS:
        by_id = overlay_by_id([(path, table.pop(kind, []))], kind)
        if len(by_id) > MAX_ENTRIES:
            cause = f"has {len(by_id)} entries, and the limit is {MAX_ENTRIES} a file"
            raise MetError(cause, file=path, field=kind, fix="split the file with `include`")
        entries[kind] = {name: entry for name, (_, entry) in by_id.items()}
    return Document(path, convert(table, Header, path), entries)


def _refuse(document: Document, keys: Iterable[str]) -> None:
    for key in keys:
        if getattr(document.header, key):
            raise error_at(document.path, key, "does not belong in this file", fix="remove it")
