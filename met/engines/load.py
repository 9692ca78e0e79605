"""Find an engine's files in a tree, and bind its rules to a device."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec.structs import replace

from met.engines.conditions import Condition
from met.engines.documents import Layer, read_layer
from met.engines.parse import parse_engine
from met.engines.releases import RELEASES, version_key
from met.engines.rules import Engine, Place
from met.engines.targets import Target
from met.errors import MetError, suggest
from met.files import line_of
from met.findings import Finding
from met.hardware.registry import Registry
from met.tree import Tree

RULE_FILE = "KERNEL_FAMILIES.toml"


def load_engine(tree: Tree, registry: Registry, name: str, target: Target | None = None) -> Engine:
    """An engine with all that it extends, and a target's rules if they are meant for it."""
    folders = _folders(tree)
    chain = [_find(name, folders)]
    layers = _layers(folders[chain[0]])
    full_name = _full_name(chain[0], layers)
    # Each name that was asked for, with the rules that stand for it.
    asked = {name: full_name}
    newest = layers
    while extending := [layer[-1] for layer in newest if layer[-1].header.extends]:
        path = extending[-1].path
        try:
            parent = _find(extending[-1].header.extends, folders)
            if parent in chain:
                cycle = " -> ".join([*chain, parent])
                fix = "remove one of those `extends` lines"
                raise MetError(f"engines extend in a cycle: {cycle}", fix=fix)
        except MetError as error:
            raise _placed(error, path, "extends") from None
        chain.append(parent)
        newest = _layers(folders[parent])
        layers = newest + layers
        asked[extending[-1].header.extends] = _full_name(parent, newest)
    if target and _serves(target, chain, folders):
        layers += target.layers
    engine = parse_engine(full_name, layers)
    _check_names(engine, registry)
    if not engine.launch.command and engine.timings in folders.keys() - set(chain):
        # A file that has no [launch] names the engine that it imitates with `timings`.
        imitated = _layers(folders[engine.timings])
        model = parse_engine(engine.timings, imitated)
        engine = replace(engine, launch=model.launch, scheduler=model.scheduler)
        asked[engine.timings] = _full_name(engine.timings, imitated)
    return _at_release(engine, asked)


def _at_release(engine: Engine, asked: dict[str, str]) -> Engine:
    """Bind the rules to the release whose flags they read, which may be a neighbour of theirs."""
    names = [(_versioned(name, rules), rules) for name, rules in asked.items()]
    shipped = [pair for pair in names if (RELEASES / f"{pair[1].partition('@')[0]}.json").is_file()]
    release, rules = (shipped or names)[0]
    launch = replace(
        engine.launch,
        release_name=release,
        rules_name="" if release == rules else rules,
        is_fork=release != names[0][0],
    )
    server = engine.server
    if launch.rules_name and launch.release:
        option = launch.release.options[launch.flag("gpu_memory_utilization")]
        if option.default and option.default != str(server.base.utilization):
            share = {"utilization": float(option.default)}
            tiers = tuple((when, replace(tier, **share)) for when, tier in server.tiers)
            server = replace(server, base=replace(server.base, **share), tiers=tiers)
    return replace(engine, name=names[0][0], launch=launch, server=server)


def _versioned(name: str, rules: str) -> str:
    """The name that an engine goes by: its rules' own, unless another release was asked for."""
    base, _, version = rules.partition("@")
    asked, read = version_key(name.partition("@")[2].strip().lower()), version_key(version)
    is_other = asked and read and asked[: len(read)] != read
    return f"{base}@{'.'.join(map(str, asked))}" if is_other else rules


def resolve_engine(tree: Tree, name: str, version: str | None) -> tuple[str, tuple[Finding, ...]]:
    """The value of `Settings.engine` for a version. With no version, the newest is assumed."""
    if version and version_key(version):
        return f"{name}@{version}", ()
    folders = _folders(tree)
    folder = _find(f"{name}@latest", folders)
    newest = _full_name(folder, _layers(folders[folder]))
    text = f"No version of {name} is named, so the newest that met knows is assumed: {newest}."
    return newest, (Finding("version_assumed", "assumed", text, "Pin the engine's version."),)


def list_engines(tree: Tree) -> list[str]:
    """The full name of every engine in the tree."""
    return [_full_name(name, _layers(paths)) for name, paths in _folders(tree).items()]


def _folders(tree: Tree) -> dict[str, list[Path]]:
    found = tree.glob(f"engines/*/{RULE_FILE}").values()
    return {paths[0].parent.name: paths for paths in found}


def _layers(paths: Iterable[Path]) -> tuple[Layer, ...]:
    return tuple(read_layer(path, ("checkpoints", "engines", "shape")) for path in paths)


def _full_name(folder: str, layers: tuple[Layer, ...]) -> str:
    versions = [layer[-1].header.version for layer in layers if layer[-1].header.version]
    return f"{folder}@{versions[-1]}" if versions and "@" not in folder else folder


def _find(name: str, folders: dict[str, list[Path]]) -> str:
    """The folder of an engine. A version with no rules of its own takes the nearest."""
    if name in folders:
        return name
    wanted = name.strip().lower().replace("@v", "@")
    full = {folder: _full_name(folder, _layers(paths)) for folder, paths in folders.items()}
    for folder, full_name in full.items():
        if wanted in (folder.lower(), full_name.lower(), f"{full_name.lower()}.0"):
            return folder
    base = wanted.partition("@")[0]
    versions = [each for each in full.values() if each.partition("@")[0] == base]
    keys = {folder: version_key(each.partition("@")[2]) for folder, each in full.items()}
    numbered = {key: folder for folder, key in keys.items() if key and full[folder] in versions}
    version = wanted.partition("@")[2]
    if numbered and (asked := max(numbered) if version == "latest" else version_key(version)):
        return numbered[min(numbered, key=lambda key: _distance(key, asked))]
    raise MetError(
        f"there are no rules for the engine {name!r}",
        fix=f"use {' or '.join(versions)}" if versions else suggest(name, folders),
    )


def _distance(one: tuple[int, ...], other: tuple[int, ...]) -> list[int]:
    return [abs(mine - theirs) for mine, theirs in zip(one, other, strict=False)]


def _serves(target: Target, chain: list[str], folders: dict[str, list[Path]]) -> bool:
    try:
        return not target.engines or any(_find(each, folders) in chain for each in target.engines)
    except MetError as error:
        raise _placed(error, target.path, "engines") from None


def _placed(error: MetError, path: Path, key: str) -> MetError:
    return error if error.file else error.at(file=path, line=line_of(path, key), field=key)


def _check_names(engine: Engine, registry: Registry) -> None:
    """A name that nothing defines would make a rule that silently never fires."""
    known: dict[str, Iterable[str]] = {
        "instruction": registry.instructions,
        "class": registry.classes,
        "vendor": sorted({each.vendor for each in registry.classes.values()}),
        "device": registry.devices,
        "family": [each.id for each in engine.families],
        "route": ["", *(each.id for each in engine.routes)],
    }
    for place, condition in _conditions(engine):
        if condition.fact in known:
            for name in map(str, (*(condition.one_of or ()), *condition.none_of)):
                if "*" not in name and name not in known[condition.fact]:
                    fix = suggest(name, filter(None, known[condition.fact]))
                    raise place.error(None, f"there is no {condition.fact} {name!r}", fix)
    for rule in engine.rules:
        if rule.guard and rule.guard not in registry.guards:
            fix = suggest(rule.guard, registry.guards)
            raise rule.place.error("guard", f"DEVICES.toml has no guard {rule.guard!r}", fix)


def _conditions(engine: Engine) -> Iterator[tuple[Place, Condition]]:
    for gate in engine.gates:
        yield from ((gate.place, each) for each in gate.when)
    for rule in engine.rules:
        for group in rule.conditions:
            yield from ((rule.place, each) for each in group)
