"""Simulate each instance's load on its devices, and say why it misses its targets."""

from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from met.commands.estimate.build import Question, estimate_model
from met.commands.estimate.document import Point
from met.commands.estimate.loads import LoadFlags
from met.commands.estimate.text import LABELS, capacity_words, milliseconds, points_of
from met.commands.matrix.build import blamed_on, subject_of
from met.files import convert
from met.loader.instances import FILE, Instance, read_instances
from met.progress import Progress
from met.serving.load import Targets
from met.workspace import Workspace

# A rejected request has no time, so rejecting more would otherwise pass for being faster.
_FAILURES = ("saturated", "requests_rejected")


class TargetCheck(Struct, frozen=True):
    instance: str
    device: str
    targets: Targets
    misses: tuple[str, ...]  # These are the reasons, and there is none if the targets hold.
    estimate: Point


class _LoadTable(LoadFlags, frozen=True, kw_only=True, forbid_unknown_fields=True):
    prefill: str | None = None
    decode: str | None = None


class _TargetsTable(Targets, frozen=True, forbid_unknown_fields=True):
    pass


def check_targets(workspace: Workspace, progress: Progress) -> Iterator[TargetCheck]:
    path = workspace.tree.top / FILE
    for instance in read_instances(path).instance:
        for device in instance.devices if instance.load else ():
            with blamed_on(path, instance, device):
                question = _question(instance, workspace.tree.top.parent)
                answer = estimate_model(subject_of(workspace, instance), device, question, progress)
            point, targets = points_of(answer.document)[0], question.targets
            misses = tuple(_misses(point, targets))
            yield TargetCheck(instance.id, answer.document.setup.device, targets, misses, point)


def _question(instance: Instance, folder: Path) -> Question:
    load = convert(instance.load, _LoadTable, "", "load")
    traffic = load.traffic and str(folder / load.traffic)
    flags = replace(load, traffic=traffic, prefill=None, decode=None)
    targets = convert(instance.targets, _TargetsTable, "", "targets")
    return Question(flags, targets, load.prefill, load.decode)


def _misses(point: Point, targets: Targets) -> Iterator[str]:
    for finding in point.findings:
        untimed = point.latency is None and finding.level == "unknown"
        if finding.level == "refused" or finding.code in _FAILURES or untimed:
            yield finding.text
    if point.meets_targets:
        return
    if not point.latency:
        yield "No time can be estimated."
        return
    statistic = f"p{targets.percentile:g}" if targets.percentile else "Mean"
    for name, judged_ms in zip(("tpot_ms", "ttft_ms"), point.judged_ms, strict=True):
        time_ms, target_ms = getattr(point.at_percentile or point, name), getattr(targets, name)
        if target_ms and judged_ms and judged_ms > target_ms:
            bound = f", and may be {milliseconds(judged_ms)}" if judged_ms > time_ms else ""
            yield (
                f"{statistic} {LABELS[name]} is {milliseconds(time_ms)} ms{bound}; "
                f"its target is {target_ms:g}."
            )
    yield f"Capacity: {capacity_words(point, targets)}."
