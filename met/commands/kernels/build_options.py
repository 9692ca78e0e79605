"""The compiler's -I, -D and -U, as options of `met kernels`."""

from pathlib import Path
from typing import Annotated

import typer

from met.cuda.preprocess import Build
from met.errors import MetError

IncludeOption = Annotated[
    list[Path] | None,
    typer.Option("--include", "-I", metavar="DIR", help="Look for headers here too."),
]
DefineOption = Annotated[
    list[str] | None,
    typer.Option("--define", "-D", metavar="NAME[=VALUE]", help="The build sets this macro."),
]


def build_of(
    defines: list[str] | None, undefines: list[str] | None, folders: list[Path] | None
) -> Build:
    for flag, values in (("-D", defines), ("-U", undefines)):
        for value in values or ():
            name = value.partition("=")[0] if flag == "-D" else value
            if not name.isidentifier() or "\n" in value:
                raise MetError(f"{value!r} is not a macro", field=flag, fix=f"write {flag} NAME")
    for folder in folders or ():
        if not folder.is_dir():
            raise MetError("is not a folder", file=folder, field="-I", fix="check the path")
    resolved = tuple(folder.resolve() for folder in folders or ())
    return Build(tuple(defines or ()), tuple(undefines or ()), resolved)
