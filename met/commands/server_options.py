"""The flags that describe a server, shared by `plan`, `estimate` and `search`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from msgspec import Struct, field, structs

from met.commands.output import progress
from met.commands.shared import (
    CHECKPOINT_HELP,
    RevisionOption,
    TreeOption,
    open_tree,
    pinned_names,
)
from met.engines.settings import (
    SETTINGS,
    Setting,
    Settings,
    parse_count,
    parse_json_setting,
    parse_setting,
)
from met.errors import MetError
from met.workspace import Subject, Workspace

SERVER = "The server's settings"
STEP = "The step shown"
LOAD = "The load"
SEARCH = "The search"
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def _read_count(text: str | int, setting: str = "") -> int:
    try:
        return int(parse_setting(setting, str(text)) if setting else parse_count(str(text)))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def option(*flags: str, help: str, metavar: str | None = None, panel: str = SERVER) -> Any:
    return typer.Option(*flags, help=help, metavar=metavar, rich_help_panel=panel)


def count_option(*flags: str, help: str, panel: str = SERVER) -> Any:
    return typer.Option(*flags, parser=_read_count, metavar="N", help=help, rich_help_panel=panel)


def number_option(flag: str, help: str) -> Any:
    return option(flag, metavar="F", help=help, panel=LOAD)


Acceptance = Annotated[
    float | None, number_option("--acceptance", "The chance that each next draft is kept.")
]
Alpha = Annotated[float, number_option("--alpha", "How often an upper bound may fail.")]
TpotTarget = Annotated[
    float | None, number_option("--tpot-ms", "The target for the time per output token.")
]
TtftTarget = Annotated[
    float | None, number_option("--ttft-ms", "The target for the time to the first token.")
]


def _parameter(name: str, setting: Setting) -> inspect.Parameter:
    declared = setting.declared
    flags = list(filter(None, (setting.flag, declared.alias)))
    if setting.kind is bool and setting.default is None:
        flags[0] += f"/--no-{setting.flag[2:]}"
    if setting.kind is int:
        info = count_option(*flags, help=declared.help)
        info.parser = functools.partial(_read_count, setting=name)
    else:
        metavar = {float: "F", str: declared.metavar or "NAME"}.get(setting.kind)
        info = option(*flags, help=declared.help, metavar=metavar)
    hint = Annotated[setting.hint, info]  # type: ignore[name-defined]
    return inspect.Parameter(name, _KEYWORD, default=setting.default, annotation=hint)


class _Speculation(Struct, forbid_unknown_fields=True):
    draft_tokens: int = field(name="num_speculative_tokens")
    draft_method: str | None = field(name="method", default=None)
    draft_model: str | None = field(name="model", default=None)


def _drafting(text: str) -> dict[str, Any]:
    read = structs.asdict(parse_json_setting(text, _Speculation, "--speculative-config"))
    return {name: value for name, value in read.items() if value is not None}


def _subject(
    settings: Settings,
    checkpoint: Annotated[
        str | None, typer.Argument(help=CHECKPOINT_HELP, autocompletion=pinned_names)
    ] = None,
    from_command: Annotated[
        str | None,
        option("--from-command", metavar="LINE", help="Take the server from this launch line."),
    ] = None,
    speculative_config: Annotated[
        str | None,
        option("--speculative-config", metavar="JSON", help="The three draft settings in one."),
    ] = None,
    revision: RevisionOption = None,
    tree: TreeOption = None,
) -> Subject:
    if speculative_config is not None:
        settings = settings.joined(_drafting(speculative_config), "--speculative-config")
    workspace = Workspace(open_tree(tree), progress)
    if from_command is None:
        if checkpoint is None:
            raise MetError("no checkpoint is given", fix="name one, such as Qwen/Qwen3-8B")
        return Subject(workspace, checkpoint, settings, revision)
    from met.commands.launch_lines import read_line

    if checkpoint is not None:
        raise MetError("names a model too", field="--from-command", fix="leave CHECKPOINT out")
    chosen = "engine" in settings.given()
    command = read_line(from_command, workspace, settings.engine if chosen else None)
    named = {} if chosen else {"engine": command.engine}
    settings = settings.joined(named | command.settings, "--from-command")
    revision = revision or command.revision
    return Subject(workspace, command.checkpoint, settings, revision, command.findings)


def takes_subject(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `subject` parameter with the arguments and flags that make one."""
    shared = dict(inspect.signature(_subject).parameters)
    own = dict(inspect.signature(command).parameters)
    del shared["settings"], own["subject"]

    @functools.wraps(command)
    def with_flags(_context: typer.Context, **arguments: Any) -> None:
        given = {}
        for name in SETTINGS:
            value, source = arguments.pop(name), _context.get_parameter_source(name)
            if source and source.name != "DEFAULT":
                given[name] = value
        settings = Settings().joined(given, "the command line")
        subject = _subject(settings, **{name: arguments.pop(name) for name in shared})
        command(subject=subject, **arguments)

    parameters = [
        inspect.Parameter("_context", _KEYWORD, annotation=typer.Context),
        *(parameter.replace(kind=_KEYWORD) for parameter in (own | shared).values()),
        *(_parameter(name, setting) for name, setting in SETTINGS.items()),
    ]
    with_flags.__dict__["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {one.name: one.annotation for one in parameters}
    return with_flags
