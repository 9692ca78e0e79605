"""Judge whether a function does its work on a class, or is empty, returns at once or traps."""

import re
from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct, structs

from met.cuda.outline import CudaFunction
from met.cuda.source import is_name
from met.cuda.statements import Reading, Statement, forks, readings, spell, statements
from met.hardware.device import DeviceClass

_MMA = r"\bmma\.sync\S*"
# The PTX of each instruction in the registry. The first match wins, so narrow patterns are first.
_PATTERNS = {
    "tcgen05_nvf4": r"\btcgen05\.mma\S*kind::mxf4",
    "tcgen05_i8": r"\btcgen05\.mma\S*kind::i8",
    "tcgen05": r"\btcgen05\.",
    "wgmma": r"\bwgmma\.",
    "mma_sync_nvf4": _MMA + "kind::mxf4",
    "mma_sync_mxf8f6f4": _MMA + "kind::mxf8f6f4",
    "mma_sync_f8f6f4": _MMA + r"\.e(2m1|2m3|3m2)",
    "mma_sync_e4m3": _MMA + r"\.e(4m3|5m2)",
    "mma_sync_bf16": _MMA + r"\.bf16",
    "mma_sync_s4": _MMA + r"m16n8k\S*\.[su]4",
    "mma_sync_s8": _MMA + r"m16n8k\S*\.[su]8",
    "mma_sync_s8_m8": _MMA + r"m8n8k16",
    "mma_sync_f16": _MMA + r"\.f16",
    "cvt_e2m1": r"\bcvt\.\S*e2m1x",
    "cvt_e4m3": r"\bcvt\.\S*e(4m3|5m2)x",
}


# `local` only declares a variable, and `opaque` is a macro or call that we cannot see into.
EffectKind = Literal[
    "work", "local", "idle", "opaque", "return", "trap", "failing call", "bad instruction"
]

_TRAPS = (
    *("__trap", "__brkpt", "__builtin_trap", "abort", "__assert_fail"),
    *("CUTE_INVALID_CONTROL_PATH", "CUTLASS_NOT_IMPLEMENTED"),
)
_IDLE = (
    *("printf", "static_assert", "assert", "using", "typedef", "case", "default", "_Pragma"),
    *("__syncthreads", "__syncwarp", "cudaGridDependencySynchronize"),
    "cudaTriggerProgrammaticLaunchCompletion",
)
_ASM = ("asm", "__asm__", "__asm")
_PURE = ("min", "max", "sizeof", "int", "float")
_MAX_NOTES = 3
_MAX_REASON_CHARS = 500


class Effect(Struct, frozen=True):
    """What one statement does."""

    kind: EffectKind
    words: str = ""
    sure: bool = True


class Judgement(Struct, frozen=True):
    available: bool | None
    reason: str = ""
    fails: bool = False  # it traps or cannot be assembled, and so does whatever calls it
    instructions: tuple[str, ...] = ()


class Judge:
    """Judges the functions of one translation unit, following calls by name."""

    def __init__(
        self, device_class: DeviceClass, named: Callable[[str], list[CudaFunction]]
    ) -> None:
        self.device_class, self.named = device_class, named
        self._judged: dict[int, Judgement] = {}

    def judgement(self, function: CudaFunction) -> Judgement:
        if id(function) not in self._judged:
            self._judged[id(function)] = Judgement(True)  # what a recursive call sees
            try:
                self._judged[id(function)] = self._judge(function)
            except RecursionError:
                reason = "its calls or blocks nest too deeply"
                self._judged[id(function)] = Judgement(None, reason)
        return self._judged[id(function)]

    def _judge(self, function: CudaFunction) -> Judgement:
        if function.context.removed_by:
            return Judgement(False, f"compiled out by {function.context.removed_by}")
        judgements = [self._read(reading) for reading in readings(function.body)]
        judgement = judgements[0]
        if any(each.available != judgement.available for each in judgements):
            fails = any(each.fails for each in judgements)
            judgement = Judgement(None, next(forks(function.body)).cause, fails)
        if function.context.doubt and judgement.available:
            return Judgement(None, function.context.doubt, False, judgement.instructions)
        return judgement

    def _read(self, reading: Reading) -> Judgement:
        removed = f" by {reading.skipped[0]}" if reading.skipped else ""
        found = statements(reading)
        used = tuple(dict.fromkeys(name for each in found for name in self._instructions(each)))
        done: dict[EffectKind, str] = {}
        working: set[str] = set()  # the guards under which some work is done
        notes: list[str] = []
        doubt = ""
        finished_some = False  # some path has done its work and returned
        for statement in found:
            effect = self._effect(statement, guarded=bool(removed))
            where = " && ".join(each.text for each in statement.conditions)
            by_variant = any(each.constexpr for each in statement.conditions)
            under = f" under {statement.guard}" if statement.guard else ""
            if effect.kind == "return" and not where:
                cut_short = statement is not found[-1]
                if not done.keys() & {"work", "opaque"} and (under or removed or cut_short):
                    emptied = f", left empty{removed}" if removed else ""
                    return Judgement(False, f"returns at once{under or emptied}")
                if cut_short and under and statement.guard not in working:
                    return Judgement(None, f"returns part of the way through{under}")
                break
            if effect.kind in ("trap", "failing call", "bad instruction"):
                # One thread's trap ends the whole launch.
                one_thread = all(condition.picks_thread for condition in statement.conditions)
                reached = not where or (under and one_thread)
                always = (reached and not finished_some) or effect.kind == "bad instruction"
                if not by_variant and always and effect.sure:
                    return Judgement(False, effect.words + under, True, used)
                words = f"where {where or 'no case returns'}, it {effect.words}{under}"
                if effect.kind == "failing call" and not by_variant:
                    doubt = doubt or (words if effect.sure else effect.words)
                elif under or effect.kind != "trap":
                    notes.append(words)
            elif effect.kind == "return" and by_variant and under:
                notes.append(f"where {where}, it returns early{under}")
            done[effect.kind] = done.get(effect.kind) or effect.words
            if effect.kind == "work":
                working.add(statement.guard)
            finished_some |= statement.tokens[0] == "return" and "work" in done
        if doubt:
            return Judgement(None, doubt, True, used)
        if "work" in done or ("local" in done and not removed and "idle" not in done):
            return Judgement(True, "; ".join(list(dict.fromkeys(notes))[:_MAX_NOTES]), False, used)
        if "opaque" in done:
            return Judgement(None, done["opaque"])
        nothing = done.get("idle") or "does nothing"
        return Judgement(False, f"left empty{removed}" if removed else nothing)

    def _callee(self, name: str) -> Judgement | None:
        """The judgement of a call, if every device function of that name has the same one."""
        functions = self.named(name)
        judgements = [self.judgement(each) for each in functions if not each.context.removed_by]
        # Old archs get stand-ins for the toolkit's own functions, which newer ones then leave out.
        if not judgements and functions and not name.startswith(("__", "atomic", "make_")):
            return Judgement(None, self.judgement(functions[0]).reason, fails=True)
        if not judgements:
            return None
        if len({(each.available, each.fails) for each in judgements}) > 1:
            return Judgement(True)
        shared = [
            n for n in judgements[0].instructions if all(n in v.instructions for v in judgements)
        ]
        return structs.replace(judgements[0], instructions=tuple(shared))

    def _instructions(self, statement: Statement) -> Iterator[str]:
        yield from _instructions_in(_ptx(statement.tokens))
        for name in _calls(statement.tokens):
            yield from callee.instructions if (callee := self._callee(name)) else ()

    def _effect(self, statement: Statement, *, guarded: bool) -> Effect:
        tokens, device_class = statement.tokens, self.device_class
        first, ptx = tokens[0], _ptx(tokens)
        known = device_class.instructions | device_class.emulated
        for name in _instructions_in(ptx):
            if known and name not in known:
                return Effect("bad instruction", f"uses {name}, which {device_class.arch} lacks")
        refuted = first.lower().endswith("assert") and _is_false(tokens[2:4])
        if first in _TRAPS or refuted or ptx.strip(" ;") in ("trap", "brkpt"):
            return Effect("trap", "traps")
        calls = {name: self._callee(name) for name in _calls(tokens)}
        for name, callee in calls.items():
            if callee and callee.fails:
                sure = callee.available is False
                words = f"calls {name}{', which' if sure else ':'} {callee.reason}"
                return Effect("failing call", words[:_MAX_REASON_CHARS], sure)
        if first == "return":
            constant = guarded and not calls and not any(map(_is_variable, tokens[1:]))
            return Effect("return" if len(tokens) == 1 or constant else "work")
        if first in _IDLE or tokens[:3] == ["(", "void", ")"] or "griddepcontrol" in ptx:
            return Effect("idle")
        if callee := calls.get(name := _sole_call(tokens)):
            if callee.available is None:
                return Effect("opaque", f"calls {name}: {callee.reason}"[:_MAX_REASON_CHARS])
            empty = f"only calls {name}: {callee.reason}"[:_MAX_REASON_CHARS]
            return Effect("work") if callee.available else Effect("idle", empty)
        unread = Effect("opaque", f"cannot tell whether {spell(tokens[:8])} does any work")
        if first.isupper() and (len(tokens) == 1 or name):
            return unread
        if not _is_declaration(tokens):
            return Effect("work")
        if all(name in _PURE or name.endswith("_cast") for name in calls):
            return Effect("local")
        return unread if guarded else Effect("work")


def _is_false(tokens: list[str]) -> bool:
    """True for the start of `assert(0)`, `assert(false && "why")` or `assert(!"why")`."""
    if len(tokens) < 2:
        return False
    negated_text = tokens[0] == "!" and tokens[1].startswith('"')
    return negated_text or (tokens[0] in ("0", "false") and tokens[1] in (")", "&&", ","))


def _is_variable(token: str) -> bool:
    return is_name(token) and token not in ("false", "true", "nullptr")


def _is_declaration(tokens: list[str]) -> bool:
    if "++" in tokens or "--" in tokens or tokens[0] in _ASM:
        return False
    end = next((i for i, token in enumerate(tokens) if token in ("=", "[", "{", "(")), len(tokens))
    head = [token for token in tokens[:end] if token not in ("*", "&")]
    typed = len(head) > 1 and is_name(tokens[0]) and is_name(head[-1])
    return typed and (is_name(head[-2]) or head[-2] in (">", ">>", ","))


def _instructions_in(ptx: str) -> list[str]:
    """The registry's instructions that a piece of inline PTX uses."""
    opcodes = re.findall(r"\b(?:w?g?mma|tcgen05|cvt)\.[\w.:]{1,200}", ptx)
    named = (
        next((name for name, pattern in _PATTERNS.items() if re.match(pattern, opcode)), "")
        for opcode in opcodes
    )
    return [name for name in dict.fromkeys(named) if name]


def _ptx(tokens: list[str]) -> str:
    """The template of an `asm` statement."""
    if tokens[0] not in _ASM:
        return ""
    end = next((i for i, token in enumerate(tokens) if token in (":", "::")), len(tokens))
    text = "".join(token[1:-1] for token in tokens[:end] if token.startswith('"'))
    return text.replace("\\n", " ").replace("\\t", " ")


def _calls(tokens: list[str]) -> Iterator[str]:
    """The names that a statement calls, with template arguments or without."""
    opened: list[str] = []
    name = ""
    for token in tokens:
        if token == "(" and name:
            yield name
        elif token == "<":
            opened.append(name)
        elif token in (">", ">>") and len(opened) >= len(token):
            name = opened[-len(token)]
            del opened[-len(token) :]
            continue
        name = token if is_name(token) else ""


def _sole_call(tokens: list[str]) -> str:
    """The name called by a statement that is one call, and stores no result."""
    if tokens[-1] != ")" or "(" not in tokens:
        return ""
    head = tokens[: tokens.index("(") + 1]
    return "" if any(token.endswith("=") for token in head) else next(_calls(head), "")
