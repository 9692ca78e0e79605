"""One tree's registry, engines and calibration, each read once however many plans use it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

from met.checkpoint.model import Model
from met.circuit.layout import LayoutRefused
from met.circuit.overrides import with_weights
from met.cost.kernel_library import KernelLibrary
from met.cost.kernel_pricer import KernelPricer
from met.engines.settings import Settings
from met.hardware.device import Device
from met.hardware.registry import load_registry
from met.loader.instances import apply_recipe
from met.loader.load import load_model
from met.planner.catalogs import Catalogs
from met.planner.deployment import Circuits, Deployment, deploy
from met.planner.overhead import load_coefficients
from met.planner.remedies import remedies
from met.planner.sharding import explain_refusal, layout_of
from met.progress import Progress, silent
from met.serving.calibration import ServingCalibration, load_calibration
from met.serving.server import Server
from met.serving.site_groups import SharedSites
from met.tree import Tree

ShowProgress = Callable[[str], AbstractContextManager[Progress]]  # given a title


class Workspace:
    def __init__(self, tree: Tree, show: ShowProgress = lambda title: nullcontext(silent)) -> None:
        self.tree, self.show = tree, show
        self.registry = load_registry(tree)
        self.catalogs = Catalogs(tree, self.registry)
        self.overhead = load_coefficients(tree)
        self._models: dict[tuple[object, ...], Model] = {}
        self._circuits: dict[Model, Circuits] = {}
        self._pricers: dict[tuple[str, str], KernelPricer] = {}
        self._sites: SharedSites = {}

    def model(self, checkpoint: str, settings: Settings, revision: str | None = None) -> Model:
        """The checkpoint in the precision that `settings` ask for."""
        key = (checkpoint, revision, settings.precision, settings.weights)
        if key not in self._models:
            with self.show("Reading the checkpoint") as progress:
                model = load_model(self.tree, checkpoint, revision, progress)
            if settings.precision == "recipe":
                model = apply_recipe(self.tree, model)
            self._models[key] = with_weights(model, settings.weights) if settings.weights else model
        return self._models[key]

    def circuits(self, model: Model) -> Circuits:
        return self._circuits.setdefault(model, Circuits())

    def deploy(self, model: Model, device: Device, settings: Settings) -> Deployment:
        """A refused layout is an error that names the layouts that work."""
        catalog = self.catalogs.of(settings.engine, model, device)
        layout = layout_of(model, settings)
        try:
            return deploy(model, device, catalog, settings, self.overhead, self.circuits(model))
        except LayoutRefused as refusal:
            raise explain_refusal(model, layout, refusal) from None

    def remedies(self, deployment: Deployment) -> list[str]:
        return remedies(deployment, self.overhead, self.circuits(deployment.circuit.model))

    def pricer(self, deployment: Deployment) -> KernelPricer:
        device, engine = deployment.device, deployment.catalog.timings
        if (key := (device.id, engine)) not in self._pricers:
            self._pricers[key] = KernelPricer(self._library, device, engine)
        return self._pricers[key]

    def server(self, deployment: Deployment) -> Server:
        return Server(deployment, self.pricer(deployment), self.serving, self._sites)

    @cached_property
    def serving(self) -> ServingCalibration:
        return load_calibration(self.tree)

    @cached_property
    def _library(self) -> KernelLibrary:
        return KernelLibrary.of_tree(self.tree, self.registry)
