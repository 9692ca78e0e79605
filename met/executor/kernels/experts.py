"""Route tokens to experts, and run each expert on its own tokens."""

import numpy as np
from msgspec.structs import replace

from met.checkpoint.parts import Router
from met.circuit import ops
from met.executor.kernels import basic
from met.executor.kernels.context import OpContext, Results, operand
from met.executor.quantise import Array, Quantised, Tensor

SCORINGS = {"softmax": basic.softmax, "sigmoid": basic.sigmoid}


def _best(scores: Array, count: int) -> Array:
    return np.argsort(-scores, axis=-1, kind="stable")[..., :count]


def _within_best_groups(router: Router, scores: Array) -> Array:
    """A group's score is that of its best expert or, with a score bias, of its best two."""
    grouped = scores.reshape(len(scores), router.groups, -1)
    group_scores = np.sort(grouped)[..., -2 if router.score_bias else -1 :].sum(axis=-1)
    kept = np.zeros(group_scores.shape, bool)
    np.put_along_axis(kept, _best(group_scores, router.topk_groups), True, axis=1)
    return np.where(kept[..., None], grouped, -np.inf).reshape(scores.shape)


def route(op: ops.Route, ctx: OpContext) -> Results:
    """Each row holds the chosen experts' numbers, then their weights."""
    router = op.router
    scores = SCORINGS[router.scoring](ctx.inputs[0])
    ranking = scores + ctx.weights[0] if router.score_bias else scores
    chosen = _best(_within_best_groups(router, ranking), router.topk)
    shares = np.take_along_axis(scores, chosen, axis=1)
    if router.renormalise:
        shares /= shares.sum(axis=1, keepdims=True) + 1e-20
    return (np.concatenate((chosen, shares * router.scale), axis=1, dtype=np.float32),)


def _rows_of(x: Tensor, rows: Array) -> Tensor:
    if isinstance(x, Quantised):
        return replace(x, codes=x.codes[rows], scales=x.scales[rows])
    return x[rows]


def moe(op: ops.Moe, ctx: OpContext) -> Results:
    x = operand(ctx.inputs[0], ctx.call.execution)
    chosen, shares = np.hsplit(ctx.inputs[1], 2)
    last = 2 if op.gated else 1
    matrices, biases = ctx.weights[: last + 1], ctx.weights[last + 1 :]
    assigned = {int(expert): np.nonzero(chosen == expert) for expert in np.unique(chosen)}

    def project(index: int, expert: int, rows: Tensor) -> Array:
        product = ctx.multiplier.project(rows, matrices[index][expert])
        return product + biases[index][expert] if biases else product

    # There is a row for each token and expert, as a fused kernel quantises all of them together.
    inner = np.empty((chosen.size, op.width), np.float32)
    for expert, (tokens, slots) in assigned.items():
        wide = [project(index, expert, _rows_of(x, tokens)) for index in range(last)]
        inner[tokens * op.router.topk + slots] = basic.activate(op.activation, op.limit, *wide)
    narrow: Tensor = inner
    positions = np.repeat(ctx.positions, op.router.topk)
    if isinstance(x, Quantised):
        stored_scale = max(getattr(each, "input_scale", 0.0) for each in matrices[last])
        narrow = operand(ctx.quantise(inner, x.format, stored_scale, positions), ctx.call.execution)
    else:
        ctx.probe.check(inner, ctx.call.format, positions)
    result = np.zeros((ctx.rows, op.hidden), np.float32)
    for expert, (tokens, slots) in assigned.items():
        rows = _rows_of(narrow, tokens * op.router.topk + slots)
        result[tokens] += shares[tokens, slots, None] * project(last, expert, rows)
    return (result,)
