"""Judge whether a function does its work on a class, or is empty, returns at once or traps."""

import re
from collections.abc import Hashable, Iterator
from typing import Literal

from msgspec import Struct, structs

from met.cuda.digest import Body, Function, ParsedFile
from met.cuda.expression import Evaluated, Unknown
from met.cuda.predefined import TOOLCHAIN, TOOLKIT
from met.cuda.shared_memory import Sizer, definitions
from met.cuda.source import is_name
from met.cuda.statements import Statement, forks, spell
from met.cuda.table import Need, covers, named_needs, table
from met.cuda.uses import ASM, Uses, call_positions
from met.hardware.device import DeviceClass

# `local` only declares a variable, and `opaque` is a macro or call that we cannot see into.
EffectKind = Literal[
    "work", "local", "idle", "opaque", "return", "trap", "failing call", "bad instruction"
]

# A third launch bound is the most blocks in a cluster.
_CLUSTER_ATTRIBUTE = re.compile(r"__cluster_dims__|__launch_bounds__ \( [^(),<]+,[^(),<]+,")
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
    rejected: bool = False  # the compiler refuses it, whether or not it is ever reached
    partly: str = ""  # why the compiler refuses some of its variants or overloads
    shared: frozenset[tuple[str, Evaluated]] = frozenset()  # each variable's name and bytes


Memo = dict[Hashable, Judgement]  # by a function, and all else that its judgement rests on


class Judge:
    """Judges the functions of one translation unit, following calls by name."""

    def __init__(
        self, device_class: DeviceClass, files: list[ParsedFile], missing: list[str], memo: Memo
    ) -> None:
        """`missing` names the includes that were not found, the likeliest to matter first."""
        self.device_class, self.files, self.missing, self._memo = device_class, files, missing, memo
        self.arch = device_class.arch or ""
        unportable = (name for name in missing if not name.startswith(TOOLCHAIN.portable_headers))
        self._unseen_header = next(unportable, "")
        self._judged: dict[Function, Judgement] = {}
        self._callees: dict[str, Judgement | None] = {}
        self._named: dict[str, list[Function]] = {}
        for file in files:
            for name, functions in file.callable.items():
                self._named[name] = self._named.get(name, []) + functions

    def judgement(self, function: Function) -> Judgement:
        if function not in self._judged:
            self._judged[function] = Judgement(True)  # what a recursive call sees
            try:
                self._judged[function] = self._remembered(function)
            except RecursionError:
                self._judged[function] = Judgement(None, "its calls or blocks nest too deeply")
        return self._judged[function]

    def _remembered(self, function: Function) -> Judgement:
        if removed_by := function.source.context.removed_by:
            return Judgement(False, f"compiled out by {removed_by}")
        callees = tuple(map(self._callee, function.calls))
        unmet = [need for name, need in function.needs if self._met(name, need) is not True]
        unseen = tuple(map(self._unseen, function.foreign))
        key = (function, callees, tuple(unmet), self.arch if unmet else "", unseen)
        if key not in self._memo:
            self._memo[key] = self._judge(function)
        shared = frozenset(self._shared(function)).union(*(c.shared for c in callees if c))
        judgement = structs.replace(self._memo[key], shared=shared) if shared else self._memo[key]
        launches = function.source.is_kernel and judgement.available is not False
        return self._as_kernel(function, judgement) if launches else judgement

    def _judge(self, function: Function) -> Judgement:
        judgements = [self._read(body) for body in function.bodies]
        judgement = next((each for each in judgements if each.partly), judgements[0])
        if any(each.available != judgement.available for each in judgements):
            fails = any(each.fails for each in judgements)
            judgement = Judgement(None, next(forks(function.source.body)).cause, fails)
        if (doubt := function.source.context.doubt) and judgement.available:
            return Judgement(None, doubt, False, judgement.instructions)
        return judgement

    def _as_kernel(self, function: Function, judgement: Judgement) -> Judgement:
        """Check what only a whole kernel can get wrong: its attributes and its shared memory."""
        clustered = _CLUSTER_ATTRIBUTE.search(" ".join(function.source.header))
        if clustered and named_needs()["__cluster_dims__"][""].met_on(self.arch) is False:
            words = f"asks for a cluster of blocks, which {self.arch} lacks"
            return Judgement(False, words, rejected=True)
        sizes = [size for _, size in judgement.shared if isinstance(size, int)]
        limit = table().shared_bytes.get(self.arch, min(table().shared_bytes.values()))
        if sum(sizes) > limit:
            words = (
                f"declares {sum(sizes):,} B of static shared memory, of {limit:,} that nvcc allows"
            )
            return Judgement(
                False if covers(self.arch) else None, words, rejected=covers(self.arch)
            )
        unsized = sorted(size.cause for _, size in judgement.shared if isinstance(size, Unknown))
        doubts = list(filter(None, [judgement.partly, *unsized[:1]]))
        if not doubts or not judgement.available:
            return judgement
        if not function.source.is_template:
            return structs.replace(judgement, available=None, reason=doubts[0])
        notes = [judgement.reason, *(doubt for doubt in doubts if doubt not in judgement.reason)]
        return structs.replace(judgement, reason="; ".join(filter(None, notes)))

    def _shared(self, function: Function) -> Iterator[tuple[str, Evaluated]]:
        if not function.shared:
            return
        scopes = [definitions(function.words), function.file.definitions]

        def look_up(name: str) -> set[str]:
            if name in function.source.header:  # a template's parameter
                return set()
            near = next((scope[name] for scope in scopes if name in scope), None)
            return near or {text for file in self.files for text in file.definitions.get(name, ())}

        for declaration, by_variant in function.shared:
            is_outer = declaration in function.source.context.shared
            for name, size in Sizer(look_up).variables(declaration):
                if by_variant or isinstance(size, Unknown):
                    size = Unknown(
                        f"cannot size the shared memory `{name}` of {function.source.name}"
                    )
                # The compiler drops a variable that nothing uses.
                if function.words.count(name) > (not is_outer):
                    yield name if is_outer else f"{function.source.name}.{name}", size

    def _read(self, body: Body) -> Judgement:
        removed = f" by {body.removed_by}" if body.removed_by else ""
        used = tuple(
            dict.fromkeys(n for _, uses in body.statements for n in self._instructions(uses))
        )
        done: dict[EffectKind, str] = {}
        working: set[str] = set()  # the guards under which some work is done
        notes: list[str] = []
        doubt = partly = ""
        finished_some = False  # some path has done its work and returned
        for statement, uses in body.statements:
            effect = self._effect(statement, uses, guarded=bool(removed))
            where = " && ".join(each.text for each in statement.conditions)
            by_variant = statement.by_variant
            under = f" under {statement.guard}" if statement.guard else ""
            callees = filter(None, map(self._callee, uses.calls))
            partly = partly or next((callee.partly for callee in callees if callee.partly), "")
            if effect.kind == "return" and not where:
                cut_short = statement is not body.statements[-1][0]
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
                rejected = effect.kind == "bad instruction"
                if not by_variant and ((reached and not finished_some) or rejected) and effect.sure:
                    return Judgement(False, effect.words + under, True, used, rejected)
                words = f"where {where or 'no case returns'}, it {effect.words}{under}"
                if effect.kind != "trap" and not by_variant:
                    doubt = doubt or (words if effect.sure else effect.words)
                elif under or effect.kind != "trap":
                    notes.append(words)
                    partly = partly or (words if rejected else "")
            elif effect.kind == "return" and by_variant and under:
                notes.append(f"where {where}, it returns early{under}")
            kind = "work" if by_variant and not effect.sure else effect.kind
            done[kind] = done.get(kind) or effect.words
            if kind == "work":
                working.add(statement.guard)
            finished_some |= statement.tokens[0] == "return" and "work" in done
        if doubt:
            return Judgement(None, doubt, True, used)
        if "work" in done or ("local" in done and not removed and "idle" not in done):
            reason = "; ".join(list(dict.fromkeys(notes))[:_MAX_NOTES])
            return Judgement(True, reason, instructions=used, partly=partly)
        if "opaque" in done:
            return Judgement(None, done["opaque"])
        if partly:
            return Judgement(False, partly, True, used, partly=partly)
        nothing = done.get("idle") or "does nothing"
        return Judgement(False, f"left empty{removed}" if removed else nothing)

    def _callee(self, name: str) -> Judgement | None:
        if name not in self._named:
            return None
        if name not in self._callees:
            self._callees[name] = self._overloads(name)
        return self._callees[name]

    def _overloads(self, name: str) -> Judgement | None:
        """What holds for a call, whichever device function of that name it reaches."""
        functions = self._named[name]
        judgements = [self.judgement(f) for f in functions if not f.source.context.removed_by]
        if not judgements:
            # Old archs get stand-ins for the toolkit's own functions, which newer ones leave out.
            # A missing header, too, may define a function that the sources at hand compile out.
            if self.missing or name.startswith(("__", "atomic", "make_")) or name in named_needs():
                return None
            return Judgement(None, self.judgement(functions[0]).reason, fails=True)
        first = judgements[0]
        if len({(each.available, each.fails, each.rejected) for each in judgements}) > 1:
            bad = [j for j in judgements if j.rejected or (j.fails and j.available is None)]
            partly = f"an overload of {name} may not build: {bad[0].reason}" if bad else ""
            return Judgement(True, partly=partly[:_MAX_REASON_CHARS])
        common = [n for n in first.instructions if all(n in j.instructions for j in judgements)]
        partly = next((each.partly for each in judgements if each.partly), "")
        return structs.replace(first, instructions=tuple(common), partly=partly)

    def _instructions(self, uses: Uses) -> Iterator[str]:
        yield from uses.instructions
        for name in uses.calls:
            yield from callee.instructions if (callee := self._callee(name)) else ()

    def _met(self, name: str, need: Need) -> bool | None:
        """Whether the arch has what a statement needs. The sources' own function comes first."""
        if self._callee(name) or self.arch in need.accepted:
            return True
        if name and not covers(self.arch) and len(need.accepted) == len(table().shared_bytes):
            return True  # HIP and older toolkits also have the functions that every arch has.
        if self.device_class.vendor == "amd" and not name and need.accepted:
            return False
        return need.met_on(self.arch)

    def _bad_instruction(self, uses: Uses) -> Effect | None:
        """The worst of what the compiler refuses in a statement, or may refuse."""
        answers = {self._met(name, need): need.what for name, need in reversed(uses.needs)}
        callees = {name: self._callee(name) for name in uses.calls + uses.implied}
        has = self.device_class.instructions | self.device_class.emulated
        lacking = [name for name in uses.instructions if has and name not in has]
        if False in answers or (None in answers and lacking):
            words = f"uses {lacking[0] if lacking else answers[False]}, which {self.arch} lacks"
            return Effect("bad instruction", words)
        for name, callee in callees.items():
            if callee and callee.rejected:
                words = f"calls {name}, which {callee.reason}"
                return Effect("bad instruction", words[:_MAX_REASON_CHARS])
        if None in answers:
            words = f"uses {answers[None]}, which is not in the table of {TOOLKIT} for {self.arch}"
            return Effect("bad instruction", words, sure=False)
        if words := next(filter(None, map(self._unseen, uses.foreign)), ""):
            return Effect("bad instruction", words, sure=False)
        return None

    def _unseen(self, name: str) -> str:
        """Say so if a call may lead into a missing header, which could hold any instruction."""
        if not self._unseen_header or self._callee(name):
            return ""
        if any(name in file.definitions for file in self.files):
            return ""
        return f"calls {name}, which may be in the missing include {self._unseen_header}"

    def _effect(self, statement: Statement, uses: Uses, *, guarded: bool) -> Effect:
        tokens, first = statement.tokens, statement.tokens[0]
        refuted = first.lower().endswith("assert") and _is_false(tokens[2:4])
        if first in TOOLCHAIN.traps or refuted or uses.opcodes in (("trap",), ("brkpt",)):
            return Effect("trap", "traps")
        bad = self._bad_instruction(uses)
        if bad and bad.sure:
            return bad
        calls = {name: self._callee(name) for name in uses.calls}
        for name, callee in calls.items():
            if callee and callee.fails:
                sure = callee.available is False
                words = f"calls {name}{', which' if sure else ':'} {callee.reason}"
                return Effect("failing call", words[:_MAX_REASON_CHARS], sure)
        if bad:
            return bad
        if first == "return":
            constant = guarded and not calls and not any(map(_is_variable, tokens[1:]))
            return Effect("return" if len(tokens) == 1 or constant else "work")
        waits = uses.opcodes and all(each.startswith("griddepcontrol") for each in uses.opcodes)
        if first in TOOLCHAIN.idle or tokens[:3] == ["(", "void", ")"] or (waits and first in ASM):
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
    return negated_text or (tokens[0] in ("0", "false") and tokens[1] in (")", "&&", "and", ","))


def _is_variable(token: str) -> bool:
    return is_name(token) and token not in ("false", "true", "nullptr")


def _is_declaration(tokens: list[str]) -> bool:
    if "++" in tokens or "--" in tokens or tokens[0] in ASM:
        return False
    end = next((i for i, token in enumerate(tokens) if token in ("=", "[", "{", "(")), len(tokens))
    head = [token for token in tokens[:end] if token not in ("*", "&")]
    typed = len(head) > 1 and is_name(tokens[0]) and is_name(head[-1])
    return typed and (is_name(head[-2]) or head[-2] in (">", ">>", ","))


def _sole_call(tokens: list[str]) -> str:
    """The name called by a statement that is one call, and stores no result."""
    if tokens[-1] != ")" or "(" not in tokens:
        return ""
    head = tokens[: tokens.index("(") + 1]
    stores = any(token.endswith("=") for token in head)
    return "" if stores else next((head[at] for at in call_positions(head)), "")
