"""Lay a priced plan out on streams: launch, compute, the links between GPUs and host copies."""

from collections.abc import Callable
from math import ceil

from met.circuit import ops
from met.circuit.graph import Block
from met.cost.plan_pricing import PricedPlan, PricedSite
from met.planner.memory import MemoryFit
from met.sim.stream import COMPUTE, HOST, LAUNCH, LINK, Item, Repeat, Task, Work

Duration = Callable[[PricedSite], int]


def plan_items(
    priced: PricedPlan, memory: MemoryFit, duration_ns: Duration, launch_ns: Duration | None = None
) -> list[Item]:
    """One pass, stage after stage. `launch_ns` is the host's time for each eager kernel."""
    plan = priced.plan
    layout, device = plan.circuit.layout, plan.device
    by_nodes: dict[int, list[PricedSite]] = {}
    for each in priced.sites:
        by_nodes.setdefault(id(each.site.block.nodes), []).append(each)
    items: list[Item] = []
    last: tuple[str, ...] = ()
    for index, (held, stage) in enumerate(zip(plan.circuit.stages(), memory.stages, strict=True)):
        stream = COMPUTE if layout.pp == 1 else f"stage {index}"
        blocks = sorted((each for each in held if id(each.nodes) in by_nodes), key=_is_head)
        if last and blocks:
            row_bytes = 2 * 2 * plan.circuit.model.hidden  # the hidden state and the residual
            sent_ns = ceil(plan.step.rows * row_bytes / device.peer_gb_per_s(layout.gpus))
            items.append(Task(f"send to stage {index}", LINK, sent_ns, last))
            last = (f"send to stage {index}",)
        layer_bytes = sum(
            each.count * _weight_bytes(each) for each in blocks if each.part == "layers"
        )
        for block in blocks:
            sites = by_nodes[id(block.nodes)]
            fetch: list[Task] = []
            if stage.offloaded_bytes and block.part == "layers":
                touched = sum(each.site.node.touched_bytes(plan.step) for each in sites)
                fetched = touched * min(stage.offloaded_bytes, layer_bytes) // layer_bytes
                copy_ns = ceil(fetched / device.host_gb_per_s)
                fetch = [
                    Task("fetch weights", HOST, copy_ns, last, work=Work(loaded_bytes=fetched))
                ]
            start = (*last, *(task.name for task in fetch))
            tasks = _tasks(block, sites, stream, start, duration_ns, launch_ns)
            if tasks:
                items.append(Repeat(block.count, [*fetch, *tasks], block.part))
                last = (f"end of {block.part} {len(items)}",)
                items.append(Task(last[0], stream, 0, (tasks[-1].name,)))
    return items


def _tasks(
    block: Block,
    sites: list[PricedSite],
    stream: str,
    start: tuple[str, ...],
    duration_ns: Duration,
    launch_ns: Duration | None,
) -> list[Task]:
    """A task waits for the tasks that made its inputs; its stream's order does the rest."""
    priced = {id(each.site.node): each for each in sites}
    made_by: dict[str, tuple[Task, ...]] = {}
    tasks: list[Task] = []
    for node in block.nodes:
        sources = tuple(task for edge in node.inputs for task in made_by.get(edge.name, ()))
        if each := priced.get(id(node)):
            mine = LINK if isinstance(node.op, ops.Collective) else stream
            after = [task.name for task in sources if task.stream != mine] + list(start)
            if launch_ns and (host_ns := launch_ns(each)):
                tasks.append(Task("launch", LAUNCH, host_ns))
                after.append("launch")
            work = Work(flops=each.ceiling.flops)
            sources, start = (
                (Task(each.site.name, mine, duration_ns(each), tuple(after), 0, work),),
                (),
            )
            tasks += sources
        made_by |= dict.fromkeys((edge.name for edge in node.outputs), sources)
    return tasks


def _is_head(block: Block) -> bool:
    return block.part == "head"


def _weight_bytes(block: Block) -> int:
    return sum(weight.bytes for node in block.nodes for weight in node.weights)
