"""The simulator on made-up services: arithmetic by hand, and laws that every run must obey."""

from collections import Counter
from hashlib import sha256
from random import Random

import pytest
from msgspec.structs import replace

from met.circuit.ops import Cache
from met.engines.defaults import SchedulerPolicy
from met.planner.cache import KvGroup
from met.serving import simulator
from met.serving.block_cache import CacheLayout
from met.serving.capacity import highest_rate, peak_requests_per_s
from met.serving.load import Load, Targets
from met.serving.metrics import Metrics
from met.serving.requests import requests_of
from met.serving.scheduler import Scheduler
from met.serving.service import Frontend, Pool, Service
from met.serving.simulator import simulate
from met.serving.traffic import TrafficBuilder

MS = 1_000_000
SEEDS = range(60, 120)


def step_ns(shape):
    """10 ms, and 0.04 ms for each token of a prompt."""
    return 10 * MS + 40_000 * sum(chunk.new_tokens for chunk in shape.chunks)


def pool(blocks=1 << 20, block_tokens=16, **changes):
    base = Pool(
        step_ns=step_ns,
        cache=CacheLayout(blocks, block_tokens, 1),
        max_model_len=1 << 14,
        max_num_seqs=256,
        max_num_batched_tokens=2048,
        overlaps_steps=False,
    )
    return replace(base, **changes)


def trace(*rows, block_tokens=0, **fields):
    traffic = TrafficBuilder()
    for row in rows:
        traffic.add(*row)
    return Load.of_traffic(traffic.build(block_tokens=block_tokens), **fields)


def in_ms(column):
    return [time_ns / MS for time_ns in column]


def test_a_lone_request_takes_the_frontend_its_chunks_and_a_step_for_each_later_token():
    service = Service(pool(), Frontend(request_ns=MS, token_ns=1000, latency_ns=5 * MS))
    run = simulate(service, trace((0, 3000, 100)))
    first_ms = (1 + 3 + 5) + (2 * 10 + 3000 * 0.04)
    assert (in_ms(run.first_ns), in_ms(run.end_ns)) == ([first_ms], [first_ms + 99 * 10])
    assert (run.steps, run.computed_tokens) == (2 + 99, 3000 + 99)


@pytest.mark.parametrize(("overlaps", "first_ms"), [(False, 110 + 50), (True, 120 + 50)])
def test_a_late_prompt_waits_for_the_steps_already_scheduled_and_stalls_the_others(
    overlaps, first_ms
):
    run = simulate(Service(pool(overlaps_steps=overlaps)), trace((0, 1000, 50), (0.105, 1000, 1)))
    assert in_ms(run.first_ns) == [50, first_ms]
    assert run.end_ns[0] / MS == 50 + 49 * 10 + 40


def test_an_engine_that_does_not_mix_stops_decoding_for_a_prompt():
    service = Service(pool(policy=SchedulerPolicy(mixes_prefill=False)))
    run = simulate(service, trace((0, 1000, 50), (0.105, 1000, 1)))
    assert run.end_ns[0] / MS == 50 + 49 * 10 + 50


def test_without_chunking_a_prompt_waits_for_a_step_with_room():
    load = trace((0, 1500, 1), (0, 1000, 1))
    assert in_ms(simulate(Service(pool(chunks_prefill=False)), load).first_ns) == [70, 120]
    assert in_ms(simulate(Service(pool()), load).first_ns) == [91.92, 120]


def test_a_full_cache_preempts_the_newest_request_unless_replies_are_reserved():
    load = trace((0, 64, 33), (0, 64, 33))  # Each prompt takes 4 blocks, and each reply 2 more.
    run = simulate(Service(pool(blocks=10)), load)
    # Its 5 blocks are freed, and one is taken. So it computes one block again, and one new token.
    assert (list(run.preemptions), run.computed_tokens) == ([0, 1], 2 * 96 + 16)
    run = simulate(Service(pool(blocks=10, policy=SchedulerPolicy(reserves_replies=1))), load)
    assert (sum(run.preemptions), run.most_running, run.limit) == (0, 1, "cache")


def test_a_queue_is_blamed_on_the_cache_even_while_long_prompts_fill_the_steps():
    load = Load(8000, 20, 16)
    assert simulate(Service(pool(blocks=1600)), load).limit == "cache"
    assert simulate(Service(pool()), load).limit == "max_num_batched_tokens"


def test_the_prefix_that_was_used_longest_ago_is_evicted_from_its_end():
    rows = [(second, 65, 1, [name, 99]) for second, name in enumerate([1, 2, 1, 3, 1, 2])]
    run = simulate(Service(pool(blocks=11)), trace(*rows, block_tokens=64))
    assert list(run.cached_tokens) == [0, 0, 64, 0, 64, 32]
    uncached = replace(pool(), cache=CacheLayout(11, 16, 1, keeps_prefixes=False))
    assert not any(simulate(Service(uncached), trace(*rows, block_tokens=64)).cached_tokens)


def test_drafts_that_are_kept_save_steps():
    drafting = replace(pool(), cache=CacheLayout(1 << 20, 16, 1, draft_tokens=3))
    for acceptance, steps in ((0, 120), (1, 30), (0.5, 64)):  # 1 + 1/2 + 1/4 + 1/8 is 120 / 64.
        run = simulate(Service(drafting), trace((0, 100, 121), acceptance=acceptance))
        assert (run.steps, run.computed_tokens) == (1 + steps, 100 + 4 * steps)


def test_the_chunks_of_a_prompt_overlap_in_a_pipeline():
    staged = pool(stages=2, stage_share=0.5, max_num_batched_tokens=1000)
    run = simulate(Service(staged), trace((0, 3000, 11)))
    assert (in_ms(run.first_ns), in_ms(run.end_ns)) == ([4 * 25], [4 * 25 + 10 * 10])


@pytest.mark.parametrize(("lockstep", "stall_ms"), [(False, 0), (True, 40)])
def test_ranks_that_step_together_wait_for_each_others_prompts(lockstep, stall_ms):
    run = simulate(Service(pool(ranks=2, lockstep=lockstep)), trace((0, 1000, 50), (0.1, 1000, 1)))
    assert run.end_ns[0] / MS == 50 + 49 * 10 + stall_ms


def test_separate_pools_add_the_transfer_and_spare_decoding_every_stall():
    service = Service(pool(), prefill=pool(), transfer_ns=lambda tokens: 7000 * tokens)
    run = simulate(service, trace((0, 1000, 50), (0.105, 1000, 50)))
    # The second cache arrives at 105 + 50 + 7 ms, during the step that ends at 167 ms.
    assert in_ms(run.first_ns) == [50 + 7 + 10, 167 + 10]
    assert in_ms(run.end_ns) == [67 + 490, 177 + 490]


def test_each_router_does_what_its_name_says():
    rows = [(0, 64, 500, [1]), (1, 64, 1, [2]), (2, 64, 1, [2]), (3, 64, 1, [1])]
    workers = {
        router: list(
            simulate(
                Service(pool()), trace(*rows, block_tokens=64, replicas=2, router=router)
            ).worker
        )
        for router in ("round-robin", "least-loaded", "prefix-aware")
    }
    assert workers == {
        "round-robin": [0, 1, 0, 1],
        "least-loaded": [0, 1, 1, 1],
        "prefix-aware": [0, 1, 1, 0],
    }


def test_a_request_longer_than_the_context_is_rejected_and_its_client_goes_on():
    load = trace((None, 90, 10), (None, 90, 11), (None, 10, 10), concurrency=1)
    run = simulate(Service(pool(max_model_len=100)), load)
    assert (run.rejected, Metrics(run, load).served) == ([1], [0, 2])
    assert Metrics(run, load).share_within(Targets(ttft_ms=12)) == 1 / 3


@pytest.mark.parametrize("utilisation", [0.3, 0.7])
def test_waits_agree_with_the_pollaczek_khinchine_formula(utilisation):
    load = Load(1000, 6, equal_lengths=True, rate=10 * utilisation, num_requests=10_000)
    run = simulate(Service(pool(max_num_seqs=1)), load)  # Each request takes 100 ms.
    wait_ms = Metrics(run, load).mean_ns(run.sent_ns, run.start_ns) / MS
    assert wait_ms == pytest.approx(100 * utilisation / (2 * (1 - utilisation)), rel=0.08)


def test_percentiles_are_interpolated_as_the_benchmarks_are():
    load = trace(*((second, 250 * (second + 1), 3) for second in range(5)))
    latency = Metrics(simulate(Service(pool()), load), load).latency
    assert (latency.ttft_ms.mean, latency.ttft_ms.p50, latency.ttft_ms.p90) == (40, 40, 56)
    assert (latency.tpot_ms.p99, latency.itl_ms.p99, latency.e2e_ms.p99) == (10, 10, 79.6)


def test_a_few_waves_stand_for_a_long_closed_loop():
    load = Load(500, 200, 32, num_requests=32 * 30)
    whole, short = (
        Metrics(simulate(Service(pool()), load, most_waves=waves), load) for waves in (None, 8)
    )
    assert len(short.served) == load.requests
    assert short.at_ms(None) == pytest.approx(whole.at_ms(None), rel=0.1)
    assert short.requests_per_s == pytest.approx(whole.requests_per_s, rel=0.02)


def test_the_peak_rate_is_that_of_a_batch_that_is_always_full():
    # Eight requests take 99 steps together, and each brings a prompt of 40 ms and a step's slot.
    peak = peak_requests_per_s(Service(pool(max_num_seqs=8)), Load(1000, 100, replicas=3))
    assert peak == pytest.approx(3 * 8 / (100 * 0.01 + 8 * 0.04), rel=0.03)


def test_the_slower_pool_sets_the_peak_rate():
    # One prefill worker fills 2,048 tokens in 91.92 ms. Each decode worker ends 8 a second.
    for workers, peak in ((2, 16), (4, 2.048 / 0.09192)):
        service = Service(pool(max_num_seqs=8, workers=workers), prefill=pool())
        assert peak_requests_per_s(service, Load(1000, 100)) == pytest.approx(peak, rel=0.03)


@pytest.mark.parametrize("most", [0, 0.7, 41, 99.5])
def test_bisection_finds_the_highest_rate_from_below(most):
    assert 0.98 * most <= highest_rate(lambda rate: rate <= most, 100, None) <= most


def drawn(seed, stages=(1, 1, 1, 2, 3)):
    """A small service of any kind, and a load that often fills it."""
    pick = Random(seed).choice

    def sloped_ns(shape):
        return step_ns(shape) + 300 * shape.decode_context_tokens + 1000 * shape.routed_rows

    block_tokens, drafts = pick((1, 16, 64)), pick((0, 0, 2))
    bounded = pick(((), (), (KvGroup(Cache(state_bytes=1), 16, 2),)))
    ranks, staged = pick((1, 1, 3)), pick(stages)
    policy = SchedulerPolicy(
        mixes_prefill=pick((True, True, False)),
        balances_ranks=pick((False, True)),
        reserves_replies=pick((0, 0, 0, 0.1, 1)),
    )
    blocks = pick((1200, 1200, 2000, 100_000)) // block_tokens
    drawn_pool = pool(
        step_ns=sloped_ns,
        cache=CacheLayout(blocks, block_tokens, 1, bounded, drafts, pick((True, True, False))),
        max_num_seqs=pick((4, 64, 64)),
        max_num_batched_tokens=pick((64, 512, 8192)),
        policy=policy,
        chunks_prefill=pick((True, True, False)),
        overlaps_steps=pick((True, False)),
        ranks=ranks,
        lockstep=ranks > 1 and pick((True, False)),
        stages=staged,
        stage_share=1 / staged,
    )
    service = Service(drawn_pool, Frontend(pick((0, MS)), pick((0, 4000)), pick((0, 9 * MS))))
    if pick((False, False, True)):
        service = replace(service, prefill=drawn_pool, transfer_ns=lambda tokens: 9000 * tokens)
    inputs = pick((1, 100, 400))
    return service, Load(
        inputs,
        pick((1, 60, 200, 200)),
        **pick(({"concurrency": 12}, {"rate": 3}, {"rate": 40, "burstiness": 0.4}, {})),
        **pick(({}, {"prefix_tokens": inputs // 2, "prefix_groups": 3}, {"distinct_prompts": 7})),
        acceptance=0.6,
        length_spread=pick((0, 0.9)),
        num_requests=60,
        replicas=pick((1, 1, 2)),
        router=pick(("round-robin", "least-loaded", "prefix-aware")),
        seed=seed,
    )


def test_the_drawn_runs_preempt_and_share_prefixes():
    runs = [simulate(*drawn(seed)) for seed in SEEDS]
    assert sum(any(run.preemptions) for run in runs) >= 5
    assert sum(any(run.cached_tokens) for run in runs) >= 10


@pytest.mark.parametrize("seed", SEEDS)
def test_every_request_ends_once_and_tokens_are_conserved(seed, monkeypatch):
    (service, load), ends, end = drawn(seed), Counter(), simulator._Simulation._end

    def counted(self, request, rank, now_ns):
        ends[request.index] += (ended := end(self, request, rank, now_ns))
        assert not ended or request.made_tokens >= request.output_tokens
        return ended

    monkeypatch.setattr(simulator._Simulation, "_end", counted)
    run = simulate(service, load)
    assert ends == dict.fromkeys(range(60), 1)
    for times in zip(run.sent_ns, run.ready_ns, run.first_ns, run.end_ns, strict=True):
        assert list(times) == sorted(times)
    if not service.pool.cache.draft_tokens:
        assert sum(run.gaps.values()) == sum(run.output_tokens) - 60
        needed = sum(run.input_tokens) - sum(run.cached_tokens) + sum(run.output_tokens) - 60
        again = run.computed_tokens - needed - (60 if service.prefill else 0)
        assert again >= 0 if any(run.preemptions) else again == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_blocks_are_conserved(seed):
    service, load = drawn(seed)
    layout = service.pool.cache
    rank = Scheduler(service.pool, 1.75 if layout.draft_tokens else 1, prefill_only=False)
    rank.waiting += requests_of(load, 60)
    step = 0
    while rank.waiting or rank.running:
        rank.schedule(step, step + service.pool.stages + 1, admits=True)
        rank.preempted.clear()
        step += 1
        assert 0 <= rank.cache.free_bytes <= layout.total_bytes
        assert rank.rows <= service.pool.max_num_batched_tokens
        assert len(rank.running) <= service.pool.max_num_seqs
        assert (rank.cache.free_bytes < layout.total_bytes) == bool(rank.running)


@pytest.mark.parametrize("seed", SEEDS[:30])
def test_littles_law_holds_between_the_steps_and_the_requests(seed):
    """The sequences in each step, over time, add up to the time that requests spend decoding."""
    _, load = drawn(seed)
    run = simulate(Service(pool(overlaps_steps=seed % 2)), load, logs_steps=True)
    in_steps = sum(each.shape.decode_sequences * (each.end_ns - each.start_ns) for each in run.log)
    assert in_steps == sum(run.end_ns) - sum(run.first_ns)


@pytest.mark.parametrize("seed", SEEDS)
def test_skipping_steps_gives_what_stepping_gives(seed):
    service, load = drawn(seed, stages=(1,))
    skipped, stepped = (
        simulate(service, load, skips=skips, logs_steps=True) for skips in (True, False)
    )
    for name in (
        "first_ns",
        "end_ns",
        "steps",
        "computed_tokens",
        "preemptions",
        "cached_tokens",
        "worker",
    ):
        assert getattr(skipped, name) == getattr(stepped, name)
    assert len(stepped.log) == stepped.steps


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_most_steps_are_skipped_and_a_pipeline_keeps_its_pace(stages):
    service = Service(pool(stages=stages, stage_share=1 / stages, overlaps_steps=True))
    load = Load(1000, 1000, rate=1, num_requests=60)
    skipped, stepped = (
        simulate(service, load, skips=skips, logs_steps=True) for skips in (True, False)
    )
    assert len(skipped.log) < len(stepped.log) / 4
    assert Metrics(skipped, load).at_ms(None) == pytest.approx(
        Metrics(stepped, load).at_ms(None), rel=0.02
    )


def test_a_seed_gives_the_same_bytes_on_every_python():
    def digest(seed):
        load = Load(700, 90, rate=9, burstiness=0.4, num_requests=300, seed=seed)
        return sha256(repr(list(simulate(Service(pool()), load).end_ns)).encode()).hexdigest()[:12]

    assert digest(0) == "f9ede497e652" != digest(1)


def test_samples_of_the_queue_cover_a_long_run_evenly():
    run = simulate(Service(pool()), Load(64, 8, rate=20, num_requests=4000))
    quarters = Counter(int(4e9 * sample.time_s / max(run.end_ns)) for sample in run.samples)
    assert min(quarters[quarter] for quarter in range(4)) > len(run.samples) / 8
