"""An engine's server defaults and memory rule."""

from math import ceil
from typing import Annotated, Literal

from msgspec import Meta, Struct

from met.engines.conditions import Conditions, first_unmet
from met.engines.facts import Facts
from met.hardware.device import Count

Share = Annotated[float, Meta(gt=0, le=1)]
Mib = Annotated[float, Meta(ge=0, le=1e9)]
# What the cache gets, with u the utilization:
#   share_of_total   u x total - weights - activations - non-torch - graphs
#   static_fraction  u x (total - non-torch) - weights; the rest lives in what is left
#   share_of_free    u x (total - weights - activations - non-torch - graphs)
MemoryRule = Literal["share_of_total", "static_fraction", "share_of_free"]
Refusal = Literal["context_beyond_model", "too_few_state_blocks"]


class Reserve(Struct, frozen=True, forbid_unknown_fields=True):
    """Memory that an engine sets aside by formula, in place of a fixed utilization."""

    base_mib: Mib = 0
    per_batched_token_mib: Mib = 0
    per_graph_row_mib: Mib = 0
    per_gpu_mib: Mib = 0
    per_rank_graph_row_mib: Mib = 0  # This counts for each rank, under attention data parallelism.
    least_mib: Mib = 0


class EngineDefaults(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The defaults on one device."""

    memory_rule: MemoryRule
    utilization: Share  # A `reserve` replaces this; see `default_utilization`.
    max_num_batched_tokens: Count
    max_num_seqs: Count
    block_tokens: Count
    max_graph_rows: Count
    # (step, up to): graphs are captured at each multiple of a step, up to its limit.
    graph_steps: tuple[tuple[Count, Count], ...]
    graph_rows_per_seq: Count = 1  # No graph is larger than this times max_num_seqs.
    pads_to_graphs: bool = True  # Otherwise a batch between two captured sizes has no graph.
    graphs_outside_budget: tuple[str, ...] = ()  # These are model types, or "*".
    auto_kv_follows_checkpoint: bool = True
    # By model type: the classes, with their descendants, on which `auto` means an FP8 cache.
    auto_kv_is_fp8_on: dict[str, tuple[str, ...]] = {}
    longrope_starts_short: bool = False  # The default context is the unstretched one.
    # Model types whose classes hold more than their share.
    embedding_on_every_stage: tuple[str, ...] = ()
    head_on_every_stage: tuple[str, ...] = ()
    whole_shared_experts: tuple[str, ...] = ()  # When tp, dp and ep are all above 1.
    unlisted_architectures: tuple[str, ...] = ()  # met maps these, and the engine lacks them.
    # These store block scales head by head, so their fused QKV may be cut anywhere.
    scales_by_head: tuple[str, ...] = ("mimo_v2", "mimo_v2_flash")
    # With a vision tower, these let the tokens of an image attend both ways.
    image_prefix: tuple[str, ...] = ("gemma3_text", "gemma4_text")
    refuses: tuple[Refusal, ...] = ()  # The checks that the engine is known to make as it starts.
    # The settings whose effect on this engine met knows. Any other makes the verdict unknown.
    modelled: tuple[str, ...] = (
        *("tp", "pp", "dp", "expert_parallel", "kv_dtype", "gpu_memory_utilization"),
        *("max_model_len", "max_num_seqs", "max_num_batched_tokens", "offload_gib"),
        *("linear_backend", "moe_backend", "attention_backend", "enforce_eager"),
        *("draft_tokens", "trust_remote_code", "dtype"),
    )
    cache_policy: Literal["paged", "fixed_pools"] = "paged"  # A key of planner/memory.py's table.
    # By model type: the tokens of the window layers' pool, for each token of the other layers'.
    window_pools: dict[str, Share] = {}
    no_window_pool_on: dict[str, tuple[str, ...]] = {}  # By model type: kernels that turn it off.
    unbuffered_states: tuple[str, ...] = ()  # Model types whose requests take fewer state slots.
    workspace_kernels: tuple[str, ...] = ()  # These need memory outside the static fraction.
    ranks_share_chunk: bool = False  # Data-parallel ranks divide the default token budget.
    vision_lowers_utilization: bool = False
    shrinks_context: bool = False  # Where one whole context does not fit, it serves shorter ones.
    cache_types: dict[str, str] = {}  # Its own types of cache, with the format that stores each.
    # For some of those: the bits of one key and value element together, and the bytes a head adds.
    packed_caches: dict[str, tuple[Count, int]] = {}
    # Methods that quantise as the model loads: a value of `--weights`, and the activations' format.
    online_methods: dict[str, tuple[str, str]] = {}
    yarn_stretches: bool = True  # The context is YaRN's original length times its factor.
    unstretched_types: tuple[str, ...] = ("gemma3_text",)  # No RoPE factor stretches these.
    hybrid_prefix_caching: bool = True  # Prefix caching is on by default with recurrent layers.
    every_state_types: tuple[str, ...] = ()  # With prefix caching, they keep a state every block.
    cached_states: Count = 2  # Other types then keep this many states for a request.
    drafter_limits_context: bool = False  # A separate draft model's context caps the target's.
    windows_hold_every_batch: bool = False  # A window keeps a chunk for each batch in flight.
    spare_blocks: int = 0  # The check that one request fits leaves these out.
    state_alignments: dict[str, Count] = {}  # By op: what cached states' blocks are multiples of.
    least_expert_block: int = 0  # A shard may cut FP8 experts' blocks into ones this small.
    graph_rows_by_type: dict[str, Count] = {}  # These replace `max_graph_rows`.
    drafts_in_pieces: tuple[str, ...] = ()  # With drafts, no whole graph can hold these kernels.
    steps_fit_requests: bool = False  # No step's default budget is above sequences x context.
    # By model type: the tokens of the largest image or video, which a step must hold whole.
    whole_item_tokens: dict[str, Count] = {}
    # By model type: the patches of the largest input on which the vision encoder is tried.
    encoder_patches: dict[str, Count] = {}
    host_mib: Mib = 0  # Where the CPU shares the memory, the engine's own use of it counts too.
    own_overhead: bool = False  # The overhead's fit and the cache's paging are this engine's.
    reserve: Reserve | None = None
    # Kept free whatever the utilization: the larger of a floor and a share of the activation peak.
    margin_mib: Mib = 0
    margin_per_activation: Annotated[float, Meta(ge=0, le=100)] = 0

    def cache_bytes(
        self,
        total_bytes: int,
        utilization: float,
        *,
        weights_bytes: int,
        activation_bytes: int,
        non_torch_bytes: int,
        graph_bytes: int,
    ) -> int:
        """What the memory rule leaves for the cache; below zero if the rest does not fit."""
        used_bytes = weights_bytes + activation_bytes + non_torch_bytes + graph_bytes
        if self.memory_rule == "static_fraction":
            return int(utilization * (total_bytes - non_torch_bytes)) - weights_bytes
        if self.memory_rule == "share_of_free":
            free_bytes = total_bytes - used_bytes
            return min(int(utilization * free_bytes), free_bytes)
        margin_bytes = max(self.margin_mib * 2**20, self.margin_per_activation * activation_bytes)
        return min(ceil(utilization * total_bytes), total_bytes - int(margin_bytes)) - used_bytes

    def default_utilization(
        self, memory_mib: int, gpus: int = 1, batched_tokens: int | None = None, ranks: int = 1
    ) -> float:
        """The utilization when the user gives none. `gpus` and `batched_tokens` cover all ranks."""
        if self.reserve is None:
            return self.utilization
        tokens = batched_tokens or self.max_num_batched_tokens
        reserved_mib = (
            self.reserve.base_mib
            + self.reserve.per_batched_token_mib * max(tokens, 2048)
            + self.reserve.per_graph_row_mib * self.max_graph_rows
            + self.reserve.per_gpu_mib * gpus
            + self.reserve.per_rank_graph_row_mib
            * self.max_graph_rows
            * (ranks if ranks > 1 else 0)
        )
        return max(round(1 - max(reserved_mib, self.reserve.least_mib) / memory_mib, 3), 0.0)

    def graph_sizes(self, max_num_seqs: int | None = None, most_rows: int = 0) -> tuple[int, ...]:
        """The row counts that have a captured graph, ascending."""
        seqs = max_num_seqs or self.max_num_seqs
        most = most_rows or min(self.max_graph_rows, self.graph_rows_per_seq * seqs)
        sizes = [0]
        for step, limit in self.graph_steps:
            first = (sizes[-1] // step + 1) * step
            sizes += range(first, min(limit, most) + 1, step)
        if self.cache_policy == "fixed_pools" and sizes[-1] < most:
            sizes.append(most)  # SGLang also captures the most requests that can run.
        return tuple(sizes[1:])

    def graphs_in_budget(self, model_type: str) -> bool:
        return not {"*", model_type} & set(self.graphs_outside_budget)


class SchedulerPolicy(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How an engine fills its steps. The defaults are vLLM's."""

    mixes_prefill: bool = True  # A step may hold prompts' chunks beside decoding sequences.
    balances_ranks: bool = False  # Data-parallel ranks hold prompts back to prefill together.
    most_held_steps: int = 30  # They hold a prompt for at most this many steps.
    # A request is admitted only if its whole reply fits, beside this share of what the running
    # ones may still generate. At 0, only its prompt has to fit.
    reserves_replies: float = 0.0


class TieredDefaults(Struct, frozen=True):
    base: EngineDefaults
    # The first tier that fits the device replaces `base`.
    tiers: tuple[tuple[Conditions, EngineDefaults], ...]

    def on(self, facts: Facts, tp: int = 1) -> EngineDefaults:
        facts = facts | {"tp": tp}
        return next((tier for when, tier in self.tiers if not first_unmet(when, facts)), self.base)
