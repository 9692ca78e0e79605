"""A server's limits, with the engine's defaults filled in."""

from msgspec import Struct

from met.checkpoint.model import Model
from met.engines.defaults import EngineDefaults
from met.planner.plan import KernelChooser


class Limits(Struct, frozen=True):
    """The server's settings, with its defaults filled in."""

    utilization: float
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    graph_rows: tuple[int, ...]  # The sizes that have a captured graph.


def limits_of(chooser: KernelChooser, server: EngineDefaults) -> Limits:
    circuit, device, settings = chooser.circuit, chooser.device, chooser.settings
    layout = circuit.layout
    ranks = layout.dp if server.ranks_share_chunk else 1
    batched = settings.max_num_batched_tokens or max(server.max_num_batched_tokens // ranks, 1)
    gpus = layout.tp * layout.pp * ranks
    usual = server.default_utilization(device.memory_mib, gpus, batched * ranks, ranks)
    if server.vision_lowers_utilization and not settings.language_model_only:
        usual = round(usual * _vision_factor(circuit.model), 3)
    sequences = settings.max_num_seqs or min(server.max_num_seqs, batched)
    short_tokens = circuit.model.unstretched_tokens if server.longrope_starts_short else 0
    return Limits(
        utilization=settings.gpu_memory_utilization or usual,
        max_model_len=max(settings.max_model_len or 0, 0)
        or short_tokens
        or circuit.model.max_tokens,
        max_num_seqs=sequences,
        max_num_batched_tokens=batched,
        graph_rows=() if settings.enforce_eager else server.graph_sizes(sequences),
    )


def _vision_factor(model: Model) -> float:
    """SGLang's `adjust_mem_fraction_for_vlm`, which takes ViT-L's size where a config is silent."""
    for tower in model.towers:
        if tower.name == "vision":
            width = tower.hidden_size or 1024
            size = (tower.num_hidden_layers or 24) * width * width / (24 * 1024 * 1024)
            return 0.95 * max(0.8, min(1.05, 1 - 0.1 * (size - 1)))
    return 1
