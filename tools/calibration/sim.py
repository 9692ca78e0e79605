"""Fit the correction to simulated GPU kernels on the measured matmul tilings."""

from functools import cache
from pathlib import Path

from met.commands.sim.dumps import Dump, given_dumps, read_dump
from met.commands.sim.fit import fit_timings
from met.cost.dump_model import FILE_NAME, DumpFit, fits_text
from met.hardware.registry import load_registry
from met.kernelsim.kernel import Simulation, simulate
from met.tree import Tree

TILINGS = Path(__file__).resolve().parents[3] / "shared/kernel-ir/tilings/measured.csv"
DEVICE = "h100-sxm"
SOURCE = "Triton matmul tilings in TorchInductor's autotune logs, from SGLang's documentation"


@cache
def tilings() -> tuple[list[Dump], list[Simulation]]:
    """Each tiling, and its simulation by the rules alone."""
    dumps, device = given_dumps([TILINGS], [], []), load_registry(Tree()).device(DEVICE)
    return dumps, [simulate(read_dump(dump.path), device, grid=dump.grid) for dump in dumps]


def fitted() -> tuple[DumpFit, list[float]]:
    # Every tiling is bound by memory, so they say nothing of how fast a kernel computes.
    return fit_timings(*tilings(), DEVICE, held=["compute"])


def refit() -> dict[str, str]:
    return {FILE_NAME: fits_text(SOURCE, [fitted()[0]])}
