"""A deployment's sites, grouped by what their time follows, with their prices remembered.

Most sites depend only on a step's rows. They are priced at powers of two, and interpolated.
Attention is priced for each batch. Deployments that hold the same sites share those prices.
"""

from functools import cache, cached_property
from typing import Literal, get_args

from msgspec.structs import replace

from met.circuit import ops
from met.circuit.graph import Block, Node
from met.circuit.step import Batch, Step
from met.cost.kernel_pricer import KernelPricer
from met.cost.plan_pricing import PricedSite, price_site, timed_host_ns
from met.formats import Mode
from met.planner.deployment import Deployment
from met.serving.step_cost import ATTENTION_OPS, StepCost, cost_of

# Small sites only move bytes. Routed ones follow the rows of all the ranks that share experts.
GroupName = Literal["head", "small", "dense", "routed", "attention"]


class SiteGroup:
    def __init__(
        self, blocks: tuple[Block, ...], deployment: Deployment, pricer: KernelPricer
    ) -> None:
        self._blocks, self._deployment, self._pricer = blocks, deployment, pricer
        self.on = cache(self._on)

    @cached_property
    def timed_host_ns(self) -> int:
        sites = self._priced("decode", Batch(1, 1, 1))
        return sum(count * timed_host_ns(site, self._pricer) for count, site in sites)

    def _on(self, mode: Mode, batch: Batch) -> StepCost:
        return cost_of(self._priced(mode, batch))

    def _priced(self, mode: Mode, batch: Batch) -> list[tuple[int, PricedSite]]:
        step = Step((batch,), every_logit=True)
        sites = self._deployment.sites(self._blocks, mode, step)
        return [(site.block.count, price_site(site, step, self._pricer)) for site in sites]


SharedSites = dict[tuple[object, ...], SiteGroup]


def group_sites(
    deployment: Deployment, pricer: KernelPricer, shared: SharedSites, *, draft: bool
) -> dict[GroupName, SiteGroup]:
    """The sites of the model, or of its draft head. New groups are added to `shared`."""
    circuit, settings = deployment.circuit, deployment.settings
    backends = settings.linear_backend, settings.moe_backend, settings.attention_backend
    choices = (deployment.catalog, pricer, circuit.model.model_type, circuit.layout.tp, backends)
    body = tuple(block for block in circuit.running(draft=draft) if block.part != "head")
    groups = {}
    for name in get_args(GroupName):
        blocks = circuit.of("head") if name == "head" else _only(body, name)
        groups[name] = shared.setdefault((choices, blocks), SiteGroup(blocks, deployment, pricer))
    return groups


def _group_of(node: Node) -> GroupName:
    if isinstance(node.op, ATTENTION_OPS):
        return "attention"
    if not isinstance(node.op, ops.Linear | ops.Moe | ops.Collective):
        return "small"
    over_ranks = isinstance(node.op, ops.Collective) and node.op.collective != "all_reduce"
    return "routed" if over_ranks or isinstance(node.op, ops.Moe) else "dense"


def _only(blocks: tuple[Block, ...], group: GroupName) -> tuple[Block, ...]:
    """Blocks cut down to one group's nodes. Quantising an input goes with the product after it."""
    kept = []
    for block in blocks:
        nodes = [node for node in block.nodes if not isinstance(node.op, ops.View)]
        owners = [
            after if isinstance(node.op, ops.Quantise) else node
            for node, after in zip(nodes, [*nodes[1:], nodes[-1]], strict=True)
        ]
        pairs = zip(nodes, owners, strict=True)
        if members := tuple(node for node, owner in pairs if _group_of(owner) == group):
            kept.append(replace(block, nodes=members))
    return tuple(kept)
