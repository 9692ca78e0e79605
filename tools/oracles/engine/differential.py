"""Compare met's verdicts with vLLM's own on random launches, and record vLLM's for the tests.

    python -m tools.oracles.engine.differential 0.35 [--record] [--seed N] [--cases N] [--show]

Recording needs torch, and takes about 0.2 s a case. Comparing needs only ../shared.
"""

import argparse
import csv
import json
import subprocess
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from msgspec.structs import replace

from met.engines.launch import read_arguments
from met.engines.load import load_engine
from met.engines.settings import Settings
from met.findings import verdict_of
from met.planner.checks import runs_and_fits
from met.planner.mend import assess
from met.planner.overhead import Demand, OverheadFit
from met.tree import find_tree
from met.workspace import Subject, Workspace
from tools.oracles.engine import host
from tools.oracles.engine.cases import DEVICES_GIB, Case, draw

CHECKPOINTS = host.ROOT.parent / "shared" / "checkpoints"
_COLUMNS = ("key", "verdict", "cache_mib", "concurrency")


class Outcome(NamedTuple):
    case: Case
    vllm: dict[str, str]  # This is a row of the recording.
    verdict: str
    concurrency: float
    cause: str

    @property
    def is_wrong(self) -> bool:
        return self.verdict not in ("unknown", self.vllm["verdict"])

    @property
    def is_close(self) -> bool:
        """Whether both start it, and with a concurrency within 1% of each other."""
        theirs = float(self.vllm["concurrency"] or 0)
        return self.verdict == "yes" and abs(self.concurrency - theirs) <= 0.01 * theirs


class Agreement(NamedTuple):
    cases: int
    agree: float
    wrong: float
    starts: int
    close: float  # This is a share of vLLM's starts.


def recording(version: str, seed: int) -> Path:
    return host.ROOT / "tests" / "planner" / "recorded" / f"vllm-{version}-seed-{seed}.csv"


def record(version: str, seed: int, count: int) -> None:
    """A few more cases are drawn than are kept, since vLLM cannot judge every one with no GPU."""
    cases, answers = list(islice(draw(seed), count + count // 8)), {}
    for device in DEVICES_GIB:
        mine = [case for case in cases if case.device == device]
        lines = (json.dumps([case.words(CHECKPOINTS), case.cache_share]) for case in mine)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        judge = host.start(f"{version}.0", "tools.oracles.engine.judge", device, **pipes)
        replies = judge.communicate("\n".join(lines))[0].splitlines()
        answers |= dict(zip(mine, map(json.loads, replies), strict=True))
    rows = ({"key": case.key, **answers[case]} for case in cases if answers[case]["verdict"])
    write(recording(version, seed), islice(rows, count))


def write(path: Path, rows) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, _COLUMNS, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def compare(version: str, seed: int) -> Iterator[Outcome]:
    """met reads each launch as a user wrote it, and is told the cache that vLLM was given."""
    workspace = Workspace(find_tree(None, host.ROOT))
    workspace.overhead = OverheadFit(0, 0, 0, 0, 0)
    engine = load_engine(workspace.tree, workspace.registry, f"vllm@{version}")
    rows = list(csv.DictReader(recording(version, seed).read_text().splitlines()))
    cases = {case.key: case for case in islice(draw(seed), 2 * len(rows))}
    for row in rows:
        case = cases[row["key"]]
        command = read_arguments(engine, case.words(CHECKPOINTS))
        settings = Settings(engine=engine.name, **command.settings)
        settings = replace(settings, kv_cache_memory_bytes=int(row["cache_mib"] or 0) << 20 or None)
        planner = Subject(workspace, command.checkpoint, settings).planner(case.device)
        # The oracle runs nothing, so met is asked to count no memory for running either.
        with patch.object(Demand, "activation_bytes", lambda demand, fit: 0):
            found = assess(planner, settings)
        findings, concurrency = (*command.findings, *found.findings), 0.0
        if not row["cache_mib"]:  # Then a lack of room would be the right no for a wrong reason.
            findings = tuple(one for one in findings if runs_and_fits([one])[1])
        if found.deployment:
            memory = found.deployment.memory
            concurrency = memory.concurrency(memory.limits.max_model_len)
        grave = (one.text for one in findings if one.level in ("refused", "unknown"))
        yield Outcome(case, row, verdict_of(findings), concurrency, next(grave, ""))


def agreement(outcomes: list[Outcome]) -> Agreement:
    starts = [one for one in outcomes if one.vllm["verdict"] == "yes"]
    return Agreement(
        len(outcomes),
        sum(one.verdict == one.vllm["verdict"] for one in outcomes) / len(outcomes),
        sum(one.is_wrong for one in outcomes) / len(outcomes),
        len(starts),
        sum(one.is_close for one in starts) / len(starts),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version", choices=("0.24", "0.35"))
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--show", action="store_true", help="print each disagreement")
    options = parser.parse_args()
    if options.record:
        record(options.version, options.seed, options.cases)
    outcomes = list(compare(options.version, options.seed))
    for one in outcomes if options.show else ():
        if not one.is_close and (one.verdict, one.vllm["verdict"]) != ("no", "no"):
            print(one)
    print(agreement(outcomes))


if __name__ == "__main__":
    main()
