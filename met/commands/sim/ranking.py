"""Several dumps side by side, fastest first."""

from collections.abc import Sequence

from msgspec import Struct

from met.commands.sim.dumps import Dump
from met.findings import Finding
from met.kernelsim.kernel import Simulation
from met.render.text import duration, notes_text, plain, records_csv, sections, text_table


class Ranked(Struct, frozen=True):
    rank: int | None  # A kernel that cannot launch has none, and comes last.
    file: str
    launchable: bool | None
    total_ns: int | None
    upper_ns: int | None
    measured_ns: int | None
    flops: int
    bound_by: str
    findings: tuple[Finding, ...]


class RankingDocument(Struct, frozen=True):
    device: str
    ranking: tuple[Ranked, ...]


def ranked(dumps: Sequence[Dump], results: Sequence[Simulation]) -> RankingDocument:
    pairs = sorted(
        zip(dumps, results, strict=True),
        key=lambda pair: (pair[1].launchable is False, pair[1].analysis.total_ns),
    )
    rows = (
        Ranked(
            rank=None if result.launchable is False else rank,
            file=dump.path.as_posix(),
            launchable=result.launchable,
            total_ns=result.total_ns,
            upper_ns=result.upper_ns,
            measured_ns=round(dump.measured_ns) if dump.measured_ns else None,
            flops=result.analysis.flops,
            bound_by=result.bound_by,
            findings=result.findings,
        )
        for rank, (dump, result) in enumerate(pairs, 1)
    )
    return RankingDocument(results[0].device, tuple(rows))


def ranking_text(document: RankingDocument) -> str:
    rows = document.ranking
    timed = any(row.measured_ns for row in rows)
    header = ["Rank", "File", "Time", "At most", *(["Measured"] if timed else []), "Bound by"]
    cells = []
    for row in rows:
        times_ns = [row.total_ns, row.upper_ns, *([row.measured_ns] if timed else [])]
        cells.append([row.rank or "-", row.file, *map(duration, times_ns), row.bound_by])
    files_by_text: dict[str, list[str]] = {}
    for row in rows:
        for finding in row.findings:
            files_by_text.setdefault(finding.text, []).append(row.file)
    notes = [
        text if len(files) == len(rows) else f"{', '.join(files)}: {text}"
        for text, files in files_by_text.items()
    ]
    if len({row.flops for row in rows}) > 1:
        notes.append("Their FLOPs differ. Check each grid, if they are meant to do the same work.")
    title = plain(f"{len(rows):,} dumps on {document.device}")
    return sections(title + "\n", text_table(header, cells), notes_text(notes))


def ranking_csv(document: RankingDocument) -> str:
    return records_csv(Ranked.__struct_fields__[:-1], document.ranking)
