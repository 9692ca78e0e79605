"""Put a gap in the place of each secret, before a launch leaves this package."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from met.manifests.values import gaps, opaque

_SECRET = r"(?:token|keys?|apikey|secrets?|password|passwd|pass|credentials?|auth|authorization)"
_SECRET_NAME = re.compile(
    rf"(?:^|[_.-]){_SECRET}$|secret|password|^--(api(.k\w*)?|hf.t\w*)$", re.IGNORECASE
)
_WITHIN_A_VALUE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{16,}|sk-[\w-]{12,}|gh[pousr]_\w{20,}|nvapi-[\w-]{12,}|AKIA\w{16})"
    r"|(?<=://)[^/@\s]{1,500}(?=@)"
    rf"|(?:(?:\b|_)(?:{_SECRET}|sig|signature)(?:[\"']\s*:\s*[\"']|=))(?P<value>[^\"'&,]+)",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 8  # A shorter value, such as `1` or `none`, also stands in innocent words.


@lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def without_secrets(words: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Mask the values of secret flags and variables, and whatever has a token's shape."""
    held = {
        value: opaque(name)
        for name, value in variables.items()
        if is_secret(name) and len(value) >= _SHORTEST_SECRET and not gaps(value)
    }
    masked, gap = [], ""
    for word in words:
        flag, equals, _ = word.partition("=")
        if word.startswith("--") or re.fullmatch(r"-[A-Za-z]{1,4}", flag):
            gap = opaque(re.sub(r"\W", "_", flag.lstrip("-")).upper()) if is_secret(flag) else ""
            word = flag + equals + gap if gap and equals else word
            gap = "" if equals else gap
        elif gap:
            word = gap
        for value, name in held.items():
            word = word.replace(value, name)
        masked.append(_WITHIN_A_VALUE.sub(_masked, word))
    return masked


def _masked(found: re.Match[str]) -> str:
    return found[0].removesuffix(found["value"] or found[0]) + opaque("SECRET")
