"""Compare met's reading of random launch lines with that of vLLM's own parser.

    python -m tools.oracles.parser_check 0.24.0 0.35.0

The lines are seeded. They use every flag of the release, in each spelling and with common slips.
"""

import json
import random
import subprocess
import sys
from collections.abc import Iterator

from met.engines.launch import Command, read_arguments
from met.engines.releases import Option
from met.engines.rules import Engine
from met.tree import Tree
from met.workspace import Workspace
from tools.oracles.engine import host

LINES = 3000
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
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    worker = host.start(version, "tools.oracles.parser_worker", **pipes)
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
    """How the two readings differ, if they do."""
    refusals = [finding.text for finding in command.findings if finding.level == "refused"]
    if "refusal" in answer:
        return None if refusals else f"only vLLM refuses: {answer['refusal']}"
    if refusals:
        return f"only met refuses: {refusals[0]}"
    for ours, theirs in _COMPARED.items():
        if ours in command.settings and command.settings[ours] != answer["values"].get(theirs):
            return f"{ours} is {command.settings[ours]}, not {answer['values'].get(theirs)}"
    return None


def compare(version: str, count: int = LINES) -> tuple[int, list[tuple[list[str], str]]]:
    """How many lines vLLM refuses, and each line on which the two differ."""
    engine = engine_of(version)
    lines = list(random_lines(engine, count))
    answers = ask(version, lines)
    pairs = zip(lines, answers, strict=True)
    found = [(line, difference(read_arguments(engine, line), answer)) for line, answer in pairs]
    return sum("refusal" in one for one in answers), [(line, why) for line, why in found if why]


if __name__ == "__main__":
    for version in sys.argv[1:]:
        refused, differences = compare(version)
        for line, why in differences:
            print(" ".join(line), "::", why)
        print(f"vLLM {version} refuses {refused} of {LINES}; met differs on {len(differences)}.")
