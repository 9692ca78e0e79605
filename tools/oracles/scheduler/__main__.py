"""Record what vLLM's scheduler does with the seeded loads, for tests that have no torch."""

import csv
import json
import subprocess
import sys

from met.engines.settings import SETTINGS
from met.serving.requests import arrivals_ns, requests_of
from tools.oracles.engine import host
from tools.oracles.scheduler.cases import ANSWERS, DEVICE, KINDS, ROW_NS, STEP_NS, VERSIONS, case_of

_CHECKPOINTS = host.ROOT.parent / "shared" / "checkpoints"


def question(case):
    words = [str(_CHECKPOINTS / case.checkpoint.replace("/", "--"))]
    for name, value in case.flags.items():
        flag = SETTINGS[name].declared.alias or SETTINGS[name].flag
        if isinstance(value, bool):
            words.append(flag if value else flag.replace("--", "--no-"))
        else:
            words += [flag, str(value)]
    count = case.load.requests
    sent = zip(arrivals_ns(case.load, count), requests_of(case.load, count), strict=True)
    requests = [(ns, one.input_tokens, one.output_tokens, one.segments) for ns, one in sent]
    clock = {"step_ns": STEP_NS, "row_ns": ROW_NS}
    return json.dumps(
        {"words": words, "requests": requests, "clients": case.load.concurrency} | clock
    )


def main():
    names = [(kind, seed) for kind, (*_, seeds) in KINDS.items() for seed in range(seeds)]
    questions, rows = "\n".join(question(case_of(*name)) for name in names), []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    for version in VERSIONS:
        oracle = host.start(version, "tools.oracles.scheduler.drive", DEVICE, **pipes)
        answers = oracle.communicate(questions)[0].splitlines()
        if oracle.returncode:
            sys.exit(f"vLLM {version} failed on the case {names[len(answers)]}.")
        for (kind, seed), answer in zip(names, answers, strict=True):
            rows.append({"version": version, "kind": kind, "seed": seed} | json.loads(answer))
    with ANSWERS.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
