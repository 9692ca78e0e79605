"""The simulator beside the recorded answers of vLLM's real scheduler."""

import csv
from functools import cache

from met.render.text import markdown_table
from tools.oracles.scheduler.cases import ANSWERS, KINDS, VERSIONS, case_of, service_of, simulated

FIGURES = ("steps", "computed_tokens", "preemptions", "ttft_ms")
_NAMES = {
    "plain": "Full attention",
    "pipeline": "Two pipeline stages",
    "windows": "Sliding windows",
    "recurrent": "Recurrent states",
}


@cache
def recorded(version: str, kind: str) -> list[dict[str, str]]:
    with ANSWERS.open() as file:
        return [
            row for row in csv.DictReader(file) if (row["version"], row["kind"]) == (version, kind)
        ]


def worst_errors(version: str, kind: str, change=lambda service: service) -> dict[str, float]:
    """The largest relative error of each figure, over the loads. A count of 0 is taken as 1."""
    errors = dict.fromkeys(FIGURES, 0.0)
    for row in recorded(version, kind):
        case = case_of(kind, int(row["seed"]))
        ours = simulated(change(service_of(case, version)), case.load)
        for name in FIGURES:
            theirs = float(row[name])
            errors[name] = max(errors[name], abs(ours[name] - theirs) / max(theirs, 1))
    return errors


def section() -> str:
    rows = []
    for kind in KINDS:
        for version in VERSIONS:
            answers = recorded(version, kind)
            full = sum(row["preemptions"] != "0" for row in answers)
            errors = (f"{error:.1%}" for error in worst_errors(version, kind).values())
            rows.append([_NAMES[kind], version, len(answers), full, *errors])
    header = [
        "Model",
        "vLLM",
        "Loads",
        "That preempt",
        "Steps",
        "Tokens",
        "Preemptions",
        "Mean TTFT",
    ]
    return markdown_table(header, rows)
