"""The serving calibration: each engine's coefficients, and end-to-end residuals to bound with."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from met.cost.calibration import FOLDER, check_stored_residuals, check_stored_schema
from met.cost.fixed import LARGEST, OCTAVE, ONE, exp2
from met.cost.kernel_model import STORED_OCTAVE
from met.files import convert, read_json
from met.serving.platforms import Platform
from met.tree import Tree

SCHEMA = 2
FILE = "serving.json"

# Each of these factors was part of another in schema 1.
_SPLIT_FROM = {
    "linear_compute": "linear",
    "static_compute": "static",
    "unpacked": "linear",
    "unpacked_compute": "linear",
    "experts_crowded": "experts",
    "experts_compute": "experts",
    "attention_compute": "attention",
    "recurrent": "attention",
    "sparse": "attention",
    "exchange": "communication",
    "other_bytes": "other",
    "communication_bytes": "communication",
}

Factor = Annotated[float, Meta(gt=0, le=1000)]
Micros = Annotated[float, Meta(gt=0, le=1e9)]
Shift = Annotated[int, Meta(ge=-4 * STORED_OCTAVE, le=4 * STORED_OCTAVE)]
Quantity = Literal["tpot", "ttft", "tpot_tail", "ttft_tail"]  # A tail is any percentile.
Ratios = tuple[Annotated[int, Meta(gt=0, le=LARGEST)], ...]  # They are measured / estimated.


class ServingFit(Struct, frozen=True, forbid_unknown_fields=True):
    """How a server differs from the sum of its kernels. The defaults are the fit's priors."""

    # These multiply the time of each kind of kernel, where bytes bound it and where FLOPs do.
    linear: Factor = 1.0
    linear_compute: Factor = 1.0
    static: Factor = 0.6  # A fixed input scale lets a server fuse rounding that the tables time.
    static_compute: Factor = 0.8
    unpacked: Factor = 0.8  # These are weight-only kernels, such as Marlin, which nobody timed.
    unpacked_compute: Factor = 0.8
    experts: Factor = 0.9
    experts_crowded: Factor = 0.8  # Real tokens share more experts than synthetic ones do.
    experts_compute: Factor = 0.9
    attention: Factor = 1.0
    attention_compute: Factor = 1.0
    recurrent: Factor = 1.0
    sparse: Factor = 1.2  # Sparse attention and its indexer have no timings.
    other: Factor = 0.8
    other_bytes: Factor = 0.8
    communication: Factor = 1.0
    communication_bytes: Factor = 1.0
    # This is for an all-to-all between nodes. DeepEP's published 0.43 ms (recalled, for 128 tokens
    # of DeepSeek-V3 on each of 32 GPUs) is this far from the wire's time toward NCCL's.
    exchange: Factor = 0.35
    sampling: Factor = 6.0  # The sampler passes over the logits this many times.
    gap_us: Micros = 0.5  # This passes between two kernels.
    routing_us: Micros = 8.0  # A layer of experts sorts its tokens, beyond what the tables time.
    # The host spends these in each step, and the GPU waits.
    step_us: Micros = 200.0
    sequence_us: Micros = 4.0
    # It spends these too, but overlapped scheduling hides them.
    schedule_us: Micros = 1000.0
    schedule_sequence_us: Micros = 10.0
    eager_us: Micros = 5000.0  # A step that no graph replays needs this much more preparing.
    launch_us: Micros = 20.0  # Each of its kernels then costs this.
    experts_launch_us: Micros = 300.0
    mixer_launch_us: Micros = 500.0  # This is for a layer of latent, sparse or linear attention.
    decode_launches: Factor = 0.4  # Those are for prompts. Decoding alone costs this share of them.
    piece_us: Micros = 200.0  # Each layer costs this where graphs replay all but the attention.
    # The frontend takes requests one at a time, and then each waits `request_us` more.
    client_us: Micros = 1000.0
    token_us: Micros = 2.0
    request_us: Micros = 10_000.0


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
    engines: dict[str, ServingFit]  # A team's coefficients are here, under a platform's `owners`.
    residuals: dict[Quantity, dict[str, Ratios]]  # `ErrorBounds` says which pool bounds what.
    # Ours are what each of a platform's `groups` adds to their base-2 logarithms, in 256ths.
    shifts: dict[str, dict[str, Shift]] = {}
    spreads: dict[Quantity, dict[str, Shift]] = {}  # In the same units, each trait widens a bound.

    def owner(self, platform: Platform) -> str | None:
        return next((key for key in platform.owners if key in self.engines), None)

    def coefficients(self, platform: Platform) -> ServingFit:
        if owner := self.owner(platform):
            return self.engines[owner]
        steps = dict.fromkeys(ServingFit.__struct_fields__, 0)
        for group in platform.groups:
            for name, shift in self.shifts.get(group, {}).items():
                steps[name] += shift * (OCTAVE // STORED_OCTAVE)
        priors = ServingFit()
        return ServingFit(*(getattr(priors, name) * exp2(steps[name]) / ONE for name in steps))


def load_calibration(tree: Tree) -> ServingCalibration:
    """A team's coefficients and residuals go over ours; what it lacks stays."""
    ours, *teams = map(read_calibration, tree.files(f"{FOLDER}/{FILE}"))
    return overlaid(ours, teams[0]) if teams else ours


def overlaid(ours: ServingCalibration, team: ServingCalibration) -> ServingCalibration:
    return msgspec.structs.replace(
        team,
        coverage=joined(ours.coverage, team.coverage),
        shifts=ours.shifts | team.shifts,
        spreads=ours.spreads | team.spreads,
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
    schema = data.get("schema") if isinstance(data, dict) else None
    if schema == 1:
        data = _migrated(convert(data, _FirstSchema, path))
    else:
        check_stored_schema(path, schema, SCHEMA)
    calibration = convert(data, ServingCalibration, path)
    for quantity, pools in calibration.residuals.items():
        for pool, residuals in pools.items():
            check_stored_residuals(path, f"residuals.{quantity}.{pool}", residuals)
    return calibration


class _FirstSchema(Struct, frozen=True, forbid_unknown_fields=True):
    schema: int
    table: str
    source: str
    coverage: dict[str, Any]
    engines: dict[str, dict[str, Micros]]
    residuals: dict[str, dict[Literal["model", "device", "team"], list[int]]]


def _migrated(old: _FirstSchema) -> dict[str, Any]:
    """Schema 1 had one factor for each kind of kernel, and a formula for requests in waves."""
    engines = {}
    for key, stored in old.engines.items():
        values = engines[key] = {name: stored[name] for name in stored if "wave_" not in name}
        values |= {name: stored[kind] for name, kind in _SPLIT_FROM.items() if kind in stored}
        # Waves now form in the frontend's queue. The formula counted them for some requests only.
        for name, wave in (("request_us", "wave_us"), ("client_us", "wave_client_us")):
            values[name] = stored.get(name, getattr(ServingFit(), name)) + stored.get(wave, 0) / 2
    residuals = {
        name: {"team": pools.get("team", pools.get("model", pools.get("device")))}
        for name, pools in old.residuals.items()
        if pools
    }
    return msgspec.structs.asdict(old) | {
        "schema": SCHEMA,
        "engines": engines,
        "residuals": residuals,
    }


def calibration_text(calibration: ServingCalibration) -> str:
    """JSON with one group, engine or quantity a line, so that a diff shows which ones moved."""

    def member(name: str, value: object) -> str:
        if not (value and isinstance(value, dict)):
            return f'"{name}":{msgspec.json.encode(value).decode()}'
        lines = [msgspec.json.encode({key: value[key]}).decode()[1:-1] for key in sorted(value)]
        return f'"{name}":{{\n' + ",\n".join(lines) + "\n}"

    members = [member(*each) for each in msgspec.structs.asdict(calibration).items()]
    return "{\n" + ",\n".join(members) + "\n}\n"
