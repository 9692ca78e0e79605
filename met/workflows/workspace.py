"""One tree's registry, engines and calibration, each read once however many plans use it."""

from collections.abc import Callable
from functools import cached_property

from met.catalog.catalog import Catalog
from met.catalog.load import load_engine
from met.catalog.rules import Engine
from met.catalog.targets import Resolution, resolve_target
from met.checkpoint import parts
from met.checkpoint.model import Model
from met.circuit.build import mixers
from met.circuit.layout import LayoutRefused
from met.circuit.overrides import with_weights
from met.cost.kernel_library import KernelLibrary
from met.cost.kernel_pricer import KernelPricer
from met.hardware.device import Device
from met.hardware.registry import load_registry
from met.planner.deployment import Circuits, Deployment, deploy
from met.planner.overhead import load_coefficients
from met.planner.settings import Settings
from met.planner.sharding import explain_refusal, layout_of
from met.serving.calibration import ServingCalibration, load_calibration
from met.serving.server import Server
from met.serving.step_pricer import SharedSites
from met.tree.tree import Tree
from met.workflows.checkpoint import load_model
from met.workflows.instances import apply_recipe


class Workspace:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.registry = load_registry(tree)
        self.overhead = load_coefficients(tree)
        self._models: dict[tuple[object, ...], Model] = {}
        self._circuits: dict[Model, Circuits] = {}
        self._targets: dict[tuple[object, ...], Resolution] = {}
        self._engines: dict[tuple[object, ...], Engine] = {}
        self._catalogs: dict[tuple[object, ...], Catalog] = {}
        self._pricers: dict[tuple[str, str], KernelPricer] = {}
        self._sites: SharedSites = {}

    def model(
        self,
        checkpoint: str,
        settings: Settings,
        revision: str | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Model:
        """The checkpoint in the precision that `settings` ask for."""
        key = (checkpoint, revision, settings.precision, settings.weights)
        if key not in self._models:
            model = load_model(self.tree, checkpoint, revision, progress)
            if settings.precision == "recipe":
                model = apply_recipe(self.tree, model)
            self._models[key] = with_weights(model, settings.weights) if settings.weights else model
        return self._models[key]

    def circuits(self, model: Model) -> Circuits:
        return self._circuits.setdefault(model, Circuits())

    def target(self, model: Model, device: Device) -> Resolution:
        shape = shape_of(model)
        key = (device.class_id, model.checkpoint, *shape.values())
        if key not in self._targets:
            device_class = self.registry.class_of(device)
            self._targets[key] = resolve_target(self.tree, device_class, model.checkpoint, shape)
        return self._targets[key]

    def catalog(self, engine: str, model: Model, device: Device) -> Catalog:
        target = self.target(model, device).target
        rules = (engine, target and target.path)
        if rules not in self._engines:
            self._engines[rules] = load_engine(self.tree, self.registry, engine, target)
        if (key := (*rules, device.id)) not in self._catalogs:
            self._catalogs[key] = Catalog(
                self._engines[rules], device, self.registry.class_of(device)
            )
        return self._catalogs[key]

    def deploy(self, model: Model, device: Device, settings: Settings) -> Deployment:
        """A refused layout is an error that names the layouts that work."""
        catalog, layout = self.catalog(settings.engine, model, device), layout_of(model, settings)
        try:
            return deploy(model, device, catalog, settings, self.overhead, self.circuits(model))
        except LayoutRefused as refusal:
            raise explain_refusal(model, layout, refusal) from None

    def pricer(self, deployment: Deployment) -> KernelPricer:
        device, engine = deployment.device, deployment.catalog.timings
        if (key := (device.id, engine)) not in self._pricers:
            self._pricers[key] = KernelPricer(
                self.tree, self.registry, device, engine, library=self._library
            )
        return self._pricers[key]

    def server(self, deployment: Deployment) -> Server:
        return Server(deployment, self.pricer(deployment), self.serving, self._sites)

    @cached_property
    def serving(self) -> ServingCalibration:
        return load_calibration(self.tree)

    @cached_property
    def _library(self) -> KernelLibrary:
        return KernelLibrary.of_tree(self.tree, self.registry)


def shape_of(model: Model) -> dict[str, int]:
    """The dimensions that a kernel target may require."""
    shape = {"layers": model.depth, "hidden": model.hidden, "vocab": model.vocab}
    shape |= dict.fromkeys(("heads", "kv_heads", "head_dim", "experts"), 0)
    for mixer in mixers(model):
        match mixer:
            case parts.Attention(heads, kv_heads, head_dim):
                shape |= {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
            case parts.LatentAttention():
                cached = mixer.kv_rank + mixer.rope_dim
                shape |= {"heads": mixer.heads, "kv_heads": 1, "head_dim": cached}
            case parts.CompressedAttention(heads, head_dim):
                shape |= {"heads": heads, "kv_heads": 1, "head_dim": head_dim}
            case parts.Experts(router):
                shape["experts"] = router.experts
    return shape
