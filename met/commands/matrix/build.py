"""Make the goldens that `INSTANCES.toml` asks for: plans, the matrix and its cells' reports."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from met.checkpoint.pins import find_pin
from met.commands.findings import verdict_word, yes_or_no
from met.commands.plan.build import StepChoice, plan_model
from met.commands.plan.document import PlanDocument
from met.commands.plan.file import plan_file
from met.commands.plan.text import execution_words, main_groups, microseconds, plan_markdown
from met.errors import MetError
from met.files import error_at
from met.loader.instances import FILE, Instance, Instances, file_name, read_instances
from met.progress import Progress
from met.render.text import Row, markdown_table, size
from met.workspace import Subject, Workspace

MATRIX = "hw/MATRIX.md"
REGENERATE = "met circuit matrix"
FENCE = "~~~~"  # No line of a plan starts with this.
_HEADER = (
    *("model", "device", "GPUs", "starts", "runs", "fits", "execution"),
    *("weights", "cache", "roofline", "estimate", "digest"),
)


class Cell(Struct, frozen=True):
    model: str
    device: str
    path: str  # This is the path of the cell's report, under plans/.
    plan: PlanDocument


class Golden(Struct, frozen=True):
    text: str
    plan: PlanDocument | None


class Goldens(Struct, frozen=True):
    files: dict[str, Golden]  # The keys are paths under plans/.
    cells: tuple[Cell, ...]


def make_goldens(workspace: Workspace, progress: Progress) -> Goldens:
    path = workspace.tree.top / FILE
    if not path.is_file():
        raise MetError("is missing", file=path, fix="write one; `met init` makes an example")
    instances = read_instances(path)
    saved = [
        (instance, device, StepChoice(mode, rows, instance.context))
        for instance in instances.instance
        for device in instance.devices
        for mode, counts in instance.goldens.items()
        for rows in counts
    ]
    grid = [(row, device) for row in _rows(instances) for device in instances.matrix.devices]
    files: dict[str, Golden] = {}
    cells: list[Cell] = []

    def keep(name: str, text: str, plan: PlanDocument) -> None:
        if files.setdefault(name, Golden(text, plan)).plan is not plan:
            raise MetError(f"asks for plans/{name} twice", file=path, fix="keep one of the two")
        progress(len(files), len(saved) + len(grid))

    for instance, name, shown in saved:
        with blamed_on(path, instance, name):
            plan = plan_model(subject_of(workspace, instance), name, shown).document
        folder = file_name(path, plan.device.id, "devices")
        stem = file_name(path, instance.id, "id")
        keep(f"{folder}/{stem}-{shown.mode}-n{shown.rows}.plan", plan_file(plan), plan)
    for instance, name in grid:
        with blamed_on(path, instance, name):
            shown = StepChoice(context_tokens=instance.context)
            plan = plan_model(subject_of(workspace, instance), name, shown, grow=True).document
        stem = file_name(path, instance.id.replace("/", "--"), "matrix")
        report = f"hw/{file_name(path, plan.device.id, 'matrix.devices')}/{stem}.md"
        keep(report, cell_markdown(plan), plan)
        cells.append(Cell(instance.id, plan.device.id, report, plan))
    if cells:
        files[MATRIX] = Golden(cells_markdown(tuple(cells)), None)
    return Goldens(files, tuple(cells))


def _rows(instances: Instances) -> list[Instance]:
    matrix, by_id = instances.matrix, {entry.id: entry for entry in instances.instance}
    plain = [Instance(id=name, checkpoint=name, **matrix.changed()) for name in matrix.checkpoints]
    return [*(by_id[name] for name in matrix.instances), *plain]


def subject_of(workspace: Workspace, instance: Instance) -> Subject:
    """A folder is found from the tree, so that goldens do not depend on where `met` is run."""
    folder = workspace.tree.top.parent / instance.checkpoint
    if folder.exists() and not find_pin(workspace.tree, instance.checkpoint):
        return Subject(workspace, str(folder), instance)
    return Subject(workspace, instance.checkpoint, instance)


@contextmanager
def blamed_on(path: Path, instance: Instance, device: str) -> Iterator[None]:
    """Point an error that names no file of the tree at the entry that led to it."""
    try:
        yield
    except MetError as error:
        if isinstance(error.file, Path):
            raise
        text = device if repr(device) in error.cause else instance.id
        field = ": ".join(filter(None, (f"{instance.id} on {device}", error.field)))
        raise error_at(path, field, error.cause, fix=error.fix, near=f'"{text}"') from None


def execution_summary(plan: PlanDocument) -> str:
    """Say how the quantised layers run or, if there are none, how every layer does."""
    if not plan.has_kernels:
        return "no kernel"
    products = [group for group in main_groups(plan) if group.weight_format != "none"]
    quantised = [group for group in products if "/" in group.weight_format] or products
    words = (
        f"{group.weight_format.partition('/')[0]} {execution_words(group.execution)}"
        for group in quantised
    )
    return ", ".join(sorted(set(words)))


def cells_markdown(cells: tuple[Cell, ...]) -> str:
    def row(cell: Cell) -> Row:
        plan = cell.plan
        return (
            *(cell.model, cell.device, plan.layout.gpus, verdict_word(plan.verdict)),
            *(yes_or_no(plan.runs), yes_or_no(plan.memory.fits), execution_summary(plan)),
            *map(size, (plan.memory.weights_bytes, plan.memory.kv_cache_bytes)),
            f"{microseconds(plan.time.roofline_us)} ({plan.device.roofline})",
            microseconds(plan.time.estimate_us),
            plan.digest[:8],
        )

    head, rule, *rows = markdown_table(_HEADER, map(row, cells)).splitlines()
    linked = (
        f"{line} [open]({cell.path.removeprefix('hw/')}) |"
        for line, cell in zip(rows, cells, strict=True)
    )
    intro = (
        f"Written by `{REGENERATE}`. Each row is one decode step, on the fewest GPUs that hold\n"
        "the model. Sizes are those of one GPU."
    )
    return "\n".join(
        ["# Models and devices\n", f"{intro}\n", f"{head} report |", f"{rule} --- |", *linked, ""]
    )


def cell_markdown(plan: PlanDocument) -> str:
    """The plan itself follows the report, so that a later check can say what moved."""
    saved = f"{FENCE}text\n{plan_file(plan)}{FENCE}\n"
    return f"{plan_markdown(plan)}\n<details><summary>Plan</summary>\n\n{saved}\n</details>\n"
