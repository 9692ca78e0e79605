"""How far each level of groups may move the serving coefficients, and which move together.

Spreads are natural logarithms of ratios. They were chosen by hand on the calibration runs.
"""

from met.calibrate.serving_model import FRONTEND, HOST, KERNELS, NAMES, Level


def _starting(*prefixes: str) -> list[str]:
    return [name for name in NAMES if name.startswith(prefixes)]


COMPUTE = [name for name in KERNELS if name.endswith("_compute")]
DENSE, EXPERTS = _starting("linear", "static", "unpacked"), _starting("experts")
ATTENTION, LINKS = _starting("attention", "recurrent"), _starting("communication")
SMALL, LAUNCHES = ["other", "gap_us"], ["eager_us", "launch_us", "piece_us"]
STEPS = [name for name in HOST if name not in LAUNCHES]
FAMILIES = (DENSE, EXPERTS, ATTENTION, LINKS, SMALL, COMPUTE, STEPS, LAUNCHES, FRONTEND)


def _level(pace: float, family: float, single: float = 0) -> Level:
    """All kernels move together, then each family, then each coefficient. Hosts differ more."""
    moves = [(KERNELS, pace)]
    moves += [(names, family * (1 if names[0] in KERNELS else 2)) for names in FAMILIES]
    return moves + [([name], single * (1 if name in KERNELS else 2)) for name in NAMES if single]


LEVELS: dict[str, Level] = {
    "all": _level(0.1, 0.2, 0.25),
    "engine": _level(0.05, 0.1, 0.1),
    "vendor": _level(0.3, 0.3, 0.15),
    "class": _level(0.07, 0.1, 0.07),
    "device": _level(0.04, 0.06),
    "port": _level(0.04, 0.08),
    "era": _level(0.03, 0.06),
    "port-era": [(KERNELS, 0.05), (HOST + FRONTEND, 0.1)],
    "recipe": _level(0.05, 0.1),
    "link": [(["communication"], 0.4), (["communication_bytes"], 0.4)],
    "pipeline": [(KERNELS, 0.1), (COMPUTE, 0.3), (STEPS, 0.5)],
    "layout": [(LINKS, 0.4), (EXPERTS, 0.2), (STEPS, 0.4), (FRONTEND, 0.4)],
}
