"""One flag's record, from a type hint or from the keywords of `add_argument`."""

import ast
from pathlib import Path
from typing import Any

from tools.releases.source import Source, keywords, last_name

Record = dict[str, Any]  # The fields of `met.engines.releases.Option`.
_KINDS = {
    "int": "int",
    "float": "float",
    "human_readable_int": "count",
    "human_readable_int_or_auto": "count",
    "json.loads": "json",
    "optional_type(json.loads)": "json",
    "lambda s: s.lower().replace('-', '_')": "name",
}
_SWITCHES = ("store_true", "store_false", "store_const", "DeprecatedStoreTrueAction")
_SWITCHES += ("DeprecatedStoreConstAction", "DeprecatedAction")


def head(node: ast.AST) -> str:
    """`list` for `list[int]`, `None` for None, and "" for a class of the wheel."""
    if isinstance(node, ast.Constant):
        return str(node.value)
    return last_name(node.value if isinstance(node, ast.Subscript) else node).lower()


def from_hint(source: Source, path: Path, hint: ast.AST) -> Record:
    """The kind, the choices and the number of values that both engines derive from a type."""
    members = source.members(path, hint)
    by_head = {head(node): (home, node) for home, node in reversed(members)}
    if "literal" in by_head:
        choices = source.constant(*by_head["literal"])
        return {} if "str" in by_head or not choices else {"choices": choices}
    for collection in ("tuple", "list", "set"):
        if collection in by_head:
            home, node = by_head[collection]
            item = getattr(node, "slice", ast.Name("str"))
            items = item.elts if isinstance(item, ast.Tuple) else [item]
            is_text = "str" in {head(one) for _, one in source.members(home, items[0])}
            element = {} if is_text else from_hint(source, home, items[0])
            return element | {"takes": "+"}
    return next(({"kind": kind} for kind in ("int", "float") if kind in by_head), {})


def from_keywords(source: Source, path: Path, given: dict[str, ast.expr]) -> Record:
    """What the keywords of `add_argument`, or of SGLang's `Arg`, say of a flag."""
    record: Record = {}
    if parser := given.get("type") or given.get("type_parser"):
        record["kind"] = _KINDS.get(ast.unparse(parser), "text")
    if "choices" in given:
        record["choices"] = source.constant(path, given["choices"])
    if "default" in given:
        record["default"] = source.constant(path, given["default"])
    if "action" in given:
        action = getattr(given["action"], "value", None)
        action = action if isinstance(action, str) else last_name(given["action"])
        if action == "BooleanOptionalAction":
            record |= {"takes": "0", "negatable": True}
        elif action in _SWITCHES:
            record["takes"] = "0"
        elif action == "StoreBoolean":
            record["takes"] = "1"
    if nargs := source.constant(path, given.get("nargs")):
        record["takes"] = nargs if nargs in ("?", "*") else "1" if nargs == 1 else "+"
    return record


def field_default(source: Source, path: Path, node: ast.AnnAssign) -> Record:
    """A field's default, and the bounds that pydantic's `Field` sets on it."""
    if not (isinstance(node.value, ast.Call) and last_name(node.value.func).lower() == "field"):
        return {"default": source.constant(path, node.value)}
    given = keywords(node.value)
    default = given.get("default") or next(iter(node.value.args), None)
    bounds = {key: source.constant(path, given.get(key)) for key in ("gt", "ge", "lt", "le")}
    bounds = {key: bound for key, bound in bounds.items() if bound is not None}
    return {"default": source.constant(path, default), "bounds": bounds}


def spellings(call: ast.Call) -> list[str]:
    """The names in a call of `add_argument`, the first long one first."""
    names = [one.value for one in call.args if isinstance(one, ast.Constant)]
    dashed = [name for name in names if isinstance(name, str) and name.startswith("-")]
    return sorted(dashed, key=lambda name: not name.startswith("--"))


def tidy(record: Record) -> Record:
    """The record as it is shipped: values as text, and nothing that is at its default."""
    record = dict(record)
    default = record.get("default")
    record["default"] = str(default) if isinstance(default, int | float | str) else None
    record["choices"] = sorted({str(choice) for choice in record.get("choices") or ()})
    usual = {"takes": "1", "kind": "text"}
    return {key: one for key, one in sorted(record.items()) if one and one != usual.get(key)}
