"""What `met diagnose` says of real benchmark runs whose cause of a gap is known, and hidden."""

from collections import Counter
from math import isfinite

from msgspec.structs import replace

from met.commands.diagnose.benchmark import explanations, simulated
from met.errors import MetError
from met.measurements.replay import Replayer
from met.measurements.serving_rows import SERVING_COLUMNS, Measurement, measurement_of
from met.measurements.timings import read_sheet
from met.render.text import markdown_table
from met.tree import Tree
from met.workspace import Workspace
from tools.bench import harness

MOST_RUNS = 24  # This many of each group are taken, evenly spaced.
NO_CAUSE = ("as_predicted", "gap_unexplained")


def groups() -> dict[tuple[str, str], list[Measurement]]:
    """Runs with their cause taken out of their description, by their group and that cause."""
    cached, eager, plain = [], [], []
    for table in ("traffic_runs", "field_runs"):
        sheet = read_sheet(harness.SHARED / "measurements" / f"{table}.csv", SERVING_COLUMNS)
        for row in range(len(sheet)):
            run, regime = measurement_of(sheet, row, 0.1), sheet.text(row, "regime")
            if run.load.distinct_prompts and not run.replay_file:
                cached.append(replace(run, load=replace(run.load, distinct_prompts=0)))
            elif regime == "eager":
                settings = replace(run.settings, enforce_eager=False)
                workers = replace(run.workers, settings=settings, flags="")
                eager.append(replace(run, workers=workers))
            elif regime == "steady" and run.statistic == "mean":
                plain.append(run)
    return {
        ("Prompts that repeat", "cache_hits"): cached,
        ("No CUDA graphs", "no_graphs"): eager,
        ("Nothing unusual", ""): plain,
    }


def section() -> str:
    replayer, rows = Replayer(Workspace(Tree(), checkpoints=harness.SHARED / "checkpoints")), []
    for (name, cause), runs in groups().items():
        said: Counter[str] = Counter()
        for run in runs[:: -(-len(runs) // MOST_RUNS)]:
            measured = {column: time for column, time in run.times_ms.items() if isfinite(time)}
            try:
                predicted = simulated(replayer, run)
            except MetError:
                continue
            code = next(explanations(replayer, run, measured, predicted, "")).code
            said[code if code in NO_CAUSE else "right" if code == cause else "wrong"] += 1
        rows.append([name, said.total(), *(said[key] for key in (*NO_CAUSE, "right", "wrong"))])
    header = ("Runs", "Count", "No gap", "Unexplained", "The known cause", "Another cause")
    return f"""\
These are published runs, with the cause hidden from `met diagnose`. The serving calibration has
seen them, with their causes. No published run hides a slower link, so that cause and saturation are
tested only on simulated runs.

{markdown_table(header, rows)}"""
