"""Judge each launch that a deployment holds, and mend those that will not start."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct, structs
from msgspec.structs import replace

from met.commands.check.document import DeploymentsDocument, PlacedFinding, ServerCheck
from met.commands.check.resources import devices_of, gpu_findings, locate, unset_finding
from met.commands.launch_lines import command_of, is_of, programs_of
from met.commands.plan.document import Memory
from met.commands.plan.parts import memory_of
from met.engines.launch import Command, rewrite
from met.engines.load import resolve_engine
from met.engines.settings import Settings
from met.errors import MetError
from met.findings import Finding, gravest_first, verdict_of
from met.manifests.read import Source, find_launches, sources_at
from met.manifests.site import Launch
from met.manifests.values import assignments, gaps, shell_line, shown
from met.planner.checks import runs_and_fits
from met.planner.mend import Changes, assess, mend
from met.planner.planner import Planner
from met.workspace import Subject, Workspace

# With one of these, the settings are not all known, and a plan would be of another server.
_INCOMPLETE = ("variable_unset", "config_unread", "no_checkpoint")
# These refusals hold on every GPU, so any one can stand in to find them when none is named.
_ON_ANY_DEVICE, _STAND_IN = ("layout_refused", "context_beyond_model"), "h200-sxm"
_RANKS = {"no": 0, "unknown": 1, "yes": 2}


class _Judgement(Struct, frozen=True):
    findings: tuple[Finding, ...]
    device: str | None = None
    memory: Memory | None = None
    planner: Planner | None = None


class CheckRequest(Struct, frozen=True):
    paths: tuple[str, ...]
    command: str | None
    device: str | None
    engine: str | None
    env: dict[str, str]


def check_request(request: CheckRequest, workspace: Workspace) -> DeploymentsDocument:
    if not request.paths and request.command is None:
        raise MetError("there is nothing to check", fix="name a file or folder, or give a command")
    checker = _Checker(workspace, request.device, request.engine)
    sources = (
        [] if request.command is None else [Source("--command", request.command, format="line")]
    )
    sources += {one.name: one for path in request.paths for one in sources_at(Path(path))}.values()
    programs = programs_of(checker.engine(request.engine)) if request.engine else {}
    found = find_launches(sources, request.env, programs)
    if not found.launches:
        fix = "give a file or a line that runs `vllm serve`, SGLang or `trtllm-serve`"
        if found.unread:
            raise found.unread[0]
        if len(sources) == 1 and sources[0].is_named:
            raise MetError("starts no model server", file=sources[0].name, line=1, fix=fix)
        raise MetError("none of these files starts a model server", fix=fix)
    texts = {source.name: source.text for source in sources}
    servers = tuple(checker.check(launch, texts[launch.site.file]) for launch in found.launches)
    unread = tuple(
        PlacedFinding(
            "file_unread",
            "unknown",
            f"This file may hold a server, but it {error.cause}.",
            _sentence(error.fix),
            file=str(error.file),
            line=error.line,
        )
        for error in found.unread
    )
    findings = (*unread, *(finding for server in servers for finding in server.findings))
    return DeploymentsDocument(verdict_of(findings), servers, unread)


class _Checker:
    def __init__(self, workspace: Workspace, device: str | None, engine: str | None) -> None:
        self.workspace, self.chosen = workspace, engine
        self.device = device and workspace.registry.device(device)
        self.device_name = device
        # A folder's servers share most of their engines, checkpoints and settings.
        self.engine = cache(lambda name: next(workspace.engines(name)))
        self.resolve = cache(lambda name, version: resolve_engine(workspace.tree, name, version))
        self.plan, self.fault = cache(self._plan), cache(self._load_fault)

    def check(self, launch: Launch, text: str) -> ServerCheck:
        name, found = self._engine_for(launch)
        engine, site = self.engine(name), launch.site
        command = command_of(launch, engine)
        judged = self._judge(launch, command, name)
        findings = gravest_first((*site.findings, *judged.findings, *found))
        verdict = verdict_of(findings)
        stated = {
            key: value for key, value in command.settings.items() if key in command.places or value
        }
        about = " ".join(one.text for one in findings if one.code == "variable_unset")
        names = gaps(site.image, *command.arguments) + list(site.environment)
        return ServerCheck(
            file=site.file,
            line=site.line,
            checkpoint=shown(command.checkpoint) or None,
            engine=name.partition("@")[0],
            engine_version=launch.version,
            device=judged.device,
            gpus=site.gpus,
            replicas=site.replicas,
            settings=stated
            | ({"dp": getattr(command, "copies", 1)} if getattr(command, "copies", 1) > 1 else {}),
            unresolved=tuple(dict.fromkeys(one for one in names if f"${one} " in about)),
            verdict=verdict,
            findings=tuple(_placed(finding, launch, command, text) for finding in findings),
            memory=judged.memory,
            command=self._mended(launch, command, name) if verdict == "no" else None,
        )

    def _engine_for(self, launch: Launch) -> tuple[str, tuple[Finding, ...]]:
        """`--engine` leaves the servers of other engines alone, and a bare name keeps a version."""
        if self.chosen and self.chosen != launch.engine and is_of(launch, self.engine(self.chosen)):
            return self.chosen, ()
        if "@" in launch.engine:
            return launch.engine, ()
        name, findings = self.resolve(launch.engine, launch.version)
        unset = [] if launch.version else gaps(launch.site.image)
        return name, (*findings, *map(unset_finding, unset))

    def _judge(self, launch: Launch, command: Command, engine: str) -> _Judgement:
        registry, findings = self.workspace.registry, list(command.findings)
        devices, doubts = (
            ([self.device_name], []) if self.device_name else devices_of(launch, registry)
        )
        first = registry.device(devices[0]).id if devices and not self.device else None
        first = self.device.id if self.device else first
        findings += map(unset_finding, gaps(command.checkpoint)[-1:])
        if not command.checkpoint and verdict_of(findings) != "no":
            text, fix = "The launch names no checkpoint.", "Name the model that it serves."
            findings.append(Finding("no_checkpoint", "unknown", text, fix))
        if not command.checkpoint or any(one.code in _INCOMPLETE for one in findings):
            return _Judgement((*findings, *doubts), first)
        settings = Settings().joined({"engine": engine, **command.settings}, "the launch")
        gpus = settings.tp * settings.pp * settings.dp * getattr(command, "copies", 1)
        findings += gpu_findings(launch, gpus, settings.dp)
        checkpoint, guesses = locate(command.checkpoint, launch, self.workspace)
        revision = command.revision
        if revision and self.fault(checkpoint, revision):
            text = "The revision could not be read, so the checkpoint that met has stands for it."
            revision, guesses = None, [*guesses, Finding("revision_unread", "assumed", text)]
        if fault := self.fault(checkpoint, revision):
            return _Judgement((*findings, *doubts, fault), first)
        subject = Subject(self.workspace, checkpoint, settings, revision)
        if not devices:
            anywhere = self.plan(subject, _STAND_IN).findings
            refusals = [one for one in anywhere if one.code in _ON_ANY_DEVICE]
            return _Judgement((*findings, *refusals, *doubts, *guesses))
        judgements = (self.plan(subject, device) for device in devices)
        worst = min(judgements, key=lambda one: _RANKS[verdict_of(one.findings)])
        return replace(worst, findings=(*findings, *worst.findings, *guesses))

    def _load_fault(self, checkpoint: str, revision: str | None) -> Finding | None:
        try:
            self.workspace.model(checkpoint, Settings(), revision)
        except MetError as error:
            text = f"met cannot read the checkpoint {checkpoint}: {error.cause}."
            fix = _sentence(error.fix)
            if (checkpoint.startswith(("/", ".", "~")) and not error.file) or "://" in checkpoint:
                fix = "Give --checkpoints a folder that holds its config.json under that same name."
            return Finding("checkpoint_unread", "unknown", text, fix, "checkpoint")
        return None

    def _plan(self, subject: Subject, device: str) -> _Judgement:
        named = (self.device or self.workspace.registry.device(device)).id
        try:
            planner = subject.planner(device)
            found = assess(planner, subject.settings)
        except MetError as error:
            text = f"met cannot plan this server: {error.cause}."
            return _Judgement(
                (Finding("not_planned", "unknown", text, _sentence(error.fix)),), named
            )
        _, fits = runs_and_fits(found.findings)
        memory = memory_of(planner, found.deployment, fits=fits) if found.deployment else None
        return _Judgement(found.findings, named, memory, planner)

    def _mended(self, launch: Launch, command: Command, name: str) -> str | None:
        """The user's line with the least change that passes this same check, if there is one."""
        engine = self.engine(name)
        respelt = getattr(command, "respelt", {})
        words = [
            new
            for index, word in enumerate(command.arguments)
            for new in respelt.get(index, [word])
        ]
        launch = replace(launch, arguments=tuple(words))
        command = command_of(launch, engine)
        judged = self._judge(launch, command, name)
        changes: Changes = {}
        if any(one.code == "too_few_gpus" for one in judged.findings) and launch.site.nodes == 1:
            changes = _within(command.settings, launch.site.gpus or 1)
        if judged.planner:
            settings = Settings(engine=name, **command.settings | changes)
            changes |= mend(judged.planner, settings) or {}
        variables = launch.site.environment | assignments([], {})
        variables = {
            key: value
            for key, value in variables.items()
            if key.startswith(engine.launch.variables)
        }
        # A mend that needs more GPUs is still a mend, so the line is judged apart from its file.
        alone = replace(launch.site, environment=variables, gpus=None)
        mended = replace(launch, site=alone, arguments=tuple(rewrite(engine, command, changes)))
        again = self._judge(mended, command_of(mended, engine), name)
        if verdict_of(again.findings) == "no" or (
            mended.arguments == launch.arguments
            and verdict_of(judged.findings) == "no"
            and not changes
        ):
            return None
        before = [f"{key}={shell_line([value])}" for key, value in variables.items()]
        return " ".join([*before, shell_line([*launch.program, *mended.arguments])])


def _within(settings: dict[str, Any], gpus: int) -> Changes:
    """A layout on fewer GPUs. It gives up data-parallel ranks first, and tensor ranks last."""
    changes: Changes = {}
    for name in ("tp", "pp", "dp"):
        size = settings.get(name, 1)
        fitting = max(one for one in range(1, min(size, gpus) + 1) if size % one == 0)
        gpus //= fitting
        changes |= {name: fitting} if fitting != size else {}
    return changes


def _placed(finding: Finding, launch: Launch, command: Command, text: str) -> PlacedFinding:
    """Put a finding on the line of the flag or variable that it is about, if the file shows it."""
    places = command.places.get(finding.setting or "", ())
    flags = [word.partition("=")[0] for word in command.arguments if word.startswith("--")]
    named = re.findall(r"--[\w-]+|\$\w+", finding.text)
    wanted = [word for word in named if word in flags or word[0] == "$"]
    wanted += [command.arguments[place].partition("=")[0] for place in places[:1]]
    line = launch.site.line
    if wanted and finding.level in ("refused", "unknown"):
        # A chart spells `--max-model-len` as `maxModelLen`.
        name = "[-_]?".join(map(re.escape, re.split("[-_]", wanted[0].lstrip("-$"))))
        pattern = re.compile(rf"[^#]*?(?<![a-z]){name}\b", re.IGNORECASE)
        rows = [row for row, one in enumerate(text.split("\n"), 1) if pattern.match(one[:2000])]
        line = next((row for row in rows if row >= line), rows[-1] if rows else line)
    values: dict[str, Any] = structs.asdict(finding) | {"text": shown(finding.text)}
    return PlacedFinding(**values, file=launch.site.file, line=line)


def _sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}{'' if clause.endswith(('.', '?')) else '.'}"
