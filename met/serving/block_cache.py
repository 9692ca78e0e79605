"""One rank's cache while it serves: the blocks that requests hold, and the prefixes that it keeps.

Blocks are counted, never listed. Those that prompts may share are runs in a tree of prefixes.
A run that no request holds counts as free, and is evicted from its end, least recently used first.
"""

from collections import OrderedDict
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from met.planner.cache import KvGroup
from met.planner.memory import MemoryFit
from met.serving.requests import Request, Segment


class CacheLayout(Struct, frozen=True):
    """The cache of a rank's tightest GPU, as blocks that grow with a request and a fixed part."""

    total_bytes: int
    block_tokens: int
    block_bytes: int
    bounded: tuple[KvGroup, ...] = ()  # Windows and recurrent states stop growing.
    draft_tokens: int = 0
    keeps_prefixes: bool = True

    @classmethod
    def of(cls, memory: MemoryFit, longest_tokens: int) -> "CacheLayout":
        stage = min(
            memory.stages,
            key=lambda each: each.usable_bytes / max(each.pool.request_bytes(longest_tokens, 1), 1),
        )
        pool = stage.pool
        growing: list[KvGroup] = []
        bounded: list[KvGroup] = []
        for group in pool.groups:
            reach = group.cache.window_tokens or group.cache.chunk_tokens or longest_tokens
            stops = (group.cache.state_bytes and group.states) or reach < longest_tokens
            if stops:
                # A start is checked for the most that a request can hold, which is only brief.
                bounded.append(replace(group, states=1, batches=1))
            else:
                growing.append(group)
        tokens = max((group.block_tokens for group in growing), default=pool.block_tokens)
        block_bytes = sum(group.block_bytes * tokens // group.block_tokens for group in growing)
        total_bytes = stage.usable_bytes - pool.unit_bytes  # vLLM never hands out its first block.
        return cls(
            total_bytes,
            tokens,
            block_bytes or 1,
            (*bounded,),
            pool.draft_tokens,
            memory.limits.prefix_caching,
        )

    def blocks(self, tokens: int) -> int:
        return (tokens + self.draft_tokens + self.block_tokens - 1) // self.block_tokens

    def bounded_bytes(self, tokens: int) -> int:
        drafts = self.draft_tokens
        return sum(group.block_bytes * group.blocks(tokens, 1, drafts) for group in self.bounded)

    def request_bytes(self, tokens: int) -> int:
        return self.blocks(tokens) * self.block_bytes + self.bounded_bytes(tokens)


class _Run(Struct, eq=False):
    """The whole blocks that end within one segment of a prompt."""

    first_block: int
    end_block: int
    key: Segment | None = None
    siblings: "dict[Segment, _Run] | None" = None
    children: "dict[Segment, _Run]" = {}
    blocks: int = 0  # This many of them are computed, from the first on.
    holders: int = 0
    used_at_blocks: int = 0  # This many blocks had been taken when a prompt last passed through.


class _Lease(Struct):
    """What one running request holds."""

    runs: list[_Run]
    shared_blocks: int  # This many of its blocks belong to those runs.
    bounded_bytes: int


class BlockCache:
    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.free_bytes = self.least_free_bytes = layout.total_bytes
        self._roots: dict[Segment, _Run] = {}
        self._idle: OrderedDict[_Run, None] = OrderedDict()
        self._idle_blocks = self._taken_blocks = 0
        # A window's blocks stay cached after it has passed them, so they too push others out.
        self._idle_block_bytes = layout.block_bytes + sum(
            group.block_bytes * layout.block_tokens // group.block_tokens
            for group in layout.bounded
            if group.cache.token_bytes
        )
        self._leases: dict[Request, _Lease] = {}

    def warm(self, prefix: Segment) -> None:
        request = Request(-1, prefix[1], 1, [prefix])
        if self.admit(request, prefix[1], 0):
            self.grow(request, prefix[1])
            self.release(request)

    def cached_tokens(self, request: Request) -> int:
        return self._lookup(request.segments)[0] * self.layout.block_tokens

    def admit(self, request: Request, tokens: int, reserved_bytes: float) -> bool:
        """Start a request from its cached prefix, if all of its `tokens` would fit now."""
        layout, hit_blocks, idle_blocks = self.layout, 0, 0
        shares = request.segments and layout.keeps_prefixes
        if shares:
            hit_blocks, idle_blocks = self._lookup(request.segments)
            hit_blocks = min(hit_blocks, (tokens - 1) // layout.block_tokens)
        # A window that is not yet full is charged at its mean size over the reply.
        mean_tokens = (tokens + request.input_tokens + request.output_tokens) // 2
        bounded_bytes = layout.bounded_bytes(mean_tokens) if layout.bounded else 0
        taken_bytes = bounded_bytes + (idle_blocks - hit_blocks) * layout.block_bytes
        needed_bytes = taken_bytes + layout.blocks(tokens) * layout.block_bytes
        if needed_bytes + reserved_bytes > self.free_bytes:
            return False
        request.computed_tokens = hit_tokens = hit_blocks * layout.block_tokens
        self.free_bytes -= taken_bytes + layout.blocks(hit_tokens) * layout.block_bytes
        self._leases[request] = lease = _Lease([], hit_blocks, bounded_bytes)
        if shares:
            self._taken_blocks += layout.blocks(tokens) - hit_blocks
            self._hold(lease, request.segments)
        return True

    def grow(self, request: Request, tokens: int) -> bool:
        """Take the blocks for more of a prompt. Others can reuse them within the same step."""
        layout, computed = self.layout, request.computed_tokens
        new_blocks = layout.blocks(computed + tokens) - layout.blocks(computed)
        if new_blocks * layout.block_bytes > self.free_bytes:
            return False
        self.free_bytes -= new_blocks * layout.block_bytes
        request.computed_tokens += tokens
        if request.segments:
            self._fill(self._leases[request], request.computed_tokens)
        return True

    def release(self, request: Request, *, returns: bool = False) -> None:
        """A request that `returns` finds its own blocks again, if they have not been evicted."""
        layout, lease, computed = self.layout, self._leases.pop(request), request.computed_tokens
        if self.free_bytes < self.least_free_bytes:
            self.least_free_bytes = self.free_bytes
        if returns and layout.keeps_prefixes:
            if computed > (request.segments[-1][1] if request.segments else 0):
                request.segments = [*request.segments, (("own", request.index), computed)]
                self._hold(lease, request.segments[-1:])
            self._fill(lease, computed)
        if self._idle:
            self._evict()
            # Nothing will ask for its own blocks, but they push older prefixes out.
            if unshared := computed // layout.block_tokens - lease.shared_blocks:
                self._idle[_Run(0, unshared, blocks=unshared)] = None
                self._idle_blocks += unshared
        freed_blocks = layout.blocks(computed) - lease.shared_blocks
        for run in reversed(lease.runs):
            run.holders -= 1
            if not run.holders:
                self._idle[run] = None
                self._idle_blocks += run.blocks
                freed_blocks += run.blocks
        self.free_bytes += freed_blocks * layout.block_bytes + lease.bounded_bytes

    @property
    def keeps_idle_blocks(self) -> bool:
        return bool(self._idle)

    def _lookup(self, segments: Iterable[Segment]) -> tuple[int, int]:
        """The cached blocks at the start of a prompt, and how many of them no request holds."""
        self._evict()
        hit_blocks, idle_blocks, children = 0, 0, self._roots
        # A prompt lets go of a window or a state once it is past it, even while it still runs.
        stale_at_blocks = self._taken_blocks - self.free_bytes // self.layout.block_bytes
        for segment in segments:
            if (run := children.get(segment)) is None:
                break
            stale = self.layout.bounded and run.used_at_blocks < stale_at_blocks
            if hit_blocks == run.first_block and not stale:
                hit_blocks += run.blocks
            if not run.holders:
                idle_blocks += run.blocks
            children = run.children
        return hit_blocks, idle_blocks

    def _hold(self, lease: _Lease, segments: Iterable[Segment]) -> None:
        children, first_block = self._roots, 0
        if lease.runs:
            children, first_block = lease.runs[-1].children, lease.runs[-1].end_block
        for segment in segments:
            if (run := children.get(segment)) is None:
                end_block = segment[1] // self.layout.block_tokens
                run = children[segment] = _Run(first_block, end_block, segment, children)
            elif not run.holders:
                del self._idle[run]
                self._idle_blocks -= run.blocks
            run.holders += 1
            run.used_at_blocks = self._taken_blocks
            lease.runs.append(run)
            children, first_block = run.children, run.end_block

    def _fill(self, lease: _Lease, computed_tokens: int) -> None:
        whole_blocks = computed_tokens // self.layout.block_tokens
        for run in lease.runs:
            blocks = min(whole_blocks, run.end_block) - run.first_block
            if blocks > run.blocks:
                lease.shared_blocks += blocks - run.blocks
                run.blocks = blocks

    def _evict(self) -> None:
        """Catch up with the blocks that were taken since the last look, or the last release."""
        excess = self._idle_blocks - self.free_bytes // self._idle_block_bytes
        while self._idle:
            oldest = next(iter(self._idle))
            # Blocks that nothing can ask for are as good as empty, once none is older.
            evicted = min(oldest.blocks, excess) if oldest.key else oldest.blocks
            if oldest.key and excess <= 0:
                return
            oldest.blocks -= evicted
            self._idle_blocks -= evicted
            excess -= evicted
            if not oldest.blocks:
                del self._idle[oldest]
                if oldest.key and oldest.siblings:
                    del oldest.siblings[oldest.key]
