"""The `plan` format: a line for each fact, so that a diff shows just what moved.

    schema 1
    plan digest=... engine=vllm@0.24 ...        a table's fields as key=value
    group mlp.down_proj linear 64 0-63 ...      the columns of `_GROUP`
    end

Text with a space or a quote in it is a JSON string, and `-` is a figure that cannot be given.
"""

import json
import re
from pathlib import Path
from typing import Any

import msgspec

from met.commands.plan.document import PlanDocument
from met.errors import MetError
from met.files import UPGRADE, check_schema, convert, parse_json
from met.render.text import SCHEMA

_HEADER = ("digest", "engine", "target", "precision", "runs")
_TABLES = ("model", "device", "layout", "step", "server", "memory", "time")
_GROUP = (
    *("site", "op", "count", "layers", "kernel", "weight_format", "activation_format"),
    *("kv_format", "execution", "device_execution", "gap", "rule"),
)
_BARE = re.compile(r"[A-Za-z(][\w./@()+-]*", re.ASCII)
_WORD = re.compile(r'(?:(\w+)=)?("(?:[^"\\]|\\.)*"|[^\s"]+)')
_CONSTANTS = {"-": None, "true": True, "false": False}
_LARGEST = 1e30  # far above any count of bytes or FLOPs, and safe to turn into a float
_SAVE_AGAIN = "save it again with `met plan --format plan --out FILE`, or `met circuit matrix`"


def plan_file(plan: PlanDocument) -> str:
    data = msgspec.to_builtins(plan)
    lines = [f"schema {SCHEMA}", _table("plan", {key: data[key] for key in _HEADER})]
    lines += [_table(name, data[name]) for name in _TABLES]
    lines.append(f"# {' '.join(_GROUP)}")
    lines += [" ".join(["group", *(_word(each[key]) for key in _GROUP)]) for each in data["groups"]]
    for route in data["routes"]:
        lines.append(_table("route", route))
        lines += [_table("  arm", kernel) for kernel in route["kernels"]]
    lines += [f"note {_word(note)}" for note in plan.notes]
    return "\n".join([*lines, "end\n"])


def parse_plan(text: str, source: Path) -> PlanDocument:
    """Read a plan saved with `--format plan` or `--format json`."""
    data = parse_json(text, source) if text.lstrip().startswith("{") else _parse_lines(text, source)
    try:
        check_schema(data, source, SCHEMA)
        _check_numbers(data, source)
        return convert(data, PlanDocument, source)
    except MetError as error:
        if error.fix != UPGRADE:
            error.fix = _SAVE_AGAIN
        raise


def _check_numbers(value: object, source: Path, field: str = "") -> None:
    if isinstance(value, dict):
        for key, each in value.items():
            _check_numbers(each, source, f"{field}.{key}" if field else key)
    elif isinstance(value, list):
        for index, each in enumerate(value):
            _check_numbers(each, source, f"{field}[{index}]")
    elif isinstance(value, int | float) and not -_LARGEST <= value <= _LARGEST:
        cause = f"is not a number from -{_LARGEST:g} to {_LARGEST:g}"
        raise MetError(cause, file=source, field=field, fix=_SAVE_AGAIN)


def _parse_lines(text: str, source: Path) -> dict[str, Any]:
    data: dict[str, Any] = {"groups": [], "routes": [], "notes": []}
    lines = [
        (number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    ]
    if not lines or not lines[0][1].startswith("schema "):
        cause = f"is not a saved plan: it does not begin with `schema {SCHEMA}` or `{{`"
        raise MetError(cause, file=source, line=1, fix=_SAVE_AGAIN)
    if lines[-1][1] != "end":
        cause = "is cut short: its last line is not `end`"
        raise MetError(cause, file=source, line=lines[-1][0], fix=_SAVE_AGAIN)
    for number, line in lines[:-1]:
        try:
            if not line.startswith("#"):
                _parse_line(line, data)
        except (ValueError, IndexError, RecursionError):
            raise MetError("cannot be read", file=source, line=number, fix=_SAVE_AGAIN) from None
    return data


def _parse_line(line: str, data: dict[str, Any]) -> None:
    kind, _, rest = line.partition(" ")
    words = [(key, _value(word)) for key, word in _WORD.findall(rest)]
    if len(dict(words)) < len(words) and kind != "group":
        raise ValueError("a key is given twice")
    match kind:
        case "schema":
            data["schema"] = words[0][1]
        case "plan" if "digest" not in data:
            data.update((key, value) for key, value in words if key in _HEADER)
        case "group":
            data["groups"].append(dict(zip(_GROUP, (value for _, value in words), strict=True)))
        case "route":
            data["routes"].append(dict(words) | {"kernels": []})
        case "arm":
            data["routes"][-1]["kernels"].append(dict(words))
        case "note":
            data["notes"].append(words[0][1])
        case _ if kind in _TABLES and kind not in data:
            data[kind] = dict(words)
        case _:
            raise ValueError("an unknown line, or a table given twice")


def _table(name: str, fields: dict[str, Any]) -> str:
    flat = {
        key: value for key, value in fields.items() if not isinstance(value, dict | list | tuple)
    }
    return " ".join([name, *(f"{key}={_word(value)}" for key, value in flat.items())])


def _word(value: object) -> str:
    if isinstance(value, str) and _BARE.fullmatch(value) and value not in _CONSTANTS:
        return value
    return "-" if value is None else json.dumps(value)


def _value(word: str) -> Any:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    return word if _BARE.fullmatch(word) else json.loads(word)
