"""Find what a statement uses: the functions that it calls, its PTX and CUDA's intrinsics."""

import re
from collections.abc import Iterator

from msgspec import Struct

from met.cuda.predefined import TOOLCHAIN
from met.cuda.source import is_name
from met.cuda.table import Need, instruction_need, named_needs

ASM = ("asm", "__asm__", "__asm")
_BUILT_IN = TOOLCHAIN.keywords | TOOLCHAIN.traps | TOOLCHAIN.idle
_NOT_TYPES = ("const", "volatile", "__restrict__", "__restrict", "*", "&", "&&")
_NOT_DECLARING = ("return", "else", "do", "case")
# What may stand before an opcode: braces, a label and a predicate.
_PREFIX = re.compile(r"(?:[\s{}]|[\w$%=]++\s*+:(?!:)|@!?\s*[\w$%]+)*+")
_BRACKETED = re.compile(r"\[[^][]*\]|\{[^{}]*\}")


class Uses(Struct, frozen=True):
    calls: tuple[str, ...]
    implied: tuple[str, ...]  # the constructors and call operators that its variables bring in
    opcodes: tuple[str, ...]  # of its inline PTX, with their qualifiers
    instructions: tuple[str, ...]  # what the registry calls those opcodes
    needs: tuple[tuple[str, Need], ...]  # each with the function that it comes from, if any
    foreign: tuple[str, ...]  # the free functions that neither C++ nor the table explains


def variable_types(tokens: list[str]) -> dict[str, str]:
    """The type of each name that the tokens seem to declare. The first mention counts."""
    types: dict[str, str] = {}
    kind = ""
    for at, token in enumerate(tokens):
        if token in _NOT_TYPES:
            continue
        # `Tile tile(1)` declares a variable, but `scale * load(1)` calls a function.
        called = tokens[at + 1 : at + 2] == ["("] and tokens[at - 1] in ("*", "&", "&&", ">")
        if kind and is_name(token) and not called:
            types.setdefault(token, kind)
        kind = token if token == ">" or (is_name(token) and token not in _NOT_DECLARING) else ""
    return types


def uses_of(tokens: list[str], types: dict[str, str]) -> Uses:
    opcodes, needs, foreign = [], list[tuple[str, Need]](), []
    for template in _asm_templates(tokens):
        for opcode, operands in _ptx_instructions(template):
            opcodes.append(opcode)
            count = _BRACKETED.sub("", _BRACKETED.sub("x", operands)).count(",") + bool(operands)
            needs.append(("", instruction_need(opcode, count)))
            registers = (named_needs().get(name) for name in re.findall(r"%[a-z]\w*", operands))
            needs += [("", register[""]) for register in registers if register]
    for at, name in enumerate(tokens):
        if (
            name in named_needs()
            and name not in types
            and tokens[at - 1 : at] not in (["."], ["->"])
        ):
            needs += [(name, need) for need in _overloads(tokens, at, types)]
    positions = list(call_positions(tokens))
    for at in positions:
        name, before = tokens[at], tokens[max(at - 2, 0) : at]
        explained = name in _BUILT_IN or name in named_needs() or name in types
        if explained or before[-1:] in (["."], ["->"]) or before == ["std", "::"]:
            continue
        wraps_ptx = before[-1:] == ["::"] and before[0] in TOOLCHAIN.ptx_namespaces
        if name.startswith("__") or wraps_ptx:
            needs.append((name, Need(name)))
        elif name[0].islower() and not name.endswith("_t") and before[-1:] != [">"]:
            foreign.append(name)  # The others are types, by custom, or variables being declared.
    calls = tuple(dict.fromkeys(tokens[at] for at in positions))
    instructions = tuple(filter(None, map(_registry_name, opcodes)))
    implied = [types[name] for name in tokens if types.get(name) in tokens]
    implied += [f"{types.get(name, name)}::operator()" for name in calls]
    return Uses(calls, tuple(implied), tuple(opcodes), instructions, tuple(needs), tuple(foreign))


def call_positions(tokens: list[str]) -> Iterator[int]:
    """Where a statement names what it calls, with template arguments or without."""
    opened: list[int | None] = []
    name: int | None = None
    for at, token in enumerate(tokens):
        if token == "(" and name is not None:
            yield name
        elif token == "<":
            opened.append(name)
        elif token in (">", ">>") and len(opened) >= len(token):
            name = opened[-len(token)]
            del opened[-len(token) :]
            continue
        name = at if is_name(token) else None


def _overloads(tokens: list[str], at: int, types: dict[str, str]) -> Iterator[Need]:
    """What the name needs, and what it needs for the types that its arguments plainly have."""
    kinds = named_needs()[tokens[at]]
    yield kinds[""]
    if len(kinds) == 1:
        return
    closing, depth, words = ">" if tokens[at + 1 : at + 2] == ["<"] else ")", 0, list[str]()
    for token in tokens[at + 1 : at + 200]:
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        ended = token == closing and depth <= 0
        if words and (ended or (token == "," and depth <= 1)):
            # The first word is a cast, a constructor or a variable; a member has another type.
            variable = "" if "." in words else types.get(words[0], "")
            named = (words[0].removeprefix("make_"), variable, words[-1] if closing == ">" else "")
            spellings = (prefix + kind for kind in named if kind for prefix in ("", "__"))
            yield from (kinds[kind] for kind in spellings if kind in kinds)
            words = []
        elif token in (".", "->"):
            words.append(".")
        elif is_name(token) and token not in _NOT_TYPES and not token.endswith("_cast"):
            words.append(token)
        if ended:
            return


def _asm_templates(tokens: list[str]) -> Iterator[str]:
    """The text of each `asm`. A macro that was not expanded stays in it, and is no known PTX."""
    pieces: list[str] | None = None
    for token in tokens:
        if token in ASM:
            pieces = []
        elif pieces is None or (not pieces and (token == "(" or "volatile" in token[:10])):
            continue
        elif token in (":", "::", ")"):
            yield re.sub(r"\\[tr]", " ", "".join(pieces)).replace("\\n", "\n").replace("%%", "%")
            pieces = None
        elif token.startswith('R"'):
            pieces.append(token[token.find("(") + 1 : token.rfind(")")])
        else:
            pieces.append(token[1:-1] if token.startswith('"') else f";{token};")


def _ptx_instructions(template: str) -> Iterator[tuple[str, str]]:
    """Each opcode, with its operands. Declarations and other directives are passed over."""
    for text in re.sub(r"//.*|/\*(?s:.*?)(?:\*/|\Z)", " ", template).split(";"):
        prefix = _PREFIX.match(text)
        found = re.match(
            r"([\w%][\w:%]*(?:\s*\.[\w:%]+)*)(.*)", text[prefix.end() if prefix else 0 :], re.S
        )
        if found:
            yield "".join(found[1].split()), found[2].strip()


def _registry_name(opcode: str) -> str:
    patterns = TOOLCHAIN.opcodes.items()
    return next((name for name, pattern in patterns if re.match(pattern, opcode[:200])), "")
