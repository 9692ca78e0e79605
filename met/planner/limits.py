"""A server's limits, with the engine's defaults filled in."""

from msgspec import Struct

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
    batched = settings.max_num_batched_tokens or server.max_num_batched_tokens
    sequences = settings.max_num_seqs or min(server.max_num_seqs, batched)
    gpus = circuit.layout.tp * circuit.layout.pp
    usual = server.default_utilization(device.memory_mib, gpus, batched)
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
