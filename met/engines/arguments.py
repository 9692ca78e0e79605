"""Split an engine's arguments into flags and values, and refuse what its own parser refuses."""

import json
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from msgspec import Struct

from met.engines.options import Launch
from met.engines.releases import Option
from met.errors import MetError, closest
from met.files import parse_json
from met.findings import Finding, Level
from met.tree import overlay

MAX_KEY_DEPTH = 16
_SIZE = r"\d+(?:\.\d+)?[kmgt]|\d+[KMGT]"
_PAIR = r"(\w+)=(\d{1,9})"
_WANTED = {"int": "a whole number", "count": "a count such as 4096 or 32k", "float": "a number"}
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


class Given(Struct, frozen=True):
    """The last value that a flag was given."""

    value: Any
    places: tuple[int, ...] = ()  # The indices of every argument that gave the flag.
    unset: str = ""  # A variable in the value, if what it holds is not known.


class Parser:
    """This follows argparse, and vLLM's `FlexibleArgumentParser` if the launch is `flexible`."""

    def __init__(self, launch: Launch) -> None:
        self.launch, self.options = launch, launch.declared()
        self.given: dict[str, Given] = {}  # The key "" holds the positional checkpoint.
        self.findings: list[Finding] = []
        self.respelt: dict[int, list[str]] = {}
        self.spellings: dict[str, tuple[str, bool]] = {}  # The flag, and what a switch sets it to.
        for flag, option in self.options.items():
            names = dict.fromkeys((flag, *option.aliases), True)
            names |= {option.inverse: False} if option.inverse else {}
            for name, truth in names.items():
                if option.negatable and name.startswith("--"):
                    self.spellings.setdefault(f"--no-{name[2:]}", (flag, not truth))
                self.spellings[name] = (flag, truth)

    def parse(self, words: Sequence[str], unset: Mapping[int, str], placed: bool = True) -> None:
        """Read more words. Those of a config file are not `placed` among the arguments."""
        dotted: dict[str, tuple[str, Given]] = {}
        end, flag = 0, ""
        while (start := end) < len(words):
            end += 1
            if not self._is_flag(words[start]):
                self._positional(Given(words[start], (start,), unset.get(start, "")), flag)
                continue
            typed, keys, values = self._split(words[start])
            flag, truth = self._find(typed, unset.get(start, ""))
            option = self.options.get(flag, Option(takes="*" if self.launch.release else "?"))
            most = 1 if keys else {"0": 0, "1": 1, "?": 1}.get(option.takes, len(words))
            if not values:
                while end < min(len(words), start + 1 + most) and not self._is_flag(words[end]):
                    if end in unset and end > start + 1:
                        break  # After a first value, a variable may as well hold more flags.
                    end += 1
                values = list(words[start + 1 : end])
            places = tuple(range(start, end)) if placed else ()
            variable = next((unset[at] for at in range(start, end) if at in unset), "")
            if not flag:
                self._respell(typed, words[start], places)
            elif keys and values:
                before = dotted.get(typed, (flag, Given({})))[1]
                table = _with_key(before.value, keys, values[0])
                dotted[typed] = flag, Given(table, before.places + places, variable or before.unset)
            elif (values and not most) or (not values and (keys or option.takes in "1+")):
                self._refuse("bad_flag_value", f"{flag} takes {'a' if most else 'no'} value")
            else:
                value = values if len(values) > 1 else values[0] if values else truth
                self._store(flag, Given(value, places, variable))
        # vLLM gathers a flag's dotted keys and gives them last, so they replace a whole JSON.
        for flag, given in dotted.values():
            self._store(flag, given)
        if placed:
            self._respell_attention_dp(words)

    def _is_flag(self, word: str) -> bool:
        name = word.partition("=")[0]
        return bool(re.match("-[^0-9.]", word)) and " " not in name

    def _split(self, word: str) -> tuple[str, str, list[str]]:
        """A flag as it was typed, its dotted keys, and the value that is joined to it."""
        name, equals, value = word.partition("=")
        values = [value] if equals else []
        if not self.launch.flexible:
            return name, "", values
        name, _, keys = name.partition(".")
        if name.startswith("-O") and "--optimization-level" in self.options:
            return "--optimization-level", "", [name[2:]] if name[2:] else values
        if name not in self.spellings and name[:2] in self.spellings:
            return name[:2], "", [word[2:]]
        return name.replace("_", "-") if name.startswith("--") else name, keys, values

    def _find(self, typed: str, unset: str) -> tuple[str, bool]:
        """The flag that a spelling or a unique prefix stands for; "" if the engine refuses it."""
        release = self.launch.release
        begun = [name for name in self.spellings if release and name.startswith(typed)]
        found = {self.spellings[name] for name in ([typed] if typed in self.spellings else begun)}
        if len(found) > 1:
            fix = f"Write it in full, such as {' or '.join(sorted(begun, key=len)[:3])}."
            self._refuse("flag_ambiguous", f"{typed} begins several flags", fix)
            return "", True
        flag, truth = found.pop() if found else (typed, True)
        if not release or self.launch.is_fork or (unset and flag not in self.options):
            return flag, truth
        if not release.has(flag):
            had = release.versions_with(flag) if flag not in self.options else ""
            near = " ".join(self._nearest(flag))
            fix = f"Did you mean {near}?" if near else "Remove it."
            fix = (
                f"Remove it, or use {had}. The nearest spelling is {near}." if had and near else fix
            )
            self._refuse(
                "flag_unknown", f"it has no flag {typed}", fix, release.lacks("options", flag)
            )
            return "", True
        if release.lacks("options", flag):
            self._refuse("flag_unknown", f"only a release near it has {flag}", level="unknown")
        return flag, truth

    def _nearest(self, flag: str) -> Sequence[str]:
        """The flags that the engine names in place of a removed one, or else the closest."""
        if flag in self.options:
            return self.options[flag].instead
        taken = [name for name, (one, _) in self.spellings.items() if not self.options[one].removed]
        return get_close_matches(flag.replace("_", "-")[:200], taken, n=1, cutoff=0.7)

    def _respell(self, typed: str, word: str, places: tuple[int, ...]) -> None:
        """A slip takes the nearest spelling. A flag that other releases have is dropped."""
        release, near = self.launch.release, list(self._nearest(typed))
        if places and release and typed not in self.options and release.versions_with(typed):
            self.respelt |= {place: [] for place in places}
        elif places and (near or typed in self.options):
            joined = "" if typed in self.options else word[len(typed) :]
            self.respelt[places[0]] = [name + joined for name in near]

    def _respell_attention_dp(self, words: Sequence[str]) -> None:
        """Where a switch gave way to a flag with a size, that flag takes the data-parallel size."""
        sized, ranks = (
            self.launch.spelling(self.launch.attention_dp),
            self.given.get(self.launch.flag("dp")),
        )
        for place, replacement in list(self.respelt.items()):
            if words[place] in self.launch.attention_dp and replacement == [sized]:
                self.respelt |= {index: [] for index in (ranks.places if ranks else ())}
                self.respelt[place] = [sized, str(ranks.value)] if ranks else []

    def _positional(self, given: Given, after: str) -> None:
        if given.value.startswith("-"):
            cause = f"{given.value.split()[0]} and its value are joined in one argument"
            self._refuse("stray_argument", cause, "Give the flag and the value separately.")
            self.respelt |= {place: given.value.split(None, 1) for place in given.places}
        elif "" not in self.given:
            self.given[""] = given
        elif given.unset:
            self.given[f"${given.unset}"] = given  # It may hold any number of flags.
        else:
            # The word itself is left out, since it may be a secret.
            cause = f"a word after {after or 'the checkpoint'} belongs to no flag"
            fix = "Remove it. A switch takes no value, and JSON needs quotes."
            self._refuse("stray_argument", cause, fix)
            self.respelt |= {place: [] for place in given.places if given.value.lower() == "true"}

    def _store(self, flag: str, given: Given) -> None:
        option, value = self.options.get(flag, Option()), given.value
        if option.optional and value in ("", "None"):
            value = None
        elif not (given.unset or isinstance(value, bool)):
            if self._holds_pairs(value):
                value = {key: int(count) for key, count in re.findall(_PAIR, value)}
            elif option.kind == "json" and isinstance(value, str):
                with suppress(MetError):
                    value = parse_json(value, flag)
            is_list = isinstance(value, list) and option.kind != "json"
            for item in value if is_list else [value]:
                if finding := self.launch.objection(flag, item) or self._malformed(flag, item):
                    self.findings.append(finding)
                    if option.choices and given.places and not is_list:
                        # The nearest choice takes its place, or else the engine's default.
                        near = closest(str(item), option.choices, 1)
                        self.respelt |= {place: [] for place in given.places}
                        self.respelt[given.places[0]] = [flag, *near] if near else []
                    return
        places = self.given[flag].places if flag in self.given else ()
        self.given[flag] = Given(value, places + given.places, given.unset)

    def _holds_pairs(self, value: Any) -> bool:
        """Old releases of vLLM take `image=2,video=1` in place of JSON."""
        release, is_pairs = self.launch.release, re.fullmatch(f"{_PAIR}(,{_PAIR})*", str(value))
        return bool(is_pairs and release and "pairs_as_json" in release.table("traits"))

    def _malformed(self, flag: str, value: Any) -> Finding | None:
        option, refusal = self.options.get(flag, Option()), self.launch.refusal
        if option.kind == "json" and not isinstance(value, dict if option.keys else dict | list):
            fix = "Put the JSON in single quotes, and its keys and text in double quotes."
            return refusal("bad_flag_value", f"the value of {flag} is not a JSON object", fix)
        for key in _foreign_keys(value, option.keys) if option.keys else ():
            near = closest(key, option.keys, 1)
            fix = f"Did you mean {near[0]}?" if near else "Remove it."
            return refusal("flag_unknown", f"{flag} has no key {key}", fix)
        if option.kind not in _WANTED:
            return None
        if option.kind == "count" and re.fullmatch(f"{_SIZE}|(?i:auto)", str(value).strip()):
            return None
        try:
            number = float(value) if option.kind == "float" else int(value)
        except (TypeError, ValueError):
            return refusal("bad_flag_value", f"the value of {flag} is not {_WANTED[option.kind]}")
        for test, bound in option.bounds.items():
            if not getattr(operator, test)(number, bound):
                cause = f"{flag} is {number}, and must be {_BOUNDS[test]} {bound:g}"
                return refusal("bad_flag_value", cause)
        return None

    def _refuse(self, code: str, cause: str, fix: str = "", level: Level | None = None) -> None:
        self.findings.append(self.launch.refusal(code, cause, fix, level))


def _with_key(table: dict[str, Any], keys: str, text: str) -> dict[str, Any]:
    """A flag's JSON with one more dotted key. A key that ends in `+` takes a list."""
    value: Any = text.split(",") if keys.endswith("+") else text
    with suppress(MetError):
        value = parse_json(text, keys) if value is text else value
    for key in reversed(keys.removesuffix("+").split(".", MAX_KEY_DEPTH)):
        value = {key: value}
    return overlay(table, value)


def _foreign_keys(table: dict[str, Any], known: Sequence[str], path: str = "") -> Iterator[str]:
    for key, value in table.items():
        if path + key not in known:
            yield path + key
        elif isinstance(value, dict) and any(one.startswith(f"{path}{key}.") for one in known):
            yield from _foreign_keys(value, known, f"{path}{key}.")


def config_words(config: Mapping[str, Any], launch: Launch) -> list[str]:
    """The arguments that the engine makes from its `--config` file."""
    negates = launch.release and "config_negates" in launch.release.table("traits")
    words = []
    for key, value in config.items():
        flag = f"--{key}"
        if value is False:
            option = launch.declared().get(flag, Option())
            words += [f"--no-{key}"] if negates and option.negatable else []
        elif isinstance(value, list):
            words += [flag, *map(str, value)] if value else []
        elif isinstance(value, dict):
            words += [flag, json.dumps(value, default=str)]
        else:
            words += [flag] if value is True else [flag, str(value)]
    return words
