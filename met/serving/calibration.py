"""The serving calibration: each engine's coefficients, and end-to-end residuals to bound with."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from met.cost.calibration import FOLDER
from met.cost.conformal import check_residuals
from met.cost.fixed import LARGEST
from met.errors import MetError
from met.files import convert, read_json
from met.tree.tree import Tree

SCHEMA = 1
FILE = "serving.json"
SHARED = "*"  # stands for an engine with no runs of its own
_REFIT = "write it again with `met cost fit`, or remove it"

Factor = Annotated[float, Meta(ge=0, le=100)]
Micros = Annotated[float, Meta(ge=0, le=1e8)]
Quantity = Literal["tpot", "ttft"]
# What was left out of the fit to get a pool of residuals.
Pool = Literal["setup", "device"]
Ratios = tuple[Annotated[int, Meta(gt=0, le=LARGEST)], ...]  # measured over estimated, in 16.16


class Coefficients(Struct, frozen=True, forbid_unknown_fields=True):
    """How an engine's server differs from the sum of its kernels. Defaults are the fit's prior."""

    # Factors on the time that each kind of kernel takes beyond its roofline.
    linear: Factor = 1.0
    experts: Factor = 1.0
    attention: Factor = 1.0
    other: Factor = 0.7
    communication: Factor = 1.0
    # The host
    step_us: Micros = 300.0
    sequence_us: Micros = 5.0
    launch_us: Micros = 25.0  # for each kernel of a step that replays no graph
    request_us: Micros = 15_000.0
    # The scheduler
    wait_steps: Factor = 1.0  # before a new request's own first step
    burst: Factor = 1.0  # on the wait behind the prompts that a benchmark starts with


class Coverage(Struct, frozen=True, forbid_unknown_fields=True):
    """What the runs behind a calibration span."""

    setups: tuple[tuple[str, str], ...]  # device and engine
    input_tokens: int
    stages: int = 1
    nodes: int = 1


class ServingCalibration(Struct, frozen=True, forbid_unknown_fields=True):
    schema: int
    table: Literal["serving"]
    source: str
    coverage: Coverage
    engines: dict[str, Coefficients]
    residuals: dict[Quantity, dict[Pool, Ratios]]

    def coefficients(self, engine: str) -> Coefficients:
        return self.engines.get(engine) or self.engines.get(SHARED) or Coefficients()


def load_calibration(tree: Tree) -> ServingCalibration:
    """A team's engines and pools of residuals replace ours; what it lacks stays."""
    ours, *teams = map(read_calibration, tree.files(f"{FOLDER}/{FILE}"))
    return overlaid(ours, teams[0]) if teams else ours


def overlaid(ours: ServingCalibration, team: ServingCalibration) -> ServingCalibration:
    spans = ours.coverage, team.coverage
    return msgspec.structs.replace(
        team,
        coverage=Coverage(
            tuple(sorted({setup for each in spans for setup in each.setups})),
            max(each.input_tokens for each in spans),
            max(each.stages for each in spans),
            max(each.nodes for each in spans),
        ),
        engines=ours.engines | team.engines,
        residuals={
            name: pools | team.residuals.get(name, {}) for name, pools in ours.residuals.items()
        },
    )


def read_calibration(path: Path) -> ServingCalibration:
    data = read_json(path)
    if (schema := data.get("schema") if isinstance(data, dict) else None) != SCHEMA:
        cause = "is missing" if schema is None else f"is {schema!r}, and this met reads {SCHEMA}"
        raise MetError(cause, file=path, field="schema", fix=_REFIT)
    calibration = convert(data, ServingCalibration, path)
    for quantity, pools in calibration.residuals.items():
        for pool, residuals in pools.items():
            try:
                check_residuals(residuals)
            except MetError as error:
                field = f"residuals.{quantity}.{pool}"
                raise MetError(error.cause, file=path, field=field, fix=_REFIT) from None
    return calibration


def calibration_text(calibration: ServingCalibration) -> str:
    """JSON with one engine or quantity a line, so that a diff shows which ones moved."""

    def member(name: str, value: object) -> str:
        if not isinstance(value, dict):
            return f'"{name}":{msgspec.json.encode(value).decode()}'
        lines = [msgspec.json.encode({key: value[key]}).decode()[1:-1] for key in sorted(value)]
        return f'"{name}":{{\n' + ",\n".join(lines) + "\n}"

    members = [member(*each) for each in msgspec.structs.asdict(calibration).items()]
    return "{\n" + ",\n".join(members) + "\n}\n"
