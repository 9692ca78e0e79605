"""Append nodes to one block, cut to one GPU's share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from msgspec.structs import replace

from met.checkpoint.model import Model, Role
from met.checkpoint.parts import Extra, Rope
from met.circuit import ops
from met.circuit.graph import Edge, Node, Weight
from met.circuit.layout import Layout, LayoutRefused
from met.formats import Scheme, parse_format

Edges = tuple[Edge, ...]
_Collective = Literal["all_reduce", "all_gather", "reduce_scatter"]


class Builder:
    """Collects the nodes of one block. The functions that build blocks call it `b`."""

    def __init__(
        self,
        model: Model,
        layout: Layout,
        kv_format: str,
        prefix: str,
        stored: Callable[[str], Scheme | None],
    ) -> None:
        self.model, self.layout, self.kv_format, self.prefix = model, layout, kv_format, prefix
        self._stored = stored
        self.nodes: list[Node] = []

    @property
    def hidden(self) -> Edge:
        return Edge("hidden", self.model.hidden, self.model.dtype)

    def element_bytes(self, element: str = "") -> int:
        return parse_format(element or self.model.dtype).bits // 8

    def cached_bytes(self, elements: int) -> int:
        """Size one cached vector. FP8 has one scale for a layer, and NVFP4 one for 16 values."""
        cached = parse_format(self.kv_format)
        return cached.bytes(1, elements) if cached.size else elements * cached.bits // 8

    def share(self, amount: int, what: str, gpus: int | None = None) -> int:
        gpus = gpus or self.layout.tp
        if amount % gpus:
            division = f"{amount} = {gpus} x {amount // gpus} + {amount % gpus}"
            raise LayoutRefused(f"{amount} {what} do not split over {gpus} GPUs ({division})")
        return amount // gpus

    def share_or_copy(self, amount: int, what: str) -> tuple[int, int]:
        """Return this GPU's share, and how many GPUs hold it. Too few heads are copied."""
        if amount < self.layout.tp and self.layout.tp % amount == 0:
            return 1, self.layout.tp // amount
        return self.share(amount, what), 1

    def weight(self, name: str, *shape: int, copies: int = 1, parameter: bool = True) -> Weight:
        """An unquantised tensor, of which `copies` tensor-parallel ranks hold the same slice."""
        dtype = self.model.dtype
        return Weight(self.prefix + name, shape, dtype, copies=copies, parameter=parameter)

    def whole(self, name: str, *shape: int, parameter: bool = True) -> Weight:
        return self.weight(name, *shape, copies=self.layout.tp, parameter=parameter)

    def add(self, site: str, op: ops.Op, inputs: Iterable[Edge], widths: Iterable[int]) -> Edges:
        """Append a node that has no weights, with an output for each of `widths`."""
        return self._append(Node(site, op, tuple(inputs), ()), widths)

    def apply(
        self, site: str, op: ops.Op, *inputs: Edge, width: int = 0, weights: Iterable[Weight] = ()
    ) -> Edge:
        """Append a node with one output, by default as wide as its first input."""
        node = Node(site, op, inputs, (), tuple(weights))
        return self._append(node, [width or inputs[0].width])[0]

    def _append(self, node: Node, widths: Iterable[int], format: str = "") -> Edges:
        outputs = tuple(
            Edge(f"{len(self.nodes)}.{index}", width, format or self.model.dtype)
            for index, width in enumerate(widths)
        )
        self.nodes.append(replace(node, outputs=outputs))
        return outputs

    def multiply(
        self,
        site: str,
        op: ops.Op,
        inputs: Edges,
        widths: Iterable[int],
        weights: Iterable[Weight],
        *,
        role: Role | None = "dense",
        module: str = "",
    ) -> Edges:
        """Append a node that multiplies by matrices, in the formats that the model stores."""
        dtype, module = self.model.dtype, self.prefix + (module or site)
        scheme = (self._stored(module) if role else None) or Scheme(dtype, dtype)
        if not parse_format(scheme.activation).quantised:
            scheme = replace(scheme, activation=dtype)
        elif not isinstance(op, ops.AttendLatent):
            quantise = Node(f"{site}.input", ops.Quantise(), inputs[:1], ())
            inputs = self._append(quantise, [inputs[0].width], scheme.activation) + inputs[1:]
        stored = tuple(
            replace(weight, format=scheme.weight, zero_points=scheme.zero_points)
            if len(weight.shape) == 2
            else weight
            for weight in weights
        )
        return self._append(Node(site, op, inputs, (), stored, scheme, module, role), widths)

    def project(
        self,
        site: str,
        x: Edge,
        parts: Mapping[str, int],
        *,
        copies: int | Mapping[str, int] = 1,
        bias: bool = False,
        role: Role | None = "dense",
    ) -> Edges:
        """Append one fused product. `parts` gives this GPU's width of each module in it."""
        parent = site[: site.rfind(".") + 1]
        matrices, biases = [], []
        for name, width in parts.items():
            ranks = copies if isinstance(copies, int) else copies.get(name, 1)
            matrices.append(self.weight(f"{parent}{name}.weight", width, x.width, copies=ranks))
            biases.append(self.weight(f"{parent}{name}.bias", width, copies=ranks))
        weights = matrices + biases if bias else matrices
        op = ops.Linear(sum(parts.values()), x.width)
        return self.multiply(site, op, (x,), parts.values(), weights, role=role)

    def linear(
        self,
        site: str,
        x: Edge,
        width: int,
        *,
        whole: bool = False,
        bias: bool = False,
        role: Role | None = "dense",
    ) -> Edge:
        """Append one module's product. `width` is this GPU's; every GPU holds a `whole` one."""
        parts, copies = {site.rpartition(".")[2]: width}, self.layout.tp if whole else 1
        return self.project(site, x, parts, copies=copies, bias=bias, role=role)[0]

    def output(self, site: str, x: Edge, *, bias: bool = False) -> Edge:
        """Project a slice back to the hidden width. Each GPU's result is a partial sum."""
        hidden = self.model.hidden
        matrix = self.weight(f"{site}.weight", hidden, x.width)
        weights = (matrix, self.whole(f"{site}.bias", hidden)) if bias else (matrix,)
        return self.multiply(site, ops.Linear(hidden, x.width), (x,), (hidden,), weights)[0]

    def norm(self, name: str, x: Edge, group: int = 0, *, copies: int = 0) -> Edge:
        width, kind = group or x.width, self.model.norm
        weights = tuple(
            self.weight(f"{name}.{suffix}", width, copies=copies or self.layout.tp)
            for suffix in (("weight", "bias") if kind == "layer" else ("weight",))
        )
        return self.apply(name, ops.Norm(kind, self.model.epsilon, width), x, weights=weights)

    def split(self, x: Edge, *widths: int, groups: int = 1) -> Edges:
        return self.add("split", ops.Split(groups), (x,), widths)

    def join(self, *inputs: Edge) -> Edge:
        return self.apply("join", ops.Join(), *inputs, width=sum(edge.width for edge in inputs))

    def rotate(
        self, name: str, rope: Rope | None, heads: Mapping[Edge, int], *, trailing: bool = False
    ) -> Edges:
        """Apply RoPE to each edge in `heads`, which maps it to its head size."""
        if rope is None:
            return tuple(heads)
        op = ops.Rotate(rope, trailing, tuple(heads.values()))
        return self.add(f"{name}.rope", op, heads, [edge.width for edge in heads])

    def extra(self, extra: Extra, x: Edge) -> Edge:
        weights = tuple(
            self.whole(tensor.name, *tensor.shape, parameter=tensor.parameter)
            for tensor in extra.tensors
        )
        return self.apply(extra.name, ops.Unmodelled(extra.name), x, weights=weights)

    def collective(self, name: str, kind: _Collective, x: Edge, *, over_dp: bool = False) -> Edge:
        """Exchange among the tensor-parallel or data-parallel ranks. One GPU needs no node."""
        tp, dp = self.layout.tp, self.layout.dp
        gpus, span_gpus = (dp, tp * dp) if over_dp else (tp, tp)
        if gpus == 1:
            return x
        row_bytes = x.bytes(1) * (1 if kind == "all_reduce" else gpus)
        width = x.width * (gpus if kind == "all_gather" and not over_dp else 1)
        op = ops.Collective(kind, gpus, span_gpus, row_bytes)
        return self.apply(f"{name}.{kind}", op, x, width=width)

    def to_experts(self, name: str, x: Edge, topk: int, *, back: bool = False) -> Edge:
        """Take each token to the ranks that hold its experts, or bring their outputs back."""
        if not self.layout.wide_experts:
            return self.collective(
                name, "reduce_scatter" if back else "all_gather", x, over_dp=True
            )
        scheme, gpus = self._stored(self.prefix + name), self.layout.moe_ep
        # Tokens leave in 8 bits if the experts round them anyway, and return in 16.
        narrow = not back and scheme and parse_format(scheme.activation).quantised
        row_bytes = topk * (x.width if narrow else x.bytes(1)) // self.layout.tp
        op = ops.Collective("all_to_all", gpus, gpus, row_bytes)
        return self.apply(f"{name}.{'combine' if back else 'dispatch'}", op, x)
