"""The tables of one vLLM release."""

import ast
import re
from pathlib import Path
from typing import Any

from tools.releases.flags import (
    Record,
    field_default,
    from_hint,
    from_keywords,
    head,
    spellings,
    tidy,
)
from tools.releases.source import Source, assignments, calls, keywords

_KEYED = re.compile(r"(\w+_kwargs)\['(\w+)'\](?:\['(\w+)'\])?")
_INTERFACES = {"pp": "SupportsPP", "lora": "SupportsLoRA", "multimodal": "SupportsMultiModal"}
# The parser takes any text for these, and the engine then looks the name up in a registry.
_REGISTRIES = {
    "--tool-call-parser": ("vllm.tool_parsers", "_TOOL_PARSERS_TO_REGISTER"),
    "--reasoning-parser": ("vllm.reasoning", "_REASONING_PARSERS_TO_REGISTER"),
    "--quantization": ("vllm.model_executor.layers.quantization", "QuantizationMethods"),
    "--kv-cache-dtype": ("vllm.config.cache", "CacheDType"),
    "--moe-backend": ("vllm.config.kernel", "InTreeMoEBackend"),
    "--spec-method": ("vllm.config.speculative", "SpeculativeMethod"),
}
# Each behaviour that only some releases have, with the module and the text that show it.
_TRAITS = {
    "config_negates": ("vllm.utils.argparse_utils", 'f"--no-{key}"'),
    "pairs_as_json": ("vllm.engine.arg_utils", "def nullable_kvs"),
    "transformers_backend": ("vllm.model_executor.models.registry", '"transformers"'),
}


def tables(source: Source) -> dict[str, dict[str, Any]]:
    configs = source.module("vllm.transformers_utils.config")
    return {
        "options": {name: tidy(record) for name, record in _options(source).items()},
        "variables": _variables(source),
        "architectures": _architectures(source),
        "model_types": dict.fromkeys(_model_types(source, configs), "engine"),
        "traits": {
            trait: ""
            for trait, (module, mark) in _TRAITS.items()
            if mark in _text(source.module(module))
        },
    }


def _options(source: Source) -> dict[str, Record]:
    engine = source.root / "vllm/engine/arg_utils.py"
    frontends = sorted(source.root.glob("vllm/entrypoints/**/cli_args.py"))
    frontend = next(path for path in frontends if "def make_arg_parser" in path.read_text())
    counts = _counts(source.tree(engine))
    options = _frontend_options(source, frontend)
    for path in (engine, frontend):
        options |= _added_options(source, path, counts)
    if "def subparser_init" in (serve := _text(source.module("vllm.entrypoints.cli.serve"))):
        for call in calls(ast.parse(serve), "add_argument"):
            if names := spellings(call):
                record = from_keywords(source, frontend, keywords(call))
                options[names[0]] = record | {"aliases": names[1:]}
    for flag, (module, table) in _REGISTRIES.items():
        if flag in options and (found := source.find(source.module(module), table)):
            options[flag]["choices"] = source.constant(*found) or options[flag].get("choices")
    if "parse_reasoning_parser" in engine.read_text():
        options["--reasoning-parser"]["choices"].append("none")
    registry = source.module("vllm.v1.attention.backends.registry")
    enums = source.lineage(registry, "AttentionBackendEnum")[:1]
    if names := [name.lower() for _, cls in enums for name, _ in assignments(cls.body)]:
        options["--attention-backend"] |= {"kind": "name", "choices": ["auto", *names]}
    if "class EnableDisableAction" in _text(source.module("vllm.utils.argparse_utils")):
        _pair_enable_with_disable(options)
    return options


def _text(path: Path | None) -> str:
    return path.read_text() if path else ""


def _counts(engine: ast.Module) -> set[str]:
    """The fields that take a size such as 32k. `_compute_kwargs` names them."""
    functions = [n for n in engine.body if getattr(n, "name", "").endswith("_kwargs")]
    nodes = [node for function in functions for node in ast.walk(function)]
    texts = {str(node.value) for node in nodes if isinstance(node, ast.Constant)}
    return texts | {"max_model_len"}


def _from_field(source: Source, home: Path, node: ast.AnnAssign) -> Record:
    """This follows `_compute_kwargs` in engine/arg_utils.py."""
    members = source.members(home, node.annotation)
    heads = {head(member) for _, member in members}
    record = field_default(source, home, node) | {"optional": "None" in heads}
    if keys := _keys(source, home, node.annotation):
        return record | {"kind": "json", "keys": keys}
    if heads == {"bool", "str", "None"}:
        return record | {"takes": "?"}
    if "bool" in heads:
        return record | {"takes": "0", "negatable": True, "optional": False}
    bases = [ast.unparse(base) for _, one in members for base in getattr(one, "bases", ())]
    if any(base.startswith("dict[") for base in bases):
        return record | {"kind": "json"}
    if not (typed := from_hint(source, home, node.annotation)) and "dict" in heads:
        return record | {"kind": "text" if heads - {"dict", "None"} else "json"}
    return record | typed


def _keys(source: Source, home: Path, hint: ast.AST, depth: int = 0) -> list[str]:
    """The dotted keys of a config class, which refuses any other."""
    keys: list[str] = []
    if 'extra="forbid"' not in _text(source.module("vllm.config.utils")):
        return keys
    for path, cls in source.members(home, hint):
        decorators = [ast.unparse(one) for one in getattr(cls, "decorator_list", ())]
        strict = [one for one in decorators if one.startswith("config") and "extra=" not in one]
        if isinstance(cls, ast.ClassDef) and strict and depth < 2:
            for name, (where, field) in source.fields(path, cls.name).items():
                if not name.startswith(("_", "target_", "draft_model_c", "draft_parallel_c")):
                    inner = _keys(source, where, field.annotation, depth + 1)
                    keys += [name, *(f"{name}.{key}" for key in inner)]
    return sorted(keys)


def _frontend_options(source: Source, path: Path) -> dict[str, Record]:
    fields = source.fields(path, "FrontendArgs")
    records = {name: _from_field(source, *field) for name, field in fields.items()}
    for node in ast.walk(source.tree(path)):
        if isinstance(node, ast.Delete | ast.Assign):
            found = _KEYED.fullmatch(ast.unparse(node.targets[0]))
            if found and found[2] in records and isinstance(node, ast.Delete):
                records[found[2]]["takes"] = "1"
            elif found and found[2] in records and isinstance(node, ast.Assign):
                records[found[2]] |= from_keywords(source, path, {found[3]: node.value})
    return {f"--{name.replace('_', '-')}": record for name, record in records.items()}


def _added_options(source: Source, path: Path, counts: set[str]) -> dict[str, Record]:
    tree = source.tree(path)
    assigned = list(assignments([node for node in ast.walk(tree) if isinstance(node, ast.stmt)]))
    named = {target: ast.unparse(value) for target, value in assigned if target.endswith("_kwargs")}
    options = {}
    for call in calls(tree, "add_argument"):
        if not (names := spellings(call)):
            continue
        record: Record = {}
        for spread in (ast.unparse(one.value) for one in call.keywords if one.arg is None):
            field = _KEYED.search(spread) or re.fullmatch(r"(.+)\['(\w+)'\]", named.get(spread, ""))
            if not field:
                continue
            cls = re.search(r"get_kwargs\((\w+)", named.get(field[1], field[1]))
            if cls and (found := source.fields(path, cls[1]).get(field[2])):
                record = _from_field(source, *found)
            if record.get("kind") == "int" and field[2] in counts:
                record["kind"] = "count"
            if "'default': None" in spread:
                record["default"] = None
            for target, value in assigned:
                if target in (f"{spread}['type']", f"{field[0]}['type']"):
                    record |= from_keywords(source, path, {"type": value})
        record |= from_keywords(source, path, keywords(call))
        options[names[0]] = record | {"aliases": names[1:]}
    return options


def _pair_enable_with_disable(options: dict[str, Record]) -> None:
    for name, record in options.items():
        for prefix, inverse in (("--enable-", "--disable-"), ("--disable-", "--enable-")):
            if record.get("negatable") and name.startswith(prefix):
                record["inverse"] = inverse + name.removeprefix(prefix)


def _variables(source: Source) -> dict[str, str]:
    """Each variable that the release reads, with its default."""
    path = source.root / "vllm/envs.py"
    body = source.tree(path).body
    names = source.value(path, dict(assignments(body))["environment_variables"])
    declared = dict(assignments([n for top in body if isinstance(top, ast.If) for n in top.body]))
    defaults = {name: source.constant(path, declared.get(name)) for name in names}
    return {
        name: str(default) if isinstance(default, int | float | str) else ""
        for name, default in defaults.items()
        if name.startswith("VLLM_")
    }


def _architectures(source: Source) -> dict[str, str]:
    package = "vllm.model_executor.models"
    path = source.module(f"{package}.registry") or source.module(package)
    assert path
    architectures = {}
    for table, entries in assignments(source.tree(path).body):
        if not (table.endswith("_MODELS") and isinstance(entries, ast.Dict)):
            continue
        for key, entry in zip(entries.keys, entries.values, strict=True):
            if key and isinstance(entry, ast.Tuple):
                module, name = source.value(path, entry)
                home = source.module(module if "." in module else f"{package}.{module}")
                architectures[source.value(path, key)] = _support(source, home, name)
            elif key and table in ("_PREVIOUSLY_SUPPORTED_MODELS", "_OOT_SUPPORTED_MODELS"):
                architectures.setdefault(source.value(path, key), "removed")
    return architectures


def _support(source: Source, home: Path | None, name: str) -> str:
    """What a model's class supports. A class that cannot be found is given every support."""
    lineage = [cls for _, cls in source.lineage(home, name)]
    # The interfaces came after 0.6, and before then the engine kept lists of its own.
    interfaces = _text(source.module("vllm.model_executor.models.interfaces"))
    names = {cls.name for cls in lineage}
    attributes = {target for cls in lineage for target, _ in assignments(cls.body)}
    return " ".join(
        support
        for support, interface in _INTERFACES.items()
        if interface in names
        or f"supports_{support}" in attributes
        or not (lineage and interface in interfaces)
    )


def _model_types(source: Source, configs: Path | None) -> list[str]:
    """The model types whose config class the engine has, so that it needs no remote code."""
    match source.find(configs, "_CONFIG_REGISTRY"):
        case (_, ast.Call() as call):
            spread = [one.value for one in call.keywords if one.arg is None]
            keys = [key for table in spread for key in source.constant(configs, table) or ()]
            return [*keywords(call), *keys]
        case (_, ast.Dict(names)):
            return [source.constant(configs, name) for name in names if name]
    return []
