"""Say how two runs of one case differ, and how much each difference matters."""

import csv
import html
import json
import re
import shlex
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

# A run's exit codes, streams and written files, by names such as "stdout" and "file plan.html".
Outputs = dict[str, str]


class Kind(IntEnum):
    IDENTICAL = 0
    ADDED = 1
    REWORDED = 2
    ACCEPTED = 3
    CHANGED = 4


@dataclass(frozen=True)
class Difference:
    kind: Kind
    text: str


_ANSWERS = "yes|no|unknown|native|measured|borrowed|extrapolated|roofline|memory|compute"
# The parts of a text that rewording leaves alone.
_FACT = re.compile(
    rf"""
    (?<![\w-])--[a-z][\w-]*                         # a flag
    | \b[A-Za-z][\w.]*_\w+ | \b[A-Za-z]+\d\w*       # a name, such as flash_attn_3 or bf16
    | \d+(?:,\d{{3}})*(?:\.\d+)?                    # a number
    | (?<=\d\ )(?:[num]?s|[KMGT]i?B)\b              # its unit
    | (?:(?<=\ \ )|(?<=[|:]\ )|(?<=\*\*))           # an answer that starts a cell and is no phrase
      (?:{_ANSWERS})\b(?!\ [a-z])
    """,
    re.VERBOSE,
)
# These keys hold words with spaces between them, but scripts run them.
_COMMAND_KEY = re.compile(r"command$")


def compare(old: Outputs, new: Outputs) -> list[Difference]:
    found = [Difference(Kind.ADDED, f"{name} is new") for name in new if name not in old]
    for name, before in old.items():
        after = new.get(name)
        if after is None:
            found.append(Difference(Kind.CHANGED, f"{name} is gone"))
        elif after != before:
            found += _compare_output(name, before, after)
    return found


def _compare_output(name: str, old: str, new: str) -> list[Difference]:
    if name.startswith(("exit", "binary")):
        return [Difference(Kind.CHANGED, f"{name}: {old} -> {new}")]
    old_data, new_data = _parse(name, old), _parse(name, new)
    if old_data is None:
        found = list(_compare_text(name, _visible(old), _visible(new)))
    elif new_data is None:
        found = [Difference(Kind.CHANGED, f"{name} can no longer be parsed")]
    else:
        found = list(_compare_data(f"{name} ", old_data, new_data))
    return found or [Difference(Kind.REWORDED, f"{name} is laid out differently")]


def _parse(name: str, text: str) -> Any:
    """The data of an output that programs read, or None for one that people read."""
    with suppress(ValueError):
        if text.startswith(("{", "[")) and not name.endswith(".toml"):
            return json.loads(text)
        if text.startswith("schema 1\n"):
            return _parse_plan(text)
        if name.endswith(".toml"):
            return tomllib.loads(text)
        if re.match(r"\w+(,\w+)+\r?\n", text):
            return list(csv.DictReader(text.splitlines(keepends=True)))
    return None


def _parse_plan(text: str) -> dict[str, list[Any]]:
    """A saved plan's lines by their first word. The code under test must not be its own judge."""
    lines: dict[str, list[Any]] = {"notes": []}
    columns: list[str] = []
    for kind, *words in map(shlex.split, text.splitlines()):
        if kind == "#":
            columns = words
        elif kind == "note":
            lines["notes"] += words
        elif kind == "group":
            lines.setdefault(kind, []).append(dict(zip(columns, words, strict=True)))
        else:
            lines.setdefault(kind, []).append(dict(word.partition("=")[::2] for word in words))
    return lines


def _compare_data(path: str, old: Any, new: Any) -> Iterator[Difference]:
    if isinstance(old, dict) and isinstance(new, dict):
        yield from (Difference(Kind.ADDED, f"{path}.{key} is new") for key in new if key not in old)
        for key in old:
            if key in new:
                yield from _compare_data(f"{path}.{key}", old[key], new[key])
            else:
                yield Difference(Kind.CHANGED, f"{path}.{key} is gone")
    elif isinstance(old, list) and isinstance(new, list):
        if path.endswith(".notes") and all(isinstance(note, str) for note in old + new):
            # Notes may be split, joined or put in another order.
            yield from _compare_text(path, "\n".join(old), "\n".join(new))
        elif len(old) != len(new):
            yield Difference(Kind.CHANGED, f"{path}: {len(old)} items -> {len(new)}")
        else:
            for index, pair in enumerate(zip(old, new, strict=True)):
                yield from _compare_data(f"{path}.{index}", *pair)
    elif _is_prose(old) and _is_prose(new) and not _COMMAND_KEY.search(path):
        yield from _compare_text(path, old, new)
    elif old != new or isinstance(old, bool) != isinstance(new, bool):
        yield Difference(Kind.CHANGED, f"{path}: {json.dumps(old)} -> {json.dumps(new)}")


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and " " in value


def _visible(text: str) -> str:
    """The words of a page, with two spaces where a tag was. Any other text is left as it is."""
    if not text.lower().startswith("<!doctype html"):
        return text
    body = re.sub(r"<(style|script)\b.*?</\1>", "", text, flags=re.DOTALL)
    lines = re.sub(r"</(tr|p|li|dd|h\d|text)>", "\n", body)
    return html.unescape(re.sub(r"<[^>]*>", "  ", lines))


def _compare_text(name: str, old: str, new: str) -> Iterator[Difference]:
    if old == new:
        return
    old_lines, new_lines = Counter(old.splitlines()), Counter(new.splitlines())
    arrived = list((new_lines - old_lines).elements())
    # A line that only moved its padding, or only its figures, has the same words as before.
    by_wording: dict[str, list[list[str]]] = {}
    for line in arrived:
        by_wording.setdefault(_wording(line), []).append(_facts(line))
    kept = {fact for line in arrived for fact in _facts(line)}
    kept |= {fact for fact in _facts(new) if fact.startswith("--")}
    changes = []
    for line in (old_lines - new_lines).elements():
        facts, twins = _facts(line), by_wording.get(_wording(line))
        if twins and facts not in twins:
            changes.append(f"{' '.join(facts)} -> {' '.join(twins[0])}, in: {_squeezed(line)}")
        elif lost := [fact for fact in facts if fact not in kept]:
            changes.append(f"lost {' '.join(lost)}, from: {_squeezed(line)}")
    if old.strip() and not new.strip() and not changes:
        changes.append("is now empty")
    yield from (Difference(Kind.CHANGED, f"{name}: {change}") for change in changes)
    if not changes:
        yield Difference(Kind.REWORDED, f"{name} is reworded")


def _facts(text: str) -> list[str]:
    return [fact.replace(",", "") for fact in _FACT.findall(text)]


def _wording(line: str) -> str:
    return _squeezed(_FACT.sub(lambda fact: fact[0] if fact[0].startswith("--") else "#", line))


def _squeezed(line: str) -> str:
    return " ".join(line.split())
