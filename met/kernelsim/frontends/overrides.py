"""Match each `--arg` with the scalar, argument or buffer of the kernel that it names."""

import re
from collections import defaultdict

from met.errors import MetError, suggest
from met.kernelsim.frontends.mlir import MlirFunction, MlirOp, every_op

_READS = ("memref.load", "llo.sld", "tt.load")
_SPELLING = re.compile(r"%?([\w$.#-]+)(?:@(\d{1,12})|\[(\d{1,12})\])?")


class Overrides:
    def __init__(self, kernel: MlirFunction, given: dict[str, int]) -> None:
        self.results: dict[tuple[int, str], int] = {}  # by line and name
        self.arguments: dict[str, int] = {}  # a scalar, or every element of a buffer
        self.elements: defaultdict[str, dict[int, int]] = defaultdict(dict)
        self._kernel, self._last_line = kernel, 0
        self._definitions: defaultdict[str, list[MlirOp]] = defaultdict(list)
        self._reads: defaultdict[str, list[MlirOp]] = defaultdict(list)
        for op in every_op([op for block in kernel.blocks for op in block.ops]):
            self._last_line = op.line
            if op.results and gives_scalars(op):
                for name in op.results:
                    self._definitions[name].append(op)
                    if op.name in _READS:
                        self._reads[name].append(op)
        for spelling, value in given.items():
            self._match(spelling, value)

    def spelling(self, op: MlirOp, name: str) -> str:
        """What to write after `--arg` for one result. Names are reused from region to region."""
        meant = self._meant(name)
        return name if len(meant) == 1 and meant[0] is op else f"{name}@{op.line}"

    def defines(self, op: MlirOp) -> bool:
        """Whether the op is the kernel's own, and not in a function that it calls."""
        return self._kernel.op.line < op.line <= self._last_line

    def _meant(self, name: str) -> list[MlirOp]:
        """A name alone means the read from memory, where it has one."""
        return self._reads.get(name) or self._definitions.get(name, [])

    def _match(self, spelling: str, value: int) -> None:
        parts = _SPELLING.fullmatch(spelling)
        name = f"%{parts[1]}" if parts else spelling
        line, element = (parts[2], parts[3]) if parts else (None, None)
        if name in self._kernel.arguments and line is None:
            if element is None:
                self.arguments[name] = value
            else:
                self.elements[name][int(element)] = value
            return
        ops = self._meant(name)
        if line is not None:
            ops = [op for op in self._definitions.get(name, []) if op.line == int(line)]
        if not ops or element is not None:
            known = [*self._kernel.arguments, *self._definitions]
            raise MetError(
                f"the kernel has no scalar {spelling}",
                field="--arg",
                fix=suggest(name, [k for k in known if k != name], "use a name from the dump"),
            )
        if len(ops) > 1:
            choices = " or ".join(f"{name}@{op.line}" for op in ops[:5])
            raise MetError(
                f"{name} is defined on {len(ops)} lines", field="--arg", fix=f"name one: {choices}"
            )
        self.results[ops[0].line, name] = value


def gives_scalars(op: MlirOp) -> bool:
    if op.name == "memref.load" or op.name.startswith("scf."):
        return True
    if op.name == "vector.extract":
        return "vector<" not in op.text.partition(" from ")[0]
    result_type = op.text.rpartition("->")[2]
    return not ("vector<" in result_type or "tensor<" in result_type or "memref<" in result_type)
