"""Read a kernel dump, plain or gzipped, and simulate it on a device of the registry."""

import gzip
import io
import zlib
from collections.abc import Sequence
from pathlib import Path

from met.errors import MetError
from met.files import decode_text, read_bytes
from met.hardware.registry import load_registry
from met.kernelsim.kernel import Simulation, simulate
from met.progress import Progress, silent
from met.tree import Tree

MAX_DUMP_BYTES = 64 << 20
_GZIP, _BYTECODE = b"\x1f\x8b", b"ML\xefR"


def simulate_dump(
    path: Path,
    device: str,
    tree: Tree,
    args: dict[str, int] | None = None,
    grid: Sequence[int] | None = None,
    progress: Progress = silent,
) -> Simulation:
    found = load_registry(tree).device(device)
    text = read_dump(path)
    try:
        return simulate(text, found, args, grid, progress=progress)
    except MetError as error:
        error.file = path
        raise


def read_dump(path: Path) -> str:
    data = read_bytes(path, MAX_DUMP_BYTES)
    if data.startswith(_GZIP):
        data = _unpacked(data, path)
    if data.startswith(_BYTECODE):
        raise MetError("is MLIR bytecode", file=path, fix="give the dump's text form")
    return decode_text(data, path)


def _unpacked(packed: bytes, path: Path) -> bytes:
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(packed)) as stream:
            data = stream.read(MAX_DUMP_BYTES + 1)
    except (EOFError, OSError, zlib.error):
        raise MetError(
            "is a truncated or damaged gzip file", file=path, fix="copy the file again"
        ) from None
    if len(data) > MAX_DUMP_BYTES:
        raise MetError(
            f"unpacks to more than the limit of {MAX_DUMP_BYTES >> 20} MiB",
            file=path,
            fix="check that this is the right file",
        )
    return data
