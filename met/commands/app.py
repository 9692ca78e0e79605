"""The command table, and the one place where errors become exit codes."""

import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from met.commands.output import say, write
from met.errors import MetError

# For each job, its commands' functions within `met.commands` and their lines in `--help`.
_JOBS = {
    "Will it start, and why did it not": {
        "check": ("check.command:check", "Say whether the servers of a deployment will start."),
        "diagnose": ("diagnose.command:diagnose", "Explain a crash log, or a benchmark's result."),
        "plan": ("plan.command:plan", "Say which kernels run, and whether a model fits."),
    },
    "How fast, and on how many GPUs": {
        "estimate": ("estimate.command:estimate", "Simulate your traffic on one deployment."),
        "search": ("search.command:search", "Find the cheapest fleet that holds your targets."),
        "cost score": ("cost.command:score", "Compare the estimates with measured times."),
        "cost predict": ("cost.command:predict", "Add estimates and bounds to a table's rows."),
        "cost fit": ("cost.command:fit", "Fit a calibration to your own timings."),
    },
    "Keep it under CI": {
        "init": ("init:init", "Write a small kernel tree and a CI script."),
        "circuit matrix": ("matrix.command:matrix", "Write every golden plan, or check them."),
        "circuit diff": ("diff:diff", "Say what moved between two saved plans."),
        "model pin": ("model.pins:pin", "Store a checkpoint's facts in your tree."),
    },
    "Kernels and number formats": {
        "kernels scan": ("kernels.scan:scan", "Say which kernels a CUDA source or binary holds."),
        "kernels check": ("kernels.check:check", "Check that the files of a kernel tree agree."),
        "sim": ("sim.command:sim", "Time one kernel from its compiler dump (not traffic)."),
        "circuit run": ("run.command:run", "Run a model on the CPU, and compare formats' quality."),
    },
    "Look things up": {
        "device list": ("device:list_devices", "List the devices of the registry."),
        "device show": ("device:show", "Show one device's figures and instructions."),
        "device measure": ("measure:measure", "Measure the roofline of this machine's GPU."),
        "model list": ("model.pins:list_models", "List the pinned checkpoints."),
        "model show": ("model.show:show", "Show how a checkpoint is read."),
    },
}
COMMANDS = {name: row for commands in _JOBS.values() for name, row in commands.items()}
COMMANDS |= {f"circuit {name}": COMMANDS[name] for name in ("plan", "estimate", "search")}
_GROUPS = {
    "circuit": "Plan, compare, estimate and run a model's op graph.",
    "cost": "Fit, apply and score the latency model on timings.",
    "device": "List, show and measure accelerators.",
    "kernels": "Check a kernel tree, and scan CUDA sources.",
    "model": "List, show and pin checkpoints.",
}


class _GroupedHelp(TyperCommand):
    """Plain help, with options under their groups' headings. It reads the same in a pipe."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                heading = getattr(parameter, "rich_help_panel", None) or usual
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)


class _LazyGroup(TyperGroup):
    """Lists its commands from the table, and imports only the one that is chosen."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        if ctx.parent:
            super().format_commands(ctx, formatter)
            return
        for job, commands in _JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(name, summary) for name, (_, summary) in commands.items()])

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if isinstance(command, TyperCommand):
            path, _ = COMMANDS[f"{self.name} {name}" if ctx.parent else str(name)]
            module, function = f"met.commands.{path}".split(":")
            app = typer.Typer(add_completion=False, rich_markup_mode=None)
            app.command(name, cls=_GroupedHelp)(getattr(import_module(module), function))
            command = typer.main.get_command(app)
        return name, command, rest


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        write(f"met {version('met-planner')}\n")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Say whether a model server will start, and how fast it will go, with no GPU.

    Example: met check compose.yaml --device h100-sxm
    """


def _command_line() -> TyperGroup:
    settings = {"help_option_names": ["-h", "--help"]}
    app = typer.Typer(
        cls=_LazyGroup, callback=_root, rich_markup_mode=None, context_settings=settings
    )
    root = typer.main.get_command(app)
    assert isinstance(root, TyperGroup)
    groups = {
        name: _LazyGroup(name=name, help=summary, rich_markup_mode=None)
        for name, summary in _GROUPS.items()
    }
    for words, (_, summary) in COMMANDS.items():
        group, _, name = words.rpartition(" ")
        groups.get(group, root).add_command(TyperCommand(name, short_help=summary))
    root.commands.update(groups)
    return root


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words or (len(words) == 1 and words[0] in _GROUPS):
        words.append("--help")
    try:
        code = _command_line().main(words, prog_name="met", standalone_mode=False)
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
