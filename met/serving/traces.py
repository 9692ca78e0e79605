"""Read a traffic trace, CSV or JSON Lines, one row at a time. Its columns say what it is."""

import re
from array import array
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from met.csv_files import COMMENT, TITLE_LINES, CsvFile, column_names, plain_name
from met.engines.settings import MAX_TOKENS
from met.errors import MetError
from met.files import KERNELS, convert, parse_json, read_lines, read_versioned_toml
from met.findings import Finding
from met.serving.traffic import MAX_REQUESTS, Traffic, TrafficBuilder

MAX_TRACE_BYTES = 8 << 30
_IDS = "hash_ids"
_TIME_LIKE = re.compile(r"(t|ts|time_?(stamp)?|date_?(time)?|arriv.*|created|sent|start)(_\w+)?")
_DECIMAL_COMMA = re.compile(r"(?<=\d),(?=\d+\s*$)")
_COUNT = re.compile(r"\d{1,15}(\.00?)?|\d(\.\d{1,20})?[eE]\+?\d\d?")
_PER_SECOND = {"s": 1, "ms": 1000}
_UNIX_TIMES_S = (1e9, 1e10)  # These are the years 2001 and 2286.
_NAME_THE_UNIT = "rename the column `arrival_s` or `arrival_ms`, to say which its numbers are"

Rows = Iterator[tuple[int, Any]]  # Each row comes with its line, and is a list or a dict.


class _Format(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    input: str
    output: str
    mark: str = ""
    time: str = ""
    unit: str = ""
    whole_times: bool = False  # A fraction then leaves the unit in doubt.
    block_tokens: int = 512  # This is tried first, since no file states its size of block.


def read_trace(path: Path) -> tuple[Traffic, tuple[Finding, ...]]:
    """The requests of a trace, and what a report should say of how they were read."""
    source = KERNELS / "traces.toml"
    table = read_versioned_toml(source)
    formats = convert(table["format"], list[_Format], source)
    lines = read_lines(path, MAX_TRACE_BYTES)
    try:
        header_line, columns, rows = _table(path, lines, formats)
        form = _recognise(columns, formats, header_line)
        reader = _Reader(form, columns, table["time_columns"])
        for row, (line, cells) in enumerate(rows, 1):
            try:
                reader.add(cells)
            except MetError as error:
                raise error.at(line=line, field=f"row {row}, {error.field}") from None
        return reader.finish(path.name)
    except MetError as error:
        raise error.at(file=path) from None
    finally:
        lines.close()


def _table(
    path: Path, lines: Iterator[str], formats: list[_Format]
) -> tuple[int, dict[str, Any], Rows]:
    """The header's line, each column's key in a row by its plain name, and the rows."""
    head = list(islice(lines, TITLE_LINES))
    start = "".join(head).lstrip()
    if not start:
        raise MetError("is empty", fix="give a header row, then a row for each request")
    if start[0] in "[{":
        records = _json_rows(path, chain(head, lines), is_list=start[0] == "[")
        line, first = next(records, (1, {}))
        return line, {plain_name(key): key for key in first}, chain([(line, first)], records)
    known = {name for form in formats for name in (form.input, form.output)}
    table = CsvFile(path, chain(head, lines), known)
    return table.header_line, column_names(table.header, path), _csv_rows(table)


def _json_rows(path: Path, lines: Iterator[str], *, is_list: bool) -> Rows:
    decode = msgspec.json.Decoder(dict).decode
    if is_list:
        listed = convert(parse_json("".join(lines), path), list[dict[str, Any]], path)
        yield from ((0, record) for record in listed)
    for line, text in enumerate(lines, 1):
        try:
            if not text.isspace():
                yield line, decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            fix = "write each request as one JSON object on its own line"
            raise MetError(f"is not a request ({error})", line=line, fix=fix) from None


def _csv_rows(table: CsvFile) -> Rows:
    # A comma can be a decimal point only where it does not separate the cells.
    has_commas = table.separator != ","
    for line, cells in table.rows(allow_short=True):
        if not COMMENT.match(cells[0]):  # A request may be commented out.
            yield line, [_DECIMAL_COMMA.sub(".", cell) for cell in cells] if has_commas else cells


def _recognise(columns: dict[str, Any], formats: list[_Format], line: int) -> _Format:
    def missing(form: _Format) -> list[str]:
        return [name for name in (form.input, form.output) if name not in columns]

    marked = (form for form in formats if not form.mark or form.mark in columns)
    form = min(marked, key=lambda form: len(missing(form)))
    if missing(form):
        fix = "name the columns arrival_s, input_tokens and output_tokens"
        raise MetError(f"has no column {' or '.join(missing(form))}", line=line, fix=fix)
    return form


class _Reader:
    """Checks each row, and collects the requests. An error's field is the column at fault."""

    def __init__(self, form: _Format, columns: dict[str, Any], units: dict[str, str]) -> None:
        self._form, self._columns = form, columns
        named = [name for name in (*units, form.time) if name and name in columns]
        self._time = next(chain(named, filter(_TIME_LIKE.fullmatch, columns)), "")
        self._unit = units.get(self._time, form.unit if named else "")
        self._unit_is_stated = self._time in units
        self._first_date: datetime | None = None
        self._traffic, self._empty_rows = TrafficBuilder(), 0
        self._least_block, self._most_block = 1, MAX_TOKENS

    def add(self, cells: Any) -> None:
        inputs, outputs = (
            self._count(cells, self._form.input),
            self._count(cells, self._form.output),
        )
        arrival_s = self._arrival_s(self._text(cells, self._time)) if self._time else None
        if not inputs or not outputs:
            self._empty_rows += 1
        elif len(self._traffic) >= MAX_REQUESTS:
            cause = f"is past the limit of {MAX_REQUESTS:,} requests"
            raise MetError(cause, field="the request", fix="keep the busiest part of the trace")
        else:
            ids = self._block_ids(cells, inputs) if _IDS in self._columns else ()
            self._traffic.add(arrival_s, inputs, outputs, ids)

    def _text(self, cells: Any, column: str) -> str:
        try:
            return str(cells[self._columns[column]]).strip()
        except LookupError:
            raise MetError("is missing", field=column, fix="give it, or remove the row") from None

    def _count(self, cells: Any, column: str) -> int:
        text = self._text(cells, column)
        # Some locales write 1000 as "1.000", which must not pass for 1.
        count = float(text) if text.isdecimal() or _COUNT.fullmatch(text) else -1.0
        if not (0 <= count <= MAX_TOKENS and count.is_integer()):
            fix = f"give a whole number from 0 to {MAX_TOKENS}, in digits alone"
            raise MetError(f"{text[:40]!r} is not a count of tokens", field=column, fix=fix)
        return int(count)

    def _arrival_s(self, text: str) -> float:
        try:
            if self._first_date or (not self._traffic and ":" in text):
                date = datetime.fromisoformat(text)
                date = date if date.tzinfo else date.replace(tzinfo=UTC)
                self._first_date = self._first_date or date
                return (date - self._first_date).total_seconds()
            time = float(text)
            if not 0 <= time < 1e30:
                raise ValueError
        except ValueError:
            fix = "give every row a number from 0 up, or a date such as 2026-01-31 23:59:00.25"
            raise MetError(f"{text[:40]!r} is not a time", field=self._time, fix=fix) from None
        doubtful = self._form.whole_times and not self._unit_is_stated and not time.is_integer()
        if not self._unit or doubtful:
            raise MetError("has a number with no unit", field=self._time, fix=_NAME_THE_UNIT)
        time_s, (earliest_s, latest_s) = time / _PER_SECOND[self._unit], _UNIX_TIMES_S
        in_doubt = not self._unit_is_stated and not self._traffic and time_s < earliest_s <= time
        if time_s > latest_s or in_doubt:
            cause = f"{text[:40]} looks like a Unix time in another unit than {self._unit}"
            raise MetError(cause, field=self._time, fix=_NAME_THE_UNIT)
        return time_s

    def _block_ids(self, cells: Any, inputs: int) -> "array[int]":
        key = self._columns[_IDS]
        try:
            listed = cells.get(key) if isinstance(cells, dict) else cells[key]
            if listed and isinstance(listed, str):
                listed = msgspec.json.decode(listed)
            ids = array("q", listed or ())
        except (LookupError, TypeError, OverflowError, RecursionError, msgspec.DecodeError):
            fix = "give a list of whole numbers that fit 63 bits, such as [0, 1, 2]"
            raise MetError("is not a list of block ids", field=_IDS, fix=fix) from None
        # A prompt's last, partial block may have an id or not.
        if ids:
            self._least_block = max(self._least_block, inputs // (len(ids) + 1) + 1)
        if len(ids) > 1:
            self._most_block = min(self._most_block, (inputs - 1) // (len(ids) - 1))
        if self._least_block > self._most_block:
            cause = (
                f"has {len(ids):,} ids for {inputs:,} tokens, so its blocks differ from the rest"
            )
            raise MetError(cause, field=_IDS, fix="give one id for each block, all of one size")
        return ids

    def finish(self, name: str) -> tuple[Traffic, tuple[Finding, ...]]:
        if not self._traffic:
            fix = "add a row for each request, with input and output tokens above 0"
            raise MetError("has no requests", fix=fix)
        sizes = (self._form.block_tokens, *(1 << bits for bits in range(20)), self._least_block)
        block = next(size for size in sizes if self._least_block <= size <= self._most_block)
        traffic = self._traffic.build(name, block if _IDS in self._columns else 0)
        findings = []
        if self._unit and not self._unit_is_stated and not self._first_date:
            text = f"{name} has {self._form.name}'s columns, so its times are read in {self._unit}."
            findings.append(
                Finding("trace_time_unit", "assumed", text, f"If not, {_NAME_THE_UNIT}.")
            )
        if traffic.block_ids:
            text = f"Each of the {_IDS} in {name} is taken to stand for {block} tokens."
            findings.append(Finding("trace_block_size", "assumed", text))
        if self._empty_rows:
            text = f"Left out of {name}: {self._empty_rows:,} failed requests, with a length of 0."
            findings.append(Finding("trace_failed_requests", "info", text))
        return traffic, tuple(findings)
