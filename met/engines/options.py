"""An engine's `[launch]` table, which spells each setting, and the line that it writes."""

import json
import shlex
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from met.engines.releases import Option, Release, release_of
from met.engines.settings import AUTO_LEN, SETTINGS, Settings, format_setting
from met.errors import MetError, suggest
from met.findings import Finding, Level, sentence

# A flag, a key of a flag's JSON such as `--flag.key`, or an environment variable.
Spellings = tuple[Annotated[str, Meta(pattern=r"\A(--?[A-Za-z][\w.-]*|[A-Z][A-Z\d_]*)\Z")], ...]
# These are parts of a launch line, but not fields of `Settings`.
CHECKPOINT_KEYS = ("checkpoint", "revision")


class Conflict(Struct, frozen=True, forbid_unknown_fields=True):
    """The engine stops if a line has every flag of `given` and none of `without`."""

    given: tuple[str, ...]
    why: str
    fix: str
    without: tuple[str, ...] = ()


class Launch(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """docs/engines.md describes each key."""

    command: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()
    always: tuple[str, ...] = ()
    flexible: bool = False
    config: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    options: dict[str, Spellings] = {}
    values: dict[str, dict[str, str | tuple[str, ...]]] = {}
    means: dict[str, dict[str, Any]] = {}
    companions: dict[str, tuple[str, ...]] = {}
    harmless: tuple[str, ...] | dict[str, str] = ()
    conflicts: dict[str, Conflict] = {}
    open_choices: dict[str, tuple[str, str]] = {}
    attention_dp: str | tuple[str, ...] = ()
    shared_by_ranks: tuple[str, ...] = ()
    counts_one_more: tuple[str, ...] = ()
    # `load_engine` sets these three.
    release_name: str = ""
    rules_name: str = ""  # The version whose rules stand for the release, if it is another.
    is_fork: bool = False  # It may have flags that its release lacks.

    def __post_init__(self) -> None:
        known = [*SETTINGS, *CHECKPOINT_KEYS]
        meant = [name for values in self.means.values() for name in values]
        for name in (*self.options, *self.values, *self.companions, *self.shared_by_ranks, *meant):
            if name not in known:
                raise MetError(
                    f"{name!r} is not a setting", field="launch", fix=suggest(name, known)
                )
        flags = [flag for spellings in self.options.values() for flag in spellings]
        if len(set(flags)) < len(flags):
            twice = max(flags, key=flags.count)
            raise MetError(f"{twice} spells two settings", field="launch", fix="keep one")

    @property
    def release(self) -> Release | None:
        return release_of(self.release_name)

    def declared(self) -> dict[str, Option]:
        """The release's flags. An engine that met has no wheel of has those that its rows spell."""
        if self.release and not self.is_fork:
            return self.release.options
        own = {flag: Option(takes="0") for flag in (*spellings_of(self.attention_dp), *self.always)}
        for name, spellings in self.options.items():
            sized = name == "expert_parallel" and self.attention_dp
            is_switch = name in SETTINGS and SETTINGS[name].kind is bool and not sized
            option = Option(takes="0", negatable=True) if is_switch else Option()
            own |= {flag: option for flag in spellings if flag[0] == "-" and "." not in flag}
        return own | (self.release.options if self.release else {})

    def spelling(self, spellings: str | tuple[str, ...]) -> str:
        """The first of several spellings that this release takes, or ""."""
        release = None if self.is_fork else self.release
        return next((one for one in spellings_of(spellings) if not release or release.has(one)), "")

    def flag(self, name: str) -> str:
        """A setting as this engine spells it, or as met does if the engine cannot."""
        spellings = self.options.get(name) or (f"--{name.replace('_', '-')}",)
        return (len(spellings) > 1 and self.spelling(spellings)) or spellings[0]

    def refusal(self, code: str, cause: str, fix: str = "", level: Level | None = None) -> Finding:
        is_sure = not self.release or (self.release.is_read and not self.is_fork)
        level = level or ("refused" if is_sure else "unknown")
        subject = self.release.name if self.release else self.command[0]
        outcome = "will not start" if level == "refused" else "may not start"
        return Finding(code, level, f"{subject} {outcome}: {cause}.", fix or None)

    def choices(self, name: str) -> tuple[str, ...]:
        """The values that the release offers for a setting, where it lists them."""
        spellings = self.options.get(name, ())
        return tuple(
            one for flag in spellings for one in self.declared().get(flag, Option()).choices
        )

    def objection(self, flag: str, value: Any) -> Finding | None:
        """The refusal of a value that is not among a flag's choices."""
        option = self.declared().get(flag, Option())
        text = str(value).lower().replace("-", "_") if option.kind == "name" else str(value)
        if not option.choices or text in option.choices or flag in self.open_choices:
            return None
        cause, fix = f"{flag} has no choice {text[:80]!r}", sentence(suggest(text, option.choices))
        return self.refusal("bad_flag_value", cause, fix)

    def theirs(self, name: str, value: Any) -> str:
        """A setting's value in the engine's words. Of several, it is the first that it takes."""
        text = "auto" if (name, value) == ("max_model_len", AUTO_LEN) else format_setting(value)
        text = text.lower().replace("-", "_") if name.endswith("_backend") else text
        names = spellings_of(self.values.get(name, {}).get(text, text))
        return next((one for one in names if not self.objection(self.flag(name), one)), names[0])

    def unspelt(self, settings: Settings) -> Iterator[str]:
        """The settings that a written line has to leave out."""
        for name, value in settings.changed().items():
            implied = name == "dp" and self.attention_dp
            if (
                SETTINGS[name].declared.for_engine
                and not implied
                and self._spell(name, value) is None
            ):
                yield name

    def _spell(self, name: str, value: Any) -> dict[str, Any] | None:
        """Each flag that gives a setting, with its value. A switch has True or False."""
        if flag := self.spelling(self.options.get(name, ())):
            return {flag: value if isinstance(value, bool) else self.theirs(name, value)}
        for words, meant in self.means.items():
            flag, _, text = words.partition("=")
            if meant.get(name) == value and (not flag or self.spelling(flag)):
                return {flag: text or True} if flag else {}
        return None

    def spell(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Each flag, key or variable that these settings need, with its value."""
        values, flags = dict(values), dict[str, Any]()
        if values.get("draft_tokens") and not values.get("draft_model"):
            values.setdefault("draft_method", "mtp")
        if self.attention_dp:
            ranks, splitter = values.get("dp", 1), self.spelling(self.attention_dp)
            gpus = values.get("tp", 1) * ranks
            values |= {
                "tp": gpus,
                "expert_parallel": gpus if values.get("expert_parallel") else None,
            }
            values |= {name: values[name] * ranks for name in values.keys() & self.shared_by_ranks}
            if ranks > 1 and self.declared()[splitter].takes == "0":
                flags[splitter] = True
            elif ranks > 1:
                flags[splitter] = str(values.pop("dp"))
        spelt: dict[str, Any] = {}
        for name in filter(lambda name: values.get(name) is not None, self.options):
            spelt |= self._spell(name, values[name]) or {}
            for words in self.companions.get(name, ()) if values[name] else ():
                flag, _, text = words.partition("=")
                flags |= {flag: text or True} if self.spelling(flag) else {}
        return spelt | flags

    def words(self, flag: str, value: Any) -> list[str]:
        if isinstance(value, dict):
            return [flag, json.dumps(value, separators=(",", ":"))]
        if not flag.startswith("-"):
            return [f"{flag}={int(value) if isinstance(value, bool) else value}"]
        if value is not False:
            return [flag] if value is True else [flag, value]
        option = self.declared().get(flag, Option())
        return [f"--no-{flag[2:]}"] if option.negatable and option.default != "False" else []

    def line(self, checkpoint: str, settings: Settings, revision: str | None = None) -> str:
        """A line that a POSIX shell runs as written, whatever the checkpoint is called."""
        if not self.command:
            return ""
        variables: list[str] = []
        words = [f"./{checkpoint}" if checkpoint.startswith("-") else checkpoint]
        spelt = self.spell({**settings.changed(), "revision": revision})
        for flag, value in gathered(spelt, {}).items():
            (words if flag.startswith("-") else variables).extend(self.words(flag, value))
        return shlex.join([*variables, *self.command, *words, *self.always])


def gathered(spelt: Mapping[str, Any], before: Mapping[str, Any]) -> dict[str, Any]:
    """Each flag's whole value, with its dotted keys laid over the JSON that it had `before`."""
    flags: dict[str, Any] = {}
    for spelling, value in spelt.items():
        flag, _, key = spelling.partition(".")
        if key:
            table = flags.get(flag, before.get(flag)) or {}
            table = table | {key: int(value) if str(value).isdecimal() else value}
            value = {name: one for name, one in table.items() if name != key or one is not None}
        flags[flag] = value
    return flags


def spellings_of(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names
