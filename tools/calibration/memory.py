"""Fit the engine's overhead to the logs in which it is the only unknown."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from met.planner.overhead import demand_of
from met.tree import Tree
from met.workspace import Workspace
from tools.field_cases import field_cases

GIB = 2**30
_FIRST_TO_SUBTRACT_GRAPHS = (0, 21)
_NAMES = ("base_gib", "link_gib", "per_logit_byte", "per_live_byte")


@dataclass(frozen=True)
class Log:
    id: str
    checkpoint: str
    features: tuple[float, ...]  # in the order of `_NAMES`
    unexplained_gib: float


def logs() -> list[Log]:
    """Memory shared with a CPU, and data-parallel buffers, are other unknowns."""
    workspace, found = Workspace(Tree()), []
    for case in field_cases().values():
        facts = case.facts
        if not (case.recent and "kv_gib" in facts):
            continue
        deployment = case.deploy(workspace)
        device, limits = deployment.device, deployment.memory.limits
        if device.shared_memory or deployment.settings.dp > 1:
            continue
        demand = demand_of(
            deployment.circuit, device, limits.max_num_batched_tokens, limits.max_num_seqs
        )
        graphs = deployment.memory.fullest.graph_bytes * (case.version >= _FIRST_TO_SUBTRACT_GRAPHS)
        left = (limits.utilization * device.memory_bytes - demand.workspace_bytes - graphs) / GIB
        features = (1.0, float(demand.linked), demand.logit_bytes / GIB, demand.live_bytes / GIB)
        unexplained = left - facts["weights_gib"] - facts["kv_gib"]
        found.append(Log(case.id, facts["checkpoint"], features, unexplained))
    return found


def fit(rows: list[Log]) -> np.ndarray:
    return nnls(
        np.array([row.features for row in rows]), np.array([row.unexplained_gib for row in rows])
    )[0]


def left_out_errors_gib(rows: list[Log]) -> dict[str, float]:
    """Each log's overhead, predicted by a fit that saw no log of its model, less the real one."""
    return {
        row.id: float(
            fit([other for other in rows if other.checkpoint != row.checkpoint]) @ row.features
            - row.unexplained_gib
        )
        for row in rows
    }


def refit() -> dict[str, str]:
    rows = logs()
    values = dict(zip(_NAMES, fit(rows), strict=True))
    values["worst_error_gib"] = max(map(abs, left_out_errors_gib(rows).values()))
    header = "# Fitted by `make calibration` to published vLLM start-up logs.\nschema = 1\n"
    return {
        "memory.toml": header + "".join(f"{key} = {value:.2f}\n" for key, value in values.items())
    }
