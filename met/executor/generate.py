"""Greedy generation: one prefill, then a cached step for each new token."""

from collections.abc import Collection

import numpy as np
from msgspec import Struct

from met.executor.quantise import Array
from met.executor.runner import Runner
from met.progress import Progress


class Generation(Struct, frozen=True):
    tokens: list[int]
    stop: str  # length, eos, or not_finite
    prompt_logits: Array  # of each prompt token if that was asked for, else of the last


def generate(
    runner: Runner,
    prompt: list[int],
    most_tokens: int,
    progress: Progress,
    *,
    stop_tokens: Collection[int] = (),
    every_logit: bool = False,
) -> Generation:
    def on_stage(done: int, stages: int) -> None:
        progress(len(tokens) * stages + done, max(most_tokens, 1) * stages)

    tokens: list[int] = []
    runner.start(len(prompt) + most_tokens)
    logits = prompt_logits = runner.forward(prompt, every_logit=every_logit, progress=on_stage)
    while len(tokens) < most_tokens:
        if tokens:
            logits = runner.forward(tokens[-1:], progress=on_stage)
        if not np.isfinite(logits[-1]).all():
            return Generation(tokens, "not_finite", prompt_logits)
        tokens.append(int(logits[-1].argmax()))
        if tokens[-1] in stop_tokens:
            return Generation(tokens, "eos", prompt_logits)
    return Generation(tokens, "length", prompt_logits)
