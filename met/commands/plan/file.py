"""The `plan` format: a line for each fact, so that a diff shows just what moved.

    schema 1
    plan digest=... engine=vllm@0.24 ...        a table's fields as key=value
    group mlp.down_proj linear 64 0-63 ...      the columns that the `#` line names
    note "..." code=... level=...               a finding
    end

Text with a space or a quote in it is a JSON string, and `-` is a figure that cannot be given.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from met.commands.plan.document import PlanDocument
from met.errors import MetError
from met.files import UPGRADE, check_schema, convert, parse_json
from met.render.text import SCHEMA as JSON_SCHEMA

PLAN_SCHEMA = 1  # An added key or column leaves this number alone.
_HEADER = ("digest", "engine", "target", "precision", "runs", "verdict")
_TABLES = ("model", "device", "layout", "step", "server", "memory", "time")
COLUMNS = (
    *("site", "op", "count", "layers", "kernel", "weight_format", "activation_format"),
    *("kv_format", "execution", "device_execution", "gap", "rule"),
)
_BARE = re.compile(r"[A-Za-z(][\w./@()+-]*", re.ASCII)
_WORD = re.compile(r'(?:(\w+)=)?("(?:[^"\\]|\\.)*"|[^\s"]+)')
_CONSTANTS = {"-": None, "true": True, "false": False}
_LARGEST = 1e30  # This is above any count of bytes or FLOPs, and is safe to turn into a float.
_SAVE_AGAIN = "save it again with `met plan --format plan --out FILE`, or `met circuit matrix`"


def plan_file(plan: PlanDocument) -> str:
    data = msgspec.to_builtins(plan)
    header = {key: data[key] for key in _HEADER if data[key] is not None}
    lines = [f"schema {PLAN_SCHEMA}", _line("plan", header)]
    lines += [_line(name, data[name]) for name in _TABLES]
    lines.append(f"# {' '.join(COLUMNS)}")
    for group in data["groups"]:
        lines.append(" ".join(["group", *(_word(group[column]) for column in COLUMNS)]))
    for route in data["routes"]:
        lines.append(_line("route", route))
        lines += [_line("  arm", kernel) for kernel in route["kernels"]]
    for finding in msgspec.to_builtins(plan.all_findings):
        fields = {key: value for key, value in finding.items() if value and key != "text"}
        lines.append(_line(f"note {_word(finding['text'])}", fields if finding["code"] else {}))
    return "\n".join([*lines, "end\n"])


def stored_facts(plan: PlanDocument) -> dict[str, Any]:
    """Every single value that a saved plan holds, by its path in the plan's JSON."""
    facts = {key: getattr(plan, key) for key in _HEADER}
    for name in _TABLES:
        fields = _scalars(msgspec.to_builtins(getattr(plan, name)))
        facts |= {f"{name}.{key}": value for key, value in fields.items()}
    return facts


def parse_plan(text: str, source: Path) -> PlanDocument:
    """Read a plan saved with `--format plan` or `--format json`."""
    is_json = text.lstrip().startswith("{")
    data = parse_json(text, source) if is_json else _parse_lines(text, source)
    try:
        check_schema(data, source, JSON_SCHEMA if is_json else PLAN_SCHEMA)
        _check_numbers(data, source)
        return convert(data, PlanDocument, source)
    except MetError as error:
        if error.fix != UPGRADE:
            error.fix = _SAVE_AGAIN
        raise


def _check_numbers(value: object, source: Path, field: str = "") -> None:
    if isinstance(value, dict):
        for key, member in value.items():
            _check_numbers(member, source, f"{field}.{key}" if field else key)
    elif isinstance(value, list):
        for index, member in enumerate(value):
            _check_numbers(member, source, f"{field}[{index}]")
    elif isinstance(value, int | float) and not -_LARGEST <= value <= _LARGEST:
        cause = f"is not a number from -{_LARGEST:g} to {_LARGEST:g}"
        raise MetError(cause, file=source, field=field, fix=_SAVE_AGAIN)


def _parse_lines(text: str, source: Path) -> dict[str, Any]:
    data: dict[str, Any] = {"groups": [], "routes": [], "findings": [], "notes": []}
    lines = [
        (number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    ]
    if not lines or not lines[0][1].startswith("schema "):
        cause = f"is not a saved plan: it does not begin with `schema {PLAN_SCHEMA}` or `{{`"
        raise MetError(cause, file=source, line=1, fix=_SAVE_AGAIN)
    if lines[-1][1] != "end":
        cause = "is cut short: its last line is not `end`"
        raise MetError(cause, file=source, line=lines[-1][0], fix=_SAVE_AGAIN)
    columns: Sequence[str] = COLUMNS
    for number, line in lines[:-1]:
        try:
            if not line.startswith("#"):
                _parse_line(line, columns, data)
            elif {"site", "op", "kernel"} <= set(line.split()):  # Any other `#` line is a comment.
                columns = line[1:].split()
        except (ValueError, IndexError, RecursionError):
            raise MetError("cannot be read", file=source, line=number, fix=_SAVE_AGAIN) from None
    return data


def _parse_line(line: str, columns: Sequence[str], data: dict[str, Any]) -> None:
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
            data["groups"].append(dict(zip(columns, (value for _, value in words), strict=True)))
        case "route":
            data["routes"].append(dict(words) | {"kernels": []})
        case "arm":
            data["routes"][-1]["kernels"].append(dict(words))
        case "note":
            data["notes"].append(words[0][1])
            if "code" in dict(words):
                data["findings"].append(dict(words[1:], text=words[0][1]))
        case _ if kind in _TABLES and kind not in data:
            data[kind] = dict(words)
        case _:
            raise ValueError("an unknown line, or a table given twice")


def _scalars(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if not isinstance(value, dict | tuple)}


def _line(start: str, fields: dict[str, Any]) -> str:
    return " ".join([start, *(f"{key}={_word(value)}" for key, value in _scalars(fields).items())])


def _word(value: object) -> str:
    if isinstance(value, str) and _BARE.fullmatch(value) and value not in _CONSTANTS:
        return value
    return "-" if value is None else json.dumps(value)


def _value(word: str) -> Any:
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    return word if _BARE.fullmatch(word) else json.loads(word)
