"""Match module names against a config's lists, as vLLM does, in bounded time."""

import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from met.checkpoint.fields import Fields

MAX_PATTERN_CHARACTERS = 2000
MAX_PATTERNS = 20_000
REGEX_SECONDS = 0.25  # for one match; a sound pattern takes microseconds
_ROOTS = ("model.language_model.", "language_model.model.", "backbone.", "model.")

Matcher = Callable[[str], bool]


def bare(name: str) -> str:
    """A name without its root: exporters and engines spell that in several ways."""
    for root in (*_ROOTS, "language_model."):
        if name.startswith(root):
            return name.removeprefix(root)
    return name


@lru_cache(maxsize=64)
def spellings(name: str) -> tuple[str, ...]:
    rest = bare(name)
    if name.startswith(_ROOTS):
        return tuple(root + rest for root in _ROOTS)
    return (rest, f"language_model.{rest}") if rest == "lm_head" else (name,)


def listed(q: Fields, key: str | tuple[str, ...]) -> list[str]:
    names = q.items(key, str)
    if len(names) > MAX_PATTERNS:
        field = key if isinstance(key, str) else key[0]
        raise q.error(field, f"has more than {MAX_PATTERNS:,} entries", "shorten the list")
    return [name for name in names if name]


def exactly(names: Iterable[str]) -> Matcher:
    known = {bare(name) for name in names}
    return lambda name: bare(name) in known


def containing(pieces: Iterable[str]) -> Matcher:
    candidates = _by_layer(pieces)

    def matches(name: str) -> bool:
        text = "\n".join(spellings(name))
        return any(piece in text for piece in candidates(name))

    return matches


def globs(patterns: Iterable[str]) -> Matcher:
    wild = [pattern[:MAX_PATTERN_CHARACTERS] for pattern in patterns if set(pattern) & set("*?[")]
    candidates = _by_layer(wild)

    def matches(name: str) -> bool:
        return any(
            _glob(spelling, pattern) for pattern in candidates(name) for spelling in spellings(name)
        )

    return matches


def _glob(name: str, pattern: str) -> bool:
    # Exporters write hundreds of plain prefixes, and compiling each would cost more than a plan.
    if not set(pattern[:-1]) & set("*?[") and pattern.endswith("*"):
        return name.startswith(pattern[:-1])
    return fnmatchcase(name, pattern)


def _by_layer(patterns: Iterable[str]) -> Callable[[str], list[str]]:
    """File the patterns that name one layer under it, so that a name meets only its own."""

    def layer_of(text: str) -> str | None:
        found = re.search(r"layers\.(\d+)\.", text)
        return found[1] if found else None

    filed: dict[str | None, list[str]] = {}
    for pattern in patterns:
        filed.setdefault(layer_of(pattern), []).append(pattern)
    anywhere = filed.pop(None, [])
    return lambda name: anywhere + filed.get(layer_of(name), [])


def regexes(q: Fields, key: str, patterns: Iterable[str]) -> Matcher:
    """Anchored at the start, as `re.match` is. The `regex` module can be given a deadline."""
    compiled = [_compile(q, key, pattern) for pattern in patterns]

    def matches(name: str) -> bool:
        for each in compiled:
            try:
                if any(each.match(text, timeout=REGEX_SECONDS) for text in spellings(name)):
                    return True
            except TimeoutError:
                cause = f"the pattern {each.pattern[:60]!r} takes too long to match"
                raise q.error(key, cause, "remove its nested repeats") from None
        return False

    return matches


def _compile(q: Fields, key: str, pattern: str) -> Any:
    import regex

    if len(pattern) > MAX_PATTERN_CHARACTERS:
        cause = f"a pattern is longer than {MAX_PATTERN_CHARACTERS} characters"
        raise q.error(key, cause, "split it into several")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        cause = f"{pattern[:60]!r} is not a regular expression ({error})"
        raise q.error(key, cause, "mend the pattern") from None
