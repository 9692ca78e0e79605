"""The Python API. Each function returns a frozen record whose fields are its command's JSON keys.

Bad input raises `MetError`. `tree` is a team's `kernels` folder; by default, the nearest upward.
"""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Literal, TypedDict, Unpack

from met.cost.conformal import DEFAULT_ALPHA
from met.files import convert
from met.formats import Mode
from met.planner.settings import Settings
from met.report.estimate_document import EstimateDocument, SweepDocument, Targets
from met.report.plan_document import PlanDocument
from met.report.search import SearchDocument
from met.serving.load import Load
from met.serving.search import Goal
from met.tree.tree import find_tree
from met.workflows.estimate import estimate_model
from met.workflows.plan import Shown, plan_model
from met.workflows.search import Scope, search_model
from met.workflows.workspace import Workspace

Location = str | PathLike[str]


class ServerFlags(TypedDict, total=False):
    """The server's flags on the command line, with underscores."""

    engine: str
    precision: Literal["declared", "recipe"]
    weights: str | None
    tp: int
    pp: int
    dp: int
    expert_parallel: bool
    kv_dtype: str
    gpu_memory_utilization: float | None
    max_model_len: int | None
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    offload_gib: float
    linear_backend: str | None
    moe_backend: str | None
    attention_backend: str | None
    enforce_eager: bool


def plan(
    checkpoint: Location,
    device: str,
    *,
    mode: Mode | None = None,
    rows: int | None = None,
    context: int | None = None,
    revision: str | None = None,
    tree: Location | None = None,
    **server: Unpack[ServerFlags],
) -> PlanDocument:
    """Which kernels run a checkpoint on a device, whether it fits, and the time of one step.

    >>> plan("Qwen/Qwen3-32B-FP8", "h100-sxm", tp=2).memory.fits
    True
    """
    workspace, settings = _workspace(tree), convert(server, Settings, "met.plan")
    shown = convert({"mode": mode, "rows": rows, "context_tokens": context}, Shown, "met.plan")
    gpu = workspace.registry.device(device)
    model = workspace.model(fspath(checkpoint), settings, revision)
    return plan_model(workspace, model, gpu, settings, shown).document


def estimate(
    checkpoint: Location,
    device: str,
    *,
    input_tokens: int,
    output_tokens: int,
    concurrency: int,
    prefix_tokens: int = 0,
    draft_tokens: int = 0,
    acceptance: float = 0.0,
    alpha: float = DEFAULT_ALPHA,
    tpot_ms: float | None = None,
    ttft_ms: float | None = None,
    revision: str | None = None,
    tree: Location | None = None,
    **server: Unpack[ServerFlags],
) -> EstimateDocument:
    """Mean time to the first token and for each later one, with upper bounds, and throughput.

    >>> load = {"input_tokens": 1024, "output_tokens": 256, "concurrency": 8}
    >>> estimate("Qwen/Qwen3-8B", "h100-sxm", **load, tpot_ms=50).meets_targets
    True
    """
    workspace, settings = _workspace(tree), convert(server, Settings, "met.estimate")
    load = Load(
        input_tokens, output_tokens, concurrency, prefix_tokens, draft_tokens, acceptance, alpha
    )
    gpu = workspace.registry.device(device)
    model = workspace.model(fspath(checkpoint), settings, revision)
    found = estimate_model(workspace, model, gpu, settings, [load], Targets(tpot_ms, ttft_ms))
    assert not isinstance(found, SweepDocument)  # one load gives one point
    return found


def search(
    checkpoint: Location,
    *,
    input_tokens: int,
    output_tokens: int,
    tpot_ms: float | None = None,
    ttft_ms: float | None = None,
    devices: Sequence[str] = (),
    max_gpus: int = 8,
    prices: Mapping[str, float] | None = None,
    requests_per_s: float | None = None,
    alpha: float = DEFAULT_ALPHA,
    top: int = 3,
    revision: str | None = None,
    tree: Location | None = None,
    **server: Unpack[ServerFlags],
) -> SearchDocument:
    """The deployments that meet the targets, best first. A server flag that is given is fixed.

    `prices` are for one GPU and hour, by device, and rank the candidates by cost.

    >>> load = {"input_tokens": 1024, "output_tokens": 256}
    >>> search("Qwen/Qwen3-8B", **load, tpot_ms=30, devices=["h100-sxm"]).candidates[0].at_risk
    False
    """
    workspace, settings = _workspace(tree), convert(server, Settings, "met.search")
    goal = Goal(Load(input_tokens, output_tokens, alpha=alpha), tpot_ms, ttft_ms)
    names = (devices,) if isinstance(devices, str) else tuple(devices)
    scope = Scope(names, max_gpus, prices or {}, requests_per_s, top, frozenset(server))
    return search_model(workspace, fspath(checkpoint), settings, goal, scope, revision)


def _workspace(tree: Location | None) -> Workspace:
    return Workspace(find_tree(None if tree is None else Path(tree), Path.cwd()))
