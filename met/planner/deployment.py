"""A model as one engine would load it on some GPUs."""

from msgspec.structs import replace

from met.circuit.step import Step
from met.formats import Mode
from met.planner.memory import MemoryFit, fit_memory
from met.planner.overhead import OverheadFit
from met.planner.plan import KernelChooser, step_of


class Deployment(KernelChooser, frozen=True):
    memory: MemoryFit
    runs: bool  # Every loaded product and cache has a kernel for decoding.

    @property
    def seqs_cap(self) -> int | None:
        """What `max_num_seqs` must come down to, if there are too few states to capture graphs."""
        memory = self.memory
        recurrent = [stage for stage in memory.stages if stage.pool.recurrent]
        refuses = "too_few_state_blocks" in self.catalog.server.refuses
        if not (refuses and recurrent and memory.limits.graph_rows and memory.fits):
            return None
        blocks = min(stage.usable_bytes // stage.pool.unit_bytes for stage in recurrent)
        return blocks if blocks < memory.limits.max_num_seqs else None

    def replays_graph(self, mode: Mode, step: Step) -> bool:
        sizes = self.memory.limits.graph_rows
        return mode != "prefill" and bool(sizes) and step.rows <= sizes[-1]


def load(chooser: KernelChooser, overhead: OverheadFit) -> Deployment:
    """Deploy a circuit that is already sharded."""
    circuit, catalog, settings = chooser.circuit, chooser.catalog, chooser.settings
    for op in ("linear", "moe", "attention"):  # A misspelt backend is an error, used or not.
        catalog.backend(op, settings.backend(op))
    drafts = circuit.of("draft") if settings.draft_tokens else ()
    # Only products and caches have a kernel that can be missing, or that changes the memory.
    blocks = tuple(
        replace(block, nodes=tuple(node for node in block.nodes if node.scheme or node.op.caches()))
        for block in (*circuit.running(), *drafts)
    )
    sites = chooser.sites(blocks, "decode", step_of("decode", 1, 1))
    runs = all(site.choice.kernel for site in sites)
    return Deployment(circuit, catalog, settings, fit_memory(chooser, sites, overhead), runs)
