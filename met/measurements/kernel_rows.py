"""Turn a sheet of kernel timings into batches: rows that differ only in their sizes."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from met.cost.kernel_call import ROUTINGS, KernelCall
from met.cost.kernel_tables import TABLES, KernelTable
from met.cost.table_formats import FORMATS
from met.engines.settings import TRUTHS
from met.errors import MetError, closest, suggest
from met.hardware.device import Device
from met.hardware.registry import Registry
from met.measurements.timings import Column, Floats, Indices, Sheet, column_of

TIME_COLUMN = "latency_us"
KERNEL_COLUMNS = frozenset(
    {"device", "engine", "kernel", TIME_COLUMN}.union(*(table.columns for table in TABLES.values()))
)
LARGEST_SIZE = 1 << 40
# A table may leave out, or blank, these columns. They then take `KernelCall`'s defaults.
_OPTIONAL_SIZES = ("window", "moe_tp", "moe_ep", "conv_width")
_OPTIONAL_WORDS = ("kv_format", "weight_format", "scope", "gated", "routing", "launch")
_OPTIONAL = _OPTIONAL_SIZES + _OPTIONAL_WORDS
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


class KernelBatch(Struct, frozen=True):
    """Rows of one table that differ only in their sizes."""

    device: Device
    engine: str
    call: KernelCall  # its sizes are float arrays, with one entry for each row
    rows: Indices  # in the sheet

    def sizes(self, names: Sequence[str]) -> Floats:
        return np.column_stack([getattr(self.call, name) for name in names])

    def only(self, chosen: Any) -> "KernelBatch":
        sizes = TABLES[self.call.table].sizes
        call = replace(self.call, **{name: getattr(self.call, name)[chosen] for name in sizes})
        return KernelBatch(self.device, self.engine, call, self.rows[chosen])

    def row(self, index: int) -> KernelCall:
        sizes = TABLES[self.call.table].sizes
        return replace(self.call, **{name: int(getattr(self.call, name)[index]) for name in sizes})


class RefusedRows(Struct, frozen=True):
    """Rows that cannot be priced, for one cause."""

    rows: Indices
    column: str
    cause: str
    fix: str


def kernel_times_ns(sheet: Sheet) -> Floats:
    return 1000 * sheet.times(TIME_COLUMN, "microseconds", shortest=0.01, longest=1e10)


def table_of(sheet: Sheet) -> KernelTable:
    """The kind of table whose columns a sheet has, or comes nearest to."""

    def likeness(table: KernelTable) -> tuple[int, int]:
        present = sum(name in sheet.columns for name in table.columns)
        return present, -sum(name not in sheet.columns for name in _required(table))

    table = max(TABLES.values(), key=likeness)
    if not any(name in sheet.columns for name in table.sizes):
        usual = "device,engine,format,m,n,k,latency_us"
        fix = f"begin with a header such as {usual}; docs/calibration.md lists each table's columns"
        raise MetError("has the columns of no known table", file=sheet.path, fix=fix)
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


def label_rows(
    batches: list[KernelBatch], rows: int, label_of: Callable[[KernelBatch], str]
) -> Column:
    """Give each row its batch's label. A row in no batch has a blank one."""
    labels, codes = column_of(["", *map(label_of, batches)]), np.zeros(rows, np.int64)
    for batch, code in zip(batches, labels.codes[1:], strict=True):
        codes[batch.rows] = code
    return Column(labels.values, codes)


def batches_of(
    sheet: Sheet, table: KernelTable, registry: Registry, engines: Collection[str] = ()
) -> tuple[list[KernelBatch], list[RefusedRows]]:
    sizes, refusals = _read_sizes(sheet, table)
    usable = np.ones(len(sheet), bool)
    for refusal in refusals:
        usable[refusal.rows] = False
    names = ("device", "engine", "kernel", *table.keys, *table.switches)
    names = tuple(name for name in names if name in sheet.columns)
    batches = []
    for group in split_rows([sheet.columns[name].codes for name in names]):
        if not len(rows := group[usable[group]]):
            continue
        cells = {name: sheet.text(rows[0], name) for name in names}
        label = cells.pop("kernel", "")
        engine = cells.pop("engine", "").lower().partition("@")[0]
        # An engine that met does not know borrows its timings, unless it is a known one misspelt.
        if engine and engine not in engines and closest(engine, engines):
            cause = f"{engine[:40]!r} is not a known engine"
            refusals.append(RefusedRows(rows, "engine", cause, suggest(engine, engines)))
            continue
        fields: dict[str, Any] = {name: values[rows] for name, values in sizes.items()}
        try:
            for name, cell in cells.items():
                if cell or name not in _OPTIONAL:
                    fields[name] = _parse_cell(name, cell, sheet, registry)
        except MetError as error:
            refusals.append(RefusedRows(rows, name, error.cause, error.fix))
            continue
        device = fields.pop("device")
        call = KernelCall(table.name, (label,) if label else (), **fields)
        usual_engine = "nccl" if table.name == "collectives" else "vllm"
        batches.append(KernelBatch(device, engine or usual_engine, call, rows))
    return batches, refusals


def timed_batches(
    sheet: Sheet, registry: Registry, engines: Collection[str] = ()
) -> list[tuple[KernelBatch, Floats]]:
    """Each batch with its times in nanoseconds. A row that cannot be fitted is an error."""
    table, times_ns = table_of(sheet), kernel_times_ns(sheet)
    batches, refusals = batches_of(sheet, table, registry, engines)
    if len(rows := continued_rows(sheet, table)):
        cause = "only whole prompts and single new tokens can be fitted"
        refusals.append(RefusedRows(rows, "kv_tokens", cause, "remove the rows with a prefix"))
    if refusals:
        first = min(refusals, key=lambda refusal: refusal.rows[0])
        raise sheet.error(int(first.rows[0]), first.column, first.cause, first.fix)
    return [(batch, times_ns[batch.rows]) for batch in batches]


def _parse_cell(name: str, cell: str, sheet: Sheet, registry: Registry) -> Any:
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
    known = TRUTHS if name == "gated" else _WORDS[name]
    if (word := cell.lower()) not in known:
        raise MetError(f"{cell[:40]!r} is not a known {name}", fix=suggest(cell, known))
    return TRUTHS[word] if name == "gated" else word


def _read_sizes(sheet: Sheet, table: KernelTable) -> tuple[dict[str, Any], list[RefusedRows]]:
    sizes, refusals = {}, []
    for name in table.sizes:
        default = float(getattr(KernelCall(table.name), name))
        if name not in sheet.columns:
            sizes[name] = np.full(len(sheet), default)
            continue
        column, smallest = sheet.columns[name], 0 if name == "window" else 1
        default_text = str(default) if name in _OPTIONAL else ""
        texts = [text.strip() or default_text for text in column.values]
        sizes[name] = np.array([sheet.number(text) for text in texts])[column.codes]
        whole = [sheet.is_count(text, smallest, LARGEST_SIZE) for text in texts]
        if len(bad := np.flatnonzero(~np.array(whole)[column.codes])):
            for rows in split_rows([column.codes[bad]]):
                cell = column.cell(bad[rows[0]])
                cause = f"{cell[:40]!r} is not a whole number from {smallest} to 2^40"
                refusals.append(RefusedRows(bad[rows], name, cause, "write it in plain digits"))
    for part, total in (("kv_heads", "heads"), ("topk", "experts")):
        if part in sizes and len(rows := np.flatnonzero(sizes[part] > sizes[total])):
            refusals.append(
                RefusedRows(rows, part, f"is more than {total}", "check the two columns")
            )
    return sizes, refusals


def continued_rows(sheet: Sheet, table: KernelTable) -> Indices:
    """Attention rows of several tokens after a cached prefix. No fitted series has such rows."""
    if not {"query_tokens", "kv_tokens"} <= sheet.columns.keys() or "heads" not in table.sizes:
        return np.zeros(0, np.int64)
    new, total = sheet.numbers("query_tokens"), sheet.numbers("kv_tokens")
    untimed = (new > 1) | (table.name == "attention_prefill")
    return np.flatnonzero(untimed & (new < total) & (total <= LARGEST_SIZE))
