"""Preprocess a source for one class, keeping what a guard removed and what stays in doubt."""

from collections import defaultdict
from os.path import isfile
from pathlib import Path

from msgspec import Struct, structs

from met.cuda.expression import Evaluated, Unknown, evaluate
from met.cuda.macros import Expansion, Macro, Macros, TooLargeError, parse_define
from met.cuda.predefined import TOOLCHAIN, is_toolchain_header
from met.cuda.source import (
    Code,
    Conditional,
    Directive,
    IfBranch,
    SourceNode,
    read_source,
    tokenise,
)
from met.errors import MetError

MAX_INCLUDES = 20_000
MAX_INCLUDE_DEPTH = 64
# The root of an include such as "core/types.h" is assumed to be within this many folders above.
_ANCESTORS = 8


class Enter(Struct, frozen=True):
    """The start of a branch that is compiled. `Leave` ends it."""

    guard: str


class Leave(Struct, frozen=True):
    pass


class Skipped(Struct, frozen=True):
    guard: str
    items: list["CodeItem"]


class Fork(Struct, frozen=True):
    """Exactly one of the branches is compiled, and we cannot tell which."""

    cause: str
    branches: list[list["CodeItem"]]


CodeItem = str | int | Enter | Leave | Skipped | Fork


class Missing(Struct, frozen=True, order=True):
    file: Path
    line: int
    name: str
    angled: bool


class Build(Struct, frozen=True):
    """What a build adds to the class's own macros: nvcc's -D, -U, -I and -include."""

    defines: tuple[str, ...] = ()
    undefines: tuple[str, ...] = ()  # the macros that the build is known not to set
    include_dirs: tuple[Path, ...] = ()
    forced_includes: tuple[str, ...] = ()


class Unit(Struct):
    """One translation unit. Each file has its own items; an `#include` splices nothing."""

    files: dict[Path, list[CodeItem]] = {}
    missing: list[Missing] = []
    error: str = ""  # an #error that is reached
    possible_error: str = ""


class Sources:
    """Finds and reads files, each once, and keeps the work that other units and archs can use."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.expansions: defaultdict[int, list[Expansion]] = defaultdict(list)  # by a node's id
        self._versions: defaultdict[Path, list[list[CodeItem]]] = defaultdict(list)
        self._nodes: dict[Path, list[SourceNode]] = {}
        self._found: dict[tuple[Path, str, tuple[Path, ...]], Path | None] = {}

    def read(self, path: Path) -> list[SourceNode]:
        if path not in self._nodes:
            self._nodes[path] = read_source(path)
        return self._nodes[path]

    def interned(self, path: Path, items: list[CodeItem]) -> list[CodeItem]:
        """The first list that was equal to this one, so that its id can stand for its contents."""
        versions = self._versions[path]
        if (known := next((version for version in versions if version == items), None)) is None:
            versions.append(known := items)
        return known

    def find(self, name: str, folder: Path, include_dirs: tuple[Path, ...]) -> Path | None:
        if (key := (folder, name, include_dirs)) not in self._found:
            above = [
                directory
                for parent in (folder, *folder.parents)[:_ANCESTORS]
                if "/" in name or parent.is_relative_to(self.root)
                for directory in (parent, parent / "include")
            ]
            places = (directory / name for directory in (folder, *include_dirs, *above))
            # Unlike Path.is_file, this is false for a name that the system refuses.
            files = filter(isfile, places)
            self._found[key] = next((file.resolve() for file in files), None)
        return self._found[key]


def preprocess(path: Path, sources: Sources, defined: dict[str, str], build: Build) -> Unit:
    run = _Preprocessor(sources, defined, build)
    try:
        run.file(path)
    except RecursionError:
        raise MetError(
            "nests its includes and conditions too deeply", file=path, fix="flatten them"
        ) from None
    return run.unit


class _Preprocessor:
    def __init__(self, sources: Sources, defined: dict[str, str], build: Build) -> None:
        self.build = build
        self.sources, self.unit, self.macros = sources, Unit(), Macros({})
        self.stack: list[Path] = []
        self.includes = 0
        self.skipping = False
        self.doubt = ""  # why the code being read may not be compiled
        # Names that the build or the sources at hand decide, in any branch; no other header does.
        self.settled = set(build.undefines)
        self.assumed: dict[str, None] = {}  # names taken as unset in the condition being read
        given = (define.partition("=") for define in build.defines)
        defined = defined | {head: body if equals else "1" for head, equals, body in given}
        for head, body in defined.items():
            if head not in build.undefines:
                self.directive(_command_line(f"#define {head} {body}"), [])

    def file(self, path: Path) -> None:
        nodes = self.sources.read(path)
        items: list[CodeItem] = []
        self.stack.append(path)
        for name in self.build.forced_includes if len(self.stack) == 1 else ():
            self.include(_command_line(f'#include "{name}"'), [])
        guard = _include_guard(nodes)
        once = self.macros.table.get(guard[0] if guard else f"#{path}")
        if once is None or not once.surely_defined:
            self.walk(guard[1] if guard else nodes, items)
            items = [Fork(self.doubt, [items, []])] if self.doubt else items
            self.unit.files[path] = self.sources.interned(path, items)
        self.stack.pop()

    def walk(self, nodes: list[SourceNode], items: list[CodeItem]) -> None:
        for node in nodes:
            if isinstance(node, Code):
                items += self.macros.expand_again(node.tokens, self.sources.expansions[id(node)])
            elif isinstance(node, Conditional):
                self.conditional(node.branches, items)
            else:
                self.directive(node, items)

    def place(self, directive: Directive) -> str:
        text = directive.text if len(directive.text) <= 120 else directive.text[:117] + "..."
        return f"`{text}` ({self.stack[-1].name}:{directive.line})"

    def directive(self, directive: Directive, items: list[CodeItem]) -> None:
        name, tokens = directive.name, directive.tokens
        if name in ("define", "undef") and tokens:
            self.macros.assign(tokens[0], parse_define(directive) if name == "define" else None)
            self.settled.add(tokens[0])
        elif self.skipping:
            pass
        elif name == "include":
            self.include(directive, items)
        elif name == "pragma" and tokens == ["once"]:
            self.macros.assign(f"#{self.stack[-1]}", Macro(()))
        elif name == "error" and self.doubt:
            self.unit.possible_error = f"may stop at {self.place(directive)}: {self.doubt}"
        elif name == "error":
            self.unit.error = self.unit.error or f"the build stops at {self.place(directive)}"

    def header(self, tokens: list[str]) -> tuple[str, bool, Path | None]:
        """An include's name, whether it is in angle brackets, and the file if we have it."""
        if tokens and tokens[0].isidentifier():
            tokens = [each for each in self.macros.expand_code(tokens) if isinstance(each, str)]
        name, angled = "".join(tokens).strip('"<>'), tokens[:1] == ["<"]
        if angled and is_toolchain_header(name, angled=True):
            return name, angled, None
        return name, angled, self.sources.find(name, self.stack[-1].parent, self.build.include_dirs)

    def include(self, directive: Directive, items: list[CodeItem]) -> None:
        name, angled, path = self.header(directive.tokens)
        self.includes += 1
        if self.includes > MAX_INCLUDES or len(self.stack) > MAX_INCLUDE_DEPTH:
            raise MetError(
                f"passes the limit of {MAX_INCLUDES} includes, {MAX_INCLUDE_DEPTH} deep",
                file=self.stack[-1],
                line=directive.line,
                fix="begin each header with `#pragma once`",
            )
        if path is not None and path not in self.stack:
            self.file(path)
        elif path is None and not is_toolchain_header(name, angled=angled):
            self.unit.missing.append(Missing(self.stack[-1], directive.line, name, angled))
        # Within a function, the included text stands as one statement that we do not read.
        items += (directive.line, "INCLUDE", "(", f'"{name}"', ")", ";")

    def conditional(self, branches: list[IfBranch], items: list[CodeItem]) -> None:
        candidates: list[list[SourceNode]] = []
        guard = cause = ""  # the last condition read, and the first that we cannot tell
        decided = False
        for branch in branches:
            if decided:
                self.skip(branch, guard, items)
                continue
            self.assumed.clear()
            value = 1 if self.skipping else self.test(branch.directive)
            is_else = branch.directive.name == "else"
            guard = f"the #else of {guard}" if is_else else self.place(branch.directive)
            if self.assumed:
                guard += f", with {', '.join(self.assumed)} taken as unset"
            if value == 0:
                self.skip(branch, guard, items)
                continue
            candidates.append(branch.nodes)
            if isinstance(value, Unknown):
                cause = cause or f"cannot tell {guard}: {value.cause}"
            else:
                decided = True
        if cause:
            self.fork(cause, candidates if decided else [*candidates, []], items)
        elif candidates:
            items.append(Enter(guard))
            self.walk(candidates[0], items)
            items.append(Leave())

    def skip(self, branch: IfBranch, guard: str, items: list[CodeItem]) -> None:
        skipped = Skipped(guard, [])
        outer, self.skipping = self.skipping, True
        with self.macros.trial():
            self.walk(branch.nodes, skipped.items)
        self.skipping = outer
        items.append(skipped)

    def fork(self, cause: str, branches: list[list[SourceNode]], items: list[CodeItem]) -> None:
        """Read every branch that may be compiled; a macro that they differ on is then in doubt."""
        fork, outcomes, outer = Fork(cause, []), [], self.doubt
        self.doubt = outer or cause
        for nodes in branches:
            fork.branches.append([])
            with self.macros.trial() as changes:
                self.walk(nodes, fork.branches[-1])
            outcomes.append(changes)
        self.doubt = outer
        for name in {name: None for changes in outcomes for name in changes}:
            versions = [changes.get(name, self.macros.table.get(name)) for changes in outcomes]
            macro = next((each for each in versions if each), None)
            if macro and any(each != macro for each in versions):
                always = all(each and each.surely_defined for each in versions)
                macro = structs.replace(macro, doubt=macro.doubt or cause, surely_defined=always)
            self.macros.assign(name, macro)
        items.append(fork)

    def test(self, directive: Directive) -> Evaluated:
        if directive.name == "else":
            return 1
        tokens = directive.tokens
        if directive.name.endswith("def"):
            test = ["!", "defined"] if directive.name.endswith("ndef") else ["defined"]
            tokens = [*test, *tokens[:1]]
        try:
            stack = self.macros.expand_condition(tokens)[::-1]
        except TooLargeError:
            return Unknown("its macros expand without end")
        resolved: list[str | Evaluated] = []
        while stack:
            token = stack.pop()
            if token not in ("defined", "__has_include") or not stack:
                resolved.append(token)
                continue
            operand = [stack.pop()]
            while operand[0] == "(" and operand[-1] != ")" and stack:
                operand.append(stack.pop())
            operand = operand[1:-1] or operand
            resolved.append(self.defined(operand[0]) if token == "defined" else self.has(operand))
        return evaluate(resolved, self.value)

    def has(self, tokens: list[str]) -> Evaluated:
        name, _, path = self.header(tokens)
        return 1 if path else Unknown(f"the build may or may not find {name}")

    def defined(self, name: str) -> Evaluated:
        macro = self.macros.table.get(name)
        surely = (macro and macro.surely_defined) or name == "__has_include"
        return 1 if surely else self.value(name)

    def value(self, name: str) -> Evaluated:
        """The value of a name that expansion left behind."""
        if macro := self.macros.table.get(name):
            cause = macro.doubt.removeprefix("cannot tell ")
            return Unknown(f"{name} hangs on {cause}"[:400]) if macro.doubt else 0
        if name in self.settled or name.startswith(TOOLCHAIN.settled_prefixes):
            return 0
        if self.unit.missing:
            # The project's own headers, in quotes, are the likeliest place.
            first = min(self.unit.missing, key=lambda each: each.angled)
            more = ", or in another" if len(self.unit.missing) > 1 else ""
            return Unknown(
                f"{name} may be set by the build or in the missing include {first.name} "
                f"({first.file.name}:{first.line}){more}"
            )
        if name.startswith(TOOLCHAIN.toolchain_prefixes):
            return Unknown(f"{name} is up to the compiler or its headers")
        self.assumed[name] = None
        return 0


def _command_line(text: str) -> Directive:
    _, name, *tokens = tokenise(text)
    return Directive(name, tokens, 0, text)


def _include_guard(nodes: list[SourceNode]) -> tuple[str, list[SourceNode]] | None:
    """The macro and the contents of a file that is wrapped in `#ifndef X`, `#define X`."""
    whole = [each for each in nodes if not (isinstance(each, Directive) and each.name == "pragma")]
    match whole:
        case [Conditional([IfBranch(opening, [Directive("define", [name, *_]), *_] as inside)])]:
            tested = [token for token in opening.tokens if token not in "()"]
            if [opening.name, *tested] in (["ifndef", name], ["if", "!", "defined", name]):
                return name, inside
    return None
