"""Deploy one model with one engine on one device, under any settings."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from met.checkpoint.model import Model
from met.circuit.build import has_experts
from met.circuit.layout import LayoutRefused
from met.circuit.overrides import cache_format
from met.engines.catalog import Catalog
from met.engines.settings import SETTINGS, Settings
from met.formats import parse_format
from met.planner.deployment import Deployment, load
from met.planner.overhead import OverheadFit
from met.planner.plan import KernelChooser
from met.planner.sharding import circuits_of, layout_of

KV_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "fp8_e4m3": "fp8", "fp8_e5m2": "fp8"}
_GPU_COUNTS = (2, 4, 8, 16, 32, 64, 128)


class Planner:
    def __init__(self, model: Model, catalog: Catalog, overhead: OverheadFit) -> None:
        self.checkpoint_dtype = model.dtype
        self.model = _with_supported_dtype(model, catalog)
        self.catalog, self.overhead = catalog, overhead
        self.circuits = circuits_of(self.model, catalog.server.scales_by_head)

    def deploy(self, settings: Settings) -> Deployment:
        """A layout that the engine refuses is an error, which names the layouts that work."""
        layout = layout_of(self.model, settings)
        try:
            return self._load(settings)
        except LayoutRefused as refusal:
            raise self.circuits.explain(layout, refusal) from None

    def fitting(self, settings: Settings) -> Deployment | None:
        """The deployment, if the engine takes its layout and it fits. A miss is found quickly."""
        room_bytes = self.catalog.device.memory_bytes + settings.offload_gib * 2**30
        if self.circuits.whole_bytes > settings.tp * settings.pp * settings.dp * room_bytes:
            return None
        try:
            deployment = self._load(settings)
        except LayoutRefused:
            return None
        return deployment if deployment.memory.fits else None

    def with_enough_states(self, deployment: Deployment) -> Deployment:
        """Lower `max_num_seqs` to what the engine accepts, unless the user chose it."""
        if deployment.settings.max_num_seqs or not (blocks := deployment.seqs_cap):
            return deployment
        return self._load(replace(deployment.settings, max_num_seqs=blocks))

    def remedies(self, deployment: Deployment) -> list[str]:
        """`ways_to_fit`, as met's flags."""
        return [
            layout_of(self.model, replace(deployment.settings, **way)).flags
            if "tp" in way
            else " ".join(f"{SETTINGS[name].flag} {value}" for name, value in way.items())
            for way in self.ways_to_fit(deployment)
        ]

    def ways_to_fit(self, deployment: Deployment) -> Iterator[dict[str, Any]]:
        """Changes that make a deployment fit, each one checked by planning with it."""
        if deployment.memory.fits:
            if blocks := deployment.seqs_cap:
                yield {"max_num_seqs": blocks}
            return
        if longest := deployment.memory.longest_tokens:
            yield {"max_model_len": longest}
        if deployment.circuit.kv_format != "fp8" and self._mended(deployment, kv_dtype="fp8"):
            yield {"kv_dtype": "fp8"}
        if larger := next(self.larger(deployment), None):
            yield {name: getattr(larger.settings, name) for name in ("tp", "pp", "expert_parallel")}

    def other_layouts(self, settings: Settings) -> Iterator[dict[str, Any]]:
        """Layouts of the same GPUs, and then of fewer."""
        yield {"expert_parallel": has_experts(self.model)}
        gpus = settings.tp * settings.pp
        for tp in range(min(settings.tp - 1, _GPU_COUNTS[-1]), 0, -1):
            if gpus % tp == 0:
                yield {"tp": tp, "pp": gpus // tp}
        for tp in (8, 4, 2, 1):
            if tp < gpus:
                yield {"tp": tp, "pp": 1}

    def larger(self, deployment: Deployment) -> Iterator[Deployment]:
        """Layouts on more GPUs that fit, fewest GPUs first and tensor parallelism before stages."""
        settings = deployment.settings
        spreads = dict.fromkeys((settings.expert_parallel, has_experts(self.model)))
        for gpus in (count for count in _GPU_COUNTS if count > settings.tp * settings.pp):
            for tp in (size for size in (8, 4, 2, 1) if size <= gpus):
                for spread in spreads:
                    changes = {"tp": tp, "pp": gpus // tp, "expert_parallel": spread and tp > 1}
                    if other := self._mended(deployment, **changes):
                        yield other

    def _mended(self, deployment: Deployment, **changes: Any) -> Deployment | None:
        other = self.fitting(replace(deployment.settings, **changes))
        return other if other and (other.runs or not deployment.runs) else None

    def _load(self, settings: Settings) -> Deployment:
        circuit = self.circuits.sharded(layout_of(self.model, settings), self._kv_format(settings))
        return load(KernelChooser(circuit, self.catalog, settings), self.overhead)

    def _kv_format(self, settings: Settings) -> str:
        model, asked = self.model, settings.kv_dtype.lower()
        if asked == "auto":
            asked = model.kv_format if self.catalog.server.auto_kv_follows_checkpoint else ""
            classes = self.catalog.server.auto_kv_is_fp8_on.get(model.model_type, ())
            if set(classes) & set(self.catalog.device_class.chain):
                asked = "fp8"
        element = cache_format(KV_SPELLINGS.get(asked, asked)) if asked else model.dtype
        return element if parse_format(element).quantised else model.dtype


def _with_supported_dtype(model: Model, catalog: Catalog) -> Model:
    if model.dtype != "bf16" or "bf16" in catalog.device.peak_tflops:
        return model
    return replace(model, dtype="fp32" if model.overflows_fp16 else "fp16")
