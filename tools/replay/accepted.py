"""The changed answers that were meant, from `accepted.toml`."""

from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from tools.replay.compare import Difference, Kind


class Accepted(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    base: str
    cases: tuple[str, ...]
    differences: tuple[str, ...]
    why: str

    def covers(self, case: str, difference: Difference) -> bool:
        return (
            difference.kind is Kind.CHANGED
            and any(fnmatchcase(case, pattern) for pattern in self.cases)
            and any(fnmatchcase(difference.text, pattern) for pattern in self.differences)
        )


def read_accepted(path: Path, commit: str) -> list[Accepted]:
    """The entries that were written against this base commit."""
    tables = msgspec.toml.decode(path.read_bytes(), type=dict[str, list[Accepted]])
    return [entry for entry in tables.get("accepted", []) if commit.startswith(entry.base)]


def excuse(case: str, difference: Difference, entries: list[Accepted]) -> Difference:
    if any(entry.covers(case, difference) for entry in entries):
        return Difference(Kind.ACCEPTED, difference.text)
    return difference
