"""Price many steps of a deployment quickly.

Most sites care only how many rows a step has. They are priced at powers of two, and interpolated.
Attention is priced for each batch. Deployments that hold the same sites share those prices.
"""

from functools import cached_property
from operator import add
from typing import Literal

from msgspec.structs import replace

from met.circuit import ops
from met.circuit.graph import Block, Node
from met.circuit.step import Batch, Step
from met.cost.kernel_pricer import KernelPricer
from met.cost.plan_pricing import PricedSite, price_site, timed_host_ns
from met.formats import Mode
from met.planner.deployment import Deployment
from met.planner.plan import choose_sites
from met.serving.work import KEEPS_STATE, READS_CACHE, StepCost, work_of

Size = Literal["bytes", "rows", "routed rows", "batches"]  # what a site's time follows
_FAR_ROWS = 4096


class Sites:
    """Some of a circuit's sites, and their work on each batch that was asked for."""

    def __init__(
        self, blocks: tuple[Block, ...], deployment: Deployment, pricer: KernelPricer
    ) -> None:
        self._blocks, self._deployment, self._pricer = blocks, deployment, pricer
        self._work: dict[tuple[Mode, Batch], StepCost] = {}
        self._by_rows: dict[tuple[Mode, int], StepCost] = {}

    def on(self, mode: Mode, batch: Batch) -> StepCost:
        if (work := self._work.get((mode, batch))) is None:
            work = self._work[mode, batch] = work_of(self._priced(mode, batch))
        return work

    @cached_property
    def timed_host_ns(self) -> int:
        sites = self._priced("decode", Batch(1, 1, 1))
        return sum(count * timed_host_ns(each, self._pricer) for count, each in sites)

    def on_rows(self, mode: Mode, rows: int) -> StepCost:
        if (work := self._by_rows.get((mode, rows))) is None:
            below = 1 << (rows.bit_length() - 1)
            single = mode == "multi_seq" and below == 1
            work = self.on("decode" if single else mode, Batch(below, 1, 1))
            if rows > below:
                share, above = rows / below - 1, self.on(mode, Batch(2 * below, 1, 1))
                work = _between(work, above, share)
            self._by_rows[mode, rows] = work
        return work

    def on_line(self, rows: int) -> StepCost:
        """For sites that only move bytes, whose time is a straight line in the rows."""
        if (work := self._by_rows.get(("multi_seq", rows))) is None:
            one, many = (self.on("multi_seq", Batch(each, 1, 1)) for each in (1, 1 + _FAR_ROWS))
            work = self._by_rows["multi_seq", rows] = _between(one, many, (rows - 1) / _FAR_ROWS)
        return work

    def _priced(self, mode: Mode, batch: Batch) -> list[tuple[int, PricedSite]]:
        it, step = self._deployment, Step((batch,), every_logit=True)
        sites = choose_sites(
            it.circuit, self._blocks, it.catalog, it.device, it.settings, mode, step
        )
        return [(site.block.count, price_site(site, step, self._pricer)) for site in sites]


SharedSites = dict[tuple[object, ...], Sites]


class StepPricer:
    """One pass through a deployment's model, or through its draft head."""

    def __init__(
        self,
        deployment: Deployment,
        pricer: KernelPricer,
        shared: SharedSites,
        *,
        draft: bool = False,
    ) -> None:
        circuit, settings = deployment.circuit, deployment.settings
        backends = settings.linear_backend, settings.moe_backend, settings.attention_backend
        setting = (deployment.catalog, pricer, circuit.model.model_type, circuit.layout.tp)

        def sites(blocks: tuple[Block, ...]) -> Sites:
            if (found := shared.get(key := (*setting, backends, blocks))) is None:
                found = shared[key] = Sites(blocks, deployment, pricer)
            return found

        body = tuple(each for each in circuit.running(draft=draft) if each.part != "head")
        self._head = sites(circuit.of("head"))
        self._small = sites(_only(body, "bytes"))
        self._dense = sites(_only(body, "rows"))
        self._routed = sites(_only(body, "routed rows"))
        self._attention = sites(_only(body, "batches"))

    @property
    def timed_host_ns(self) -> int:
        return self._dense.timed_host_ns + self._head.timed_host_ns

    def work(self, mode: Mode, step: Step, rows: int, routed_rows: int) -> StepCost:
        """`rows` counts a graph's padding. `routed_rows` is the mean over data-parallel ranks."""
        logits = step.rows if step.every_logit else step.sequences
        total = map(add, self._dense.on_rows(mode, rows), self._routed.on_rows(mode, routed_rows))
        total = map(add, total, self._small.on_line(rows))
        total = map(add, total, self._head.on_rows("multi_seq", logits))
        for batch in step.batches:
            decodes = mode == "prefill" and batch.new_tokens == 1
            total = map(add, total, self._attention.on("multi_seq" if decodes else mode, batch))
        return StepCost._make(total)


def _between(first: StepCost, second: StepCost, share: float) -> StepCost:
    return StepCost._make([a + (b - a) * share for a, b in zip(first, second, strict=True)])


def _sized_by(node: Node) -> Size:
    if isinstance(node.op, READS_CACHE + KEEPS_STATE):
        return "batches"
    if not isinstance(node.op, ops.Linear | ops.Moe | ops.Collective):
        return "bytes"
    over_ranks = isinstance(node.op, ops.Collective) and node.op.collective != "all_reduce"
    return "routed rows" if over_ranks or isinstance(node.op, ops.Moe) else "rows"


def _only(blocks: tuple[Block, ...], size: Size) -> tuple[Block, ...]:
    """Blocks cut down to the nodes that `size` sizes. Rounding goes with the product after it."""
    kept = []
    for block in blocks:
        nodes = [node for node in block.nodes if not isinstance(node.op, ops.View)]
        owners = [
            after if isinstance(node.op, ops.Quantise) else node
            for node, after in zip(nodes, [*nodes[1:], nodes[-1]], strict=True)
        ]
        pairs = zip(nodes, owners, strict=True)
        if mine := tuple(node for node, owner in pairs if _sized_by(owner) == size):
            kept.append(replace(block, nodes=mine))
    return tuple(kept)
