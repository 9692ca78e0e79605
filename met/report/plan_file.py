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

from met.errors import MetError
from met.files import convert, parse_json
from met.report.plan_document import PlanDocument
from met.report.text import SCHEMA

_HEADER = ("digest", "engine", "target", "precision", "runs")
_TABLES = ("model", "device", "layout", "step", "server", "memory", "time")
_GROUP = (
    *("site", "op", "count", "layers", "kernel", "weight_format", "activation_format"),
    *("kv_format", "execution", "device_execution", "gap", "rule"),
)
_BARE = re.compile(r"[A-Za-z(][\w./@()+-]*", re.ASCII)
_WORD = re.compile(r'(?:(\w+)=)?("(?:[^"\\]|\\.)*"|[^\s"]+)')
_CONSTANTS = {"-": None, "true": True, "false": False}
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
    if data.get("schema") != SCHEMA:
        cause = f"is {data.get('schema')!r}, and this met reads {SCHEMA}"
        raise MetError(
            cause, file=source, field="schema", fix="upgrade met, or save the plan again"
        )
    try:
        return convert(data, PlanDocument, source)
    except MetError as error:
        error.fix = _SAVE_AGAIN
        raise


def _parse_lines(text: str, source: Path) -> dict[str, Any]:
    data: dict[str, Any] = {"groups": [], "routes": [], "notes": []}
    lines = [
        (number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    ]
    if not lines or not lines[0][1].startswith("schema "):
        raise MetError("is not a saved plan", file=source, line=1, fix=_SAVE_AGAIN)
    if lines[-1][1] != "end":
        cause = "is cut short: its last line is not `end`"
        raise MetError(cause, file=source, line=lines[-1][0], fix=_SAVE_AGAIN)
    for number, line in lines[:-1]:
        try:
            if not line.startswith("#"):
                _parse_line(line, data)
        except (ValueError, IndexError):
            raise MetError("cannot be read", file=source, line=number, fix=_SAVE_AGAIN) from None
    return data


def _parse_line(line: str, data: dict[str, Any]) -> None:
    kind, _, rest = line.partition(" ")
    words = [(key, _value(word)) for key, word in _WORD.findall(rest)]
    match kind:
        case "schema":
            data["schema"] = words[0][1]
        case "plan":
            data.update((key, value) for key, value in words if key in _HEADER)
        case "group":
            data["groups"].append(dict(zip(_GROUP, (value for _, value in words), strict=True)))
        case "route":
            data["routes"].append(dict(words) | {"kernels": []})
        case "arm":
            data["routes"][-1]["kernels"].append(dict(words))
        case "note":
            data["notes"].append(words[0][1])
        case _ if kind in _TABLES:
            data[kind] = dict(words)
        case _:
            raise ValueError(kind)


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
