"""Shared pieces of every report: safe text, units, tables, JSON and CSV."""

import re
import shutil
import textwrap
from collections.abc import Iterable, Mapping, Sequence

import msgspec

SCHEMA = 1
Row = Sequence[object]
_PIPE_COLUMNS = 100

# Control characters, and the marks that reorder or break a line.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNESCAPED = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")  # JSON allows these controls raw.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$@]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")
_NUMBER = re.compile(r"[-+]?\d[\d,.]*( ?[A-Za-z%/]+)?|-")


def plain(value: object) -> str:
    """One line that cannot steer a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(value))


def markdown(value: object) -> str:
    return _MARKDOWN.sub(lambda found: "\\" + found[0], plain(value))


def size(amount_bytes: int | None) -> str:
    if amount_bytes is None:
        return "-"
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if abs(amount_bytes) >= 1 << shift:
            return f"{amount_bytes / (1 << shift):.2f} {unit}"
    return f"{amount_bytes} B"


def duration(time_ns: float | None) -> str:
    if time_ns is None:
        return "-"
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if abs(time_ns) >= scale:
            return f"{time_ns / scale:.2f} {unit}"
    return f"{time_ns:.0f} ns"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def screen_columns() -> int:
    return shutil.get_terminal_size((_PIPE_COLUMNS, 24)).columns


def paragraph(label: str, text: str, indent: int = 8, most_columns: int = _PIPE_COLUMNS) -> str:
    """Text wrapped to the terminal, hanging after its label."""
    width = min(max(screen_columns(), 40), most_columns)
    first, later = (label.ljust(indent), " " * indent) if label else ("", "")
    wrapper = textwrap.TextWrapper(
        width, first, later, break_on_hyphens=False, break_long_words=False
    )
    return wrapper.fill(plain(text)) + "\n"


def notes_text(notes: Iterable[str]) -> str:
    return "".join(paragraph("Note", note) for note in notes)


def sections(*texts: str) -> str:
    """Texts with a blank line between them. An empty one is left out."""
    return "\n".join(text for text in texts if text)


def facts_text(facts: Mapping[str, str]) -> str:
    """A column of labels beside their texts. A fact with no text is left out."""
    return "".join(paragraph(label, text, 14, 80) for label, text in facts.items() if text)


def text_table(header: Sequence[str], rows: Iterable[Row]) -> str:
    """Aligned columns with no colour or box drawing, so that pipes and diffs read them."""
    cells = [list(header), *([plain(cell) for cell in row] for row in rows)]
    columns = list(zip(*cells, strict=True))
    widths = [max(map(len, column)) for column in columns]
    numeric = [all(_NUMBER.fullmatch(cell or "-") for cell in column[1:]) for column in columns]
    return "".join(
        "  ".join(
            cell.rjust(width) if right else cell.ljust(width)
            for cell, width, right in zip(row, widths, numeric, strict=True)
        ).rstrip()
        + "\n"
        for row in cells
    )


def markdown_bullets(lines: Iterable[str]) -> str:
    return "".join(f"- {markdown(line)}\n" for line in lines)


def markdown_table(header: Sequence[str], rows: Iterable[Row]) -> str:
    lines = [map(markdown, header), ["---"] * len(header), *(map(markdown, row) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def record_json(record: msgspec.Struct) -> str:
    document = {"schema": SCHEMA, **msgspec.to_builtins(record)}
    try:
        encoded = msgspec.json.encode(document)
    except UnicodeEncodeError:  # A file name may not be UTF-8, and only `json` can escape it.
        import json

        return json.dumps(document, indent=2) + "\n"
    text = msgspec.json.format(encoded, indent=2).decode()
    return _UNESCAPED.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"


def csv_cell(value: object) -> object:
    """Keep a spreadsheet from reading text as a formula, and a terminal from obeying it."""
    if not isinstance(value, str):
        return value
    text = _CONTROLS.sub(lambda found: found[0] if found[0] in "\t\n" else plain(found[0]), value)
    return f"'{text}" if value.startswith(("=", "+", "-", "@", "\t", "\r")) else text


def csv_text(header: Sequence[str], rows: Iterable[Row]) -> str:
    import csv
    import io

    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(
        [csv_cell(cell) for cell in row] for row in (header, *rows)
    )
    return stream.getvalue()


def records_csv(fields: Sequence[str], records: Iterable[object]) -> str:
    """A row for each record, with these fields as its columns. Spaces join a tuple's items."""

    def cell(value: object) -> object:
        return " ".join(value) if isinstance(value, tuple) else value

    return csv_text(fields, ([cell(getattr(row, name)) for name in fields] for row in records))
