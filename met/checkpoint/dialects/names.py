"""Match module names against a config's lists, as vLLM does, in bounded time."""

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from math import prod
from time import process_time
from typing import Any

from met.checkpoint.fields import Fields, Keys

# These limits are assumed. No published checkpoint that we know comes near them.
MAX_PATTERN_CHARACTERS = 2000
MAX_PATTERNS = 100_000
MATCH_SECONDS = 0.25  # of CPU, for one match; a sound pattern takes microseconds
LIST_SECONDS = 1.5  # of CPU, to compile one list and hold every module against it
_MAX_UNROLLED_CHARACTERS = 200_000  # of a pattern, with its repeats written out

_INSIDE, _AROUND = "model.language_model.", "language_model.model."
_ROOTS = (_INSIDE, _AROUND, "backbone.", "model.")
# The root that vLLM gives a module, where it is not the checkpoint's.
_ENGINE_ROOTS = {_INSIDE: _AROUND, _AROUND: _INSIDE, "backbone.": "model."}
_LAYER = re.compile(r"layers\.(\d+)\.")
_WILDCARD = re.compile(r"[*?[]")
_LEAST_COUNT = re.compile(r"\{(\d+)")
_RECURSIVE_OR_VERBOSE = re.compile(r"\(\?([R&+\d]|-\d|P[>&]|[\w-]*x[\w-]*[:)])")

Matcher = Callable[[str], bool]


def bare(name: str) -> str:
    """Remove a name's root, which exporters and engines spell in several ways."""
    for root in (*_ROOTS, "language_model."):
        if name.startswith(root):
            return name[len(root) :]
    return name


def whole_experts(name: str) -> str:
    """Map the name of any routed expert's matrix to the module that holds all of the experts."""
    head, found, _ = name.partition(".experts.")
    return f"{head}.experts" if found else name


def _spellings(name: str) -> tuple[str, ...]:
    rest = bare(name)
    if name.startswith(_ROOTS):
        return tuple(root + rest for root in _ROOTS)
    return (rest, f"language_model.{rest}") if rest == "lm_head" else (name,)


def _engine_spellings(name: str) -> tuple[str, ...]:
    """vLLM renames a list's plain entries, but leaves its regular expressions as they are."""
    for root, engine_root in _ENGINE_ROOTS.items():
        if name.startswith(root):
            return name, engine_root + name[len(root) :]
    return _spellings(name) if bare(name) == "lm_head" else (name,)


def listed(q: Fields, key: Keys) -> list[str]:
    names = q.items(key, str, most=MAX_PATTERNS)
    check_list(q, key if isinstance(key, str) else next(filter(q.has, key), key[0]), names)
    return [name for name in names if name]


def check_list(q: Fields, key: str, names: Sequence[str]) -> None:
    if len(names) > MAX_PATTERNS:
        raise q.error(key, f"has more than {MAX_PATTERNS:,} entries", "shorten the list")
    if max(map(len, names), default=0) > MAX_PATTERN_CHARACTERS:
        cause = f"has an entry longer than {MAX_PATTERN_CHARACTERS:,} characters"
        raise q.error(key, cause, "split it into several")


def exactly(names: Iterable[str]) -> Matcher:
    """As in vLLM, naming any one of a layer's routed experts names them all."""
    known = {whole_experts(bare(name)) for name in names}
    return lambda name: whole_experts(bare(name)) in known


def containing(q: Fields, key: str, pieces: Iterable[str]) -> Matcher:
    candidates, on_time = _by_layer(pieces), _deadline(q, key)

    def matches(name: str) -> bool:
        on_time()
        text = "\n".join(_spellings(name))
        return any(piece in text for piece in candidates(name))

    return matches


def globs(q: Fields, key: str, patterns: Iterable[str]) -> Matcher:
    candidates, on_time = _by_layer(filter(_WILDCARD.search, patterns)), _deadline(q, key)

    def matches(name: str) -> bool:
        for pattern in candidates(name):
            on_time()
            if any(fnmatchcase(spelling, pattern) for spelling in _spellings(name)):
                return True
        return False

    return matches


def first_match(q: Fields, key: str, entries: Sequence[str]) -> Callable[[str], int | None]:
    """Make a function that finds the first entry to equal a name or, after `re:`, to match it."""
    on_time, patterns = _deadline(q, key), []
    plain: dict[str, int] = {}
    for index, entry in enumerate(entries):
        if entry.startswith("re:"):
            on_time()
            patterns.append((index, _compile(q, key, entry[3:])))
        else:
            plain.setdefault(bare(entry), index)

    def first(name: str) -> int | None:
        named, spellings = plain.get(bare(name)), _engine_spellings(name)
        for index, pattern in patterns:
            if named is not None and named < index:
                break
            on_time()
            try:
                if any(pattern.match(text, timeout=MATCH_SECONDS) for text in spellings):
                    return index
            except (TimeoutError, MemoryError):
                cause = f"the pattern {pattern.pattern[:60]!r} takes too long to match"
                raise q.error(key, cause, "remove its nested repeats") from None
        return named

    return first


def _deadline(q: Fields, key: str) -> Callable[[], None]:
    end = process_time() + LIST_SECONDS

    def on_time() -> None:
        if process_time() > end:
            cause = f"takes too long to match: over {LIST_SECONDS:g} s for all the modules"
            raise q.error(key, cause, "use fewer and simpler patterns")

    return on_time


def _by_layer(patterns: Iterable[str]) -> Callable[[str], list[str]]:
    """Index patterns by the layer that they name, so that a module is not tried against all."""

    def layer_of(text: str) -> str | None:
        found = _LAYER.search(text)
        return found[1] if found else None

    filed: dict[str | None, list[str]] = {}
    for pattern in dict.fromkeys(patterns):
        filed.setdefault(layer_of(pattern), []).append(pattern)
    anywhere = filed.pop(None, [])
    return lambda name: anywhere + filed.get(layer_of(name), [])


def _compile(q: Fields, key: str, pattern: str) -> Any:
    """Compile with `regex`, as vLLM does. Compiling has no deadline, so its cost is estimated."""
    import regex

    # Compiling writes each repeat out as often as its least count, and once more.
    counts = (int(digits.lstrip("0")[:9] or 0) + 1 for digits in _LEAST_COUNT.findall(pattern))
    unrolled = len(pattern) * prod(counts) * 2 ** pattern.count(")+")
    if unrolled > _MAX_UNROLLED_CHARACTERS or _RECURSIVE_OR_VERBOSE.search(pattern):
        cause = f"the pattern {pattern[:60]!r} could take too long to compile"
        raise q.error(key, cause, "remove its large or nested repeats, recursion and verbose mode")
    try:
        return regex.compile(pattern, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
        cause = f"{pattern[:60]!r} is not a regular expression ({error})"
        raise q.error(key, cause, "mend the pattern") from None
