"""Read each file's macros, includes and archs from a build's compile_commands.json."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from met.cuda.archs import Image, parse_arch
from met.cuda.preprocess import Build
from met.errors import MetError
from met.files import convert, parse_json, read_text

MAX_BYTES = 256 << 20
# What each option gives, by its spellings in nvcc and clang.
_OPTIONS = {
    "define": ("-D", "--define-macro"),
    "undefine": ("-U", "--undefine-macro"),
    "folder": ("-I", "--include-path", "-isystem", "--system-include", "-iquote"),
    "header": ("-include", "--pre-include"),
    "standard": ("-std", "--std"),
    "gencode": ("-gencode", "--generate-code"),
    "arch": ("-arch", "--gpu-architecture", "--cuda-gpu-arch", "--offload-arch"),
    "code": ("-code", "--gpu-code"),
    "file": ("@", "-optf", "--options-file"),
}
_KINDS = {spelling: kind for kind, spellings in _OPTIONS.items() for spelling in spellings}
_OPTION = re.compile(f"({'|'.join(_KINDS)})=?(.*)", re.DOTALL)
_STANDARDS = {"11": "201103L", "14": "201402L", "17": "201703L", "20": "202002L", "23": "202302L"}


class _Entry(Struct, frozen=True):
    directory: str
    file: str
    command: str | None = None
    arguments: list[str] | None = None


class CompileCommand(Struct, frozen=True):
    build: Build
    images: dict[Image, str]  # each with the arch that it is compiled as; empty if none is named


def read_compile_commands(path: Path, wanted: set[Path]) -> dict[Path, list[CompileCommand]]:
    entries = convert(parse_json(read_text(path, MAX_BYTES), path), list[_Entry], path)
    commands = defaultdict(list)
    for index, entry in enumerate(entries):
        try:
            folder = path.parent / entry.directory
            if (file := (folder / entry.file).resolve()) not in wanted:
                continue
            if not (words := entry.arguments or shlex.split(entry.command or "")):
                raise ValueError("it has neither `command` nor `arguments`")
            commands[file].append(_command(list(_options(words, folder)), folder))
        except ValueError as error:
            fix = "have the build write the file again"
            raise MetError(
                f"cannot be read: {error}", file=path, field=f"[{index}]", fix=fix
            ) from None
    if wanted and not commands:
        fix = "have the build write it in this checkout, since its paths must match"
        raise MetError("names none of the files to scan", file=path, fix=fix)
    return dict(commands)


def _options(words: list[str], folder: Path, *, nested: bool = False) -> Iterator[tuple[str, str]]:
    rest = iter(words)
    for word in rest:
        if found := _OPTION.fullmatch(word):
            kind, value = _KINDS[found[1]], found[2] or next(rest, "")
            if kind != "file":
                yield kind, value
            elif nested:
                raise ValueError(f"one options file names another, {value}")
            else:
                yield from _options(shlex.split(read_text(folder / value)), folder, nested=True)


def _command(options: list[tuple[str, str]], folder: Path) -> CompileCommand:
    def given(wanted: str) -> list[str]:
        return [value for kind, value in options if kind == wanted]

    standards = [_STANDARDS.get(value[-2:]) for value in given("standard")]
    defines = [*(f"__cplusplus={value}" for value in standards if value), *given("define")]
    folders = tuple((folder / value).resolve() for value in given("folder"))
    headers = tuple(
        str(folder / name) if (folder / name).is_file() else name for name in given("header")
    )
    # `-arch=sm_90a` alone stands for that cubin and its PTX.
    pairs = [
        (arch, " ".join(given("code")) or f"{arch} {arch.replace('sm', 'compute')}")
        for arch in given("arch")
    ]
    pairs += [
        (re.sub(r".*arch=(\w+).*", r"\1", value), re.sub(r"arch=\w+", "", value))
        for value in given("gencode")
    ]
    images = {
        Image(f"sm_{number}", kind == "compute"): virtual
        for arch, codes in pairs
        if (virtual := parse_arch(arch))
        for kind, number in re.findall(r"(sm|compute)_(\d{2,3}[af]?)", codes)
    }
    return CompileCommand(Build(tuple(defines), tuple(given("undefine")), folders, headers), images)
