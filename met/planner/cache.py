"""vLLM's paged cache: blocks, layer groups, and what one request takes."""

from bisect import bisect
from collections import Counter
from math import lcm

from msgspec import Struct
from msgspec.structs import replace

from met.circuit.graph import Block
from met.circuit.ops import Attend, Cache, Conv, Op
from met.engines.defaults import EngineDefaults
from met.formats import ceil_div, round_up
from met.planner.limits import Limits
from met.planner.plan import KernelChooser, Site

_TILE_BYTES = 576  # A compressed cache's page is a multiple of this.
_SCAN_CHUNK_TOKENS = 128  # This is the `chunk_size` of every Nemotron-H config.


class Room(Struct, frozen=True):
    """What a cache policy makes its pools from."""

    chooser: KernelChooser
    server: EngineDefaults
    limits: Limits
    stages: list[tuple[Block, ...]]  # The blocks that each pipeline stage has loaded.
    cache_bytes: list[int]  # What is left on each stage, which may be below zero.
    block_tokens: int
    sites: tuple[Site, ...]  # The kernels of the products and of attention.


class KvGroup(Struct, frozen=True):
    """Layers of one kind, which take the same blocks for a request."""

    cache: Cache
    block_tokens: int
    block_bytes: int  # This covers all those layers, padding included.
    states: int = 1  # The recurrent states that a request holds. With 0, it has one every block.
    batches: int = 1  # A window holds a chunk of each of these.

    def blocks(self, tokens: int, batched_tokens: int, draft_tokens: int) -> int:
        cache = self.cache
        if cache.state_bytes:
            return (self.states or ceil_div(tokens, self.block_tokens)) + draft_tokens
        batched_tokens *= self.batches
        if cache.window_tokens:
            # A prefill chunk is held whole, and a window seldom starts on a block's edge.
            held = min(cache.window_tokens - 1 + batched_tokens, tokens)
            return ceil_div(held, self.block_tokens) + 1
        if cache.chunk_tokens:
            tokens = min(cache.chunk_tokens + batched_tokens, tokens)
        return ceil_div(tokens, self.block_tokens)


class KvPool(Struct, frozen=True):
    groups: tuple[KvGroup, ...]
    block_tokens: int
    unit_bytes: int  # The pool is a whole number of these.
    draft_tokens: int = 0
    most_requests: int | None = None  # A pool of states may hold fewer than `max_num_seqs`.
    spare_blocks: int = 0  # The engine's check that one request fits leaves these out.

    @property
    def recurrent(self) -> bool:
        return any(group.cache.state_bytes for group in self.groups)

    def request_bytes(self, tokens: int, batched_tokens: int) -> int:
        """The most that one request of this length holds at a time."""
        return sum(
            group.block_bytes * group.blocks(tokens, batched_tokens, self.draft_tokens)
            for group in self.groups
        )

    def usable_bytes(self, cache_bytes: int) -> int:
        return max(cache_bytes, 0) // self.unit_bytes * self.unit_bytes

    def concurrency(self, cache_bytes: int, tokens: int, batched_tokens: int) -> float:
        """How many requests of this length fit in these usable bytes."""
        return cache_bytes / max(self.request_bytes(tokens, batched_tokens), 1)

    def holds(self, cache_bytes: int, tokens: int, batched_tokens: int) -> bool:
        checked_bytes = cache_bytes - self.spare_blocks * self.unit_bytes
        return self.concurrency(checked_bytes, tokens, batched_tokens) >= 1

    def longest_tokens(self, cache_bytes: int, batched_tokens: int, most_tokens: int) -> int:
        """The longest request that fits; 0 if none does."""
        lengths = range(1, most_tokens + 1)
        return bisect(lengths, False, key=lambda n: not self.holds(cache_bytes, n, batched_tokens))


def make_pools(room: Room) -> list[KvPool]:
    """Each pipeline stage's pool."""
    settings, server, limits = room.chooser.settings, room.server, room.limits
    drafts, packing = settings.draft_tokens, server.packed_caches.get(settings.kv_dtype.lower())
    by_stage = [layers_by_kind(blocks, drafts, packing) for blocks in room.stages]
    layers: Counter[Cache] = sum(by_stage, Counter())
    unified = settings.disable_hybrid_kv_cache_manager and len(_reaches(layers)) > 1
    if unified or settings.disable_sliding_window:
        by_stage = [Counter(map(unbounded, held.elements())) for held in by_stage]
        layers = sum(by_stage, Counter())
    if len(_reaches(layers)) > 1 and all(each.ratio == 1 for each in layers):
        pools = _hybrid_pools(layers, by_stage, _alignment(room, layers), drafts)
    else:
        compressed = all(any(cache.ratio > 1 for cache in held) for held in by_stage)
        make = _compressed_pool if compressed and len(_reaches(layers)) > 1 else _unpadded_pool
        pools = [make(held, room.block_tokens, drafts) for held in by_stage]

    states = {"none": 1, "align": server.cached_states, "all": 0}[state_mode(room.chooser, limits)]

    def as_served(group: KvGroup) -> KvGroup:
        # Context-parallel GPUs each hold a block of their own for one entry of the table.
        split = 1 if group.cache.state_bytes or group.cache.chunk_tokens else settings.dcp
        return replace(
            group,
            block_tokens=group.block_tokens * split,
            states=states,
            batches=limits.batches_in_flight if server.windows_hold_every_batch else 1,
        )

    return [
        replace(pool, groups=tuple(map(as_served, pool.groups)), spare_blocks=server.spare_blocks)
        for pool in pools
    ]


def state_mode(chooser: KernelChooser, limits: Limits) -> str:
    """Which of a request's recurrent states are kept, by the names of `--mamba-cache-mode`."""
    if not limits.prefix_caching:
        return "none"
    can_keep_all = chooser.circuit.model.model_type in chooser.catalog.server.every_state_types
    return "all" if can_keep_all and chooser.settings.mamba_cache_mode != "align" else "align"


def _alignment(room: Room, layers: Counter[Cache]) -> int:
    """A block that is stretched to hold a state stays a multiple of this many tokens."""
    if not (room.limits.prefix_caching and any(cache.state_bytes for cache in layers)):
        return room.block_tokens
    if state_mode(room.chooser, room.limits) == "all":
        return lcm(room.block_tokens, _SCAN_CHUNK_TOKENS)
    wanted = (room.server.state_alignments.get(site.node.op.kind, 1) for site in room.sites)
    return lcm(room.block_tokens, *wanted)


def unbounded(cache: Cache) -> Cache:
    return replace(cache, window_tokens=0, chunk_tokens=0)


def _reaches(layers: Counter[Cache]) -> set[tuple[int, int, bool]]:
    return {(each.window_tokens, each.chunk_tokens, bool(each.state_bytes)) for each in layers}


def _unpadded_pool(layers: Counter[Cache], block_tokens: int, draft_tokens: int) -> KvPool:
    groups = []
    for cache, count in layers.items():
        tokens = round_up(block_tokens, cache.ratio)
        page_bytes = cache.state_bytes or cache.token_bytes * tokens // cache.ratio
        groups.append(KvGroup(cache, tokens, count * page_bytes))
    unit_bytes = sum(group.block_bytes for group in groups) if len(_reaches(layers)) == 1 else 1
    return KvPool(tuple(groups), block_tokens, unit_bytes, draft_tokens)


def _compressed_pool(layers: Counter[Cache], block_tokens: int, draft_tokens: int) -> KvPool:
    """DeepSeek-V4's pooled entries set the size of a block, and its windows take whole blocks."""
    pooled = [cache for cache in layers if cache.ratio > 1]
    pages = [round_up(one.token_bytes * block_tokens // one.ratio, _TILE_BYTES) for one in pooled]
    unit_bytes = sum(layers[cache] * size for cache, size in zip(pooled, pages, strict=True))
    groups = [KvGroup(pooled[0], block_tokens, unit_bytes)]
    # An indexer's window has a small page, which lies beside the larger one of the same layers.
    windows = sorted((one for one in layers if one.ratio == 1), key=lambda one: one.token_bytes)
    for cache in {(one.window_tokens, layers[one]): one for one in windows}.values():
        fitting_tokens = max(max(pages) // cache.token_bytes, 1)
        tokens = 1 << (fitting_tokens.bit_length() - 1)  # A block is a power of two.
        count = max(round(layers[cache] / max(layers[one] for one in pooled)), 1)
        groups.append(KvGroup(cache, tokens, count * unit_bytes))
    return KvPool(tuple(groups), block_tokens, unit_bytes, draft_tokens)


def _hybrid_pools(
    layers: Counter[Cache], by_stage: list[Counter[Cache]], alignment: int, draft_tokens: int
) -> list[KvPool]:
    """Several kinds share one pool, so pages get one size and groups one layer count.

    Groups are dealt over the whole model, in turn. A stage's block is as large as the most
    layers that it holds of any one group, and a request takes the same blocks on every stage.
    """
    token_bytes = max(each.token_bytes for each in layers)
    state_bytes = max(each.state_bytes for each in layers)
    block_tokens = alignment * max(ceil_div(state_bytes, alignment * token_bytes), 1)
    page_bytes = block_tokens * token_bytes
    fewest, most = min(layers.values()), max(layers.values())
    group_size = most if 2 * most < 3 * fewest else fewest
    counts = {cache: ceil_div(count, group_size) for cache, count in layers.items()}

    def tokens_in_page(cache: Cache) -> int:
        """A kind with a smaller page gets more tokens in it if that divides, and else padding."""
        divides = cache.token_bytes and token_bytes % cache.token_bytes == 0
        return page_bytes // cache.token_bytes if divides else block_tokens

    def pool(held: Counter[Cache]) -> KvPool:
        if not held:
            return _unpadded_pool(held, block_tokens, draft_tokens)
        unit_bytes = page_bytes * max(ceil_div(held[cache], counts[cache]) for cache in held)
        groups = (
            KvGroup(cache, tokens_in_page(cache), counts[cache] * unit_bytes) for cache in counts
        )
        return KvPool(tuple(groups), block_tokens, unit_bytes, draft_tokens)

    return [pool(held) for held in by_stage]


def layers_by_kind(
    blocks: tuple[Block, ...], draft_tokens: int, packing: tuple[int, int] | None = None
) -> Counter[Cache]:
    def packed(op: Op) -> Op:
        if not (packing and isinstance(op, Attend)):
            return op
        pair_bits, head_bytes = packing
        element_bytes = ceil_div((op.head_dim + op.v_head_dim) * pair_bits, 16)
        return replace(op, token_bytes=op.kv_heads * (element_bytes + head_bytes))

    layers: Counter[Cache] = Counter()
    for block in blocks:
        caches = [cache for node in block.nodes for cache in packed(node.op).caches()]
        for cache in caches:
            if cache.token_bytes:
                layers[cache] += block.count
        # A layer's convolution and recurrence share one page.
        if state_bytes := sum(cache.state_bytes for cache in caches):
            # A convolution also keeps each draft's input, in case the draft is rejected.
            convs = (node.op for node in block.nodes if isinstance(node.op, Conv))
            state_bytes += draft_tokens * sum(op.channels * op.element_bytes for op in convs)
            layers[Cache(state_bytes=state_bytes)] += block.count
    return layers
