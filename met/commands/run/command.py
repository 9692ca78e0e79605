"""`met circuit run`."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import typer

from met.commands.shared import (
    FORMAT,
    CheckpointArgument,
    DeviceOption,
    OutOption,
    RevisionOption,
    TreeOption,
    emit,
    open_tree,
    progress,
)
from met.errors import MetError, install_extra
from met.render.text import record_json

if TYPE_CHECKING:
    from met.executor.protocol import Fault

_EXTRA = ("jinja2", "ml_dtypes", "psutil", "tokenizers")


def run(
    checkpoint: CheckpointArgument,
    device: DeviceOption,
    prompt: Annotated[
        str | None, typer.Option("--prompt", metavar="TEXT", help="Tokenised as typed.")
    ] = None,
    prompt_tokens: Annotated[
        str | None,
        typer.Option(
            "--prompt-tokens", metavar="ID,ID...", help="Token ids, in place of --prompt."
        ),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Put the prompt in the checkpoint's chat template.")
    ] = False,
    max_new_tokens: Annotated[
        int,
        typer.Option("--max-new-tokens", metavar="N", help="Generate greedily, up to this many."),
    ] = 20,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past an end-of-sequence token.")
    ] = False,
    weights: Annotated[
        str | None,
        typer.Option(
            "--weights", metavar="FORMAT", help="Quantise the weights, and report the change."
        ),
    ] = None,
    activations: Annotated[
        str | None,
        typer.Option("--activations", metavar="FORMAT", help="The same for the activations."),
    ] = None,
    logits: Annotated[
        Path | None,
        typer.Option(
            "--logits", metavar="FILE.npy", help="Save float32 logits, a row a prompt token."
        ),
    ] = None,
    engine: Annotated[
        str,
        typer.Option(
            "--engine", metavar="NAME", help="Whose kernels decide how each product is done."
        ),
    ] = "vllm",
    revision: RevisionOption = None,
    executor: Annotated[
        str, typer.Option("--executor", metavar="NAME", help="A `met.executors` entry point.")
    ] = "modelled",
    fault: Annotated[
        str | None,
        typer.Option(
            "--fault",
            metavar="STAGE[:N]",
            help="Fail at submission, execution or readback, after N.",
        ),
    ] = None,
    format: Annotated[Literal["table", "json"], FORMAT] = "table",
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
    from met.commands.run.build import Request, run_circuit, save_logits
    from met.commands.run.formats import Formats
    from met.commands.run.text import run_text
    from met.engines.settings import MAX_TOKENS, check_range
    from met.workspace import Workspace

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
    result = run_circuit(Workspace(open_tree(tree), progress), request)
    if logits:
        save_logits(result.logits, logits)
    renderers = {"table": run_text, "json": record_json}
    emit(renderers[format](result.document), out)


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
