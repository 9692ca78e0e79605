"""Linearise simulated runs, so that a fit can try coefficients without simulating again.

A mean time is a sum over steps, each weighted by the requests that wait on it. A few steps are
drawn by that weight. The time under other coefficients then follows how those steps change.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple, replace

from met.measurements.replay import Replay
from met.measurements.timings import Floats
from met.serving.calibration import ServingFit
from met.serving.metrics import Metrics
from met.serving.run import Run
from met.serving.simulator import simulate
from met.serving.step_cost import StepCost
from met.serving.step_timer import StepParts, StepShape, sharing_prefixes, step_ns

_STEPS = 6  # This many are drawn for TPOT, and as many for TTFT.
_MOST_REQUESTS = 1000  # This many stand for a longer run at a rate.
_SLOWER = 1.05
_MOST_ELASTICITY = 8.0  # Near saturation a time grows ever faster, and no line follows it far.


class Sampled(Struct, frozen=True):
    """One run, or many with each number in an array whose last axis is the run."""

    times_ns: Floats  # These are the simulated TPOT, and TTFT without the frontend.
    steps: StepParts  # Each number has the axes (draw, TPOT or TTFT).
    steps_ns: Floats  # The simulation gave them these times.
    # A request waits in the frontend behind this many requests and tokens, its own included.
    frontend_requests: Floats
    frontend_tokens: Floats
    elasticity: Floats  # At a rate, slower steps also make longer queues and larger batches.


def sample(replay: Replay) -> Sampled:
    if not (replay.load.concurrency or replay.load.traffic):
        requests = min(replay.load.requests, _MOST_REQUESTS)
        replay = replace(replay, load=replace(replay.load, num_requests=requests))
    run = replay.simulate(logs_steps=True)
    times_ms = replay.times_ms(Metrics(run, replay.load))
    load, fit = replay.load, (replay.prefill or replay.server).timer.fit
    weights = 1.0 + np.bincount(np.array(run.repeated, int), minlength=len(run.sent_ns))
    frontend_ns = np.average(np.subtract(run.ready_ns, run.sent_ns), weights=weights)
    request_us = fit.client_us + fit.token_us * load.input_tokens
    requests = (frontend_ns / 1e3 - fit.request_us) / request_us
    times_ns = 1e6 * np.array([times_ms["tpot_ms"], times_ms["ttft_ms"]])
    # The mean wait may be longer than a median TTFT, which then has only a part of it.
    requests *= min(1, 0.9 * times_ns[1] / frontend_ns)
    frontend_ns = 1e3 * (requests * request_us + fit.request_us)
    steps, steps_ns = priced(replay, drawn_steps(run, weights))
    elasticity = _elasticity(replay, times_ns, frontend_ns)
    times_ns[1] = max(times_ns[1] - frontend_ns, 1.0)
    return Sampled(times_ns, steps, steps_ns, requests, requests * load.input_tokens, elasticity)


def drawn_steps(run: Run, weights: Any) -> list[list[StepShape]]:
    """Some steps for TPOT and some for TTFT. `weights` says how often each request counts."""
    log = run.log or []
    ready, first, end = map(np.array, (run.ready_ns, run.first_ns, run.end_ns))
    starts, ends, pool = np.array([(one.start_ns, one.end_ns, one.prefill_pool) for one in log]).T
    later_tokens = np.maximum(np.array(run.output_tokens) - 1, 1)
    for_tpot = (_waited_ns(first, end, weights / later_tokens, starts, ends) + 1e-9) * (1 - pool)
    for_ttft = (_waited_ns(ready, first, weights, starts, ends) + 1e-9) * (pool == pool.max())
    # Like steps lie together, so that evenly spaced draws cover every kind.
    order = np.argsort((ends - starts) / [one.steps for one in log], kind="stable")
    totals = [np.cumsum(waited_ns[order]) for waited_ns in (for_tpot, for_ttft)]
    shares = (np.arange(_STEPS) + 0.5) / _STEPS
    return [
        [log[i].shape for i in order[total.searchsorted(total[-1] * shares)]] for total in totals
    ]


def priced(replay: Replay, draws: list[list[StepShape]]) -> tuple[StepParts, Floats]:
    timers, load = (replay.server.timer, (replay.prefill or replay.server).timer), replay.load
    steps = [
        (timer.parts(sharing_prefixes(shape, load.prefix_tokens, load.prefix_groups)), timer.fit)
        for timer, shapes in zip(timers, draws, strict=True)
        for shape in shapes
    ]
    times_ns = np.reshape([step_ns(*step) for step in steps], (2, _STEPS)).T
    return stacked([parts for parts, _ in steps], (2, _STEPS)), times_ns


def _waited_ns(since: Floats, until: Floats, weights: Floats, starts: Floats, ends: Floats) -> Any:
    """For each step, the weighted time that requests spent in it between `since` and `until`."""
    edges, changes = np.concatenate([since, until]), np.concatenate([weights, -weights])
    order = np.argsort(edges, kind="stable")
    waiting = np.cumsum(changes[order])[:-1]
    area = np.concatenate([[0], np.cumsum(waiting * np.diff(edges[order]))])
    return np.maximum(
        np.interp(ends, edges[order], area) - np.interp(starts, edges[order], area), 0
    )


def _elasticity(replay: Replay, times_ns: Floats, frontend_ns: float) -> Any:
    """How many percent each time grows for one percent on every step. Clients that wait give 1."""
    if replay.load.concurrency:
        return np.ones(2)
    service = replay.estimator.service(replay.load)
    slower = simulate(replace(service, pool=service.pool.slowed(_SLOWER)), replay.load)
    slower_ms = replay.times_ms(Metrics(slower, replay.load))
    added_ns = 1e6 * np.array([slower_ms["tpot_ms"], slower_ms["ttft_ms"]]) - times_ns
    growth = np.maximum(1 + added_ns / np.maximum(times_ns - [0, frontend_ns], 0.1 * times_ns), 1)
    return np.clip(np.log(growth) / np.log(_SLOWER), 1, _MOST_ELASTICITY)


def predicted_ns(runs: Sampled, values: Floats) -> Floats:
    """TPOT and TTFT of stacked runs. `values` has the axes (coefficient, TPOT or TTFT, run)."""
    steps_ns = step_ns(runs.steps, ServingFit(*values), np.asarray)
    times_ns: Floats = runs.times_ns * np.mean(steps_ns / runs.steps_ns, axis=0) ** runs.elasticity
    fit = ServingFit(*values[:, 1])
    queue_us = fit.client_us * runs.frontend_requests + fit.token_us * runs.frontend_tokens
    times_ns[1] += 1e3 * (queue_us + fit.request_us)
    return times_ns


def stacked(records: Sequence[Any], shape: tuple[int, ...] = ()) -> Any:
    """Like records as one, with the records along the last axis of each number."""
    if isinstance(records[0], Struct | StepCost):
        rows = records if isinstance(records[0], StepCost) else map(astuple, records)
        columns = [stacked(column, shape) for column in zip(*rows, strict=True)]
        return StepCost(columns) if isinstance(records[0], StepCost) else type(records[0])(*columns)
    values = np.array(records, float)
    return values.reshape(shape).T if shape else np.ascontiguousarray(np.moveaxis(values, 0, -1))
