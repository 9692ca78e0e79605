"""What can be said of a file and its functions on any arch. It is worked out once and kept."""

from collections import Counter, defaultdict
from functools import cached_property

from msgspec import Struct

from met.cuda.outline import CudaFunction, outline
from met.cuda.preprocess import CodeItem, Enter, Fork, Skipped
from met.cuda.shared_memory import Definitions, definitions
from met.cuda.statements import Statement, readings, statements
from met.cuda.table import Need
from met.cuda.uses import Uses, uses_of, variable_types


class Body(Struct, frozen=True):
    """One way to read a function's body."""

    removed_by: str  # the first guard that took code out of it
    statements: list[tuple[Statement, Uses]]


class Function:
    def __init__(self, source: CudaFunction, file: "ParsedFile") -> None:
        self.source, self.file = source, file

    @cached_property
    def bodies(self) -> list[Body]:
        bodies = []
        for reading in readings(self.source.body):
            types = variable_types([*self.source.header, *reading.tokens])
            if any(token.startswith(("atomic", "__h")) for token in reading.tokens):
                # Which overload of these a call reaches may hang on an alias.
                aliases = self.file.definitions
                types = {name: min(aliases.get(kind, [kind])) for name, kind in types.items()}
            found = [(each, uses_of(each.tokens, types)) for each in statements(reading)]
            bodies.append(Body(reading.skipped[0] if reading.skipped else "", found))
        return bodies

    @cached_property
    def uses(self) -> list[Uses]:
        return [uses for body in self.bodies for _, uses in body.statements]

    @cached_property
    def calls(self) -> list[str]:
        return list(dict.fromkeys(name for uses in self.uses for name in uses.calls + uses.implied))

    @cached_property
    def foreign(self) -> list[str]:
        return list(dict.fromkeys(name for uses in self.uses for name in uses.foreign))

    @cached_property
    def needs(self) -> list[tuple[str, Need]]:
        return list(dict.fromkeys(need for uses in self.uses for need in uses.needs))

    @cached_property
    def words(self) -> list[str]:
        return [
            word
            for body in self.bodies
            for statement, _ in body.statements
            for word in (*statement.tokens, ";")
        ]

    @cached_property
    def shared(self) -> list[tuple[str, bool]]:
        """Each declaration of static shared memory in reach, and whether only a variant has it."""
        found = dict.fromkeys(self.source.context.shared, False)
        for statement, _ in (pair for body in self.bodies for pair in body.statements):
            if "__shared__" in statement.tokens:
                found[" ".join(statement.tokens)] = statement.by_variant
        return [pair for pair in found.items() if "extern" not in pair[0].split()]


class ParsedFile:
    """A file as one set of macros leaves it. Many units and archs leave it the same."""

    def __init__(self, items: list[CodeItem]) -> None:
        self.items = items
        self.functions = [Function(source, self) for source in outline(items)]
        self.callable: dict[str, list[Function]] = {}
        for function in self.functions:
            if not function.source.is_kernel:
                name, owner = function.source.name, function.source.context.owner
                key = f"{owner}::{name}" if name == "operator()" else name
                self.callable.setdefault(key, []).append(function)

    @cached_property
    def definitions(self) -> Definitions:
        return definitions([item for item in self.items if isinstance(item, str)])

    @cached_property
    def rows(self) -> list[tuple[str, bool, list[Function]]]:
        """The name of each kernel or guarded function, whether it is a kernel, and its versions."""
        rows = []
        for name, versions in _by_name(self.functions).items():
            is_kernel = any(version.source.is_kernel for version in versions)
            if is_kernel or any(_depends_on_a_guard(version.source) for version in versions):
                rows.append((name, is_kernel, versions))
        return rows


def _depends_on_a_guard(function: CudaFunction) -> bool:
    inside = any(isinstance(item, Enter | Skipped | Fork) for item in function.body)
    return inside or function.guarded or bool(function.context.removed_by)


def _by_name(functions: list[Function]) -> dict[str, list[Function]]:
    """Group overloads and alternatives under the shortest name that tells them from the rest."""
    groups: defaultdict[tuple[str, ...], list[Function]] = defaultdict(list)
    for function in functions:
        groups[function.source.qualified].append(function)
    members = Counter(qualified[:-1] for qualified in groups)
    short = {}
    for qualified, (function, *_) in groups.items():
        owner, name = function.source.context.owner, function.source.name
        # A wrapper such as `enable_sm90_or_later` is known by its class, not by its one member.
        whole_class = name == "operator()" or members[qualified[:-1]] == 1
        member = owner if whole_class else f"{owner}::{name}"
        short[qualified] = member if owner else name
    uses = Counter(short.values())
    return {
        name if uses[name] == 1 else "::".join(filter(None, qualified)): groups[qualified]
        for qualified, name in short.items()
    }
