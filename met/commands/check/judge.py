"""Every finding about one launch: of its arguments, its GPUs, its checkpoint and its plan."""

from functools import cache
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from met.commands.check.resources import devices_of, gpu_findings, locate
from met.commands.plan.document import Memory
from met.commands.plan.parts import memory_of
from met.engines.launch import Command
from met.engines.settings import Settings
from met.errors import MetError
from met.findings import Finding, sentence, variable_unset, verdict_of
from met.manifests.site import Launch
from met.manifests.values import gaps
from met.planner.checks import runs_and_fits
from met.planner.mend import assess
from met.planner.planner import Planner
from met.workspace import Subject, Workspace

# With one of these, the settings are not all known, and a plan would be of another server.
_INCOMPLETE = ("variable_unset", "config_unread", "chart_value_unread")
# These refusals hold on every GPU, so any one can stand in to find them when none is named.
_ON_ANY_DEVICE = ("layout_refused", "context_beyond_model")
_STAND_IN = "h200-sxm"


class Judgement(Struct, frozen=True):
    findings: tuple[Finding, ...]
    device: str | None = None
    memory: Memory | None = None
    planner: Planner | None = None


class Judge:
    def __init__(self, workspace: Workspace, device: str | None) -> None:
        self.workspace, self.device = workspace, device
        if device:  # A misspelt device is bad input, whatever the files hold.
            workspace.registry.device(device)
        # A folder's servers share most of their checkpoints and settings.
        self._plan, self._fault = cache(self._planned), cache(self._load_fault)

    def judge(self, launch: Launch, command: Command, engine: str) -> Judgement:
        registry = self.workspace.registry
        devices, doubts = ([self.device], []) if self.device else devices_of(launch, registry)
        device = registry.device(devices[0]).id if devices else None
        findings = [*command.findings, *map(variable_unset, gaps(command.checkpoint))]
        if not command.checkpoint and verdict_of(findings) == "yes":
            text, fix = "The launch names no checkpoint.", "Name the model that it serves."
            findings.append(Finding("no_checkpoint", "unknown", text, fix))
        codes = {finding.code for finding in (*findings, *launch.site.findings)}
        if not command.checkpoint or not codes.isdisjoint(_INCOMPLETE):
            return Judgement((*findings, *doubts), device)

        settings = Settings().joined({"engine": engine, **command.settings}, "the launch")
        findings += gpu_findings(launch, gpus_taken(command), settings.dp)
        checkpoint, guesses = locate(command.checkpoint, launch, self.workspace)
        revision = command.revision
        if revision and self._fault(checkpoint, revision):
            text = "The revision could not be read, so the checkpoint that met has stands for it."
            revision, guesses = None, [*guesses, Finding("revision_unread", "assumed", text)]
        if fault := self._fault(checkpoint, revision):
            return Judgement((*findings, *doubts, fault), device)

        subject = Subject(self.workspace, checkpoint, settings, revision)
        if not devices:
            anywhere = self._plan(subject, _STAND_IN).findings
            refusals = [one for one in anywhere if one.code in _ON_ANY_DEVICE]
            return Judgement((*findings, *refusals, *doubts, *guesses))
        judgements = (self._plan(subject, device) for device in devices)
        worst = max(
            judgements, key=lambda one: ("yes", "unknown", "no").index(verdict_of(one.findings))
        )
        # A flag that met does not model may be the very one that makes room.
        is_sure = "flag_not_modelled" not in codes
        for finding in worst.findings:
            _, fits = runs_and_fits([finding])
            findings.append(finding if is_sure or fits else replace(finding, level="unknown"))
        return replace(worst, findings=(*findings, *guesses))

    def _load_fault(self, checkpoint: str, revision: str | None) -> Finding | None:
        try:
            self.workspace.model(checkpoint, Settings(), revision)
        except MetError as error:
            found = doubt_of("checkpoint_unread", f"met cannot read {checkpoint}:", error)
            if not error.file and (checkpoint.startswith(("/", ".", "~")) or "://" in checkpoint):
                fix = "Give --checkpoints a folder that holds its config.json under that same name."
                return replace(found, text=f"{checkpoint} is not on this machine.", fix=fix)
            return found
        return None

    def _planned(self, subject: Subject, device: str) -> Judgement:
        named = self.workspace.registry.device(device).id
        try:
            planner = subject.planner(device)
            found = assess(planner, subject.settings)
        except MetError as error:
            return Judgement((doubt_of("not_planned", "met cannot plan it:", error),), named)
        _, fits = runs_and_fits(found.findings)
        memory = memory_of(planner, found.deployment, fits=fits) if found.deployment else None
        return Judgement(found.findings, named, memory, planner)


def gpus_taken(command: Command) -> int:
    sizes = (command.settings.get(name, 1) for name in ("tp", "pp", "dp"))
    return int(prod(sizes) * command.copies)


def doubt_of(code: str, opening: str, error: MetError) -> Finding:
    """What would be bad input elsewhere leaves one server of many unknown."""
    cause = " ".join(filter(None, (opening, error.field, error.cause)))
    return Finding(code, "unknown", f"{cause}.", sentence(error.fix))
