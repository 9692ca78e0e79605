"""Read which tensors a checkpoint's safetensors files hold, without reading any weights."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from met.checkpoint.source import Source
from met.errors import MetError
from met.files import LFS_POINTER, decode_text, read_bytes
from met.progress import Progress

T = TypeVar("T")

MAX_HEADER_BYTES = 100_000_000  # the format's own limit; it holds for all files together too
MAX_FILES = 4096
_INDEX = "model.safetensors.index.json"
LENGTH_BYTES = 8  # of the number that a file begins with
_REQUESTS_AT_ONCE = 8  # assumed; it changes only how long the reading takes
_EXPERT = re.compile(r"\.experts\.\d+\.")
_SHARD = re.compile(r".*-\d+-of-(\d{1,6})\.safetensors")
_BITS = re.compile(r"(?:BF|F|I|U|C)(\d{1,2})(?:_\w+)?")
_ALONE = "download it again, or give the path of config.json to plan from the config alone"

_Count = Annotated[int, Meta(ge=0, le=1 << 50)]


class _HeaderEntry(Struct, frozen=True, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], Meta(max_length=8)]
    data_offsets: tuple[_Count, _Count]

    @property
    def bytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]


class _Index(Struct, frozen=True):
    weight_map: dict[str, str]


class StoredTensor(Struct, frozen=True, array_like=True):
    """A tensor. Those of a layer's experts that share a shape are one, under expert 0's name."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int  # of all of them


class Headers(Struct, frozen=True):
    tensors: tuple[StoredTensor, ...] = ()  # none, unless every file could be read
    notes: tuple[str, ...] = ()


class Incomplete(Exception):
    """Some of a checkpoint's files are missing, so it is planned from its config alone."""


def read_headers(source: Source, progress: Progress | None = None) -> Headers:
    try:
        files = safetensors_files(source)
        lengths = list(_in_parallel(partial(header_length, source), files))
        if sum(lengths) > MAX_HEADER_BYTES:
            cause = f"its safetensors headers pass the limit of {MAX_HEADER_BYTES:,} bytes"
            raise MetError(cause, file=source.label(), fix=_ALONE)
    except Incomplete as why:
        return Headers(notes=(f"{why}, so formats and bytes come from the config alone.",))
    entries: dict[str, _HeaderEntry] = {}
    short = []
    headers = _in_parallel(partial(read_header, source), files, lengths)
    for done, (file, length, header) in enumerate(zip(files, lengths, headers, strict=True), 1):
        if progress:
            progress(done, len(files))
        entries |= header
        end = max((entry.data_offsets[1] for entry in header.values()), default=0)
        if source.sizes[file] < LENGTH_BYTES + length + end:
            short.append(file)
    note = f"{_first(short)} is shorter than its header says; the download may be incomplete."
    return Headers(_folded(entries), (note,) if short else ())


def _in_parallel(read: Callable[..., T], *columns: Sequence[object]) -> Iterator[T]:
    if len(columns[0]) < 2:
        yield from map(read, *columns)
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
    try:
        yield from pool.map(read, *columns)
    finally:
        pool.shutdown(cancel_futures=True)


def safetensors_files(source: Source) -> list[str]:
    """List the files that an engine loads. Some repositories hold a second copy of the weights."""
    found = [name for name in source.sizes if name.endswith(".safetensors") and "/" not in name]
    found = [name for name in found if not name.startswith((".", "adapter"))]
    if found and _INDEX in source.sizes:
        found = _indexed(source)
        if missing := [name for name in found if name not in source.sizes]:
            raise Incomplete(f"{_first(missing)}, which the index lists, is missing")
    else:
        found = [name for name in found if not name.startswith("consolidated")] or found
        shards = [int(match[1]) for name in found if (match := _SHARD.fullmatch(name))]
        if shards and len(shards) < max(shards):
            raise Incomplete(f"Only {len(shards)} of {max(shards)} safetensors files are there")
    if len(found) > MAX_FILES:
        cause = f"has more than {MAX_FILES:,} safetensors files"
        raise MetError(cause, file=source.label(), fix=_ALONE)
    return found


def _indexed(source: Source) -> list[str]:
    label = source.label(_INDEX)
    if source.sizes[_INDEX] > MAX_HEADER_BYTES:
        raise MetError(f"passes the limit of {MAX_HEADER_BYTES:,} bytes", file=label, fix=_ALONE)
    path = source.fetch(_INDEX)
    if source.head(_INDEX, len(LFS_POINTER)) == LFS_POINTER:
        raise _pointer(_INDEX)
    try:
        text = decode_text(read_bytes(path, MAX_HEADER_BYTES), label)
        return sorted(set(msgspec.json.decode(text, type=_Index).weight_map.values()))
    except (ValueError, RecursionError) as error:
        raise MetError(f"is not a safetensors index ({error})", file=label, fix=_ALONE) from None


def header_length(source: Source, file: str) -> int:
    start = source.head(file, LENGTH_BYTES) if source.sizes[file] else b""
    if start == LFS_POINTER[:LENGTH_BYTES]:
        raise _pointer(file)
    length = int.from_bytes(start, "little")
    if length > MAX_HEADER_BYTES:
        raise _damaged(source, file, f"its header passes the limit of {MAX_HEADER_BYTES:,} bytes")
    if LENGTH_BYTES + length > source.sizes[file]:
        raise _damaged(source, file, "it ends inside its header")
    return length


def read_header(source: Source, file: str, length: int) -> dict[str, _HeaderEntry]:
    data = source.head(file, LENGTH_BYTES + length)[LENGTH_BYTES:]
    decode, entries, name = msgspec.json.Decoder(_HeaderEntry).decode, {}, "its header"
    try:
        for name, raw in msgspec.json.decode(data, type=dict[str, msgspec.Raw]).items():
            if name != "__metadata__":
                entries[name] = decode(raw)
    except (ValueError, RecursionError) as error:
        raise _damaged(source, file, f"{name[:200]}: {error}") from None
    # Experts repeat one shape many times over, so each distinct one is checked once.
    kinds = {(entry.dtype, entry.shape, entry.bytes): name for name, entry in entries.items()}
    for (dtype, shape, span_bytes), name in kinds.items():
        if 8 * span_bytes != prod(shape) * element_bits(dtype) or not element_bits(dtype):
            cause = f"takes {span_bytes} bytes, which is not {list(shape)} of {dtype[:20]}"
            raise _damaged(source, file, f"{name[:200]} {cause}")
    return entries


def element_bits(dtype: str) -> int:
    """Return the bits of a safetensors type, such as BF16 or F8_E4M3, or 0 if it is unknown."""
    match = _BITS.fullmatch(dtype)
    return int(match[1]) if match else {"BOOL": 8}.get(dtype, 0)


def _folded(entries: dict[str, _HeaderEntry]) -> tuple[StoredTensor, ...]:
    totals: dict[tuple[str, str, tuple[int, ...]], int] = {}
    for name, entry in entries.items():
        key = _EXPERT.sub(".experts.0.", name, count=1), entry.dtype, entry.shape
        totals[key] = totals.get(key, 0) + entry.bytes
    return tuple(StoredTensor(*key, total) for key, total in sorted(totals.items()))


def _first(files: list[str]) -> str:
    return "".join(files[:1]) + (f" (and {len(files) - 1} more)" if len(files) > 1 else "")


def _pointer(file: str) -> Incomplete:
    return Incomplete(f"{file} is a Git LFS pointer (`git lfs pull` fetches the file)")


def _damaged(source: Source, file: str, why: str) -> MetError:
    return MetError(f"is not a whole safetensors file ({why})", file=source.label(file), fix=_ALONE)
