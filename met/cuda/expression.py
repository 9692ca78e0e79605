"""Evaluate an `#if` expression in which some values may be unknown."""

import operator
from collections.abc import Callable, Sequence

from msgspec import Struct


class Unknown(Struct, frozen=True):
    cause: str


Evaluated = int | Unknown


def _divide(left: int, right: int) -> int:
    """C rounds towards zero."""
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_UNARY: dict[str, Callable[[int], int]] = {
    "!": operator.not_,
    "~": operator.invert,
    "-": operator.neg,
    "+": operator.pos,
}
# Operator: (precedence, function).
_BINARY: dict[str, tuple[int, Callable[[int, int], int]]] = {
    "||": (1, lambda left, right: bool(left or right)),
    "&&": (2, lambda left, right: bool(left and right)),
    "|": (3, operator.or_),
    "^": (4, operator.xor),
    "&": (5, operator.and_),
    "==": (6, operator.eq),
    "!=": (6, operator.ne),
    "<": (7, operator.lt),
    ">": (7, operator.gt),
    "<=": (7, operator.le),
    ">=": (7, operator.ge),
    "<<": (8, lambda left, right: left << min(right, 64)),
    ">>": (8, operator.rshift),
    "+": (9, operator.add),
    "-": (9, operator.sub),
    "*": (10, operator.mul),
    "/": (10, _divide),
    "%": (10, lambda left, right: left - _divide(left, right) * right),
}
_SPELLED = {"and": "&&", "or": "||", "not": "!", "not_eq": "!=", "true": "1", "false": "0"}
_MALFORMED = Unknown("it is not a whole-number expression")


class _MalformedError(Exception):
    pass


def evaluate(
    tokens: Sequence[str | Evaluated], name_value: Callable[[str], Evaluated]
) -> Evaluated:
    """The value of expanded tokens. `0 && unknown` is 0, and `1 || unknown` is 1."""
    parser = _Parser(tokens, name_value)
    try:
        value = parser.ternary()
    except (_MalformedError, RecursionError):
        return _MALFORMED
    return _MALFORMED if parser.stack or parser.mixes_signs else value


class _Parser:
    def __init__(
        self, tokens: Sequence[str | Evaluated], name_value: Callable[[str], Evaluated]
    ) -> None:
        self.stack = [_SPELLED.get(t, t) if isinstance(t, str) else t for t in reversed(tokens)]
        self.name_value = name_value
        self.unsigned = self.negative = False

    @property
    def mixes_signs(self) -> bool:
        """C would wrap the negative value around, which Python's integers do not."""
        return self.unsigned and self.negative

    def take(self, token: str) -> bool:
        return self.stack[-1:] == [token] and bool(self.stack.pop())

    def expect(self, token: str) -> None:
        if not self.take(token):
            raise _MalformedError

    def ternary(self) -> Evaluated:
        condition = self.binary(1)
        if not self.take("?"):
            return condition
        chosen = self.ternary()
        self.expect(":")
        other = self.ternary()
        if isinstance(condition, Unknown):
            return chosen if chosen == other else condition
        return chosen if condition else other

    def binary(self, least: int) -> Evaluated:
        left = self.operand()
        while self.stack and isinstance(sign := self.stack[-1], str) and sign in _BINARY:
            if _BINARY[sign][0] < least:
                break
            self.stack.pop()
            left = self.seen(_apply(sign, left, self.binary(_BINARY[sign][0] + 1)))
        return left

    def seen(self, value: Evaluated) -> Evaluated:
        self.negative |= isinstance(value, int) and value < 0
        return value

    def operand(self) -> Evaluated:
        if not self.stack:
            raise _MalformedError
        token = self.stack.pop()
        if not isinstance(token, str):
            return token
        if token == "(":
            value = self.ternary()
            self.expect(")")
            return value
        if token in _UNARY:
            value = self.operand()
            return value if isinstance(value, Unknown) else self.seen(int(_UNARY[token](value)))
        if not token.isidentifier():
            return self.number(token)
        value = self.name_value(token)
        if not self.take("("):
            return value
        depth = 1
        while depth and self.stack:
            depth += {"(": 1, ")": -1}.get(str(self.stack.pop()), 0)
        return value if isinstance(value, Unknown) else Unknown(f"no source defines {token}()")

    def number(self, token: str) -> int:
        if len(token) == 3 and token[0] == "'":
            return ord(token[1])
        spelling = token.lower().replace("'", "")
        self.unsigned |= "u" in spelling
        digits = spelling.rstrip("ul")
        try:
            return int(digits, 8 if digits[:1] == "0" and digits.isdecimal() else 0)
        except ValueError:
            raise _MalformedError from None


def _apply(sign: str, left: Evaluated, right: Evaluated) -> Evaluated:
    known = [bool(each) for each in (left, right) if isinstance(each, int)]
    if sign in ("&&", "||") and (sign == "||") in known:
        return int(sign == "||")
    if isinstance(left, Unknown):
        return left
    if isinstance(right, Unknown):
        return right
    try:
        value = int(_BINARY[sign][1](left, right))
    except (ZeroDivisionError, ValueError):
        return Unknown("it divides by zero or shifts by a negative count")
    return value if value.bit_length() <= 64 else Unknown("it overflows 64 bits")
