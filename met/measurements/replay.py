"""Rebuild the service of a measured run, and simulate it under that run's load."""

import shlex
from contextlib import suppress
from functools import cache
from itertools import product
from math import fsum, nan
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from met.checkpoint.model import Model
from met.checkpoint.pins import find_pin, is_id, read_pin
from met.circuit.build import build_circuit, has_experts
from met.circuit.layout import Layout
from met.circuit.overrides import cache_format, with_weights
from met.circuit.schemes import modules
from met.cost.kernel_call import Basis
from met.cost.table_formats import RUN_FORMATS
from met.engines.launch import read_arguments
from met.engines.rules import Engine
from met.engines.settings import Settings
from met.errors import MetError
from met.formats import ceil_div, parse_format
from met.hardware.device import Device
from met.loader.files import from_path
from met.loader.instances import apply_recipe
from met.loader.load import folder_in
from met.measurements.serving_rows import TIME_COLUMNS, Measurement, RunLabels, Workers
from met.planner.deployment import Deployment, load
from met.planner.plan import KernelChooser
from met.planner.planner import KV_SPELLINGS
from met.planner.sharding import layout_of
from met.progress import silent
from met.serving.calibration import ServingCalibration
from met.serving.estimator import Estimator
from met.serving.load import Load
from met.serving.metrics import Metrics, to_ms
from met.serving.run import Run
from met.serving.server import Server
from met.serving.simulator import simulate
from met.serving.site_groups import SharedSites
from met.serving.traces import read_trace
from met.workspace import Workspace

_FOUR_BITS = ("nvfp4", "mxfp4", "int4")
# Assumed: a recipe captures graphs for its whole batch, every 16 rows up to 2,048.
_GRAPH_STEP_ROWS, _MOST_GRAPH_ROWS = 16, 2048
# A closed loop of more requests than this is simulated for a few waves, which stand for the rest.
_MOST_REQUESTS, _WAVES, _LARGE_CLIENTS, _LARGE_WAVES = 640, 5, 1024, 3
_LEAST_STEP_TOKENS = 2048
_SPARE_TOKENS = 64
_USUAL_BATCH = 256  # Every engine runs this many sequences without being asked to.


class Replayed(Struct, frozen=True):
    """What met estimates for a run. Both tables are keyed by the columns of measured times."""

    replay: "Replay"
    times_ms: dict[str, float]
    uppers_ms: dict[str, float]
    basis: Basis
    bound_level: float


class Replay(Struct, frozen=True):
    """A measured run, with the servers and the load that stand for it."""

    run: Measurement
    load: Load
    server: Server
    prefill: Server | None

    @property
    def estimator(self) -> Estimator:
        waves = _LARGE_WAVES if self.load.concurrency > _LARGE_CLIENTS else _WAVES
        return Estimator(
            self.server,
            self.prefill,
            workers=self.run.workers.count if self.prefill else 1,
            prefill_workers=self.run.prefill.count if self.run.prefill else 1,
            most_waves=waves if self.load.requests > _MOST_REQUESTS else None,
        )

    def simulate(self, *, logs_steps: bool = False) -> Run:
        service, waves = self.estimator.service(self.load), self.estimator.most_waves
        return simulate(service, self.load, most_waves=waves, logs_steps=logs_steps)

    def estimate(self) -> Replayed:
        outcome = self.estimator.outcome(self.load)
        times_ms, uppers_ms = self.times_ms(outcome.metrics), {}
        for percentile, suffix in ((None, "_ms"), (99, "_p99_ms")):
            pairs = zip(
                outcome.metrics.at_ms(percentile), outcome.uppers_ms(percentile), strict=True
            )
            for name, (time_ms, upper_ms) in zip(("tpot", "ttft"), pairs, strict=True):
                scale = times_ms[name + suffix] / (time_ms or 1)
                uppers_ms[name + suffix] = (upper_ms or nan) * scale
        return Replayed(self, times_ms, uppers_ms, outcome.basis, outcome.bound_level)

    def times_ms(self, metrics: Metrics) -> dict[str, float]:
        """Each of `TIME_COLUMNS`, by the statistic that the measured run reports."""
        statistic, spreads, times = self.run.statistic, asdict(metrics.latency), {}
        usual = "p50" if statistic in ("median", "gap") else "mean"
        for column in TIME_COLUMNS:
            spread = spreads[column.replace("_p99", "")]
            times[column] = getattr(spread, "p99" if "_p99" in column else usual)
        if statistic == "gap":
            times["tpot_ms"] = metrics.latency.itl_ms.p50
        if statistic == "rate" and metrics.tpot_ns:
            times["tpot_ms"] = to_ms(len(metrics.tpot_ns) / fsum(1 / ns for ns in metrics.tpot_ns))
        return times


class Replayer:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._model, self._deployment = cache(self._read_model), cache(self._deploy)
        self._engine = cache(lambda name: next(workspace.engines(name)))
        self._sites: SharedSites = {}

    def replay(self, run: Measurement, calibration: ServingCalibration | None = None) -> Replay:
        """The servers use the workspace's calibration, unless another is given."""
        clients, workspace = _recorded_load(run) if run.replay_file else run.load, self._workspace

        def server(workers: Workers) -> Server:
            deployment = self._deployment(run.labels, _with_recipe_limits(run, workers))
            deployment = _with_room(deployment, clients, workers.cache_tokens)
            pricer = workspace.pricer(deployment)
            return Server(deployment, pricer, calibration or workspace.serving, self._sites)

        prefill = server(run.prefill) if run.prefill else None
        replay = Replay(run, clients, server(run.workers), prefill)
        if run.in_flight and clients.rate:
            # Far fewer in flight than this rate would pile up means that the client had a cap.
            e2e_s = Metrics(replay.simulate(), clients).latency.e2e_ms.mean / 1e3
            if clients.rate * e2e_s > 2 * (run.in_flight + 1):
                return replace(replay, load=replace(clients, concurrency=run.in_flight + 1))
        return replay

    def _deploy(self, labels: RunLabels, workers: Workers) -> Deployment:
        """The run took place, so the engine's refusals do not bar it."""
        workspace, given = self._workspace, workers.settings
        # The device does not change the model, so it stays out of the model's cache key.
        model = self._model(replace(labels, device=""), given.precision, given.weights)
        device = workspace.registry.device(labels.device)
        catalog = workspace.catalogs.of(given.engine, model, device)
        settings = Settings(
            **_flag_values(self._engine(given.engine), workers.flags) | given.given()
        )
        layout = _layout(workers, settings, model)
        kv_formats = _likely_kv_formats(labels, settings, model, device)
        for kv_format, backends in product(kv_formats, _likely_backends(workers, settings, device)):
            chooser = KernelChooser(build_circuit(model, layout, kv_format), catalog, backends)
            # A backend's name is checked only if a column gives it, as flags may be any release's.
            with suppress(*([MetError] if workers.flags else [])):
                if (deployment := load(chooser, workspace.overhead)).runs:
                    break
        else:
            cause = f"{settings.engine} has no kernel for some op of this model on this device"
            raise MetError(cause, fix="see which with `met plan`")
        if deployment.memory.fullest.weights_bytes > device.memory_bytes:
            cause = "the weights alone do not fit on these GPUs"
            raise MetError(cause, fix="give the run's own tp, pp and precision")
        return _with_recipe_graphs(deployment) if workers.recipe else deployment

    def _read_model(self, labels: RunLabels, precision: str, weights: str | None) -> Model:
        model = self._find(labels)
        if precision == "recipe":
            model = apply_recipe(self._workspace.tree, model)
        return _as_labelled(with_weights(model, weights) if weights else model, labels)

    def _find(self, labels: RunLabels) -> Model:
        """Look in folders and pins alone: a table never sends us to the network."""
        for name in filter(None, [labels.checkpoint]):
            with suppress(MetError):
                return self._find(replace(labels, model=name, checkpoint=""))
        name = labels.model
        folders = [Path(name)] if is_id(name) or Path(name).is_absolute() else []
        for folder in (folder_in(self._workspace.checkpoints, name), *folders):
            if folder and (folder / "config.json").is_file():
                return from_path(folder, silent)
        # A run names the base model of a quantised variant, which may be the one that is pinned.
        labelled = labels.precision or labels.gemm_quant or labels.moe_quant
        for variant in (name, f"{name}-FP8") if labelled else (name,):
            if pin := find_pin(self._workspace.tree, variant):
                return read_pin(pin)
        fix = "give --checkpoints a folder that holds ORG--NAME/config.json, or pin the model"
        raise MetError(f"there is no config for {name[:200]!r}", field="model", fix=fix)


def _flag_values(engine: Engine, flags: str) -> dict[str, Any]:
    """The settings that a run's flags give. Those that met does not model are passed over."""
    if flags.startswith("-"):
        try:
            return read_arguments(engine, shlex.split(flags)).settings
        except ValueError as error:
            raise MetError(str(error), field="server_flags", fix="close its quotes") from None
    config: dict[str, Any] = {}
    for key, _, value in (pair.strip().partition("=") for pair in flags.split(";") if "=" in pair):
        *tables, name = key.split(".", 1)
        table = config.setdefault(tables[0], {}) if tables else config
        if isinstance(table, dict):
            table[name] = {"True": True, "False": False}.get(value, value)
    arguments = [*engine.launch.config[:1], "flags.yaml"]
    return read_arguments(engine, arguments, config=config).settings if config else {}


def _recorded_load(run: Measurement) -> Load:
    """A replay's requests. Its file need not say which of them share the row's prefix."""
    traffic, given = read_trace(run.replay_file or Path())[0], run.load
    if given.prefix_tokens and not traffic.block_ids:
        prefixes = [index % given.prefix_groups for index in range(len(traffic))]
        offsets = range(len(traffic) + 1)
        traffic = replace(
            traffic, block_tokens=given.prefix_tokens, block_ids=prefixes, block_offsets=offsets
        )
    return Load.of_traffic(
        traffic, alpha=given.alpha, replicas=given.replicas, concurrency=given.concurrency
    )


def _with_recipe_limits(run: Measurement, workers: Workers) -> Workers:
    """A recipe whose flags were not recorded is taken to make room for all of its clients."""
    if not workers.recipe or workers.flags:
        return replace(workers, count=1)
    batch = ceil_div(run.load.concurrency, workers.count * workers.settings.dp)
    assumed: dict[str, Any] = {
        "enable_prefix_caching": False,
        "max_num_seqs": batch if batch > _USUAL_BATCH else None,
    }
    # NVIDIA's runs look as if a step held one prompt beside the batch, which keeps clients apart.
    if run.source == "nvidia":
        assumed["max_num_batched_tokens"] = max(run.load.input_tokens, _LEAST_STEP_TOKENS) + batch
    return replace(workers, count=1, settings=Settings(**assumed | workers.settings.given()))


def _with_room(deployment: Deployment, clients: Load, logged_tokens: int) -> Deployment:
    """The run took place, so its longest request fitted, whatever the plan says."""
    memory, tokens = deployment.memory, clients.longest_tokens
    stages = []
    for stage in memory.stages:
        request_bytes = stage.pool.request_bytes(2 * tokens, 1) // 2
        if logged_tokens:
            stage = replace(stage, cache_bytes=request_bytes * logged_tokens // tokens)
        if stage.usable_bytes < stage.pool.request_bytes(tokens + _SPARE_TOKENS, tokens):
            room_bytes = stage.pool.request_bytes(tokens + _SPARE_TOKENS, tokens)
            stage = replace(stage, cache_bytes=room_bytes * (clients.concurrency + 2))
        stages.append(stage)
    limits = replace(memory.limits, max_model_len=tokens)
    return replace(deployment, memory=replace(memory, limits=limits, stages=tuple(stages)))


def _with_recipe_graphs(deployment: Deployment) -> Deployment:
    memory = deployment.memory
    if sizes := memory.limits.graph_rows:
        sizes += tuple(range(sizes[-1], _MOST_GRAPH_ROWS + 1, _GRAPH_STEP_ROWS))[1:]
    return replace(
        deployment,
        settings=replace(deployment.settings, max_cudagraph_capture_size=_MOST_GRAPH_ROWS),
        memory=replace(memory, limits=replace(memory.limits, graph_rows=sizes)),
    )


def _layout(workers: Workers, settings: Settings, model: Model) -> Layout:
    """The flags' layout, unless the run says how its experts were split."""
    layout = layout_of(model, settings)
    if not has_experts(model) or max(workers.moe_tp, workers.moe_ep) <= 1:
        return layout
    gpus = layout.tp * layout.dp
    moe_ep = workers.moe_ep or max(gpus // workers.moe_tp, 1)
    moe_tp = workers.moe_tp or max(gpus // moe_ep, 1)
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
    # Assumed: community INT4 checkpoints quantise every layer, and other 4-bit ones only experts.
    whole = labels.checkpoint and labels.gemm_quant.startswith("int4")
    if (
        routed
        and not whole
        and "dense" in wanted
        and parse_format(wanted["dense"]).element in _FOUR_BITS
    ):
        wanted["dense"] = "bf16"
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


def _likely_backends(workers: Workers, settings: Settings, device: Device) -> list[Settings]:
    """The likeliest comes first. An engine may pass over a forced backend that has no kernel."""
    given = workers.settings
    unforced = replace(settings, linear_backend=given.linear_backend)
    choices = [settings, unforced, replace(unforced, moe_backend=given.moe_backend)]
    # TensorRT-LLM's recipes for Blackwell swap its default experts for its low-latency ones.
    swaps = (
        workers.recipe and settings.engine.startswith("trtllm") and device.mma_family == "tcgen05"
    )
    if swaps and settings.dp == 1 and not settings.moe_backend:
        choices.insert(0, replace(settings, moe_backend="trtllm"))
    return list(dict.fromkeys(choices))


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
