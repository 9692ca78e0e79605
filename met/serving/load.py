"""What clients ask of a service, and the latency that they want."""

from math import ceil
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from met.cost.conformal import DEFAULT_ALPHA, check_alpha
from met.engines.settings import MAX_GPUS, MAX_TOKENS, check_positive, check_range
from met.errors import MetError
from met.serving.traffic import MAX_REQUESTS, Traffic

Router = Literal["round-robin", "least-loaded", "prefix-aware"]

MAX_CONCURRENCY = 1 << 20
LENGTH_SPREAD = 0.1
# A benchmark starts every client at once, and each then sends this many requests in turn.
REQUESTS_PER_CLIENT = 10
# A run at a rate has enough requests for a p99. It lasts a minute, or ten replies at 20 ms a token.
_FEWEST_REQUESTS, _MOST_REQUESTS, _SHORTEST_S, _S_PER_OUTPUT_TOKEN = 2000, 50_000, 60, 0.2


class Images(Struct, frozen=True):
    """The images in every prompt. The last two fields are for one, and None if they are unknown."""

    count: int
    width_px: int
    height_px: int
    tokens: int | None
    encoder_flops: int | None


class Load(Struct, frozen=True):
    """Requests, and when they are sent. The fields mean what they do in `vllm bench serve`.

    Requests arrive at `rate`, or else as `traffic` says, or else all at once. `concurrency` holds
    a request back until fewer than that many are in flight, so alone it makes a closed loop.
    """

    input_tokens: int  # Lengths are means. This one includes the shared prefix and any images.
    output_tokens: int
    concurrency: int = 0  # This counts over all replicas, and 0 sets no limit.
    prefix_tokens: int = 0  # Prompts share this start. If all share one, it is already cached.
    acceptance: float = 0.0  # A draft is kept with this chance, if those before it were.
    alpha: float = DEFAULT_ALPHA
    equal_lengths: bool = False
    length_spread: float = LENGTH_SPREAD  # Lengths are uniform within this share of their means.
    rate: float | None = None  # In requests a second. Traffic is sped up or slowed down to it.
    burstiness: float = 1.0  # The shape of the gamma that gaps follow; 1 is a Poisson process.
    traffic: Traffic | None = None
    num_requests: int | None = None
    prefix_groups: int = 1  # This many different prefixes take turns.
    distinct_prompts: int = 0  # Above 0, this many whole prompts are sent in a cycle.
    decode_only: bool = False  # Each prompt arrives with its cache already computed.
    replicas: int = 1
    router: Router = "round-robin"
    seed: int = 0
    images: Images | None = None  # They follow the prefix, and no two are the same.

    def __post_init__(self) -> None:
        check_range("--input-tokens", self.input_tokens, 1, MAX_TOKENS // 2)
        check_range("--output-tokens", self.output_tokens, 1, MAX_TOKENS // 2)
        check_range("--concurrency", self.concurrency, 0, MAX_CONCURRENCY)
        check_range("--acceptance", self.acceptance, 0, 1)
        check_range("length_spread", self.length_spread, 0, 1)
        check_range("--rate", self.rate, 0.0001, 1_000_000)
        check_range("--burstiness", self.burstiness, 0.01, 1_000_000)
        check_range("--num-requests", self.num_requests, 1, MAX_REQUESTS)
        check_range("--prefix-groups", self.prefix_groups, 1, MAX_CONCURRENCY)
        check_range("--replicas", self.replicas, 1, MAX_GPUS)
        check_range("--seed", self.seed, 0, (1 << 63) - 1)
        check_alpha(self.alpha)
        if not 0 <= self.prefix_tokens <= self.input_tokens:
            raise MetError(
                f"is {self.prefix_tokens:,}, and the whole prompt is {self.input_tokens:,} tokens",
                field="--prefix-tokens",
                fix="count the prefix in --input-tokens too",
            )

    @classmethod
    def of_traffic(cls, traffic: Traffic, **fields: Any) -> "Load":
        traffic = traffic.first(fields.get("num_requests") or len(traffic))
        columns = traffic.input_tokens, traffic.output_tokens
        inputs, outputs = (round(sum(column) / len(traffic)) for column in columns)
        return cls(inputs, outputs, traffic=traffic, **fields)

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def image_tokens(self) -> int:
        return self.images.count * (self.images.tokens or 0) if self.images else 0

    @property
    def fixed_tokens(self) -> int:
        """This much of a prompt does not vary in length."""
        return self.prefix_tokens + self.image_tokens

    @property
    def prefill_tokens(self) -> int:
        """A prompt's last token is always computed, for its logits."""
        return max(self.input_tokens - self.prefix_tokens, 1)

    @property
    def spread(self) -> float:
        return 0.0 if self.equal_lengths else self.length_spread

    @property
    def longest_tokens(self) -> int:
        """The context that every request fits in, rounded up as the benchmark rounds it."""
        if self.traffic:
            return max(map(int.__add__, self.traffic.input_tokens, self.traffic.output_tokens))
        varied = self.input_tokens - self.fixed_tokens, self.output_tokens
        return self.fixed_tokens + sum(ceil(tokens * (1 + self.spread)) for tokens in varied)

    @property
    def requests_per_s(self) -> float | None:
        """The rate at which requests are offered, which a closed loop does not have."""
        return self.rate or (self.traffic.requests_per_s if self.traffic else None)

    @property
    def requests(self) -> int:
        if self.traffic:
            return min(self.num_requests or MAX_REQUESTS, len(self.traffic))
        if self.num_requests:
            return self.num_requests
        if self.concurrency:
            usual = min(REQUESTS_PER_CLIENT * self.concurrency, _MOST_REQUESTS)
            return max(usual, self.concurrency)
        run_s = max(_SHORTEST_S, _S_PER_OUTPUT_TOKEN * self.output_tokens)
        return min(max(round(run_s * (self.rate or 0)), _FEWEST_REQUESTS), _MOST_REQUESTS)

    def within(self, context_tokens: int) -> "Load":
        """This load, with its lengths spread no further than fits a context.

        A trace keeps its requests, and its means become those of the ones that fit.
        """
        if self.traffic and self.longest_tokens > context_tokens:
            lengths = zip(self.traffic.input_tokens, self.traffic.output_tokens, strict=True)
            served = [pair for pair in lengths if sum(pair) <= context_tokens] or [(1, 1)]
            inputs, outputs = (
                round(sum(column) / len(served)) for column in zip(*served, strict=True)
            )
            return replace(self, input_tokens=inputs, output_tokens=outputs)
        load = self
        while not load.traffic and load.spread and load.longest_tokens > context_tokens:
            load = replace(load, length_spread=max(round(load.length_spread - 0.01, 2), 0))
        return load

    def tokens_per_step(self, draft_tokens: int) -> float:
        """What one sequence gains from a step: its own token, and the drafts that are kept."""
        gained = 1.0
        for _ in range(draft_tokens):
            gained = 1.0 + self.acceptance * gained
        return gained


class Targets(Struct, frozen=True):
    """The most time for each output token, and to the first token. None sets no target."""

    tpot_ms: float | None = None
    ttft_ms: float | None = None
    percentile: float | None = None  # The targets are for this percentile, or else for the mean.

    def __post_init__(self) -> None:
        check_positive("--tpot-ms", self.tpot_ms)
        check_positive("--ttft-ms", self.ttft_ms)
        if self.percentile is not None and not 1 <= self.percentile < 100:
            fix = "give a percentile from 1 to below 100, such as 95 or 99.9"
            raise MetError(f"is {self.percentile:g}", field="--percentile", fix=fix)

    def __bool__(self) -> bool:
        return self.tpot_ms is not None or self.ttft_ms is not None

    def overshoot(self, tpot_ms: float | None, ttft_ms: float | None) -> float:
        """The worse of two times, as a multiple of its target."""
        pairs = ((tpot_ms, self.tpot_ms), (ttft_ms, self.ttft_ms))
        return max(((time or 0) / target for time, target in pairs if target), default=0.0)
