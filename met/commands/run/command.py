"""`met circuit run`."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from met.commands.output import emit, progress
from met.commands.shared import (
    CheckpointArgument,
    DeviceOption,
    OutOption,
    RevisionOption,
    TextFormat,
    TreeOption,
    open_tree,
)
from met.engines.settings import MAX_TOKENS, check_range
from met.errors import MetError, install_extra
from met.workspace import Workspace

_EXTRA = ("jinja2", "ml_dtypes", "psutil", "tokenizers")


def run(
    checkpoint: CheckpointArgument,
    device: DeviceOption,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The text to continue.")
    ] = None,
    prompt_tokens: Annotated[
        str | None, typer.Option(metavar="ID,ID...", help="Token ids, in place of --prompt.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Put the prompt in the checkpoint's chat template.")
    ] = False,
    max_new_tokens: Annotated[
        int, typer.Option(metavar="N", help="Generate greedily, up to this many tokens.")
    ] = 20,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past an end-of-sequence token.")
    ] = False,
    weights: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="Quantise the weights, and report the change."),
    ] = None,
    activations: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="Quantise the activations, and report the change."),
    ] = None,
    logits: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npy", help="Save each prompt token's float32 logits."),
    ] = None,
    engine: Annotated[
        str,
        typer.Option(metavar="NAME", help="Do each matrix product as this engine's kernel does."),
    ] = "vllm",
    revision: RevisionOption = None,
    executor: Annotated[
        str, typer.Option(metavar="NAME", help="The `met.executors` entry point to run on.")
    ] = "modelled",
    fault: Annotated[
        str | None,
        typer.Option(
            metavar="STAGE[:N]",
            help="Fail at submission, execution or readback; N succeed first.",
        ),
    ] = None,
    format: TextFormat = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """Run a small model's circuit on the CPU, and check what a format does to its output.

    Example: met circuit run HuggingFaceTB/SmolLM2-135M-Instruct --device h100-sxm
    --prompt "Gravity is" --weights fp8
    """
    if missing := [name for name in _EXTRA if not find_spec(name)]:
        cause = f"`met circuit run` needs {', '.join(missing)}"
        raise MetError(cause, fix=install_extra("run"))
    # These need the extra, and `--help` must work without it.
    from met.commands.run.build import RunRequest, parse_fault, run_circuit
    from met.commands.run.formats import Formats
    from met.commands.run.text import run_text

    check_range("--max-new-tokens", max_new_tokens, 0, MAX_TOKENS)
    if logits and logits.is_dir():
        raise MetError("is a folder", file=logits, fix="give --logits a file, such as logits.npy")
    request = RunRequest(
        checkpoint=checkpoint,
        device=device,
        prompt=_prompt(prompt, prompt_tokens, chat),
        max_new_tokens=max_new_tokens,
        formats=Formats(weights or "", activations or ""),
        logits=logits,
        chat=chat,
        ignore_eos=ignore_eos,
        engine=engine,
        executor=executor,
        revision=revision,
        fault=None if fault is None else parse_fault(fault),
    )
    document = run_circuit(Workspace(open_tree(tree), progress), request)
    emit(document, format, out, {"table": run_text})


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
