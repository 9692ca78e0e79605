"""`met sim`: simulate one kernel's dump on a device, rank several, or fit their timings."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from met.commands.output import emit, progress, say, write
from met.commands.shared import FORMAT, DeviceOption, OutOption, TreeOption, open_tree
from met.commands.sim import ranking, report
from met.commands.sim.dumps import Dump, given_dumps, is_table, read_dump
from met.cost.conformal import DEFAULT_ALPHA, check_alpha
from met.cost.dump_model import DumpModel
from met.errors import MetError
from met.hardware.device import Device
from met.hardware.registry import load_registry
from met.kernelsim.kernel import Simulation, simulate
from met.progress import Progress, silent
from met.render.text import record_json, sections
from met.timeline.text import tree_text
from met.timeline.trace import trace_text


def sim(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", help="Mosaic, LLO or TTGIR dumps, or a CSV table that lists some."
        ),
    ],
    device: DeviceOption,
    arg: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N", help="Set a scalar of the dump, with or without its %."),
    ] = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="X,Y,Z", help="The launch grid: one for all files, or one for each."),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a timeline for Perfetto.")
    ] = None,
    fit: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Fit the table's measured_us, and save the fit here."),
    ] = None,
    alpha: Annotated[
        float, typer.Option(metavar="F", help="The share of times that may exceed the upper bound.")
    ] = DEFAULT_ALPHA,
    format: Annotated[Literal["table", "tree", "json", "csv", "html"], FORMAT] = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """Simulate one GPU or TPU kernel from its compiler dump: does it launch, and how fast is it?

    Several dumps are ranked, fastest first. For one, `--format tree` adds the folded events, and
    `--format csv` lists the stalls. To simulate a server under traffic, use `met estimate`.

    Example: met sim examples/matmul.ttgir --device h100-sxm --grid 1024
    """
    check_alpha(alpha)
    dumps = given_dumps(files, grid or [], arg or [])
    written = [path.resolve() for path in (trace, out) if path and not path.is_char_device()]
    read = {path.resolve() for path in (*files, *(dump.path for dump in dumps))}
    if len(set(written) - read) < len(written):
        cause = "the dump, --trace and --out must be different files"
        raise MetError(cause, fix="give each its own name")
    alone = len(files) == 1 and not is_table(files[0]) and fit is None
    if not alone and (trace or format in ("tree", "html")):
        cause = f"{'--trace' if trace else f'--format {format}'} shows one dump"
        raise MetError(cause, fix="give one dump, or rank them with --format table, json or csv")
    opened = open_tree(tree)
    target = load_registry(opened).device(device)
    model = DumpModel(opened, target.card, alpha)
    if alone:
        with progress(f"Simulating {files[0].name}") as update:
            result = _simulated(dumps[0], target, model, update)
        _report(result, trace, format, out)
        return
    results = []
    with progress("Simulating") as update:
        for done, dump in enumerate(dumps):
            update(done, len(dumps))
            results.append(_simulated(dump, target, model, silent))
    if fit is None:
        renderers = {"table": ranking.ranking_text, "csv": ranking.ranking_csv}
        emit(ranking.ranked(dumps, results), format, out, renderers)
    else:
        from met.commands.sim.fit import fit_and_report  # A fit needs NumPy.

        fit_and_report(dumps, results, target.card, fit, alpha, format, out)


def _simulated(dump: Dump, device: Device, model: DumpModel, update: Progress) -> Simulation:
    text = read_dump(dump.path)
    try:
        return simulate(text, device, dump.args, dump.grid, model=model, progress=update)
    except MetError as error:
        raise error.at(file=dump.path) from None


def _report(result: Simulation, trace: Path | None, format: str, out: Path | None) -> None:
    if trace is not None:
        write(trace_text(result.tree), trace)
        say(f"Wrote {trace}; open it at https://ui.perfetto.dev")
    renderers = {
        "table": report.summary_text,
        "tree": lambda result: sections(report.summary_text(result), tree_text(result.tree)),
        "json": lambda result: record_json(report.sim_document(result)),
        "csv": report.stalls_csv,
        "html": report.sim_page,
    }
    emit(result, format, out, renderers)
