"""Explain a log: its cause of failure, the mended command, and the plan beside its figures."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from string import Template
from typing import Any

from msgspec.structs import replace

from met.checkpoint.pins import find_pin, is_id, pinned
from met.commands.diagnose.document import DiagnoseDocument, Figures, not_planned
from met.commands.plan.parts import memory_of
from met.engines.launch import Command, read_arguments, rewrite
from met.engines.load import load_engine, resolve_engine
from met.engines.rules import Engine
from met.engines.settings import SETTINGS, Settings, parse_setting
from met.errors import MetError
from met.findings import Finding, Level, verdict_of
from met.hardware.device import Device
from met.measurements.log_arguments import HIDDEN, Secrets, logged_flags, words_of
from met.measurements.log_rules import LogRules, load_log_rules
from met.measurements.logs import Log, Sighting, plain_log, read_log
from met.planner.mend import Changes, assess, mend
from met.planner.planner import Planner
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
        self._secrets = Secrets(text, engines[log.engine])
        self._facts = {name: self._secrets.hide(value) for name, value in log.facts.items()}
        version = self._facts.get("version")
        self._engine_name, self._assumed = resolve_engine(tree, log.engine or "vllm", version)
        self._engine = load_engine(tree, workspace.registry, self._engine_name)
        self._command, self._withheld = self._logged_command(engines[log.engine])

    def _logged_command(self, rules: LogRules) -> tuple[Command, tuple[str, ...]]:
        options = self._engine.launch.options
        known = {flag for flags in options.values() for flag in flags}
        flags, withheld = logged_flags(self._log.text, rules, known, self._secrets)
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
        inferred = {} if given else {n: v for n, v in stated.items() if v != SETTINGS[n].default}
        changes = self._stated_mend()
        try:
            settings = Settings(**given | inferred, engine=self._engine_name)
            planner = self._planner(device, settings, findings)
            planned, foreseen = _plan(planner, settings)
            verdict = verdict_of([*foreseen, *self._command.findings])
            findings += [*_disagreements(log, logged, planned, foreseen), *self._assumed]
            # An engine that got as far as sizing its cache has passed what the plan can check.
            if log.started is False and (changes or not logged.kv_cache_tokens):
                changes |= mend(planner, _changed(settings, changes)) or {}
        except MetError as error:
            findings.append(not_planned(error, self._secrets.hide))
        if command := self._mended(inferred, changes):
            findings.append(self._command_note())
        return DiagnoseDocument(
            engine=log.engine or None,
            engine_version=facts.get("version"),
            checkpoint=self._command.checkpoint or None,
            device=device.id if device else None,
            started=log.started,
            cause=log.failure.message.code if log.failure else None,
            findings=tuple(findings),
            command=command,
            settings=given | stated,
            logged=logged,
            planned=planned,
            planned_verdict=verdict,
        )

    def _planner(self, device: Device | None, settings: Settings, notes: list[Finding]) -> Planner:
        workspace, logged = self._workspace, self._command.checkpoint
        if not logged or not self._log.engine:
            raise MetError("the log names no model", fix="give the log from its first line")
        if not device:
            raise MetError("the log does not name the GPU", fix="give --device")
        if (name := _known_as(workspace, logged)) != logged:
            text = f"The folder {logged} is taken to hold {name}."
            notes.append(Finding("checkpoint_assumed", "assumed", text))
        revision = None if find_pin(workspace.tree, name) else self._command.revision
        model = workspace.model(name, settings, revision)
        return workspace.planner(model, device, settings.engine)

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

    def _mended(self, stated: Changes, changes: Changes) -> str | None:
        checkpoint = self._command.checkpoint
        if not (changes and checkpoint and self._log.engine) or HIDDEN in checkpoint:
            return None
        with suppress(MetError):
            return _line(self._engine, rewrite(self._engine, self._command, stated | changes))
        return None

    def _command_note(self) -> Finding:
        text = "The command is rebuilt from the log. Keep your environment and any flag it lacks."
        if self._withheld:
            text += f" Add these again, as their values are left out: {', '.join(self._withheld)}."
        return Finding("command_rebuilt", "assumed", text)


def _line(engine: Engine, arguments: list[str]) -> str:
    program = engine.launch.command
    repeated = arguments[:1] == list(program[-1:])
    return shlex.join([*program, *arguments[repeated:]])


def _changed(settings: Settings, changes: Changes) -> Settings:
    values = {name: SETTINGS[name].default if new is None else new for name, new in changes.items()}
    return replace(settings, **values)


def _known_as(workspace: Workspace, checkpoint: str) -> str:
    """The repository that a folder on the server is named after, if exactly one is."""
    if cached := re.search(r"/models--([\w.-]+?)--([\w.-]+)", checkpoint):
        return "/".join(cached.groups())
    if is_id(checkpoint) or os.path.exists(checkpoint):  # noqa: PTH110 (Path's raises on long names)
        return checkpoint
    folders = workspace.checkpoints.iterdir() if workspace.checkpoints else ()
    names = {*pinned(workspace.tree), *(folder.name.replace("--", "/") for folder in folders)}
    last = checkpoint.rstrip("/").replace("--", "/").rpartition("/")[2]
    alike = [name for name in names if name.rpartition("/")[2] == last]
    return alike[0] if len(alike) == 1 else checkpoint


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


def _plan(planner: Planner, settings: Settings) -> tuple[Figures, tuple[Finding, ...]]:
    found = assess(planner, settings)
    if not found.deployment:
        return Figures(), found.findings
    memory = memory_of(planner, found.deployment, fits=found.deployment.memory.fits)
    figures = {name: getattr(memory, name, None) for name in Figures.__struct_fields__}
    return Figures(**figures | {"state_blocks": found.deployment.seqs_cap}), found.findings


def _disagreements(
    log: Log, logged: Figures, planned: Figures, foreseen: tuple[Finding, ...]
) -> Iterator[Finding]:
    """Where the plan and the log differ. The log is the fact, so none of these is a refusal."""
    for refusal in (finding for finding in foreseen if finding.level == "refused"):
        lead = "The server started, against the plan" if log.started else "The plan says"
        fix = None if log.started else refusal.fix
        yield Finding("plan_refuses", "info", f"{lead}: {refusal.text}", fix, refusal.setting)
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
