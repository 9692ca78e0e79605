"""`met check` for a terminal, a pull request's comment, and GitHub's annotations."""

from collections import Counter

from met.commands.check.document import DeploymentsDocument, PlacedFinding, ServerCheck
from met.commands.findings import findings_markdown, findings_text, verdict_word
from met.render.text import markdown, markdown_table, paragraph, plain, plural, sections, size

_ANNOTATIONS = {"refused": "error", "unknown": "warning"}


def check_table(document: DeploymentsDocument) -> str:
    unread = (f"{plain(_place(one))}\n{findings_text([one])}" for one in document.findings)
    return sections(*map(_server_text, document.servers), *unread, _summary(document) + "\n")


def _server_text(server: ServerCheck) -> str:
    text = plain(f"{_place(server)}  {server.checkpoint or 'no checkpoint'}") + "\n"
    text += paragraph("Starts", f"{verdict_word(server.verdict)}, with {_setup(server)}")
    if memory := server.memory:
        cache = f"{size(memory.kv_cache_bytes)} ({memory.kv_cache_tokens:,} tokens)"
        cache = cache if memory.kv_cache_bytes > 0 else "none"
        parts = f"weights {size(memory.weights_bytes)}, overhead {size(memory.overhead_bytes)}"
        text += paragraph("Memory", f"{parts}, cache {cache}, of {size(memory.total_bytes)} a GPU")
    text += findings_text(_worth_showing(server))
    # The line is not wrapped, so that it can be copied.
    return text + (f"Mended  {plain(server.command)}\n" if server.command else "")


def check_markdown(document: DeploymentsDocument) -> str:
    rows = [
        (_place(server), server.checkpoint or "-", _setup(server), verdict_word(server.verdict))
        for server in document.servers
    ]
    parts = [
        f"**{_summary(document)}**\n",
        markdown_table(("File", "Checkpoint", "Server", "Starts"), rows),
    ]
    for server in document.servers:
        if server.verdict != "yes":
            parts += [
                f"### {markdown(_place(server))}\n",
                findings_markdown(_worth_showing(server)),
            ]
            # No text can close an indented block, as it could a fence.
            parts += [f"Mended:\n\n    {plain(server.command)}\n"] if server.command else []
    for finding in document.findings:
        parts += [f"### {markdown(_place(finding))}\n", findings_markdown([finding])]
    return sections(*parts)


def check_annotations(document: DeploymentsDocument) -> str:
    """Workflow commands, which GitHub Actions shows on the lines of a pull request."""
    pairs = [(one, server.command) for server in document.servers for one in server.findings]
    lines = []
    for finding, command in pairs + [(finding, None) for finding in document.findings]:
        if kind := _ANNOTATIONS.get(finding.level):
            parts = [finding.text, finding.fix and f"Fix: {finding.fix}"]
            parts += [f"Mended: {command}"] if command and kind == "error" else []
            message = "%0A".join(plain(part).replace("%", "%25") for part in parts if part)
            file = plain(finding.file).replace("%", "%25").replace(":", "%3A").replace(",", "%2C")
            place = f"file={file},line={finding.line or 1},title=met check ({finding.code})"
            lines.append(f"::{kind} {place}::{message}\n")
    return "".join(lines) + _summary(document) + "\n"


def _worth_showing(server: ServerCheck) -> list[PlacedFinding]:
    """Routine facts are left to the JSON, since a folder has many servers."""
    return [one for one in server.findings if one.level != "info" or one.fix or one.setting]


def _place(where: ServerCheck | PlacedFinding) -> str:
    return f"{where.file}:{where.line}" if where.line else where.file


def _setup(server: ServerCheck) -> str:
    engine = f"{server.engine} {server.engine_version or ''}".strip()
    gpus = f"{server.gpus} x " if server.gpus else ""
    return f"{engine} on {gpus}{server.device or 'an unnamed GPU'}"


def _summary(document: DeploymentsDocument) -> str:
    counts = Counter[str](server.verdict for server in document.servers)
    words = {"yes": "will start", "no": "will not start", "unknown": "unknown"}
    parts = [f"{counts[verdict]:,} {word}" for verdict, word in words.items() if verdict in counts]
    parts += [f"{plural(len(document.findings), 'file')} not read"] if document.findings else []
    return f"{plural(len(document.servers), 'server')}: {', '.join(parts) or 'nothing to check'}"
