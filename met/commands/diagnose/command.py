"""The flags of `met diagnose`, and its text."""

import re
from pathlib import Path
from typing import Annotated

import typer

from met.commands.diagnose.document import DiagnoseDocument, Figures, Run
from met.commands.diagnose.log import LogDiagnosis
from met.commands.output import emit, progress
from met.commands.shared import (
    CheckpointsOption,
    OutOption,
    TextFormat,
    TreeOption,
    device_ids,
    open_tree,
)
from met.engines.settings import format_setting
from met.errors import MetError
from met.files import read_lines
from met.measurements.logs import is_wrapped
from met.render.text import paragraph, plain, sections, size, text_table
from met.workspace import Workspace

MAX_FILE_BYTES = 128 << 20
_LABEL_COLUMNS = 10
_PARTS = {
    "total_bytes": "GPU memory",
    "weights_bytes": "Weights",
    "draft_weights_bytes": "Drafter's weights",
    "activation_bytes": "Activations",
    "non_torch_bytes": "Outside PyTorch",
    "graph_bytes": "CUDA graphs",
    "kv_cache_bytes": "KV cache",
    "request_cache_bytes": "Cache for one request",
    "kv_cache_tokens": "KV cache, tokens",
    "max_concurrency": "Full-length requests",
    "state_blocks": "State blocks",
}


def diagnose(
    file: Annotated[
        Path, typer.Argument(help="A log of vLLM or SGLang, or a benchmark's result; - is stdin.")
    ],
    device: Annotated[
        str | None,
        typer.Option(metavar="ID", help="The GPU that it ran on.", autocompletion=device_ids),
    ] = None,
    checkpoints: CheckpointsOption = None,
    from_command: Annotated[
        str | None, typer.Option(metavar="LINE", help="The server that a benchmark ran against.")
    ] = None,
    format: TextFormat = "table",
    out: OutOption = None,
    tree: TreeOption = None,
) -> None:
    """Say why a server did not start, or why a benchmark differs from the estimate.

    Example: met diagnose vllm.log --device h100-sxm
    """
    workspace = Workspace(open_tree(tree), progress, checkpoints)
    path = Path("/dev/stdin") if str(file) == "-" else file
    emit(diagnose_file(workspace, path, device, from_command), format, out, {"table": _text})


def diagnose_file(
    workspace: Workspace, path: Path, device: str | None, from_command: str | None
) -> DiagnoseDocument:
    found = workspace.registry.device(device) if device else None
    text = "".join(read_lines(path, MAX_FILE_BYTES))
    try:
        if not _is_result(text):
            if from_command:
                raise MetError("is a log, which names its own flags", fix="drop --from-command")
            return LogDiagnosis(workspace, text).document(found)
    except re.error as error:
        cause = f"the pattern {error.pattern!r:.80} is not a regular expression ({error.msg})"
        raise MetError(cause, file="log.toml", fix="mend it in your tree") from None
    except MetError as error:
        raise (error if error.file else error.at(file=path)) from None
    from met.commands.diagnose.benchmark import diagnose_result  # This one loads NumPy.

    return diagnose_result(workspace, text, path, found.id if found else None, from_command)


def _is_result(text: str) -> bool:
    """A log may be JSON too, but then each of its lines has a message."""
    # A result under a comment or a code fence would pass for a log that says nothing.
    text = re.sub(r"\A\s*(#|//|```).*", "", text)
    is_json = re.match(r'\s*(\[\s*)?(\{\s*["}]|\]\s*$)', text)
    return bool(is_json) and not is_wrapped(text.lstrip().partition("\n")[0])


def _text(document: DiagnoseDocument) -> str:
    outcomes = {True: "yes", False: "NO", None: "the log does not say"}
    later = ", and it failed later" if document.started and document.cause else ""
    settings = (f"{name}={format_setting(value)}" for name, value in document.settings.items())
    facts = [
        ("Engine", " ".join(filter(None, (document.engine, document.engine_version)))),
        ("Model", document.checkpoint or ""),
        ("Device", document.device or ""),
        ("Settings", " ".join(settings)),
        ("Started", "" if document.runs else outcomes[document.started] + later),
    ]
    notes = list(document.findings)
    if document.cause:
        cause = notes.pop(0)
        facts += [("Cause", cause.text), ("Fix", cause.fix or "")]
    head = "".join(paragraph(label, text, _LABEL_COLUMNS) for label, text in facts if text)
    if document.command:
        head += f"{'Command':{_LABEL_COLUMNS}}{plain(document.command)}\n"
    tail = "".join(paragraph("Note", note.with_fix, _LABEL_COLUMNS) for note in notes)
    runs = (_run_text(number, run) for number, run in enumerate(document.runs, 1))
    return sections(head, _memory_table(document.logged, document.planned), *runs, tail)


def _run_text(number: int, run: Run) -> str:
    load = " ".join(f"{name}={format_setting(value)}" for name, value in run.load.items())
    rows = []
    for name, measured in run.measured.items():
        pair = measured, run.predicted.get(name)
        rows.append([name, *("-" if one is None else f"{one:,.2f}" for one in pair), _gap(*pair)])
    table = text_table(["Figure", "Measured", "Predicted", "Gap"], rows)
    return paragraph(f"Run {number}", load, _LABEL_COLUMNS) + table


def _memory_table(logged: Figures, planned: Figures) -> str:
    rows = []
    for name, label in _PARTS.items():
        pair = [getattr(figures, name) for figures in (logged, planned)]
        if pair != [None, None]:
            shown = size if name.endswith("_bytes") else _count
            rows.append([label, *map(shown, pair), _gap(*pair)])
    return text_table(["Each GPU", "Logged", "Planned", "Gap"], rows) if rows else ""


def _count(value: float | None) -> str:
    return "-" if value is None else f"{value:,}"


def _gap(actual: float | None, expected: float | None) -> str:
    return f"{(expected - actual) / abs(actual):+.1%}" if actual and expected is not None else "-"
