"""A circuit with a kernel chosen for every op, for one step on one device."""

import hashlib

from msgspec import Struct
from msgspec.structs import replace

from met.circuit import ops
from met.circuit.graph import Block, Circuit, Node
from met.circuit.step import Batch, Step
from met.engines.catalog import Catalog
from met.engines.query import Choice
from met.engines.rules import Route
from met.engines.settings import MAX_TOKENS, Settings, check_range
from met.errors import MetError
from met.formats import Execution, Mode, parse_format
from met.hardware.device import Device
from met.planner.queries import query_of

NO_FORMAT = "none"
DEFAULT_CONTEXT_TOKENS = 1024
DEFAULT_ROWS: dict[Mode, int] = {
    "decode": 1,
    "multi_seq": 16,
    "verify": 4,
    "draft": 1,
    "prefill": DEFAULT_CONTEXT_TOKENS,
}


class Site(Struct, frozen=True):
    block: Block
    node: Node
    choice: Choice
    device_execution: Execution

    @property
    def name(self) -> str:
        return f"draft.{self.node.site}" if self.block.part == "draft" else self.node.site

    @property
    def weight_format(self) -> str:
        scheme, multiplies = self.node.scheme, isinstance(self.node.op, ops.Linear | ops.Moe)
        return scheme.weight if scheme and multiplies else NO_FORMAT

    @property
    def kv_format(self) -> str:
        return getattr(self.node.op, "kv_format", NO_FORMAT)


class Arm(Struct, frozen=True):
    """Where a runtime route sends the step: the sites whose kernel it changes."""

    route: Route
    sites: tuple[Site, ...]


class Plan(Struct, frozen=True):
    circuit: Circuit
    device: Device
    mode: Mode
    step: Step
    sites: tuple[Site, ...]

    @property
    def runs(self) -> bool:
        return all(site.choice.kernel for site in self.sites)


def step_of(mode: Mode, rows: int, context_tokens: int) -> Step:
    check_range("--rows", rows, 1, MAX_TOKENS)
    check_range("--context", context_tokens, 1, MAX_TOKENS)
    if mode in ("verify", "prefill"):
        return Step((Batch(1, rows, max(context_tokens, rows)),), every_logit=mode == "verify")
    return Step((Batch(rows, 1, context_tokens),))


class KernelChooser(Struct, frozen=True):
    """Chooses a kernel for each op of one circuit, by an engine's rules and a server's flags."""

    circuit: Circuit
    catalog: Catalog
    settings: Settings

    @property
    def device(self) -> Device:
        return self.catalog.device

    def plan(self, mode: Mode, step: Step, route: str = "") -> Plan:
        if mode == "draft" and self.circuit.model.draft is None:
            raise MetError(
                "has no multi-token prediction head, so it has no draft step",
                file=self.circuit.model.checkpoint,
                fix="choose another --mode; plan a separate draft model as a checkpoint of its own",
            )
        sites = self.sites(self.circuit.running(draft=mode == "draft"), mode, step, route)
        return Plan(self.circuit, self.device, mode, step, sites)

    def arms(self, plan: Plan) -> tuple[Arm, ...]:
        """An arm for each route that this step can take."""
        usual = {(id(site.block), id(site.node)): site.choice.kernel for site in plan.sites}
        arms = []
        for route in self.catalog.routes:
            if any(route.touches(site.node.op.kind, plan.mode) for site in plan.sites):
                moved = (
                    site
                    for site in self.plan(plan.mode, plan.step, route.id).sites
                    if usual.get((id(site.block), id(site.node))) != site.choice.kernel
                )
                arms.append(Arm(route, tuple(moved)))
        return tuple(arms)

    def sites(
        self, blocks: tuple[Block, ...], mode: Mode, step: Step, route: str = ""
    ) -> tuple[Site, ...]:
        model = self.circuit.model
        image_prefix = bool(model.towers) and model.model_type in self.catalog.server.image_prefix
        sites: list[Site] = []
        for block in blocks:
            common = {
                "mode": mode,
                "rows": block.step(step).rows,
                "route": route,
                "model_type": model.model_type,
                "dtype": model.dtype,
                "tp": self.circuit.layout.tp,
                "image_prefix": image_prefix,
                "aiter": {None: "", True: "on", False: "off"}[self.settings.aiter],
                "kv_dtype": self.settings.kv_dtype.lower(),
            }
            rounding = None
            for node in block.nodes:
                if isinstance(node.op, ops.View):
                    continue
                query = query_of(node, common)
                choice = self.catalog.choose(query, self.settings.backend(query.op))
                best = choice.execution if choice.kernel else "native"
                if scheme := query.scheme:
                    best = self.device.best_execution(scheme.weight, scheme.activation)
                site = Site(block, node, choice, best)
                if isinstance(node.op, ops.Quantise):
                    rounding = site
                    continue
                # Rounding belongs to the product after it, and a weight-only kernel does without.
                if rounding and parse_format(choice.activation_format).quantised:
                    done = replace(
                        rounding.choice,
                        execution=choice.execution,
                        activation_format=choice.activation_format,
                    )
                    sites.append(replace(rounding, choice=done, device_execution=best))
                rounding = None
                sites.append(site)
        return tuple(sites)


def digest(plan: Plan, arms: tuple[Arm, ...]) -> str:
    """A SHA-256 of the kernel and format choices alone."""
    chosen = [("", plan.sites), *((arm.route.id, arm.sites) for arm in arms)]
    lines = (
        f"{route}|{site.name}|{site.block.layers}|{site.choice.kernel}|{site.weight_format}|"
        f"{site.choice.activation_format}|{site.kv_format}|{site.choice.execution}\n"
        for route, sites in chosen
        for site in sites
    )
    return hashlib.sha256("".join(lines).encode()).hexdigest()
