"""vLLM's paged cache: blocks, layer groups, and what one request takes."""

from bisect import bisect
from collections import Counter

from msgspec import Struct

from met.circuit.graph import Block
from met.circuit.ops import Cache, Conv
from met.engines.defaults import EngineDefaults
from met.formats import ceil_div, round_up
from met.planner.limits import Limits
from met.planner.plan import KernelChooser, Site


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

    def blocks(self, tokens: int, batched_tokens: int, draft_tokens: int) -> int:
        cache = self.cache
        if cache.state_bytes:
            return 1 + draft_tokens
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

    def longest_tokens(self, cache_bytes: int, batched_tokens: int, most_tokens: int) -> int:
        """The longest request that fits; 0 if none does."""
        lengths = range(1, most_tokens + 1)
        return bisect(
            lengths, False, key=lambda n: self.concurrency(cache_bytes, n, batched_tokens) < 1
        )


def make_pools(room: Room) -> list[KvPool]:
    """Each pipeline stage's pool."""
    block_tokens, draft_tokens = room.block_tokens, room.chooser.settings.draft_tokens
    by_stage = [layers_by_kind(blocks, draft_tokens) for blocks in room.stages]
    layers: Counter[Cache] = sum(by_stage, Counter())
    if len(_reaches(layers)) > 1 and all(each.ratio == 1 for each in layers):
        return _hybrid_pools(layers, by_stage, block_tokens, draft_tokens)
    return [_unpadded_pool(held, block_tokens, draft_tokens) for held in by_stage]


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


def layers_by_kind(blocks: tuple[Block, ...], draft_tokens: int) -> Counter[Cache]:
    layers: Counter[Cache] = Counter()
    for block in blocks:
        caches = [cache for node in block.nodes for cache in node.op.caches()]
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
