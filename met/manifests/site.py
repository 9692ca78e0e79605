"""Where a command runs, and the launch of a server that was found there."""

import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from met.errors import MetError
from met.files import read_text, too_deep
from met.findings import Finding
from met.manifests.values import GAP

MAX_FILE_BYTES = 4 << 20
MAX_STEPS = 200_000  # Statements and words that are followed in one file, with all that it calls.


class Reading(Struct):
    """What every command of one file shares."""

    programs: dict[tuple[str, ...], str]  # The engine that each sequence of words starts.
    given: dict[str, str]  # These variables are the user's, from `--env`.
    launches: list["Launch"] = []
    opened: set[Path] = set()  # Other files that it reads, which are then no servers of their own.
    config_maps: dict[str, dict[str, str]] = {}
    embedded: list[tuple[str, "Site"]] = []  # Manifests and units that a script holds.
    faults: list[MetError] = []  # Parts that cannot be read, and do not stop the rest.
    steps: int = 0

    def step(self, steps: int = 1) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            cause = f"takes more than the limit of {MAX_STEPS:,} steps to follow"
            raise MetError(cause, fix="check the launch line alone, with --command")

    def copied(self, value: str) -> str:
        """Count a variable's value each time that it is filled in, so that none can balloon."""
        self.step(len(value) // 100)
        return value


class Site(Struct, frozen=True, kw_only=True):
    reading: Reading
    file: str
    line: int = 1
    folder: Path = Path()  # The host's folder that relative paths start from.
    environment: dict[str, str] = {}
    secrets: dict[str, str] = {}  # The host's variables, whose secret values may be in any word.
    scripts: tuple[str, ...] = ()  # The scripts through which the file gets here.
    texts: dict[str, str] = {}  # Files that the deployment itself writes.
    mounts: dict[str, str] | None = None  # In a container, the host's path for each inner one.
    image: str = ""
    versions: dict[str, str] = {}  # The engines that were installed by version, as with pip.
    gpus: int | None = None
    nodes: int = 1  # `gpus` counts those of all these nodes.
    replicas: int | None = None
    devices: tuple[str, ...] = ()  # The file's own names for the GPUs that it may get.
    findings: tuple[Finding, ...] = ()

    def noting(self, finding: Finding) -> "Site":
        return replace(self, findings=(*self.findings, finding))

    def line_at(self, row: int) -> int:
        """The line of a script's row. Another file's rows stand at the line that calls it."""
        return self.line if self.scripts else self.line + row

    @contextmanager
    def blamed(self) -> Iterator["Site"]:
        """Place here any error that has no place of its own."""
        try:
            yield self
        except MetError as error:
            raise error.at(file=error.file or self.file, line=error.line or self.line) from None
        except RecursionError:
            raise too_deep().at(file=self.file, line=self.line) from None

    def host_path(self, path: str) -> Path | None:
        """Where a path of the deployment is on this machine, if it is here."""
        if self.mounts is not None:
            inner = _inside(path, self.mounts)
            if inner is None:
                return None
            path = self.mounts[inner] + posixpath.normpath(path)[len(inner) :]
        if start := GAP.match(path):  # Such as `$PWD/` and `$SCRIPT_DIR/`.
            path = f"./{path[start.end() :]}"
        candidates = (self.folder / os.path.expanduser(path), Path(path))  # noqa: PTH111
        return next(filter(os.path.exists, candidates), None)

    def text(self, path: str) -> str | None:
        """The text of a file that the deployment writes or keeps beside it."""
        if (written := self.texts.get(posixpath.normpath(path))) is not None:
            return written
        found = self.host_path(path)
        if found is None or not found.is_file():
            return None
        self.reading.opened.add(found.resolve())
        text = read_text(found, MAX_FILE_BYTES)
        self.reading.step(len(text) // 100)
        return text

    def mounted(self, mounts: dict[str, str]) -> dict[str, str]:
        """The written files, as a container with these mounts sees them."""
        return {
            inner + path[len(outer) :]: text
            for inner, outer in mounts.items()
            for path, text in self.texts.items()
            if _inside(path, {outer: ""})
        }


def _inside(path: str, folders: dict[str, str]) -> str | None:
    holding = [name for name in folders if f"{posixpath.normpath(path)}/".startswith(f"{name}/")]
    return max(holding, key=len, default=None)


class Launch(Struct, frozen=True, kw_only=True):
    """One server, as its file starts it. Its words may hold gaps, and hold no secret."""

    site: Site
    engine: str
    version: str | None
    program: tuple[str, ...]
    arguments: tuple[str, ...]
    config: dict[str, Any] | None = None  # The values of the file that `--config` names.

    def option(self, *flags: str) -> str | None:
        """The last value of a flag that says where the server's processes run."""
        words = [part for word in self.arguments for part in word.split("=", 1)]
        values = [value for flag, value in pairwise(words) if flag.replace("_", "-") in flags]
        return values[-1] if values else None


Run = Callable[[list[str], Site], None]  # Follows one command, and records what it launches.
