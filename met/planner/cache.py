"""vLLM's paged cache: blocks, layer groups, and what one request takes."""

from collections import Counter

from msgspec import Struct

from met.circuit.graph import Block
from met.circuit.ops import Cache
from met.formats import ceil_div, round_up


class Group(Struct, frozen=True):
    """Layers of one kind, which take the same blocks for a request."""

    cache: Cache
    block_tokens: int
    block_bytes: int  # over all those layers, padding included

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


class Pool(Struct, frozen=True):
    groups: tuple[Group, ...]
    block_tokens: int
    unit_bytes: int  # the pool is a whole number of these
    draft_tokens: int = 0

    @property
    def recurrent(self) -> bool:
        return any(group.cache.state_bytes for group in self.groups)

    def request_bytes(self, tokens: int, batched_tokens: int) -> int:
        """The most that one request of this length holds at a time."""
        return sum(
            group.block_bytes * group.blocks(tokens, batched_tokens, self.draft_tokens)
            for group in self.groups
        )

    def longest_tokens(self, cache_bytes: int, batched_tokens: int, most_tokens: int) -> int:
        """The longest request that fits; 0 if none does."""
        low, high = 0, most_tokens
        while low < high:
            middle = (low + high + 1) // 2
            if self.request_bytes(middle, batched_tokens) <= cache_bytes:
                low = middle
            else:
                high = middle - 1
        return low


def make_pool(blocks: tuple[Block, ...], block_tokens: int, draft_tokens: int = 0) -> Pool:
    """The pool of one pipeline stage."""
    layers = _layers_by_kind(blocks)
    reaches = {(each.window_tokens, each.chunk_tokens, bool(each.state_bytes)) for each in layers}
    if len(reaches) <= 1 or any(each.ratio > 1 for each in layers):
        groups = tuple(
            Group(
                each, tokens, count * (each.state_bytes or each.token_bytes * tokens // each.ratio)
            )
            for each, count in layers.items()
            for tokens in [round_up(block_tokens, each.ratio)]
        )
        unit_bytes = sum(group.block_bytes for group in groups) if len(reaches) == 1 else 1
        return Pool(groups, block_tokens, unit_bytes, draft_tokens)
    return _hybrid_pool(layers, block_tokens, draft_tokens)


def _hybrid_pool(layers: Counter[Cache], alignment: int, draft_tokens: int) -> Pool:
    """Several kinds share one pool, so pages get one size and groups one layer count."""
    token_bytes = max(each.token_bytes for each in layers)
    state_bytes = max(each.state_bytes for each in layers)
    block_tokens = alignment * max(ceil_div(state_bytes, alignment * token_bytes), 1)
    page_bytes = block_tokens * token_bytes
    fewest, most = min(layers.values()), max(layers.values())
    group_size = most if 2 * most < 3 * fewest else fewest
    groups = []
    for each, count in layers.items():
        # A kind with a smaller page gets more tokens in it if that divides, and else padding.
        divides = each.token_bytes and token_bytes % each.token_bytes == 0
        tokens = page_bytes // each.token_bytes if divides else block_tokens
        groups.append(Group(each, tokens, round_up(count, group_size) * page_bytes))
    return Pool(tuple(groups), block_tokens, group_size * page_bytes, draft_tokens)


def _layers_by_kind(blocks: tuple[Block, ...]) -> Counter[Cache]:
    layers: Counter[Cache] = Counter()
    for block in blocks:
        caches = [cache for node in block.nodes for cache in node.op.caches()]
        for cache in caches:
            if cache.token_bytes:
                layers[cache] += block.count
        # A layer's convolution and recurrence share one page.
        if state_bytes := sum(cache.state_bytes for cache in caches):
            layers[Cache(state_bytes=state_bytes)] += block.count
    return layers
