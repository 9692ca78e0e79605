"""A model as one engine would load it on some GPUs."""

from msgspec.structs import replace

from met.circuit.step import Step
from met.formats import Mode
from met.planner.drafter import NO_DRAFTER, Drafter
from met.planner.memory import MemoryFit, fit_memory
from met.planner.overhead import OverheadFit
from met.planner.plan import KernelChooser, step_of


class Deployment(KernelChooser, frozen=True):
    memory: MemoryFit
    runs: bool  # Every loaded product and cache has a kernel for decoding.
    drafter: Drafter
    kernels: frozenset[str | None]  # Those of the loaded products and caches.

    @property
    def state_blocks(self) -> int | None:
        """The blocks of the cache, if the engine needs one for each sequence to capture graphs."""
        memory, refuses = self.memory, "too_few_state_blocks" in self.catalog.server.refuses
        # Graphs in pieces, which are all that a pooling model has, leave recurrent layers out.
        in_pieces = (self.settings.cudagraph_mode or "").upper() == "PIECEWISE"
        if self.settings.draft_tokens and self.kernels & set(self.catalog.server.drafts_in_pieces):
            in_pieces = True
        if not refuses or in_pieces or self.circuit.model.pooling:
            return None
        stages = (one for one in memory.stages if one.pool.recurrent and memory.limits.graph_rows)
        return min((one.usable_bytes // one.pool.unit_bytes for one in stages), default=None)

    @property
    def seqs_cap(self) -> int | None:
        """What `max_num_seqs` must come down to, if there are too few states to capture graphs."""
        blocks = self.state_blocks
        too_few = blocks and blocks < self.memory.limits.max_num_seqs and self.memory.fits
        return blocks if too_few else None

    def less(self, lost_bytes: int) -> "Deployment":
        """The same deployment with less memory to spare."""
        return replace(self, memory=self.memory.less(lost_bytes))

    def replays_graph(self, mode: Mode, step: Step) -> bool:
        sizes = self.memory.limits.graph_rows
        if mode == "prefill" or not sizes or step.rows > sizes[-1]:
            return False
        # Whoever chooses the graphs' sizes is taken to turn padding on too.
        pads = self.catalog.server_for(self.circuit.layout.tp).pads_to_graphs
        return pads or bool(self.settings.max_cudagraph_capture_size) or step.rows in sizes


def load(
    chooser: KernelChooser, overhead: OverheadFit, drafter: Drafter = NO_DRAFTER
) -> Deployment:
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
    kernels = frozenset(site.choice.kernel for site in sites)
    memory = fit_memory(chooser, sites, overhead, drafter)
    return Deployment(circuit, catalog, settings, memory, all(kernels), drafter, kernels)
