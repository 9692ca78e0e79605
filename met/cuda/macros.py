"""The macro table, which can try a branch and take it back, and macro expansion."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec import Struct

from met.cuda.source import Directive

# Tokens that expansion may produce: from one use of a macro, and from a whole translation unit.
MAX_USE_TOKENS = 50_000
MAX_UNIT_TOKENS = 2_000_000
MAX_DEPTH = 60
_EXPANSIONS_KEPT = 8  # of one piece of text

Token = str | int


class Macro(Struct, frozen=True):
    body: tuple[str, ...]
    parameters: tuple[str, ...] | None = None
    variadic: bool = False
    doubt: str = ""  # why the macro may have another value
    surely_defined: bool = True


class Expansion(Struct, frozen=True):
    consulted: set[str]  # every word that would have changed it by being a macro
    macros: dict[str, Macro]  # those that were
    tokens: list[Token]
    spent: int


class TooLargeError(Exception):
    """An expansion passed a limit."""


class _Painted(str):
    """A name met inside its own expansion, which C never expands again."""

    __slots__ = ()


class _End(Struct, frozen=True):
    """Where the expansion of one macro stops."""

    name: str


def parse_define(directive: Directive) -> Macro:
    name, *rest = directive.tokens
    if not directive.text.startswith(f"#define {name}(") or ")" not in rest:
        return Macro(tuple(rest))
    close = rest.index(")")
    listed = [token for token in rest[1:close] if token != ","]
    variadic = listed[-1:] == ["..."]
    if variadic:
        named = rest[close - 2] not in ("(", ",")
        listed = listed[:-1] if named else [*listed[:-1], "__VA_ARGS__"]
    return Macro(tuple(rest[close + 1 :]), tuple(listed), variadic)


class Macros:
    def __init__(self, table: dict[str, Macro]) -> None:
        self.table = table
        self._journal: list[tuple[str, Macro | None]] = []
        self._use_left, self._unit_left = 0, MAX_UNIT_TOKENS
        self._consulted: set[str] = set()

    def assign(self, name: str, macro: Macro | None) -> None:
        self._journal.append((name, self.table.pop(name, None)))
        if macro is not None:
            self.table[name] = macro

    @contextmanager
    def trial(self) -> Iterator[dict[str, Macro | None]]:
        """Undo what the `with` block defines, and record it in the yielded table instead."""
        start, changes = len(self._journal), dict[str, Macro | None]()
        yield changes
        while len(self._journal) > start:
            name, before = self._journal.pop()
            changes.setdefault(name, self.table.pop(name, None))
            if before is not None:
                self.table[name] = before

    def expand_again(self, tokens: list[Token], earlier: list[Expansion]) -> list[Token]:
        """Expand running text, or return an earlier expansion of it if the same macros hold."""
        for expansion in earlier:
            affordable = expansion.spent <= max(self._unit_left, 0)
            if affordable and self._among(expansion.consulted) == expansion.macros:
                self._unit_left -= expansion.spent
                return expansion.tokens
        self._consulted = {token for token in tokens if isinstance(token, str)}
        before, done = self._unit_left, self.expand_code(tokens)
        if self._unit_left > 0:  # otherwise the unit's limit may have cut it short
            macros = self._among(self._consulted)
            earlier.insert(0, Expansion(self._consulted, macros, done, before - self._unit_left))
            del earlier[_EXPANSIONS_KEPT:]
        self._consulted = set()
        return done

    def _among(self, names: set[str]) -> dict[str, Macro]:
        return {name: self.table[name] for name in self.table.keys() & names}

    def expand_code(self, tokens: Sequence[Token]) -> list[Token]:
        """Expand running text. A use that passes a limit is left as it was written."""
        if self.table.keys().isdisjoint(tokens):
            return list(tokens)
        done: list[Token] = []
        position = 0
        while position < len(tokens):
            if tokens[position] not in self.table:
                done.append(tokens[position])
                position += 1
                continue
            use = tokens[position : _end_of_call(tokens, position)]
            position += len(use)
            self._use_left = min(MAX_USE_TOKENS, self._unit_left)
            try:
                words = [each for each in use if isinstance(each, str)]
                done += self._expand(words, set(), 0, cautious=False)
                done += [each for each in use if isinstance(each, int)][-1:]
            except TooLargeError:
                done += use
        return done

    def expand_condition(self, tokens: Sequence[str]) -> list[str]:
        """Expand an `#if` line, leaving the operands of `defined` and any macro in doubt."""
        self._use_left = min(MAX_USE_TOKENS, max(self._unit_left, 1000))
        return self._expand(tokens, set(), 0, cautious=True)

    def _expand(
        self, tokens: Sequence[str], active: set[str], depth: int, *, cautious: bool
    ) -> list[str]:
        """`active` holds the macros being expanded, which must not expand again."""
        stack: list[str | _End] = list(reversed(tokens))
        done: list[str] = []
        while stack:
            token = stack.pop()
            if isinstance(token, _End):
                active.discard(token.name)
                continue
            macro = None if isinstance(token, _Painted) else self.table.get(token)
            tested = cautious and (done[-1:] == ["defined"] or done[-2:] == ["defined", "("])
            if not macro or tested or (macro.doubt and (cautious or macro.parameters is not None)):
                done.append(token)
            elif token in active:
                done.append(_Painted(token))
            elif (arguments := self._arguments(macro, stack, active)) is None:
                done.append(token)
            else:
                body = self._substitute(macro, arguments, active, depth + 1, cautious=cautious)
                active.add(token)
                self._consulted.update(body)
                stack += (_End(token), *reversed(body))
        return done

    def _spend(self, tokens: int) -> None:
        self._use_left -= tokens
        self._unit_left -= tokens
        if self._use_left < 0:
            raise TooLargeError

    def _arguments(
        self, macro: Macro, stack: list[str | _End], active: set[str]
    ) -> dict[str, list[str]] | None:
        """Take a call's arguments off the stack; None if the name is not called here."""
        if macro.parameters is None:
            return {}
        if next((each for each in reversed(stack) if isinstance(each, str)), "") != "(":
            return None
        self._spend(1)
        values: list[list[str]] = [[]]
        depth = 0
        while stack:
            token = stack.pop()
            if isinstance(token, _End):
                active.discard(token.name)
                continue
            self._spend(1)
            depth += (token == "(") - (token == ")")
            rest = macro.variadic and len(values) == len(macro.parameters)
            if depth == 0:
                values += [[] for _ in macro.parameters[len(values) :]]
                return dict(zip(macro.parameters, values, strict=False))
            if depth == 1 and token == "," and not rest:
                values.append([])
            elif depth > 1 or token != "(":
                values[-1].append(token)
        raise TooLargeError  # the call runs on past a directive

    def _substitute(
        self,
        macro: Macro,
        arguments: dict[str, list[str]],
        active: set[str],
        depth: int,
        *,
        cautious: bool,
    ) -> list[str]:
        if depth > MAX_DEPTH:
            raise TooLargeError
        body, done = _without_va_opt(macro.body, arguments), list[str]()
        for index, token in enumerate(body):
            before, after = body[index - 1] if index else "", body[index + 1 : index + 2]
            if token == "##" or (token == "#" and after and after[0] in arguments):
                continue
            new = arguments.get(token, [token])
            if token in arguments and before == "#":
                new = ['"' + "".join(new).replace('"', '\\"') + '"']
            elif token in arguments and before != "##" and after != ("##",):
                new = self._expand(new, active, depth, cautious=cautious)
            if before == "##" and done and done[-1] != ",":
                new = [done.pop() + "".join(new[:1]), *new[1:]]
                self._spend(len(new[0]) // 16)
            self._spend(len(new) + 1)
            done += new or [""]  # the placeholder keeps a later ## from pasting too far back
        return [token for token in done if token]


def _end_of_call(tokens: Sequence[Token], position: int) -> int:
    """The position after a name and the parenthesised lists that follow it."""
    end, depth = position + 1, 0
    for index in range(position + 1, len(tokens)):
        token = tokens[index]
        if isinstance(token, str):
            if not depth and token != "(":
                break
            depth += (token == "(") - (token == ")")
            end = index + 1
    return end


def _without_va_opt(body: tuple[str, ...], arguments: dict[str, list[str]]) -> tuple[str, ...]:
    while "__VA_OPT__" in body:
        start = end = body.index("__VA_OPT__")
        depth = 0
        for end in range(start + 1, len(body)):
            depth += (body[end] == "(") - (body[end] == ")")
            if not depth:
                break
        kept = body[start + 2 : end] if arguments.get("__VA_ARGS__") else ()
        body = body[:start] + kept + body[end + 1 :]
    return body
