"""The user's own launch line, with the least change that makes it pass the check."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from met.commands.check.judge import Judge, gpus_taken
from met.commands.launch_lines import command_of
from met.engines.launch import Command, changed_variables, rewrite
from met.engines.rules import Engine
from met.engines.settings import Settings
from met.findings import Finding, verdict_of
from met.manifests.secrets import without_secrets
from met.manifests.site import Launch
from met.manifests.values import assignments, shell_line
from met.planner.mend import Changes, mend


def mended_line(
    judge: Judge, launch: Launch, command: Command, engine: Engine
) -> tuple[str | None, list[Finding]]:
    """The line if there is one, and a finding if it takes more GPUs than the file gives."""
    respelt = (command.respelt.get(index, [word]) for index, word in enumerate(command.arguments))
    # A flag that was misspelt may only now be seen to hold a secret.
    masked = without_secrets([word for words in respelt for word in words], {})
    launch = replace(launch, arguments=tuple(masked))
    command, site = command_of(launch, engine), launch.site
    judged = judge.judge(launch, command, engine.name)
    changes: Changes = {}
    if judged.planner:
        if site.gpus and any(finding.code == "too_few_gpus" for finding in judged.findings):
            changes = dict(_within(command.settings, site.gpus))
        settings = Settings(engine=engine.name, **command.settings | changes)
        changes |= mend(judged.planner, settings) or {}
    arguments = tuple(rewrite(engine, command, changes))
    variables = site.environment | assignments(changed_variables(engine, command, changes), {})
    read = {
        name: value for name, value in variables.items() if name.startswith(engine.launch.variables)
    }
    if (
        verdict_of(judged.findings) == "no"
        and arguments == launch.arguments
        and variables == site.environment
    ):
        return None, []
    # A line that needs more GPUs is still a mend, so it is judged apart from its file's.
    mended = replace(launch, site=replace(site, environment=read, gpus=None), arguments=arguments)
    again = command_of(mended, engine)
    if verdict_of(judge.judge(mended, again, engine.name).findings) == "no":
        return None, []
    before = [f"{name}={shell_line([value])}" for name, value in read.items()]
    line = " ".join([*before, shell_line([*launch.program, *arguments])])
    if site.gpus and (gpus := gpus_taken(again)) > site.gpus and changes:
        text = f"The mended line takes {gpus:,} GPUs, and the file gives {site.gpus:,}."
        return line, [Finding("mend_takes_more_gpus", "info", text, "Ask for them too.")]
    return line, []


def _within(settings: dict[str, Any], gpus: int) -> Iterator[tuple[str, int]]:
    """A layout on fewer GPUs. It gives up data-parallel ranks first, and tensor ranks last."""
    for name in ("tp", "pp", "dp"):
        size = settings.get(name, 1)
        fitting = max(part for part in range(1, min(size, gpus) + 1) if size % part == 0)
        gpus //= fitting
        if fitting != size:
            yield name, fitting
