"""Text with gaps in it. A gap names a value that the files do not give, and stays in its word."""

import re
import shlex
from collections import ChainMap
from collections.abc import Iterable, Mapping

from met.errors import MetError

MAX_VALUE_CHARACTERS = 1 << 18
# These are noncharacters, which Unicode keeps for a program's own use.
_UNSET, _OPAQUE, _END = "\ufdd0", "\ufdd1", "\ufdd2"
GAP = re.compile(f"[{_UNSET}{_OPAQUE}]([^{_END}]{{0,200}}){_END}")
_PINNED = re.compile(r"(vllm|sglang|tensorrt.llm)(?:\[[\w,-]*\])?(?:==|@)v?(\d[\w.]*)")
_REFERENCE = re.compile(r"\$(?:\$|(\w+)|\{(\w+)(?:(:?[-=+?])((?:[^{}]|\{[^{}]*\})*))?\})")


def unset(name: str) -> str:
    """A variable that nothing sets, so that a default takes its place."""
    return f"{_UNSET}{name[:200]}{_END}"


def opaque(name: str) -> str:
    """A value that exists only once the deployment runs, such as a command's output."""
    return f"{_OPAQUE}{name[:200]}{_END}"


def is_unset(value: str) -> bool:
    return value.startswith(_UNSET) and bool(GAP.fullmatch(value))


def gaps(*texts: str) -> list[str]:
    return list(dict.fromkeys(name for text in texts for name in GAP.findall(text)))


def shown(text: str) -> str:
    return GAP.sub(lambda gap: f"${{{gap[1]}}}", text)


def shell_line(words: Iterable[str]) -> str:
    """Words as a shell reads them back, with a variable for each gap."""

    def quoted(word: str) -> str:
        pieces = GAP.split(word)  # Text and names alternate.
        pieces[::2] = [text and shlex.quote(text) for text in pieces[::2]]
        pieces[1::2] = ['"${' + re.sub(r"\W+", "_", name) + '}"' for name in pieces[1::2]]
        return "".join(pieces) or "''"

    return " ".join(map(quoted, words))


def count(value: object) -> int | None:
    """A whole number, if the value is one."""
    return int(str(value)) if re.fullmatch(r"[0-9]{1,9}", str(value)) else None


def within_limit(value: str) -> str:
    if len(value) > MAX_VALUE_CHARACTERS:
        cause = f"holds a value beyond the limit of {MAX_VALUE_CHARACTERS:,} characters"
        raise MetError(cause, fix="check that this is the right file")
    return value


def uses_default(operator: str, value: str) -> bool:
    """Whether `${NAME-default}` or one of its kin takes the variable to be missing."""
    return is_unset(value) or (operator.startswith(":") and not value)


def interpolate(text: str, variables: Mapping[str, str]) -> str:
    """Fill `$NAME` and `${NAME:-default}`, as Compose, systemd and Dockerfiles do."""
    characters = 0

    def fill(found: re.Match[str]) -> str:
        nonlocal characters
        name, operator = found[1] or found[2], found[3] or "?"
        if not name:
            return "$"
        value = variables.get(name, unset(name))
        missing = uses_default(operator, value)
        if operator[-1] == "+":
            value = "" if missing else interpolate(found[4], variables)
        elif missing and operator[-1] != "?":
            value = interpolate(found[4], variables)
        characters += len(value)
        return value if characters <= MAX_VALUE_CHARACTERS else within_limit(" " * characters)

    return _REFERENCE.sub(fill, text)


def split_words(text: str) -> list[str]:
    """Split a command that no shell reads: quotes count, and `#` and `;` do not."""
    try:
        return shlex.split(within_limit(text).replace("\\\n", " "))
    except ValueError as error:
        cause = f"holds a command that cannot be split into words ({str(error).lower()})"
        raise MetError(cause, fix="close the quote") from None


def assignments(words: Iterable[str], outer: Mapping[str, str]) -> dict[str, str]:
    """Read `NAME=VALUE` words. A bare name passes the outer value on, if there is one."""
    parts = (word.partition("=") for word in words)
    return {
        name: value if equals else outer[name]
        for name, equals, value in parts
        if equals or name in outer
    }


def env_file(text: str | None, outer: Mapping[str, str]) -> dict[str, str]:
    """The variables of a `.env` file. Those of `outer` win where one refers to another."""
    variables: dict[str, str] = {}
    line = r"""^[ \t]*(?:export +)?(\w+) *= *(?:'([^']*)'|"((?:\\.|[^"\\])*)"|(.*))"""
    for name, literal, quoted, bare in re.findall(line, text or "", re.MULTILINE):
        value = quoted.replace('\\"', '"') or bare.partition(" #")[0].strip()
        variables[name] = literal or interpolate(value, ChainMap(dict(outer), variables))
    return variables


def pinned_versions(words: Iterable[str]) -> dict[str, str]:
    """The engines that words such as `vllm==0.24.0` install."""
    pins = filter(None, map(_PINNED.fullmatch, words))
    return {"trtllm" if "tensorrt" in pin[1] else pin[1]: pin[2] for pin in pins}
