"""What to look for in an engine's log: the records of its `log.toml`."""

from typing import Any, Literal

from msgspec import Struct

from met.files import convert, read_versioned_toml
from met.tree import Tree

Patterns = tuple[str, ...]
# Where a log holds several errors, one of an earlier rank is the cause.
Rank = Literal["specific", "general", "consequence", "trace", "wrapper"]


class Message(Struct, frozen=True, forbid_unknown_fields=True):
    """A cause of failure, or a warning. `$name` stands for a group, or for a setting's flag."""

    code: str
    pattern: str
    text: str
    fix: str
    mend: dict[str, str] = {}  # These are new values of settings. An empty one drops the flag.
    quote: bool = False  # The engine's own words follow the text.
    rank: Rank = "specific"


class Stage(Struct, frozen=True, forbid_unknown_fields=True):
    pattern: str
    name: str
    memory_fix: str  # This is the advice if memory runs out in this stage.


class LogRules(Struct, frozen=True, forbid_unknown_fields=True):
    marks: Patterns = ()  # A log is taken to be of the engine with the most of these in it.
    begins: Patterns = ()  # Each start of the server logs one of these.
    given_arguments: Patterns = ()
    all_arguments: Patterns = ()  # These hold the defaults too.
    kept: tuple[str, ...] = ()  # Of all arguments, a command keeps these and those that met reads.
    usual: dict[str, Any] = {}
    ready: Patterns = ()
    listening: Patterns = ()  # The server is ready, unless an error follows.
    fatal: Patterns = ()  # The engine says that it is going down.
    never_ready: Patterns = ()  # Any sign of being ready before these was another server's.
    harmless: Patterns = ()
    errors: Patterns = ()
    secrets: Patterns = ()
    facts: Patterns = ()  # Each named group is a fact, and the first pattern that gives it wins.
    releases: dict[str, str] = {}  # A log with no version is taken to be of one that it matches.
    planned: tuple[str, ...] = ()  # A plan's own mend can answer the causes with these codes.
    loads: str = ""
    pools: str = ""
    stage: tuple[Stage, ...] = ()
    warning: tuple[Message, ...] = ()
    cause: tuple[Message, ...] = ()


def load_log_rules(tree: Tree) -> dict[str, LogRules]:
    """The rules of each engine, and under "" those for a log that names no engine."""
    common = tree.files("engines/log.toml")
    own = {paths[0].parent.name: paths for paths in tree.glob("engines/*/log.toml").values()}
    rules = {}
    for name in ("", *own):
        merged: dict[str, Any] = {}
        for path in (*common, *own.get(name, ())):
            for key, value in read_versioned_toml(path).items():
                merged[key] = value + merged.get(key, []) if isinstance(value, list) else value
            rules[name] = convert(merged, LogRules, path)
    return rules
