"""The serving calibration: each engine's coefficients, and end-to-end residuals to bound with."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from met.cost.calibration import FOLDER, check_stored_residuals, check_stored_schema
from met.cost.fixed import LARGEST
from met.files import convert, read_json
from met.tree import Tree

SCHEMA = 1
FILE = "serving.json"
SHARED = "*"  # This stands for an engine with no runs of its own.

Factor = Annotated[float, Meta(gt=0, le=1000)]
Micros = Annotated[float, Meta(gt=0, le=1e9)]
Quantity = Literal["tpot", "ttft"]
# What the fit left out to get a pool of residuals: whole models, whole devices, or a team's runs.
LeftOut = Literal["model", "device", "team"]
Ratios = tuple[Annotated[int, Meta(gt=0, le=LARGEST)], ...]  # They are measured / estimated.


class ServingFit(Struct, frozen=True, forbid_unknown_fields=True):
    """How an engine's server differs from the sum of its kernels. The defaults are assumed."""

    # These factors multiply the time of each kind of kernel.
    linear: Factor = 1.0
    static: Factor = 0.6  # A fixed input scale lets a server fuse rounding that the tables time.
    experts: Factor = 0.8
    attention: Factor = 1.0
    other: Factor = 1.0
    communication: Factor = 1.0
    gap_us: Micros = 0.5  # This passes between two kernels.
    # The host spends these in each step.
    step_us: Micros = 300.0
    sequence_us: Micros = 8.0
    launch_us: Micros = 15.0  # Each kernel costs this, where no graph replays it.
    # The frontend spends these on each request.
    request_us: Micros = 12_000.0
    token_us: Micros = 4.0
    client_us: Micros = 300.0
    wave_us: Micros = 20_000.0  # These last two are added where requests arrive together.
    wave_client_us: Micros = 800.0


class Coverage(Struct, frozen=True, forbid_unknown_fields=True):
    """What the runs behind a calibration span."""

    setups: tuple[tuple[str, str], ...]  # Each is a device and an engine.
    input_tokens: int
    stages: int = 1
    nodes: int = 1


class ServingCalibration(Struct, frozen=True, forbid_unknown_fields=True):
    schema: int
    table: Literal["serving"]
    source: str
    coverage: Coverage
    engines: dict[str, ServingFit]
    residuals: dict[Quantity, dict[LeftOut, Ratios]]

    def coefficients(self, engine: str, device: str) -> ServingFit:
        keys = (team_key(engine, device), engine, SHARED)
        return next((self.engines[key] for key in keys if key in self.engines), ServingFit())


def team_key(engine: str, device: str) -> str:
    """A team's runs speak only for the engine and the device that they were on."""
    return f"{engine} on {device}"


def load_calibration(tree: Tree) -> ServingCalibration:
    """A team's coefficients and residuals go over ours; what it lacks stays."""
    ours, *teams = map(read_calibration, tree.files(f"{FOLDER}/{FILE}"))
    return overlaid(ours, teams[0]) if teams else ours


def overlaid(ours: ServingCalibration, team: ServingCalibration) -> ServingCalibration:
    return msgspec.structs.replace(
        team,
        coverage=joined(ours.coverage, team.coverage),
        engines=ours.engines | team.engines,
        residuals={
            name: pools | team.residuals.get(name, {}) for name, pools in ours.residuals.items()
        },
    )


def joined(first: Coverage, second: Coverage) -> Coverage:
    return Coverage(
        tuple(sorted({*first.setups, *second.setups})),
        max(first.input_tokens, second.input_tokens),
        max(first.stages, second.stages),
        max(first.nodes, second.nodes),
    )


def read_calibration(path: Path) -> ServingCalibration:
    data = read_json(path)
    check_stored_schema(path, data.get("schema") if isinstance(data, dict) else None, SCHEMA)
    calibration = convert(data, ServingCalibration, path)
    for quantity, pools in calibration.residuals.items():
        for pool, residuals in pools.items():
            check_stored_residuals(path, f"residuals.{quantity}.{pool}", residuals)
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
