"""A deployment that is ready to be timed: its pool for the simulator, and its error bounds.

`sketch` gives a closed loop's means from the closed form, for a search that must try thousands.
"""

from msgspec import Struct

from met.cost.fixed import ONE
from met.cost.kernel_call import Basis
from met.cost.kernel_pricer import KernelPricer
from met.findings import Finding, texts_of
from met.formats import ceil_div
from met.planner.deployment import Deployment
from met.serving.block_cache import CacheLayout
from met.serving.bounds import ErrorBounds
from met.serving.calibration import Quantity, ServingCalibration
from met.serving.closed_form import BatchLimit, ClosedForm, Latency, SteadyState, latency
from met.serving.estimate import FirstTokenTime, ServingEstimate, TokenTime
from met.serving.load import Load
from met.serving.platforms import overlaps_steps
from met.serving.service import Frontend, Pool, Service
from met.serving.site_groups import SharedSites
from met.serving.step_cost import StepCost, kind_times_ns
from met.serving.step_timer import StepShape, StepTimer, sharing_prefixes, step_ns

LIMIT_WORDS: dict[BatchLimit, str] = {
    "cache": "the cache holds",
    "max_num_seqs": "--max-num-seqs allows",
    "max_num_batched_tokens": "--max-num-batched-tokens keeps fed",
}


class Phase(Struct, frozen=True):
    """One half of serving, on GPUs that do nothing else."""

    time_ms: float  # This is for a prompt's prefill, or for one output token.
    upper_ms: float
    requests_per_s: float  # The whole server reaches this when it is kept busy.
    basis: Basis
    bound_level: float


class Server:
    def __init__(
        self,
        deployment: Deployment,
        pricer: KernelPricer,
        calibration: ServingCalibration,
        shared: SharedSites | None = None,
    ) -> None:
        """Pass one `shared` to many servers, and those with like sites price them once."""
        self.deployment, self.calibration = deployment, calibration
        timer, draft_timer = StepTimer(deployment, pricer, calibration, shared), None
        if deployment.settings.draft_tokens and deployment.circuit.model.draft:
            draft_timer = StepTimer(deployment, pricer, calibration, shared, draft=True)
        self.timer, self.closed_form = timer, ClosedForm(deployment, timer, draft_timer)
        self._draft_timer = draft_timer
        self.bounds = ErrorBounds(deployment, pricer, calibration)

    def service(self, load: Load) -> Service:
        fit = self.timer.fit
        frontend = Frontend(1e3 * fit.client_us, 1e3 * fit.token_us, 1e3 * fit.request_us)
        return Service(self.pool(load), frontend)

    def pool(self, load: Load) -> Pool:
        deployment = self.deployment
        limits, layout = deployment.memory.limits, deployment.circuit.layout
        depth = deployment.circuit.model.depth
        whole_step_ns = self.step_ns if self._draft_timer else self.timer.time_ns

        def sharing_step_ns(shape: StepShape) -> int:
            return whole_step_ns(sharing_prefixes(shape, load.prefix_tokens, load.prefix_groups))

        shares = limits.prefix_caching and load.prefix_tokens
        return Pool(
            step_ns=sharing_step_ns if shares else whole_step_ns,
            cache=CacheLayout.of(deployment.memory, load.longest_tokens),
            max_model_len=limits.max_model_len,
            max_num_seqs=limits.max_num_seqs,
            max_num_batched_tokens=limits.max_num_batched_tokens,
            policy=deployment.catalog.scheduler,
            chunks_prefill=limits.chunked_prefill,
            overlaps_steps=overlaps_steps(deployment),
            ranks=layout.dp,
            lockstep=layout.dp > 1 and layout.moe_tp * layout.moe_ep > 1,
            stages=layout.pp,
            stage_share=ceil_div(depth, layout.pp) / depth,
        )

    def step_ns(self, shape: StepShape) -> int:
        """A step of the model, and then one of its draft head for each draft token."""
        return self.timer.time_ns(shape) + self.drafts_ns(shape)

    def drafts_ns(self, shape: StepShape) -> int:
        if not self._draft_timer:
            return 0
        decoding = StepShape(shape.decode_sequences, shape.decode_context_tokens)
        return self.deployment.settings.draft_tokens * self._draft_timer.time_ns(decoding)

    def serves(self, load: Load) -> bool:
        return self.deployment.runs and self._holds(load)

    def extrapolates(self, load: Load) -> bool:
        """Whether this load is outside the calibrated runs, at any concurrency."""
        return bool(self.outside(load))

    def most_concurrency(self, load: Load) -> int:
        """Beyond this, requests only queue. The load's own concurrency is ignored."""
        max_running = self.closed_form.max_running_requests(load)[0] if self.serves(load) else 0
        return max_running * self.deployment.circuit.layout.dp

    def sketch(self, load: Load) -> ServingEstimate:
        if not self.serves(load):
            return self._unserved(load, runs=self.deployment.runs)
        max_running, limit = self.closed_form.max_running_requests(load)
        return self.timed(load, self.closed_form.steady_state(load, max_running), limit)

    def timed(self, load: Load, state: SteadyState, limit: BatchLimit) -> ServingEstimate:
        if state.decode.cost.missing or state.chunk.cost.missing:
            return self._unserved(load, runs=False)
        times = latency(state, self.timer.fit)
        kernels = state.decode.cost.basis, state.chunk.cost.basis
        basis, widenings = self.bounds.evidence(self.outside(load), *kernels)
        tpot_upper_ms, tpot_level = self._upper("tpot", times.tpot_ns, basis, load)
        ttft_upper_ms, ttft_level = self._upper("ttft", times.ttft_ns, basis, load)
        requests_per_s = 1e9 * load.concurrency / times.cycle_ns
        gpus = self.deployment.circuit.layout.gpus
        running = min(int(state.running) * self.closed_form.replicas, load.concurrency)
        findings = list(widenings)
        if state.decode.eager and (sizes := self.deployment.memory.limits.graph_rows):
            text = (
                f"At concurrency {load.concurrency:,}, a step has more rows than the largest "
                f"graph, {sizes[-1]}, so the host launches each kernel; capture larger graphs."
            )
            findings.append(Finding("batch_exceeds_graphs", "info", text))
        if state.queued:
            text = (
                f"At concurrency {load.concurrency:,}, requests queue: {LIMIT_WORDS[limit]} only "
                f"{running:,}, and the time to the first token counts the wait."
            )
            findings.append(Finding("requests_queue", "info", text))
        return ServingEstimate(
            concurrency=load.concurrency,
            ttft_ms=_ms(times.ttft_ns),
            ttft_upper_ms=ttft_upper_ms,
            tpot_ms=_ms(times.tpot_ns),
            tpot_upper_ms=tpot_upper_ms,
            tokens_per_s_per_gpu=_rate(requests_per_s * load.output_tokens / gpus),
            requests_per_s=_rate(requests_per_s),
            fits=self.deployment.memory.fits,
            runs=True,
            basis=basis,
            bound_level=min(tpot_level, ttft_level),
            running=running,
            limited_by=limit if state.queued else None,
            tpot_parts_ms=self._token_time(state, times),
            ttft_parts_ms=FirstTokenTime(
                _ms(times.prefill_ns), _ms(times.wait_ns), _ms(times.queue_ns)
            ),
            notes=texts_of(findings),
            findings=tuple(findings),
        )

    def prefill_only(self, load: Load) -> Phase | None:
        """One prompt on an idle server, and how many a second a busy one gets through."""
        chunks, chunk = self.closed_form.chunk(load, StepShape())
        if not self.serves(load) or chunk.cost.missing:
            return None
        packed, prompts = self.closed_form.packed(load)
        time_ns = chunks * step_ns(chunk, self.timer.fit)
        rate = 1e9 * self.closed_form.replicas * prompts / step_ns(packed, self.timer.fit)
        return self._phase("ttft", time_ns, rate, chunk.cost, load)

    def decode_only(self, load: Load) -> Phase | None:
        """A token's time with no prompt in the way, for as many requests as the batch holds."""
        if not self.serves(load):
            return None
        state = self.closed_form.steady_state(load, self.closed_form.max_running_requests(load)[0])
        time_ns = latency(state, self.timer.fit).decode_ns
        running = min(state.running * self.closed_form.replicas, load.concurrency)
        rate = 1e9 * running / (time_ns * max(load.output_tokens - 1, 1))
        return self._phase("tpot", time_ns, rate, state.decode.cost, load)

    def _holds(self, load: Load) -> bool:
        memory = self.deployment.memory
        return memory.fits and load.tokens <= memory.limits.max_model_len

    def _unserved(self, load: Load, *, runs: bool) -> ServingEstimate:
        fits = self._holds(load)
        return ServingEstimate(concurrency=load.concurrency, fits=fits, runs=runs, basis="roofline")

    def outside(self, load: Load) -> tuple[str, ...]:
        return self.bounds.outside(
            max(load.input_tokens, load.output_tokens),
            drafts=self.deployment.settings.draft_tokens > 0,
        )

    def _upper(
        self, quantity: Quantity, time_ns: float, basis: Basis, load: Load
    ) -> tuple[float, float]:
        bound = self.bounds.margin(quantity, basis, load.alpha)
        return _ms(time_ns * bound.residual / ONE), bound.level

    def _phase(
        self, quantity: Quantity, time_ns: float, rate: float, cost: StepCost, load: Load
    ) -> Phase:
        basis = self.bounds.evidence(self.outside(load), cost.basis)[0]
        upper_ms, level = self._upper(quantity, time_ns, basis, load)
        return Phase(_ms(time_ns), upper_ms, _rate(rate), basis, level)

    def _token_time(self, state: SteadyState, times: Latency) -> TokenTime:
        gain, step = state.tokens_per_step, state.decode
        kernels = [each / gain for each in kind_times_ns(step.cost, self.timer.fit, step.eager)]
        draft_ns = state.drafts * step_ns(state.draft, self.timer.fit) / gain
        host_ns = times.decode_ns - draft_ns
        for kind_ns in kernels:
            host_ns -= kind_ns
        return TokenTime(*map(_ms, (*kernels, max(host_ns, 0), draft_ns, times.stall_ns)))


def _ms(time_ns: float) -> float:
    return int(time_ns / 1e3 + 0.5) / 1e3


def _rate(per_s: float) -> float:
    return int(per_s * 1e6 + 0.5) / 1e6
