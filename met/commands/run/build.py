"""`met circuit run`: execute a checkpoint's circuit on numbers, as its plan says."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
from msgspec import Struct

from met.checkpoint.hub import open_repository
from met.checkpoint.model import Model
from met.checkpoint.source import Source, open_folder
from met.circuit.build import build_circuit
from met.commands.run.formats import Formats, Prepared, Products, prepare
from met.engines.settings import Settings
from met.errors import MetError
from met.executor import memory as run_memory
from met.executor.checks import Anomaly
from met.executor.compare import Change, Trace, compare, trace
from met.executor.diagnostics import CudaDiagnostics, ReadbackPlan
from met.executor.protocol import (
    Executor,
    Fault,
    FaultStage,
    Snapshot,
    device_profile,
    find_executor,
)
from met.executor.runner import Generation, Runner, generate, refuse_unsupported
from met.executor.tensors import TensorFiles, weight_files
from met.executor.tokens import Tokeniser, open_tokeniser, stop_tokens
from met.executor.weights import Weights, refuse_unreadable
from met.files import atomic_writer
from met.workspace import ShowProgress, Workspace


class RunRequest(Struct, frozen=True, kw_only=True):
    checkpoint: str
    device: str
    prompt: str | tuple[int, ...]  # text, or token ids
    max_new_tokens: int
    formats: Formats
    logits: Path | None  # where to save a row of logits for each prompt token
    chat: bool
    ignore_eos: bool
    engine: str
    executor: str
    revision: str | None
    fault: Fault | None


class RunDocument(Struct, frozen=True):
    checkpoint: str
    device: str
    engine: str
    executor: str
    prompt_tokens: list[int]
    tokens: list[int]
    text: str | None  # None without a tokeniser
    stop: str
    products: tuple[Products, ...]
    counters: Snapshot
    planned_flops: int
    findings: tuple[Anomaly, ...]
    diagnostics: ReadbackPlan
    cuda_calls: list[str] | None
    change: Change | None  # these three are None unless a format was changed
    reference_tokens: list[int] | None
    reference_text: str | None
    notes: tuple[str, ...]


def run_circuit(workspace: Workspace, request: RunRequest) -> RunDocument:
    device, show = workspace.registry.device(request.device), workspace.show
    make_executor = find_executor(request.executor)
    model = workspace.model(request.checkpoint, Settings(), request.revision)
    stored, executor = build_circuit(model), make_executor(device_profile(device, request.fault))
    plan_for = partial(prepare, workspace, model, device, request.engine)

    # Whatever can be refused from the config alone is refused before any download.
    refuse_unsupported(stored, executor)
    refuse_unreadable(stored)
    smallest = plan_for(request.formats, 1).program.circuit
    run_memory.refuse_too_large(smallest, device, run_memory.host_bytes(stored, 1, 1, 1))
    source = _open_source(request, model)
    files, tokeniser = weight_files(source), open_tokeniser(source)
    prompt = _prompt(request, model, source, tokeniser)
    prepared = plan_for(request.formats, len(prompt))
    needed_bytes = _host_bytes(request, prepared, len(prompt))
    run_memory.refuse_too_large(prepared.program.circuit, device, needed_bytes)

    stops = [] if request.ignore_eos else stop_tokens(source)
    passes = _Passes(request, Weights(TensorFiles(source, files), stored), prompt, stops, show)
    reference = None
    if request.formats:  # This goes first, so that one copy of the weights is held at a time.
        unchanged = plan_for(Formats(), len(prompt))
        reference = passes.reference(unchanged, make_executor(device_profile(device)))
    runner = passes.load(prepared, executor)
    generation = passes.generate(runner, every_logit=bool(request.logits))
    diagnosis, counters = executor.diagnose(), executor.snapshot()
    planned_flops = runner.planned_flops
    change = None
    if reference:
        with show("Comparing") as progress:
            change = compare(runner, reference, progress)

    def text_of(tokens: list[int]) -> str | None:
        return tokeniser.continuation(prompt, tokens) if tokeniser else None

    unchanged_tokens = reference.tokens[len(prompt) :] if reference else None
    on_cuda = workspace.registry.class_of(device).vendor == "nvidia"
    notes = [*prepared.program.circuit.model.notes, *prepared.notes]
    if reference and model.stored:
        notes.append("The change is against this checkpoint, which is itself quantised.")
    if request.logits:
        with atomic_writer(request.logits) as stream:
            np.save(stream, np.ascontiguousarray(generation.prompt_logits), allow_pickle=False)
    return RunDocument(
        checkpoint=model.checkpoint,
        device=device.id,
        engine=workspace.catalogs.of(request.engine, model, device).engine,
        executor=request.executor,
        prompt_tokens=prompt,
        tokens=generation.tokens,
        text=text_of(generation.tokens),
        stop=generation.stop,
        products=prepared.products,
        counters=counters,
        planned_flops=planned_flops,
        findings=diagnosis.findings,
        diagnostics=diagnosis.plan,
        cuda_calls=CudaDiagnostics.calls(diagnosis.plan) if on_cuda else None,
        change=change,
        reference_tokens=unchanged_tokens,
        reference_text=None if unchanged_tokens is None else text_of(unchanged_tokens),
        notes=tuple(notes),
    )


def parse_fault(text: str) -> Fault:
    stages = get_args(FaultStage)
    match = re.fullmatch(f"({'|'.join(stages)})(?::([0-9]{{1,9}}))?", text.strip().lower())
    if not match:
        fix = f"give one of {', '.join(stages)}, then :N to let N succeed first"
        raise MetError(f"{text[:40]!r} is not a fault", field="--fault", fix=fix)
    stage: Any = match[1]
    return Fault(stage, int(match[2] or 0))


class _Passes(Struct, frozen=True):
    """The steps that the run and its unchanged reference have in common."""

    request: RunRequest
    weights: Weights
    prompt: list[int]
    stops: list[int]
    show: ShowProgress

    def load(self, prepared: Prepared, executor: Executor) -> Runner:
        formats = prepared.formats
        load = partial(
            self.weights.load, round_to=formats.weight_float, stored_inputs=not formats.activations
        )
        with self.show("Loading weights") as progress:
            return Runner(prepared.program, executor, load, progress)

    def generate(self, runner: Runner, *, every_logit: bool = False) -> Generation:
        count, stops = self.request.max_new_tokens, self.stops
        with self.show("Generating") as progress:
            return generate(
                runner, self.prompt, count, progress, stop_tokens=stops, every_logit=every_logit
            )

    def reference(self, unchanged: Prepared, executor: Executor) -> Trace:
        runner = self.load(unchanged, executor)
        tokens = self.prompt + self.generate(runner).tokens
        with self.show("Tracing the reference") as progress:
            return trace(runner, tokens, progress)


def _open_source(request: RunRequest, model: Model) -> Source:
    path = Path(os.path.expanduser(request.checkpoint))  # noqa: PTH111 (as `load_model` does)
    if os.path.exists(path):  # noqa: PTH110
        return open_folder(path if path.is_dir() else path.parent)
    return open_repository(model.checkpoint, request.revision)


def _prompt(
    request: RunRequest, model: Model, source: Source, tokeniser: Tokeniser | None
) -> list[int]:
    if not isinstance(request.prompt, str):
        flag, tokens = "--prompt-tokens", list(request.prompt)
    elif tokeniser:
        flag, tokens = "--prompt", tokeniser.encode(request.prompt, chat=request.chat)
    else:
        fix = "add the checkpoint's tokenizer.json, or give ids with --prompt-tokens"
        raise MetError("holds no tokenizer.json", file=source.label(), fix=fix)
    if not tokens:
        raise MetError("has no tokens", field=flag, fix="give at least one")
    if outside := [token for token in tokens if not 0 <= token < model.vocab]:
        cause = f"has token {outside[0]}, outside the vocabulary of {model.vocab:,}"
        raise MetError(cause, field=flag, fix="use the tokeniser that belongs to these weights")
    if len(tokens) + request.max_new_tokens > model.max_tokens:
        cause = (
            f"has {len(tokens):,} tokens, and with {request.max_new_tokens:,} new ones "
            f"passes the model's context of {model.max_tokens:,}"
        )
        raise MetError(cause, field=flag, fix="shorten it, or lower --max-new-tokens")
    return tokens


def _host_bytes(request: RunRequest, prepared: Prepared, prompt_tokens: int) -> int:
    circuit, tokens = prepared.program.circuit, prompt_tokens + request.max_new_tokens
    logit_rows = prompt_tokens if request.logits else 1
    if not request.formats:
        return run_memory.host_bytes(circuit, tokens, prompt_tokens, logit_rows)
    traced_bytes = 4 * tokens * circuit.model.depth * circuit.model.hidden
    return run_memory.host_bytes(circuit, tokens, tokens, logit_rows + tokens) + traced_bytes
