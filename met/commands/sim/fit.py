"""`met sim --fit`: fit the correction to a team's own timings of its kernels."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

from met.calibrate.dump_fit import fit_dumps
from met.calibrate.outcomes import Fitted, Notes
from met.commands.cost.command import calibration_folder, report_fits
from met.commands.sim.dumps import TIME_COLUMN, Dump
from met.cost.conformal import conformal_bound
from met.cost.dump_model import FILE_NAME, DumpFit, fits_text, read_fits
from met.errors import MetError
from met.files import write_text
from met.kernelsim.kernel import Simulation


def fit_timings(
    dumps: Sequence[Dump], results: Sequence[Simulation], device: str, held: Sequence[str] = ()
) -> tuple[DumpFit, list[float]]:
    """The fit, and each dump's time by a fit that saw no dump of its shape."""
    terms, times_ns = [], []
    for dump, result in zip(dumps, results, strict=True):
        if dump.measured_ns is None:
            fix = f"give --fit a table with the columns file, grid and {TIME_COLUMN}"
            raise MetError("has no measured time", file=dump.path, fix=fix)
        if result.terms is None:
            cause = "is not a kernel that launches on this GPU, so its time cannot be fitted"
            raise MetError(cause, file=dump.path, fix="check --device, or remove its row")
        if dump.measured_ns < result.roofline_ns / 2:
            cause = f"was timed at under half its roofline of {result.roofline_ns / 1e3:,.1f} us"
            raise MetError(cause, file=dump.path, fix="check its grid, and that times are in us")
        terms.append(result.terms)
        times_ns.append(dump.measured_ns)
    # Tilings of one problem do the same FLOPs, and store the same result.
    shapes = [(result.analysis.flops, result.analysis.stored_bytes) for result in results]
    return fit_dumps(device, terms, times_ns, shapes, held)


def fit_and_report(
    dumps: Sequence[Dump],
    results: Sequence[Simulation],
    device: str,
    folder: Path,
    alpha: float,
    format: str,
    out: Path | None,
) -> None:
    path = calibration_folder(folder) / FILE_NAME
    fit, left_out_ns = fit_timings(dumps, results, device)
    others = [each for each in read_fits(path) if each.device != device] if path.is_file() else []
    write_text(path, fits_text("a team's own timings", [*others, fit]))
    pairs = zip(left_out_ns, dumps, strict=True)
    errors = [abs(time_ns / dump.measured_ns - 1) for time_ns, dump in pairs if dump.measured_ns]
    fitted = Fitted(
        table="sim",
        file=FILE_NAME,
        rows=fit.rows,
        series=1,
        left_out_error=round(median(errors), 4),
        bound_level=conformal_bound(fit.residuals, alpha).level,
    )
    report_fits([fitted], Notes(), path.parent, format, out)
