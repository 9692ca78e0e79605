from contextlib import contextmanager
from itertools import count, pairwise
from math import inf, trunc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from met.errors import MetError
from met.kernelsim import machine, resolver
from met.kernelsim.kernel import simulate
from met.kernelsim.scalars import OPERATIONS, Drifting, Guards, later, now
from met.timeline import scheduler
from met.timeline.events import counted, unrolled
from tests.kernelsim.dumps import SEM, SEMS, SMEM, loop, matmul, mosaic, run, start, toy, wait, work

REFERENCE = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: trunc(a / b) if b else 0,
    "floordiv": lambda a, b: a // b if b else 0,
    "ceildiv": lambda a, b: -(-a // b) if b else 0,
    "rem": lambda a, b: a - b * trunc(a / b) if b else a,
    "floorrem": lambda a, b: a % b if b else a,
    "min": min,
    "max": max,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "shl": lambda a, b: a << b % 64 if b % 64 < 32 else None,
    "shr": lambda a, b: a >> b % 64,
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: a != b,
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "ult": lambda a, b: a % 2**32 < b % 2**32,
    "ule": lambda a, b: a % 2**32 <= b % 2**32,
    "ugt": lambda a, b: a % 2**32 > b % 2**32,
    "uge": lambda a, b: a % 2**32 >= b % 2**32,
}
numbers = st.integers(-9, 9) | st.builds(
    lambda value, slope: Drifting(value, ((1, slope),)),
    st.integers(-50, 50),
    st.integers(-8, 8).filter(bool),
)


@settings(max_examples=200)
@given(numbers, numbers)
def test_every_operation_is_right_for_as_many_periods_as_its_guards_allow(left, right):
    for name, operation in OPERATIONS.items():
        guards = Guards()
        result = operation(guards, left, right)
        horizon = guards.horizon(1)
        for periods in range(min(20 if horizon is None else horizon, 20) + 1):
            expected = REFERENCE[name](later(left, 1, periods), later(right, 1, periods))
            assert expected is None or now(later(result, 1, periods)) == expected, name


def random_kernel(random):
    """Nested loops and branches, steered by indices, carried counters and scalar memory."""
    fresh = (f"%r{n}" for n in count())
    lines = [f"memref.store %c1, %s[%c0] : {SMEM}"]

    def define(text):
        lines.append(f"{(name := next(fresh))} = {text}")
        return name

    def constant(*choices):
        return define(f"arith.constant {random.choice(choices)} : i32")

    def scalar(names):
        value = random.choice(names)
        for _ in range(random.randint(0, 2)):
            op = random.choice(["addi", "subi", "muli", "remsi", "divsi", "andi", "xori", "minsi"])
            other = random.choice(names) if random.random() < 0.2 else constant(1, 2, 3, 7, 10, 33)
            value = define(f"arith.{op} {value}, {other} : i32")
        return value

    def body(names, trips):
        for _ in range(random.randint(1, 3)):
            kind = random.choice(["work", "copy", "memory", "if", "if", "for", "for"])
            if kind == "for" and trips > 3:
                repeat(names, trips)
            elif kind == "if":
                test = random.choice(["eq", "ne", "slt", "sge"])
                holds = define(f"arith.cmpi {test}, {scalar(names)}, {constant(0, 1, 5, 40)} : i32")
                lines.append(f"scf.if {holds} {{")
                body(names, trips // 2) if trips else lines.append(work(3))
                lines.extend(["} else {", matmul(random.choice([16, 160])), "}"])
            elif kind == "copy":
                slot = define(f"arith.andi {scalar(names)}, %c3 : i32")
                sem = define(f"tpu.memref_slice %sems[{slot}] : {SEMS} -> {SEM}")
                lines.extend([start(sem), work(random.randint(1, 90)), wait(sem)])
            elif kind == "memory":
                names = [*names, define(f"memref.load %s[%c0] : {SMEM}")]
                lines.append(f"memref.store {scalar(names)}, %s[%c0] : {SMEM}")
            else:
                lines.append(work(random.randint(1, 90)))

    def repeat(names, trips):
        most = random.randint(2, min(trips, 120))
        bound = constant(most)
        if random.random() < 0.3:
            bound = define(f"arith.minsi {scalar(names)}, {bound} : i32")
        index, carried = next(fresh), next(fresh)
        ahead = random.randint(0, 2)
        lines.extend([start("%a")] * ahead)
        first = random.choice(names)
        result = define(
            f"scf.for {index} = %c0 to {bound} step %c1 iter_args({carried} = {first}) {{"
        )
        lines.extend([start("%a"), wait("%a")] if ahead else [])
        body([*names, index, index, carried], trips // most)
        lines.extend([f"scf.yield {scalar([carried, index])} : i32", "}", *[wait("%a")] * ahead])
        names.append(result)

    repeat(["%c2"], 400)
    return mosaic(*lines)


@contextmanager
def no_skipping():
    """Make the resolver and the scheduler run every trip, and fail if either skips one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resolver, "MAX_PERIODIC_DEPTH", -1)
        patch.setattr(scheduler, "_SHORT_TRIPS", inf)
        patch.delattr(resolver._LoopRun, "_probe")
        patch.delattr(scheduler._StreamScheduler, "_skip")
        yield


@settings(max_examples=40)
@given(st.randoms(use_true_random=True), st.sampled_from([0, 150]))
def test_extrapolated_and_unrolled_runs_agree_and_no_stream_overlaps_itself(random, latency):
    text, device = random_kernel(random), toy(dma_latency_cycles=latency)
    quick = simulate(text, device)
    with no_skipping():
        full = simulate(text, device)
    for total in ("total_ns", "stall_ns", "dma_stall_ns", "flops", "dma_bytes", "streams"):
        assert getattr(quick.analysis, total) == getattr(full.analysis, total)
    runs = list(unrolled(quick.tree))
    for stream in quick.tree.extent_ns:
        times = [(at, at + event.duration_ns) for event, at in runs if event.stream == stream]
        assert all(end <= begin for (_, end), (begin, _) in pairwise(times))


def stored_events(result):
    return sum(1 for _ in counted(result.tree))


@pytest.mark.parametrize("trips", [1, 2, 3, 4, 5, 9, 10, 11, 20, 21, 100, 101, 10**9])
def test_start_up_is_paid_once_and_overlap_survives_at_any_trip_count(trips):
    result = run(start(), loop(trips, start(), wait(), work(99)), wait())
    assert result.analysis.total_ns == 64 + 100 * trips + 1
    assert stored_events(result) < 60


def only_when(test, *body):
    return "\n".join([f"%t = arith.cmpi {test} : i32", "scf.if %t {", *body, "}"])


def test_a_branch_taken_once_in_a_billion_trips_is_taken_once():
    rare = ["%n = arith.constant 777777777 : i32", only_when("eq, %i, %n", matmul(16))]
    assert run(loop(10**9, *rare)).analysis.flops == 16 * 2 * 128 * 128


@pytest.mark.parametrize("period", [2, 3, 7, 61, 1000, 99_991])
def test_a_period_of_any_length_is_found(period):
    phase = [f"%n = arith.constant {period} : i32", "%p = arith.remsi %i, %n : i32"]
    result = run(loop(10**9, *phase, only_when("eq, %p, %c0", start(), wait())))
    assert result.analysis.dma_bytes == 4096 * -(-(10**9) // period)


def test_a_while_loop_is_extrapolated_and_gives_its_result():
    counting = f"""%big = arith.constant 1000000 : i32
    %n = scf.while (%k = %c0) : (i32) -> i32 {{
      %more = arith.cmpi slt, %k, %big : i32
      %next = arith.addi %k, %c3 : i32
      scf.condition(%more) %next : i32
    }} do {{
    ^bb0(%k: i32):
      scf.yield %k : i32
    }}
    scf.for %i = %c0 to %n step %c1 : i32 {{
      {start()}
      {wait()}
    }}"""
    assert run(counting).analysis.dma_bytes == 4096 * 1_000_005


def test_a_loop_that_never_ends_is_refused():
    with pytest.raises(MetError, match="never ends"):
        run("scf.for %i = %c0 to %c1 step %c0 : i32 {", work(1), "}")


def test_a_loop_with_no_period_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(machine, "MAX_INSTRUCTIONS", 20_000)

    def triangle(trips):
        return run(loop(trips, "scf.for %j = %c0 to %i step %c1 : i32 {", matmul(16), "}"))

    assert triangle(100).analysis.flops == 4950 * 16 * 2 * 128 * 128
    with pytest.raises(MetError, match="do not repeat"):
        triangle(10**9)


READ = f"%n = memref.load %s[%c2] : {SMEM}"
COPIES = ["scf.for %i = %c0 to %n step %c1 : i32 {", start(), wait(), "}"]


def test_a_trip_count_from_memory_names_its_arg():
    with pytest.raises(MetError, match="trip count") as error:
        run(READ, *COPIES)
    assert error.value.fix == "pass --arg %n=N"


@pytest.mark.parametrize("name", ["n", "%n", "n@12", "s[2]", "%s"])
def test_an_arg_names_a_value_an_element_or_a_whole_buffer(name):
    assert run(READ, *COPIES, args={name: 5}).analysis.dma_bytes == 5 * 4096


@pytest.mark.parametrize("name", ["nope", "w", "s[4]", "v", "n@99", "n[0]"])
def test_an_arg_that_names_no_scalar_is_refused(name):
    with pytest.raises(MetError, match="--arg"):
        run(READ, work(1), args={name: 5})


def test_a_name_that_two_regions_use_needs_its_line():
    body = [loop(1, READ, *COPIES, index="%a1"), loop(1, READ, *COPIES, index="%a2")]
    with pytest.raises(MetError, match="%n@14 or %n@22"):
        run(*body, args={"n": 1})
    with pytest.raises(MetError, match="--arg %n@22=N"):
        run(*body, args={"n@14": 1})
    assert run(*body, args={"n@14": 1, "n@22": 2}).analysis.dma_bytes == 3 * 4096


def test_a_branch_decided_at_run_time_takes_its_longer_arm_and_says_so():
    body = [READ, "scf.if %n {", work(10), "} else {", work(50), "}"]
    guessed, told = run(*body), run(*body, args={"n": 1})
    assert (guessed.analysis.total_ns, told.analysis.total_ns) == (51, 11)
    assert "--arg %n=N" in guessed.notes[0]
    assert told.notes == ()
