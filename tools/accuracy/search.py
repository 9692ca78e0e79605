"""How often a TPOT target that is met at the bound is met in truth."""

import numpy as np

from met.render.text import markdown_table
from tools.accuracy.serving import margins
from tools.calibration.serving import study

TARGETS_MS = (10, 20, 30, 50)


def counts(target_ms: float) -> tuple[int, int, int, int]:
    """Runs accepted and really met; and measured well within the target, and accepted."""
    measured_ms, estimate_ms = study().measured_ms[0], study().left_out_ms["model"][0]
    accepted = np.isfinite(measured_ms) & (estimate_ms * margins("tpot") <= target_ms)
    met, easy = measured_ms <= target_ms, measured_ms <= target_ms * 2 / 3
    return accepted.sum(), (accepted & met).sum(), easy.sum(), (easy & accepted).sum()


def section() -> str:
    found = {f"{target} ms": counts(target) for target in TARGETS_MS}
    found["All"] = tuple(map(sum, zip(*found.values(), strict=True)))
    header = ("TPOT target", "Accepted", "Really met", "At two thirds or less", "Accepted")
    rows = [
        (name, f"{accepted:,}", f"{met / accepted:.1%}", f"{easy:,}", f"{taken / easy:.1%}")
        for name, (accepted, met, easy, taken) in found.items()
    ]
    return f"""\
The search accepts a setup when its 90% bound meets the target. Here each serving run is judged by
a fit and a bound that saw no run of its model. The left half says whether accepted runs met the
target. The right half says whether runs measured at two thirds of it or less were accepted.

{markdown_table(header, rows)}"""
