"""Text with gaps in it. A gap names a value that the files do not give, and stays in its word."""

import re
import shlex
from collections.abc import Iterable, Mapping

from met.errors import MetError
from met.files import wrong_file

MAX_VALUE_CHARACTERS = 1 << 18
# These are noncharacters, which Unicode keeps for a program's own use.
_UNSET, _OPAQUE, _END = "\ufdd0", "\ufdd1", "\ufdd2"
GAP = re.compile(f"[{_UNSET}{_OPAQUE}]([^{_END}]{{0,200}}){_END}")
_PINNED = re.compile(r"(vllm|sglang|tensorrt.llm)(?:\[[\w,-]*\])?(?:==|@)v?(\d[\w.]*)")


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
        if word.startswith("~/"):  # In quotes, a tilde is no longer the home folder.
            return "~" + shell_line([word[1:]])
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
        raise wrong_file(f"holds a value beyond the limit of {MAX_VALUE_CHARACTERS:,} characters")
    return value


def uses_default(operator: str, value: str) -> bool:
    """Whether `${NAME-default}` or one of its kin takes the variable to be missing."""
    return is_unset(value) or (operator.startswith(":") and not value)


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


def pinned_versions(words: Iterable[str]) -> dict[str, str]:
    """The engines that words such as `vllm==0.24.0` install."""
    pins = filter(None, map(_PINNED.fullmatch, words))
    return {"trtllm" if "tensorrt" in pin[1] else pin[1]: pin[2] for pin in pins}
