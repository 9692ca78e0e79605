"""The sequences that decode together, kept so that no step has to visit each of them.

They all gain the same tokens in a step. So one clock counts those tokens, and a sequence's
length is its own offset plus the clock. With drafts the gain is a mean, and so has a fraction.
"""

from bisect import bisect_left, insort
from heapq import heapify, heappop, heappush
from math import ceil

from met.serving.block_cache import CacheLayout
from met.serving.requests import Request


class DecodeBatch:
    def __init__(self, layout: CacheLayout, tokens_per_step: float) -> None:
        self.sequences = 0
        self.computed_tokens: float = 0  # This and the next are sums over the sequences.
        self.remaining_tokens: float = 0
        self.blocks = 0
        self.token_ns = 0.0  # The batch got its last tokens at this time.
        self._gain = tokens_per_step
        self._block_tokens = layout.block_tokens
        self._rounding = layout.draft_tokens + layout.block_tokens - 1
        self._clock: float = 0
        self._ends: list[tuple[float, int, float, Request]] = []  # A heap, by the clock at the end.
        # Each offset, rounded up, is some whole blocks and a remainder. Sorted, the remainders
        # tell how many sequences have started another block.
        self._whole_blocks: float = 0
        self._remainders: list[float] = []

    def join(self, request: Request) -> None:
        offset = request.computed_tokens - self._clock
        remaining = request.output_tokens - request.made_tokens
        heappush(self._ends, (self._clock + remaining, request.index, offset, request))
        whole, remainder = divmod(offset + self._rounding, self._block_tokens)
        insort(self._remainders, remainder)
        self._whole_blocks += whole
        self.sequences += 1
        self.computed_tokens += request.computed_tokens
        self.remaining_tokens += remaining
        self.blocks += (request.computed_tokens + self._rounding) // self._block_tokens

    def remove(self, request: Request) -> bool:
        """Take a request out before its end. It is false if the request is not here."""
        found = next((entry for entry in self._ends if entry[3] is request), None)
        if found:
            self._ends.remove(found)
            heapify(self._ends)
            self._leave(*found)
            request.token_ns = self.token_ns
        return found is not None

    def blocks_after(self, steps: int) -> int:
        turns, past = divmod(self._clock + steps * self._gain, self._block_tokens)
        behind = bisect_left(self._remainders, self._block_tokens - past)
        return int(self._whole_blocks + self.sequences * (turns + 1)) - behind

    def steps_to_an_end(self) -> int:
        return ceil((self._ends[0][0] - self._clock) / self._gain)

    def advance(self, steps: int, blocks: int) -> None:
        """`blocks` is what `blocks_after` gave for these steps."""
        tokens = steps * self._gain
        self._clock += tokens
        self.computed_tokens += tokens * self.sequences
        self.remaining_tokens -= tokens * self.sequences
        self.blocks = blocks

    def pop_ended(self) -> Request | None:
        if not self._ends or self._ends[0][0] > self._clock:
            return None
        return self._leave(*heappop(self._ends))

    def _leave(self, end: float, _: int, offset: float, request: Request) -> Request:
        whole, remainder = divmod(offset + self._rounding, self._block_tokens)
        del self._remainders[bisect_left(self._remainders, remainder)]
        self._whole_blocks -= whole
        computed = int(offset + self._clock)
        request.made_tokens += computed - request.computed_tokens
        request.computed_tokens = computed
        self.sequences -= 1
        self.computed_tokens -= offset + self._clock
        self.remaining_tokens -= end - self._clock
        self.blocks -= (computed + self._rounding) // self._block_tokens
        return request
