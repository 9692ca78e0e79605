"""Deploy one model with one engine on one device, under any settings."""

from collections.abc import Callable, Iterator
from typing import Any

from msgspec.structs import replace

from met.checkpoint.model import Model
from met.circuit.build import has_experts
from met.circuit.layout import LayoutRefused
from met.engines.catalog import Catalog
from met.engines.settings import AUTO_LEN, SETTINGS, Settings
from met.formats import CACHE_FORMATS, parse_format
from met.planner.deployment import Deployment, load
from met.planner.drafter import NO_DRAFTER, drafter_of
from met.planner.loading import LOADING_SETTINGS, as_loaded, choose, draft_method
from met.planner.overhead import OverheadFit
from met.planner.plan import KernelChooser
from met.planner.sharding import Circuits, circuits_of, layout_of

KV_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "fp8_e4m3": "fp8", "fp8_e5m2": "fp8"}
_KV_TYPES = {name: name for name in CACHE_FORMATS} | KV_SPELLINGS
_ENCODER_GIB = 2  # Assumed: how far off the memory for running an encoder may be.
_GPU_COUNTS = (2, 4, 8, 16, 32, 64, 128)


class Planner:
    def __init__(
        self,
        model: Model,
        catalog: Catalog,
        overhead: OverheadFit,
        find_drafter: Callable[[str], Model | None] = lambda name: None,
    ) -> None:
        self.model, self.catalog, self.overhead = model, catalog, overhead
        self._find_drafter = find_drafter
        self._circuits: dict[object, Circuits] = {}

    def circuits(self, settings: Settings) -> Circuits:
        """Those of the model as these settings load it."""
        if (key := LOADING_SETTINGS(settings)) not in self._circuits:
            model, server = as_loaded(self.model, settings, self.catalog), self.catalog.server
            self._circuits[key] = circuits_of(
                model, server.scales_by_head, server.least_expert_block
            )
        return self._circuits[key]

    def deploy(self, settings: Settings) -> Deployment:
        """A layout that the engine refuses is an error, which names the layouts that work."""
        layout = layout_of(self.model, settings)
        try:
            return self._load(settings)
        except LayoutRefused as refusal:
            raise self.circuits(settings).explain(layout, refusal) from None

    def fitting(self, settings: Settings) -> Deployment | None:
        """The deployment, if the engine takes its layout and it fits. A miss is found quickly."""
        room_bytes = self.catalog.device.memory_bytes + settings.offload_gib * 2**30
        gpus = settings.tp * settings.pp * settings.dp
        if self.circuits(settings).whole_bytes > gpus * room_bytes:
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

    def error_bytes(self, deployment: Deployment) -> int:
        """How far off the memory that is left for the cache may be."""
        encodes = deployment.circuit.model.towers and not deployment.settings.skip_mm_profiling
        error_gib = self.overhead.worst_error_gib + (_ENCODER_GIB if encodes else 0)
        return int(error_gib * 2**30) + deployment.drafter.error_bytes

    def is_thin(self, deployment: Deployment) -> bool:
        """Whether a server that starts would not, if met's estimate were off by its error."""
        worst = deployment.less(self.error_bytes(deployment))
        if deployment.settings.max_model_len == AUTO_LEN or self.catalog.server.shrinks_context:
            return min(stage.cache_bytes for stage in worst.memory.stages) <= 0
        return not deployment.seqs_cap and (not worst.memory.fits or bool(worst.seqs_cap))

    def remedies(self, deployment: Deployment) -> list[str]:
        """`ways_to_fit`, as met's flags."""
        return [
            layout_of(self.model, replace(deployment.settings, **way)).flags
            if "tp" in way
            else " ".join(
                f"no {SETTINGS[name].flag}" if value is None else f"{SETTINGS[name].flag} {value}"
                for name, value in way.items()
            )
            for way in self.ways_to_fit(deployment)
        ]

    def ways_to_fit(self, deployment: Deployment, spare_bytes: int = 0) -> Iterator[dict[str, Any]]:
        """Changes that make a deployment fit, each one checked by planning with it."""
        memory, settings = deployment.memory, deployment.settings
        safe = deployment.less(spare_bytes)  # A way out leaves this much over, where it can.
        if memory.fits:
            if blocks := deployment.seqs_cap:
                yield {"max_num_seqs": safe.state_blocks or blocks}
            return
        for name in ("kv_cache_memory_bytes", "num_gpu_blocks_override"):
            if getattr(settings, name) and self._mended(deployment, **{name: None}):
                yield {name: None}
        longest = safe.memory.longest_tokens or memory.longest_tokens
        if longest and self._mended(deployment, max_model_len=longest):
            yield {"max_model_len": longest}
        given, shared = settings.gpu_memory_utilization, deployment.device.shared_memory
        if given and not shared and self._mended(deployment, gpu_memory_utilization=None):
            yield {"gpu_memory_utilization": None}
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
        circuits, server = self.circuits(settings), self.catalog.server
        stored = circuits.model.kv_format if server.auto_kv_follows_checkpoint else ""
        fp8_classes = server.auto_kv_is_fp8_on.get(self.model.model_type, ())
        if set(fp8_classes) & set(self.catalog.device_class.chain):
            stored = "fp8"
        if settings.kv_dtype.lower() != "auto":
            stored = choose(settings, "kv_dtype", _KV_TYPES | server.cache_types)
        kv_format = stored if stored and parse_format(stored).quantised else circuits.model.dtype
        circuit, drafter = circuits.sharded(layout_of(self.model, settings), kv_format), NO_DRAFTER
        if settings.draft_model and draft_method(settings) != "ngram":
            found = self._find_drafter(settings.draft_model)
            drafter = drafter_of(circuit, found, draft_method(settings))
        return load(KernelChooser(circuit, self.catalog, settings), self.overhead, drafter)
