"""How far each level of groups may move the serving coefficients, and which move together.

Spreads are natural logarithms of ratios. They were chosen by hand on the calibration runs.
"""

from met.calibrate.serving_model import FRONTEND, HOST, KERNELS, NAMES, Level


def _starting(*prefixes: str) -> list[str]:
    return [name for name in KERNELS if name.startswith(prefixes)]


COMPUTE = [name for name in KERNELS if name.endswith("_compute")]
DENSE, EXPERTS = _starting("linear", "static", "unpacked"), _starting("experts", "routing")
ATTENTION, LINKS = _starting("attention", "recurrent", "sparse"), _starting("communication")
SMALL, LAUNCHES = (
    ["other", "gap_us"],
    [name for name in HOST if name.startswith(("eager", "piece")) or "launch_" in name],
)
STEPS = [name for name in HOST if name not in (*LAUNCHES, "decode_launches")]
# Two do not move alone. Bursts that outgrow their graphs would triple the first, against
# every run that had no graphs, and the second comes from DeepEP's own figures.
FITTED = [name for name in NAMES if name not in ("decode_launches", "exchange")]
FAMILIES = (DENSE, EXPERTS, ATTENTION, LINKS, SMALL, COMPUTE, STEPS, LAUNCHES, FRONTEND)


def _level(pace: float, family: float, single: float = 0) -> list:
    """All kernels move together, then each family, then each coefficient. Hosts differ more."""
    moves = [(KERNELS, pace)]
    moves += [(names, family * (1 if names[0] in KERNELS else 2)) for names in FAMILIES]
    return moves + [([name], single * (1 if name in KERNELS else 2)) for name in FITTED if single]


def _waits(spread: float) -> list:
    """Times that the engine's own Python sets, which differ by far more than kernels do."""
    return [(["request_us"], 2 * spread), (["routing_us"], spread), (LAUNCHES, spread / 2)]


LEVELS: dict[str, Level] = {
    "all": _level(0.1, 0.2, 0.25) + _waits(0.5),
    "engine": _level(0.04, 0.06, 0.07) + _waits(0.3),
    "vendor": _level(0.15, 0.2, 0.1),
    "class": _level(0.02, 0.04, 0.03),
    # These classes have no kernel timings, so only their serving runs say how fast they are.
    **dict.fromkeys(("class ada", "class gb10"), _level(0.1, 0.15, 0.15) + _waits(0.5)),
    **dict.fromkeys(("class cdna3", "class cdna4"), _level(0.3, 0.3, 0.15) + _waits(0.5)),
    "device": [(KERNELS, 0.03), (COMPUTE, 0.1), ([*STEPS, *LAUNCHES, *FRONTEND], 0.1)],
    "port": _level(0.02, 0.035),
    "era": [(KERNELS, 0.03), (EXPERTS, 0.05), (LINKS, 0.08), (STEPS, 0.2), *_waits(0.25)],
    "port-era": [(KERNELS, 0.04), ([*STEPS, *LAUNCHES, *FRONTEND], 0.1)],
    "recipe": _level(0.03, 0.08) + _waits(0.5),
    "architecture": [(["experts_crowded"], 0.2), (ATTENTION, 0.12), (SMALL, 0.2), (LAUNCHES, 0.25)],
    "link": [(["communication"], 0.4), (["communication_bytes"], 0.4)],
    "pipeline": [(KERNELS, 0.1), (COMPUTE, 0.3), (STEPS, 0.5)],
    "layout": [(LINKS, 0.3), (EXPERTS, 0.1), (STEPS, 0.3), (FRONTEND, 0.3)],
}
