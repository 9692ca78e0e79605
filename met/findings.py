"""What met has to say about a server, as data, and the verdict that follows from it."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

# refused  The engine is known not to start.
# unknown  met cannot tell whether it starts.
# assumed  The answer rests on something that met chose or estimated.
# info     The fact is worth knowing, and changes nothing.
Level = Literal["refused", "unknown", "assumed", "info"]
Verdict = Literal["yes", "no", "unknown"]
VERDICTS: dict[bool | None, Verdict] = {True: "yes", False: "no", None: "unknown"}


class Finding(Struct, frozen=True):
    """Scripts and goldens rely on `code`, so the words may change and the code may not."""

    code: str
    level: Level
    text: str
    fix: str | None = None
    setting: str | None = None  # The field of `Settings` that it is about, if there is one.
    brief: str | None = None  # A routine finding has a few words to stand for it in a report.

    @property
    def with_fix(self) -> str:
        return f"{self.text} Fix: {self.fix}" if self.fix else self.text


def sentence(words: str) -> str:
    """An error's cause or fix, as a finding words it."""
    return words[:1].upper() + words[1:] + ("" if words.endswith((".", "?")) else ".")


def variable_unset(name: str, setting: str | None = None) -> Finding:
    text = f"The value of ${name} is not known, and may change whether it starts."
    return Finding("variable_unset", "unknown", text, f"Give it with --env {name}=VALUE.", setting)


def not_modelled(what: str, engine: str, setting: str | None = None) -> Finding:
    text = f"met does not model {what}, which may change whether {engine} starts."
    return Finding("flag_not_modelled", "unknown", text, "Check the launch on a GPU.", setting)


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    levels = {finding.level for finding in findings}
    if "refused" in levels:
        return "no"
    return "unknown" if "unknown" in levels else "yes"


def gravest_first(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Drop repeats, and put refusals first and unknowns next. The rest keep their order."""
    ranks = {"refused": 0, "unknown": 1}
    return tuple(sorted(dict.fromkeys(findings), key=lambda finding: ranks.get(finding.level, 2)))


def texts_of(findings: Iterable[Finding]) -> tuple[str, ...]:
    """The `notes` of a report."""
    return tuple(dict.fromkeys(finding.text for finding in findings))
