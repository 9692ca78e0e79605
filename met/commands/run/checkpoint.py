"""Open a checkpoint to run it: its model, its tokeniser and its weights in any format."""

import os
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

from msgspec.structs import replace

from met.checkpoint.hub import open_repository
from met.checkpoint.source import Source, open_folder
from met.circuit.build import build_circuit
from met.commands.run.formats import Formats, Prepared, prepare
from met.errors import MetError
from met.executor.compare import LayerEffect, Scores, sweep
from met.executor.modelled import FastExecutor
from met.executor.protocol import Executor, Profile, device_profile
from met.executor.quantise import Array
from met.executor.runner import LoadWeight, Runner, refuse_unsupported
from met.executor.tensors import TensorFiles, weight_files
from met.executor.tokens import Tokeniser, open_tokeniser
from met.executor.weights import Weights, refuse_unreadable
from met.progress import silent
from met.workspace import Subject


class Checkpoint:
    """Nothing is downloaded until `source` is used, so the config alone can refuse a run."""

    def __init__(self, subject: Subject, device: str, make_executor: Callable[[Profile], Executor]):
        self.subject, self.workspace, self.make_executor = subject, subject.workspace, make_executor
        self.device = self.workspace.registry.device(device)
        self.model = self.workspace.model(subject.checkpoint, subject.settings, subject.revision)
        self.engine = subject.planner(device).catalog.engine
        self.stored = build_circuit(self.model)
        refuse_unsupported(self.stored, make_executor(device_profile(self.device)))
        refuse_unreadable(self.stored)

    @cached_property
    def source(self) -> Source:
        path = Path(os.path.expanduser(self.subject.checkpoint))  # noqa: PTH111 (as in `load_model`)
        if os.path.exists(path):  # noqa: PTH110
            return open_folder(path if path.is_dir() else path.parent)
        return open_repository(self.model.checkpoint, self.subject.revision)

    @cached_property
    def tokeniser(self) -> Tokeniser | None:
        weight_files(self.source)  # A checkpoint with no weights has a worse fault to report.
        return open_tokeniser(self.source)

    @cached_property
    def weights(self) -> Weights:
        return Weights(TensorFiles(self.source, weight_files(self.source)), self.stored)

    def tokens(self, given: str | tuple[int, ...], flag: str, *, chat: bool = False) -> list[int]:
        if not isinstance(given, str):
            tokens = list(given)
        elif self.tokeniser:
            tokens = self.tokeniser.encode(given, chat=chat)
        else:
            fix = "add the checkpoint's tokenizer.json, or give ids with --prompt-tokens"
            raise MetError("holds no tokenizer.json", file=self.source.label(), fix=fix)
        if not tokens:
            raise MetError("has no tokens", field=flag, fix="give at least one")
        if outside := [token for token in tokens if not 0 <= token < self.model.vocab]:
            cause = f"has token {outside[0]}, outside the vocabulary of {self.model.vocab:,}"
            raise MetError(cause, field=flag, fix="use the tokeniser that belongs to these weights")
        return tokens

    def prepare(self, formats: Formats, rows: int) -> Prepared:
        return prepare(self.workspace, self.model, self.device, self.engine, formats, rows)

    def loader(self, formats: Formats, *, fast: bool = False) -> LoadWeight:
        rounding, own_inputs = formats.weight_float, not formats.activations
        return partial(self.weights.load, round_to=rounding, stored_inputs=own_inputs, fast=fast)

    def compare(
        self, changed: list[Prepared], windows: list[list[int]], ranked_tokens: int, *, exact: bool
    ) -> tuple[list[Scores], list[LayerEffect]]:
        """Score the checkpoint as stored and then each change, and rank the first one's layers."""
        make_executor = self.make_executor if exact else FastExecutor

        def stage(prepared: Prepared, number: int) -> Callable[[Array], Array]:
            program = replace(prepared.program, stages=prepared.program.stages[number:][:1])
            executor = make_executor(device_profile(self.device))
            load = self.loader(prepared.formats, fast=not exact)
            return Runner(program, executor, load, silent).run_alone

        unchanged = self.prepare(Formats(), len(windows[0]))
        versions = [partial(stage, prepared) for prepared in (unchanged, *changed)]
        layers = [stage.layer or 0 for stage in unchanged.program.stages[1:-1]]
        with self.workspace.show("Comparing") as progress:
            return sweep(versions, layers, windows, ranked_tokens, progress)
