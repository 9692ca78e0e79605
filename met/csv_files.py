"""Read CSV as people save it: with any separator, a title, comments and empty rows."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path

from met.errors import MetError

TITLE_LINES = 20  # The header is looked for this far down.
COMMENT = re.compile(r"#(?![A-Z][A-Z/0]+[!?]?$)")  # A spreadsheet's errors begin with # too.
_SEPARATORS = ",;\t|"
_HEADER_CHARACTERS = 10_000


def plain_name(written: str) -> str:
    """A column's name in lower case, with `_` for its spaces, hyphens and brackets."""
    return re.sub(r"[\s()-]+", "_", written.lower()).strip("_")


def column_names(header: Sequence[str], path: Path) -> dict[str, int]:
    """Each column's position, by its plain name."""
    names: dict[str, int] = {}
    for index, written in enumerate(header):
        name = plain_name(written) or f"column {index + 1}"
        if names.setdefault(name, index) != index:
            raise MetError("is in the header twice", file=path, field=name, fix="keep one column")
    return names


class CsvFile:
    """The header is the line, and the separator the one, that yield the most `known` names."""

    def __init__(self, path: Path, lines: Iterator[str], known: Collection[str]) -> None:
        head = list(islice(lines, TITLE_LINES))

        def known_names(choice: tuple[int, str]) -> int:
            cells = head[choice[0]][:_HEADER_CHARACTERS].replace('"', "").split(choice[1])
            return sum(plain_name(cell) in known for cell in cells)

        self._skipped, self.separator = max(product(range(len(head)), _SEPARATORS), key=known_names)
        body = chain(head[self._skipped :], lines)
        self._reader = csv.reader(
            body, delimiter=self.separator, skipinitialspace=True, strict=True
        )
        self._path, self.header_line = path, self._skipped + 1
        try:
            self.header = next(self._reader)
        except csv.Error as error:
            raise self._malformed(error) from None

    def rows(self, *, allow_short: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each row with its line. No row has more cells than the header."""
        reader, header, width, fillers = self._reader, self.header, len(self.header), 0
        # Only a row that begins in one of these ways, or has another width, needs a closer look.
        suspects = {"", "#", "\t", "\xa0", "".join(header[:1])[:1]}
        try:
            for index, cells in enumerate(reader, 1):
                if len(cells) != width or not cells or cells[0][:1] in suspects:
                    if self._is_filler(cells):
                        fillers += 1
                        continue
                    if "".join(cells[width:]).strip() or (len(cells) < width and not allow_short):
                        raise self._ragged(len(cells), index - fillers)
                    del cells[width:]
                yield self._skipped + reader.line_num, cells
        except csv.Error as error:
            raise self._malformed(error) from None

    def _is_filler(self, cells: list[str]) -> bool:
        """An empty row, a comment, or the header again where two files were joined."""
        if not "".join(cells).strip() or cells[: len(self.header)] == self.header:
            return True
        is_alone = len(cells) != len(self.header) or not "".join(cells[1:]).strip()
        return is_alone and bool(COMMENT.match(cells[0]))

    def _ragged(self, cells: int, row: int) -> MetError:
        cause = f"has {cells} cells, and the header has {len(self.header)}"
        fix = f"give each column one cell, with no {self.separator!r} in a number or unquoted text"
        line = self._skipped + self._reader.line_num
        return MetError(cause, file=self._path, line=line, field=f"row {row}", fix=fix)

    def _malformed(self, error: csv.Error) -> MetError:
        cause, line = f"is not valid CSV ({error})", self._skipped + self._reader.line_num
        return MetError(cause, file=self._path, line=line, fix="mend the quotes near there")
