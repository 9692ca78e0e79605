"""`met circuit run`."""

import re
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from met.cli.shared import CheckpointArgument, DeviceOption, TreeOption, emit, open_tree, progress
from met.errors import MetError

if TYPE_CHECKING:
    from met.executor.protocol import Fault

_EXTRA = ("jinja2", "ml_dtypes", "psutil", "tokenizers")


class Output(StrEnum):
    table = "table"
    json = "json"


def _option(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help)


def run(
    checkpoint: CheckpointArgument,
    device: DeviceOption,
    prompt: Annotated[str | None, _option("--prompt", "TEXT", "Tokenised as typed.")] = None,
    prompt_tokens: Annotated[
        str | None, _option("--prompt-tokens", "ID,ID...", "Token ids, in place of --prompt.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Put the prompt in the checkpoint's chat template.")
    ] = False,
    max_new_tokens: Annotated[
        int, _option("--max-new-tokens", "N", "Generate greedily, up to this many.")
    ] = 20,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past an end-of-sequence token.")
    ] = False,
    weights: Annotated[
        str | None, _option("--weights", "FORMAT", "Quantise the weights, and report the change.")
    ] = None,
    activations: Annotated[
        str | None, _option("--activations", "FORMAT", "The same for the activations.")
    ] = None,
    logits: Annotated[
        Path | None, _option("--logits", "FILE.npy", "Save float32 logits, a row a prompt token.")
    ] = None,
    engine: Annotated[
        str, _option("--engine", "NAME", "Whose kernels decide how each product is done.")
    ] = "vllm",
    revision: Annotated[
        str | None, _option("--revision", "REF", "A branch, tag or commit on the Hub.")
    ] = None,
    executor: Annotated[
        str, _option("--executor", "NAME", "A `met.executors` entry point.")
    ] = "modelled",
    fault: Annotated[
        str | None,
        _option("--fault", "STAGE[:N]", "Fail at submission, execution or readback, after N."),
    ] = None,
    output: Annotated[Output, typer.Option("--format", case_sensitive=False)] = Output.table,
    tree: TreeOption = None,
) -> None:
    """Run a small model's circuit on the CPU, and check what a format does to its output.

    Example: met circuit run HuggingFaceTB/SmolLM2-135M-Instruct --device h100-sxm
    --prompt "Gravity is" --weights fp8
    """
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        raise MetError(
            f"`met circuit run` needs {', '.join(missing)}",
            fix='install the `run` extra: pip install ".[run]" in a clone of met',
        )
    from met.planner.settings import MAX_TOKENS, check_range
    from met.report.run import run_json, run_text
    from met.workflows.run import Request, run_circuit, save_logits
    from met.workflows.run_formats import Formats
    from met.workflows.workspace import Workspace

    check_range("--max-new-tokens", max_new_tokens, 0, MAX_TOKENS)
    if logits and logits.is_dir():
        raise MetError("is a folder", file=logits, fix="give --logits a file, such as logits.npy")
    request = Request(
        checkpoint=checkpoint,
        device=device,
        prompt=_prompt(prompt, prompt_tokens, chat),
        max_new_tokens=max_new_tokens,
        formats=Formats(weights or "", activations or ""),
        every_logit=logits is not None,
        chat=chat,
        ignore_eos=ignore_eos,
        engine=engine,
        executor=executor,
        revision=revision,
        fault=None if fault is None else _fault(fault),
    )
    result = run_circuit(Workspace(open_tree(tree)), request, progress)
    if logits:
        save_logits(result.logits, logits)
    emit((run_json if output is Output.json else run_text)(result.document))


def _prompt(text: str | None, ids: str | None, chat: bool) -> str | tuple[int, ...]:
    if text is not None and ids is None:
        return text
    if ids is None or text is not None:
        raise MetError("there must be one prompt", fix="give --prompt TEXT, or --prompt-tokens")
    if chat:
        raise MetError("needs text", field="--chat", fix="give --prompt, not --prompt-tokens")
    words = ids.strip("[] \n").replace(",", " ").split()
    if wrong := [word for word in words if not re.fullmatch("[0-9]{1,9}", word)]:
        cause = f"{wrong[0][:40]!r} is not a token id"
        raise MetError(cause, field="--prompt-tokens", fix="give whole numbers, such as 1,17,42")
    return tuple(map(int, words))


def _fault(text: str) -> "Fault":
    from met.executor.protocol import Fault, FaultStage

    stages = get_args(FaultStage)
    match = re.fullmatch(f"({'|'.join(stages)})(?::([0-9]{{1,9}}))?", text.strip().lower())
    if not match:
        fix = f"give one of {', '.join(stages)}, then :N to let N succeed first"
        raise MetError(f"{text[:40]!r} is not a fault", field="--fault", fix=fix)
    stage: Any = match[1]
    return Fault(stage, int(match[2] or 0))
