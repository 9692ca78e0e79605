"""`met kernels check`: compare a tree's registry, rules and sources with each other."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated

import typer
from msgspec import Struct, structs

from met.commands.kernels.build_options import DefineOption, IncludeOption, build_of
from met.commands.output import emit, progress
from met.commands.shared import OutOption, TableFormat, TreeOption, open_tree
from met.cuda.claims import compile_tree
from met.cuda.scan import Build, Kernel, relative_name, scan
from met.engines.facts import device_facts
from met.engines.load import list_engines, load_engine
from met.engines.reach import check_rules
from met.engines.rules import Rule
from met.engines.targets import Target, list_targets
from met.errors import MetError, suggest
from met.files import line_of, read_versioned_toml
from met.hardware.check import Contradiction, check_registry, subject_of
from met.hardware.device import Device, DeviceClass
from met.hardware.registry import Registry, load_registry
from met.progress import Progress
from met.render.text import notes_text, plain, plural, records_csv, text_table
from met.tree import Tree, overlay_by_id

Scans = dict[tuple[Path, str], dict[str, Kernel]]  # by source and class, then by kernel name

_CELLS = {"native": "Y", "accepted": "y", "emulated": "E", "rejected": "-"}
_LEGEND = "Y one hardware instruction, E emulated, y assembles (not disassembled), - rejected\n"


class CheckDocument(Struct, frozen=True):
    ok: bool
    findings: tuple[Contradiction, ...]
    checked: dict[str, int]
    instructions: Mapping[str, Mapping[str, str]] = {}  # by arch, then instruction; from ptxas
    notes: tuple[str, ...] = ()


def check(
    compile_too: Annotated[
        bool,
        typer.Option("--compile", help="Also compile for every NVIDIA class. Needs nvcc, no GPU."),
    ] = False,
    include: IncludeOption = None,
    define: DefineOption = None,
    tree: TreeOption = None,
    format: TableFormat = "table",
    out: OutOption = None,
) -> None:
    """Check that a tree's devices, classes, rules and sources agree. Exit 1 if they do not.

    Example: met kernels check --compile
    """
    opened, build = open_tree(tree), build_of(define, None, include)
    build = structs.replace(build, include_dirs=(*opened.roots[::-1], *build.include_dirs))
    with progress("Checking") as update:
        document = _document(opened, build, compile_too, update)
    emit(document, format, out, {"table": _text, "csv": _csv})
    if not document.ok:
        raise typer.Exit(1)


def _document(tree: Tree, build: Build, compile_too: bool, update: Progress) -> CheckDocument:
    """Bad input raises an error. A contradiction between well-formed files is a finding."""
    try:
        registry = load_registry(tree)
    except MetError as error:
        return CheckDocument(False, (_broken_chain(tree, error),), {})
    findings = [_located(finding, registry) for finding in check_registry(registry)]
    rules, unreachable = _rules(tree, registry)
    sources = sorted(
        {path.resolve() for root in tree.roots for path in root.rglob("*.cu") if path.is_file()}
        | {rule.source.resolve() for rule, _ in rules if rule.source}
    )
    classes = [each for each in registry.classes.values() if each.nvcc_builds]
    scans: Scans = {}
    for done, source in enumerate(sources):
        update(done, len(sources))
        scans |= {(source, each.id): _scan_strictly(source, each, build) for each in classes}
    findings += unreachable
    findings += _unguarded(tree, registry, scans)
    for rule, owner in rules:
        findings += _rule_findings(tree, registry, rule, owner, scans)
    checked = {"devices": len(registry.devices), "rules": len(rules), "sources": len(sources)}
    if not compile_too:
        return CheckDocument(not findings, tuple(dict.fromkeys(findings)), checked)
    named = {source: _within(tree, source) for source in sources}
    built = compile_tree(registry, classes, named, build, update)
    checked["compiled classes"] = len(built.instructions)
    distinct = tuple(dict.fromkeys([*findings, *built.findings]))
    return CheckDocument(not distinct, distinct, checked, built.instructions, built.notes)


def _broken_chain(tree: Tree, error: MetError) -> Contradiction:
    """A class whose parent does not exist, as a finding that names the class's devices."""
    if error.field != "parent" or not error.cause.startswith("there is no class") or not error.file:
        raise error
    path = Path(error.file)
    class_id, files = path.parent.name, tree.files("DEVICES.toml")
    layers = [(file, read_versioned_toml(file).get("device", [])) for file in files]
    entries = overlay_by_id(layers, "device")
    devices = [name for name, (_, entry) in entries.items() if entry.get("class") == class_id]
    subject = ", ".join(devices) or f"class {class_id}"
    problem = f"the chain of class {class_id} is broken: {error.cause}"
    return Contradiction(subject, problem, error.fix, _within(tree, path), error.line)


def _located(finding: Contradiction, registry: Registry) -> Contradiction:
    path = registry.files.get(finding.subject) if finding.file == "DEVICES.toml" else None
    line = line_of(path, f'id = "{finding.subject}"') if path else None
    return structs.replace(finding, line=line)


def _within(tree: Tree, path: Path) -> str:
    roots = [root.resolve() for root in reversed(tree.roots)]
    path = path.resolve()
    return relative_name(path, next(filter(path.is_relative_to, roots), roots[0]))


def _rules(tree: Tree, registry: Registry) -> tuple[list[tuple[Rule, str]], list[Contradiction]]:
    """Each rule with its target's class, if any, and a finding for each that cannot win."""
    engines = list_engines(tree)
    classes = registry.classes.values()
    targets = {target.path: target for each in classes for target in list_targets(tree, each)}
    pairs: list[tuple[str, Target | None]] = [(engine, None) for engine in engines]
    pairs += [(name, target) for target in targets.values() for name in target.engines or engines]
    rules: dict[tuple[Path, str], tuple[Rule, str]] = {}
    reached: set[tuple[Path, str]] = set()
    reasons: dict[tuple[Path, str], str] = {}
    for engine, target in pairs:
        loaded = load_engine(tree, registry, engine, target)
        lost = {each.rule: each.reason for each in check_rules(tree, registry, engine, target)}
        files = {each.path for layer in target.layers for each in layer} if target else None
        for rule in loaded.rules:
            if files is None or rule.place.file in files:
                key = (rule.place.file, rule.id)
                rules.setdefault(key, (rule, target.class_id if target else ""))
                if rule.id in lost:
                    reasons.setdefault(key, f"{lost[rule.id]} in {loaded.name}")
                else:
                    reached.add(key)
    # An engine may shadow rules that it inherits, and a team the built-in ones: that is overriding.
    ours = tree.top.resolve()
    findings = [
        _about(tree, rules[key][0], f"cannot be reached: it {reason}", "move, narrow or remove it")
        for key, reason in reasons.items()
        if key not in reached and key[0].resolve().is_relative_to(ours)
    ]
    for path in tree.glob("*/*/MODEL.toml"):
        if (owner := path.partition("/")[0]) not in registry.classes:
            fix = suggest(owner, registry.classes)
            problem = "has a target, but no HARDWARE.toml"
            findings.append(Contradiction(f"class {owner}", problem, fix, path))
    return list(rules.values()), findings


def _about(tree: Tree, rule: Rule, problem: str, fix: str, subject: str = "") -> Contradiction:
    file = _within(tree, rule.place.file)
    return Contradiction(subject or f"rule {rule.id}", problem, fix, file, rule.place.line)


def _scan_strictly(source: Path, device_class: DeviceClass, build: Build) -> dict[str, Kernel]:
    result = scan(source, device_class, build)
    # A header in angle brackets is a library's, which the tree is not expected to hold.
    for header in result.missing:
        if not header.angled:
            cause = f"there is no include {header.name!r}"
            fix = "give its folder with -I DIR, add it to the tree, or mend its name"
            raise MetError(cause, file=header.file, line=header.line, fix=fix)
    return {each.name: each for each in result.kernels}


def _unguarded(tree: Tree, registry: Registry, scans: Scans) -> Iterator[Contradiction]:
    """Kernels that a class builds, though it cannot assemble an instruction in them."""
    for (source, class_id), kernels in scans.items():
        device_class = registry.classes[class_id]
        assembles = device_class.instructions | device_class.emulated
        for kernel in kernels.values():
            lacking = [each for each in kernel.instructions if each not in assembles]
            # An #error is a guard of a kind, which the build is meant to steer clear of.
            rejected = kernel.status == "error" and "#error" not in kernel.reason
            if kernel.kind == "kernel" and rejected:
                guards = [
                    each.id for each in registry.guards.values() if each.instruction in lacking
                ]
                yield Contradiction(
                    subject_of(registry, device_class),
                    f"{kernel.name} is not guarded: it {kernel.reason}",
                    f"put it behind {f'`#ifndef {guards[0]}`' if guards else 'a guard'}",
                    _within(tree, source.parent / kernel.file),
                    kernel.line,
                )


def _rule_findings(
    tree: Tree, registry: Registry, rule: Rule, owner: str, scans: Scans
) -> Iterator[Contradiction]:
    """Compare a rule with its kernel, on each device where the rule could win."""
    if rule.source is None:
        return
    source = rule.source.resolve()
    names = {name for (path, _), kernels in scans.items() if path == source for name in kernels}
    if rule.symbol not in names:
        fix = suggest(rule.symbol, sorted(names)) if names else "name a source that holds a kernel"
        yield _about(tree, rule, f"{source.name} has no kernel {rule.symbol!r}", fix)
        return
    on_devices = [
        (device, kernel)
        for device in registry.devices.values()
        if (kernel := scans.get((source, device.class_id), {}).get(rule.symbol))
        and _could_win(rule, owner, device, registry.classes[device.class_id])
    ]
    # A rule with no guard is skipped wherever the scan finds no kernel. A rule with a guard
    # claims that its kernel runs on every device that the guard lets through.
    relies_on_scan = not rule.guard and any(kernel.available for _, kernel in on_devices)
    for kernel in dict.fromkeys(kernel for _, kernel in on_devices):
        devices = ", ".join(device.id for device, scanned in on_devices if scanned == kernel)
        if kernel.available is None:
            problem = f"rule {rule.id} names {rule.symbol}, which may not exist: {kernel.reason}"
            yield _about(tree, rule, problem, "guard it with the class's macros alone", devices)
        elif not kernel.available and not relies_on_scan:
            problem = f"rule {rule.id} names {rule.symbol}, which cannot run: {kernel.reason}"
            yield _about(tree, rule, problem, "make the rule's guard match the source's", devices)


def _could_win(rule: Rule, owner: str, device: Device, device_class: DeviceClass) -> bool:
    facts, tests = device_facts(device, device_class), rule.scope + rule.when
    return (
        rule.guard not in device_class.macros
        and owner in ("", *device_class.chain)
        and all(test.holds(facts[test.fact]) for test in tests if test.fact in facts)
    )


def _text(document: CheckDocument) -> str:
    findings, instructions = document.findings, document.instructions
    parts = []
    if instructions:
        names = next(iter(instructions.values()))
        rows = ([name, *(_CELLS[row[name]] for row in instructions.values())] for name in names)
        parts.append(text_table(["instruction", *instructions], rows) + _LEGEND)
    for finding in findings:
        place = f"{finding.file}:{finding.line}" if finding.line else finding.file
        line = ": ".join(filter(None, (place, finding.subject, finding.problem)))
        parts.append(f"{plain(line)}\nFix: {plain(finding.fix)}\n")
    verdict = plural(len(findings), "contradiction") if findings else "No contradictions"
    if counts := ", ".join(f"{count} {what}" for what, count in document.checked.items()):
        verdict += f" in {counts}"
    parts.append(f"{verdict}.\n{notes_text(document.notes)}")
    return "\n".join(parts)


def _csv(document: CheckDocument) -> str:
    return records_csv(("subject", "problem", "fix", "file", "line"), document.findings)
