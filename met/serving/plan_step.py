"""Lay a priced plan out on streams: launch, compute, the links between GPUs and host copies."""

from collections.abc import Callable

from met.circuit import ops
from met.circuit.graph import Block
from met.cost.plan_pricing import PricedPlan, PricedSite
from met.planner.memory import MemoryFit
from met.serving.transfers import fetch_ns, fetched_bytes, send_ns
from met.timeline.stream import COMPUTE, HOST, LAUNCH, LINK, Item, Repeat, Task, Work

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
            sent_ns = send_ns(plan.circuit, device, plan.step.rows)
            items.append(Task(f"send to stage {index}", LINK, sent_ns, last))
            last = (f"send to stage {index}",)
        for block in blocks:
            sites = by_nodes[id(block.nodes)]
            fetch: list[Task] = []
            if size := fetched_bytes(block, held, stage, plan.step):
                work = Work(loaded_bytes=size)
                fetch = [Task("fetch weights", HOST, fetch_ns(device, size), last, work=work)]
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
            task = Task(each.site.name, mine, duration_ns(each), tuple(after), work=work)
            tasks.append(task)
            sources, start = (task,), ()  # only the block's first task waits for `start`
        made_by |= dict.fromkeys((edge.name for edge in node.outputs), sources)
    return tasks


def _is_head(block: Block) -> bool:
    return block.part == "head"
