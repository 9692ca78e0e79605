"""Read a launch line as settings, by the same rows that write one."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from met.engines.arguments import Given, Parser, config_words
from met.engines.options import CHECKPOINT_KEYS, gathered, spellings_of
from met.engines.releases import Option
from met.engines.rules import Engine
from met.engines.settings import SETTINGS, Settings, parse_setting
from met.errors import MetError
from met.findings import Finding, not_modelled, variable_unset

_TRUTHS = {"1": "true", "0": "false"}


class Command(Struct, frozen=True, kw_only=True):
    engine: str
    checkpoint: str
    revision: str | None
    settings: dict[str, Any]
    findings: tuple[Finding, ...]  # These give names alone, since a value may be a secret.
    copies: int = 1  # SGLang's whole replicas in one launch. The settings are those of one.
    arguments: tuple[str, ...] = ()
    flags: dict[str, Given] = {}
    respelt: dict[int, list[str]] = {}  # By index, what would mend an argument that is refused.
    spellings: dict[str, str] = {}  # The flag, key or variable that gave each setting.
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
    launch, parser = engine.launch, Parser(engine.launch)
    # Both engines that turn a file into flags look for the bare word, and miss `--config=FILE`.
    expands = bool(launch.release) and not set(launch.config).isdisjoint(arguments)
    if config and expands:
        parser.parse(config_words(config, launch), {}, placed=False)
    parser.parse(arguments, unset)
    reader = _Reader(engine, parser.findings)
    for name, value in environment.items():
        reader.read_variable(name, value)
    flags = dict(parser.given)
    positional = flags.pop("", None)
    for flag, given in flags.items():
        if flag not in launch.config:
            reader.read(flag, given.value, given)
        elif config is None and (expands or not launch.release):
            text = f"met cannot read the file that {flag} names, which may hold any setting."
            fix = "Keep it beside the launch, or give its values as flags."
            reader.findings.append(Finding("config_unread", "unknown", text, fix))
        elif not launch.release:
            reader.read(launch.config[0], dict(config or {}), given)
        elif not expands:
            text = f"{engine.name} ignores a file that is joined to {flag} by `=`."
            reader.findings.append(Finding("config_ignored", "assumed", text, "Use a space."))
    if positional and not reader.places.get("checkpoint"):
        reader.values["checkpoint"] = positional.value
        reader.places["checkpoint"] = positional.places
    elif positional and positional.unset:
        reader.read(f"${positional.unset}", positional.value, positional)
    elif positional:
        reader.findings.append(launch.refusal("stray_argument", "two checkpoints are named"))
    reader.finish(flags)
    return Command(
        engine=engine.name,
        checkpoint=reader.values.pop("checkpoint", ""),
        revision=reader.values.pop("revision", None),
        settings=reader.values,
        findings=tuple(reader.findings),
        copies=reader.copies,
        arguments=tuple(arguments),
        flags=flags,
        respelt=parser.respelt,
        spellings=reader.spellings,
        places=reader.places,
    )


class _Reader:
    """Sorts each flag, key and variable into a setting, a harmless part, or a doubt."""

    def __init__(self, engine: Engine, findings: list[Finding]) -> None:
        self.engine, self.launch, self.findings = engine.name, engine.launch, findings
        self.values: dict[str, Any] = {}
        self.spellings: dict[str, str] = {}
        self.places: dict[str, tuple[int, ...]] = {}
        self.ignored: list[str] = []
        self.copies = 1
        options, harmless = self.launch.options, self.launch.harmless
        self._settings = {spelling: name for name in options for spelling in options[name]}
        groups = harmless.values() if isinstance(harmless, dict) else harmless
        self._harmless = " ".join(groups).split()

    def read_variable(self, name: str, value: str | None) -> None:
        release = self.launch.release
        if not name.startswith(self.launch.variables):
            self.ignored.append(name)
        elif release and not self.launch.is_fork and not release.has(name):
            text = f"{release.name} does not read {name}, so it has no effect."
            self.findings.append(Finding("variable_unknown", "info", text, "Remove it."))
        else:
            self.read(name, value, Given(value, unset=name if value is None else ""))

    def read(self, spelling: str, value: Any, given: Given) -> None:
        text = "" if given.unset else _text(value)
        # A variable's 1 and a flag's true are one value.
        texts = {text.lower(), _TRUTHS.get(text.lower(), text.lower())}
        forms = {f"{spelling}={one}" for one in texts} | ({spelling} if value is True else set())
        meant = next((one for words, one in self.launch.means.items() if words in forms), {})
        name = self._settings.get(spelling)
        is_none = value is None and not given.unset
        if is_none or spelling in spellings_of(self.launch.attention_dp):
            return
        if not (name or meant) and any(_matches(one, spelling, forms) for one in self._harmless):
            self.ignored.append(spelling)
        elif given.unset:
            self.findings.append(variable_unset(given.unset, name))
        elif name or meant:
            for implied in [one for one in meant if one not in self.values]:
                self._set(implied, spelling, meant[implied], given)
            if name:
                self._set(name, spelling, value, given)
        elif value and isinstance(value, dict):
            for key, inner in value.items():
                self.read(f"{spelling}.{key}", inner, given)
        elif self._default(spelling) not in texts:
            self.findings.append(not_modelled(spelling, self.engine))

    def _default(self, spelling: str) -> str | None:
        release = self.launch.release
        default = self.launch.declared().get(spelling, Option()).default
        default = default or (release.table("variables").get(spelling) if release else None)
        return default.lower() if default else None

    def _set(self, name: str, spelling: str, value: Any, given: Given) -> None:
        # A list of graph sizes gives its largest.
        texts = [_text(one) for one in value] if isinstance(value, list) else [_text(value)]
        try:
            self.values[name] = max(self._ours(name, text) for text in texts)
            if spelling in self.launch.counts_one_more:
                self.values[name] -= 1
            if name in SETTINGS:
                Settings(**{name: self.values[name]})
        except (ValueError, MetError):
            self.values.pop(name, None)
            self.findings.append(not_modelled(f"this value of {spelling}", self.engine, name))
            return
        self.spellings[name], self.places[name] = spelling, given.places

    def _ours(self, name: str, text: str) -> Any:
        if name in CHECKPOINT_KEYS:
            return text
        if name == "expert_parallel" and self.launch.attention_dp:
            return parse_setting("tp", text) > 1
        names = self.launch.values.get(name, {}) if text != "auto" else {}
        meanings = (ours for ours, theirs in names.items() if text in spellings_of(theirs))
        return parse_setting(name, next(meanings, text))

    def finish(self, flags: dict[str, Given]) -> None:
        launch = self.launch
        self.values.setdefault("trust_remote_code", False)
        if launch.attention_dp:
            self._split_attention(flags)
        present = {flag for flag, given in flags.items() if given.value not in (False, None)}
        for conflict in launch.conflicts.values():
            if present.issuperset(conflict.given) and present.isdisjoint(conflict.without):
                self.findings.append(launch.refusal("flags_conflict", conflict.why, conflict.fix))
        for flag, (needed, plugin) in launch.open_choices.items():
            if {flag, needed} <= present and plugin not in present and not flags[flag].unset:
                strict = replace(launch, open_choices={})
                self.findings += filter(None, [strict.objection(flag, flags[flag].value)])
        if self.ignored:
            text = f"These parts of the command were ignored: {', '.join(self.ignored)}."
            self.findings.append(Finding("flags_ignored", "info", text))

    def _split_attention(self, flags: dict[str, Given]) -> None:
        """Turn sizes that count every GPU into those of one data-parallel rank."""
        values, launch = self.values, self.launch
        gpus, stated = values.get("tp", 1), values.pop("dp", None)
        splitters = [flags[flag] for flag in spellings_of(launch.attention_dp) if flag in flags]
        splits = next((given.value for given in splitters if not given.unset), False)
        if splits in (False, "1"):
            self.copies = stated or 1
            return
        by_switch = stated or (1 if launch.options.get("dp") else gpus)
        ranks = by_switch if splits is True else int(splits)
        if ranks < 1 or gpus % ranks or (splits is not True and (stated or 1) > 1):
            cause = f"attention cannot be split over {ranks} data-parallel ranks of {gpus} GPUs"
            fix = f"Make {launch.flag('tp')} a multiple of the ranks, and ask for no other copies."
            self.findings.append(launch.refusal("ranks_do_not_split", cause, fix))
            return
        values["dp"] = ranks
        for name in values.keys() & {"tp", *launch.shared_by_ranks}:
            values[name] = max(values[name] // ranks, 1)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _matches(pattern: str, name: str, forms: set[str]) -> bool:
    """A pattern is `name=value`, or a name in which one `*` stands for any text."""
    head, star, tail = pattern.partition("*")
    return name.startswith(head) and name.endswith(tail) if star else pattern in (name, *forms)


def rewrite(engine: Engine, command: Command, changes: Mapping[str, Any]) -> list[str]:
    """The user's own arguments with some settings changed. None drops a setting's flag.

    A setting that the engine takes from a variable is left to `changed_variables`.
    """
    words = {index: [word] for index, word in enumerate(command.arguments)}
    for flag, value in _edits(engine, command, changes).items():
        if flag.startswith("-"):
            places = command.flags[flag].places if flag in command.flags else ()
            first = min(places, default=len(words))
            words |= {index: [] for index in places}
            words[first] = engine.launch.words(flag, value) if value not in (None, {}) else []
    return [word for index in sorted(words) for word in words[index]]


def changed_variables(engine: Engine, command: Command, changes: Mapping[str, Any]) -> list[str]:
    """The `NAME=VALUE` words that go before the program of a rewritten line."""
    edits = _edits(engine, command, changes).items()
    names = [(name, value) for name, value in edits if not name.startswith("-")]
    return [word for name, value in names for word in engine.launch.words(name, value or False)]


def _edits(engine: Engine, command: Command, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The new value of each flag or variable that changes. None removes it."""
    merged = {name: one for name, one in {**command.settings, **changes}.items() if one is not None}
    old, new = engine.launch.spell(command.settings), engine.launch.spell(merged)
    spellings = {one: new.get(one) for one in old | new if old.get(one) != new.get(one)}
    # The user may have spelt a changed setting in another way than met does.
    others = (command.spellings[name] for name in changes if name in command.spellings)
    spellings = {one: None for one in others if one not in new} | spellings
    before = {flag: given.value for flag, given in command.flags.items()}
    return gathered(spellings, before)
