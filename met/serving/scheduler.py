"""One rank's scheduler: which requests go into each step. It knows no time.

It follows vLLM's. Running requests go first, in the order of their admission, and the last of
them is preempted when blocks run out. `SchedulerPolicy` holds the ways in which others differ.
"""

from collections import deque
from typing import Literal

from met.circuit.step import Batch
from met.serving.block_cache import BlockCache
from met.serving.decode_batch import DecodeBatch
from met.serving.requests import Request
from met.serving.service import Pool

BatchLimit = Literal["cache", "max_num_seqs", "max_num_batched_tokens"]


class Scheduler:
    def __init__(self, pool: Pool, tokens_per_step: float, *, prefill_only: bool) -> None:
        self.cache = BlockCache(pool.cache)
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, None] = {}
        # Each pipeline stage works on a batch of its own, and they take turns.
        self.batches = [DecodeBatch(pool.cache, tokens_per_step) for _ in range(pool.stages)]
        self.prefilling: Request | None = None  # Only the last admitted can be partly prefilled.
        # Requests that have ended hold their blocks until the step at which that is known.
        self.ending: deque[tuple[int, Request]] = deque()
        self.full: BatchLimit | None = None  # Nothing can be admitted until a request leaves.
        self.limit: BatchLimit = "max_num_batched_tokens"  # The worker blames the queue on this.
        self.in_flight = 0  # The router counts these.
        self.computed_tokens = self.most_running = 0

        # These describe the step that was last scheduled.
        self.decoded = self.sequences = self.rows = 0
        self.context_tokens: float = 0
        self.chunks: list[Batch] = []
        # The worker empties these, as it gives each request its time.
        self.admitted: list[tuple[Request, int]] = []  # Each comes with its cached tokens.
        self.started: list[Request] = []
        self.ended: list[Request] = []
        self.preempted: list[Request] = []

        self.decode_rows = 1 + pool.cache.draft_tokens
        self._policy, self._prefill_only = pool.policy, prefill_only
        self._chunks_prefill = pool.chunks_prefill
        self._budget, self._block_bytes = pool.max_num_batched_tokens, pool.cache.block_bytes
        self._fed = max(self._budget // self.decode_rows, 1)  # A step can decode this many.
        self._most_running = min(pool.max_num_seqs, self._fed * pool.stages)

    def schedule(self, step: int, known_at: int, admits: bool) -> None:
        """Fill one step. Its results will be known when step `known_at` is scheduled."""
        while self.ending and self.ending[0][0] <= step:
            self._release(self.ending.popleft()[1])
        batch = self.batches[step % len(self.batches)]
        self.decoded = self.sequences = self.context_tokens = self.rows = 0
        self.chunks = []
        prompts = self.prefilling or (self.waiting and not self.waiting[0].prefilled)
        if prompts and not self._policy.mixes_prefill:
            self._prefill(batch, known_at, admits)
            if not self.rows:
                self._decode(batch, known_at)
        else:
            self._decode(batch, known_at)
            if self.prefilling or self.waiting:
                self._prefill(batch, known_at, admits)
        self.computed_tokens += self.rows

    def like_steps(self) -> int:
        """How many times each batch can decode before a request ends or blocks run out."""
        if self.prefilling or (self.waiting and not self.full):
            return 0
        if self.ending and (self.waiting or self.cache.keeps_idle_blocks):
            return 0
        steps, spare_blocks = 1 << 60, self.cache.free_bytes // self._block_bytes
        for batch in self.batches:
            if batch.sequences:
                steps = min(steps, batch.steps_to_an_end() - 1)
        while steps and self._new_blocks(steps) > spare_blocks:
            steps //= 2
        return steps

    def skip(self, steps: int) -> None:
        for batch in self.batches:
            if batch.sequences:
                blocks = batch.blocks_after(steps)
                self.cache.free_bytes -= (blocks - batch.blocks) * self._block_bytes
                self.computed_tokens += steps * batch.sequences * self.decode_rows
                batch.advance(steps, blocks)

    def _new_blocks(self, steps: int) -> int:
        blocks = 0
        for batch in self.batches:
            if batch.sequences:
                blocks += batch.blocks_after(steps) - batch.blocks
        return blocks

    def _decode(self, batch: DecodeBatch, known_at: int) -> None:
        while batch.sequences:
            blocks = batch.blocks_after(1)
            new_bytes = (blocks - batch.blocks) * self._block_bytes
            if new_bytes > self.cache.free_bytes:
                self._preempt()
                continue
            self.cache.free_bytes -= new_bytes
            self.decoded = self.sequences = batch.sequences
            self.rows = batch.sequences * self.decode_rows
            self.context_tokens = batch.computed_tokens + self.rows
            batch.advance(1, blocks)
            while request := batch.pop_ended():
                self._end(request, known_at)
            return

    def _prefill(self, batch: DecodeBatch, known_at: int, admits: bool) -> None:
        while self.rows < self._budget and batch.sequences < self._fed:
            request = self.prefilling or (self._admit() if admits else None)
            if request is None:
                return
            known_tokens = request.input_tokens + request.made_tokens
            left = known_tokens - request.computed_tokens
            tokens = min(left, self._budget - self.rows)
            if not self.cache.grow(request, left if request.prefilled else tokens):
                self._preempt()
                return
            if request.prefilled:
                # Its last token is computed again, for the logits, as one that decodes is.
                request.prefilled, tokens = False, self.decode_rows
                self.sequences += 1
                self.context_tokens += known_tokens + tokens - 1
            else:
                self.chunks.append(Batch(1, tokens, request.computed_tokens))
            self.rows += tokens
            if request.computed_tokens < known_tokens:
                self.prefilling = request
                return
            self.prefilling = None
            self.started.append(request)
            request.made_tokens += 1
            if self._prefill_only or request.made_tokens >= request.output_tokens:
                self._end(request, known_at)
            else:
                batch.join(request)

    def _admit(self) -> Request | None:
        if not self.waiting or self.full or self.preempted:
            return None
        request = self.waiting[0]
        tokens = request.input_tokens + request.made_tokens
        whole = not self._chunks_prefill and not request.prefilled
        if len(self.running) >= self._most_running:
            self.full = "max_num_seqs"
        elif whole and self.rows and self.rows + tokens > self._budget >= tokens + self.decoded:
            return None
        elif not self.cache.admit(request, tokens, self._reserved_bytes(request)):
            self.full = "cache"
        else:
            self.running[self.waiting.popleft()] = None
            self.most_running = max(self.most_running, len(self.running))
            self.admitted.append((request, request.computed_tokens))
            return request
        return None

    def _reserved_bytes(self, request: Request) -> float:
        """The room that the engine keeps for replies, before it admits one more request."""
        if not self._policy.reserves_replies or self._prefill_only or not self.running:
            return 0
        tokens: float = request.output_tokens - request.made_tokens
        for batch in self.batches:
            tokens += self._policy.reserves_replies * batch.remaining_tokens
        return tokens * self._block_bytes / self.cache.layout.block_tokens

    def _end(self, request: Request, known_at: int) -> None:
        self.ended.append(request)
        self.ending.append((known_at, request))

    def _release(self, request: Request) -> None:
        if request in self.running:
            del self.running[request]
            self.cache.release(request)
            self.full = None

    def _preempt(self) -> None:
        request = next(reversed(self.running))
        self.preempted.append(request)
        if request is self.prefilling:
            self.prefilling = None
        elif not any(batch.remove(request) for batch in self.batches):
            self._release(request)  # It has ended, and the engine does not know yet.
            return
        del self.running[request]
        self.cache.release(request, returns=True)
        self.waiting.appendleft(request)
        self.full = None
