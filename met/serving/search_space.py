"""The settings that a search tries: layouts and caches first, and then the scheduler's limits."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from msgspec.structs import replace

from met.checkpoint.model import Model
from met.circuit.build import has_experts
from met.engines.settings import Settings
from met.hardware.device import Device
from met.planner.deployment import Deployment

AXES = ("tp", "pp", "dp", "expert_parallel", "kv_dtype")
MOST_STAGES = 8
_TOKEN_BUDGETS = (512, 2048, 8192, 16384)


def variants(
    model: Model, device: Device, base: Settings, fixed: frozenset[str], max_gpus: int
) -> Iterator[Settings]:
    """`base` in every layout worth trying, fewest GPUs first. Axes in `fixed` keep their value."""
    routed = has_experts(model)
    sizes = [1 << power for power in range(max_gpus.bit_length())]
    usual: dict[str, list[Any]] = {
        # Tensor parallelism leaves its node only where a node is one GPU, and then only in pairs.
        "tp": [size for size in sizes if size <= max(min(device.gpus_per_node, 8), 2)],
        "pp": [size for size in sizes if size <= MOST_STAGES],
        "dp": sizes if routed else [1],  # The ranks of a dense model are just replicas.
        "expert_parallel": [False, True] if routed else [False],
        "kv_dtype": ["auto"] if model.kv_format == "fp8" else ["auto", "fp8"],
    }
    choices = [[getattr(base, axis)] if axis in fixed else usual[axis] for axis in AXES]
    for values in sorted(product(*choices), key=lambda each: each[0] * each[1] * each[2]):
        tp, pp, dp, spread, _ = values
        unusual = (
            (dp > 1 and pp > 1 and not {"dp", "pp"} <= fixed)
            or (dp > 1 and routed and not spread and "expert_parallel" not in fixed)
            or (spread and tp * dp == 1 and "expert_parallel" not in fixed)
        )
        if tp * pp * dp <= max_gpus and not unusual:
            yield replace(base, **dict(zip(AXES, values, strict=True)))


def token_budgets(deployment: Deployment, running: int) -> list[int]:
    """Other values of `max_num_batched_tokens`. A step must hold a row for each running request."""
    own = deployment.memory.limits.max_num_batched_tokens
    return [budget for budget in _TOKEN_BUDGETS if budget != own and budget > 2 * running]


def batch_limits(deployment: Deployment, running: int) -> list[int]:
    """Other values of `max_num_seqs`, for ranks that each ran up to `running` requests.

    A limit that is near may hold a harder load back. A lower one makes a burst wait, to spare TPOT.
    """
    own = deployment.memory.limits.max_num_seqs
    higher, lower = [2 * own] if 2 * running > own else [], running * 3 // 4
    return [*higher, lower] if lower > 1 else higher
