"""Put a benchmark's figures beside the simulator's, and look for what would explain a gap.

A cause is offered only if the simulation comes much nearer to the measurement with it.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from math import sqrt
from pathlib import Path

from msgspec.structs import asdict, replace

from met.commands.diagnose.document import DiagnoseDocument, Run, not_planned
from met.commands.launch_lines import read_line
from met.cost.conformal import DEFAULT_ALPHA
from met.errors import MetError
from met.findings import Finding
from met.measurements.benchmarks import Row, result_rows, sheet_of
from met.measurements.replay import Replayer
from met.measurements.serving_rows import TABLE_NAMES, Measurement, measurement_of
from met.serving.metrics import Metrics
from met.workspace import Workspace

Times = dict[str, float]
_LOAD = ("load", "request_rate", "concurrency", "num_prompts", "input_tokens", "output_tokens")
_FIGURE = re.compile(r"(ttft|tpot|itl|e2e)(_p\d\d)?_ms|(requests|output_tokens)_per_s")
# The first of each that a result has is compared. A ratio within the tolerance is no gap.
_TPOT, _TTFT = ("tpot_ms", "tpot_p50_ms", "itl_ms", "itl_p50_ms"), ("ttft_ms", "ttft_p50_ms")
_TPOT_TOLERANCE, _TTFT_TOLERANCE = 1.25, 1.6
_CACHED_SHARES, _OVERLOADS = (0.35, 0.65, 0.95), (0.85, 1.15, 1.4)
_CAUSES = {
    "cache_hits": (
        "prompts were found in the prefix cache",
        "Use a new --seed or a fresh server for each run, or give prefix_tokens as metadata.",
    ),
    "no_graphs": (
        "the server ran without CUDA graphs",
        "Remove --enforce-eager, and check in its log that graphs were captured.",
    ),
    "slower_link": (
        "the GPUs talk over a slower link, such as PCIe in place of NVLink",
        "Check `nvidia-smi topo -m`, and give the link as in --device ID+link=0+pcie=12.",
    ),
    "more_gpus": ("the server had more than one GPU", "Give its line as --from-command."),
    "saturation": (
        "the server was near saturation, where a little speed makes or clears a long queue",
        "Measure again at a lower rate, and leave room below the capacity of `met estimate`.",
    ),
}
_SERVER_ASSUMED = Finding(
    "server_assumed",
    "assumed",
    "The result does not give the server's flags, so one GPU and defaults are assumed.",
    "Give its line as --from-command.",
)


def diagnose_result(
    workspace: Workspace, text: str, path: Path, device: str | None, from_command: str | None
) -> DiagnoseDocument:
    given: Row = {"device": device} if device else {}
    if from_command:
        command = read_line(from_command, workspace, None)
        given |= {TABLE_NAMES.get(name, name): value for name, value in command.settings.items()}
        given |= {"model": command.checkpoint, "engine": command.engine}
    rows = [row | given for row in result_rows(text, path)]
    replayer = Replayer(workspace)
    findings: list[Finding] = []
    runs, settings = [], {}
    with workspace.show("Simulating the runs") as progress:
        for number, row in enumerate(rows, 1):
            measured = {
                n: round(v, 3)
                for n, v in row.items()
                if _FIGURE.fullmatch(n) and type(v) in (int, float)
            }
            predicted: Times = {}
            try:
                run = _measurement(row, path)
                predicted, settings = simulated(replayer, run), run.settings.changed()
                findings += explanations(replayer, run, measured, predicted, f"Run {number}")
                findings += [_SERVER_ASSUMED] if _is_server_assumed(run) else []
            except MetError as error:
                findings.append(not_planned(error))
            if row.get("failed"):
                said = f"Run {number} had {row['failed']} failed requests, which are left out."
                findings.append(Finding("failed_requests", "info", said))
            load = {name: row[name] for name in _LOAD if name in row}
            runs.append(Run(load=load, measured=measured, predicted=predicted))
            progress(number, len(rows))
    engine, _, version = str(rows[0]["engine"]).partition("@")
    return DiagnoseDocument(
        engine=engine,
        engine_version=str(rows[0].get("engine_version", version)) or None,
        checkpoint=str(rows[0]["model"]) or None,
        device=str(rows[0].get("device", "")) or None,
        started=True,
        findings=tuple(dict.fromkeys(findings)),
        settings={name: value for name, value in settings.items() if name != "engine"},
        runs=tuple(runs),
    )


def _measurement(row: Row, path: Path) -> Measurement:
    if not row["model"]:
        raise MetError("the result names no model", fix="give the server's line as --from-command")
    if "device" not in row:
        raise MetError("the result does not name the GPU", fix="give --device")
    try:
        return measurement_of(sheet_of([row], path), 0, DEFAULT_ALPHA)
    except MetError as error:
        raise MetError(f"{error.field} {error.cause}", fix=error.fix) from None


def _is_server_assumed(run: Measurement) -> bool:
    return not run.workers.flags and run.settings.given().keys() <= {"engine"}


def simulated(replayer: Replayer, run: Measurement) -> Times:
    replay = replayer.replay(run)
    metrics = Metrics(replay.simulate(), replay.load)
    times = {
        name if statistic == "mean" else name.replace("_ms", f"_{statistic}_ms"): time_ms
        for name, spread in asdict(metrics.latency).items()
        for statistic, time_ms in asdict(spread).items()
    }
    times["requests_per_s"] = round(metrics.requests_per_s, 3)
    return times | {"output_tokens_per_s": round(metrics.output_tokens_per_s, 3)}


def _ratios(measured: Times, predicted: Times) -> list[float]:
    """The factors, each 1 or more, by which TPOT and TTFT differ."""
    ratios = []
    for names in (_TPOT, _TTFT):
        shared = (name for name in names if measured.get(name) and predicted.get(name))
        ratio = next((measured[name] / predicted[name] for name in shared), 1.0)
        ratios.append(max(ratio, 1 / ratio))
    return ratios


def _misfit(measured: Times, predicted: Times) -> float:
    """TTFT counts for half, since it varies more between repeats of one run."""
    tpot, ttft = _ratios(measured, predicted)
    return tpot * sqrt(ttft)


def _alternatives(run: Measurement) -> Iterator[tuple[str, Measurement]]:
    """The run as it would be under each cause of a gap."""
    load, settings = run.load, run.settings
    for share in _CACHED_SHARES:
        cached = replace(load, prefix_tokens=round(share * load.input_tokens))
        yield "cache_hits", replace(run, load=cached)
    eager = replace(run.workers, settings=replace(settings, enforce_eager=True))
    yield "no_graphs", replace(run, workers=eager)
    for links in ("link=0", "link=0+pcie=8"):
        labels = replace(run.labels, device=f"{run.labels.device.partition('+')[0]}+{links}")
        yield "slower_link", replace(run, labels=labels)
    for tp in (2, 4, 8) if _is_server_assumed(run) else ():
        yield (
            "more_gpus",
            replace(run, workers=replace(run.workers, settings=replace(settings, tp=tp))),
        )
    for overload in _OVERLOADS if load.rate else ():
        yield "saturation", replace(run, load=replace(load, rate=overload * (load.rate or 0)))


def explanations(
    replayer: Replayer, run: Measurement, measured: Times, predicted: Times, name: str
) -> Iterator[Finding]:
    tpot, ttft = _ratios(measured, predicted)
    if tpot <= _TPOT_TOLERANCE and ttft <= _TTFT_TOLERANCE:
        yield Finding("as_predicted", "info", f"{name} is as predicted, within met's usual error.")
        return
    gap = f"{name} is off by a factor of {tpot:.2f} on TPOT and {ttft:.2f} on TTFT"
    trials = []
    for code, other in _alternatives(run):
        with suppress(MetError):
            trials.append((_misfit(measured, simulated(replayer, other)), code))
    # A cause must close at least half of the gap, as a ratio.
    enough = sqrt(_misfit(measured, predicted))
    causes = dict.fromkeys(code for misfit, code in sorted(trials) if misfit <= enough)
    for rank, code in enumerate(causes):
        cause, fix = _CAUSES[code]
        lead = f"{name} would also fit if" if rank else f"{gap}. Most likely,"
        yield Finding(code, "info", f"{lead} {cause}.", fix)
    if not causes:
        fix = "Check the device and the server's flags, or calibrate to it with `met cost fit`."
        yield Finding("gap_unexplained", "info", f"{gap}, and no known cause explains that.", fix)
