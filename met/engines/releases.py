"""An engine's releases: which rules stand for a version."""

import re


def minor_of(version: str) -> tuple[int, ...]:
    """The numbers of a version, without a trailing `.0`: "v0.30.0rc1" is (0, 30)."""
    found = re.match(r"v?(\d{1,6})\.(\d{1,6})(?:\.([1-9]\d{0,5}))?", version)
    return tuple(int(part) for part in found.groups() if part) if found else ()
