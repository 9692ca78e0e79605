"""A model's context length, as vLLM's config/model.py derives it."""

from met.checkpoint.fields import Fields

MAX_TOKENS = 1 << 31
ROPE = ("rope_parameters", "rope_scaling")
_ORIGINAL = "original_max_position_embeddings"
_LIMITS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_sequence_length")
_ALREADY_STRETCHED = ("su", "longrope", "llama3")


def max_tokens(c: Fields) -> int:
    """The longest context that vLLM takes: most RoPE scalings stretch the stated one."""
    tokens, factor = _stated_tokens(c), 1.0
    if c.text("model_type").startswith("gemma3"):
        return tokens
    for table in _rope_tables(c):
        if _kind(table) not in _ALREADY_STRETCHED:
            factor = table.number("factor", factor)
        if _kind(table) == "yarn":
            tokens = table.count(_ORIGINAL, most=MAX_TOKENS) or tokens
    return min(max(int(tokens * factor), 1), MAX_TOKENS)


def unstretched_tokens(c: Fields) -> int:
    """Under LongRoPE, the context that keeps to the short factors; else 0."""
    stretches = any(_kind(table) in ("su", "longrope") for table in _rope_tables(c))
    return c.count(_ORIGINAL, most=MAX_TOKENS) if stretches else 0


def _stated_tokens(c: Fields) -> int:
    # Tokenizers write 1e30 here for "no limit", and some configs copy it.
    overall = c.raw("model_max_length")
    stated = [c.size(key, most=MAX_TOKENS) for key in _LIMITS if c.has(key)]
    if isinstance(overall, int | float) and 1 <= overall <= MAX_TOKENS:
        return int(overall)
    return min(stated) if stated else c.size(_LIMITS[0], 2048, MAX_TOKENS)


def _rope_tables(c: Fields) -> list[Fields]:
    """The one table, or one for each kind of layer."""
    table = c.child(ROPE)
    nested = [table.child(key) for key, value in table.table.items() if isinstance(value, dict)]
    return nested or [table]


def _kind(table: Fields) -> str:
    return table.text(("rope_type", "type"))
