"""Read tensors from safetensors files one at a time, so that no file is ever held whole."""

from bisect import bisect_left
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from met.checkpoint.headers import (
    LENGTH_BYTES,
    Incomplete,
    header_length,
    read_header,
    safetensors_files,
)
from met.checkpoint.source import Source
from met.errors import MetError
from met.executor.quantise import E4M3, FLOATS, Array

_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_DOWNLOAD_AGAIN = "download the checkpoint again"
DTYPES: dict[str, np.dtype[Any]] = {
    "F32": FLOATS["fp32"],
    "F16": FLOATS["fp16"],
    "BF16": FLOATS["bf16"],
    "F8_E4M3": E4M3,
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
    "F8_E8M0": np.dtype(np.uint8),
    "I32": np.dtype(np.int32),
}


class _StoredTensor(Struct, frozen=True):
    file: str
    dtype: str
    shape: tuple[int, ...]
    offset_bytes: int


def weight_files(source: Source) -> list[str]:
    """The safetensors files to load. It downloads no weights."""
    try:
        files = safetensors_files(source)
    except Incomplete as why:
        raise MetError(str(why), file=source.label(), fix=_DOWNLOAD_AGAIN) from None
    if files:
        return files
    if pickles := [name for name in source.sizes if name.endswith(_PICKLES)]:
        raise MetError(
            "holds pickled weights, which can run code as they load",
            file=source.label(pickles[0]),
            fix="use a release of this checkpoint in safetensors, or convert it",
        )
    raise MetError(
        "holds no safetensors weights", file=source.label(), fix="give a whole checkpoint"
    )


class TensorFiles:
    def __init__(self, source: Source, files: list[str]) -> None:
        self._source = source
        self._paths: dict[str, Path] = {}
        self._places: dict[str, _StoredTensor] = {}
        for file in files:
            self._paths[file] = source.fetch(file)
            self._index(file)
        self._sorted = sorted(self._places)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def any_under(self, prefix: str) -> bool:
        at = bisect_left(self._sorted, prefix)
        return at < len(self._sorted) and self._sorted[at].startswith(prefix)

    def first(self, *names: str) -> str:
        """The first of these spellings that is there; else the first, for an error to name."""
        return next((name for name in names if name in self), names[0])

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise self.error(name, "is missing")
        return self._places[name].shape

    def error(self, name: str, cause: str) -> MetError:
        file = self._places[name].file if name in self else ""
        fix = f"check that config.json belongs to these weights, or {_DOWNLOAD_AGAIN}"
        return MetError(cause, file=self._source.label(file), field=name, fix=fix)

    def read(self, name: str, shape: tuple[int, ...], *dtypes: np.dtype[Any]) -> Array:
        """A tensor of one of these types, and of this shape but for axes of length one."""
        found, place = self.shape(name), self._places[name]
        dtype = DTYPES.get(place.dtype)
        if dtype is None or dtype not in dtypes:
            wanted = " or ".join(key for key, each in DTYPES.items() if each in dtypes)
            raise self.error(name, f"is {place.dtype[:20]}, and the config calls for {wanted}")
        if [size for size in found if size != 1] != [size for size in shape if size != 1]:
            raise self.error(name, f"has shape {list(found)}, and the config gives {list(shape)}")
        try:
            data = np.fromfile(
                self._paths[place.file],
                np.uint8,
                count=prod(shape) * dtype.itemsize,
                offset=place.offset_bytes,
            )
            return data.view(dtype).reshape(shape)
        except (OSError, ValueError):
            raise self.error(name, "cannot be read: its file has changed") from None

    def read_floats(self, name: str, shape: tuple[int, ...], padding_rows: int = 0) -> Array:
        """As float32, with rows of zeros after its own."""
        stored = self.read(name, shape, *FLOATS.values())
        if not padding_rows:
            return stored.astype(np.float32, copy=False)
        padded = np.zeros((shape[0] + padding_rows, *shape[1:]), np.float32)
        padded[: shape[0]] = stored
        return padded

    def _index(self, file: str) -> None:
        source = self._source
        try:
            length = header_length(source, file)
            entries = read_header(source, file, length)
        except Incomplete as why:
            raise MetError(str(why), file=source.label(), fix=_DOWNLOAD_AGAIN) from None
        for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
            start, stop = (LENGTH_BYTES + length + each for each in entry.data_offsets)
            if stop > source.sizes[file]:
                raise MetError(
                    f"is truncated: it ends at byte {stop:,}, in a file of {source.sizes[file]:,}",
                    file=source.label(file),
                    field=name,
                    fix=_DOWNLOAD_AGAIN,
                )
            self._places[name] = _StoredTensor(file, entry.dtype, entry.shape, start)
