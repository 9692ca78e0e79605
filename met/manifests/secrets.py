"""Put a gap in the place of each secret, before a launch leaves this package."""

import re
from collections.abc import Mapping, Sequence

from met.manifests.values import gaps, opaque
from met.secrets import SECRET_SHAPE, SECRET_WORD, is_secret

_NAMED_VALUE = re.compile(
    rf"((?:\b|_)(?:{SECRET_WORD}|sig|signature)(?:[\"']\s*:\s*[\"']|=))[^\"'&,]+", re.IGNORECASE
)
_SHORTEST_SECRET = 8  # A shorter value, such as `1` or `none`, also stands in innocent words.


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
        word = SECRET_SHAPE.sub(opaque("SECRET"), word)
        masked.append(_NAMED_VALUE.sub(rf"\1{opaque('SECRET')}", word))
    return masked
