"""Read a `vllm serve` line as settings."""

import re
import shlex
from typing import Any

from msgspec import Struct

from met.engines.launchers import LAUNCHERS
from met.engines.settings import parse_count
from met.errors import MetError

MAX_COMMAND_CHARACTERS = 65_536
_SHORT = {"-tp": "tp", "-pp": "pp", "-dp": "dp", "-ep": "expert_parallel", "--model": "model"}
_READ = {flag: field for field, flag in LAUNCHERS["vllm"].flags.items()} | _SHORT
_SWITCHES = ("expert_parallel", "enforce_eager")
_FRACTIONS = ("gpu_memory_utilization", "offload_gib")
_COUNTS = ("tp", "pp", "dp", "max_model_len", "max_num_seqs", "max_num_batched_tokens")


class Command(Struct, frozen=True):
    checkpoint: str
    revision: str | None
    settings: dict[str, Any]
    ignored: tuple[str, ...]  # names alone: a value may be a secret


def read_command(line: str) -> Command:
    words = _words(line)
    start = _first_argument(words)
    ignored = [found[1] for word in words[:start] if (found := re.match(r"([A-Z_0-9]+)=", word))]
    rest, values = words[start:][::-1], dict[str, Any]()
    if rest and not rest[-1].startswith("-"):
        values["model"] = rest.pop()
    while rest:
        flag, equals, text = rest.pop().partition("=")
        if flag in ("&&", "|", ";", "&", ">", "2>&1"):
            break
        flag = flag.replace("_", "-")
        field = _READ.get(flag.replace("--no-", "--", 1))
        if field in _SWITCHES:
            values[field] = not flag.startswith("--no-")
        elif field:
            if not equals and (not rest or rest[-1].startswith("--")):
                raise _error(f"{flag} has no value")
            value = _value(field, flag, text if equals else rest.pop())
            if value is None:
                ignored.append(flag)
            values[field] = value
        elif re.match("--?[A-Za-z]", flag):
            ignored.append(flag)
    if not values.get("model"):
        raise _error("names no model right after `serve`")
    model, revision = values.pop("model"), values.pop("revision", None)
    return Command(model, revision, values, tuple(dict.fromkeys(ignored)))


def _first_argument(words: list[str]) -> int:
    """Where vLLM's own arguments begin, after any variables or wrapper."""
    for index, word in enumerate(words):
        if word == "vllm.entrypoints.openai.api_server":
            return index + 1
        if word.rpartition("/")[2] == "vllm" and words[index + 1 : index + 2] == ["serve"]:
            return index + 2
    raise _error("is not a `vllm serve` command")


def _words(line: str) -> list[str]:
    if len(line) > MAX_COMMAND_CHARACTERS:
        raise _error(f"is longer than {MAX_COMMAND_CHARACTERS:,} characters")
    try:
        return shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", line))
    except ValueError as error:
        raise _error(f"cannot be split into words ({error})") from None


def _value(field: str, flag: str, text: str) -> Any:
    if field == "max_model_len" and text in ("auto", "-1"):
        return None  # vLLM then takes the longest that fits, which a plan reports
    try:
        if field in _FRACTIONS:
            return float(text)
        return parse_count(text) if field in _COUNTS else text
    except ValueError:
        raise _error(f"{flag} is {text!r}, not a number") from None


def _error(cause: str) -> MetError:
    fix = "give it in quotes, as in 'vllm serve Qwen/Qwen3-8B --tensor-parallel-size 2'"
    return MetError(cause, field="--from-command", fix=fix)
