"""The Python API. Each function returns a frozen record whose fields are its command's JSON keys.

Bad input raises `MetError`. `tree` is a team's `kernels` folder; by default, the nearest upward.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, Unpack

from msgspec import Struct

from met.commands.check.document import DeploymentsDocument
from met.commands.diagnose.document import DiagnoseDocument
from met.commands.estimate.build import Question, estimate_model
from met.commands.estimate.document import EstimateDocument, SweepDocument
from met.commands.estimate.loads import LoadFlags
from met.commands.plan.build import StepChoice, plan_model
from met.commands.plan.document import PlanDocument
from met.commands.search.build import Scope, Search
from met.commands.search.document import SearchDocument
from met.cost.conformal import DEFAULT_ALPHA
from met.engines.settings import Settings
from met.errors import MetError
from met.files import convert
from met.formats import Mode
from met.render.text import record_json
from met.serving.load import Router, Targets
from met.tree import find_tree
from met.workspace import Subject, Workspace

T = TypeVar("T")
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
    draft_tokens: int
    draft_method: str | None
    draft_model: str | None
    dcp: int
    dtype: str
    quantization: str | None
    hf_overrides: str | None
    allow_long_max_model_len: bool
    trust_remote_code: bool | None
    runner: str
    convert: str
    kv_cache_memory_bytes: int | None
    num_gpu_blocks_override: int | None
    block_size: int | None
    enable_prefix_caching: bool | None
    enable_chunked_prefill: bool | None
    async_scheduling: bool | None
    disable_sliding_window: bool
    disable_hybrid_kv_cache_manager: bool | None
    mamba_cache_mode: str | None
    mamba_ssm_cache_dtype: str
    enable_lora: bool
    max_loras: int | None
    max_lora_rank: int | None
    language_model_only: bool
    limit_mm_per_prompt: str | None
    mm_encoder_tp_mode: str
    skip_mm_profiling: bool
    max_cudagraph_capture_size: int | None
    cudagraph_mode: str | None
    performance_mode: str
    aiter: bool | None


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
    with _blamed_on("met.plan"):
        subject = _subject(checkpoint, revision, tree, server)
        shown = _read(StepChoice, mode=mode, rows=rows, context_tokens=context)
        return plan_model(subject, _read(_Source, device=device).device, shown).document


def estimate(
    checkpoint: Location,
    device: str,
    *,
    traffic: Location | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    concurrency: int | None = None,
    rate: float | None = None,
    burstiness: float | None = None,
    speedup: float | None = None,
    num_requests: int | None = None,
    prefix_tokens: int = 0,
    prefix_groups: int = 1,
    images: int | None = None,
    image_size: str | None = None,
    acceptance: float | None = None,
    equal_lengths: bool = False,
    seed: int = 0,
    alpha: float = DEFAULT_ALPHA,
    tpot_ms: float | None = None,
    ttft_ms: float | None = None,
    percentile: float | None = None,
    replicas: int = 1,
    router: Router = "round-robin",
    prefill: str | None = None,
    decode: str | None = None,
    revision: str | None = None,
    tree: Location | None = None,
    **server: Unpack[ServerFlags],
) -> EstimateDocument:
    """Simulate requests, for latency with its percentiles and upper bounds, and capacity.

    Give `traffic`, or lengths with a `rate` or a `concurrency`. `draft_tokens` and `acceptance` go
    together, and so do `prefill` and `decode`, each written as in "workers=2,tp=4".

    >>> load = {"input_tokens": 1024, "output_tokens": 256, "concurrency": 8}
    >>> estimate("Qwen/Qwen3-8B", "h100-sxm", **load, tpot_ms=50).meets_targets
    True
    """
    arguments = locals()
    with _blamed_on("met.estimate"):
        subject = _subject(checkpoint, revision, tree, server)
        load = _read(LoadFlags, **_load_keywords(arguments))
        targets = _read(Targets, tpot_ms=tpot_ms, ttft_ms=ttft_ms, percentile=percentile)
        question = _read(Question, flags=load, targets=targets, prefill=prefill, decode=decode)
        found = estimate_model(subject, _read(_Source, device=device).device, question).document
    assert not isinstance(found, SweepDocument)  # One load gives one point.
    return found


def search(
    checkpoint: Location,
    *,
    traffic: Location | None = None,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    concurrency: int | None = None,
    rate: float | None = None,
    burstiness: float | None = None,
    speedup: float | None = None,
    num_requests: int | None = None,
    prefix_tokens: int = 0,
    prefix_groups: int = 1,
    images: int | None = None,
    image_size: str | None = None,
    equal_lengths: bool = False,
    router: Router = "round-robin",
    seed: int = 0,
    tpot_ms: float | None = None,
    ttft_ms: float | None = None,
    percentile: float | None = None,
    engines: Sequence[str] = (),
    pools: bool = True,
    devices: Sequence[str] = (),
    max_gpus: int = 8,
    prices: Mapping[str, float] | None = None,
    requests_per_s: float | None = None,
    acceptance: float | None = None,
    alpha: float = DEFAULT_ALPHA,
    top: int | None = None,
    revision: str | None = None,
    tree: Location | None = None,
    **server: Unpack[ServerFlags],
) -> SearchDocument:
    """The fleets that meet the targets, best first. A server flag that is given is fixed.

    `prices` are for one GPU and hour, by device, and rank the candidates by cost.

    >>> load = {"input_tokens": 1024, "output_tokens": 256}
    >>> search("Qwen/Qwen3-8B", **load, tpot_ms=30, devices=["h100-sxm"]).candidates[0].at_risk
    False
    """
    arguments = locals()
    with _blamed_on("met.search"):
        subject = _subject(checkpoint, revision, tree, server)
        load = _read(LoadFlags, **_load_keywords(arguments))
        scope = _read(
            Scope,
            devices=[devices] if isinstance(devices, str) else devices or (),
            max_gpus=max_gpus,
            prices=prices or {},
            requests_per_s=requests_per_s,
            top=top,
            engines=[engines] if isinstance(engines, str) else engines,
            pools=pools,
        )
        targets = _read(Targets, tpot_ms=tpot_ms, ttft_ms=ttft_ms, percentile=percentile)
        return Search(subject, load, targets, scope).run()


def check(
    *paths: Location,
    command: str | None = None,
    device: str | None = None,
    engine: str | None = None,
    env: Mapping[str, str] | None = None,
    checkpoints: Location | None = None,
    tree: Location | None = None,
) -> DeploymentsDocument:
    """Whether the servers in deployment files, folders or a launch line will start.

    >>> check(command="vllm serve Qwen/Qwen3-8B -tp 3", device="h100-sxm").verdict
    'no'
    """
    from met.commands.check.build import CheckRequest, check_request

    with _blamed_on("met.check"):
        named = {"command": command, "device": device, "engine": engine, "env": env or {}}
        request = _read(CheckRequest, paths=[_built_in(path) for path in paths], **named)
        source = _read(_Source, tree=tree, checkpoints=checkpoints)
        return check_request(request, _workspace(source))


def diagnose(
    file: Location,
    device: str | None = None,
    *,
    checkpoints: Location | None = None,
    from_command: str | None = None,
    tree: Location | None = None,
) -> DiagnoseDocument:
    """Why a server's log ends as it does, or how a benchmark's result differs from the estimate."""
    from met.commands.diagnose.command import diagnose_file

    with _blamed_on("met.diagnose"):
        named = {"file": file, "device": device or "", "command": from_command}
        source = _read(_Source, **named, tree=tree, checkpoints=checkpoints)
        return diagnose_file(_workspace(source), Path(source.file), source.device, source.command)


def to_dict(record: Struct) -> dict[str, Any]:
    """What the command's `--format json` gives, parsed. A part of a record gives that part.

    >>> to_dict(plan("Qwen/Qwen3-8B", "h100-sxm"))["memory"]["fits"]
    True
    """
    whole = (
        PlanDocument | EstimateDocument | SearchDocument | DeploymentsDocument | DiagnoseDocument
    )
    parsed: dict[str, Any] = json.loads(record_json(record))
    if not isinstance(record, whole):
        del parsed["schema"]
    return parsed


class _Source(Struct, frozen=True):
    checkpoint: str = ""
    revision: str | None = None
    tree: str | None = None
    device: str = ""
    checkpoints: str | None = None
    file: str = ""
    command: str | None = None


def _workspace(source: _Source) -> Workspace:
    found = find_tree(None if source.tree is None else Path(source.tree), Path.cwd())
    folder = None if source.checkpoints is None else Path(source.checkpoints)
    return Workspace(found, checkpoints=folder)


def _subject(
    checkpoint: Location, revision: str | None, tree: Location | None, server: ServerFlags
) -> Subject:
    source = _read(_Source, checkpoint=checkpoint, revision=revision, tree=tree)
    settings = _read(Settings, **server, sources=[(name, "a keyword") for name in server])
    return Subject(_workspace(source), source.checkpoint, settings, source.revision)


@contextmanager
def _blamed_on(function: str) -> Iterator[None]:
    """An error about an argument names the function and the keyword, and not a flag."""
    try:
        yield
    except MetError as error:
        if error.file or not error.field:
            raise
        keyword = error.field.removeprefix("--").replace("-", "_")
        raise error.at(file=function, field=keyword) from None


def _load_keywords(arguments: Mapping[str, object]) -> dict[str, object]:
    return {name: arguments[name] for name in LoadFlags.__struct_fields__ if name in arguments}


def _read(record: type[T], /, **arguments: object) -> T:
    """Check a function's arguments against a record's types."""
    return convert(_built_in(arguments), record, "")


def _built_in(value: object) -> object:
    """Paths and NumPy's numbers as Python's own types."""
    if isinstance(value, Mapping):
        return {key: _built_in(item) for key, item in value.items()}
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return fspath(value) if isinstance(value, PathLike) else value
