"""The fitted correction to a GPU kernel's simulated time, and the bound on the result.

The simulator splits its time into terms, and the cost circuit gives a factor on their sum.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, json
from msgspec.structs import replace

from met.cost.calibration import FOLDER, check_stored_residuals, check_stored_schema, load_table
from met.cost.conformal import Bound, conformal_bound
from met.cost.fixed import LARGEST, ONE
from met.cost.kernel_model import CURVE_OCTAVES, STORED_OCTAVE, KernelModel, scalar_arithmetic
from met.cost.kernel_tables import TABLES, Curve, CurveAxis
from met.files import convert, read_json
from met.tree import Tree

SCHEMA = 1
FILE_NAME = "sim.json"
TERMS = ("launch", "compute", "dram", "l2", "latency")
MOST_STEPS = CURVE_OCTAVES * STORED_OCTAVE
# One curve scales the time spent waiting, by how busy DRAM is: a loaded DRAM answers later.
_AXIS = CurveAxis("dram use", -2, 0)
_CURVE = Curve(0, TERMS.index("latency"), octaves=1, knots=3, lanes=1, start=len(TERMS))
TABLE = replace(TABLES["gemm"], terms=TERMS, axes=(_AXIS,), curves=(_CURVE,), smoothing=1.0)
Coefficients = Annotated[
    tuple[Annotated[int, Meta(ge=-MOST_STEPS, le=MOST_STEPS)], ...],
    Meta(min_length=TABLE.coefficients, max_length=TABLE.coefficients),
]


class DumpTerms(Struct, frozen=True):
    """One simulation's time by cause, before any correction."""

    terms_ns: tuple[float, ...]  # in the order of `TERMS`
    dram_use: float
    matmul_use: float  # the share of the time that its FLOPs would take at the peak

    @property
    def axes(self) -> tuple[float]:
        return (self.dram_use,)


class DumpFit(Struct, frozen=True, forbid_unknown_fields=True):
    device: str
    rows: int
    matmul_use: tuple[float, float]  # A kernel outside this range is unlike those that were timed.
    coefficients: Coefficients
    # These are sorted 16.16 ratios of measured to simulated time, on shapes left out of the fit.
    residuals: tuple[Annotated[int, Meta(gt=0, le=LARGEST)], ...]


class DumpCalibration(Struct, frozen=True, forbid_unknown_fields=True):
    schema: int
    source: str
    fits: tuple[DumpFit, ...]


def read_fits(path: Path) -> tuple[DumpFit, ...]:
    data = read_json(path)
    check_stored_schema(path, data.get("schema") if isinstance(data, dict) else None, SCHEMA)
    fits = convert(data, DumpCalibration, path).fits
    for index, fit in enumerate(fits):
        check_stored_residuals(path, f"fits[{index}].residuals", fit.residuals)
    return fits


def fits_text(source: str, fits: Sequence[DumpFit]) -> str:
    return json.format(json.encode(DumpCalibration(SCHEMA, source, tuple(fits)))).decode() + "\n"


def factor_of(coefficients: Sequence[int], terms: DumpTerms) -> float:
    model = KernelModel(TABLE, coefficients, scalar_arithmetic())
    factor: int = model.base_and_factor(terms.terms_ns, terms.axes)[1]
    return factor / ONE


class DumpModel:
    """The fit for one device: the team's, else ours, else ours for another device."""

    def __init__(self, tree: Tree, device: str, alpha: float) -> None:
        fits = [fit for path in tree.files(f"{FOLDER}/{FILE_NAME}") for fit in read_fits(path)]
        self.fit = {fit.device: fit for fit in fits}.get(device, fits[0])
        self._tree, self._device, self._alpha = tree, device, alpha

    def covers(self, terms: DumpTerms) -> bool:
        """Whether kernels like this one were timed on this device."""
        low, high = self.fit.matmul_use
        return self.fit.device == self._device and low <= terms.matmul_use <= high

    def margin(self, terms: DumpTerms) -> Bound:
        """The 16.16 factor from a time to its upper bound, and the level that it reaches."""
        pools = [self.fit.residuals]
        if not self.covers(terms):
            # The nearest evidence is how far off a matmul is whose kernel or device was not timed.
            matmuls = load_table(self._tree, "gemm").residuals
            pools += [matmuls["kernel"], matmuls["device"]]
        bounds = [conformal_bound(pool, self._alpha) for pool in pools]
        widest = max(ONE, *(bound.residual for bound in bounds))
        return Bound(widest, min(bound.level for bound in bounds))
