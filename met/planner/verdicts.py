"""Why a deployment does not run or does not fit, in words."""

from collections.abc import Sequence

from met.planner.memory import MemoryFit
from met.planner.plan import Site


def no_kernel_words(site: Site) -> str:
    return f"It does not run: {site.choice.why}."


def no_room_words(memory: MemoryFit, remedies: Sequence[str]) -> str:
    cause = (
        f"one request of {memory.limits.max_model_len:,} tokens does not fit in the cache"
        if memory.fullest.cache_bytes > 0
        else "the weights and overhead leave no room for a cache"
    )
    ways = f" It fits with {', or '.join(remedies)}." if remedies else ""
    return f"It does not fit: {cause}.{ways}"
