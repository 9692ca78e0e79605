"""One engine in time: it schedules steps, runs them through its stages, and skips like ones.

A worker sleeps through steps in which only decoding goes on. It says when it must next `wake`,
and takes those steps then, all at once. A request that arrives meanwhile only shortens the sleep.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from heapq import heappop, heappush
from math import ceil, inf

from met.formats import ceil_div
from met.serving.requests import Request
from met.serving.run import GAP_UNIT_NS, LoggedSteps, Run
from met.serving.scheduler import BatchLimit, Scheduler
from met.serving.service import Pool
from met.serving.step_timer import StepShape

# Gains and slopes are multiples of 1/256, so that sums of them are exact in any order.
FRACTIONS = 256
_LEAST_SPAN_BITS = 6


class DecodeTimes:
    """A decode step's time, as straight lines in its context. Each doubling has four."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lines: dict[tuple[int, int, int], tuple[float, float, int]] = {}

    def line(self, sequences: int, routed_rows: int, context: float) -> tuple[float, float, int]:
        """The time at no context, the time for each token of it, and the context where it ends."""
        mean = int(context // sequences)
        span_bits = max(mean.bit_length() - 3, _LEAST_SPAN_BITS)
        key = sequences, routed_rows, mean >> span_bits << span_bits
        if (line := self._lines.get(key)) is None:
            low, high = sequences * max(key[2], 1), sequences * (key[2] + (1 << span_bits))
            low_ns, high_ns = (
                self._pool.step_ns(StepShape(sequences, tokens, (), routed_rows)) // 1
                for tokens in (low, high)
            )
            slope = round(FRACTIONS * max(high_ns - low_ns, 0) / (high - low)) / FRACTIONS
            line = self._lines[key] = low_ns - slope * low, slope, high
        return line


class Worker:
    def __init__(
        self,
        number: int,
        pool: Pool,
        times: DecodeTimes,
        run: Run,
        on_end: Callable[[float, Request, Scheduler], None],
        *,
        tokens_per_step: float,
        prefill_only: bool,
        skips: bool,
    ) -> None:
        self.number, self.wake_ns = number, inf
        self.ranks = [
            Scheduler(pool, tokens_per_step, prefill_only=prefill_only)
            for _ in range(pool.ranks if pool.lockstep else 1)
        ]
        # Each limit has kept requests waiting for this long.
        self.limited_ns: defaultdict[BatchLimit, float] = defaultdict(float)
        self._pool, self._times, self._run, self._on_end = pool, times, run, on_end
        self._gain, self._prefill_only, self._skips = tokens_per_step, prefill_only, skips
        self._batches = [batch for rank in self.ranks for batch in rank.batches]
        self._inbox: list[tuple[float, int, Request, Scheduler]] = []
        self._step = self._held_steps = self._decode_steps = 0
        # This many steps are in flight. The next is scheduled when the oldest of them ends.
        self._depth = pool.stages + pool.overlaps_steps
        self._ends_ns = deque([0.0] * self._depth, maxlen=self._depth)
        self._entry_ns = 0.0  # The first stage is free from then on.
        self._busy = False
        # The rounds to sleep through, the first one's time, and how much longer each next one is.
        self._rounds, self._first_ns, self._growth_ns = 0, 0.0, 0.0
        self._routed_rows, self._heaviest = 0, self._batches[0]

    def receive(self, request: Request, rank: Scheduler, ready_ns: float) -> None:
        heappush(self._inbox, (ready_ns, request.index, request, rank))
        if ready_ns < self.wake_ns:
            self._set_wake()

    def wake(self) -> None:
        if self._rounds:
            self._skip()
        while self._inbox and self._inbox[0][0] <= self.wake_ns:
            _, _, request, rank = heappop(self._inbox)
            rank.waiting.append(request)
        self._take_step()
        self._plan_sleep()
        self._set_wake()

    def _take_step(self) -> None:
        pool, run, ends_ns, ranks = self._pool, self._run, self._ends_ns, self.ranks
        admits = not pool.policy.balances_ranks or self._ranks_may_admit()
        heaviest, rows = ranks[0], 0
        for rank in ranks:
            rank.schedule(self._step, self._step + self._depth, admits)
            rows += rank.rows
            if rank.rows >= heaviest.rows and (
                rank.rows > heaviest.rows or rank.context_tokens > heaviest.context_tokens
            ):
                heaviest = rank
        sequences, context, chunks = heaviest.sequences, heaviest.context_tokens, heaviest.chunks
        routed_rows = ceil_div(rows, len(ranks)) if pool.lockstep else 0
        time_ns = 0.0
        if chunks:
            time_ns = pool.step_ns(StepShape(sequences, int(context), (*chunks,), routed_rows)) // 1
        elif sequences:
            base_ns, slope_ns, _ = self._times.line(sequences, routed_rows, context)
            time_ns = base_ns + slope_ns * context

        # A batch starts when the first stage is free and, to decode, when its last step has ended.
        start_ns = max(self.wake_ns, self._entry_ns, ends_ns[-pool.stages] if sequences else 0)
        stage_ns = time_ns * pool.stage_share
        end_ns = max(start_ns + time_ns, ends_ns[-1] + stage_ns) if rows else ends_ns[-1]
        end_ns = max(end_ns, self.wake_ns)
        self._entry_ns = start_ns + stage_ns
        ends_ns.append(end_ns)
        self._decode_steps = 0 if chunks else self._decode_steps + 1
        if rows:
            run.steps += 1
            if run.log is not None:
                shape = StepShape(sequences, int(context), (*chunks,), routed_rows)
                self._log(start_ns, end_ns, shape, 1)
        for rank in ranks:
            self._record(rank, start_ns, end_ns, stage_ns)
        self._step += 1

    def _ranks_may_admit(self) -> bool:
        """Prompts wait until every rank has one, for a limited number of steps."""
        ready = sum(bool(rank.waiting and not rank.full) for rank in self.ranks)
        holds = 0 < ready < len(self.ranks) and any(batch.sequences for batch in self._batches)
        holds = holds and not any(rank.waiting and rank.waiting[0].prefilled for rank in self.ranks)
        self._held_steps = self._held_steps + 1 if holds else 0
        if self._held_steps > self._pool.policy.most_held_steps:
            self._held_steps = 0
        return not self._held_steps

    def _record(self, rank: Scheduler, start_ns: float, end_ns: float, stage_ns: float) -> None:
        """Give the times of the step just scheduled to the requests that it changed."""
        run, batch = self._run, rank.batches[self._step % self._pool.stages]
        if decoded := rank.decoded:
            run.gaps[(end_ns - batch.token_ns) // GAP_UNIT_NS] += decoded
            run.decoded += decoded
            run.decoded_squared += decoded * decoded
        if decoded or batch.sequences <= len(rank.started):
            batch.token_ns = end_ns
        if rank.waiting:
            # A prompt that fills a step hides the limit that has held the queue back until now.
            rank.limit = rank.full or ("cache" if rank.preempted else rank.limit)
            self.limited_ns[rank.limit] += stage_ns / len(self.ranks)
        else:
            rank.limit = "max_num_batched_tokens"
        while rank.admitted:
            request, cached_tokens = rank.admitted.pop()
            if not run.start_ns[request.index]:
                run.start_ns[request.index] = start_ns or 1  # Only 0 means that it has not started.
                run.cached_tokens[request.index] = cached_tokens
        while rank.started:
            request = rank.started.pop()
            if request.token_ns:
                run.gaps[(end_ns - request.token_ns) // GAP_UNIT_NS] += 1
            else:
                run.first_ns[request.index] = end_ns
        while rank.preempted:
            run.preemptions[rank.preempted.pop().index] += 1
        while rank.ended:
            request = rank.ended.pop()
            run.end_ns[request.index], run.worker[request.index] = end_ns, self.number
            self._on_end(end_ns, request, rank)

    def _plan_sleep(self) -> None:
        """Find how many rounds will be alike. In a round, every batch takes one decode step."""
        rounds, self._busy, self._rounds = 1 << 60, False, 0
        for rank in self.ranks:
            if rank.running or rank.waiting:
                self._busy = True
                rounds = rounds and min(rounds, rank.like_steps())
        stages, heaviest, sequences = self._pool.stages, self._batches[0], 0
        # A pipeline has a steady pace only once the last prompt has left it.
        if not (rounds and self._skips) or (stages > 1 and self._decode_steps < self._depth):
            return
        for batch in self._batches:
            sequences += batch.sequences
            if batch.sequences >= heaviest.sequences and (
                batch.sequences > heaviest.sequences
                or batch.computed_tokens > heaviest.computed_tokens
            ):
                heaviest = batch
        if not sequences:
            return
        rows = self.ranks[0].decode_rows
        if self._pool.lockstep:
            self._routed_rows = ceil_div(sequences * rows, len(self._batches))
        context = heaviest.computed_tokens + heaviest.sequences * rows
        base_ns, slope_ns, limit = self._times.line(heaviest.sequences, self._routed_rows, context)
        gained = heaviest.sequences * self._gain
        # Where stages are uneven, batches also wait for each other at the longest.
        pace = max(self._pool.stage_share * sequences / heaviest.sequences / len(self.ranks), 1)
        self._rounds = min(rounds, ceil((limit - context) / gained))
        self._first_ns = pace * (base_ns + slope_ns * context)
        self._growth_ns, self._heaviest = pace * slope_ns * gained, heaviest

    def _set_wake(self) -> None:
        arrival_ns, ends_ns = self._inbox[0][0] if self._inbox else inf, self._ends_ns
        if self._rounds and arrival_ns <= ends_ns[0]:
            self._rounds = 0
        elif self._rounds and arrival_ns < inf:
            # Only steps that are scheduled before the arrival may be skipped. Too few do no harm.
            left_ns = arrival_ns - ends_ns[-1]
            longest_ns = self._first_ns + self._growth_ns * max(left_ns, 0) / self._first_ns
            ended = max(ceil(left_ns / longest_ns) - 1, -1)
            ahead = self._depth if self._pool.stages == 1 else 0
            self._rounds = max(min(self._rounds, ended + ahead), 0)
        if not self._rounds:
            self.wake_ns = ends_ns[0] if self._busy else max(arrival_ns, ends_ns[0])
        elif self._depth > self._pool.stages:
            self.wake_ns = ends_ns[-1] + self._time_ns(self._rounds - 1)
        else:
            self.wake_ns = ends_ns[0] + self._time_ns(self._rounds)

    def _time_ns(self, rounds: int) -> float:
        return rounds * (self._first_ns + self._growth_ns * (rounds - 1) / 2)

    def _skip(self) -> None:
        run, rounds, stages, ends_ns = self._run, self._rounds, self._pool.stages, self._ends_ns
        time_ns = self._time_ns(rounds)
        if run.log is not None:
            sequences = self._heaviest.sequences
            added = sequences * (self.ranks[0].decode_rows + self._gain * (rounds - 1) / 2)
            context = int(self._heaviest.computed_tokens + added)
            shape = StepShape(sequences, context, (), self._routed_rows)
            self._log(ends_ns[-1], ends_ns[-1] + time_ns, shape, rounds)
        for _ in range(stages):
            ends_ns.append(ends_ns[-stages] + time_ns)
        ends_ns[0] = self.wake_ns
        self._entry_ns += time_ns
        steps = 0
        for rank in self.ranks:
            busy_batches = 0
            for turn, batch in enumerate(rank.batches):
                if decoded := batch.sequences:
                    token_ns = ends_ns[(turn - self._step) % stages - stages]
                    # The first gap also holds any prompts that stalled this batch.
                    stall_ns = token_ns - time_ns - batch.token_ns
                    run.gaps[(stall_ns + self._first_ns) // GAP_UNIT_NS] += decoded
                    run.gaps[time_ns / rounds // GAP_UNIT_NS] += decoded * (rounds - 1)
                    run.decoded += decoded * rounds
                    run.decoded_squared += decoded * decoded * rounds
                    batch.token_ns = token_ns
                    busy_batches += 1
            rank.skip(rounds)
            steps = max(steps, busy_batches * rounds)
            if rank.full:
                self.limited_ns[rank.full] += time_ns / len(self.ranks)
        run.steps += steps
        self._step += rounds * stages

    def _log(self, start_ns: float, end_ns: float, shape: StepShape, steps: int) -> None:
        assert self._run.log is not None
        logged = LoggedSteps(start_ns, end_ns, shape, steps, self.number, self._prefill_only)
        self._run.log.append(logged)
