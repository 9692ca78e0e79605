"""Turn a launch from a file into an engine's settings. `--from-command` does the same."""

from collections.abc import Iterator

from msgspec.structs import replace

from met.engines.arguments import config_words
from met.engines.launch import Command, read_arguments
from met.engines.rules import Engine
from met.errors import MetError
from met.manifests.read import Source, find_launches
from met.manifests.site import Launch
from met.manifests.values import gaps
from met.workspace import Workspace


def command_of(launch: Launch, engine: Engine) -> Command:
    words = list(launch.arguments)
    config = launch.config
    if config is not None and engine.launch.release and "--config" in words:
        # With the file's values among its flags, a mended line stands alone.
        index = words.index("--config")
        del words[index : index + 2]
        named = words[:1] if words and not words[0].startswith("-") else []
        values = {key: value for key, value in config.items() if key != "model" or not named}
        words, config = [*named, *config_words(values, engine.launch), *words[len(named) :]], None
    unset = {index: names[-1] for index, word in enumerate(words) if (names := gaps(word))}
    environment = {
        name: None if gaps(value) else value
        for name, value in launch.site.environment.items()
        if name.startswith(engine.launch.variables)
    }
    return read_arguments(engine, words, environment, config, unset)


def programs_of(engine: Engine) -> dict[tuple[str, ...], str]:
    """The words that start an engine of a team's own tree."""
    programs = [tuple(program.split()) for program in engine.launch.programs]
    return dict.fromkeys(filter(None, [*programs, engine.launch.command]), engine.name)


def read_line(line: str, workspace: Workspace, chosen: str | None) -> Command:
    """Read `--from-command`, as the engine that was chosen or else as the one that it starts."""
    fix = "give it in quotes, as in 'vllm serve Qwen/Qwen3-8B --tensor-parallel-size 2'"
    launches = next(filter(None, _readings(line, workspace, chosen)), [])
    if len(launches) != 1:
        cause = f"starts {len(launches)} servers" if launches else "does not start the engine"
        raise MetError(cause, field="--from-command", fix=fix)
    launch = launches[0]
    stated = f"{launch.engine}@{launch.version}" if launch.version else launch.engine
    engine = next(workspace.engines(chosen or stated))
    if not is_of(launch, engine):
        raise MetError("does not start the engine", field="--from-command", fix=fix)
    command = command_of(launch, engine)
    for finding in command.findings:
        if finding.code == "bad_flag_value":
            raise MetError(finding.text, field="--from-command", fix=finding.fix or "correct it")
    if not command.checkpoint or gaps(command.checkpoint):
        cause = "names no model right after the engine's command"
        raise MetError(cause, field="--from-command", fix=fix)
    findings = (*launch.site.findings, *command.findings)
    return replace(command, engine=stated if launch.version else engine.name, findings=findings)


def is_of(launch: Launch, engine: Engine) -> bool:
    """Whether an engine takes the arguments of the program that a launch runs."""
    started = " ".join(launch.program)
    known = (" ".join(program) in started for program in programs_of(engine))
    return launch.engine == engine.name.partition("@")[0] or any(known)


def _readings(line: str, workspace: Workspace, chosen: str | None) -> Iterator[list[Launch]]:
    """The usual programs come first, which spares loading every engine."""
    source = Source("--from-command", line, format="line")
    yield find_launches([source]).launches
    for engine in workspace.engines(chosen or "vllm"):
        yield find_launches([source], programs=programs_of(engine)).launches
