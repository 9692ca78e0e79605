"""A model as one engine would load it on some GPUs."""

from msgspec import Struct
from msgspec.structs import replace

from met.checkpoint.model import Model
from met.circuit.graph import Circuit
from met.circuit.layout import Layout, LayoutRefused
from met.circuit.overrides import cache_format
from met.circuit.step import Step
from met.engines.catalog import Catalog
from met.engines.settings import Settings
from met.formats import Mode, parse_format
from met.hardware.device import Device
from met.planner.memory import MemoryFit, fit_memory
from met.planner.overhead import OverheadFit
from met.planner.plan import Plan, choose_sites, make_plan, step_of
from met.planner.sharding import layout_of, shard

_KV_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "fp8_e4m3": "fp8", "fp8_e5m2": "fp8"}


class Deployment(Struct, frozen=True):
    circuit: Circuit
    device: Device
    catalog: Catalog
    settings: Settings
    memory: MemoryFit
    runs: bool  # every loaded product and cache has a kernel for decoding

    def plan(self, mode: Mode, step: Step) -> Plan:
        return make_plan(self.circuit, self.catalog, self.device, self.settings, mode, step)

    def replays_graph(self, mode: Mode, step: Step) -> bool:
        sizes = self.memory.limits.graph_rows
        return mode != "prefill" and bool(sizes) and step.rows <= sizes[-1]


class Circuits:
    """One model's circuits, each built once however many deployments use it."""

    def __init__(self) -> None:
        self._built: dict[tuple[str, Layout, str], Circuit | LayoutRefused] = {}
        self._whole_bytes: int | None = None

    def sharded(self, model: Model, layout: Layout, kv_format: str) -> Circuit:
        if (key := (model.dtype, layout, kv_format)) not in self._built:
            try:
                self._built[key] = shard(model, layout, kv_format)
            except LayoutRefused as refusal:
                self._built[key] = refusal
        if isinstance(found := self._built[key], LayoutRefused):
            raise LayoutRefused(found.cause)
        return found

    def whole(self, model: Model) -> Circuit:
        """Unsharded: it gives the parameters, and the least that any layout holds."""
        return self.sharded(model, Layout(), model.dtype)

    def might_fit(self, model: Model, device: Device, settings: Settings) -> bool:
        """False, without sharding, where the weights alone exceed all the GPUs' room."""
        if self._whole_bytes is None:
            self._whole_bytes = self.whole(model).weight_bytes()
        room_bytes = device.memory_bytes + settings.offload_gib * 2**30
        return self._whole_bytes <= settings.tp * settings.pp * settings.dp * room_bytes


def deploy(
    model: Model,
    device: Device,
    catalog: Catalog,
    settings: Settings,
    overhead: OverheadFit,
    circuits: Circuits,
) -> Deployment:
    """Raises `LayoutRefused` for a layout that the engine would not start with."""
    model = _in_a_type_it_has(model, device)
    layout, kv_format = layout_of(model, settings), _kv_format(model, catalog, settings)
    circuit = circuits.sharded(model, layout, kv_format)
    return load(circuit, device, catalog, settings, overhead)


def load(
    circuit: Circuit, device: Device, catalog: Catalog, settings: Settings, overhead: OverheadFit
) -> Deployment:
    """Deploy a circuit that is already sharded."""
    for op in ("linear", "moe", "attention"):  # a misspelt backend is an error, used or not
        catalog.backend(op, settings.backend(op))
    blocks = (
        (*circuit.running(), *circuit.of("draft")) if settings.draft_tokens else circuit.running()
    )
    # Only products and caches have a kernel that can be missing, or that changes the memory.
    blocks = tuple(
        replace(block, nodes=tuple(it for it in block.nodes if it.scheme or it.op.caches()))
        for block in blocks
    )
    step = step_of("decode", 1, 1)
    sites = choose_sites(circuit, blocks, catalog, device, settings, "decode", step)
    server = catalog.server_for(circuit.layout.tp)
    memory = fit_memory(circuit, sites, device, server, settings, overhead)
    runs = all(site.choice.kernel for site in sites)
    return Deployment(circuit, device, catalog, settings, memory, runs)


def _in_a_type_it_has(model: Model, device: Device) -> Model:
    if model.dtype != "bf16" or "bf16" in device.peak_tflops:
        return model
    if model.overflows_fp16:
        note = "This device has no bf16 and the model overflows fp16, so vLLM runs it in fp32."
        return replace(model, dtype="fp32", notes=(*model.notes, note))
    note = "This device has no bf16, so vLLM runs the model in fp16."
    return replace(model, dtype="fp16", notes=(*model.notes, note))


def _kv_format(model: Model, catalog: Catalog, settings: Settings) -> str:
    asked = settings.kv_dtype.lower()
    if asked == "auto":
        asked = model.kv_format if catalog.server.auto_kv_follows_checkpoint else ""
    element = cache_format(_KV_SPELLINGS.get(asked, asked)) if asked else model.dtype
    return element if parse_format(element).quantised else model.dtype
