"""Serving on separate prefill and decode pools. No calibrated run was served this way."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from met.serving.load import Load, Targets
from met.serving.search import grid
from met.serving.server import Phase, Server


class ServerPool(Struct, frozen=True):
    server: Server
    phase: Phase
    concurrency: int  # This is for one server.

    @property
    def gpus(self) -> int:
        return self.server.deployment.circuit.layout.gpus


class PoolPair(Struct, frozen=True):
    prefill: ServerPool
    decode: ServerPool
    prefill_servers: int
    decode_servers: int
    transfer_ms: float
    requests_per_s: float

    @property
    def gpus(self) -> int:
        return self.prefill_servers * self.prefill.gpus + self.decode_servers * self.decode.gpus


def best_pools(
    servers: Sequence[Server], load: Load, targets: Targets, max_gpus: int
) -> PoolPair | None:
    """The pair of pools with the most requests for each GPU that holds the targets at the bound."""
    halves = [each for each in servers if each.deployment.circuit.layout.gpus < max_gpus]
    prefills = [ServerPool(each, phase, 1) for each in halves if (phase := each.prefill_only(load))]
    decodes = [pool for each in halves if (pool := _fullest_decode(each, load, targets))]
    pairs = (
        pools
        for prefill in prefills
        for decode in decodes
        for pools in _mixes(prefill, decode, load, targets, max_gpus)
    )
    return max(pairs, key=lambda each: each.requests_per_s / each.gpus, default=None)


def _fullest_decode(server: Server, load: Load, targets: Targets) -> ServerPool | None:
    """The decode pool with the largest batch whose bound holds the target."""

    def pool_at(concurrency: int) -> ServerPool | None:
        phase = server.decode_only(replace(load, concurrency=concurrency))
        if phase is None or targets.overshoot(phase.upper_ms, None) > 1:
            return None
        return ServerPool(server, phase, concurrency)

    largest_first = grid(server, load)[::-1]
    index = bisect_left(largest_first, True, key=lambda count: pool_at(count) is not None)
    return pool_at(largest_first[index]) if index < len(largest_first) else None


def _mixes(
    prefill: ServerPool, decode: ServerPool, load: Load, targets: Targets, max_gpus: int
) -> Iterator[PoolPair]:
    sender, receiver = prefill.server.deployment, decode.server.deployment
    if (
        sender.circuit.kv_format != receiver.circuit.kv_format
        or prefill.gpus + decode.gpus > max_gpus
    ):
        return
    held_bytes = max(_prompt_bytes(each.server, load) for each in (prefill, decode))
    for senders in range(1, (max_gpus - decode.gpus) // prefill.gpus + 1):
        room = (max_gpus - senders * prefill.gpus) // decode.gpus
        fed = int(senders * prefill.phase.requests_per_s / decode.phase.requests_per_s)
        for receivers in sorted({min(max(count, 1), room) for count in (fed, fed + 1)}):
            gpus = senders * prefill.gpus + receivers * decode.gpus
            transfer_ms = held_bytes / sender.device.peer_gb_per_s(gpus) / 1e6
            if targets.ttft_ms is None or prefill.phase.upper_ms + transfer_ms <= targets.ttft_ms:
                requests_per_s = min(
                    senders * prefill.phase.requests_per_s,
                    receivers * decode.phase.requests_per_s,
                    senders * sender.circuit.layout.dp * 1e3 / transfer_ms,
                    receivers * receiver.circuit.layout.dp * 1e3 / transfer_ms,
                )
                yield PoolPair(prefill, decode, senders, receivers, transfer_ms, requests_per_s)


def _prompt_bytes(server: Server, load: Load) -> int:
    """What the fullest GPU sends or receives for one request. All move theirs at once."""
    stages = server.deployment.memory.stages
    return max(stage.pool.request_bytes(load.input_tokens, 1) for stage in stages)
