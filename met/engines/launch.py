"""Read a launch line as settings, by the same rows that write one."""

import re
import shlex
from argparse import SUPPRESS, ArgumentError, ArgumentParser
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from msgspec import Struct

from met.engines.options import CHECKPOINT_KEYS, Launch
from met.engines.rules import Engine
from met.engines.settings import SETTINGS, Settings, parse_setting
from met.errors import MetError
from met.findings import Finding

MAX_COMMAND_CHARACTERS = 65_536
_ENDS_COMMAND = ("&&", "|", ";", "&", ">", "2>&1")


class Command(Struct, frozen=True, kw_only=True):
    engine: str
    checkpoint: str
    revision: str | None
    settings: dict[str, Any]
    findings: tuple[Finding, ...]  # These give names alone, since a value may be a secret.
    arguments: tuple[str, ...] = ()
    places: dict[str, tuple[int, ...]] = {}  # The indices of the arguments that gave a setting.


def read_arguments(
    engine: Engine,
    arguments: Sequence[str],
    environment: Mapping[str, str | None] = {},
    config: Mapping[str, Any] | None = None,
    unset: Mapping[int, str] = {},
) -> Command:
    """Read the words after the engine's program. `checkpoint` is "" if they name none.

    `config` holds the values of the `--config` file. `unset` names, by the index of an argument,
    a variable in it whose value is not known, and None marks such a value in `environment`.
    """
    words = [f"--{key}={value}" for key, value in (config or {}).items()]
    try:
        values, unread = _read_arguments([*arguments[:1], *words, *arguments[1:]], engine.launch)
        findings = tuple(_unread_findings([*environment, *unread], engine))
    except MetError as error:
        values, findings = {}, (Finding("bad_flag_value", "refused", error.cause),)
    return Command(
        engine=engine.name,
        checkpoint=values.pop("checkpoint", ""),
        revision=values.pop("revision", None),
        settings=values,
        findings=findings,
        arguments=tuple(arguments),
    )


def rewrite(engine: Engine, command: Command, changes: Mapping[str, Any]) -> list[str]:
    """The user's own arguments with some settings changed. None drops a setting's flag."""
    merged = {name: one for name, one in {**command.settings, **changes}.items() if one is not None}
    line = engine.launch.line(command.checkpoint, Settings(**merged), command.revision)
    return shlex.split(line)[len(engine.launch.command) :]


def read_command(line: str, engines: Iterable[Engine]) -> Command:
    """Read the line as the first of `engines` whose program it runs."""
    words = _words(line)
    for engine in engines:
        if start := first_argument(words, engine.launch):
            break
    else:
        raise _error("does not start the engine")
    arguments = list(takewhile(lambda word: word not in _ENDS_COMMAND, words[start:]))
    values, unread = _read_arguments(arguments, engine.launch)
    if not values.get("checkpoint"):
        raise _error("names no model right after the engine's command")
    variables = [found[1] for word in words[:start] if (found := re.match(r"(\w+)=", word))]
    return Command(
        engine=engine.name,
        checkpoint=values.pop("checkpoint"),
        revision=values.pop("revision", None),
        settings=values,
        findings=tuple(_unread_findings(dict.fromkeys(variables + unread), engine)),
    )


def _words(line: str) -> list[str]:
    if len(line) > MAX_COMMAND_CHARACTERS:
        raise _error(f"is longer than {MAX_COMMAND_CHARACTERS:,} characters")
    try:
        return shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", line))
    except ValueError as error:
        raise _error(f"cannot be split into words ({error})") from None


def first_argument(words: list[str], launch: Launch) -> int:
    """Where the engine's own arguments begin, after any wrapper; 0 if it is not started."""
    names = [word.rpartition("/")[2] for word in words]
    programs = [program.split() for program in launch.programs] + [list(launch.command)]
    for index in range(len(names)):
        for program in filter(None, programs):
            if names[index : index + len(program)] == program:
                return index + len(program)
    return 0


def _read_arguments(arguments: list[str], launch: Launch) -> tuple[dict[str, Any], list[str]]:
    """The values that the engine's options give, and the flags that are in no row."""
    parser = ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=SUPPRESS
    )
    if launch.attention_dp:
        parser.add_argument(_dashed(launch.attention_dp), dest="attention_dp", action="store_true")
    for name, spellings in launch.options.items():
        flags = list(dict.fromkeys(map(_dashed, spellings)))
        sized = name == "expert_parallel" and launch.attention_dp
        if flags and name in SETTINGS and SETTINGS[name].kind is bool and not sized:
            parser.add_argument(*flags, dest=name, action="store_const", const="true")
            negated = f"--no-{flags[0].lstrip('-')}"
            parser.add_argument(negated, dest=name, action="store_const", const="false")
        elif flags:
            parser.add_argument(*flags, dest=name)
    try:
        read, rest = parser.parse_known_args([_dashed(word) for word in arguments])
    except ArgumentError as error:
        raise _error(f"{error.argument_name} {error.message}") from None
    texts = vars(read)
    unread = [word.partition("=")[0] for word in rest if re.match("--?[A-Za-z]", word)]
    if arguments and not arguments[0].startswith("-"):
        texts.setdefault("checkpoint", arguments[0])
    if texts.get("max_model_len") in ("auto", "-1"):
        del texts["max_model_len"]
        unread.append(launch.flag("max_model_len"))
    splits_attention = texts.pop("attention_dp", False)
    values = {name: _value(name, text, launch) for name, text in texts.items()}
    if splits_attention:
        _split_attention(values, launch)
    elif launch.attention_dp and values.pop("dp", 1) > 1:
        unread.append(launch.flag("dp"))  # These are whole replicas, which a plan does not show.
    return values, unread


def _dashed(word: str) -> str:
    """The engines take `_` for `-` in a flag's name."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _value(name: str, text: str, launch: Launch) -> Any:
    if name in CHECKPOINT_KEYS:
        return text
    ours = {theirs: ours for ours, theirs in launch.values.get(name, {}).items()}
    try:
        if name == "expert_parallel" and launch.attention_dp:
            return parse_setting("tp", text) > 1
        return parse_setting(name, text if text == "auto" else ours.get(text, text))
    except ValueError as error:
        raise _error(f"in {launch.flag(name)}, {error}") from None


def _split_attention(values: dict[str, Any], launch: Launch) -> None:
    """Turn sizes that count every GPU into those of one data-parallel rank."""
    gpus = values.get("tp", 1)
    ranks = values.setdefault("dp", 1 if launch.options.get("dp") else gpus)
    if not ranks or gpus % ranks:
        raise _error(f"cannot split {gpus} GPUs into {ranks} data-parallel ranks")
    for name in values.keys() & {"tp", *launch.shared_by_ranks}:
        values[name] //= ranks


def _unread_findings(names: Iterable[str], engine: Engine) -> Iterator[Finding]:
    harmless, ignored = set(map(_dashed, engine.launch.harmless)), []
    for name in names:
        is_read = name.startswith(("-", *engine.launch.variables))
        if is_read and name.replace("--no-", "--", 1) not in harmless:
            text = f"met does not model {name}, which may change whether {engine.name} starts."
            yield Finding("flag_not_modelled", "unknown", text, "Check the launch on a GPU.")
        else:
            ignored.append(name)
    if ignored:
        text = f"These parts of the command were ignored: {', '.join(ignored)}."
        yield Finding("flags_ignored", "info", text)


def _error(cause: str) -> MetError:
    fix = "give it in quotes, as in 'vllm serve Qwen/Qwen3-8B --tensor-parallel-size 2'"
    return MetError(cause, field="--from-command", fix=fix)
