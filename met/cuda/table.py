"""Look PTX and CUDA's functions up in the table of what ptxas and nvcc accept for each arch."""

import re
from functools import cache, lru_cache

from msgspec import Struct, structs

from met.cuda.archs import capability
from met.files import KERNELS, convert, read_versioned_toml
from met.hardware.device import DeviceClass
from met.hardware.registry import Registry

# ptxas takes qualifiers in any order, but for the order among types, layouts and state spaces.
_ORDERED = re.compile(r"((?:[bsuf]|bf|tf|u?e\dm)\d+(?:x\d+)?|pred)|(row|col)|(global|shared.*)")


class Table(Struct, frozen=True):
    shared_bytes: dict[str, int]
    registry: dict[str, str]
    ptx: dict[str, list[str]]
    names: dict[str, str]


class Need(Struct, frozen=True):
    """Something that code uses. An arch that is possible, but not accepted, is unknown."""

    what: str
    accepted: frozenset[str] = frozenset()
    possible: frozenset[str] | None = None  # None stands for every arch

    def met_on(self, arch: str) -> bool | None:
        if arch in self.accepted:
            return True
        return None if self.possible is None or arch in self.possible or not covers(arch) else False


class _Row(Struct, frozen=True):
    slots: list[list[str]]  # the choices for each qualifier, with "" if it is optional
    operands: int
    archs: frozenset[str]

    def matches(self, qualifiers: list[str]) -> bool:
        left, taken = list(qualifiers), []
        for choices in self.slots:
            found = next((qualifier for qualifier in left if qualifier in choices), "")
            if found:
                left.remove(found)
                taken.append(found)
            elif "" not in choices:
                return False
        return not left and sorted(taken, key=_rank) == sorted(qualifiers, key=_rank)


@cache
def table() -> Table:
    path = KERNELS / "cuda" / "instructions.toml"
    return convert(read_versioned_toml(path), Table, path)


def covers(arch: str) -> bool:
    return arch in table().shared_bytes


@cache
def archs_in(targets: str) -> frozenset[str]:
    if not targets.endswith("+"):
        return frozenset(targets.split())
    return frozenset(a for a in table().shared_bytes if capability(a) >= capability(targets[:-1]))


@cache
def named_needs() -> dict[str, dict[str, Need]]:
    """By function or special register, then by the type of an argument, or "" for any."""
    needs: dict[str, dict[str, Need]] = {}
    for targets, lines in table().names.items():
        for line in lines.splitlines():
            name, _, kind = line.partition(" ")
            what = f"{name} of {kind}" if kind else name
            needs.setdefault(name, {})[kind] = Need(what, archs_in(targets), archs_in(targets))
    return needs


@cache
def rows_of(opcode: str) -> list[_Row]:
    rows = []
    for text in table().ptx[opcode]:
        slots, operands, targets = text.split("/")
        choices = [slot.replace("?", "|").split("|") for slot in slots.split()]
        rows.append(_Row(choices, int(operands), archs_in(targets.strip())))
    return rows


@lru_cache(maxsize=4096)
def instruction_need(instruction: str, operands: int) -> Need:
    opcode, *qualifiers = instruction.split(".")
    if opcode not in table().ptx:
        return Need(instruction[:100])
    rows = rows_of(opcode)
    for row in rows:
        if row.operands == operands and row.matches(qualifiers):
            return Need(instruction, row.archs, row.archs)
    # An unlisted form is still ruled out where an arch has no form with one of its qualifiers.
    possible = frozenset[str]().union(*(row.archs for row in rows))
    for qualifier in filter(None, set(qualifiers)):
        if having := [row.archs for row in rows if any(qualifier in slot for slot in row.slots)]:
            possible &= frozenset[str]().union(*having)
    return Need(instruction[:200], possible=possible)


def _rank(qualifier: str) -> str:
    ordered = _ORDERED.fullmatch(qualifier)
    return f" {ordered.lastindex}" if ordered else qualifier


def class_for(registry: Registry, arch: str) -> DeviceClass:
    """The class that builds an arch. One that no class builds, such as sm_90, is the table's."""
    for device_class in registry.classes.values():
        if device_class.arch == arch:
            return device_class
    has = frozenset(name for name, targets in table().registry.items() if arch in archs_in(targets))
    macros = frozenset(g.id for g in registry.guards.values() if g.instruction not in has)
    plain = DeviceClass(arch, (arch,), "nvidia", arch, has, frozenset(), macros, "e4m3fn")
    return plain if covers(arch) else structs.replace(plain, macros=frozenset())
