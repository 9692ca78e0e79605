"""Where a checkpoint's files are, and whether they are a model that can be planned."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from met.errors import MetError
from met.files import (
    MAX_TEXT_BYTES,
    decode_text,
    parse_json,
    read_bytes,
    refuse_lfs_pointer,
    too_large,
    unreadable,
    within_nesting,
)

CONFIG = "config.json"
QUANT_CONFIG = "hf_quant_config.json"
_CACHED_REPOSITORY = "models--"  # how the Hub's cache names a repository's folder
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")


class Source(Protocol):
    """A `Folder`, or a `Repository` on the Hub."""

    @property
    def name(self) -> str: ...
    @property
    def sizes(self) -> dict[str, int]: ...
    def label(self, file: str = "") -> str: ...
    def fetch(self, file: str) -> Path: ...
    def head(self, file: str, length_bytes: int) -> bytes: ...


class Folder(Struct, frozen=True):
    name: str
    path: Path
    sizes: dict[str, int]

    def label(self, file: str = "") -> str:
        return str(self.path / file)

    def fetch(self, file: str) -> Path:
        return self.path / file

    def head(self, file: str, length_bytes: int) -> bytes:
        try:
            with self.fetch(file).open("rb") as stream:
                return stream.read(length_bytes)
        except OSError as error:
            raise unreadable(self.fetch(file), error) from None


def open_folder(path: Path) -> Folder:
    """List a folder's files. A repository in the Hub's cache stands for its main branch."""
    with suppress(OSError, ValueError):
        if path.name.startswith(_CACHED_REPOSITORY):
            snapshot = path / "snapshots" / (path / "refs" / "main").read_text().strip()
            path = snapshot if snapshot.is_dir() else path
    try:
        files = sorted(file for file in path.iterdir() if file.is_file())
        return Folder(folder_name(path), path, {file.name: file.stat().st_size for file in files})
    except OSError as error:
        raise unreadable(path, error) from None


def lone_config(path: Path) -> Folder:
    """Open a config and the quantisation file beside it, and leave any weights unread."""
    if path.suffix.lower() == ".gguf":
        raise _gguf_error(str(path))
    fix = "give the folder that it is in"
    if path.suffix.lower() in _WEIGHTS:
        raise MetError("holds weights, not a config", file=path, fix=fix)
    if path.name == QUANT_CONFIG:
        raise MetError("is not the model's config", file=path, fix=fix)
    side = path.with_name(QUANT_CONFIG)
    name = folder_name(path.parent) if path.name.lower() == CONFIG else path.stem
    return Folder(_as_id(name), path.parent, {side.name: 0} if side.is_file() else {})


def folder_name(path: Path) -> str:
    """Name a folder's checkpoint for reports, without saying where the folder is kept."""
    whole = Path(os.path.normpath(path.absolute()))  # a link keeps the name that the user gave
    repository = whole.parent.parent.name
    cached = whole.parent.name == "snapshots" and repository.startswith(_CACHED_REPOSITORY)
    name = repository.removeprefix(_CACHED_REPOSITORY) if cached else whole.name
    return _as_id(name) or "model"


def _as_id(name: str) -> str:
    return name.encode("utf-8", "replace").decode().replace("--", "/", 1)


def read_table(source: Source, file: str, limit_bytes: int = MAX_TEXT_BYTES) -> Any:
    """Read one JSON file. Errors name it as the user does, not by its place in a cache."""
    label = source.label(file)
    if source.sizes.get(file, 0) > limit_bytes:
        raise too_large(label, limit_bytes)
    path = source.fetch(file)
    try:
        data = read_bytes(path, limit_bytes)
    except MetError as error:
        raise error.at(file=label) from None
    if (table := _parse_quickly(data)) is not None:
        return table
    text = decode_text(data, label)
    refuse_lfs_pointer(text[:64].encode("ascii", "replace"), label)
    return parse_json(text, label)


def _parse_quickly(data: bytes) -> Any:
    """Parse flawless JSON at speed, as some configs run to megabytes. Anything else gives None."""
    try:
        table = within_nesting(msgspec.json.decode(data))
    except (ValueError, RecursionError):
        return None
    # A key that is given twice is written back once, so a colon goes missing.
    return table if msgspec.json.encode(table).count(b":") == data.count(b":") else None


def refuse_unless_model(source: Source) -> None:
    """Say what a repository is, if its files are not a whole model with a config."""
    files, where = source.sizes, source.label()
    weights = [name for name in files if name.endswith(_WEIGHTS) and not _is_accessory(name)]
    if "adapter_config.json" in files and not (weights and CONFIG in files):
        raise lora_error(where, _base_model(source))
    if "model_index.json" in files and CONFIG not in files:
        raise diffusion_error(where)
    if not weights and any(name.lower().endswith(".gguf") for name in files):
        raise _gguf_error(where)
    if CONFIG in files:
        return
    misnamed = [name for name in files if re.fullmatch(r"config\b.*\.json.*", name.lower())]
    fix = "give the folder or repository that holds a model's config.json"
    if misnamed:
        fix = f"rename {misnamed[0]} to {CONFIG}, or give that file's path"
    elif "params.json" in files:
        fix = "params.json is the publisher's own format; give the Hugging Face release"
    raise MetError(f"holds no {CONFIG}", file=where, fix=fix)


def _is_accessory(name: str) -> bool:
    return name.startswith(("adapter_model", "training_args", "optimizer", "scheduler", "rng_"))


def _base_model(source: Source) -> str:
    with suppress(MetError, AttributeError):
        base = read_table(source, "adapter_config.json", 1 << 20).get("base_model_name_or_path")
        return base if isinstance(base, str) else ""
    return ""


def lora_error(file: str, base: str) -> MetError:
    fix = f"plan its base model{f', {base!r}' if base else ''}; adapter slots are not counted"
    return MetError("is a LoRA adapter, not a whole model", file=file, fix=fix)


def diffusion_error(file: str) -> MetError:
    fix = "give a language model: met plans text generation"
    return MetError("is a diffusion model", file=file, fix=fix)


def _gguf_error(file: str) -> MetError:
    fix = "give the checkpoint that it was converted from; --weights int4 comes close in size"
    return MetError("has only GGUF weights, which met does not plan", file=file, fix=fix)
