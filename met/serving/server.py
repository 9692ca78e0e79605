"""A deployment that is ready to be timed: its pool for the simulator, and its error bounds."""

from met.cost.kernel_pricer import KernelPricer
from met.formats import ceil_div
from met.planner.deployment import Deployment
from met.serving.block_cache import CacheLayout
from met.serving.bounds import ErrorBounds
from met.serving.calibration import ServingCalibration
from met.serving.load import Load
from met.serving.platforms import overlaps_steps
from met.serving.scheduler import BatchLimit
from met.serving.service import Frontend, Pool, Service
from met.serving.site_groups import SharedSites
from met.serving.step_timer import StepShape, StepTimer, sharing_prefixes

LIMIT_WORDS: dict[BatchLimit, str] = {
    "cache": "the cache holds",
    "max_num_seqs": "--max-num-seqs allows",
    "max_num_batched_tokens": "--max-num-batched-tokens keeps fed",
}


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
        self.timer, self._draft_timer = timer, draft_timer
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

    def outside(self, load: Load) -> tuple[str, ...]:
        return self.bounds.outside(
            max(load.input_tokens, load.output_tokens),
            drafts=self.deployment.settings.draft_tokens > 0,
        )
