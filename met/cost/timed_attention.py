"""Restate any attention call as calls of the shapes that the tables time."""

from math import isqrt

from msgspec.structs import replace

from met.cost.kernel_call import KernelCall
from met.cost.physics import attended_pairs


def timed_equivalents(call: KernelCall) -> list[KernelCall]:
    """Attention as the tables time it; the slowest of these calls stands for `call`.

    They time whole prompts and single tokens. Several tokens after a cached prefix cost at least
    a prompt with as many query and key pairs, and at least one pass over the cache.
    """
    new, total = call.query_tokens, max(call.kv_tokens, call.query_tokens)
    is_mla = call.table == "mla"
    prefill = call.table == "attention_prefill" or (is_mla and call.phase == "prefill")
    if new < 1 or (new == 1 and not prefill):
        return [call if call.kv_tokens == total else replace(call, kv_tokens=total * (new > 0))]
    if is_mla and not prefill:
        # Absorbed queries of several tokens share one pass over the latent cache.
        return [replace(call, kv_tokens=total)]
    window = 0 if is_mla else call.window
    pairs = int(attended_pairs(total, window) - attended_pairs(total - new, window))
    length = (isqrt(8 * pairs + 1) - 1) // 2
    if window and length > window:
        length = (pairs + window * (window - 1) // 2) // window
    prompt = replace(
        call,
        table="mla" if is_mla else "attention_prefill",
        query_tokens=length,
        kv_tokens=length,
    )
    if total == new and prefill:
        return [prompt]
    token = replace(
        call,
        table="mla" if is_mla else "attention_decode",
        phase="decode",
        format="bf16",
        query_tokens=1,
        kv_tokens=total,
    )
    return [prompt, token] if prefill else [token, prompt]
