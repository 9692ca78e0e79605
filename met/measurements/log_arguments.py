"""Turn the arguments that an engine logged back into flags, and keep its secrets out of them."""

import ast
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from met.measurements.log_rules import LogRules
from met.secrets import SECRET_SHAPE, SECRET_WORD

HIDDEN = "***"
_MOST_CHARACTERS = 1 << 17
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[][(){},]""")
_ITEM = re.compile(r"""\s*['"]?(\w+)['"]?(?:=|: ?)(.*)""")
_SECRET_NAME = re.compile(f"(^|_)({SECRET_WORD}|headers)($|_)")
_UNSET: tuple[Any, ...] = (None, False, "", "auto", "none", "{}", [], {})
_NOT_SECRET = frozenset({"none", "null", "true", "false", "bearer", "basic", HIDDEN})


class Secrets:
    """The secrets that a log shows anywhere, so that they are hidden in all that we repeat."""

    def __init__(self, text: str, rules: LogRules) -> None:
        held = {found[1] for pattern in rules.secrets for found in re.finditer(pattern, text)}
        held.update(SECRET_SHAPE.findall(text))
        words = {word for one in held for word in re.findall(r"""[^\s'",:=&\[\]\\]{3,}""", one)}
        secret = (word for word in words if word.lower() not in _NOT_SECRET)
        self._words = sorted(secret, key=lambda word: (-len(word), word))

    def hide(self, text: str) -> str:
        if re.fullmatch(r"[\d.,]+", text):
            return text  # A figure that holds a numeric key's digits does not give that key away.
        for word in self._words:
            text = text.replace(word, HIDDEN)
        return text


def logged_flags(
    text: str, rules: LogRules, read_flags: Collection[str], secrets: Secrets
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Each logged flag with its value, and the flags whose values may not or cannot be repeated."""
    for pattern in (*rules.given_arguments, *rules.all_arguments):
        if found := re.search(pattern, text):
            break
    else:
        return {}, ()
    flags, withheld = {}, []
    for name, written in _items(found[1][:_MOST_CHARACTERS]):
        flag, value = "--" + name.replace("_", "-"), _literal(written)
        is_secret = _SECRET_NAME.search(name) and isinstance(value, str | list | dict)
        if pattern in rules.all_arguments:
            # The engine works out its lists, such as the sizes of its graphs.
            is_read = flag in read_flags and not isinstance(value, list)
            is_wanted = is_secret or is_read or name in rules.kept
            if not is_wanted or value in _UNSET or value == rules.usual.get(name):
                continue
        if is_secret or value is ... or secrets.hide(written) != written:
            withheld.append(flag)
        elif value is not None:
            flags[flag] = value
    return flags, tuple(withheld)


def words_of(flags: dict[str, Any]) -> Iterator[str]:
    for flag, value in flags.items():
        if isinstance(value, bool):
            yield flag if value else f"--no-{flag[2:]}"
        elif value != []:
            yield flag
            for item in value if isinstance(value, list) else [value]:
                yield json.dumps(item) if isinstance(item, dict) else str(item)


def _items(text: str) -> Iterator[tuple[str, str]]:
    """Split Python's text of a dict or of a call. A log may have cut it short."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth < 0 or (not depth and token[0] == ","):
            if item := _ITEM.match(text, start, token.start()):
                yield item[1], item[2]
            start = token.end()
        if depth < 0:
            return


def _literal(written: str) -> Any:
    """A value as JSON holds it, or `...` for an object that only its own class could rebuild."""
    try:
        return json.loads(json.dumps(ast.literal_eval(written)))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return ...
