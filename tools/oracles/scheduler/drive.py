"""Drive vLLM's scheduler as its engine core does, with a clock in place of a GPU.

This runs inside the oracle's Python. It reads one JSON case a line, and prints one answer a line.
"""

import gc
import json
import sys
from collections import deque
from random import Random
from types import SimpleNamespace

from tools.oracles.engine import start
from tools.oracles.engine.gpu import always, plug_in


def make_scheduler(words):
    config = start.configure(start.parse(words))
    cache = start.size_cache(config, start.load(config), config.cache_config.kv_cache_memory_bytes)
    named = start.named
    block, hashed = named("v1.core.kv_cache_utils.resolve_kv_cache_block_sizes")(cache, config)
    hash_of = named("utils.hashing.get_hash_fn_by_name")(
        config.cache_config.prefix_caching_hash_algo
    )
    named("v1.core.kv_cache_utils.init_none_hash")(hash_of)
    scheduler = config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=cache,
        structured_output_manager=SimpleNamespace(
            should_advance=always(False), accept_tokens=always(True)
        ),
        block_size=block,
        hash_block_size=hashed,
    )
    hasher = named("v1.core.kv_cache_utils.get_request_block_hasher")(hashed, hash_of)
    return config, scheduler, hasher if config.cache_config.enable_prefix_caching else None


def prompt_of(index, tokens, segments):
    """Token ids that two prompts share exactly as far as their segments agree."""
    ids, path = [], ""
    for name, end in [*segments, (f"own {index}", tokens)]:
        path += f"/{name}"
        ids += Random(path).choices(range(1000, 30000), k=end - len(ids))
    return ids


def drive(words, requests, clients, step_ns, row_ns):
    config, scheduler, hasher = make_scheduler(words)
    request_of = start.named("v1.request.Request")
    sampling = start.named("sampling_params.SamplingParams")
    output_of = start.named("v1.outputs.ModelRunnerOutput")
    stages, depth = config.parallel_config.pipeline_parallel_size, config.max_concurrent_batches
    due, flight, sent = deque(requests), deque(), []
    idle_since, stage_free_ns = deque([0] * (clients or len(due))), [0] * stages
    sent_ns, first_ns = [], {}
    now_ns = steps = tokens = most_running = stalled = 0
    while due or flight or scheduler.has_requests():
        if not (flight or scheduler.has_requests()):
            now_ns = max(now_ns, due[0][0])
        while due and idle_since and due[0][0] <= now_ns:
            due_ns, inputs, outputs, segments = due.popleft()
            prompt = prompt_of(len(sent), inputs, segments)
            wanted = sampling(max_tokens=outputs, ignore_eos=True)
            sent.append(request_of(str(len(sent)), prompt, wanted, None, block_hasher=hasher))
            sent_ns.append(max(due_ns, idle_since.popleft()))
            scheduler.add_request(sent[-1])
        if scheduler.has_requests():
            step = scheduler.schedule()
            ids, rows, end_ns = (
                list(step.num_scheduled_tokens),
                step.total_num_scheduled_tokens,
                now_ns,
            )
            for stage in range(stages if rows else 0):
                end_ns = max(end_ns, stage_free_ns[stage]) + (step_ns + row_ns * rows) / stages
                stage_free_ns[stage] = end_ns
            # Replies differ even where prompts are the same, as sampled ones do.
            prefilling = {each for each in ids if scheduler.requests[each].is_prefill_chunk}
            sampled = [[] if each in prefilling else [100 + int(each)] for each in ids]
            fields = {"req_ids": ids, "sampled_token_ids": sampled}
            if "req_id_to_index" in output_of.__dataclass_fields__:
                fields["req_id_to_index"] = {each: index for index, each in enumerate(ids)}
            flight.append((end_ns, step, output_of(**fields)))
            steps, tokens = steps + bool(rows), tokens + rows
            stalled = 0 if rows else stalled + 1
            assert stalled < 100, "the scheduler makes no progress"
            most_running = max(most_running, len(scheduler.running))
            if len(flight) < depth:
                continue
        end_ns, step, output = flight.popleft()
        now_ns = max(now_ns, end_ns)
        for batch in scheduler.update_from_output(step, output).values():
            for result in batch.outputs:
                first_ns.setdefault(int(result.request_id), now_ns)
                if result.finish_reason is not None:
                    idle_since.append(now_ns)
    waits_ns = [first_ns[index] - time_ns for index, time_ns in enumerate(sent_ns)]
    return {
        "steps": steps,
        "computed_tokens": tokens,
        "preemptions": sum(request.num_preemptions for request in sent),
        "most_running": most_running,
        "ttft_ms": round(sum(waits_ns) / len(waits_ns) / 1e6, 3),
    }


def main(device):
    answers, sys.stdout = sys.stdout, sys.stderr
    plug_in(device)
    gc.disable()  # Each collection would walk all of torch's objects again.
    for line in sys.stdin:
        print(json.dumps(drive(**json.loads(line))), file=answers, flush=True)
        gc.collect()
        gc.freeze()


if __name__ == "__main__":
    main(sys.argv[1])
