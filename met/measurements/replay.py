"""Rebuild the server of a measured run, and price its steps."""

from functools import cache
from itertools import product
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from met.checkpoint.model import Model
from met.checkpoint.pins import find_pin, is_id, read_pin
from met.circuit.build import build_circuit, has_experts
from met.circuit.layout import Layout
from met.circuit.overrides import cache_format, with_weights
from met.circuit.schemes import modules
from met.cost.table_formats import RUN_FORMATS
from met.engines.settings import Settings
from met.errors import MetError
from met.formats import parse_format
from met.hardware.device import Device
from met.loader.files import from_path
from met.loader.instances import apply_recipe
from met.measurements.serving_rows import Measurement, RunLabels
from met.planner.deployment import Deployment, load
from met.planner.plan import KernelChooser
from met.planner.planner import KV_SPELLINGS
from met.planner.sharding import layout_of
from met.progress import silent
from met.serving.closed_form import SteadyState
from met.serving.load import Load
from met.serving.server import Server, ServingEstimate
from met.workspace import Workspace

_FOUR_BITS = ("nvfp4", "mxfp4", "int4")
# Assumed: whoever benchmarks a large batch captures graphs for it, every 16 rows up to 2,048.
_GRAPH_STEP_ROWS, _MOST_GRAPH_ROWS = 16, 2048


class Replay(Struct, frozen=True):
    """A measured run, its priced steps, and what today's calibration estimates for it."""

    run: Measurement
    server: Server
    state: SteadyState
    estimate: ServingEstimate


class Replayer:
    def __init__(self, workspace: Workspace, checkpoints: Path | None) -> None:
        self._workspace, self._checkpoints = workspace, checkpoints
        self._model = cache(self._read_model)
        self._server = cache(lambda *key: workspace.server(self._deployment(*key)))
        self._priced = cache(self._price)

    def replay(self, run: Measurement) -> Replay:
        return Replay(run, *self._priced(run.labels, run.settings, run.load))

    def _price(
        self, labels: RunLabels, settings: Settings, clients: Load
    ) -> tuple[Server, SteadyState, ServingEstimate]:
        """The run took place, so the engine's refusals and memory defaults do not bar it."""
        server = self._server(labels, settings)
        running, limit = server.closed_form.max_running_requests(clients)
        if server.deployment.memory.concurrency(clients.tokens) < 1:
            running = clients.concurrency
        state = server.closed_form.steady_state(clients, running)
        estimate = server.timed(clients, state, limit)
        if not estimate.runs:
            cause = f"{settings.engine} has no kernel for some op of this model on this device"
            raise MetError(cause, fix="see which with `met plan`")
        return server, state, estimate

    def _deployment(self, labels: RunLabels, settings: Settings) -> Deployment:
        # The device and the layout do not change the model, so they stay out of its cache key.
        formats = replace(labels, device="", moe_tp=0, moe_ep=0)
        model = self._model(formats, settings.precision, settings.weights)
        workspace = self._workspace
        device = workspace.registry.device(labels.device)
        catalog = workspace.catalogs.of(settings.engine, model, device)
        layout = _layout(labels, settings, model)
        kv_formats = _likely_kv_formats(labels, settings, model, device)
        backends = _likely_moe_backends(settings, model, device)
        for kv_format, backend in product(kv_formats, backends):
            circuit = build_circuit(model, layout, kv_format)
            tuned = replace(settings, moe_backend=backend)
            deployment = load(KernelChooser(circuit, catalog, tuned), workspace.overhead)
            if deployment.runs:
                break
        memory = deployment.memory
        if memory.fullest.weights_bytes > device.memory_bytes:
            cause = "the weights alone do not fit on these GPUs"
            raise MetError(cause, fix="give the run's own tp, pp and precision")
        if sizes := memory.limits.graph_rows:
            sizes += tuple(range(sizes[-1], _MOST_GRAPH_ROWS + 1, _GRAPH_STEP_ROWS))[1:]
        limits = replace(memory.limits, graph_rows=sizes)
        return replace(deployment, memory=replace(memory, limits=limits))

    def _read_model(self, labels: RunLabels, precision: str, weights: str | None) -> Model:
        model = self._find(labels)
        if precision == "recipe":
            model = apply_recipe(self._workspace.tree, model)
        return _as_labelled(with_weights(model, weights) if weights else model, labels)

    def _find(self, labels: RunLabels) -> Model:
        """Look in folders and pins alone: a table never sends us to the network."""
        name = labels.model
        folders = [Path(name)] if is_id(name) or Path(name).is_absolute() else []
        if self._checkpoints and is_id(name):
            folders[:0] = [self._checkpoints / name.replace("/", "--"), self._checkpoints / name]
        for folder in folders:
            if (folder / "config.json").is_file():
                return from_path(folder, silent)
        # A run names the base model of a quantised variant, which may be the one that is pinned.
        labelled = labels.precision or labels.gemm_quant or labels.moe_quant
        for variant in (name, f"{name}-FP8") if labelled else (name,):
            if pin := find_pin(self._workspace.tree, variant):
                return read_pin(pin)
        fix = "give --checkpoints a folder that holds ORG--NAME/config.json, or pin the model"
        raise MetError(f"there is no config for {name[:200]!r}", field="model", fix=fix)


def _layout(labels: RunLabels, settings: Settings, model: Model) -> Layout:
    """The flags' layout, unless the run says how its experts were split."""
    layout = layout_of(model, settings)
    if not has_experts(model) or max(labels.moe_tp, labels.moe_ep) <= 1:
        return layout
    gpus = layout.tp * layout.dp
    moe_ep = labels.moe_ep or max(gpus // labels.moe_tp, 1)
    moe_tp = labels.moe_tp or max(gpus // moe_ep, 1)
    if moe_tp * moe_ep != gpus:
        cause = f"moe_tp x moe_ep is {moe_tp * moe_ep}, and tp x attention_dp is {gpus}"
        raise MetError(cause, fix="split the experts over the same GPUs as attention")
    return replace(layout, moe_tp=moe_tp, moe_ep=moe_ep)


def _as_labelled(model: Model, labels: RunLabels) -> Model:
    """A label names an element type. Where the checkpoint has that type, its own scales stay."""
    routed = has_experts(model)
    dense, experts = labels.gemm_quant or labels.precision, labels.moe_quant or labels.precision
    by_role = {"dense": dense, "experts": experts or dense} if routed else {"dense": dense}
    wanted = {role: RUN_FORMATS.get(label, label) for role, label in by_role.items() if label}
    if not wanted:
        return model
    if "fp8/block128" in wanted.values():
        wanted = {role: wanted[role].replace("fp8/tensor", "fp8/block128") for role in wanted}
    if routed and "dense" in wanted and parse_format(wanted["dense"]).element in _FOUR_BITS:
        wanted["dense"] = "bf16"  # assumed: 4-bit checkpoints quantise only their experts
    stored: dict[str, set[str]] = {}
    for _, _, module in modules(model):
        element = parse_format(module.scheme.weight).element if module.scheme else "bf16"
        stored.setdefault(module.role, set()).add(element)

    def is_stored(role: str) -> bool:
        element, own = parse_format(wanted[role]).element, stored[role]
        if by_role[role] == "fp4":
            return bool(own & {"nvfp4", "mxfp4"})
        return own == {element} or (element != "bf16" and element in own)

    changed = ",".join(f"{role}={name}" for role, name in wanted.items() if not is_stored(role))
    return with_weights(model, changed) if changed else model


def _likely_moe_backends(settings: Settings, model: Model, device: Device) -> list[str | None]:
    """TensorRT-LLM's recipes for Blackwell swap its default experts for its low-latency ones."""
    tuned = settings.engine.startswith("trtllm") and device.mma_family == "tcgen05"
    if tuned and has_experts(model) and settings.dp == 1 and not settings.moe_backend:
        return ["trtllm", None]
    return [settings.moe_backend]


def _likely_kv_formats(
    labels: RunLabels, settings: Settings, model: Model, device: Device
) -> list[str]:
    """The likeliest comes first. Published runs of quantised models mostly have an FP8 cache."""
    if settings.kv_dtype != "auto":
        return [cache_format(KV_SPELLINGS.get(settings.kv_dtype, settings.kv_dtype))]
    quantised = {labels.precision, labels.gemm_quant} - {"", "bf16", "fp16"}
    per_tensor = any(stored.scheme.weight == "fp8/tensor" for stored in model.stored)
    if model.kv_format == "fp8" or (quantised and (per_tensor or "nvfp4" in device.peak_tflops)):
        return ["fp8", model.dtype]
    return [model.dtype, "fp8"]
