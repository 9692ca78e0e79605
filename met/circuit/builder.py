"""Append nodes to one block, cut to one GPU's share."""

from collections.abc import Callable, Mapping
from typing import Literal

from msgspec.structs import replace

from met.checkpoint.model import Model, Role
from met.checkpoint.parts import Extra, Rope
from met.circuit import ops
from met.circuit.graph import Edge, Node, Weight
from met.circuit.layout import Layout, LayoutRefused
from met.formats import Scheme, parse_format


class Builder:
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
        """Bytes of one cached vector. FP8 has one scale a layer; NVFP4 has one in 16."""
        cached = parse_format(self.kv_format)
        return cached.bytes(1, elements) if cached.size else elements * cached.bits // 8

    def share(self, amount: int, what: str, gpus: int | None = None) -> int:
        gpus = gpus or self.layout.tp
        if amount % gpus:
            raise LayoutRefused(
                f"{amount} {what} do not split over {gpus} GPUs "
                f"({amount} = {gpus} x {amount // gpus} + {amount % gpus})"
            )
        return amount // gpus

    def share_or_copy(self, amount: int, what: str) -> tuple[int, int]:
        """This GPU's share, and how many GPUs hold it: with too few to go round, copies."""
        if amount < self.layout.tp and self.layout.tp % amount == 0:
            return 1, self.layout.tp // amount
        return self.share(amount, what), 1

    def weight(self, name: str, *shape: int, copies: int = 1, parameter: bool = True) -> Weight:
        """An unquantised tensor, of which `copies` tensor-parallel ranks hold the same slice."""
        return Weight(
            self.prefix + name,
            shape,
            self.model.dtype,
            copies=copies,
            parameter=parameter,
        )

    def whole(self, name: str, *shape: int, parameter: bool = True) -> Weight:
        return self.weight(name, *shape, copies=self.layout.tp, parameter=parameter)

    def add(
        self,
        site: str,
        op: ops.Op,
        inputs: tuple[Edge, ...],
        widths: tuple[int, ...] = (),
        *,
        weights: tuple[Weight, ...] = (),
        out_format: str = "",
    ) -> tuple[Edge, ...]:
        """Append a node. Without `widths`, its one output is as wide as its first input."""
        outputs = tuple(
            Edge(f"{len(self.nodes)}.{index}", width, out_format or self.model.dtype)
            for index, width in enumerate(widths or (inputs[0].width,))
        )
        self.nodes.append(Node(site, op, inputs, outputs, weights))
        return outputs

    def apply(self, site: str, op: ops.Op, *inputs: Edge) -> Edge:
        return self.add(site, op, inputs)[0]

    def multiply(
        self,
        site: str,
        op: ops.Op,
        inputs: tuple[Edge, ...],
        widths: tuple[int, ...],
        *,
        weights: tuple[Weight, ...],
        role: Role | None,
        module: str = "",
    ) -> tuple[Edge, ...]:
        """Append a node that multiplies by matrices, in the formats that the model stores."""
        dtype, module = self.model.dtype, self.prefix + (module or site)
        scheme = (self._stored(module) if role else None) or Scheme(dtype, dtype)
        if not parse_format(scheme.activation).quantised:
            scheme = replace(scheme, activation=dtype)
        elif not isinstance(op, ops.AttendLatent):
            rounded = self.add(
                f"{site}.input", ops.Quantise(), inputs[:1], out_format=scheme.activation
            )
            inputs = (*rounded, *inputs[1:])
        weights = tuple(
            replace(weight, format=scheme.weight, zero_points=scheme.zero_points)
            if len(weight.shape) == 2
            else weight
            for weight in weights
        )
        outputs = self.add(site, op, inputs, widths, weights=weights)
        self.nodes[-1] = replace(self.nodes[-1], scheme=scheme, module=module, role=role)
        return outputs

    def project(
        self,
        site: str,
        x: Edge,
        parts: Mapping[str, int],
        *,
        copies: int | Mapping[str, int] = 1,
        bias: bool = False,
        role: Role | None = "dense",
    ) -> tuple[Edge, ...]:
        """One fused product. `parts` gives this GPU's width of each module beside `site`."""
        parent = site[: site.rfind(".") + 1]
        matrices, biases = [], []
        for name, width in parts.items():
            held = copies if isinstance(copies, int) else copies.get(name, 1)
            matrices.append(self.weight(f"{parent}{name}.weight", width, x.width, copies=held))
            biases.append(self.weight(f"{parent}{name}.bias", width, copies=held))
        op, weights = ops.Linear(sum(parts.values()), x.width), matrices + biases * bias
        return self.multiply(
            site, op, (x,), tuple(parts.values()), weights=tuple(weights), role=role
        )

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
        """One module's product: `width` is this GPU's, and a `whole` one is on every GPU."""
        parts, copies = {site.rpartition(".")[2]: width}, self.layout.tp if whole else 1
        return self.project(site, x, parts, copies=copies, bias=bias, role=role)[0]

    def output(self, site: str, x: Edge, *, bias: bool = False) -> Edge:
        """Back to the hidden width from a slice: each GPU's result is a partial sum."""
        hidden = self.model.hidden
        matrix = self.weight(f"{site}.weight", hidden, x.width)
        weights = (matrix, self.whole(f"{site}.bias", hidden)) if bias else (matrix,)
        op = ops.Linear(hidden, x.width)
        return self.multiply(site, op, (x,), (hidden,), weights=weights, role="dense")[0]

    def norm(self, name: str, x: Edge, group: int = 0, *, copies: int = 0) -> Edge:
        width, kind = group or x.width, self.model.norm
        weights = tuple(
            self.weight(f"{name}.{suffix}", width, copies=copies or self.layout.tp)
            for suffix in (("weight", "bias") if kind == "layer" else ("weight",))
        )
        return self.add(name, ops.Norm(kind, self.model.epsilon, width), (x,), weights=weights)[0]

    def split(self, x: Edge, *widths: int, groups: int = 1) -> tuple[Edge, ...]:
        return self.add("split", ops.Split(groups), (x,), widths)

    def join(self, *inputs: Edge) -> Edge:
        return self.add("join", ops.Join(), inputs, (sum(edge.width for edge in inputs),))[0]

    def rotate(
        self, name: str, rope: Rope | None, heads: Mapping[Edge, int], *, trailing: bool = False
    ) -> tuple[Edge, ...]:
        """RoPE on each edge, given with its head size."""
        if rope is None:
            return tuple(heads)
        op = ops.Rotate(rope, trailing, tuple(heads.values()))
        return self.add(f"{name}.rope", op, tuple(heads), tuple(edge.width for edge in heads))

    def extra(self, extra: Extra, x: Edge) -> Edge:
        weights = tuple(
            self.whole(tensor.name, *tensor.shape, parameter=tensor.parameter)
            for tensor in extra.tensors
        )
        return self.add(extra.name, ops.Unmodelled(extra.name), (x,), weights=weights)[0]

    def collective(
        self,
        name: str,
        kind: Literal["all_reduce", "all_gather", "reduce_scatter"],
        x: Edge,
        *,
        over_dp: bool = False,
    ) -> Edge:
        """Among the tensor-parallel ranks, or the data-parallel ones; nothing for one GPU."""
        tp, dp = self.layout.tp, self.layout.dp
        gpus, span_gpus = (dp, tp * dp) if over_dp else (tp, tp)
        if gpus == 1:
            return x
        row_bytes = x.bytes(1) * (1 if kind == "all_reduce" else gpus)
        width = x.width * (gpus if kind == "all_gather" and not over_dp else 1)
        op = ops.Collective(kind, gpus, span_gpus, row_bytes)
        return self.add(f"{name}.{kind}", op, (x,), (width,))[0]
