"""How far a change of formats moves a model, on the tokens that the unchanged one saw."""

from math import inf, isfinite

import numpy as np
from msgspec import Struct

from met.executor.protocol import Value
from met.executor.quantise import Array
from met.executor.runner import Runner
from met.progress import Progress


class Trace(Struct, frozen=True):
    """The unchanged model's pass over some tokens."""

    tokens: list[int]
    logits: Array
    hidden: dict[int, Array]  # each layer's output


class LayerError(Struct, frozen=True):
    layer: int
    relative_error: float | None  # of what it adds to the residual; None if that is not finite


class Change(Struct, frozen=True):
    positions: int
    kl_divergence: float | None  # the mean, in nats; None where the logits are not finite
    max_kl_divergence: float | None
    top1_agreement: float
    worst_layers: tuple[LayerError, ...]


def trace(runner: Runner, tokens: list[int], progress: Progress) -> Trace:
    hidden: dict[int, Array] = {}

    def keep(layer: int, x: Value | Array, y: Value) -> Value:
        hidden[layer] = runner.read(y)
        return y

    runner.start(len(tokens))
    logits = runner.forward(tokens, every_logit=True, tap=keep, progress=progress)
    return Trace(tokens, logits, hidden)


def compare(runner: Runner, reference: Trace, progress: Progress, worst: int = 5) -> Change:
    tokens, errors = reference.tokens, {}

    def isolate(layer: int, x: Value | Array, y: Value) -> Array:
        """Each layer gets the reference's input, so that none is blamed for an earlier one."""
        wanted = reference.hidden[layer]
        errors[layer] = _relative_error(runner.read(x), runner.read(y), wanted)
        return wanted

    runner.start(len(tokens))
    logits = runner.forward(tokens, every_logit=True, progress=lambda at, of: progress(at, 2 * of))
    runner.start(len(tokens))
    runner.forward(tokens, tap=isolate, progress=lambda at, of: progress(of + at, 2 * of))
    divergences = np.array(list(map(kl_divergence, reference.logits, logits)))
    agrees = (logits.argmax(axis=1) == reference.logits.argmax(axis=1)) & np.isfinite(divergences)
    ranked = sorted(errors, key=lambda layer: -errors[layer])[:worst]
    return Change(
        positions=len(tokens),
        kl_divergence=_figure(divergences.mean()),
        max_kl_divergence=_figure(divergences.max()),
        top1_agreement=round(float(agrees.mean()), 4),
        worst_layers=tuple(LayerError(layer, _figure(errors[layer])) for layer in ranked),
    )


def kl_divergence(reference_logits: Array, logits: Array) -> float:
    """KL(reference || changed) of one position's distributions, in nats."""
    with np.errstate(all="ignore"):
        p, q = _log_softmax(reference_logits), _log_softmax(logits)
        return float(np.maximum(np.exp(p) @ (p - q), 0))


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max()
    result: Array = shifted - np.log(np.exp(shifted).sum())
    return result


def _relative_error(x: Array, y: Array, wanted: Array) -> float:
    """The mean over tokens: a norm over all of them would see only the few with huge values."""
    with np.errstate(all="ignore"):
        wanted = wanted.astype(np.float64)
        missed, added = np.linalg.norm(y - wanted, axis=1), np.linalg.norm(wanted - x, axis=1)
        error = float(np.where(missed == 0, 0, missed / added).mean())
    return error if isfinite(error) else inf


def _figure(value: float) -> float | None:
    # Only four digits are kept, since the last bits of a float32 sum differ between BLAS builds.
    return float(f"{value:.4g}") if isfinite(value) else None
