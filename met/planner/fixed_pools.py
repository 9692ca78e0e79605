"""SGLang's memory: a static fraction of the GPU, split into pools of fixed sizes as it starts."""

from collections import Counter
from collections.abc import Iterable

from met.circuit.ops import Attend, Cache
from met.engines.defaults import EngineDefaults
from met.formats import ceil_div, round_up
from met.planner.cache import KvGroup, KvPool, Room, layers_by_kind, unbounded
from met.planner.limits import Limits
from met.planner.plan import Site

# Recurrent states get 0.9 bytes for each byte of the token pool: `--mamba-full-memory-ratio`.
_STATE_SHARE = 0.9 / 1.9
_AITER_PARTITION_TOKENS = 256


class FixedPools(KvPool, frozen=True, kw_only=True):
    """`groups` count the token pool alone. The other pools cannot lend it their spare room."""

    token_pool_bytes: int
    window_pool_tokens: int
    window_tokens: int  # The most of the window pool that one request holds; 0 if there is none.

    def usable_bytes(self, cache_bytes: int) -> int:
        return self.token_pool_bytes

    def concurrency(self, cache_bytes: int, tokens: int, batched_tokens: int) -> float:
        counts = [super().concurrency(cache_bytes, tokens, batched_tokens)]
        if self.window_tokens:
            counts.append(self.window_pool_tokens / min(tokens, self.window_tokens))
        if self.most_requests is not None:
            counts.append(self.most_requests)
        return min(counts)


def make_fixed_pools(room: Room) -> list[KvPool]:
    """Each pipeline stage's pools, as in model_executor/pool_configurator.py."""
    drafts = room.chooser.settings.draft_tokens
    stages = zip(room.stages, room.cache_bytes, strict=True)
    return [_pools(room, layers_by_kind(blocks, drafts), max(size, 0)) for blocks, size in stages]


def _pools(room: Room, layers: Counter[Cache], cache_bytes: int) -> FixedPools:
    settings, model_type = room.chooser.settings, room.chooser.circuit.model.model_type
    ratio = room.server.window_pools.get(model_type, 0)
    if _runs_any(room.sites, room.server.no_window_pool_on.get(model_type, ())):
        ratio = 0
    paged = {cache: count for cache, count in layers.items() if cache.token_bytes}
    windows = {cache: count for cache, count in paged.items() if _reach(cache)}
    if not ratio or settings.disable_hybrid_kv_cache_manager or windows == paged:
        windows = {}  # Such layers keep every token, as the others do.
    page_tokens = round_up(room.block_tokens, max((cache.ratio for cache in paged), default=1))

    def page_bytes(cache: Cache) -> int:
        return layers[cache] * cache.token_bytes * page_tokens // cache.ratio

    groups = [
        KvGroup(unbounded(cache), page_tokens, page_bytes(cache))
        for cache in paged
        if cache not in windows
    ]
    unit_bytes = sum(group.block_bytes for group in groups) or 1
    most_requests = None
    if state_bytes := sum(cache.state_bytes * count for cache, count in layers.items()):
        most_requests, slots = _state_pool(room, state_bytes, cache_bytes)
        cache_bytes = max(cache_bytes - slots * state_bytes, 0)
        groups.append(KvGroup(Cache(state_bytes=state_bytes), page_tokens, 0))
    pages = int(cache_bytes // (unit_bytes + ratio * sum(map(page_bytes, windows))))
    return FixedPools(
        tuple(groups),
        page_tokens,
        unit_bytes,
        settings.draft_tokens,
        most_requests=most_requests,
        token_pool_bytes=pages * unit_bytes,
        window_pool_tokens=int(pages * ratio) * page_tokens,
        window_tokens=max(map(_reach, windows), default=0),
    )


def _runs_any(sites: Iterable[Site], kernels: tuple[str, ...]) -> bool:
    return any(site.choice.kernel in kernels for site in sites)


def _reach(cache: Cache) -> int:
    return cache.window_tokens or cache.chunk_tokens


def _state_pool(room: Room, state_bytes: int, cache_bytes: int) -> tuple[int, int]:
    """How many requests can run, and how many states are allocated: `handle_max_mamba_cache`."""
    settings, model_type = room.chooser.settings, room.chooser.circuit.model.model_type
    # The radix cache keeps three slots for a request, and two more to overlap the scheduler.
    per_request = 3 if model_type in room.server.unbuffered_states else 5
    per_draft = settings.draft_tokens and settings.draft_tokens + 1
    if settings.enable_prefix_caching is False:
        per_request = 1
        if settings.max_num_seqs:
            return settings.max_num_seqs, settings.max_num_seqs * (1 + per_draft)
    slots = int(cache_bytes * _STATE_SHARE // (state_bytes * (1 + per_draft / per_request)))
    requests = min(slots // per_request, room.limits.max_num_seqs)
    return requests, slots + requests * per_draft


def static_share(server: EngineDefaults, sites: Iterable[Site], limits: Limits) -> float:
    """The fraction that is really used: AITER's attention lowers even one that the user gave."""
    lowered = limits.max_model_len > 8192 and _runs_any(sites, server.workspace_kernels)
    return limits.utilization * 0.85 if lowered else limits.utilization


def workspace_bytes(room: Room, pool: KvPool) -> int:
    """What AITER's attention allocates after the pools: FP32 partial results for every request."""
    if not isinstance(pool, FixedPools) or pool.window_tokens:
        return 0
    context_tokens = room.limits.max_model_len
    pool_tokens = pool.token_pool_bytes // pool.unit_bytes * pool.block_tokens
    usual = max(min(512 * pool_tokens // context_tokens, 4096), 2048)
    requests = min(room.chooser.settings.max_num_seqs or usual, pool.most_requests or pool_tokens)
    partitions = requests * ceil_div(context_tokens, _AITER_PARTITION_TOKENS)
    sizes = (
        partitions * op.heads * 4 * (op.head_dim + 2)
        for site in room.sites
        if isinstance(op := site.node.op, Attend)
        and site.choice.kernel in room.server.workspace_kernels
    )
    return max(sizes, default=0)
