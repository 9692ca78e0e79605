"""One tree's registry, engines and calibration, each read once however many plans use it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from met.checkpoint.model import Model
from met.circuit.overrides import with_weights
from met.cost.kernel_library import KernelLibrary
from met.cost.kernel_pricer import KernelPricer
from met.engines.load import list_engines, load_engine
from met.engines.rules import Engine
from met.engines.settings import Settings
from met.errors import MetError
from met.findings import Finding
from met.hardware.device import Device
from met.hardware.registry import load_registry
from met.loader.instances import apply_recipe
from met.loader.load import folder_in, load_model
from met.planner.catalogs import Catalogs
from met.planner.deployment import Deployment
from met.planner.overhead import load_overhead
from met.planner.planner import Planner
from met.progress import Progress, silent
from met.serving.calibration import ServingCalibration, load_calibration
from met.tree import Tree

if TYPE_CHECKING:
    from met.serving.server import Server
    from met.serving.site_groups import SharedSites

ShowProgress = Callable[[str], AbstractContextManager[Progress]]  # given a title


class Workspace:
    def __init__(
        self,
        tree: Tree,
        show: ShowProgress = lambda title: nullcontext(silent),
        checkpoints: Path | None = None,  # Its ORG--NAME folders come before pins and the Hub.
    ) -> None:
        if checkpoints is not None and not checkpoints.is_dir():
            fix = "give --checkpoints a folder of configs"
            raise MetError("is not a folder", file=checkpoints, fix=fix)
        self.tree, self.show, self.checkpoints = tree, show, checkpoints
        self.registry = load_registry(tree)
        self.catalogs = Catalogs(tree, self.registry)
        self.overhead = load_overhead(tree)
        self._models: dict[tuple[object, ...], Model] = {}
        self._drafters: dict[str, Model | None] = {}
        self._pricers: dict[tuple[str, str], KernelPricer] = {}
        self._sites: SharedSites = {}

    def model(self, checkpoint: str, settings: Settings, revision: str | None = None) -> Model:
        """The checkpoint in the precision that `settings` ask for."""
        key = (checkpoint, revision, settings.precision, settings.weights)
        if key not in self._models:
            if folder := folder_in(self.checkpoints, checkpoint):
                checkpoint, revision = str(folder), None
            with self.show("Reading the checkpoint") as progress:
                model = load_model(self.tree, checkpoint, revision, progress)
            if settings.precision == "recipe":
                model = apply_recipe(self.tree, model)
            self._models[key] = with_weights(model, settings.weights) if settings.weights else model
        return self._models[key]

    def planner(self, model: Model, device: Device, engine: str) -> Planner:
        return Planner(model, self.catalogs.of(engine, model, device), self.overhead, self._drafter)

    def deploy(self, model: Model, device: Device, settings: Settings) -> Deployment:
        return self.planner(model, device, settings.engine).deploy(settings)

    def engines(self, first: str) -> Iterator[Engine]:
        """Every engine of the tree, each one read only when it is reached."""
        for name in (first, *list_engines(self.tree)):
            yield load_engine(self.tree, self.registry, name)

    def pricer(self, deployment: Deployment) -> KernelPricer:
        device, engine = deployment.device, deployment.catalog.timings
        if (key := (device.id, engine)) not in self._pricers:
            self._pricers[key] = KernelPricer(self.library, device, engine)
        return self._pricers[key]

    def server(self, deployment: Deployment) -> "Server":
        from met.serving.server import Server  # A plan does not need the simulator.

        return Server(deployment, self.pricer(deployment), self.serving, self._sites)

    def _drafter(self, checkpoint: str) -> Model | None:
        """Most draft heads have a class of their own, which met cannot read."""
        if checkpoint not in self._drafters:
            self._drafters[checkpoint] = None
            with suppress(MetError):
                model = self.model(checkpoint, Settings())
                self._drafters[checkpoint] = None if model.guessed else model
        return self._drafters[checkpoint]

    @cached_property
    def serving(self) -> ServingCalibration:
        return load_calibration(self.tree)

    @cached_property
    def library(self) -> KernelLibrary:
        return KernelLibrary.of_tree(self.tree, self.registry)


class Subject(Struct, frozen=True):
    """The server that a question is about: a checkpoint and its settings, in one workspace."""

    workspace: Workspace
    checkpoint: str  # This is as it was given, which is how a launch line names it.
    settings: Settings = Settings()
    revision: str | None = None
    findings: tuple[Finding, ...] = ()  # What reading a launch line found.

    def planner(self, device_name: str) -> Planner:
        device = self.workspace.registry.device(device_name)
        model = self.workspace.model(self.checkpoint, self.settings, self.revision)
        return self.workspace.planner(model, device, self.settings.engine)
