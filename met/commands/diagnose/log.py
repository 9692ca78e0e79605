"""Explain a log: its cause of failure, the mended command, and the plan beside its figures."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from string import Template
from typing import Any

from met.commands.check.build import CheckRequest, check_request
from met.commands.check.document import ServerCheck
from met.commands.diagnose.document import DiagnoseDocument, Figures, not_planned
from met.engines.launch import Command, read_arguments, rewrite
from met.engines.load import load_engine, resolve_engine
from met.engines.settings import SETTINGS, parse_setting
from met.errors import MetError
from met.findings import Finding, Level
from met.hardware.device import Device
from met.measurements.log_arguments import HIDDEN, Secrets, logged_flags, words_of
from met.measurements.log_rules import LogRules, load_log_rules
from met.measurements.logs import Sighting, plain_log, read_log
from met.planner.mend import Changes
from met.render.text import size
from met.workspace import Workspace

_QUOTED_CHARACTERS = 400
_OLD_BLOCK_TOKENS = 16  # vLLM counted its cache in blocks of this size before it counted tokens.
_CACHE_SHARE = 0.03  # Assumed: a mend leaves this much of the GPU for the cache.
_WEIGHTS_TOLERANCE, _CACHE_TOLERANCE = 0.05, 0.15


class LogDiagnosis:
    def __init__(self, workspace: Workspace, text: str) -> None:
        text, engines = plain_log(text), load_log_rules(workspace.tree)
        self._workspace, self._log = workspace, read_log(text, engines)
        log, tree = self._log, workspace.tree
        self._rules = rules = engines[log.engine]
        self._secrets = Secrets(text, rules)
        self._facts = {name: self._secrets.hide(value) for name, value in log.facts.items()}
        # A build from a clone with no tags calls itself 0.1.dev, whatever its age.
        version = re.sub(r"^0\.1\.dev.*", "", self._facts.get("version", ""))
        likely = (name for name, mark in rules.releases.items() if re.search(mark, log.text))
        self._is_versioned, version = bool(version), version or next(likely, "")
        self._engine_name, _ = resolve_engine(tree, log.engine or "vllm", version)
        self._engine = load_engine(tree, workspace.registry, self._engine_name)
        self._command, self._withheld = self._logged_command(rules)

    def _logged_command(self, rules: LogRules) -> tuple[Command, tuple[str, ...]]:
        options = self._engine.launch.options
        known = {flag for flags in options.values() for flag in flags}
        flags, withheld = logged_flags(self._log.text, rules, known, self._secrets)
        self._has_arguments = bool(flags)
        named = [flags.pop(flag, None) for flag in ("--model-tag", *options["checkpoint"])]
        checkpoint = str(next(filter(None, named), self._facts.get("checkpoint", "")))
        launch = self._engine.launch
        lead = [launch.command[-1]] if launch.command[-1].startswith("-") else []
        words = [*lead, checkpoint] if checkpoint else []
        return read_arguments(self._engine, [*words, *words_of(flags)]), withheld

    def document(self, device: Device | None) -> DiagnoseDocument:
        log, facts, given = self._log, self._facts, self._command.settings
        stated = _settings_of({name: facts[name] for name in SETTINGS if name in facts})
        named = self._workspace.registry.named(facts.get("device_name", ""))
        device = device or (named[0] if len(named) == 1 else None)
        logged, planned, verdict = _figures(facts), Figures(), None
        findings = [*self._outcome(), *(self._finding(seen, "info") for seen in log.warnings)]
        # Where the log has the arguments, what the engine worked out from them is not a flag.
        unusual = {name: value for name, value in stated.items() if value != SETTINGS[name].default}
        inferred = {} if self._has_arguments else unusual
        cause, changes = log.failure.message.code if log.failure else None, self._stated_mend()
        command = self._line(inferred | changes) if changes else None
        try:
            server = self._checked(self._line(inferred), device)
            figures = {
                name: getattr(server.memory, name, None) for name in Figures.__struct_fields__
            }
            planned, verdict = Figures(**figures), server.verdict
            findings += [*self._beside(server), *_gaps(logged, planned)]
            if command and (again := self._checked(command, device)).verdict == "no":
                command = again.command
            elif not command and not log.started and cause in self._rules.planned:
                command = server.command
        except MetError as error:
            findings.append(not_planned(error, self._secrets.hide))
        if command:
            findings.append(self._command_note())
        return DiagnoseDocument(
            engine=log.engine or None,
            engine_version=facts.get("version"),
            checkpoint=self._command.checkpoint or None,
            device=device.id if device else None,
            started=log.started,
            cause=cause,
            findings=tuple(findings),
            command=command,
            settings=given | stated,
            logged=logged,
            planned=planned,
            planned_verdict=verdict,
        )

    def _checked(self, line: str | None, device: Device | None) -> ServerCheck:
        if not line:
            raise MetError("the log names no model", fix="give the log from its first line")
        if not device:
            raise MetError("the log does not name the GPU", fix="give --device")
        request = CheckRequest((), line, device.id, self._engine_name, {})
        return check_request(request, self._workspace).servers[0]

    def _beside(self, server: ServerCheck) -> Iterator[Finding]:
        """What `met check` says. The log is the fact, so none of this decides anything."""
        log = self._log
        for found in server.findings:
            if found.level == "refused":
                lead = "It started, against the plan" if log.started else "The plan says"
                fix = None if log.started or log.failure else found.fix
                yield Finding("plan_refuses", "info", f"{lead}: {found.text}", fix, found.setting)
            elif found.level == "unknown" or found.code == "checkpoint_by_name":
                yield Finding(found.code, "info", found.text, found.fix, found.setting)
        if not self._is_versioned and server.memory:
            text = f"The log gives no version, so the plan follows {self._engine_name}."
            yield Finding("version_assumed", "assumed", text)

    def _outcome(self) -> Iterator[Finding]:
        log = self._log
        if log.failure:
            yield self._finding(log.failure, "info" if log.started else "refused")
        elif log.started is None:
            where = f" {log.stage.name}" if log.stage else ""
            text = f"The log stops{where}, with no error and no sign that the server became ready."
            fix = "Give the rest of the log. If there is none, check whether the host killed it."
            yield Finding("log_incomplete", "unknown", text, fix)
        if log.starts > 1:
            text = f"The log holds {log.starts} starts. This is the last that has an outcome."
            yield Finding("several_starts", "info", text)

    def _words(self, seen: Sighting) -> dict[str, str]:
        """What each `$name` in a message stands for."""
        stage, words = self._log.stage, {name: self._engine.launch.flag(name) for name in SETTINGS}
        words["during"] = f" {stage.name}" if stage else ""
        lower = f"Lower {words['gpu_memory_utilization']}, or use more GPUs if the weights fill it."
        words["memory_fix"] = stage.memory_fix if stage else lower
        free, total = (_number(seen.groups.get(name, "")) for name in ("free", "total"))
        if free and total:
            words["free_share"] = str(max(int(free / total * 100) - 1, 1) / 100)
        if 0 < (least := _number(seen.groups.get("least_share", "")) or 0) < 1 - 2 * _CACHE_SHARE:
            words["roomy_share"] = f"{least + _CACHE_SHARE:.2f}"
        return words | {name: self._secrets.hide(text) for name, text in seen.groups.items()}

    def _finding(self, seen: Sighting, level: Level) -> Finding:
        message, words = seen.message, self._words(seen)
        text, fix = (Template(part).safe_substitute(words) for part in (message.text, message.fix))
        text = re.sub(r"(?<![\w.])\d{5,15}\b", lambda count: f"{int(count[0]):,}", text)
        if message.quote:
            text += f" The log says: {self._secrets.hide(seen.words)[:_QUOTED_CHARACTERS]}"
        return Finding(message.code, level, text, fix, next(iter(message.mend), None))

    def _stated_mend(self) -> Changes:
        """The changes that follow from the engine's own message. None drops a flag."""
        if not (failure := self._log.failure):
            return {}
        words, wanted = self._words(failure), failure.message.mend
        texts = {name: Template(text).safe_substitute(words) for name, text in wanted.items()}
        dropped = (name for name in texts if not texts[name] and name in self._command.settings)
        return _settings_of(texts) | dict.fromkeys(dropped)

    def _line(self, changes: Changes) -> str | None:
        checkpoint, program = self._command.checkpoint, self._engine.launch.command
        if not (checkpoint and self._log.engine) or HIDDEN in checkpoint:
            return None
        arguments = rewrite(self._engine, self._command, changes)
        repeated = arguments[:1] == list(program[-1:])  # SGLang's program ends in --model-path.
        return shlex.join([*program, *arguments[repeated:]])

    def _command_note(self) -> Finding:
        text = "The command is rebuilt from the log. Keep your environment and any flag it lacks."
        if self._withheld:
            text += f" Add these again, as their values are left out: {', '.join(self._withheld)}."
        return Finding("command_rebuilt", "assumed", text)


def _settings_of(texts: dict[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, text in texts.items():
        with suppress(ValueError, KeyError):
            values |= {name: parse_setting(name, text)} if text else {}
    return values


def _number(text: str) -> float | None:
    """A logged figure, or the sum of several. Decimals add up alike on every Python."""
    parts = text.replace(",", "").split("+")
    is_number = all(re.fullmatch(r"-?\d{1,15}(\.\d{1,15})?", part) for part in parts)
    return float(sum(map(Decimal, parts))) if is_number else None


def _figures(facts: dict[str, str]) -> Figures:
    figures: dict[str, Any] = {}
    if blocks := _number(facts.get("kv_cache_blocks", "")):
        figures["kv_cache_tokens"] = int(blocks) * _OLD_BLOCK_TOKENS
    for name in Figures.__struct_fields__:
        if (value := _number(facts.get(name.replace("_bytes", "_gib"), ""))) is not None:
            scaled = value * 2**30 if name.endswith("_bytes") else value
            figures[name] = value if name == "max_concurrency" else round(scaled)
    return Figures(**figures)


def _gaps(logged: Figures, planned: Figures) -> Iterator[Finding]:
    weights = (logged.weights_bytes or 0) + (logged.draft_weights_bytes or 0)
    parts = (
        ("weights", weights, planned.weights_bytes, _WEIGHTS_TOLERANCE),
        ("cache", logged.kv_cache_bytes, planned.kv_cache_bytes, _CACHE_TOLERANCE),
    )
    for part, actual, expected, tolerance in parts:
        if actual and expected and abs(expected - actual) > tolerance * abs(actual):
            text = f"The log has {size(actual)} of {part}, and the plan {size(expected)}."
            fix = "Check --device and the checkpoint, and whether another process shares the GPU."
            yield Finding(f"{part}_gap", "info", text, fix)
