"""Read a config's fields with checks, and remember which were read or assumed."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from met.checkpoint.model import MAX_LAYERS
from met.checkpoint.parts import MAX_DIMENSION
from met.errors import MetError, closest

Keys = str | tuple[str, ...]  # a field, or its spellings in order of preference
_RESTORE = "restore it from the publisher's config.json"


class Fields:
    """One table of a config. A null field counts as absent, unless a getter says otherwise."""

    def __init__(
        self, table: Mapping[str, Any], file: str, path: str = "", notes: list[str] | None = None
    ) -> None:
        self.table, self.file, self.path = table, file, path
        self.notes = [] if notes is None else notes
        self.defaults: Mapping[str, Any] = {}  # the family's published ones
        self.read: set[str] = set()

    def error(self, key: str, cause: str, fix: str = _RESTORE) -> MetError:
        return MetError(cause, file=self.file, field=self.path + key, fix=fix)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def skip(self, *keys: str) -> None:
        """Mark fields that change nothing which the circuit holds."""
        self.read.update(keys)

    def has(self, keys: Keys) -> bool:
        return any(self.table.get(key) is not None for key in _spellings(keys))

    def _find(self, keys: Keys) -> tuple[str, Any]:
        spellings = _spellings(keys)
        self.read.update(spellings)
        for key in spellings:
            if self.table.get(key) is not None:
                return key, self.table[key]
        for key in self.table:
            if key not in spellings and key.strip().lower() in spellings:
                raise self.error(
                    key, "is spelt in a way that no engine reads", f"write {key.strip().lower()}"
                )
        return spellings[0], None

    def _value(self, keys: Keys) -> tuple[str, Any]:
        key, value = self._find(keys)
        return key, self.defaults.get(key) if value is None else value

    def raw(self, keys: Keys) -> Any:
        return self._value(keys)[1]

    def size(self, keys: Keys, default: int | None = None, most: int = MAX_DIMENSION) -> int:
        """A positive dimension. A default that stands in for it is noted."""
        key, value = self._find(keys)
        if value is None:
            value = self.defaults.get(key, default)
            if value is None:
                near = closest(key, self.table.keys() - self.read, most=1)
                fix = (
                    f"if {near[0]} is meant, correct its name; else {_RESTORE}"
                    if near
                    else _RESTORE
                )
                raise self.error(key, "is missing", fix)
            self.note(f"The config omits {self.path}{key}; its family's default is {value}.")
        return self.whole_number(key, value, 1, most)

    def count(self, keys: Keys, default: int = 0, most: int = MAX_DIMENSION) -> int:
        """A dimension that may be off: an explicit null or zero gives 0."""
        key, value = self._find(keys)
        if value is None and key not in self.table and key in self.defaults:
            return self.size(keys)
        return self.whole_number(key, default if value is None else value, 0, most)

    def depth(self) -> int:
        return self.size("num_hidden_layers", most=MAX_LAYERS)

    def whole_number(self, key: str, value: Any, least: int, most: int = MAX_DIMENSION) -> int:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int:
            raise self.error(key, f"is {_shown(value)}, not a whole number")
        if not least <= value <= most:
            raise self.error(key, f"is {_shown(value)}, outside the range {least} to {most:,}")
        return value

    def number(self, keys: Keys, default: float) -> float:
        """A constant. NaN and infinity, which configs write for "none", give the default."""
        key, value = self._value(keys)
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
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
        if among and value.lower() not in among:
            raise self.error(
                key, f"is {_shown(value)}, which met cannot plan", f"it plans {', '.join(among)}"
            )
        return value.lower() if among else value

    def items(self, keys: Keys, *kinds: type) -> list[Any]:
        key, value = self._value(keys)
        if value is None:
            return []
        if not isinstance(value, list) or not all(isinstance(item, kinds) for item in value):
            names = " or ".join(kind.__name__ for kind in kinds)
            raise self.error(key, f"is {_shown(value)}, not a list of {names}")
        return value

    def per_layer(self, key: str, depth: int, among: Collection[Any] = ()) -> list[Any]:
        """A list with an entry for each layer, or nothing. Entries past them are draft layers'."""
        values = self.items(key, str, int)
        if 0 < len(values) < depth:
            raise self.error(key, f"has {len(values)} entries for {depth} layers")
        for value in values if among else ():
            if value not in among:
                known = ", ".join(map(str, among))
                raise self.error(
                    key, f"holds {_shown(value)}, which met cannot plan", f"it plans {known}"
                )
        return values

    def child(self, keys: Keys) -> "Fields":
        """A nested table, which is empty if it is absent."""
        key, value = self._value(keys)
        return self.wrap(key, {} if value is None else value)

    def wrap(self, key: str, value: Any) -> "Fields":
        if not isinstance(value, dict):
            raise self.error(key, f"is {_shown(value)}, not a table")
        return Fields(value, self.file, f"{self.path}{key}.", self.notes)


def _spellings(keys: Keys) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else keys


def _encodable(text: str) -> bool:
    return not any("\ud800" <= character <= "\udfff" for character in text)


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 40 else text[:37] + "..."
