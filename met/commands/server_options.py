"""The flags that describe a server, shared by `plan`, `estimate` and `search`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from met.engines.settings import SETTINGS, Setting, Settings, parse_count
from met.errors import MetError

SERVER = "The server's settings"
STEP = "The step shown"
LOAD = "The load"
SEARCH = "The search"
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def _read_count(text: str | int) -> int:
    try:
        return parse_count(str(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def option(*flags: str, help: str, metavar: str | None = None, panel: str = SERVER) -> Any:
    return typer.Option(*flags, help=help, metavar=metavar, rich_help_panel=panel)


def count_option(*flags: str, help: str, panel: str = SERVER) -> Any:
    return typer.Option(*flags, parser=_read_count, metavar="N", help=help, rich_help_panel=panel)


def _parameter(name: str, setting: Setting) -> inspect.Parameter:
    declared = setting.declared
    flags = filter(None, (setting.flag, declared.alias))
    if setting.kind is int:
        info = count_option(*flags, help=declared.help)
    else:
        metavar = "F" if setting.kind is float else declared.metavar
        info = option(*flags, help=declared.help, metavar=metavar)
    hint = Annotated[setting.hint, info]  # type: ignore[name-defined]
    return inspect.Parameter(name, _KEYWORD, default=setting.default, annotation=hint)


def takes_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `settings` parameter with the flags that make one."""

    @functools.wraps(command)
    def with_flags(_context: typer.Context, **arguments: Any) -> None:
        given = {}
        for name in SETTINGS:
            value, source = arguments.pop(name), _context.get_parameter_source(name)
            if source and source.name != "DEFAULT":
                given[name] = value
        try:
            settings = Settings().joined(given, "the command line")
        except MetError as error:
            raise error.at(field=SETTINGS[str(error.field)].flag) from None
        command(settings=settings, **arguments)

    own = inspect.signature(command).parameters
    parameters = [
        inspect.Parameter("_context", _KEYWORD, annotation=typer.Context),
        *(own[name].replace(kind=_KEYWORD) for name in own if name != "settings"),
        *(_parameter(name, setting) for name, setting in SETTINGS.items()),
    ]
    with_flags.__dict__["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {one.name: one.annotation for one in parameters}
    return with_flags
