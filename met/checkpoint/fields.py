"""Read a config's fields with checks, and remember which were read or assumed."""

import math
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from met.checkpoint.model import MAX_LAYERS
from met.checkpoint.parts import MAX_DIMENSION
from met.errors import MetError, closest

Keys = str | tuple[str, ...]  # a field, or its spellings in order of preference
MAX_LIST = 4 * MAX_LAYERS
MAX_TEXT_CHARACTERS = 2 * MAX_LAYERS  # some configs spell their layers with a letter each
# Assumed limits, far beyond any model, by how a field's name ends. Others have MAX_DIMENSION.
_CEILINGS = {"hidden_size": 1 << 18, "heads": 1 << 13, "head_dim": 1 << 14, "experts": 1 << 20}
_KIND_NAMES = {str: "names", int: "numbers", float: "numbers", dict: "tables", list: "lists"}
_RESTORE = "restore it from the publisher's config.json"


class MisspeltField(MetError):
    """A field is there, but with capitals or spaces in its name."""


class Fields:
    """One table of a config, which readers call `c`. A null field usually counts as absent."""

    def __init__(
        self, table: Mapping[str, Any], file: str, path: str = "", notes: list[str] | None = None
    ) -> None:
        self.table, self.file, self.path = table, file, path
        self.notes = [] if notes is None else notes
        self.defaults: Mapping[str, Any] = {}  # the family's published ones
        self.read: set[str] = set()
        self._children: dict[str, Fields] = {}

    def error(self, key: str, cause: str, fix: str = _RESTORE) -> MetError:
        return MetError(cause, file=self.file, field=(self.path + key)[:300], fix=fix)

    def note(self, text: str) -> None:
        text = text.encode("utf-8", "backslashreplace").decode()
        if text not in self.notes:
            self.notes.append(text)

    def skip(self, *keys: str) -> None:
        """Mark fields as read, because they change nothing in the circuit."""
        self.read.update(keys)

    def has(self, keys: Keys) -> bool:
        return any(self.table.get(key) is not None for key in _spellings(keys))

    @cached_property
    def _misspelt(self) -> dict[str, str]:
        """The keys that have capitals or spaces, by their plain spelling."""
        return {plain: key for key in self.table if (plain := key.strip().lower()) != key}

    def _find(self, keys: Keys) -> tuple[str, Any]:
        spellings = _spellings(keys)
        self.read.update(spellings)
        for key in spellings:
            if self.table.get(key) is not None:
                return key, self.table[key]
        for key in spellings:
            if key in self._misspelt:
                cause = "is spelt in a way that no engine reads"
                field = (self.path + self._misspelt[key])[:300]
                raise MisspeltField(cause, file=self.file, field=field, fix=f"write {key}")
        return spellings[0], None

    def _value(self, keys: Keys) -> tuple[str, Any]:
        key, value = self._find(keys)
        return key, self.defaults.get(key) if value is None else value

    def raw(self, keys: Keys) -> Any:
        value = self._value(keys)[1]
        return None if value == [] else value

    def size(self, keys: Keys, default: int | None = None, most: int = MAX_DIMENSION) -> int:
        """Read a positive dimension. If a default stands in for it, a note says so."""
        key, value = self._find(keys)
        if value is None:
            value = self.defaults.get(key, default)
            if value is None:
                raise self._missing(key)
            self.note(f"The config omits {self.path}{key}; its family's default is {value}.")
        return self.whole_number(key, value, 1, most)

    def _missing(self, key: str) -> MetError:
        unread = [name[:100] for name in self.table if name not in self.read]
        near = closest(key, unread[:MAX_LIST], most=1)
        fix = f"if {near[0]} is meant, correct its name; else {_RESTORE}" if near else _RESTORE
        return self.error(key, "is null" if key in self.table else "is missing", fix)

    def count(self, keys: Keys, default: int = 0, most: int = MAX_DIMENSION) -> int:
        """Read a dimension that zero turns off. A null overrides the family's default."""
        key, value = self._find(keys)
        if key.endswith("window") and is_unbounded(value):
            return 0
        if value is None and key not in self.table and key in self.defaults:
            return self.size(keys, most=most)
        return self.whole_number(key, default if value is None else value, 0, most)

    def depth(self) -> int:
        return self.size("num_hidden_layers", most=MAX_LAYERS)

    def whole_number(self, key: str, value: Any, least: int, most: int = MAX_DIMENSION) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int:
            raise self.error(key, f"is {_shown(value)}, not a whole number")
        most = min([most, *(top for end, top in _CEILINGS.items() if key.endswith(end))])
        if not least <= value <= most:
            raise self.error(key, f"is {_shown(value)}, outside the range {least} to {most:,}")
        return value

    def number(self, keys: Keys, default: float) -> float:
        """Read a constant. NaN and infinity, which configs write for "none", give the default."""
        return self._constant(*self._value(keys), default)

    def number_at(self, key: str, layer: int, default: float) -> float:
        """Read a constant that is given either once or for each layer."""
        value = self.raw(key)
        if isinstance(value, list):
            if layer >= len(value):
                raise self.error(key, f"has {len(value)} entries, too few for its layers")
            value = value[layer]
        return self._constant(key, value, default)

    def _constant(self, key: str, value: Any, default: float) -> float:
        if value is None or is_unbounded(value):
            return float(self.defaults.get(key, default))
        if type(value) not in (int, float) or not 0 <= value <= 1e30:
            raise self.error(key, f"is {_shown(value)}, not a number from 0 to 1e30")
        return float(value)

    def flag(self, keys: Keys, default: bool = False) -> bool:
        key, value = self._value(keys)
        if value not in (None, True, False):
            raise self.error(key, f"is {_shown(value)}, not true or false")
        return default if value is None else bool(value)

    def text(self, keys: Keys, default: str = "", among: Collection[str] = ()) -> str:
        key, value = self._value(keys)
        if value is None:
            return default
        if not isinstance(value, str) or not _encodable(value):
            raise self.error(key, f"is {_shown(value)}, not text")
        if len(value) > MAX_TEXT_CHARACTERS:
            raise self.error(key, f"is longer than {MAX_TEXT_CHARACTERS:,} characters")
        if among and value.lower() not in among:
            raise self._unplanned(key, f"is {_shown(value)}", among)
        return value.lower() if among else value

    def items(self, keys: Keys, *kinds: type, most: int = MAX_LIST) -> list[Any]:
        key, value = self._value(keys)
        if value is None:
            return []
        if isinstance(value, list) and len(value) > most:
            raise self.error(key, f"has more than {most:,} entries")
        if isinstance(value, list) and int in kinds and float not in kinds:
            value = [int(x) if isinstance(x, float) and x.is_integer() else x for x in value]
        if not isinstance(value, list) or not all(_is_one_of(item, kinds) for item in value):
            names = " or ".join(dict.fromkeys(_KIND_NAMES[kind] for kind in kinds))
            raise self.error(key, f"is {_shown(value)}, not a list of {names}")
        return value

    def per_layer(self, key: str, depth: int, among: Collection[Any] = ()) -> list[Any]:
        """Read an optional list with an entry for each layer, and maybe more for draft layers."""
        values = self.items(key, str, int)
        if 0 < len(values) < depth:
            raise self.error(key, f"has {len(values)} entries for {depth} layers")
        for value in values if among else ():
            if value not in among:
                raise self._unplanned(key, f"holds {_shown(value)}", among)
        return values

    def _unplanned(self, key: str, found: str, among: Collection[Any]) -> MetError:
        fix = f"it plans {', '.join(map(str, among))}"
        return self.error(key, f"{found}, which met cannot plan", fix)

    def child(self, keys: Keys) -> "Fields":
        """Read a nested table, which is empty if it is absent."""
        key, value = self._value(keys)
        if key not in self._children:
            self._children[key] = self.wrap(key, {} if value is None else value)
        return self._children[key]

    def wrap(self, key: str, value: Any) -> "Fields":
        if not isinstance(value, dict):
            raise self.error(key, f"is {_shown(value)}, not a table")
        return Fields(value, self.file, f"{self.path}{key}.", self.notes)


def _spellings(keys: Keys) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else keys


def is_unbounded(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _is_one_of(item: Any, kinds: tuple[type, ...]) -> bool:
    if isinstance(item, str):
        return str in kinds and _encodable(item)
    huge = isinstance(item, int | float) and not abs(item) <= 1e30
    return isinstance(item, kinds) and not huge


def _encodable(text: str) -> bool:
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 40 else text[:37] + "..."
