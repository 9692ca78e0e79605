"""Simulate servers under a load, and say what came of it and how far to trust that.

estimator = Estimator(workspace.server(deployment))
estimator.estimate(Load(input_tokens=1024, output_tokens=256, rate=12), Targets(ttft_ms=800))
"""

from collections.abc import Iterator
from functools import cached_property
from math import fsum

from msgspec.structs import replace

from met.circuit.step import Batch
from met.cost.conformal import Bound
from met.cost.fixed import ONE
from met.cost.kernel_call import BASES, Basis
from met.errors import MetError
from met.findings import Finding, texts_of
from met.formats import ceil_div
from met.hardware.topology import Topology
from met.progress import Progress, silent
from met.render.text import plural
from met.serving.bounds import Regime
from met.serving.calibration import Quantity
from met.serving.capacity import highest_rate, peak_requests_per_s
from met.serving.estimate import AtPercentile, FirstTokenTime, ServingEstimate, TokenTime
from met.serving.images import encoding
from met.serving.load import Load, Targets
from met.serving.metrics import Metrics, to_ms
from met.serving.run import Run
from met.serving.scheduler import BatchLimit
from met.serving.server import LIMIT_WORDS, Server
from met.serving.service import Pool, Service
from met.serving.simulator import simulate
from met.serving.step_cost import kind_times_ns
from met.serving.step_timer import StepShape

# Requests are said to queue if some wait for the first share of a run. Waiting for the second
# marks bursts that come near saturation, whatever the mean rate is.
_QUEUEING_SHARE, _BURST_SHARE = 0.5, 0.1
_FULL_SHARE = 0.95
_FEWEST_FOR_CAPACITY = 1000
NO_TARGETS = Targets()


class Estimator:
    """One replica's servers. With `prefill`, `server` only decodes, and each has its `workers`."""

    def __init__(
        self,
        server: Server,
        prefill: Server | None = None,
        *,
        workers: int = 1,
        prefill_workers: int = 1,
        most_waves: int | None = None,
        progress: Progress = silent,
    ) -> None:
        self.server, self.prefill, self.progress = server, prefill, progress
        self.workers, self.prefill_workers = workers, prefill_workers
        self.most_waves = most_waves
        self.gpus = workers * server.deployment.circuit.layout.gpus
        self.gpus += prefill_workers * prefill.deployment.circuit.layout.gpus if prefill else 0
        self._peaks: dict[tuple[Load, int], float] = {}

    def service(self, load: Load) -> Service:
        service = (self.prefill or self.server).service(load)
        service = replace(service, pool=_pool(self.server, load, self.workers))
        if not self.prefill:
            return service
        senders = _pool(self.prefill, load, self.prefill_workers)
        receivers = service.pool
        link = Topology(self.server.deployment.device).between(0, self.gpus - 1)

        def transfer_ns(tokens: int) -> float:
            """Each GPU moves its own shard, so the side with the larger shards sets the time."""
            return link.transfer_ns(
                max(pool.cache.request_bytes(tokens) for pool in (senders, receivers))
            )

        return replace(service, prefill=senders, transfer_ns=transfer_ns)

    def estimate(self, load: Load, targets: Targets = NO_TARGETS) -> ServingEstimate:
        return self.outcome(load, targets).estimate

    def outcome(self, load: Load, targets: Targets = NO_TARGETS) -> "Outcome":
        return Outcome(self, load, targets)

    def peak_requests_per_s(self, load: Load) -> float:
        """This does not depend on when the load's requests arrive."""
        shape = replace(load, concurrency=0, rate=None, traffic=None, num_requests=None)
        if (key := (shape, len(load.traffic or ()))) not in self._peaks:
            self._peaks[key] = _rate(peak_requests_per_s(self.service(load), load))
        return self._peaks[key]

    def capacity_requests_per_s(self, load: Load, targets: Targets) -> float:
        """The highest rate that meets the targets. A closed loop's requests come at random."""
        peak = self.peak_requests_per_s(load)
        if not targets:
            return peak
        if load.concurrency:
            load = replace(load, concurrency=0, num_requests=None)

        def holds(rate: float) -> bool:
            return self.outcome(replace(load, rate=max(rate, 0.0001)), targets).meets_targets

        return _rate(highest_rate(holds, peak, load.requests_per_s))


class Outcome:
    """One simulated run, with its bounds. Each further figure is worked out when it is read."""

    def __init__(self, estimator: Estimator, load: Load, targets: Targets) -> None:
        self._estimator, self._load, self._targets = estimator, load, targets
        self._server, self._service = estimator.server, estimator.service(load)
        self.run: Run = simulate(
            self._service, load, most_waves=estimator.most_waves, progress=estimator.progress
        )
        if len(self.run.rejected) == load.requests:
            cause = f"is {self._service.pool.max_model_len:,}, and every request is longer"
            raise MetError(cause, field="--max-model-len", fix="raise it, or leave it out")
        self.metrics = Metrics(self.run, load)
        prefiller, decoding = estimator.prefill or self._server, self._typical_decode()
        rows = min(load.prefill_tokens, prefiller.deployment.memory.limits.max_num_batched_tokens)
        self._decode = self._server.timer.parts(decoding)
        if not self.metrics.tpot_ns:  # No reply has a second token, so say what one would take.
            self.metrics.tpot_ns.append(self._server.step_ns(decoding))
        chunk = prefiller.timer.parts(StepShape(chunks=(Batch(1, rows, rows),)))
        self._has_kernels = not (self._decode.cost.missing or chunk.cost.missing)
        images = ("images",) if load.images else ()
        found = [
            server.bounds.evidence(
                (*server.outside(load), *images), self._decode.cost.basis, chunk.cost.basis
            )
            for server in (self._server, prefiller)
        ]
        self.basis: Basis = max((basis for basis, _ in found), key=BASES.index)
        self._widenings = dict.fromkeys(finding for _, findings in found for finding in findings)

    @property
    def meets_targets(self) -> bool:
        """As `estimate` would say, but it makes no further run that the answer does not need."""
        targets, percentile = self._targets, self._targets.percentile
        margins = [self._margin(name, percentile) or 1 for name in _MEANS]
        uppers_ms = map(_widened_ms, self.metrics.at_ms(percentile), margins)
        if not self._has_kernels or targets.overshoot(*uppers_ms) > 1 or self._utilisation >= 1:
            return False
        return not self._slowest or targets.overshoot(*self._slowest.at_ms(percentile)) <= 1

    @property
    def bound_level(self) -> float:
        return min(self._bound(name).level for name in _MEANS)

    @cached_property
    def estimate(self) -> ServingEstimate:
        run, load, metrics, targets = self.run, self._load, self.metrics, self._targets
        if not self._has_kernels:
            return ServingEstimate(
                concurrency=load.concurrency, fits=True, runs=False, basis="roofline"
            )
        tpot_ms, ttft_ms = metrics.at_ms(None)
        tpot_upper_ms, ttft_upper_ms = self.uppers_ms(None)
        at_percentile = None
        if percentile := targets.percentile:
            times_ms, uppers_ms = metrics.at_ms(percentile), self.uppers_ms(percentile)
            at_percentile = AtPercentile(
                percentile, times_ms[1], uppers_ms[1], times_ms[0], uppers_ms[0]
            )
        in_flight = round(metrics.requests_per_s * metrics.latency.e2e_ms.mean / 1e3)
        queues = self._limit is not None or self._frontend_is_full
        findings = (*self._widenings, *self._findings())
        return ServingEstimate(
            concurrency=load.concurrency or max(in_flight, 1),
            ttft_ms=ttft_ms,
            ttft_upper_ms=ttft_upper_ms,
            tpot_ms=tpot_ms,
            tpot_upper_ms=tpot_upper_ms,
            tokens_per_s_per_gpu=_rate(
                metrics.output_tokens_per_s / self._estimator.gpus / load.replicas
            ),
            requests_per_s=_rate(metrics.requests_per_s),
            fits=True,
            runs=True,
            basis=self.basis,
            bound_level=self.bound_level,
            running=min(run.most_running, load.concurrency or load.requests),
            limited_by=self._limit,
            tpot_parts_ms=self._token_time(tpot_ms),
            ttft_parts_ms=self._first_token_time(),
            latency=metrics.latency,
            at_percentile=at_percentile,
            share_within_targets=_rate(metrics.share_within(targets)) if targets else None,
            requests=load.requests,
            rejected=len(run.rejected),
            steps=run.steps,
            computed_tokens=run.computed_tokens,
            preemptions=sum(run.preemptions),
            prefix_hit_rate=_rate(metrics.prefix_hit_rate),
            peak_cache_used=_rate(run.most_cache_used),
            saturated=self._utilisation >= 1 if load.requests_per_s else queues,
            ttft_range_ms=self._ttft_range_ms,
            notes=texts_of(findings),
            findings=findings,
        )

    @cached_property
    def _utilisation(self) -> float:
        rate = self._load.requests_per_s
        return rate / self._estimator.peak_requests_per_s(self._load) if rate else 0

    @property
    def _limit(self) -> BatchLimit | None:
        return self.run.limit if self.run.queueing_share > _QUEUEING_SHARE else None

    @property
    def _frontend_is_full(self) -> bool:
        load, frontend = self._load, self._service.frontend
        entry = self._service.prefill or self._service.pool
        rate = self.metrics.requests_per_s / (load.replicas * entry.workers * entry.ranks)
        return (
            rate * (frontend.request_ns + frontend.token_ns * load.input_tokens) > 1e9 * _FULL_SHARE
        )

    @cached_property
    def _slowest(self) -> Metrics | None:
        """Near saturation, an error in the steps' times changes the queue out of all proportion."""
        margin = self._margin("tpot") or 1
        bursts = self._utilisation and self.run.queueing_share > _BURST_SHARE
        near = bursts or self._utilisation * margin >= 1
        return self._with_steps_scaled(margin) if near else None

    @cached_property
    def _ttft_range_ms(self) -> tuple[float, float] | None:
        if not self._slowest:
            return None
        fastest = self._with_steps_scaled(1 / (self._margin("tpot") or 1))
        at = self._targets.percentile
        times_ms = [metrics.at_ms(at)[1] for metrics in (fastest, self.metrics, self._slowest)]
        return min(times_ms), max(times_ms)

    def _with_steps_scaled(self, factor: float) -> Metrics:
        service = self._service
        prefill = service.prefill and service.prefill.slowed(factor)
        service = replace(service, pool=service.pool.slowed(factor), prefill=prefill)
        return Metrics(simulate(service, self._load, progress=self._estimator.progress), self._load)

    def _bound(self, quantity: str) -> Bound:
        return self._server.bounds.margin(quantity, self.basis, self._load.alpha, self.regime)

    @property
    def regime(self) -> Regime:
        if self._estimator.prefill:
            return "pools"
        if self._load.concurrency >= self._load.requests:
            return "burst"
        return "queued" if self._limit else "closed" if self._load.concurrency else "paced"

    def _margin(self, name: Quantity, percentile: float | None = None) -> float | None:
        """A percentile has its own margins or none, and never the means'."""
        quantity = f"{name}_tail" if percentile else name
        if quantity not in self._server.calibration.residuals:
            return None
        return self._bound(quantity).residual / ONE

    def uppers_ms(self, percentile: float | None) -> list[float | None]:
        """The bounds on TPOT and TTFT."""
        margins = [self._margin(name, percentile) for name in _MEANS]
        times_ms = self.metrics.at_ms(percentile)
        slowest_ms = self._slowest.at_ms(percentile) if self._slowest else times_ms
        return [
            margin and max(_widened_ms(time_ms, margin), slow_ms)
            for margin, time_ms, slow_ms in zip(margins, times_ms, slowest_ms, strict=True)
        ]

    def _typical_decode(self) -> StepShape:
        """The batch that the mean output token is made in."""
        run, load, pool = self.run, self._load, self._service.pool
        sequences = round(run.decoded_squared / run.decoded) if run.decoded else 1
        context_tokens = sequences * (load.input_tokens + ceil_div(load.output_tokens, 2))
        routed_rows = sequences * (1 + pool.cache.draft_tokens) if pool.lockstep else 0
        return StepShape(sequences, context_tokens, (), routed_rows)

    def _token_time(self, tpot_ms: float) -> TokenTime:
        """The typical decode step's parts. What is left of the time per token is stalls."""
        server, shape, step = self._server, self._typical_decode(), self._decode
        kernels_ns = kind_times_ns(step.cost, server.timer.fit, step.eager)
        host_ns = max(server.timer.time_ns(shape) - fsum(kernels_ns), 0)
        parts_ns = *kernels_ns, host_ns, server.drafts_ns(shape)
        gain = self._load.tokens_per_step(server.deployment.settings.draft_tokens)
        scale = min(1 / gain, 1e6 * tpot_ms / fsum(parts_ns))
        stalls_ns = max(1e6 * tpot_ms - scale * fsum(parts_ns), 0)
        return TokenTime(*map(to_ms, [*(scale * part_ns for part_ns in parts_ns), stalls_ns]))

    def _first_token_time(self) -> FirstTokenTime:
        run, mean_ns = self.run, self.metrics.mean_ns
        queue_ns = mean_ns(run.ready_ns, run.start_ns) if self._limit else 0
        scheduling_ns = max(mean_ns(run.sent_ns, run.start_ns) - queue_ns, 0)
        return FirstTokenTime(
            *map(to_ms, (mean_ns(run.start_ns, run.first_ns), scheduling_ns, queue_ns))
        )

    def _findings(self) -> Iterator[Finding]:
        run, load = self.run, self._load
        rate = load.requests_per_s
        at = (
            f"At {per_second(rate)} requests a second"
            if rate
            else f"At concurrency {load.concurrency:,}"
        )
        at = at if rate or load.concurrency else "With every request sent at once"
        if self._ttft_range_ms:
            peak = per_second(self._estimator.peak_requests_per_s(load))
            span = "from {:,.0f} to {:,.0f} ms".format(*self._ttft_range_ms)
            fix = "Add replicas, or lower the rate."
            if self._utilisation >= 1:
                text = (
                    f"{at}, the service is saturated: it gets through about {peak}. The queue "
                    f"grows for as long as the run lasts, and TTFT in this one is {span}."
                )
                yield Finding("saturated", "info", text, fix)
            else:
                text = (
                    f"{at}, the service is near saturation: it gets through about {peak} at most. "
                    f"Within our error on a step's time, TTFT is anywhere {span}."
                )
                yield Finding("near_saturation", "info", text, fix)
        if self._limit:
            text = (
                f"{at}, requests queue: {LIMIT_WORDS[self._limit]} only {run.most_running:,}, and "
                "the time to the first token counts the wait."
            )
            yield Finding("requests_queue", "info", text)
        if self._frontend_is_full:
            text = f"{at}, the API server is always busy, so requests wait before the engine."
            yield Finding("frontend_saturated", "info", text, "Add replicas, or API servers.")
        if preemptions := sum(run.preemptions):
            text = (
                f"{at}, the cache fills, and requests are preempted {plural(preemptions, 'time')}."
            )
            fix = "Lower --max-num-seqs, or make room with --kv-dtype fp8 or more GPUs."
            yield Finding("requests_preempted", "info", text, fix)
        sizes = self._server.deployment.memory.limits.graph_rows
        if self._decode.eager and sizes and self._decode.rows > sizes[-1]:
            text = (
                f"{at}, a step has more rows than the largest graph, {sizes[-1]}, so the host "
                "launches each kernel; capture larger graphs."
            )
            yield Finding("batch_exceeds_graphs", "info", text)
        elif self._decode.eager and sizes:
            text = (
                f"{at}, a step falls between two graphs' sizes, so the host launches each kernel."
            )
            fix = "Turn on the engine's padding, and give met --max-cudagraph-capture-size."
            yield Finding("batch_between_graphs", "info", text, fix)
        if self._targets and rate and load.requests < _FEWEST_FOR_CAPACITY:
            text = (
                f"The run has only {plural(load.requests, 'request')}. Over a longer one, queues "
                "have time to grow, so the targets and the capacity may not hold."
            )
            yield Finding("run_is_short", "assumed", text)
        if run.rejected:
            longest = max(
                run.input_tokens[index] + run.output_tokens[index] for index in run.rejected
            )
            text = (
                f"{len(run.rejected):,} of {load.requests:,} requests are rejected as longer than "
                f"the context; the longest has {longest:,} tokens. The times are of the others."
            )
            yield Finding("requests_rejected", "info", text, setting="max_model_len")
        if self._targets.percentile and None in self.uppers_ms(self._targets.percentile):
            text = (
                "No bound is calibrated for a percentile, so its targets are judged with no margin."
            )
            yield Finding("percentile_has_no_bound", "assumed", text)


_MEANS: tuple[Quantity, ...] = ("tpot", "ttft")


def _pool(server: Server, load: Load, workers: int) -> Pool:
    return encoding(replace(server.pool(load), workers=workers), server.deployment, load)


def _widened_ms(time_ms: float, margin: float) -> float:
    return to_ms(1e6 * time_ms * margin)


def per_second(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 1000 else f"{rate:.4g}"


def _rate(per_s: float) -> float:
    return int(per_s * 1e6 + 0.5) / 1e6
