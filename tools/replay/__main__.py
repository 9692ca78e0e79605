"""Run the command lines of `cases.toml` on a base commit and on the working tree, and compare.

Each case is listed under the worst of its differences:

  identical  Every exit code, stream and written file has the same bytes.
  added      JSON, CSV, TOML or a saved plan has new keys, and every old key has its old value.
  reworded   Text differs, but it keeps its numbers, flags, kernel names and answers.
  accepted   An answer changed, and `accepted.toml` says why.
  changed    An exit code or a value differs, or a key, flag, number or file is gone. Exits 1.

Words alone can change a sentence's meaning, so read what was reworded with --diff.
"""

import argparse
import difflib
import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

from tools.replay import runner
from tools.replay.accepted import excuse, read_accepted
from tools.replay.compare import Difference, Kind, Outputs, compare
from tools.replay.runner import ROOT, SHARED, read_files, run_case

HERE = Path(__file__).parent
CACHE = ROOT / ".cache/replay"
RELEASE = "bd79124"
LINES_SHOWN = 6


def main() -> int:
    options = _options()
    cases = read_cases(options.cases)
    commit = _git("rev-parse", "--verify", f"{options.base}^{{commit}}").decode().strip()
    accepted = read_accepted(HERE / "accepted.toml", commit)
    unused = set(accepted)
    tally: Counter[str] = Counter()
    runner.preload(CACHE / "bytecode")
    with tempfile.TemporaryDirectory() as temporary:
        inputs = _gather_inputs(Path(temporary) / "inputs")
        for name, lines in cases.items():
            if "$SHARED" in "".join(lines) and not SHARED.is_dir():
                tally["skipped without ../shared"] += 1
                continue
            old = _base_outputs(commit, lines, inputs, options.cache.resolve())
            new = run_case(lines, ROOT, inputs)
            found = compare(old, new)
            unused -= {entry for entry in unused for each in found if entry.covers(name, each)}
            found = [excuse(name, each, accepted) for each in found]
            kind = max((each.kind for each in found), default=Kind.IDENTICAL)
            tally[kind.name.lower()] += 1
            if found:
                _print_case(name, kind, found, everything=options.diff)
            if options.diff:
                _print_diff(old, new)
    if not options.cases:
        for entry in unused:
            print(f"This entry of accepted.toml matched nothing: {entry.why}")
    counts = ", ".join(f"{count} {label}" for label, count in tally.most_common())
    print(f"{len(cases)} cases against {commit[:7]}: {counts}")
    failing = Kind.ADDED if options.exact else Kind.CHANGED
    return int(any(tally[kind.name.lower()] for kind in Kind if kind >= failing))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m tools.replay", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", help="Run only cases whose names start with these.")
    parser.add_argument("--base", default=RELEASE, help="The commit to compare with.")
    parser.add_argument("--diff", action="store_true", help="Show every difference in full.")
    parser.add_argument("--exact", action="store_true", help="Exit 1 unless all are identical.")
    parser.add_argument("--cache", type=Path, default=CACHE, help="Keep the base's results here.")
    return parser.parse_args()


def read_cases(patterns: list[str]) -> dict[str, list[str]]:
    """The cases whose names start with any of the globs, or all of them if none is given."""
    tables = tomllib.loads((HERE / "cases.toml").read_text(encoding="utf-8"))
    cases = {
        f"{group}-{name}": [lines] if isinstance(lines, str) else lines
        for group, table in tables.items()
        for name, lines in table.items()
    }
    chosen = {}
    for pattern in patterns or [""]:
        matched = {name: cases[name] for name in cases if fnmatchcase(name, f"{pattern}*")}
        if not matched:
            sys.exit(f"No case starts with {pattern!r}. The groups are {', '.join(tables)}.")
        chosen |= matched
    return chosen


def _gather_inputs(folder: Path) -> Path:
    # This imports NumPy, which must wait until `preload` has set its thread count.
    from tools.oracles.logits_weights import seeded, write_checkpoint

    shutil.copytree(HERE / "inputs", folder)
    write_checkpoint(folder / "tiny-llama", *seeded("llama"))
    return folder


def _base_outputs(commit: str, lines: list[str], inputs: Path, cache: Path) -> Outputs:
    recipe = (lines, read_files(inputs), Path(runner.__file__).read_bytes(), sys.version)
    saved = cache / commit / f"{hashlib.sha256(repr(recipe).encode()).hexdigest()[:24]}.json"
    if not saved.exists():
        outputs = run_case(lines, _unpack(commit, cache), inputs)
        with tempfile.NamedTemporaryFile("w", dir=saved.parent, delete=False) as partial:
            json.dump(outputs, partial)
        Path(partial.name).replace(saved)
    return json.loads(saved.read_bytes())


def _unpack(commit: str, cache: Path) -> Path:
    source = cache / commit / "source"
    if not source.exists():
        source.parent.mkdir(parents=True, exist_ok=True)
        partial = Path(tempfile.mkdtemp(dir=source.parent))
        archive = _git("archive", commit, "met", "kernels")
        subprocess.run(["tar", "-x", "-C", partial], input=archive, check=True)
        partial.replace(source)
    return source


def _git(*words: str) -> bytes:
    done = subprocess.run(["git", *words], cwd=ROOT, stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"`git {' '.join(words)}` failed. A shallow clone needs `git fetch --unshallow`.")
    return done.stdout


def _print_case(name: str, kind: Kind, found: list[Difference], *, everything: bool) -> None:
    print(f"{kind.name.lower():9} {name}", flush=True)
    listed = [each for each in found if everything or each.kind is Kind.CHANGED]
    shown = listed if everything else listed[:LINES_SHOWN]
    for each in shown:
        print(f"    {each.text}")
    if len(shown) < len(listed):
        print(f"    and {len(listed) - len(shown)} more; see --diff")


def _print_diff(old: Outputs, new: Outputs) -> None:
    for name in old | new:
        before, after = old.get(name, "").splitlines(), new.get(name, "").splitlines()
        for line in difflib.unified_diff(before, after, f"base {name}", name, lineterm="", n=1):
            print(line)


if __name__ == "__main__":
    sys.exit(main())
