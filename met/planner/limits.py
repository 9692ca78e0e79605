"""A server's limits, with the engine's defaults filled in."""

from msgspec import Struct

from met.checkpoint.model import Model
from met.checkpoint.parts import GatedDelta, Kda, Mamba2
from met.circuit.build import mixers
from met.engines.defaults import EngineDefaults
from met.planner.plan import KernelChooser


class Limits(Struct, frozen=True):
    """The server's settings, with its defaults filled in."""

    utilization: float
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    graph_rows: tuple[int, ...]  # The sizes that have a captured graph.
    prefix_caching: bool = True
    chunked_prefill: bool = True
    batches_in_flight: int = 1


def limits_of(chooser: KernelChooser, server: EngineDefaults) -> Limits:
    circuit, device, settings = chooser.circuit, chooser.device, chooser.settings
    layout = circuit.layout
    ranks = layout.dp if server.ranks_share_chunk else 1
    batched = settings.max_num_batched_tokens or max(server.max_num_batched_tokens // ranks, 1)
    gpus = layout.tp * layout.pp * ranks
    usual = server.default_utilization(device.memory_mib, gpus, batched * ranks, ranks)
    if server.vision_lowers_utilization and not settings.language_model_only:
        usual = round(usual * _vision_factor(circuit.model), 3)
    model = circuit.model
    short_tokens = model.unstretched_tokens if server.longrope_starts_short else 0
    tokens = max(settings.max_model_len or 0, 0) or short_tokens or model.max_tokens
    scale = 2 if settings.performance_mode == "throughput" else 1
    sequences = settings.max_num_seqs or scale * server.max_num_seqs
    chunked = settings.enable_chunked_prefill is not False
    if not settings.max_num_batched_tokens:
        batched = max(scale * batched, 0 if chunked else tokens, whole_item_tokens(chooser))
        if server.steps_fit_requests:
            batched = min(batched, sequences * tokens)
    sequences = settings.max_num_seqs or min(sequences, batched)
    caches_prefixes = settings.enable_prefix_caching
    if caches_prefixes is None:
        caches_prefixes = server.hybrid_prefix_caching or model.pooling or not is_hybrid(model)
    overlaps = settings.async_scheduling
    if overlaps is None:
        overlaps = not model.pooling
    return Limits(
        utilization=settings.gpu_memory_utilization or usual,
        max_model_len=tokens,
        max_num_seqs=sequences,
        max_num_batched_tokens=batched,
        graph_rows=_graph_rows(chooser, server, sequences, batched),
        prefix_caching=caches_prefixes,
        chunked_prefill=chunked,
        batches_in_flight=layout.pp + 1 if overlaps else layout.pp,
    )


def is_hybrid(model: Model) -> bool:
    return any(isinstance(one, GatedDelta | Kda | Mamba2) for one in mixers(model))


def whole_item_tokens(chooser: KernelChooser) -> int:
    model = chooser.circuit.model
    sees = any(tower.name == "vision" for tower in model.towers)
    return chooser.catalog.server.whole_item_tokens.get(model.model_type, 0) if sees else 0


def _graph_rows(
    chooser: KernelChooser, server: EngineDefaults, sequences: int, batched_tokens: int
) -> tuple[int, ...]:
    settings, model_type = chooser.settings, chooser.circuit.model.model_type
    if settings.enforce_eager or (settings.cudagraph_mode or "").upper() == "NONE":
        return ()
    most = settings.max_cudagraph_capture_size or server.graph_rows_by_type.get(model_type, 0)
    if not server.steps_fit_requests:
        return server.graph_sizes(sequences, most)
    sizes = server.graph_sizes(sequences * (1 + settings.draft_tokens), min(most, batched_tokens))
    return tuple(rows for rows in sizes if rows <= batched_tokens)


def _vision_factor(model: Model) -> float:
    """SGLang's `adjust_mem_fraction_for_vlm`, which takes ViT-L's size where a config is silent."""
    for tower in model.towers:
        if tower.name == "vision":
            width = tower.hidden_size or 1024
            size = (tower.num_hidden_layers or 24) * width * width / (24 * 1024 * 1024)
            return 0.95 * max(0.8, min(1.05, 1 - 0.1 * (size - 1)))
    return 1
