"""What every dialect shares: integer arithmetic, control flow and unknown ops."""

import re
from collections.abc import Callable, Sequence
from functools import cache

from met.errors import MetError
from met.files import KERNELS, MAX_NESTING, read_versioned_toml
from met.kernelsim.frontends.builder import KernelJob, ProgramBuilder
from met.kernelsim.frontends.mlir import DUMP_AGAIN, MlirBlock, MlirFunction, MlirOp
from met.kernelsim.program import Branch, Loop

MAX_LOWERED_OPS = 2_000_000
Handler = Callable[[MlirOp], None]

# The scalar operation of each integer op of the arith dialect, signed or unsigned.
_ARITHMETIC = {
    **{f"arith.{name}i": name for name in ("add", "sub", "mul", "and", "or", "xor", "shl")},
    **{
        f"arith.{name}{sign}i": name
        for name in ("div", "ceildiv", "rem", "min", "max", "shr")
        for sign in "su"
    },
    "arith.floordivsi": "floordiv",
}
_CASTS = ("index_cast", "index_castui", "extsi", "extui", "trunci")
# In the order of MLIR's CmpIPredicate, which the generic form prints as a number.
_PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "ult", "ule", "ugt", "uge")
_TERMINATORS = ("return", ".yield", "warp_yield", "scf.condition")
_CONSTANT = re.compile(r"(?:value = |^\s*)(?:dense<)?(true|false|-?\d+)\b(?![.x])")
_COSTS = read_versioned_toml(KERNELS / "dumps.toml")["cost"]


@cache
def issued_by(dialect: str, name: str) -> dict[str, int] | None:
    """What an op issues, by unit, or None if the dialect has no such op."""
    costs = (cost for cost in _COSTS if dialect in cost["dialects"])
    matching = (cost["issues"] for cost in costs if re.fullmatch("|".join(cost["ops"]), name))
    return next(matching, None)


class Lowering(ProgramBuilder):
    """Turns ops into instructions. A dialect adds `handlers`, and prices the rest in `cost`."""

    def __init__(self, job: KernelJob) -> None:
        super().__init__(job)
        self._depth = self._lowered = 0
        self.handlers: dict[str, Handler] = {
            "arith.constant": self.constant,
            "arith.cmpi": self._compare,
            "arith.select": self.select,
            "scf.for": self._for,
            "scf.while": self._while,
            "scf.if": self._if,
            **dict.fromkeys(("call", "func.call", "tt.call"), self._call),
            **dict.fromkeys(_ARITHMETIC, lambda op: self.arithmetic(op, _ARITHMETIC[op.name])),
            **{f"arith.{name}": self._cast for name in _CASTS},
        }

    def handle(self, groups: dict[str, Handler]) -> None:
        """Add handlers. Each key lists the names of ops, with spaces between them."""
        for names, handler in groups.items():
            self.handlers |= dict.fromkeys(names.split(), handler)

    def cost(self, op: MlirOp) -> bool:
        """Charge an op to the current block; False if this dialect does not know it."""
        raise NotImplementedError

    def cost_unknown(self, op: MlirOp) -> None:
        raise NotImplementedError

    def region(self, blocks: list[MlirBlock], index: int = 0) -> list[int]:
        """Lower a region in place, and return what it yields."""
        self._depth += 1
        self._lowered += len(blocks[index].ops) + 1
        if self._depth > MAX_NESTING or self._lowered > MAX_LOWERED_OPS:
            raise MetError(
                f"passes the limit of {MAX_NESTING} levels or {MAX_LOWERED_OPS:,} ops "
                "once its calls are inlined",
                fix="check that no function calls itself",
            )
        yielded: list[int] = []
        for op in blocks[index].ops:
            try:
                if op.name.endswith(_TERMINATORS):
                    yielded = self.read(op)
                elif op.name in ("cf.br", "cf.cond_br"):
                    self._jump(op, blocks)
                else:
                    self.handlers.get(op.name, self.opaque)(op)
            except (LookupError, ValueError, OverflowError):
                raise MetError(
                    f"this {op.name} does not have the operands and types that it should",
                    line=op.line,
                    fix=DUMP_AGAIN,
                ) from None
        self._depth -= 1
        return yielded

    def inline(self, function: MlirFunction, arguments: Sequence[int]) -> list[int]:
        outer, self.scope = self.scope, dict(zip(function.arguments, arguments, strict=True))
        results = self.region(function.blocks)
        self.scope = outer
        return results

    def opaque(self, op: MlirOp) -> None:
        """An op whose result the resolver cannot work out."""
        if not self.cost(op):
            self.unknown_ops[op.name] += 1
            self.cost_unknown(op)
            for blocks in op.regions:
                self.scope |= {name: self.register(name) for name in blocks[0].arguments}
                self.region(blocks)

    def alias(self, op: MlirOp) -> None:
        """An op that only renames its first operand."""
        self.define(op, self.read(op)[:1])

    def scoped(self, op: MlirOp) -> None:
        """An op that only wraps its region."""
        self.define(op, self.region(op.regions[0]))

    def constant(self, op: MlirOp) -> None:
        found = _CONSTANT.search(op.text)
        if found:
            value = {"true": 1, "false": 0}.get(found[1])
            self.bind(op, self.register(int(found[1]) if value is None else value))
        else:
            self.define(op)

    def evaluates(self, op: MlirOp) -> bool:
        """Whether the resolver follows this op's values, beyond charging for it."""
        return "vector<" not in op.text

    def arithmetic(self, op: MlirOp, operation: str) -> None:
        left, right = self.read(op)
        self.cost(op)
        if self.evaluates(op):
            self.bind(op, self.scalar(operation, left, right))

    def select(self, op: MlirOp) -> None:
        condition, chosen, otherwise = self.read(op)
        self.cost(op)
        if self.evaluates(op):
            self.bind(op, self.choose(condition, chosen, otherwise))

    def _cast(self, op: MlirOp) -> None:
        if self.evaluates(op):
            self.alias(op)
        else:
            self.cost(op)

    def _compare(self, op: MlirOp) -> None:
        number = op.attribute("predicate")
        if number is None:
            number = _PREDICATES.index(op.text.partition(",")[0].strip().removeprefix("s"))
        self.arithmetic(op, _PREDICATES[number])

    def _call(self, op: MlirOp) -> None:
        callee = self.functions[re.findall(r'@"?([^"(},>]*)', op.text)[0]]
        self.define(op, self.inline(callee, self.read(op)))

    def carrying(self, first: int) -> int:
        """A register for a value that a loop carries, which starts as `first`."""
        return self.register(0)

    def _carried(self, op: MlirOp, first: int) -> tuple[list[str], list[int]]:
        """The names and first values of what a loop carries, from its operands after `first`."""
        names, entry = op.operands[first:], op.regions[0][0]
        if entry.header:
            return entry.arguments, self.read(op, names)
        return names[::2], self.read(op, names[1::2])

    def _for(self, op: MlirOp) -> None:
        generic = bool(op.regions[0][0].header)
        low, high, step = self.read(op, op.operands[:3] if generic else op.operands[1:4])
        names, initial = self._carried(op, 3 if generic else 4)
        names = names if generic else [op.operands[0], *names]
        carried = [self.carrying(register) for register in (low, *initial)]
        self.scope |= zip(names, carried, strict=True)
        with self.nested() as head:
            more = self.scalar("lt", carried[0], high)
        with self.nested() as body:
            yielded = self.region(op.regions[0])
            following = [self.scalar("add", carried[0], step), *yielded]
        first = tuple(zip(carried, [low, *initial], strict=True))
        carry = tuple(zip(carried, following, strict=True))
        self.emit(Loop("for", first, head, more, body, carry, op.line))
        self.define(op, carried[1:])

    def _while(self, op: MlirOp) -> None:
        names, initial = self._carried(op, 0)
        carried = [self.carrying(register) for register in initial]
        self.scope |= zip(names, carried, strict=True)
        with self.nested() as head:
            more, *results = self.region(op.regions[0])
        self.scope |= zip(op.regions[1][0].arguments, results, strict=True)
        with self.nested() as body:
            carry = tuple(zip(carried, self.region(op.regions[1]), strict=True))
        first = tuple(zip(carried, initial, strict=True))
        self.emit(Loop("while", first, head, more, body, carry, op.line, results=tuple(results)))
        self.define(op, results)

    def _if(self, op: MlirOp) -> None:
        condition = self.read(op)[0]
        results = [self.register(0) for _ in op.results]
        with self.nested() as then:
            from_then = tuple(zip(results, self.region(op.regions[0]), strict=True))
        with self.nested() as otherwise:
            yielded = self.region(op.regions[1]) if op.regions[1:] else []
        moves = (from_then, tuple(zip(results, yielded, strict=True)))
        self.emit(Branch(condition, (then, otherwise), moves, op.line))
        self.define(op, results)

    def _jump(self, op: MlirOp, blocks: list[MlirBlock]) -> None:
        """An early return is a branch whose arms each run to the function's end."""
        labels = [block.label for block in blocks]
        arms = []
        for label in re.findall(r"\^[\w$.-]+", op.text):
            index = labels.index(label)
            if blocks[index].header or any(each.line <= op.line for each in blocks[index].ops[:1]):
                raise MetError(
                    "this jump goes backwards or passes values; only early returns are read",
                    line=op.line,
                    fix="dump the kernel from before its loops are lowered to jumps",
                )
            with self.nested() as arm:
                self.region(blocks, index)
            arms.append(arm)
        if op.name == "cf.br":
            self.emit(*arms[0])
        else:
            self.emit(Branch(self.read(op)[0], (arms[0], arms[1]), ((), ()), op.line))
