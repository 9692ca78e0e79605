"""The closed forms, against arithmetic by hand and a simulation of the requests."""

import random

import pytest
from msgspec.structs import replace

from met.calibrate.serving_model import _time_passes
from met.serving.batching import latency
from met.serving.calibration import ServingFit
from met.serving.load import REQUESTS_PER_CLIENT, Load
from met.serving.schedule import Pass, Schedule
from met.serving.step_time import time_pass
from met.serving.work import StepCost, durations

NO_HOST = ServingFit(**dict.fromkeys(ServingFit.__struct_fields__, 0.0) | {"linear": 1.0})
MS = 1e6


def step(time_ms):
    return Pass(StepCost(linear_ns=time_ms * MS), 1, 1, 0, 0, 0)


def schedule(running, queued=0, output_tokens=100, **changes):
    """Decoding takes 10 ms, and each prompt adds 40 ms to its step."""
    base = Schedule(
        step(10), None, step(50), step(40), 1, 1, 1, 1, running, queued, 0, 1, 1, output_tokens, 0
    )
    return replace(base, **changes)


def simulated(clients, places, output_tokens=100):
    """Mean TTFT and TPOT, in ms, of a loop that admits one prompt a step."""
    chance, now, ttft, tpot = random.Random(1), 0.0, [], []
    waiting, running, left = [0.0] * clients, [], (REQUESTS_PER_CLIENT - 1) * clients
    while waiting or running:
        admitted = waiting.pop(0) if waiting and len(running) < places else None
        now += 10 + 40 * (admitted is not None)
        for request in running:
            request["made"] += 1
        for request in [each for each in running if each["made"] == each["tokens"]]:
            running.remove(request)
            tpot.append((now - request["first"]) / (request["tokens"] - 1))
            waiting += [now] * (left > 0)
            left -= 1
        if admitted is not None:
            ttft.append(now - admitted)
            tokens = round(output_tokens * chance.uniform(0.9, 1.1))
            running.append({"first": now, "made": 1, "tokens": tokens})
    return sum(ttft) / len(ttft), sum(tpot) / len(tpot)


def test_a_lone_request_takes_its_own_steps_and_no_more():
    times = latency(schedule(1), NO_HOST, time_pass)
    assert (times.ttft_ns, times.tpot_ns) == (50 * MS, 10 * MS)
    assert times.cycle_ns == (50 + 99 * 10) * MS


def test_each_other_client_stalls_a_request_once():
    assert latency(schedule(11), NO_HOST, time_pass).tpot_ns == pytest.approx(14 * MS)


@pytest.mark.parametrize(("clients", "places"), [(4, 99), (16, 99), (48, 16)])
def test_the_closed_form_agrees_with_simulated_requests(clients, places):
    running = min(clients, places)
    times = latency(schedule(running, clients - running), NO_HOST, time_pass)
    ttft_ms, tpot_ms = simulated(clients, places)
    assert times.tpot_ns / MS == pytest.approx(tpot_ms, rel=0.05)
    assert times.ttft_ns / MS == pytest.approx(ttft_ms, rel=0.25)
    assert times.tpot_ns / MS != pytest.approx(simulated(64, 99)[1], rel=0.05)  # control


def test_drafts_are_kept_until_the_first_miss():
    load = Load(1, 1, draft_tokens=2, acceptance=0.5)
    assert load.tokens_per_step == 1 + 0.5 + 0.25
    speculating = schedule(1, draft=step(2), drafts=2, tokens_per_step=load.tokens_per_step)
    assert latency(speculating, NO_HOST, time_pass).tpot_ns == pytest.approx(14 * MS / 1.75)


def test_a_factor_never_takes_a_kernel_below_its_roofline():
    work = StepCost(linear_ns=100, linear_floor_ns=80)
    times = [durations(work, ServingFit(linear=each), False)[0] for each in (0.01, 0.5, 2)]
    assert times == pytest.approx([80.2, 90, 200])


@pytest.mark.parametrize(("eager", "fetch_ns"), [(0, 0), (1, 0), (0, 90 * MS)])
def test_the_fit_times_a_step_as_the_scheduler_does(eager, fetch_ns):
    work = StepCost(linear_ns=5 * MS, communication_ns=2 * MS, kernels=400, host_calls=900)
    one = Pass(work, 8, 8, eager, 1000, fetch_ns, 1.1)
    assert time_pass(one, ServingFit()) == pytest.approx(_time_passes(one, ServingFit()), abs=5)
