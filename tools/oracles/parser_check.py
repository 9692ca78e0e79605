"""Compare met's reading of random launch lines with that of vLLM's own parser.

    python -m tools.oracles.parser_check 0.24.0 0.35.0

The lines are seeded. They use every flag of the release, in each spelling and with common slips.
The first of them are recorded with their answers, so that the tests need no vLLM.
"""

import json
import random
import subprocess
import sys
from collections.abc import Iterator

from met.engines.launch import Command, read_arguments
from met.engines.releases import Option
from met.engines.rules import Engine
from met.files import write_text
from met.findings import verdict_of
from met.tree import Tree
from met.workspace import Workspace
from tools.bench.harness import SHARED
from tools.oracles.engine import host

LINES, RECORDED_LINES = 3000, 400
RECORDS = host.ROOT / "tests/engines/parsed"
# These name a file that the parser opens, or hold a format of their own.
_LEFT_OUT = ("--config", "--chat-template", "--lora-modules", "--grpc-port", "--model")
_SAMPLES = {
    "int": ["1", "2", "8", "2.5", "4k", "two"],
    "count": ["4096", "32k", "32K", "1.5k", "1.5K", "many"],
    "float": ["0.5", "1", "half"],
    "json": ["{}", "{}", "{a: 1}"],
    "text": ["word"],
    "name": ["auto"],
}
_COMPARED = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "expert_parallel": "enable_expert_parallel",
    "max_model_len": "max_model_len",
    "max_num_seqs": "max_num_seqs",
    "max_num_batched_tokens": "max_num_batched_tokens",
    "gpu_memory_utilization": "gpu_memory_utilization",
    "enforce_eager": "enforce_eager",
    "enable_prefix_caching": "enable_prefix_caching",
    "dtype": "dtype",
}


def ask(version: str, lines: list[list[str]]) -> list[dict]:
    """vLLM's answer to each line: its `refusal`, or the `values` that it parsed."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    worker = host.start(version, "tools.oracles.parser_worker", text=True, **pipes)
    output, _ = worker.communicate("\n".join(map(json.dumps, lines)))
    answers = [line[7:] for line in output.splitlines() if line.startswith("ANSWER ")]
    if len(answers) != len(lines):
        raise RuntimeError(f"vLLM {version} answered {len(answers)} of {len(lines)} lines")
    return [json.loads(answer) for answer in answers]


def engine_of(version: str) -> Engine:
    return next(Workspace(Tree()).engines(f"vllm@{version}"))


def random_lines(engine: Engine, count: int) -> Iterator[list[str]]:
    dice, options = random.Random(12), engine.launch.declared()
    flags = [flag for flag in options if flag not in _LEFT_OUT]
    common = [engine.launch.flag(name) for name in _COMPARED]
    for _ in range(count):
        chosen = [dice.choice(flags), *dice.choices(common, k=dice.randrange(3))]
        dice.shuffle(chosen)
        yield ["a/b", *(word for flag in chosen for word in _words(dice, flag, options[flag]))]


def _words(dice: random.Random, flag: str, option: Option) -> list[str]:
    slips = [
        "--" + flag[2:].replace("-", "_"),
        flag[: dice.randint(min(8, len(flag)), len(flag))],
        f"--no-{flag[2:]}",
        option.inverse or flag + "s",
        *option.aliases,
    ]
    name = flag if dice.random() < 0.7 else dice.choice(slips)
    values = [*option.choices[:8], "wrong"] if option.choices else _SAMPLES[option.kind]
    value = values[0] if dice.random() < 0.5 else dice.choice(values)
    if option.keys and dice.random() < 0.2:
        return [f"{name}.no_such_key", "1"]
    if (option.takes == "0") == (dice.random() < 0.95):
        return [name]
    return [f"{name}={value}"] if dice.random() < 0.3 else [name, value]


def difference(command: Command, answer: dict) -> str | None:
    """How the two readings differ, if they do. A doubt about a refused line is no difference."""
    verdict = verdict_of(command.findings)
    if "refusal" in answer:
        return f"only vLLM refuses: {answer['refusal']}" if verdict == "yes" else None
    if verdict == "no":
        return f"only met refuses: {command.findings[0].text}"
    for ours, theirs in _COMPARED.items():
        if ours in command.settings and command.settings[ours] != answer["values"].get(theirs):
            return f"{ours} is {command.settings[ours]}, not {answer['values'].get(theirs)}"
    return None


def compare(version: str) -> None:
    engine = engine_of(version)
    lines = list(random_lines(engine, LINES))
    commands, answers = [read_arguments(engine, line) for line in lines], ask(version, lines)
    # met also makes checks that vLLM leaves until it builds its config, which needs a checkpoint.
    refused = [at for at, one in enumerate(commands) if verdict_of(one.findings) == "no"]
    later = [at for at in refused if "values" in answers[at]]
    checkpoint = str(SHARED / "checkpoints/Qwen--Qwen3-8B")
    again = ask(version, [[checkpoint, *lines[at][1:]] for at in later])
    for at, answer in zip(later, again, strict=True):
        answers[at] = answer
    differences = list(map(difference, commands, answers))
    for line, why in zip(lines, differences, strict=True):
        if why:
            print(" ".join(line), "::", why)
    stopped = {at for at, answer in enumerate(answers) if "refusal" in answer}
    print(
        f"vLLM {version} refuses {len(stopped)} of {LINES} lines, and met "
        f"{len(stopped & set(refused))} of those. They differ on {sum(map(bool, differences))}."
    )
    records = map(_record, lines[:RECORDED_LINES], answers)
    write_text(RECORDS / f"vllm-{version}.jsonl", "".join(records))


def _record(line: list[str], answer: dict) -> str:
    if "refusal" in answer:
        return json.dumps([line, {"refusal": answer["refusal"].partition(":")[0]}]) + "\n"
    values = {name: one for name, one in answer["values"].items() if name in _COMPARED.values()}
    return json.dumps([line, {"values": values}]) + "\n"


if __name__ == "__main__":
    for name in sys.argv[1:]:
        compare(name)
