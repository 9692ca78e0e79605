"""`met kernels check`: compare a tree's registry, rules and sources with each other."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import structs

from met.commands.kernels.text import CheckDocument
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
from met.tree import Tree, overlay_by_id


def check_tree(tree: Tree, *, compile_too: bool, progress: Progress) -> CheckDocument:
    """Bad input raises; a contradiction between well-formed files is a finding."""
    try:
        registry = load_registry(tree)
    except MetError as error:
        return CheckDocument(False, (_broken_chain(tree, error),), {})
    findings = [_located(each, registry) for each in check_registry(registry)]
    rules, unreachable = _rules(tree, registry)
    sources = sorted(
        {path.resolve() for root in tree.roots for path in root.rglob("*.cu") if path.is_file()}
        | {rule.source.resolve() for rule, _ in rules if rule.source}
    )
    classes = [each for each in registry.classes.values() if each.capability]
    scans: dict[tuple[Path, str], dict[str, Kernel]] = {}
    for done, source in enumerate(sources):
        progress(done, len(sources))
        scans |= {(source, each.id): _scan_strictly(source, each, tree) for each in classes}
    findings += unreachable
    findings += _unguarded(tree, registry, scans)
    for rule, owner in rules:
        findings += _rule_findings(tree, registry, rule, owner, scans)
    checked = {"devices": len(registry.devices), "rules": len(rules), "sources": len(sources)}
    if not compile_too:
        return CheckDocument(not findings, tuple(dict.fromkeys(findings)), checked)
    from met.cuda.claims import compile_tree

    named = {source: _within(tree, source) for source in sources}
    built = compile_tree(registry, classes, named, tree.roots, progress)
    checked["compiled classes"] = len(built.instructions)
    findings += built.findings
    return CheckDocument(
        not findings, tuple(dict.fromkeys(findings)), checked, built.instructions, built.notes
    )


def _broken_chain(tree: Tree, error: MetError) -> Contradiction:
    """A class whose parent does not exist, as a finding that names the class's devices."""
    if error.field != "parent" or not error.cause.startswith("there is no class") or not error.file:
        raise error
    path = Path(error.file)
    layers = [(it, read_versioned_toml(it).get("device", [])) for it in tree.files("DEVICES.toml")]
    entries = overlay_by_id(layers, "device")
    devices = [name for name, (_, it) in entries.items() if it.get("class") == path.parent.name]
    subject = ", ".join(devices) or f"class {path.parent.name}"
    problem = f"the chain of class {path.parent.name} is broken: {error.cause}"
    return Contradiction(subject, problem, error.fix, _within(tree, path), error.line)


def _located(finding: Contradiction, registry: Registry) -> Contradiction:
    path = registry.files.get(finding.subject) if finding.file == "DEVICES.toml" else None
    line = line_of(path, f'id = "{finding.subject}"') if path else None
    return structs.replace(finding, line=line)


def _within(tree: Tree, path: Path) -> str:
    roots = [root.resolve() for root in reversed(tree.roots)]
    path = path.resolve()
    return relative_name(path, next((it for it in roots if path.is_relative_to(it)), roots[0]))


def _rules(tree: Tree, registry: Registry) -> tuple[list[tuple[Rule, str]], list[Contradiction]]:
    """Every rule once, with the class of its target if it has one; and those that cannot win."""
    engines = list_engines(tree)
    targets = {it.path: it for each in registry.classes.values() for it in list_targets(tree, each)}
    pairs: list[tuple[str, Target | None]] = [(engine, None) for engine in engines]
    pairs += [(engine, it) for it in targets.values() for engine in it.engines or engines]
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
            findings.append(
                Contradiction(f"class {owner}", "has a target, but no HARDWARE.toml", fix, path)
            )
    return list(rules.values()), findings


def _about(tree: Tree, rule: Rule, problem: str, fix: str, subject: str = "") -> Contradiction:
    place = rule.place
    return Contradiction(
        subject or f"rule {rule.id}", problem, fix, _within(tree, place.file), place.line
    )


def _scan_strictly(source: Path, device_class: DeviceClass, tree: Tree) -> dict[str, Kernel]:
    result = scan(source, device_class, Build(include_dirs=tree.roots[::-1]))
    # A header in angle brackets is a library's, which the tree is not expected to hold.
    for each in result.missing:
        if not each.angled:
            raise MetError(
                f"there is no include {each.name!r}",
                file=each.file,
                line=each.line,
                fix="add that header to the tree, or mend its name",
            )
    return {each.name: each for each in result.kernels}


def _unguarded(
    tree: Tree, registry: Registry, scans: dict[tuple[Path, str], dict[str, Kernel]]
) -> Iterator[Contradiction]:
    """Kernels that a class builds, though it cannot assemble an instruction in them."""
    for (source, class_id), kernels in scans.items():
        device_class = registry.classes[class_id]
        assembles = device_class.instructions | device_class.emulated
        for kernel in kernels.values():
            lacking = [each for each in kernel.instructions if each not in assembles]
            if kernel.kind == "kernel" and kernel.available is False and lacking:
                guards = [it.id for it in registry.guards.values() if it.instruction in lacking]
                yield Contradiction(
                    subject_of(registry, device_class),
                    f"{kernel.name} is not guarded: it {kernel.reason}",
                    f"put it behind {f'`#ifndef {guards[0]}`' if guards else 'a guard'}",
                    _within(tree, source.parent / kernel.file),
                    kernel.line,
                )


def _rule_findings(
    tree: Tree,
    registry: Registry,
    rule: Rule,
    owner: str,
    scans: dict[tuple[Path, str], dict[str, Kernel]],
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
    verdicts = [
        (device, kernel)
        for device in registry.devices.values()
        if (kernel := scans.get((source, device.class_id), {}).get(rule.symbol))
        and _could_win(rule, owner, device, registry.classes[device.class_id])
    ]
    # A rule with no guard may lean on the scan to skip it. One with a guard claims the rest.
    leans = not rule.guard and any(kernel.available for _, kernel in verdicts)
    for kernel in dict.fromkeys(kernel for _, kernel in verdicts):
        devices = _names([device for device, each in verdicts if each == kernel])
        if kernel.available is None:
            problem = f"rule {rule.id} names {rule.symbol}, which may not exist: {kernel.reason}"
            yield _about(tree, rule, problem, "guard it with the class's macros alone", devices)
        elif not kernel.available and not leans:
            problem = f"rule {rule.id} names {rule.symbol}, which cannot run: {kernel.reason}"
            yield _about(tree, rule, problem, "make the rule's guard match the source's", devices)


def _could_win(rule: Rule, owner: str, device: Device, device_class: DeviceClass) -> bool:
    facts = device_facts(device, device_class)
    return (
        rule.guard not in device_class.macros
        and owner in ("", *device_class.chain)
        and all(it.holds(facts[it.fact]) for it in rule.scope + rule.when if it.fact in facts)
    )


def _names(devices: Sequence[Device]) -> str:
    return ", ".join(each.id for each in devices)
