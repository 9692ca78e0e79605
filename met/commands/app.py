"""The command table, and the one place where errors become exit codes."""

import atexit
import gc
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from met.commands.help import GroupedHelp
from met.commands.shared import emit, say
from met.errors import MetError

# Words on the command line: the folder in `met.commands`, and the function there.
COMMANDS = {
    ("plan",): ("plan", "plan"),
    ("estimate",): ("estimate", "estimate"),
    ("search",): ("search", "search"),
    ("sim",): ("sim", "sim"),
    ("init",): ("init", "init"),
    ("circuit", "plan"): ("plan", "plan"),
    ("circuit", "estimate"): ("estimate", "estimate"),
    ("circuit", "search"): ("search", "search"),
    ("circuit", "matrix"): ("matrix", "matrix"),
    ("circuit", "diff"): ("diff", "diff"),
    ("circuit", "run"): ("run", "run"),
    ("cost", "fit"): ("cost", "fit"),
    ("cost", "predict"): ("cost", "predict"),
    ("cost", "score"): ("cost", "score"),
    ("device", "list"): ("device", "list_devices"),
    ("device", "show"): ("device", "show"),
    ("device", "measure"): ("measure", "measure"),
    ("kernels", "check"): ("kernels", "check"),
    ("kernels", "scan"): ("kernels", "scan"),
    ("model", "list"): ("model", "list_models"),
    ("model", "show"): ("model", "show"),
    ("model", "pin"): ("model", "pin"),
}
_GROUPS = {
    "circuit": "Plan, compare, estimate and run a model's op graph.",
    "cost": "Fit, apply and score the latency model on timings.",
    "device": "List, show and measure accelerators.",
    "kernels": "Check a kernel tree, and scan CUDA sources.",
    "model": "List, show and pin checkpoints.",
}


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        emit(f"met {version('met-planner')}\n")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Say which kernels will run, whether a model fits and how fast it will go, with no GPU.

    Example: met plan Qwen/Qwen3-32B-FP8 --device h100-sxm
    """


def build_app(arguments: Sequence[str] = ()) -> typer.Typer:
    """The app, with only the command that `arguments` name: importing the rest costs start-up."""
    named = [words for words in COMMANDS if tuple(arguments[: len(words)]) == words]
    app = typer.Typer(
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    groups: dict[str, typer.Typer] = {}
    for words in named or COMMANDS:
        parent = app
        if len(words) == 2:
            if words[0] not in groups:
                groups[words[0]] = typer.Typer(help=_GROUPS[words[0]])
                app.add_typer(groups[words[0]], name=words[0])
            parent = groups[words[0]]
        module, function = COMMANDS[words]
        command = getattr(import_module(f"met.commands.{module}.command"), function)
        parent.command(words[-1], cls=GroupedHelp)(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        # The process is ours, and Python's last collection of garbage takes a tenth of a plan.
        atexit.register(gc.freeze)
    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words or (len(words) == 1 and words[0] in _GROUPS):
        words.append("--help")
    try:
        code = build_app(words)(words, prog_name="met", standalone_mode=False)
    except MetError as error:
        say(f"Error: {error}")
        code = 2
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "met"
        say(f"Error: {error.format_message()}\nFix: see `{command} --help`")
        code = 2
    except KeyboardInterrupt:
        code = 130
    sys.exit(code or 0)
