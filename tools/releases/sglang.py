"""The tables of one SGLang release."""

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

# Each parser's names are a list of their own, or else the keys of a table in a class.
_REGISTRIES = {
    "--tool-call-parser": ("function_call.function_call_parser", "ToolCallParserEnum"),
    "--reasoning-parser": ("parser.reasoning_parser", "DetectorMap"),
}


def tables(source: Source) -> dict[str, dict[str, Any]]:
    server = source.root / "sglang/srt"
    return {
        "options": {name: tidy(record) for name, record in _options(source, server).items()},
        "variables": _variables(source, server),
        "architectures": _architectures(source, server),
        "model_types": _model_types(server),
        "traits": {"transformers_backend": ""}
        if (server / "models/transformers.py").exists()
        else {},
    }


def _options(source: Source, server: Path) -> dict[str, Record]:
    main = server / "server_args.py"
    options = {}
    for path in (main, *sorted(server.glob("arg_groups/fields/*.py"))):
        classes = [node for node in source.tree(path).body if isinstance(node, ast.ClassDef)]
        for field in (node for cls in classes for node in cls.body):
            if isinstance(field, ast.AnnAssign) and head(field.annotation) == "a":
                options |= _from_field(source, path, field)
    for call in calls(source.tree(main), "add_argument"):
        if names := spellings(call):
            options[names[0]] = from_keywords(source, main, keywords(call)) | {"aliases": names[1:]}
    for flag, (module, table) in _REGISTRIES.items():
        if registry := source.module(f"sglang.srt.{module}"):
            nodes = [node for node in ast.walk(source.tree(registry)) if isinstance(node, ast.stmt)]
            if names := source.constant(registry, dict(assignments(nodes)).get(table)):
                options[flag]["choices"] = ["auto", *names]
    if (cli := source.module("sglang.cli.serve")) and '"--model-type"' in cli.read_text():
        options["--model-type"] = {"default": "auto"}  # `sglang serve` takes it before it parses.
    if removed := source.find(main, "REMOVED_FLAGS"):
        for flag, advice in ast.literal_eval(ast.unparse(removed[1])).items():
            instead = re.findall(r"--[\w-]+", advice.split("instead")[0])
            options[flag] = {"takes": "?", "removed": True, "instead": instead}
    return options


def _from_field(source: Source, path: Path, field: ast.AnnAssign) -> dict[str, Record]:
    """This follows `add_cli_args_from_dataclass` in arg_groups/arg_utils.py."""
    given = next((keywords(call) for call in calls(field.annotation, "Arg")), {})
    notes = field.annotation.slice.elts[1:]  # type: ignore[attr-defined]
    is_described = given or any(isinstance(note, ast.Constant | ast.JoinedStr) for note in notes)
    if source.constant(path, given.get("no_cli")) or not is_described:
        return {}
    heads = {head(node) for _, node in source.members(path, field.annotation)} - {"None"}
    record = from_hint(source, path, field.annotation) if len(heads) == 1 else {}
    if "type_parser" in given:
        record.pop("takes", None)
    if heads == {"bool"} and "action" not in given:
        record["takes"] = "0"
    if "action" in given:
        extra = given.get("action_kwargs")
        pairs = zip(extra.keys, extra.values, strict=True) if isinstance(extra, ast.Dict) else ()
        given |= {source.constant(path, key): value for key, value in pairs}
    record |= field_default(source, path, field) | from_keywords(source, path, given)
    name = source.constant(path, given.get("cli_name"))
    name = name or f"--{ast.unparse(field.target).replace('_', '-')}"
    return {name: record | {"aliases": source.constant(path, given.get("aliases"))}}


def _variables(source: Source, server: Path) -> dict[str, str]:
    """Each variable that the server names, with its default where environ.py declares one."""
    texts = (path.read_text() for path in server.rglob("*.py"))
    names = {name for text in texts for name in re.findall(r"[\"'](SGL(?:ANG)?_\w+)[\"']", text)}
    variables = dict.fromkeys(names, "")
    path = source.module("sglang.srt.environ")
    for _, cls in source.lineage(path, "Envs"):
        for name, value in assignments(cls.body):
            if isinstance(value, ast.Call) and name.startswith("SGL"):
                default = source.constant(path, next(iter(value.args), None))
                variables[name] = str(default) if isinstance(default, int | float | str) else ""
    return variables


def _architectures(source: Source, server: Path) -> dict[str, str]:
    """SGLang declares no support for LoRA or images, and takes stages by a keyword of `forward`."""
    architectures = {}
    for path in sorted(server.glob("models/**/*.py")):
        if "EntryClass" not in path.read_text():
            continue
        entries = [
            value for key, value in assignments(source.tree(path).body) if key == "EntryClass"
        ]
        for name in (n.id for entry in entries for n in ast.walk(entry) if isinstance(n, ast.Name)):
            methods = [node for _, cls in source.lineage(path, name) for node in cls.body]
            forward = next((n for n in methods if getattr(n, "name", "") == "forward"), None)
            staged = not isinstance(forward, ast.FunctionDef) or (
                "pp_proxy_tensors" in ast.unparse(forward.args)
            )
            architectures[name] = "pp lora" if staged else "lora"
    return architectures


def _model_types(server: Path) -> dict[str, str]:
    paths = (*server.glob("configs/**/*.py"), *server.glob("utils/hf_transformers*/**/*.py"))
    pattern = r"model_type(?:: str)? = \"([\w-]+)\"|_CONFIG_REGISTRY\[\"([\w-]+)\"\]"
    found = (pair for path in paths for pair in re.findall(pattern, path.read_text()))
    return {declared or registered: "engine" for declared, registered in found}
