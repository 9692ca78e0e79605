"""`met circuit run --text`: what each format costs in perplexity, and a recipe that costs less."""

from pathlib import Path

import numpy as np
from msgspec import Struct

from met.commands.run.checkpoint import Checkpoint
from met.commands.run.formats import Formats, Prepared, Products
from met.commands.run.recipe import keep_wide, write_recipe
from met.errors import MetError
from met.executor import memory as run_memory
from met.executor.compare import HEAD_ROWS, LayerEffect, Scores, figure, mean_and_error
from met.files import read_text

WINDOW_TOKENS = 2048  # This is the usual window for perplexity, as in the GPTQ paper.
_MOST_CHARACTERS_PER_TOKEN = 64  # This is assumed. It only saves tokenising a whole book.


class QualityRequest(Struct, frozen=True, kw_only=True):
    text: Path
    formats: list[Formats]
    text_tokens: int
    ranked_tokens: int
    exact: bool
    wide_layers: int
    recipe_out: Path | None


class Quality(Struct, frozen=True, kw_only=True):
    """Each `_error` is one standard error of sampling. A figure is None if it is not finite."""

    format: str
    weights_bytes: int
    perplexity: float | None
    perplexity_error: float | None
    reference_perplexity: float | None  # The perplexity of the checkpoint as it is stored.
    perplexity_ratio: float | None  # Both read the same tokens, so the ratio's error is small.
    perplexity_ratio_error: float | None
    kl: float | None
    kl_error: float | None
    top1_agreement: float
    layers: tuple[LayerEffect, ...] = ()  # The worst is first. Only the first format has them.


class QualityDocument(Struct, frozen=True, kw_only=True):
    checkpoint: str
    device: str
    engine: str
    text_tokens: int
    ranked_tokens: int
    products: tuple[Products, ...]
    quality: Quality  # This is the first format's.
    comparisons: tuple[Quality, ...]  # These are the other formats', and then a new recipe's.
    notes: tuple[str, ...]


def report_quality(checkpoint: Checkpoint, request: QualityRequest) -> QualityDocument:
    text = read_text(request.text)
    window = min(WINDOW_TOKENS, checkpoint.model.max_tokens, request.text_tokens)
    smallest = checkpoint.prepare(request.formats[0], 1).program.circuit
    streams = (len(request.formats) + 1) * request.text_tokens
    streams += checkpoint.model.depth * min(request.ranked_tokens, window)
    needed_bytes = run_memory.sweep_bytes(smallest, len(request.formats) + 1, streams, HEAD_ROWS)
    run_memory.refuse_too_large(smallest, checkpoint.device, needed_bytes)
    every = checkpoint.tokens(text[: request.text_tokens * _MOST_CHARACTERS_PER_TOKEN], "--text")
    tokens = every[: request.text_tokens]
    if len(tokens) < 2:
        raise MetError("has one token, and nothing to predict", file=request.text, fix="add text")
    windows = [tokens[start : start + window] for start in range(0, len(tokens), window)]
    rows = len(windows[0])
    prepared = [checkpoint.prepare(formats, rows) for formats in request.formats]
    changed = prepared if request.formats[0] else []
    ranked_tokens = min(request.ranked_tokens, rows) if changed else 0
    scores, effects = checkpoint.compare(changed, windows, ranked_tokens, exact=request.exact)
    reference, *others = scores
    first = _quality(prepared[0], (others or scores)[0], reference, tuple(effects))
    rest = [_quality(*pair, reference) for pair in zip(changed[1:], others[1:], strict=True)]
    notes = [note for one in prepared for note in one.notes]
    if len(every) > len(tokens):
        notes.append(f"Only the first {len(tokens):,} tokens were read; --text-tokens reads more.")
    if changed and checkpoint.model.stored:
        notes.append("The change is against this checkpoint, which is itself quantised.")
    if request.recipe_out:
        recipe = keep_wide(checkpoint.model, prepared[0], effects[: request.wide_layers])
        mixed = checkpoint.prepare(Formats(recipe=recipe), rows)
        (_, mixed_scores), _ = checkpoint.compare([mixed], windows, 0, exact=request.exact)
        rest.append(_quality(mixed, mixed_scores, reference))
        write_recipe(request.recipe_out, checkpoint.model, recipe)
        notes.append(
            f"The recipe is in {request.recipe_out}. Its layers were chosen on this text, so "
            "verify it on another. Once it is in a tree's circuits/INSTANCES.toml, "
            "`met circuit run` and `met plan` take it with --precision recipe."
        )
    return QualityDocument(
        checkpoint=checkpoint.model.checkpoint,
        device=checkpoint.device.id,
        engine=checkpoint.engine,
        text_tokens=len(tokens),
        ranked_tokens=ranked_tokens,
        products=prepared[0].products,
        quality=first,
        comparisons=tuple(rest),
        notes=tuple(dict.fromkeys(notes)),
    )


def _quality(
    prepared: Prepared, scores: Scores, reference: Scores, layers: tuple[LayerEffect, ...] = ()
) -> Quality:
    surprise, surprise_error = mean_and_error(scores.surprises)
    kl, kl_error = mean_and_error(scores.divergences)
    with np.errstate(all="ignore"):
        rise, rise_error = mean_and_error(scores.surprises - reference.surprises)
        perplexity, ratio, before = np.exp([surprise, rise, reference.surprises.mean()]).tolist()
    return Quality(
        format=prepared.formats.name,
        weights_bytes=prepared.program.circuit.weight_bytes(),
        perplexity=figure(perplexity),
        perplexity_error=figure(perplexity * surprise_error),
        reference_perplexity=figure(before),
        perplexity_ratio=figure(ratio),
        perplexity_ratio_error=figure(ratio * rise_error),
        kl=figure(kl),
        kl_error=figure(kl_error),
        top1_agreement=round(float(scores.agrees.mean()), 4),
        layers=layers,
    )
