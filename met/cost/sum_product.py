"""A sum-product circuit in flat arrays, its checks, and its float reference."""

from collections.abc import Sequence
from math import inf, prod

from msgspec import Struct

from met.cost.fixed import to_fixed
from met.errors import MetError

LEAF, SUM, PRODUCT = 0, 1, 2


class SumProduct(Struct, frozen=True):
    """Nodes come after their children, and the last is the answer.

    A sum weights its children; a product multiplies them and ignores its weights.
    """

    kinds: tuple[int, ...]
    child_offsets: tuple[int, ...]
    child_counts: tuple[int, ...]
    children: tuple[int, ...]  # one an edge
    weights: tuple[float, ...]  # one an edge
    leaf_values: tuple[float, ...]  # one a node; read at leaves only

    def __post_init__(self) -> None:
        _check_lengths(self)
        for node in range(len(self.kinds)):
            _check_node(self, node)
        for name in ("weights", "leaf_values"):
            if not all(0 <= value < inf for value in getattr(self, name)):
                raise _bad(name, "holds a negative or non-finite number", "use numbers from 0 up")

    def edges(self, node: int) -> range:
        return range(self.child_offsets[node], self.child_offsets[node] + self.child_counts[node])


class FixedCircuit(Struct, frozen=True):
    """A checked circuit in 16.16, laid out for a dispatcher."""

    size: int
    leaves: tuple[int, ...]  # the nodes that take the inputs, in order
    leaf_values: tuple[int, ...]  # the inputs that the circuit came with
    # Each inner node, its children, and their weights (none for a product).
    steps: tuple[tuple[int, tuple[int, ...], tuple[int, ...] | None], ...]


def quantise(circuit: SumProduct) -> FixedCircuit:
    leaves = tuple(node for node, kind in enumerate(circuit.kinds) if kind == LEAF)
    steps = tuple(
        (
            node,
            tuple(circuit.children[edge] for edge in circuit.edges(node)),
            tuple(to_fixed(circuit.weights[edge]) for edge in circuit.edges(node))
            if kind == SUM
            else None,
        )
        for node, kind in enumerate(circuit.kinds)
        if kind != LEAF
    )
    values = tuple(to_fixed(circuit.leaf_values[node]) for node in leaves)
    return FixedCircuit(len(circuit.kinds), leaves, values, steps)


def reference(circuit: SumProduct, leaf_values: Sequence[float] | None = None) -> float:
    """The answer in floats, for checking the release path. `leaf_values` has one a leaf."""
    given = iter(leaf_values or ())
    values: list[float] = []
    for node, kind in enumerate(circuit.kinds):
        edges = [(circuit.weights[at], values[circuit.children[at]]) for at in circuit.edges(node)]
        if kind == LEAF:
            values.append(next(given, circuit.leaf_values[node]))
        elif kind == SUM:
            values.append(sum(weight * value for weight, value in edges))
        else:
            values.append(prod(value for _, value in edges))
    return values[-1]


def _bad(field: str, cause: str, fix: str) -> MetError:
    return MetError(cause, field=f"circuit.{field}", fix=fix)


def _check_lengths(circuit: SumProduct) -> None:
    nodes, edges = len(circuit.kinds), len(circuit.children)
    if not nodes:
        raise _bad("kinds", "the circuit is empty", "give it leaves and a sum or product node")
    for name in ("child_offsets", "child_counts", "leaf_values"):
        if (length := len(getattr(circuit, name))) != nodes:
            raise _bad(name, f"has {length} entries for {nodes} nodes", "give one for each node")
    if not edges:
        raise _bad("children", "the circuit has no edges", "add a sum or product of its leaves")
    if len(circuit.weights) != edges:
        cause = f"has {len(circuit.weights)} weights for {edges} edges"
        raise _bad("weights", cause, "give one for each edge, a product's too")


def _check_node(circuit: SumProduct, node: int) -> None:
    kind, edges = circuit.kinds[node], circuit.edges(node)
    if kind not in (LEAF, SUM, PRODUCT):
        raise _bad(f"kinds[{node}]", f"is {kind}", "use 0 (leaf), 1 (sum) or 2 (product)")
    if not 0 <= edges.start <= edges.stop <= len(circuit.children):
        cause = f"edges {edges.start} to {edges.stop} are out of bounds"
        raise _bad(f"child_offsets[{node}]", cause, f"stay within {len(circuit.children)} edges")
    if (kind == LEAF) == bool(edges):
        fix = "give a leaf no children, and any other node some"
        raise _bad(f"child_counts[{node}]", f"is {len(edges)}", fix)
    for edge in edges:
        child = circuit.children[edge]
        if not 0 <= child < len(circuit.kinds):
            fix = f"name a node from 0 to {len(circuit.kinds) - 1}"
            raise _bad(f"children[{edge}]", f"node {child} is out of bounds", fix)
        if child >= node:
            cause = f"node {child} does not precede its parent, node {node}"
            raise _bad(f"children[{edge}]", cause, "put every child before its parent")
