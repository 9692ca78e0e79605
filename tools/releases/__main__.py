"""Add releases to the shipped tables: `python -m tools.releases vllm 0.36.0`."""

import argparse
import gc
import json
from itertools import groupby
from pathlib import Path
from typing import Any

from met.engines.releases import RELEASES, version_key
from met.files import write_text
from tools.releases import sglang, transformers, vllm
from tools.releases.source import CACHE, Source, wheel_source

READERS = {"vllm": vllm.tables, "sglang": sglang.tables}
Tables = dict[str, dict[str, Any]]


def unpack(path: Path) -> dict[str, Tables]:
    """Each release's own tables, from the rows that span several releases."""
    stored = json.loads(path.read_text()) if path.is_file() else {"versions": [], "tables": {}}
    versions = stored["versions"]
    releases: dict[str, Tables] = {version: {} for version in versions}
    for table, rows in stored["tables"].items():
        for name, first, last, value in rows:
            for version in versions[versions.index(first) : versions.index(last) + 1]:
                releases[version].setdefault(table, {})[name] = value
    return releases


def pack(releases: dict[str, Tables]) -> str:
    """One row for each run of releases in which an entry stays the same."""
    versions = sorted(releases, key=version_key)
    tables = []
    for table in sorted({table for release in releases.values() for table in release}):
        entries = {version: releases[version].get(table, {}) for version in versions}
        rows = []
        for name in sorted(set().union(*entries.values())):
            values = [(version, entries[version].get(name)) for version in versions]
            for value, run in groupby(values, key=lambda pair: pair[1]):
                span = [version for version, _ in run]
                if value is not None:
                    rows.append(json.dumps([name, span[0], span[-1], value], separators=(",", ":")))
        tables.append(f'"{table}": [\n' + ",\n".join(rows) + "\n]")
    body = ",\n".join(tables)
    return f'{{"schema": 1,\n"versions": {json.dumps(versions)},\n"tables": {{\n{body}\n}}}}\n'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", choices=READERS)
    parser.add_argument("versions", nargs="*", help="by default, those that are shipped")
    parser.add_argument("--cache", type=Path, default=CACHE, help="where the sources are kept")
    arguments = parser.parse_args()
    gc.disable()  # The trees hold no cycles, and collecting would double the time.
    path = RELEASES / f"{arguments.package}.json"
    releases = unpack(path)
    for version in arguments.versions or list(releases):
        source = Source(wheel_source(arguments.package, version, arguments.cache))
        releases[version] = tables = READERS[arguments.package](source)
        general = transformers.model_types(source.root, arguments.cache)
        tables["model_types"] |= dict.fromkeys(general, "transformers")
        print(version, ", ".join(f"{len(table)} {name}" for name, table in tables.items()))
    write_text(path, pack(releases))


if __name__ == "__main__":
    main()
