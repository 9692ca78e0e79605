"""The functions of a module, whether it is printed in custom or in generic form."""

import re

from msgspec import Struct

from met.errors import MetError
from met.kernelsim.frontends.mlir import Block, Module, Op

_ARGUMENT = re.compile(r"(%[\w$.-]+):")


class Function(Struct, frozen=True):
    name: str
    arguments: dict[str, str]  # by name: its type and attributes, as text
    blocks: list[Block]
    op: Op


def functions(module: Module) -> dict[str, Function]:
    """By name, the kernel first."""
    found = [_function(op) for op in _function_ops(module.ops)]
    if not found:
        raise MetError("holds no function", fix="give a Mosaic, LLO or TTGIR dump of one kernel")
    found.sort(key=lambda each: each.op.text.lstrip().startswith("private"))
    by_name = {each.name: each for each in found}
    if len(by_name) < len(found):
        raise MetError("holds more than one dump", fix="keep one module in the file")
    return by_name


def _function_ops(ops: list[Op]) -> list[Op]:
    modules = [op for op in ops if op.name in ("module", "builtin.module") and op.regions]
    if len(modules) > 1:
        raise MetError(
            "holds more than one dump", line=modules[1].line, fix="keep one module in the file"
        )
    if modules:
        return _function_ops(modules[0].regions[0][0].ops)
    return [op for op in ops if op.name.endswith(".func") and op.regions]


def _function(op: Op) -> Function:
    blocks = op.regions[0]
    name = re.search(r'sym_name = "([^"]*)"', op.text) or re.search(r'@"?([^"(]*)', op.text)
    header = blocks[0].header or re.split(r"\)\s+(?:attributes|->)", op.text)[0]
    pieces = _ARGUMENT.split(header)
    arguments = dict(zip(pieces[1::2], pieces[2::2], strict=True))
    return Function(name[1] if name else "kernel", arguments, blocks, op)
