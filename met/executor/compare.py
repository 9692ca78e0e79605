"""How far a change of formats moves a model's output, and which layers are to blame.

All versions of the model advance together, one layer at a time, so only one layer's weights are
ever in memory.
"""

from collections.abc import Callable, Sequence
from math import inf, isfinite, isqrt, sqrt

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from met.executor.quantise import Array
from met.progress import Progress

# Given a stage's number, a version of the model loads that stage and gives it as a function.
Version = Callable[[int], Callable[[Array], Array]]
HEAD_ROWS = 512  # Logits are made for this many tokens at a time, to bound the memory.
_SOFTMAX_ROWS = 4  # This was chosen so that a block of logits stays in the CPU's cache.


class LayerEffect(Struct, frozen=True):
    """What happens when this layer alone is changed. A figure is None if it is not finite."""

    layer: int
    kl: float | None  # The mean divergence of the model's output, in nats.
    kl_error: float | None
    relative_error: float | None  # The error in what the layer adds to the residual.


class Scores(Struct, frozen=True):
    """One version's figures for each token."""

    surprises: Array  # The next token's negative log likelihood. A window's last token has none.
    divergences: Array
    agrees: Array  # Whether it picks the same token as the reference.


def sweep(
    versions: Sequence[Version],
    layers: Sequence[int],
    windows: list[list[int]],
    ranked_tokens: int,
    progress: Progress,
) -> tuple[list[Scores], list[LayerEffect]]:
    """Score each version against the first, and rank the second's layers on the first tokens."""
    tokens = [np.array(window, np.int32)[:, None] for window in windows]
    streams = [list(map(version(0), tokens)) for version in versions]
    # Each of these has passed through one changed layer, and through the reference's others.
    alone: dict[int, Array] = {}
    errors: dict[int, float] = {}
    for stage, layer in enumerate(layers, 1):
        before = streams[0][0][:ranked_tokens]
        for index, version in enumerate(versions):
            run = version(stage)
            streams[index] = list(map(run, streams[index]))
            if index == 0:
                alone = {changed: run(hidden) for changed, hidden in alone.items()}
            elif index == 1 and ranked_tokens:
                alone[layer] = run(before)
                errors[layer] = _relative_error(before, alone[layer], streams[0][0][:ranked_tokens])
        progress(stage, len(layers) + 1)

    heads = [version(len(layers) + 1) for version in versions]
    parts: list[list[Scores]] = [[] for _ in versions]
    divergences: dict[int, list[Array]] = {layer: [] for layer in alone}
    for number, window in enumerate(windows):
        for start in range(0, len(window), HEAD_ROWS):
            rows, following = slice(start, start + HEAD_ROWS), window[start + 1 :][:HEAD_ROWS]
            reference = heads[0](streams[0][number][rows])
            for index, head in enumerate(heads):
                logits = head(streams[index][number][rows]) if index else reference
                parts[index].append(score(reference, logits, following))
            for layer, hidden in alone.items():
                if number == 0 and start < len(hidden):
                    logits = heads[0](hidden[rows])
                    divergences[layer].append(score(reference[: len(logits)], logits).divergences)
    effects = []
    for layer, found in divergences.items():
        kl, kl_error = mean_and_error(np.concatenate(found))
        effects.append(LayerEffect(layer, figure(kl), figure(kl_error), figure(errors[layer])))
    effects.sort(key=lambda effect: -(inf if effect.kl is None else effect.kl))
    return [
        Scores(*map(np.concatenate, zip(*map(astuple, part), strict=True))) for part in parts
    ], effects


def score(reference: Array, logits: Array, following: Sequence[int] = ()) -> Scores:
    """The divergence is KL(reference || changed), in nats."""
    normalisers, divergences = np.empty(len(logits)), np.zeros(len(logits))
    agrees = np.ones(len(logits), bool)
    with np.errstate(all="ignore"):
        for start in range(0, len(logits), _SOFTMAX_ROWS):
            rows = slice(start, start + _SOFTMAX_ROWS)
            normalisers[rows] = _softmax(logits[rows])[0]
            if logits is not reference:
                own, shares = _softmax(reference[rows])
                gaps = np.vecdot(shares, reference[rows] - logits[rows])
                divergences[rows] = np.maximum(gaps - own + normalisers[rows], 0)
                agrees[rows] = logits[rows].argmax(axis=1) == reference[rows].argmax(axis=1)
        count = len(following)
        surprises = normalisers[:count] - logits[np.arange(count), np.array(following, np.intp)]
    return Scores(surprises, divergences, agrees & np.isfinite(divergences))


def _softmax(logits: Array) -> tuple[Array, Array]:
    """The logarithm of each row's normaliser, and its probabilities."""
    largest = logits.max(axis=1, keepdims=True)
    shares = np.exp(logits - largest)
    totals = shares.sum(axis=1, keepdims=True)
    shares /= totals
    return (largest + np.log(totals, dtype=np.float64))[:, 0], shares


def mean_and_error(values: Array) -> tuple[float, float]:
    """A mean and its standard error. Near tokens are alike, so the error is that of batch means."""
    batches = isqrt(len(values))
    with np.errstate(all="ignore"):
        means = [batch.mean() for batch in np.array_split(values, batches)]
        return float(values.mean()), np.std(means, ddof=1) / sqrt(batches) if batches > 1 else inf


def figure(value: float) -> float | None:
    # Only four digits are kept, since the last bits of a float32 sum differ between BLAS builds.
    return float(f"{value:.4g}") if isfinite(value) else None


def _relative_error(before: Array, after: Array, wanted: Array) -> float:
    """The mean over tokens: a norm over all of them would see only the few with huge values."""
    with np.errstate(all="ignore"):
        wanted = wanted.astype(np.float64)
        missed, added = (np.linalg.norm(gap, axis=1) for gap in (after - wanted, wanted - before))
        return float(np.where(missed == 0, 0, missed / added).mean())
