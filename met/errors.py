"""The one error that users see: where, what is wrong, and a fix."""

import errno
from collections.abc import Iterable
from os import PathLike


class MetError(Exception):
    """Bad input. The CLI prints it without a traceback and exits 2."""

    def __init__(
        self,
        cause: str,
        *,
        fix: str,
        file: str | PathLike[str] | None = None,
        line: int | None = None,
        field: str | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix
        self.file, self.line, self.field = file, line, field

    def at(
        self,
        *,
        file: str | PathLike[str] | None = None,
        line: int | None = None,
        field: str | None = None,
    ) -> "MetError":
        """The same error, placed by a caller that knows where the input came from."""
        return MetError(
            self.cause,
            fix=self.fix,
            file=file or self.file,
            line=line or self.line,
            field=field or self.field,
        )

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.file and self.line else self.file
        parts = [str(part) for part in (place, self.field, self.cause) if part]
        return f"{': '.join(parts)}\nFix: {self.fix}"


def cannot_write(file: str | PathLike[str], error: OSError) -> MetError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        cause = f"cannot be written, as there is no space for it ({error.strerror})"
        return MetError(cause, file=file, fix="free some space, or write to another place")
    fix = "write to a file in a folder that you can write to"
    return MetError(f"cannot be written ({error.strerror})", file=file, fix=fix)


def install_extra(extra: str) -> str:
    """The fix for a package that only one of met's extras brings."""
    return f'run `pip install ".[{extra}]"` in a clone of met'


def closest(name: str, known: Iterable[str], most: int = 3) -> list[str]:
    """The known names most like `name`, best first; none if nothing is near."""
    from difflib import get_close_matches

    by_lower = {candidate.lower(): candidate for candidate in known}
    wanted = name.lower()[:200]
    containing = [candidate for candidate in by_lower if wanted and wanted in candidate]
    near = get_close_matches(wanted, by_lower, n=most, cutoff=0.55)
    return [by_lower[each] for each in dict.fromkeys(containing + near)][:most]


def suggest(name: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """A fix that offers the closest names, else `otherwise`, else every name."""
    names = list(known)
    if near := closest(name, names):
        return f"did you mean {' or '.join(near)}?"
    return otherwise or f"use one of {', '.join(names)}"
