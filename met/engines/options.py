"""An engine's `[launch]` table, which spells each setting, and the line that it writes."""

import shlex
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from met.engines.settings import SETTINGS, Settings, format_setting
from met.errors import MetError, suggest

Flags = tuple[Annotated[str, Meta(pattern=r"\A--?[A-Za-z][\w.-]*\Z")], ...]
# These are parts of a launch line, but not fields of `Settings`.
CHECKPOINT_KEYS = ("checkpoint", "revision")


class Launch(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    command: tuple[str, ...] = ()  # The words before the checkpoint.
    programs: tuple[str, ...] = ()  # Other words after which the engine's arguments begin.
    always: tuple[str, ...] = ()  # Words that end every line, since a plan assumes them.
    options: dict[str, Flags] = {}  # Each setting's spellings. The first is the one we write.
    values: dict[str, dict[str, str]] = {}  # The engine's own names for a setting's values.
    harmless: Flags = ()  # Flags that change neither a start nor a plan.
    variables: tuple[str, ...] = ()  # Prefixes of the environment variables that it reads.
    # Where this is set, the tensor size counts every GPU, and this flag splits attention by data.
    attention_dp: str = ""
    shared_by_ranks: tuple[str, ...] = ()  # Limits that the engine then divides among the ranks.

    def __post_init__(self) -> None:
        known = [*SETTINGS, *CHECKPOINT_KEYS]
        for name in (*self.options, *self.values, *self.shared_by_ranks):
            if name not in known:
                raise MetError(
                    f"{name!r} is not a setting", field="launch", fix=suggest(name, known)
                )
        flags = [flag for spellings in self.options.values() for flag in spellings]
        if twice := [flag for flag in flags if flags.count(flag) > 1]:
            raise MetError(f"{twice[0]} spells two settings", field="launch", fix="keep one")

    def flag(self, name: str) -> str:
        """A setting as this engine spells it, or as met does if the engine cannot."""
        return (self.options.get(name) or [SETTINGS[name].flag])[0]

    def unspelt(self, settings: Settings) -> Iterator[str]:
        """The settings that a written line has to leave out."""
        for name in settings.changed():
            implied = name == "dp" and self.attention_dp
            if SETTINGS[name].declared.for_engine and not (self.options.get(name) or implied):
                yield name

    def line(self, checkpoint: str, settings: Settings, revision: str | None = None) -> str:
        """A line that a POSIX shell runs as written, whatever the checkpoint is called."""
        if not self.command:
            return ""
        values: dict[str, Any] = {**settings.changed(), "revision": revision}
        last = list(self.always)
        if self.attention_dp:
            gpus = settings.tp * settings.dp
            values |= {"tp": gpus, "expert_parallel": settings.expert_parallel and gpus}
            if settings.dp > 1:
                last.append(self.attention_dp)
                for name in values.keys() & self.shared_by_ranks:
                    values[name] *= settings.dp
        words = [*self.command, f"./{checkpoint}" if checkpoint.startswith("-") else checkpoint]
        for name, flags in self.options.items():
            if flags and (value := values.get(name)):
                text = self.values.get(name, {}).get(value, format_setting(value))
                words += [flags[0]] if value is True else [flags[0], text]
        return shlex.join([*words, *last])
