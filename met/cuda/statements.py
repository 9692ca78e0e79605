"""Split a function's body into simple statements, each with the conditions around it."""

import re
from collections.abc import Iterator

from msgspec import Struct

from met.cuda.expression import Unknown, evaluate
from met.cuda.preprocess import CodeItem, Enter, Fork, Leave, Skipped

# If a body can be read in more ways than this, all its forks take the same branch together.
MAX_READINGS = 16
_FIRST_THREAD = re.compile(
    r"(?:(?:(?:thread|block)Idx\.[xyz] == 0|(?:cute::)?thread0\(\))(?: && )?)+"
)
_PAIRS = {"(": ")", "[": "]", "{": "}"}


class PathCondition(Struct, frozen=True):
    text: str
    constexpr: bool  # it picks between a template's variants

    @property
    def picks_thread(self) -> bool:
        return _FIRST_THREAD.fullmatch(self.text) is not None


class Statement(Struct, frozen=True):
    tokens: list[str]
    conditions: tuple[PathCondition, ...]
    guard: str  # the innermost #if around it, within the body

    @property
    def by_variant(self) -> bool:
        return any(condition.constexpr for condition in self.conditions)


class Reading(Struct):
    """A body with one branch of each fork chosen."""

    tokens: list[str] = []
    guards: list[str] = []  # one for each token
    skipped: list[str] = []  # the guards that removed code from it


def readings(body: list[CodeItem]) -> list[Reading]:
    count = 1
    for fork in forks(body):
        count = min(count * len(fork.branches), MAX_READINGS + 1)
    every = count <= MAX_READINGS
    return [_read(body, choice, every=every) for choice in range(count if every else 4)]


def forks(body: list[CodeItem]) -> Iterator[Fork]:
    for item in body:
        if isinstance(item, Fork):
            yield item
            for branch in item.branches:
                yield from forks(branch)


def _read(body: list[CodeItem], choice: int, *, every: bool) -> Reading:
    reading, guards, pending = Reading(), [""], body[::-1]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            reading.tokens.append(item)
            reading.guards.append(guards[-1])
        elif isinstance(item, Enter):
            guards.append(item.guard)
        elif isinstance(item, Leave):
            guards = guards[:-1] or guards
        elif isinstance(item, Skipped) and item.items:
            reading.skipped.append(item.guard)
        elif isinstance(item, Fork):
            rest, index = divmod(choice, len(item.branches))
            choice = rest if every else choice
            pending += reversed(item.branches[index])
    return reading


def statements(reading: Reading) -> list[Statement]:
    splitter = _Splitter(reading)
    while splitter.at < len(reading.tokens):
        splitter.statement(())
    return splitter.found


def spell(tokens: list[str]) -> str:
    text = "".join(
        f" {token} " if token in ("==", "!=", "&&", "||", "<=", ">=") else token
        for token in tokens[:60]
    )
    return f"{text}..." if len(tokens) > 60 else text


class _Splitter:
    def __init__(self, reading: Reading) -> None:
        self.tokens, self.guards = reading.tokens, reading.guards
        self.at = 0
        self.found: list[Statement] = []

    def peek(self) -> str:
        return self.tokens[self.at] if self.at < len(self.tokens) else ""

    def take(self, token: str) -> bool:
        found = self.peek() == token
        self.at += found
        return found

    def group(self) -> list[str]:
        """Take a bracket with all that it holds, and return what it holds."""
        start, opening, depth = self.at, self.peek(), 0
        while opening in _PAIRS and (token := self.peek()):
            self.at += 1
            depth += (token == opening) - (token == _PAIRS[opening])
            if not depth:
                break
        return self.tokens[start + 1 : self.at - 1]

    def add(self, start: int, conditions: tuple[PathCondition, ...] | None) -> None:
        if conditions is not None and start < self.at <= len(self.tokens):
            tokens = self.tokens[start : self.at]
            # A lambda or a ternary has branches of its own, which we do not take apart.
            if "if" in tokens or ("?" in tokens and tokens[0] != "return"):
                inner = PathCondition("its own branch is taken", "constexpr" in tokens[1:])
                conditions = (*conditions, inner)
            self.found.append(Statement(tokens, conditions, self.guards[start]))

    def statement(self, conditions: tuple[PathCondition, ...] | None) -> None:
        """Read one statement. `conditions` is None in code that a constant condition rules out."""
        if self.take("{"):
            while self.peek() and not self.take("}"):
                self.statement(conditions)
        elif self.take("if"):
            self.branches(conditions)
        elif self.take("do"):
            self.statement(conditions)
        elif (word := self.peek()) in ("for", "while", "switch"):
            self.at += 1
            start, inside = self.at, self.group()
            if "(" in inside:  # With its keyword, the head of a `for` or a `switch` is no work.
                self.add(start if word == "while" else start - 1, conditions)
            if word == "switch" and conditions is not None:
                conditions = (*conditions, PathCondition(f"a case of {spell(inside)}", False))
            self.statement(conditions)
        elif not any(map(self.take, (";", "}", "else"))):
            self.simple(conditions)

    def branches(self, outer: tuple[PathCondition, ...] | None) -> None:
        constexpr = self.take("constexpr")
        start, test = self.at, self.group()
        if "(" in test and not constexpr:
            self.add(start, outer)
        value = evaluate(test, Unknown) if len(test) < 40 else Unknown("")

        def within(*, holds: bool) -> tuple[PathCondition, ...] | None:
            if outer is None or isinstance(value, int):
                return outer if bool(value) == holds else None
            return (*outer, PathCondition(spell(test) if holds else f"!({spell(test)})", constexpr))

        self.statement(within(holds=True))
        if self.take("else"):
            self.statement(within(holds=False))

    def simple(self, conditions: tuple[PathCondition, ...] | None) -> None:
        start = self.at
        while (token := self.peek()) and token not in (";", "}"):
            if token in _PAIRS:
                self.group()
            else:
                self.at += 1
            # A label ends here, and so does a macro that was written with no semicolon.
            labelled = token == ":" and self.tokens[start] in ("case", "default")
            if labelled or (token == "(" and self.peek() in ("if", "for", "while", "return")):
                break
        self.add(start, conditions)
