"""A recorded serving run, as the server and the load that would repeat it."""

from itertools import product
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from met.checkpoint.model import Model
from met.checkpoint.pins import find_pin, is_id, read_pin
from met.circuit.build import build_circuit, has_experts
from met.circuit.layout import Layout, make_layout
from met.circuit.overrides import cache_format, with_weights
from met.circuit.schemes import modules
from met.engines.settings import Settings
from met.errors import MetError
from met.formats import parse_format
from met.hardware.device import Device
from met.planner.deployment import Deployment, load
from met.progress import silent
from met.serving.closed_form import SteadyState
from met.serving.load import Load
from met.serving.server import Server, ServingEstimate
from met.workspace import Workspace

# The tables' names for formats. Any other is read as `--weights` reads it.
_FORMATS = {
    "fp4": "nvfp4",
    "fp8": "fp8/tensor",
    "fp8_static": "fp8/tensor",
    "fp8_block": "fp8/block128",
    "int4": "int4/g128",
    "int4_wo": "int4/g128",
    "int8_wo": "int8/g128",
    "int8_sq": "int8/channel",
    "w4a16_mxfp4": "mxfp4",
    "w4a8_mxfp4_mxfp8": "mxfp4",
    "float16": "bf16",
    "bfloat16": "bf16",
    "half": "bf16",
}
_FOUR_BITS = ("nvfp4", "mxfp4", "int4")
_GRAPH_STEP, _MOST_GRAPH_ROWS = 16, 2048


class Setup(Struct, frozen=True, cache_hash=True):
    """A run's server. Blank text and 0 mean that the run does not say."""

    model: str
    device: str
    engine: str
    precision: str = ""
    gemm_quant: str = ""
    moe_quant: str = ""
    kv_format: str = ""
    tp: int = 1
    pp: int = 1
    attention_dp: int = 1
    moe_tp: int = 0
    moe_ep: int = 0
    max_num_seqs: int = 0
    max_num_batched_tokens: int = 0


class Run(Struct, frozen=True):
    setup: Setup
    load: Load


class Replay(Struct, frozen=True):
    """A run's steps, priced but not yet timed."""

    run: Run
    server: Server
    schedule: SteadyState
    estimate: ServingEstimate


class Replayer:
    def __init__(self, workspace: Workspace, checkpoints: Path | None) -> None:
        self._workspace, self._checkpoints = workspace, checkpoints
        self._models: dict[tuple[str, ...], Model] = {}
        self._servers: dict[tuple[Setup, int], Server] = {}

    def replay(self, run: Run) -> Replay:
        """The run took place, so vLLM's refusals and today's memory defaults do not bar it."""
        if (key := (run.setup, run.load.draft_tokens)) not in self._servers:
            self._servers[key] = self._workspace.server(self._deployment(*key))
        server = self._servers[key]
        places, limit = server.closed_form.max_running_requests(run.load)
        if server.deployment.memory.concurrency(run.load.tokens) < 1:
            places = run.load.concurrency
        schedule = server.closed_form.steady_state(run.load, places)
        estimate = server.timed(run.load, schedule, limit)
        if not estimate.runs:
            raise MetError(
                f"{run.setup.engine} has no kernel for some op of this model on this device",
                fix="see which with `met plan`",
            )
        return Replay(run, server, schedule, estimate)

    def _deployment(self, setup: Setup, draft_tokens: int) -> Deployment:
        workspace, model = self._workspace, self._model(setup)
        device = workspace.registry.device(setup.device)
        catalog = workspace.catalogs.of(setup.engine, model, device)
        settings = Settings(
            engine=setup.engine,
            tp=setup.tp,
            pp=setup.pp,
            dp=setup.attention_dp,
            max_num_seqs=setup.max_num_seqs or None,
            max_num_batched_tokens=setup.max_num_batched_tokens or None,
            draft_tokens=draft_tokens,
        )
        layout = _layout(setup, model)
        backend = _tuned_experts(setup, device) if has_experts(model) else None
        for kv_format, forced in product(_cache_formats(setup, model, device), (backend, None)):
            circuit, tuned = (
                build_circuit(model, layout, kv_format),
                replace(settings, moe_backend=forced),
            )
            deployment = load(circuit, device, catalog, tuned, workspace.overhead)
            if deployment.runs:
                break
        memory = deployment.memory
        if memory.fullest.weights_bytes > device.memory_bytes:
            cause = "the weights alone do not fit on these GPUs"
            raise MetError(cause, fix="give the run's own tp, pp and precision")
        # Whoever benchmarks a large batch captures graphs for it.
        sizes = memory.limits.graph_rows
        sizes += tuple(range(sizes[-1] + _GRAPH_STEP, _MOST_GRAPH_ROWS + 1, _GRAPH_STEP))
        return replace(
            deployment, memory=replace(memory, limits=replace(memory.limits, graph_rows=sizes))
        )

    def _model(self, setup: Setup) -> Model:
        key = (setup.model, setup.precision, setup.gemm_quant, setup.moe_quant)
        if key not in self._models:
            model = self._find(setup.model, labelled=any(key[1:]))
            self._models[key] = _as_labelled(model, setup)
        return self._models[key]

    def _find(self, name: str, *, labelled: bool) -> Model:
        """A table never sends us to the network."""
        from met.loader.files import from_path

        folders = [Path(name)] if is_id(name) or Path(name).is_absolute() else []
        if self._checkpoints and is_id(name):
            folders[:0] = [self._checkpoints / each for each in (name.replace("/", "--"), name)]
        for folder in folders:
            if (folder / "config.json").is_file():
                return from_path(folder, silent)
        # A run names the base model of a quantised variant, which may be the one that is pinned.
        for each in (name, f"{name}-FP8") if labelled else (name,):
            if pin := find_pin(self._workspace.tree, each):
                return read_pin(pin)
        raise MetError(
            f"there is no config for {name[:200]!r}",
            field="model",
            fix="give --checkpoints a folder that holds ORG--NAME/config.json, or pin the model",
        )


def _layout(setup: Setup, model: Model) -> Layout:
    routed, spread = has_experts(model), setup.tp * setup.attention_dp
    layout = make_layout(
        setup.tp, setup.pp, setup.attention_dp, has_experts=routed, expert_parallel=False
    )
    if not routed or max(setup.moe_tp, setup.moe_ep) <= 1:
        return layout
    moe_ep = setup.moe_ep or max(spread // setup.moe_tp, 1)
    moe_tp = setup.moe_tp or max(spread // moe_ep, 1)
    if moe_tp * moe_ep != spread:
        raise MetError(
            f"moe_tp x moe_ep is {moe_tp * moe_ep}, and tp x attention_dp is {spread}",
            fix="split the experts over the same GPUs as attention",
        )
    return replace(layout, moe_tp=moe_tp, moe_ep=moe_ep)


def _as_labelled(model: Model, setup: Setup) -> Model:
    """A label names an element type. Where the checkpoint has that type, its own scales stay."""
    routed = has_experts(model)
    dense, experts = setup.gemm_quant or setup.precision, setup.moe_quant or setup.precision
    labels = {"dense": dense, "experts": experts or dense} if routed else {"dense": dense}
    wanted = {role: _FORMATS.get(label, label) for role, label in labels.items() if label}
    if not wanted:
        return model
    if "fp8/block128" in wanted.values():
        wanted = {role: it.replace("fp8/tensor", "fp8/block128") for role, it in wanted.items()}
    if routed and "dense" in wanted and parse_format(wanted["dense"]).element in _FOUR_BITS:
        wanted["dense"] = "bf16"  # such checkpoints round only their experts so far
    held: dict[str, set[str]] = {}
    for _, _, module in modules(model):
        element = parse_format(module.scheme.weight).element if module.scheme else "bf16"
        held.setdefault(module.role, set()).add(element)

    def has(role: str) -> bool:
        element, own = parse_format(wanted[role]).element, held[role]
        if labels[role] == "fp4":
            return bool(own & {"nvfp4", "mxfp4"})
        return own == {element} or (element != "bf16" and element in own)

    changed = ",".join(f"{role}={name}" for role, name in wanted.items() if not has(role))
    return with_weights(model, changed) if changed else model


def _tuned_experts(setup: Setup, device: Device) -> str | None:
    """TensorRT-LLM's recipes for Blackwell swap its default experts for its low-latency ones."""
    tuned = setup.engine.startswith("trtllm") and device.mma_family == "tcgen05"
    return "trtllm" if tuned and setup.attention_dp == 1 else None


def _cache_formats(setup: Setup, model: Model, device: Device) -> list[str]:
    """The likeliest first. Published runs of quantised models mostly have an FP8 cache."""
    if setup.kv_format and setup.kv_format != "auto":
        return [cache_format(setup.kv_format)]
    labels = {setup.precision, setup.gemm_quant} - {"", "bf16", "fp16"}
    per_tensor = any(each.scheme.weight == "fp8/tensor" for each in model.stored)
    likely = model.kv_format == "fp8" or (labels and (per_tensor or "nvfp4" in device.peak_tflops))
    return ["fp8", model.dtype] if likely else [model.dtype, "fp8"]
