"""A plan's graph as the ops to submit: each product with the rounding that its kernel does."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from met.circuit import ops
from met.circuit.graph import Block, Circuit, Edge, Node
from met.formats import Execution, parse_format
from met.planner.plan import Plan, Site


class ProgramOp(Struct, frozen=True):
    node: Node
    execution: Execution = "native"


class ProgramStage(Struct, frozen=True):
    """One block as it runs once: the embedding, one layer, or the head."""

    block: Block
    layer: int | None
    instructions: tuple[ProgramOp, ...]

    def site(self, index: int) -> str:
        """A name for one instruction that no other in the program has."""
        sites = [each.node.site for each in self.instructions[: index + 1]]
        repeat = sites.count(sites[-1])
        prefix = "" if self.layer is None else f"layers.{self.layer}."
        return prefix + sites[-1] + (f"#{repeat}" if repeat > 1 else "")


class Program(Struct, frozen=True):
    circuit: Circuit
    stages: tuple[ProgramStage, ...]
    rounds: bool = False  # whether values are rounded to the model's 16-bit type between ops


def arithmetic(site: Site, unquantised_input: str = "") -> tuple[Execution, str]:
    """How a product is done, and its input's format. With no kernel, the silicon's best."""
    scheme = site.node.scheme
    if scheme is None or not isinstance(site.node.op, ops.Linear | ops.Moe):
        return "weight_only", ""
    if not parse_format(scheme.weight).quantised:
        return "native", unquantised_input if site.node.role in ("dense", "experts") else ""
    execution, format = site.choice.execution, site.choice.activation_format
    if site.choice.kernel is None:
        execution, format = site.device_execution, scheme.activation
    rounds = execution != "weight_only" and parse_format(format).quantised
    return execution, format if rounds else ""


def lower(plan: Plan, unquantised_input: str = "") -> Program:
    """`unquantised_input` rounds the inputs of 16-bit matrices too, which no kernel does."""
    chosen = {id(site.node): arithmetic(site, unquantised_input) for site in plan.sites}
    stages = []
    for block in plan.circuit.running():
        instructions = tuple(_instructions(block, chosen))
        stages += [ProgramStage(block, layer, instructions) for layer in block.layers or (None,)]
    first, *layers, last = stages
    return Program(plan.circuit, (first, *sorted(layers, key=lambda each: each.layer or 0), last))


def _instructions(block: Block, chosen: dict[int, tuple[Execution, str]]) -> Iterator[ProgramOp]:
    # The graph rounds as the checkpoint declares. A kernel may round another way, or not at all.
    unrounded: dict[Edge, Edge] = {}
    for node in block.nodes:
        if isinstance(node.op, ops.Quantise):
            unrounded[node.outputs[0]] = node.inputs[0]
            continue
        execution, format = chosen.get(id(node), ("native", ""))
        x = unrounded.get(node.inputs[0], node.inputs[0])
        if format:
            rounded = Edge(f"{node.outputs[0].name}.input", x.width, format)
            yield ProgramOp(Node(f"{node.site}.input", ops.Quantise(), (x,), (rounded,)))
            x = rounded
        yield ProgramOp(replace(node, inputs=(x, *node.inputs[1:])), execution)
