"""`met circuit run`."""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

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
from met.engines.settings import MAX_TOKENS, Settings, check_range
from met.errors import MetError, install_extra
from met.loader.instances import find_recipe
from met.workspace import Subject, Workspace

_EXTRA = ("jinja2", "ml_dtypes", "psutil", "tokenizers")


def _text_option(metavar: str | None, help: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, rich_help_panel="Quality on a text")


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
        list[str] | None,
        typer.Option(metavar="FORMAT", help="Quantise the weights. With --text, repeat it."),
    ] = None,
    precision: Annotated[
        Literal["declared", "recipe"], typer.Option(help="Try the tree's recipe for this model.")
    ] = "declared",
    text: Annotated[
        Path | None, _text_option("FILE", "Measure perplexity and KL divergence on this text.")
    ] = None,
    text_tokens: Annotated[int, _text_option("N", "Read at most this many tokens.")] = 4096,
    ranked_tokens: Annotated[
        int, _text_option("N", "Rank the layers on this many tokens; 0 skips the ranking.")
    ] = 512,
    exact: Annotated[
        bool,
        _text_option(None, "Add up each product as its kernel does, which is slower.", "--exact"),
    ] = False,
    recipe_out: Annotated[
        Path | None, _text_option("FILE", "Add a recipe that keeps the worst layers in 16 bits.")
    ] = None,
    wide_layers: Annotated[int, _text_option("N", "How many layers that recipe keeps wide.")] = 4,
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
    from met.commands.run.checkpoint import Checkpoint
    from met.commands.run.formats import Formats
    from met.commands.run.quality import QualityRequest, report_quality
    from met.commands.run.recipe import refuse_second_recipe
    from met.commands.run.text import quality_text, run_text
    from met.executor.protocol import find_executor

    check_range("--max-new-tokens", max_new_tokens, 0, MAX_TOKENS)
    check_range("--text-tokens", text_tokens, 2, MAX_TOKENS)
    check_range("--ranked-tokens", ranked_tokens, 1 if recipe_out else 0, MAX_TOKENS)
    check_range("--wide-layers", wide_layers, 0, MAX_TOKENS)
    if logits and logits.is_dir():
        raise MetError("is a folder", file=logits, fix="give --logits a file, such as logits.npy")
    if text and (prompt or prompt_tokens or chat or logits or fault):
        cause = "generates nothing, so it takes no prompt, --chat, --logits or --fault"
        raise MetError(cause, field="--text", fix="run the two separately")
    if not text and (recipe_out or len(weights or ()) + (precision == "recipe") > 1):
        raise MetError("comparing formats and writing a recipe need a text", fix="add --text FILE")
    given = "" if text else _prompt(prompt, prompt_tokens, chat)
    injected = None if fault is None else parse_fault(fault)
    subject = Subject(
        Workspace(open_tree(tree), progress), checkpoint, Settings(engine=engine), revision
    )
    opened = Checkpoint(subject, device, find_executor(executor))
    formats = [Formats(name, activations or "") for name in weights or ()]
    if precision == "recipe":
        recipe = find_recipe(subject.workspace.tree, opened.model).formats
        formats.insert(0, Formats(activations=activations or "", recipe=recipe))
    formats = formats or [Formats(activations=activations or "")]
    if text:
        if recipe_out:
            refuse_second_recipe(recipe_out, opened.model)
        wanted = QualityRequest(
            text=text,
            formats=formats,
            text_tokens=text_tokens,
            ranked_tokens=ranked_tokens,
            exact=exact or executor != "modelled",
            wide_layers=wide_layers,
            recipe_out=recipe_out,
        )
        emit(report_quality(opened, wanted), format, out, {"table": quality_text})
        return
    request = RunRequest(
        prompt=given,
        max_new_tokens=max_new_tokens,
        formats=formats[0],
        logits=logits,
        chat=chat,
        ignore_eos=ignore_eos,
        executor=executor,
        fault=injected,
    )
    emit(run_circuit(opened, request), format, out, {"table": run_text})


def _prompt(text: str | None, ids: str | None, chat: bool) -> str | tuple[int, ...]:
    if text is not None and ids is None:
        return text
    if ids is None or text is not None:
        raise MetError(
            "there must be one prompt", fix="give --prompt TEXT, --prompt-tokens or --text"
        )
    if chat:
        raise MetError("needs text", field="--chat", fix="give --prompt, not --prompt-tokens")
    words = ids.strip("[] \n").replace(",", " ").split()
    if wrong := [word for word in words if not re.fullmatch("[0-9]{1,9}", word)]:
        cause = f"{wrong[0][:40]!r} is not a token id"
        raise MetError(cause, field="--prompt-tokens", fix="give whole numbers, such as 1,17,42")
    return tuple(map(int, words))
