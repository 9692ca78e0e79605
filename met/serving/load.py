"""What clients ask of a server."""

from msgspec import Struct

from met.cost.conformal import DEFAULT_ALPHA, check_alpha
from met.engines.settings import MAX_TOKENS, check_range
from met.errors import MetError

MAX_CONCURRENCY = 1 << 20
# A benchmark starts every client at once, and each then sends this many requests in turn.
REQUESTS_PER_CLIENT = 10


class Load(Struct, frozen=True):
    """Clients that each send a new request when their last one ends. Lengths are means."""

    input_tokens: int  # This includes the cached prefix.
    output_tokens: int
    concurrency: int = 1  # This counts the clients of the whole server.
    prefix_tokens: int = 0
    acceptance: float = 0.0  # A draft is kept with this chance, if those before it were.
    alpha: float = DEFAULT_ALPHA
    equal_lengths: bool = False  # Requests then end together, and prompts arrive in waves.

    def __post_init__(self) -> None:
        check_range("--input-tokens", self.input_tokens, 1, MAX_TOKENS // 2)
        check_range("--output-tokens", self.output_tokens, 1, MAX_TOKENS // 2)
        check_range("--concurrency", self.concurrency, 1, MAX_CONCURRENCY)
        check_range("--acceptance", self.acceptance, 0, 1)
        check_alpha(self.alpha)
        if not 0 <= self.prefix_tokens <= self.input_tokens:
            raise MetError(
                f"is {self.prefix_tokens:,}, and the whole prompt is {self.input_tokens:,} tokens",
                field="--prefix-tokens",
                fix="count the prefix in --input-tokens too",
            )

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def prefill_tokens(self) -> int:
        """A prompt's last token is always computed, for its logits."""
        return max(self.input_tokens - self.prefix_tokens, 1)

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

    def overshoot(self, tpot_ms: float | None, ttft_ms: float | None) -> float:
        """The worse of two times, as a multiple of its target."""
        pairs = ((tpot_ms, self.tpot_ms), (ttft_ms, self.ttft_ms))
        return max(((time or 0) / target for time, target in pairs if target), default=0.0)
