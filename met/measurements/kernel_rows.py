"""Turn a sheet of kernel timings into batches: rows that differ only in their sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from met.cost.kernel_call import FORMATS, ROUTINGS, KernelCall
from met.cost.kernel_tables import TABLES, KernelTable
from met.errors import MetError, suggest
from met.hardware.device import Device
from met.hardware.registry import Registry
from met.measurements.timings import Sheet

Indices = NDArray[np.int64]

TIME_COLUMN = "latency_us"
KERNEL_COLUMNS = frozenset(
    {"device", "engine", "kernel", TIME_COLUMN}.union(*(each.columns for each in TABLES.values()))
)
LARGEST_SIZE = 1 << 40
# Columns that a table may leave out, or blank: these take a call's defaults.
_OPTIONAL = (
    "kv_format",
    "window",
    "weight_format",
    "scope",
    "gated",
    "routing",
    "launch",
    "moe_tp",
    "moe_ep",
    "conv_width",
)
_WORDS: dict[str, Sequence[str]] = {
    "format": tuple(FORMATS),
    "kv_format": tuple(FORMATS),
    "weight_format": ("none", *FORMATS),
    "phase": ("prefill", "decode"),
    "scope": ("kernel", "module"),
    "stage": ("conv", "recurrence"),
    "routing": ROUTINGS,
    "launch": ("graph", "eager"),
    "collective": ("all_reduce", "all_gather", "reduce_scatter", "alltoall"),
}
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class Batch(Struct, frozen=True):
    device: Device
    engine: str
    call: KernelCall  # its sizes are float arrays, with one entry a row
    rows: Indices  # in the sheet

    def sizes(self, names: Sequence[str]) -> NDArray[np.float64]:
        return np.column_stack([getattr(self.call, name) for name in names])

    def only(self, chosen: Any) -> "Batch":
        sizes = TABLES[self.call.table].sizes
        call = replace(self.call, **{name: getattr(self.call, name)[chosen] for name in sizes})
        return Batch(self.device, self.engine, call, self.rows[chosen])

    def row(self, index: int) -> KernelCall:
        sizes = TABLES[self.call.table].sizes
        return replace(self.call, **{name: int(getattr(self.call, name)[index]) for name in sizes})


class Refusal(Struct, frozen=True):
    """Rows that cannot be priced, for one cause."""

    rows: Indices
    column: str
    cause: str
    fix: str


def table_of(sheet: Sheet) -> KernelTable:
    """The kind of table whose columns a sheet has, or comes nearest to."""

    def likeness(table: KernelTable) -> tuple[int, int]:
        present = sum(name in sheet.columns for name in table.columns)
        return present, -sum(name not in sheet.columns for name in _required(table))

    table = max(TABLES.values(), key=likeness)
    if not any(name in sheet.columns for name in table.sizes):
        raise MetError(
            "has the columns of no known table",
            file=sheet.path,
            fix="begin with a header such as device,engine,format,m,n,k,latency_us; "
            "docs/calibration.md lists each table's columns",
        )
    sheet.require(["device", *_required(table)])
    return table


def _required(table: KernelTable) -> list[str]:
    return [name for name in table.columns if name not in _OPTIONAL]


def split_rows(codes: Sequence[Indices]) -> list[Indices]:
    """The rows of each distinct combination of small whole numbers, in the order of the numbers."""
    key = np.zeros(len(codes[0]), np.int64)
    for column in codes:
        if int(key.max()) >= 1 << 31:
            key = np.unique(key, return_inverse=True)[1]
        key = key * (int(column.max()) + 1) + column
    small = key.astype(np.uint16) if key.max() < 1 << 16 else key  # these sort by radix
    order = np.argsort(small, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(key[order])) + 1)


def batches_of(
    sheet: Sheet, table: KernelTable, registry: Registry
) -> tuple[list[Batch], list[Refusal]]:
    sizes, refusals = _sizes(sheet, table)
    usable = np.ones(len(sheet), bool)
    for refusal in refusals:
        usable[refusal.rows] = False
    names = ("device", "engine", "kernel", *table.keys, *table.switches)
    columns = {name: sheet.columns[name] for name in names if name in sheet.columns}
    batches = []
    for group in split_rows([column.codes for column in columns.values()]):
        if not len(rows := group[usable[group]]):
            continue
        cells = {name: column.cell(rows[0]).strip() for name, column in columns.items()}
        label = cells.pop("kernel", "")
        engine = cells.pop("engine", "").lower().partition("@")[0]
        fields: dict[str, Any] = {name: values[rows] for name, values in sizes.items()}
        try:
            for name, cell in cells.items():
                if cell or name not in _OPTIONAL:
                    fields[name] = _word(name, cell, sheet, registry)
        except MetError as error:
            refusals.append(Refusal(rows, name, error.cause, error.fix))
            continue
        device = fields.pop("device")
        call = KernelCall(table.name, (label,) if label else (), **fields)
        default = "nccl" if table.name == "collectives" else "vllm"
        batches.append(Batch(device, engine or default, call, rows))
    return batches, refusals


def _word(name: str, cell: str, sheet: Sheet, registry: Registry) -> Any:
    if name == "device":
        device = registry.device(cell)
        registry.class_of(device)
        if device.tensor_core is not None or device.mma_family == "mxu":
            raise MetError(f"{cell!r} is not a GPU", fix="time its kernels with `met sim`")
        return device
    if name == "gpus":
        gpus = sheet.number(cell)
        if not (2 <= gpus <= 1 << 20 and gpus.is_integer()):
            raise MetError(f"{cell[:40]!r} is not a count of 2 or more", fix="give the GPU count")
        return int(gpus)
    known = _TRUTHS if name == "gated" else _WORDS[name]
    if (word := cell.lower()) not in known:
        raise MetError(f"{cell[:40]!r} is not a known {name}", fix=suggest(cell, known))
    return _TRUTHS[word] if name == "gated" else word


def _sizes(sheet: Sheet, table: KernelTable) -> tuple[dict[str, Any], list[Refusal]]:
    sizes, refusals = {}, []
    for name in table.sizes:
        default = float(getattr(KernelCall(table.name), name))
        if name not in sheet.columns:
            sizes[name] = np.full(len(sheet), default)
            continue
        column, smallest = sheet.columns[name], 0 if name == "window" else 1
        values = [
            sheet.number(text) if text.strip() or name not in _OPTIONAL else default
            for text in column.values
        ]
        sizes[name] = np.array(values)[column.codes]
        # "4.096" is how some locales write 4096, and "1.000" must not pass for 1.
        whole = [
            smallest <= value <= LARGEST_SIZE and value.is_integer() and not _grouped(text)
            for value, text in zip(values, column.values, strict=True)
        ]
        if len(bad := np.flatnonzero(~np.array(whole)[column.codes])):
            fix = "write it in plain digits"
            for rows in split_rows([column.codes[bad]]):
                cell = column.cell(bad[rows[0]])
                cause = f"{cell[:40]!r} is not a whole number from {smallest} to 2^40"
                refusals.append(Refusal(bad[rows], name, cause, fix))
    for part, total in (("kv_heads", "heads"), ("topk", "experts")):
        if part in sizes and len(rows := np.flatnonzero(sizes[part] > sizes[total])):
            refusals.append(Refusal(rows, part, f"is more than {total}", "check the two columns"))
    return sizes, refusals


def continued_rows(sheet: Sheet, table: KernelTable) -> Indices:
    """Attention rows of several tokens after a cached prefix, which no timed row is like."""
    if not {"query_tokens", "kv_tokens"} <= sheet.columns.keys() or "heads" not in table.sizes:
        return np.zeros(0, np.int64)
    new, total = sheet.numbers("query_tokens"), sheet.numbers("kv_tokens")
    untimed = (new > 1) | (table.name == "attention_prefill")
    return np.flatnonzero(untimed & (new < total) & (total <= LARGEST_SIZE))


def _grouped(text: str) -> bool:
    return text.strip()[-4:] in (".000", ",000")
