"""The tokens that one forward pass handles."""

from msgspec import Struct


class Batch(Struct, frozen=True):
    """Sequences of one shape. `context_tokens` includes the new tokens."""

    sequences: int
    new_tokens: int
    context_tokens: int

    def pairs(self, reach_tokens: int = 0, chunk_tokens: int = 0) -> int:
        """Count causal attention's query-key pairs, within a window or a chunk if given."""

        def up_to(tokens: int) -> int:
            if chunk_tokens:
                whole, rest = divmod(tokens, chunk_tokens)
                return whole * _triangle(chunk_tokens) + _triangle(rest)
            ramp = min(tokens, reach_tokens or tokens)
            return _triangle(ramp) + (tokens - ramp) * ramp

        cached = self.context_tokens - self.new_tokens
        return self.sequences * (up_to(self.context_tokens) - up_to(cached))

    def keys(self, reach_tokens: int = 0, chunk_tokens: int = 0) -> int:
        """Count the cached and new tokens that one of these sequences reads."""
        cached = self.context_tokens - self.new_tokens
        if chunk_tokens:
            return cached % chunk_tokens + self.new_tokens
        return min(cached, reach_tokens - 1 if reach_tokens else cached) + self.new_tokens


class Step(Struct, frozen=True):
    """One data-parallel rank's work in one pass; decoding and prefill batches may mix."""

    batches: tuple[Batch, ...]
    every_logit: bool = False  # else the head runs on each sequence's last token alone

    @property
    def rows(self) -> int:
        return sum([batch.sequences * batch.new_tokens for batch in self.batches])

    @property
    def sequences(self) -> int:
        return sum([batch.sequences for batch in self.batches])


def _triangle(side: int) -> int:
    return side * (side + 1) // 2
