"""The closed forms, against arithmetic by hand and a simulation of the requests."""

import random

import pytest
from msgspec.structs import replace

from met.serving.calibration import ServingFit
from met.serving.closed_form import SteadyState, latency
from met.serving.load import REQUESTS_PER_CLIENT, Load
from met.serving.step_cost import StepCost, kind_times_ns
from met.serving.step_timer import StepParts

NO_HOST = ServingFit(**dict.fromkeys(ServingFit.__struct_fields__, 0.0) | {"linear": 1.0})
MS = 1e6


def step(time_ms):
    return StepParts(StepCost(linear_ns=time_ms * MS), 1, 1, 0, 0, 0)


def steady(running, queued=0, output_tokens=100, **changes):
    """Decoding takes 10 ms, and each prompt adds 40 ms to its step."""
    base = SteadyState(
        decode=step(10),
        chunk=step(50),
        packed=step(40),
        chunks_in_turn=1,
        packed_prompts=1,
        mixes=1,
        gathered=1,
        running=running,
        queued=queued,
        drafts=0,
        tokens_per_step=1,
        input_tokens=1,
        output_tokens=output_tokens,
        equal_lengths=0,
    )
    return replace(base, **changes)


def simulated(clients, max_running, output_tokens=100):
    """Mean TTFT and TPOT, in ms, of a loop that admits one prompt a step."""
    chance, now, ttft, tpot = random.Random(1), 0.0, [], []
    waiting, running, left = [0.0] * clients, [], (REQUESTS_PER_CLIENT - 1) * clients
    while waiting or running:
        admitted = waiting.pop(0) if waiting and len(running) < max_running else None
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
    times = latency(steady(1), NO_HOST)
    assert (times.ttft_ns, times.tpot_ns) == (50 * MS, 10 * MS)
    assert times.cycle_ns == (50 + 99 * 10) * MS


def test_each_other_client_stalls_a_request_once():
    assert latency(steady(11), NO_HOST).tpot_ns == pytest.approx(14 * MS)


@pytest.mark.parametrize(("clients", "max_running"), [(4, 99), (16, 99), (48, 16)])
def test_the_closed_form_agrees_with_simulated_requests(clients, max_running):
    running = min(clients, max_running)
    times = latency(steady(running, clients - running), NO_HOST)
    ttft_ms, tpot_ms = simulated(clients, max_running)
    assert times.tpot_ns / MS == pytest.approx(tpot_ms, rel=0.05)
    assert times.ttft_ns / MS == pytest.approx(ttft_ms, rel=0.25)
    assert times.tpot_ns / MS != pytest.approx(simulated(64, 99)[1], rel=0.05)  # control


def test_drafts_are_kept_until_the_first_miss():
    gained = Load(1, 1, acceptance=0.5).tokens_per_step(2)
    assert gained == 1 + 0.5 + 0.25
    speculating = steady(1, draft=step(2), drafts=2, tokens_per_step=gained)
    assert latency(speculating, NO_HOST).tpot_ns == pytest.approx(14 * MS / 1.75)


def test_a_factor_never_takes_a_kernel_below_its_roofline():
    work = StepCost(linear_ns=100, linear_floor_ns=80)
    times = [kind_times_ns(work, ServingFit(linear=each), False)[0] for each in (0.01, 0.5, 2)]
    assert times == pytest.approx([80.2, 90, 200])
