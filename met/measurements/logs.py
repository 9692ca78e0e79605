"""Read an engine's log: what it ran, the figures that it gave, and how the start ended.

Patterns are searched for anywhere in a line, so the prefixes that Docker, Kubernetes, Ray and
journald add need no rules.
"""

import json
import re
from bisect import bisect
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate
from typing import get_args

from msgspec import Struct

from met.errors import MetError
from met.measurements.log_rules import LogRules, Message, Patterns, Rank, Stage

_RANKS = get_args(Rank)
# Colours also come with their escape spelt out by journald or a shell, or lost in a paste.
_COLOUR = re.compile(
    r"(?:\x1b|#033|\\(?:033|x1b|u001b)|\^\[|␛|\ufffd)\[[\d;?]*[A-Za-z]|\[[\d;]{1,9}m"
)
_RANK_TAG = re.compile(r"\b[DPT]P\d+\b")
_FRAME = re.compile(r'File "(?:[^"\n]*/)?([\w.-]+)", line (\d+)')
_JSON_KEYS = ("log", "MESSAGE", "message", "msg", "textPayload", "exc_info")
_LINE_CHARACTERS = 2000  # An error's message is matched this far.
_NEAR_CHARACTERS = 1 << 16  # Lines this near to a marker may belong with it.
_MOST_SUSPECT_LINES = 50_000
_SAMPLE_CHARACTERS = 1 << 18  # This much of each end of a log decides whose it is.


class Sighting(Struct, frozen=True):
    """A known message, where the log has it."""

    message: Message
    groups: dict[str, str]
    words: str = ""  # These are the engine's own, and may hold a secret.


class Log(Struct, frozen=True, kw_only=True):
    engine: str
    text: str  # This is the part up to the server's being ready, in the start that is described.
    starts: int
    started: bool | None
    facts: dict[str, str]
    stage: Stage | None  # The log had reached this when it failed or ended.
    failure: Sighting | None
    warnings: tuple[Sighting, ...]


def plain_log(text: str) -> str:
    """The engine's own lines, without their colours or the JSON that a collector wraps them in."""
    text = re.sub(r'(?m)^\{ ?".*\}$', lambda line: _unwrapped(line[0]), text)
    return _COLOUR.sub("", text).replace("\xa0", " ")  # A paste from a web page has hard spaces.


def is_wrapped(line: str) -> bool:
    return len(line) < _NEAR_CHARACTERS and _unwrapped(line) != line


def _unwrapped(line: str) -> str:
    with suppress(ValueError, RecursionError, AttributeError):
        record = json.loads(line)
        if parts := [record[key] for key in _JSON_KEYS if isinstance(record.get(key), str)]:
            return "\n".join(parts).removesuffix("\n")
    return line


def read_log(text: str, engines: dict[str, LogRules]) -> Log:
    """Describe the last start in a log, or the one before if only that one has failed yet."""
    sample = text[:_SAMPLE_CHARACTERS] + text[_SAMPLE_CHARACTERS:][-_SAMPLE_CHARACTERS:]

    def seen(patterns: Iterable[str]) -> int:
        return sum(bool(re.search(pattern, sample)) for pattern in patterns)

    evidence = {name: seen(rules.marks) for name, rules in engines.items()}
    if not any(evidence.values()):
        for name, rules in engines.items():
            evidence[name] = seen(rules.facts) + seen(cause.pattern for cause in rules.cause)
    engine = max(evidence, key=evidence.__getitem__)
    if not evidence[engine]:
        fix = "give a server's output, stdout and stderr together, or a benchmark's JSON"
        raise MetError("is not a log of vLLM or SGLang, nor a benchmark's result", fix=fix)
    rules = engines[engine]
    begins = sorted(found.start() for one in rules.begins for found in re.finditer(one, text))
    cuts = [0, *begins[1:], len(text)]
    log = _read_start(engine, rules, text[cuts[-2] :], len(cuts) - 1)
    if log.started is None and len(cuts) > 2:
        earlier = _read_start(engine, rules, text[cuts[-3] : cuts[-2]], log.starts)
        log = earlier if earlier.started is False else log
    # A start logs its version just before its arguments, so the nearest one is its own.
    before = text[max(cuts[-2] - _NEAR_CHARACTERS, 0) : cuts[-2]].split("\n")
    if version := _facts("\n".join(reversed(before)), rules).get("version"):
        log.facts.setdefault("version", version)
    return log


def _read_start(engine: str, rules: LogRules, text: str, starts: int) -> Log:
    failed = (found.start() for one in rules.never_ready for found in re.finditer(one, text))
    ready = _first(rules.ready, text, max(failed, default=0))
    fatal = _first(rules.fatal, text, ready or 0)
    # A running server logs errors in single requests, and lives on.
    if ready is None:
        lines = text.split("\n")
    else:
        lines = [] if fatal is None else text[max(fatal - _NEAR_CHARACTERS, ready) :].split("\n")
    failure, line = _failure(lines[-_MOST_SUSPECT_LINES:], rules)
    _, stage = _stage(lines[-_MOST_SUSPECT_LINES:][:line], rules)
    started = True if ready is not None else False if failure else None
    if started is None and _first(rules.listening, text) is not None:
        started = True
    head = text if ready is None else text[: ready + _NEAR_CHARACTERS]
    seen = ((warning, re.search(warning.pattern, text)) for warning in rules.warning)
    return Log(
        engine=engine,
        text=head,
        starts=starts,
        started=started,
        facts=_facts(head, rules),
        stage=rules.stage[-1] if started and rules.stage else stage,
        failure=failure,
        warnings=tuple(Sighting(warning, found.groupdict("")) for warning, found in seen if found),
    )


def _first(patterns: Patterns, text: str, start: int = 0) -> int | None:
    matches = (re.compile(pattern).search(text, start) for pattern in patterns)
    return min((found.start() for found in matches if found), default=None)


def _failure(lines: list[str], rules: LogRules) -> tuple[Sighting | None, int]:
    """The first error of the best rank, with the index of its line."""
    harmless = re.compile("|".join(rules.harmless))
    lines = [line[:_LINE_CHARACTERS] for line in lines]
    suspects = ["" if harmless.search(line) else line for line in lines]
    text, ends = "\n".join(suspects), list(accumulate(len(line) + 1 for line in suspects))
    fix = "met does not know this error. Search the engine's issues for it."
    unknown = Message(
        "unrecognised_error", "|".join(rules.errors), "It failed$during.", fix, {}, True, "general"
    )
    claimed: dict[int, tuple[Message, re.Match[str]]] = {}
    for message in (*sorted(rules.cause, key=lambda cause: _RANKS.index(cause.rank)), unknown):
        for found in re.finditer(message.pattern, text, re.MULTILINE):
            claimed.setdefault(bisect(ends, found.start()), (message, found))
    if not claimed:
        return None, len(lines)
    fatal = _first(rules.fatal, text)

    def order(line: int) -> tuple[int, bool, int]:
        # A library may log an error and go on, so what follows the engine's own alarm is likelier.
        rank = claimed[line][0].rank
        return _RANKS.index(rank), rank != "specific" and ends[line] <= (fatal or 0), line

    line = min(claimed, key=order)
    message, found = claimed[line]
    if fatal is None and message.rank != "specific" and _stage(lines, rules)[0] > max(claimed):
        return None, len(lines)  # The start went on after the error.
    error = re.search(unknown.pattern, lines[line])
    words = error[0].lstrip(": ") if error else text[found.start() : ends[line] - 1]
    above = "\n".join(lines[max(line - 4, 0) : line])
    if message is unknown and (frames := _FRAME.findall(above)):
        # A bare assert says nothing but its own source.
        words = " ".join([f"{':'.join(frames[-1])}:", words, *re.findall(r"assert .*", above)[-1:]])
    return Sighting(message, found.groupdict(""), words), line


def _stage(lines: list[str], rules: LogRules) -> tuple[int, Stage | None]:
    """The last stage that these lines reach, with the index of the line that shows it."""
    patterns = [(re.compile(stage.pattern), stage) for stage in rules.stage]
    for index in reversed(range(len(lines))):
        for pattern, stage in patterns:
            if pattern.search(lines[index]):
                return index, stage
    return -1, None


def _facts(text: str, rules: LogRules) -> dict[str, str]:
    facts: dict[str, str] = {}
    for pattern in rules.facts:
        if found := re.search(pattern, text):
            facts = {name: value for name, value in found.groupdict().items() if value} | facts
    loads, pools = _of_one_rank(rules.loads, text), _of_one_rank(rules.pools, text)
    for name, sizes in (("weights", loads[:1]), ("draft_weights", loads[1:]), ("kv_cache", pools)):
        if sizes:
            facts[f"{name}_gib"] = "+".join(sizes)
    return facts


def _of_one_rank(pattern: str, text: str) -> list[str]:
    """The sizes in each line of the first rank that logs such a line."""
    by_rank: dict[tuple[str, ...], list[str]] = {}
    for found in re.finditer(pattern, text) if pattern else ():
        prefix = text[max(found.start() - 200, 0) : found.start()].rpartition("\n")[2]
        rank = tuple(_RANK_TAG.findall(prefix))
        by_rank.setdefault(rank, []).extend(filter(None, found.groups()))
    return next(iter(by_rank.values()), [])
