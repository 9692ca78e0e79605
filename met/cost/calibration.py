"""Calibration files: one for each table, holding its fitted series and its residuals."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from met.cost.conformal import check_residuals
from met.cost.fixed import LARGEST
from met.cost.kernel_call import KernelCall
from met.cost.kernel_model import CURVE_OCTAVES, STORED_OCTAVE, WEIGHT_OCTAVES
from met.cost.kernel_tables import TABLES, KernelTable
from met.cost.table_formats import FORMATS
from met.errors import MetError
from met.files import convert, parse_json, read_text
from met.tree import Tree

SCHEMA = 1
FOLDER = "calibration"
_REFIT = "write it again with `met cost fit`, or remove it"

# What was left out of the fit to get a pool of residuals, and so which estimates it bounds.
ResidualSet = Literal["family", "edge", "sibling", "device", "kernel", "format", "roofline"]
StoredCount = Annotated[int, Meta(ge=0, le=1 << 40)]
Residuals = dict[ResidualSet, tuple[Annotated[int, Meta(gt=0, le=LARGEST)], ...]]


class Series(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One kernel's timings on one device, in one set of formats."""

    device: str
    engine: str
    kernel: str  # A blank stands for whichever kernel runs.
    key: tuple[str, ...]  # It has a value for each of the table's keys.
    rows: StoredCount
    families: StoredCount
    low: tuple[StoredCount, ...]  # With `high`, this gives the range of each of the table's sizes.
    high: tuple[StoredCount, ...]
    coefficients: tuple[int, ...]
    host_bound: bool = False  # It was timed without a graph, so small calls show only the host.
    team: bool = False  # This is set on loading.

    @property
    def setting(self) -> tuple[str, str, tuple[str, ...]]:
        return self.device, self.engine, self.key


class Calibration(Struct, frozen=True, forbid_unknown_fields=True):
    schema: int
    table: str
    source: str
    residuals: Residuals  # These are sorted 16.16 ratios of measured to estimated time.
    series: tuple[Series, ...]


class TableCalibration(Struct, frozen=True):
    """A table's series once a team's have replaced ours, and both sets of residuals."""

    series: tuple[Series, ...]
    residuals: Residuals
    team_residuals: Residuals = {}


def key_of(table: KernelTable, call: KernelCall) -> tuple[str, ...]:
    return tuple([str(getattr(call, name)) for name in table.keys])


def file_name(table: str) -> str:
    return f"{table}.json"


def replaced(old: tuple[Series, ...], new: tuple[Series, ...]) -> tuple[Series, ...]:
    """`new`, after those of `old` that it does not time again."""
    timed = {(each.setting, each.kernel) for each in new}
    kept = [each for each in old if not {(each.setting, each.kernel), (each.setting, "")} & timed]
    return (*kept, *new)


def load_table(tree: Tree, table: str) -> TableCalibration:
    paths = tree.files(f"{FOLDER}/{file_name(table)}")
    ours, *teams = (read_calibration(path, table) for path in paths)
    built_in = TableCalibration(ours.series, ours.residuals)
    return overlaid(built_in, teams[0]) if teams else built_in


def overlaid(built_in: TableCalibration, team: Calibration) -> TableCalibration:
    theirs = tuple(msgspec.structs.replace(each, team=True) for each in team.series)
    return TableCalibration(replaced(built_in.series, theirs), built_in.residuals, team.residuals)


def read_calibration(path: Path, table: str) -> Calibration:
    text = read_text(path)
    try:
        calibration = msgspec.json.decode(text, type=Calibration)
    except (msgspec.DecodeError, RecursionError):
        # The slower reader gives a better account of what is wrong.
        data = parse_json(text, path)
        check_stored_schema(path, data.get("schema") if isinstance(data, dict) else None, SCHEMA)
        calibration = convert(data, Calibration, path)
    check_stored_schema(path, calibration.schema, SCHEMA)
    if calibration.table != table:
        cause = f"is {calibration.table!r}, not {table!r}"
        raise MetError(cause, file=path, field="table", fix=_REFIT)
    for pool, residuals in calibration.residuals.items():
        check_stored_residuals(path, f"residuals.{pool}", residuals)
    for index, series in enumerate(calibration.series):
        if table not in TABLES or not _fits_table(series, TABLES[table]):
            cause = f"does not have the keys, ranges and coefficients of a {table} series"
            raise MetError(cause, file=path, field=f"series[{index}]", fix=_REFIT)
    return calibration


def calibration_text(calibration: Calibration) -> str:
    """JSON with one pool or series a line, so that a diff shows which ones moved."""

    def encoded(value: object) -> str:
        return msgspec.json.encode(value).decode()

    head = [
        f'"{name}":{encoded(getattr(calibration, name))},' for name in ("schema", "table", "source")
    ]
    pools = [
        f'"{pool}":{encoded(values)}' for pool, values in sorted(calibration.residuals.items())
    ]
    series = ",\n".join(map(encoded, calibration.series))
    lines = ["{", *head, '"residuals":{', ",\n".join(pools), '},"series":[', series, "]}"]
    return "".join(f"{line}\n" for line in lines if line)


def check_stored_schema(path: Path, found: object, schema: int) -> None:
    if found != schema:
        cause = "is missing" if found is None else f"is {found!r}, and this met reads {schema}"
        raise MetError(cause, file=path, field="schema", fix=_REFIT)


def check_stored_residuals(path: Path, field: str, residuals: Sequence[int]) -> None:
    try:
        check_residuals(residuals)
    except MetError as error:
        raise MetError(error.cause, file=path, field=field, fix=_REFIT) from None


def _fits_table(series: Series, table: KernelTable) -> bool:
    weights = series.coefficients[: len(table.terms)]
    knots = series.coefficients[len(table.terms) :]
    key = dict(zip(table.keys, series.key, strict=False))
    return (
        len(series.key) == len(table.keys)
        and key.get("format", "bf16") in FORMATS
        and key.get("gpus", "2").isdecimal()
        and len(series.low) == len(series.high) == len(table.sizes)
        and len(series.coefficients) == table.coefficients
        and max(max(weights), -min(weights)) <= WEIGHT_OCTAVES * STORED_OCTAVE
        and max(max(knots), -min(knots)) <= CURVE_OCTAVES * STORED_OCTAVE
    )
