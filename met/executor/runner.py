"""Run a program on an executor, for one sequence: pin, submit, release and flush."""

from collections.abc import Callable, Collection, Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from met.circuit import ops
from met.circuit.graph import Circuit, Node, Weight
from met.circuit.step import Batch, Step
from met.errors import MetError
from met.executor.program import Program, ProgramStage
from met.executor.protocol import Call, Executor, LastRow, Stack, Unsupported, Value
from met.executor.quantise import ELEMENTS, Array, Quantised, Tensor
from met.formats import parse_format
from met.progress import Progress, silent

LoadWeight = Callable[[Weight, int | None], Tensor | Stack]  # of a weight and its layer


class _LoadedNode(Struct, frozen=True):
    """A node with its weights on the device. `call` lacks what changes from step to step."""

    node: Node
    call: Call
    last_uses: tuple[str, ...]  # edges that no later node reads


def refuse_unsupported(circuit: Circuit, executor: Executor) -> None:
    """Name everything in a circuit that cannot be run. It needs no weights."""
    reasons: dict[str, str] = {}
    for node in circuit.nodes():
        if refusal := executor.unsupported(node.op):
            reasons.setdefault(refusal.reason, node.site)
    if reasons:
        raise MetError(
            "cannot be run; unsupported: "
            + ", ".join(f"{reason} at {site}" for reason, site in reasons.items()),
            file=circuit.model.checkpoint,
            fix="`met plan` still plans it; docs/run.md lists the ops that run",
        )


def refuse_format(format: str) -> None:
    parsed = parse_format(format)
    if parsed.quantised and parsed.element not in ELEMENTS:
        raise MetError(f"{parsed} has no quantiser", fix=f"use one of {', '.join(ELEMENTS)}")


class Runner:
    def __init__(
        self, program: Program, executor: Executor, load: LoadWeight, progress: Progress
    ) -> None:
        self.executor, self._program, self._load = executor, program, load
        self._shared: dict[str, Value] = {}  # a tied head finds the embedding here
        self._caches: dict[str, Value] = {}
        self._stages: list[tuple[ProgramStage, list[_LoadedNode]]] = []
        self._queued = self._queued_bytes = self._position = 0
        self.planned_flops = 0  # the circuit's own count of the steps so far
        for stage in program.stages:
            self._stages.append((stage, list(self._bind(stage))[::-1]))
            progress(len(self._stages), len(program.stages))

    def start(self, tokens: int) -> None:
        """Begin a sequence of up to this many tokens."""
        for cache in self._caches.values():
            self.executor.release(cache)
        self._position = 0
        self._caches = {
            call.site: self.executor.reserve(call.site, call.op, tokens)
            for _, nodes in self._stages
            for call in (loaded.call for loaded in nodes)
            if call.op.caches()
        }

    def forward(
        self, tokens: list[int], *, every_logit: bool = False, progress: Progress = silent
    ) -> Array:
        """Continue the sequence. Gives the last token's logits, or a row for each token."""
        x: Value | Array = np.array(tokens, np.int32)[:, None]
        for done, (stage, nodes) in enumerate(self._stages, 1):
            if stage.block.part == "head" and not every_logit and len(tokens) > 1:
                (last,) = self._submit(Call("last_row", LastRow(), (x,), (x.shape[1],)))
                self._release(x)
                x = last
            y = self._run(nodes, x, self._position + len(tokens) - x.shape[0])
            self._release(x)
            x = y
            progress(done, len(self._stages))
        self._position += len(tokens)
        step = Step((Batch(1, len(tokens), self._position),), every_logit)
        self.planned_flops += self._program.circuit.flops(step)
        logits = self.read(y)
        self._release(y)
        return logits[:, : self._program.circuit.model.vocab]

    def run_alone(self, x: Array) -> Array:
        """Pass a whole new sequence through a program of one stage."""
        ((stage, nodes),) = self._stages
        self.start(len(x))
        y = self._run(nodes, x, 0)
        result = self.read(y)
        self._release(y)
        return (
            result[:, : self._program.circuit.model.vocab] if stage.block.part == "head" else result
        )

    def read(self, value: Value | Array) -> Array:
        if not isinstance(value, Value):
            return value
        self._flush()
        return self.executor.read(value)

    def _bind(self, stage: ProgramStage) -> Iterator[_LoadedNode]:
        """Load the last node first, as a `Quantise` takes its scale from the product after it."""
        needed = {"hidden", "tokens", stage.instructions[-1].node.outputs[-1].name}
        input_scale = 0.0
        for index, instruction in reversed(list(enumerate(stage.instructions))):
            node = instruction.node
            format = node.outputs[0].format
            refuse_format(format)
            routes = isinstance(node.op, ops.Route)  # its experts' numbers must stay exact
            call = Call(
                site=stage.site(index),
                op=node.op,
                inputs=(),
                widths=tuple(edge.width for edge in node.outputs),
                execution=instruction.execution,
                format="fp32" if routes else format,
                rounds=self._program.rounds,
                input_scale=input_scale if isinstance(node.op, ops.Quantise) else 0.0,
            )
            weights, input_scale = self._upload(call, node, stage.layer)
            edges = dict.fromkeys(edge.name for edge in (*node.inputs, *node.outputs))
            last_uses = tuple(name for name in edges if name not in needed)
            needed.update(edges)
            yield _LoadedNode(node, replace(call, weights=weights), last_uses)

    def _upload(self, call: Call, node: Node, layer: int | None) -> tuple[tuple[Value, ...], float]:
        """A node's weights, and the largest scale that they store for their common input."""
        values, scales = [], [0.0]
        for weight in node.weights:
            name = weight.name.replace("{layer}", str(layer))
            if name not in self._shared:
                data = self._load(weight, layer)
                if not isinstance(node.op, ops.Moe) or weight != node.matrices[-1]:
                    parts = data if isinstance(data, tuple) else (data,)
                    scales += [each.input_scale for each in parts if isinstance(each, Quantised)]
                self._shared[name] = self.executor.upload(
                    call.site, data, weight.bytes, call.execution
                )
            values.append(self._shared[name])
        return tuple(values), max(scales)

    def _run(self, nodes: list[_LoadedNode], x: Value | Array, position: int) -> Value:
        edges = {"hidden": x, "tokens": x}
        for loaded in nodes:
            inputs = tuple(edges[edge.name] for edge in loaded.node.inputs)
            cache = self._caches.get(loaded.call.site)
            results = self._submit(
                replace(loaded.call, inputs=inputs, cache=cache, position=position)
            )
            edges.update(zip((edge.name for edge in loaded.node.outputs), results, strict=True))
            for name in loaded.last_uses:
                self._release(edges.pop(name))
        return results[-1]

    def _submit(self, call: Call) -> tuple[Value, ...]:
        profile, call_bytes = self.executor.profile, call.queued_bytes
        full = self._queued >= min(profile.queue_depth, profile.deadline_ticks)
        if full or self._queued_bytes + call_bytes > profile.queue_bytes:
            self._flush()
        results = self.executor.submit(call)
        if isinstance(results, Unsupported):
            raise MetError(
                f"unsupported: {results.reason}", field=call.site, fix="choose another --executor"
            )
        self._queued += 1
        self._queued_bytes += call_bytes
        return results

    def _flush(self) -> None:
        if self._queued:
            self.executor.flush()
        self._queued = self._queued_bytes = 0

    def _release(self, value: Value | Array) -> None:
        if isinstance(value, Value):
            self.executor.release(value)


class Generation(Struct, frozen=True):
    tokens: list[int]
    stop: str  # length, eos, or not_finite
    prompt_logits: Array  # of each prompt token if that was asked for, else of the last


def generate(
    runner: Runner,
    prompt: list[int],
    most_tokens: int,
    progress: Progress,
    *,
    stop_tokens: Collection[int] = (),
    every_logit: bool = False,
) -> Generation:
    """Decode greedily: one prefill, then a cached step for each new token."""

    def on_stage(done: int, stages: int) -> None:
        progress(len(tokens) * stages + done, max(most_tokens, 1) * stages)

    tokens: list[int] = []
    runner.start(len(prompt) + most_tokens)
    logits = prompt_logits = runner.forward(prompt, every_logit=every_logit, progress=on_stage)
    while len(tokens) < most_tokens:
        if tokens:
            logits = runner.forward(tokens[-1:], progress=on_stage)
        if not np.isfinite(logits[-1]).all():
            return Generation(tokens, "not_finite", prompt_logits)
        tokens.append(int(logits[-1].argmax()))
        if tokens[-1] in stop_tokens:
            return Generation(tokens, "eos", prompt_logits)
    return Generation(tokens, "length", prompt_logits)
