"""`met circuit run`: execute a checkpoint's circuit on numbers, as its plan says."""

import re
from pathlib import Path
from typing import Any, get_args

import numpy as np
from msgspec import Struct

from met.commands.run.checkpoint import Checkpoint
from met.commands.run.formats import Formats, Prepared, Products
from met.errors import MetError
from met.executor import memory as run_memory
from met.executor.checks import Anomaly
from met.executor.compare import HEAD_ROWS, LayerEffect, figure, score
from met.executor.diagnostics import CudaDiagnostics, ReadbackPlan
from met.executor.protocol import (
    Fault,
    FaultStage,
    Snapshot,
    device_profile,
)
from met.executor.quantise import Array
from met.executor.runner import Generation, Runner, generate
from met.executor.tokens import stop_tokens
from met.files import atomic_writer

_WORST_LAYERS = 5


class RunRequest(Struct, frozen=True, kw_only=True):
    prompt: str | tuple[int, ...]  # This is text, or token ids.
    max_new_tokens: int
    formats: Formats
    logits: Path | None  # A row of logits for each prompt token is saved here.
    chat: bool
    ignore_eos: bool
    executor: str
    fault: Fault | None


class Change(Struct, frozen=True):
    positions: int
    kl_divergence: float | None  # The mean in nats, or None where the logits are not finite.
    max_kl_divergence: float | None
    top1_agreement: float
    worst_layers: tuple[LayerEffect, ...]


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
    change: Change | None  # These three are None unless a format was changed.
    reference_tokens: list[int] | None
    reference_text: str | None
    notes: tuple[str, ...]


def run_circuit(checkpoint: Checkpoint, request: RunRequest) -> RunDocument:
    device, model, formats = checkpoint.device, checkpoint.model, request.formats
    smallest = checkpoint.prepare(formats, 1).program.circuit
    run_memory.refuse_too_large(smallest, device, run_memory.host_bytes(checkpoint.stored, 1, 1, 1))
    tokeniser, prompt = checkpoint.tokeniser, _prompt(checkpoint, request)
    prepared = checkpoint.prepare(formats, len(prompt))
    needed_bytes = _host_bytes(request, prepared, len(prompt))
    run_memory.refuse_too_large(prepared.program.circuit, device, needed_bytes)
    stops, show = (
        [] if request.ignore_eos else stop_tokens(checkpoint.source),
        checkpoint.workspace.show,
    )

    def run(
        prepared: Prepared, fault: Fault | None, every_logit: bool
    ) -> tuple[Runner, Generation]:
        executor = checkpoint.make_executor(device_profile(device, fault))
        with show("Loading weights") as progress:
            runner = Runner(
                prepared.program, executor, checkpoint.loader(prepared.formats), progress
            )
        with show("Generating") as progress:
            count = request.max_new_tokens
            return runner, generate(
                runner, prompt, count, progress, stop_tokens=stops, every_logit=every_logit
            )

    def logits_of(runner: Runner, tokens: list[int]) -> Array:
        runner.start(len(tokens))
        with show("Comparing") as progress:
            return runner.forward(tokens, every_logit=True, progress=progress)

    unchanged_tokens = change = None
    if formats:  # This goes first, so that one copy of the weights is held at a time.
        runner, generation = run(checkpoint.prepare(Formats(), len(prompt)), None, False)
        unchanged_tokens, seen = generation.tokens, prompt + generation.tokens
        reference = logits_of(runner, seen)
        del runner
    runner, generation = run(prepared, request.fault, bool(request.logits))
    diagnosis, counters = runner.executor.diagnose(), runner.executor.snapshot()
    planned_flops = runner.planned_flops
    if formats:
        scores = score(reference, logits_of(runner, seen))
        _, effects = checkpoint.compare([prepared], [seen], min(len(seen), HEAD_ROWS), exact=False)
        change = Change(
            positions=len(seen),
            kl_divergence=figure(scores.divergences.mean()),
            max_kl_divergence=figure(scores.divergences.max()),
            top1_agreement=round(float(scores.agrees.mean()), 4),
            worst_layers=tuple(effects[:_WORST_LAYERS]),
        )

    def text_of(tokens: list[int]) -> str | None:
        return tokeniser.continuation(prompt, tokens) if tokeniser else None

    on_cuda = checkpoint.workspace.registry.class_of(device).vendor == "nvidia"
    notes = [*prepared.program.circuit.model.notes, *prepared.notes]
    if formats and model.stored:
        notes.append("The change is against this checkpoint, which is itself quantised.")
    if request.logits:
        with atomic_writer(request.logits) as stream:
            np.save(stream, np.ascontiguousarray(generation.prompt_logits), allow_pickle=False)
    return RunDocument(
        checkpoint=model.checkpoint,
        device=device.id,
        engine=checkpoint.engine,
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


def _prompt(checkpoint: Checkpoint, request: RunRequest) -> list[int]:
    model, flag = (
        checkpoint.model,
        "--prompt" if isinstance(request.prompt, str) else "--prompt-tokens",
    )
    tokens = checkpoint.tokens(request.prompt, flag, chat=request.chat)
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
