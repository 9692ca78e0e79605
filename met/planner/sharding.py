"""Shard a circuit as the engine would, or refuse with the arithmetic and what works instead."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache

from met.checkpoint.model import Model
from met.checkpoint.parts import Attention
from met.circuit import ops
from met.circuit.build import build_circuit, has_experts, mixers
from met.circuit.graph import Circuit, Node
from met.circuit.layout import Layout, LayoutRefused, make_layout
from met.engines.settings import Settings
from met.formats import Scheme, parse_format

_TP_SIZES = (*range(1, 9), 12, 16, 32, 64)
# vLLM's kernels for AWQ and GPTQ experts halve a group until it divides a shard, down to this.
_LEAST_EXPERT_GROUP = 32


def layout_of(model: Model, settings: Settings) -> Layout:
    routed = has_experts(model)
    if settings.expert_parallel and not routed:
        raise LayoutRefused("this model has no experts to spread", "drop --expert-parallel")
    if settings.dcp > 1:
        _check_context_split(model, settings.tp, settings.dcp)
    return make_layout(
        settings.tp,
        settings.pp,
        settings.dp,
        has_experts=routed,
        expert_parallel=settings.expert_parallel,
    )


def _check_context_split(model: Model, tp: int, dcp: int) -> None:
    """Only GPUs that would hold copies of one head's cache can split its tokens."""
    heads = [one.kv_heads for one in mixers(model) if isinstance(one, Attention)]
    copies = tp // max(heads, default=1)
    if not copies or copies % dcp:
        raise LayoutRefused(
            f"decode context parallelism over {dcp} GPUs needs as many to share each KV head, and "
            f"at a tensor-parallel size of {tp} there are {max(copies, 1)}",
            f"set --decode-context-parallel-size to a divisor of {max(copies, 1)}",
        )


class Circuits:
    """One model's circuits, each built once however many deployments use it."""

    def __init__(self, model: Model, scales_by_head: tuple[str, ...], least_block: int = 0) -> None:
        self._least_block = least_block
        self.model, self._qkv_is_free = model, model.model_type in scales_by_head
        self._built: dict[tuple[Layout, str], Circuit | LayoutRefused] = {}

    def sharded(self, layout: Layout, kv_format: str) -> Circuit:
        """One GPU's circuit. Raises `LayoutRefused`, to which `explain` adds the ways out."""
        if (key := (layout, kv_format)) not in self._built:
            try:
                self._built[key] = circuit = build_circuit(self.model, layout, kv_format)
                _check_shared_caches(circuit)
                for node in circuit.nodes():
                    if not (self._qkv_is_free and node.site.endswith(".qkv_proj")):
                        _check_scales(node, layout, self.model, self._least_block)
            except LayoutRefused as refusal:
                self._built[key] = refusal
        if isinstance(found := self._built[key], LayoutRefused):
            raise LayoutRefused(found.cause)
        return found

    @property
    def whole(self) -> Circuit:
        return self.sharded(Layout(), self.model.dtype)

    @cached_property
    def whole_bytes(self) -> int:
        """The least that the GPUs of any layout hold between them."""
        return self.whole.weight_bytes()

    def explain(self, layout: Layout, refusal: LayoutRefused) -> LayoutRefused:
        model, routed = self.model, has_experts(self.model)

        def sizes(spread: bool) -> Iterator[str]:
            for tp in _TP_SIZES:
                other = make_layout(tp, 1, layout.dp, has_experts=routed, expert_parallel=spread)
                with suppress(LayoutRefused):
                    self.sharded(other, model.dtype)
                    yield str(tp)

        ways = [f"set --pp to {model.depth} or less"] if layout.pp > model.depth else []
        if plain := ", ".join(sizes(False)):
            ways.append(f"set --tp to one of {plain}")
        if routed and (spread := ", ".join(sizes(True))):
            ways.append(f"with --expert-parallel, set --tp to one of {spread}")
        fix = "; or ".join(ways) or "lower --dp"
        explained = LayoutRefused(
            refusal.cause, f"{fix} (--pp adds GPUs without splitting a layer)"
        )
        explained.file, explained.field = model.checkpoint, layout.flags
        return explained


# Planners for different devices share a model's circuits.
circuits_of = lru_cache(maxsize=16)(Circuits)


def _check_shared_caches(circuit: Circuit) -> None:
    """A layer that reads an earlier layer's cache must be on the same stage as that one."""
    for stage in circuit.stages() if circuit.layout.pp > 1 else ():
        nodes = (node for block in stage for node in block.nodes)
        kinds = {
            (op.window, op.shares_kv) for node in nodes if isinstance(op := node.op, ops.Attend)
        }
        if any((window, False) not in kinds for window, _ in kinds):
            raise LayoutRefused("a pipeline stage has layers that read another stage's cache")


def _check_scales(node: Node, layout: Layout, model: Model, least_block: int) -> None:
    """A shard may not cut through the weights that share a scale."""
    if node.scheme is None:
        return
    if node.scheme.dialect == "bitsandbytes" and layout.tp > 1:
        raise LayoutRefused("weights stored by bitsandbytes do not split over GPUs")
    scales = parse_format(node.scheme.weight)
    blocks = scales.granularity == "block"
    if isinstance(node.op, ops.Moe):
        what, gpus = "expert width", layout.moe_tp
        widths, multiple = [node.op.width], _expert_multiple(node.scheme)
        if blocks and least_block and node.scheme.dialect == "fp8":
            multiple = least_block
    else:
        what, gpus = f"width of {node.site}", layout.tp
        widths, multiple = _cut_widths(node, layout, model, blocks=blocks), scales.size
    if gpus == 1 or not multiple:
        return
    for width in widths:
        if width % multiple:
            unit = "block" if blocks else "group"
            unit = unit if multiple == scales.size else f"smallest {unit}"
            raise LayoutRefused(
                f"the {what} per GPU, {width * gpus} / {gpus} = {width}, is not a multiple of "
                f"the {scales.element.upper()} {unit}, {multiple}"
            )


def _expert_multiple(scheme: Scheme) -> int:
    """What an expert's shard must be a multiple of; 0 where the kernel pads it."""
    scales = parse_format(scheme.weight)
    if scheme.dialect in ("awq", "gptq"):
        return min(scales.size, _LEAST_EXPERT_GROUP)
    fixed_groups = scheme.dialect == "compressed_tensors" and scales.element.startswith("int")
    return scales.size if fixed_groups or scales.granularity == "block" else 0


def _cut_widths(node: Node, layout: Layout, model: Model, *, blocks: bool) -> list[int]:
    """The sides that sharding cuts. Groups run along the input, and blocks along both."""
    widths = []
    for matrix in node.matrices:
        rows, columns = matrix.shape
        if matrix.copies == layout.tp:
            continue
        if rows == model.hidden and node.inputs[0].width != model.hidden:
            widths.append(columns)
        elif blocks:
            widths.append(rows)
    return widths
