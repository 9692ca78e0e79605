"""Read files as people save them, within limits, and write them atomically."""

import gc
import math
import os
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from io import BufferedReader, FileIO, TextIOWrapper
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec
import tomli

from met.errors import MetError, cannot_write, suggest

T = TypeVar("T")
FileName = str | Path  # what an error calls a file

MAX_TEXT_BYTES = 16 << 20
MAX_NESTING = 32
_HEAD_BYTES = 256  # This much decides a streamed file's encoding, so later stray bytes do no harm.

PACKAGE = Path(__file__).resolve().parent
# A wheel carries the built-in tree inside the package, and a checkout has it beside the package.
KERNELS = PACKAGE / "_kernels" if (PACKAGE / "_kernels").is_dir() else PACKAGE.parent / "kernels"

_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
UPGRADE = "upgrade met"
LFS_POINTER = b"version https://git-lfs"


def read_bytes(path: Path, limit_bytes: int = MAX_TEXT_BYTES) -> bytes:
    try:
        with path.open("rb") as stream:
            data = stream.read(limit_bytes + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(data) > limit_bytes:
        raise too_large(path, limit_bytes)
    refuse_lfs_pointer(data, path)
    return data


def unreadable(path: Path, error: OSError) -> MetError:
    cause = f"cannot be read ({error.strerror})"
    return MetError(cause, file=path, fix="check the path and its permissions")


def too_large(source: FileName, limit_bytes: int) -> MetError:
    return wrong_file(f"is larger than the limit of {limit_bytes / 2**20:g} MiB").at(file=source)


def too_deep() -> MetError:
    return wrong_file(f"is nested deeper than the limit of {MAX_NESTING} levels")


def wrong_file(cause: str) -> MetError:
    """The error for input that is past a limit which no real file comes near."""
    return MetError(cause, fix="check that this is the right file")


def refuse_lfs_pointer(head: bytes, source: FileName) -> None:
    if head.startswith(LFS_POINTER):
        cause = "is a Git LFS pointer, not the file itself"
        raise MetError(cause, file=source, fix="run `git lfs pull`")


def decode_text(data: bytes, source: FileName) -> str:
    """Decode UTF-8, -16, -32 or Windows-1252, and end every line with a line feed."""
    _, text = _decoded(data, source)
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _decoded(data: bytes, source: FileName) -> tuple[str, str]:
    """The encoding of some bytes, and their text."""
    from charset_normalizer import from_bytes

    # The default threshold suits prose, and rejects code and tables for their punctuation.
    matches = from_bytes(
        data, steps=1, threshold=math.inf, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    # The library's own ranking can prefer Windows-1252 to valid UTF-8 that holds symbols.
    match = min(matches, key=lambda found: found.encoding != "utf_8", default=None)
    if match is None or "\0" in str(match):
        fix = "check the path, or save it as UTF-8 with no NUL bytes"
        raise MetError("is not a text file", file=source, fix=fix)
    return match.encoding, str(match)


def read_lines(path: Path, limit_bytes: int) -> Generator[str, None, None]:
    """The lines of a file too large to hold. Bytes that do not decode become U+FFFD."""
    try:
        with BufferedReader(FileIO(path)) as stream:
            head, length = stream.peek()[:_HEAD_BYTES], 0
            refuse_lfs_pointer(head, path)
            # The head must not end inside a character, and one takes at most four bytes.
            while len(head) > 4 and not head[-4:].isascii():
                head = head[:-4]
            encoding, _ = _decoded(head, path)
            text = TextIOWrapper(stream, "utf_8" if encoding == "ascii" else encoding, "replace")
            size_bytes = path.stat().st_size  # This is 0 for a pipe, whose lines are counted.
            while line := text.readline(MAX_TEXT_BYTES):
                length += len(line)
                if length > limit_bytes or size_bytes > limit_bytes:
                    raise too_large(path, limit_bytes)
                yield line.lstrip("\ufeff")
    except OSError as error:
        raise unreadable(path, error) from None


def read_text(path: Path, limit_bytes: int = MAX_TEXT_BYTES) -> str:
    data = read_bytes(path, limit_bytes)
    # The files that met ships are UTF-8, so a plan from them need not import the decoder.
    return data.decode() if path.is_relative_to(KERNELS) else decode_text(data, path)


def parse_json(text: str, source: FileName) -> Any:
    # Python's own writer puts Infinity and NaN into configs, and only its parser reads them.
    import json

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if table.setdefault(key, value) is not value and table[key] != value:
                cause = "is given twice, with different values"
                raise MetError(cause, file=source, field=key, fix="keep one")
        return table

    try:
        return within_nesting(json.loads(text, object_pairs_hook=unique))
    except json.JSONDecodeError as error:
        cause = f"{error.msg}, column {error.colno}" if text.strip() else "the file is empty"
        raise MetError(
            f"is not valid JSON ({cause})",
            file=source,
            line=error.lineno,
            fix="mend that line, or download the file again",
        ) from None
    except (ValueError, RecursionError) as error:
        raise _past_a_limit(error, source) from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return within_nesting(tomli.loads(read_text(path)))
    except tomli.TOMLDecodeError as error:
        line = re.search(r"at line (\d+)", str(error))
        raise MetError(
            f"is not valid TOML: {error}",
            file=path,
            line=int(line[1]) if line else None,
            fix='mend that line; text takes straight "quotes", and numbers no commas or units',
        ) from None
    except (ValueError, RecursionError) as error:
        raise _past_a_limit(error, path) from None


def read_versioned_toml(path: Path, schema: int = 1) -> dict[str, Any]:
    """Read a stored TOML format, and return it without its `schema` number."""
    table = read_toml(path)
    check_schema(table, path, schema)
    del table["schema"]
    return table


def check_schema(table: dict[str, Any], source: FileName, schema: int) -> None:
    refuse_other_case(table, "schema", source)
    found = table.get("schema")
    if type(found) is not int:
        cause = "is missing" if found is None else f"is {found!r:.40}, not a whole number"
        fix = f"make `schema = {schema}` the first line"
    elif found != schema:
        cause = f"is {found!r:.40}, and this met reads {schema}"
        fix = UPGRADE if found > schema else f"set `schema = {schema}`"
    else:
        return
    raise MetError(cause, file=source, field="schema", fix=fix)


def refuse_other_case(table: dict[str, Any], key: str, source: FileName) -> None:
    """Say so if a required key is there with capitals, rather than call it missing."""
    for written in table:
        if written != key and written.lower() == key:
            cause = "has capitals, and keys are lower case"
            raise MetError(cause, file=source, field=written, fix=f"write it as `{key}`")


def convert(data: Any, record: type[T], source: FileName, where: str = "") -> T:
    """Check parsed data against a record's types. `where` names the data within its file."""
    try:
        return msgspec.convert(data, record)
    except msgspec.ValidationError as error:
        cause, _, at = str(error).replace(" `key` in `$", " `$").partition(" - at `$")
        field = (where + at.rstrip("`")).lstrip(".")
        fix = "give it a value of that kind"
        if re.fullmatch("Invalid enum value '.*[A-Z].*'", cause):
            fix = "write it in lower case"
        if named := re.search(r"(unknown|missing required) field `(.*)`", cause, re.DOTALL):
            field = f"{field}.{named[2]}".lstrip(".")
            if named[1] == "unknown":
                cause, fix = "is not a known key", suggest(named[2], _keys(record), "remove it")
            else:
                cause, fix = "is missing", f"add `{named[2]} = ...`"
        raise MetError(cause, file=source, field=field, fix=fix) from None


def at(data: Any, *paths: str) -> Any:
    """The value at the first of some dotted paths that has one. A number indexes a list."""
    for path in paths:
        value = data
        for key in path.split("."):
            if isinstance(value, list) and key.isdigit() and int(key) < len(value):
                value = value[int(key)]
            else:
                value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            return value
    return None


def line_of(path: Path, text: str) -> int | None:
    """Find the first line of a file that holds `text`, so that an error can point at it."""
    head, found, _ = read_text(path).partition(text)
    return head.count("\n") + 1 if found else None


def error_at(path: Path, field: str, cause: str, *, fix: str, near: str = "") -> MetError:
    """An error on the first line that holds `near`, or else the field's name."""
    return MetError(cause, file=path, line=line_of(path, near or field), field=field, fix=fix)


@contextmanager
def atomic_writer(path: Path) -> Iterator[BinaryIO]:
    """A stream whose bytes replace `path` only once they are all written."""
    # A device or pipe, such as /dev/stdout, cannot be replaced and holds nothing to lose.
    in_place = path.exists() and not path.is_file()
    target = path if in_place else path.resolve()
    draft = target if in_place else target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as stream:
                yield stream
            if not in_place:
                draft.replace(target)
        finally:
            if not in_place:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None


def write_text(path: Path, text: str) -> None:
    with atomic_writer(path) as stream:
        stream.write(text.encode("utf-8", "backslashreplace"))


def within_nesting(data: T) -> T:
    """Return parsed data, or raise `RecursionError`, as its parser would, if it is too deep."""
    level: list[Any] = [data]
    for _ in range(MAX_NESTING + 1):
        level = gc.get_referents(*level)  # lists the items of every container, at C's speed
    if level:
        raise RecursionError
    return data


def _past_a_limit(error: Exception, source: FileName) -> MetError:
    if isinstance(error, RecursionError):
        return too_deep().at(file=source)
    return MetError("holds a number with thousands of digits", file=source, fix="mend that number")


def _keys(record: Any) -> list[str]:
    """Every key that a record, or any record inside it, accepts."""
    import msgspec.json

    _, records = msgspec.json.schema_components([record])
    return [key for schema in records.values() for key in schema.get("properties", ())]
