"""Find the servers in files and folders, whichever of the formats each one is in."""

import os
import re
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from met.errors import MetError
from met.files import at, decode_text, read_text, too_large
from met.manifests.commands import add_launch, follow_container, follow_shell_text
from met.manifests.compose import follow_compose
from met.manifests.docker import listed
from met.manifests.dockerfile import read_dockerfile
from met.manifests.engines import ENGINES, PROGRAMS
from met.manifests.kubernetes import walk
from met.manifests.site import MAX_FILE_BYTES, Launch, Reading, Site
from met.manifests.systemd import follow_unit
from met.manifests.values import count
from met.manifests.variables import env_file
from met.manifests.yaml_tables import Table, load_documents, table_at, text_at

MAX_FILES = 100_000
# A format is known by a file's name, or else by its text. A shell script is the last resort.
_FORMATS = {
    "markdown": (r"\.(md|mdx|markdown)$", r"^ {0,3}```"),
    "unit": (r"\.(service|container)(\.\w+)?$", r"^\[(Service|Container)\]"),
    "yaml": (r"\.(ya?ml|json)(\.\w+)?$", r"\A(?:\s*+#.*+)*+\s*(---|\{\s*\"|(- +)?[\w.-]+:\s)"),
    "shell": (r"\.(sh|bash|zsh|sbatch|slurm)$", r"\A#!"),
    "dockerfile": (r"(^|\.)(docker|container)file(\.|$)", r"^FROM "),
}
_SKIPPED_FOLDERS = re.compile(
    r"\.(?!github|devcontainer).*|node_modules|venv|site-packages|__pycache__"
)
_ENGINE = re.compile(
    r"vllm|sglang|trtllm|InferenceService|modelURL|(tensor.parallel|tp).size|max.model.len"
    r"|gpu.memory.utilization|mem.fraction|model.path",
    re.IGNORECASE,
)
_FENCE = re.compile(r"^[ \t>]*(`{3,}|~{3,})[ \t{.]*([\w-]*)")
_FENCED_FORMATS = {
    **dict.fromkeys(("bash", "sh", "shell", "zsh", "console", "shell-session"), "line"),
    **{"yaml": "yaml", "yml": "yaml", "dockerfile": "dockerfile", "ini": "unit", "systemd": "unit"},
    **dict.fromkeys(("", "text"), ""),
}
_SLURM_GPUS = re.compile(r"(?m)^#SBATCH +--(?:gres[= ]gpu:|gpus(?:-per-node)?[= ])(?:(\S+):)?(\d+)")
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


class Source(Struct, frozen=True):
    name: str
    text: str
    path: Path | None = None
    format: str = ""
    is_named: bool = True  # A fault in a file that was only met in a folder stops nothing.


class Found(Struct, frozen=True):
    launches: list[Launch]
    unread: list[MetError]  # Faults of files in folders that may hold a server.


def sources_at(path: Path) -> Iterator[Source]:
    """A file, or those files of a folder that may bear on a server, in a fixed order."""
    if str(path) == "-":
        if len(data := sys.stdin.buffer.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
            raise too_large("-", MAX_FILE_BYTES)
        yield Source("-", decode_text(data, "-"))
        return
    if not os.path.isdir(path):  # noqa: PTH112 (Path's raises on a name that is too long)
        yield Source(path.as_posix(), read_text(path, MAX_FILE_BYTES), path)
        return
    files: list[Path] = []
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not _SKIPPED_FOLDERS.fullmatch(name))
        files += [Path(folder, name) for name in sorted(names) if _by_name(name) or "." not in name]
        if len(files) > MAX_FILES:
            cause = f"holds more than the limit of {MAX_FILES:,} files"
            raise MetError(cause, file=path, fix="name the folder that holds the deployments")
    for file in filter(Path.is_file, files):
        try:
            text = read_text(file, MAX_FILE_BYTES)
        except MetError:  # What is too large or is not text is no deployment.
            continue
        is_known = _by_name(file.name) or text.startswith("#!")
        if is_known and (_ENGINE.search(text) or re.search("ConfigMap|build:", text)):
            yield Source(file.as_posix(), text, file, is_named=False)


def _by_name(name: str) -> str:
    return next((kind for kind, (end, _) in _FORMATS.items() if re.search(end, name.lower())), "")


def _by_text(text: str) -> str:
    kinds = (kind for kind, (_, sign) in _FORMATS.items() if re.search(sign, text[:20_000], re.M))
    return "shell" if text.startswith("#!") else next(kinds, "shell")


def find_launches(
    sources: Sequence[Source],
    given: Mapping[str, str] = {},
    programs: Mapping[tuple[str, ...], str] = {},
) -> Found:
    """`given` sets variables, and `programs` adds the commands of other engines."""
    shared = Reading({**PROGRAMS, **programs}, dict(given))
    for source in sources:
        # A pod may use a ConfigMap from any file, and a fault in it is reported below.
        with suppress(MetError, RecursionError):
            if "ConfigMap" in source.text:
                _keep_config_maps(load_documents(source.text), shared)
    found: list[tuple[Source, list[Launch], set[Path]]] = []
    for source in sources:
        reading = replace(shared, launches=[], opened=set(), embedded=[])
        folder = source.path.parent if source.path else Path()
        site = Site(reading=reading, file=source.name, folder=folder, environment=dict(given))
        try:
            with site.blamed():
                _follow(source.format or _by_name(Path(source.name).name), source.text, site)
                for text, place in list(reading.embedded):
                    _follow("", text, replace(place, environment=dict(given)))
        except MetError as error:
            if source.is_named:
                raise
            shared.faults += [error] if _ENGINE.search(source.text) else []
        found.append((source, _whole_servers(reading.launches), reading.opened))
    # A script or config that a server's file uses was checked there, with its true variables.
    used: set[Path] = set()
    kept: dict[int, list[Launch]] = {}
    for index in sorted(range(len(found)), key=lambda index: -len(found[index][2])):
        source, launches, opened = found[index]
        if launches and not (used and source.path and source.path.resolve() in used):
            kept[index] = launches
            used |= opened
    return Found([launch for index in sorted(kept) for launch in kept[index]], shared.faults)


def _keep_config_maps(documents: list[Any], reading: Reading) -> None:
    for document in documents:
        if text_at(document, "kind") == "ConfigMap":
            data = {key: str(value or "") for key, value in table_at(document, "data").items()}
            reading.config_maps[text_at(document, "metadata.name")] = data


def _follow(format: str, text: str, site: Site) -> None:
    match format or _by_text(text):
        case "markdown":
            _follow_markdown(text, site)
        case "unit":
            follow_unit(text, site)
        case "dockerfile":
            entrypoint, command, container = read_dockerfile(text, site)
            if entrypoint or command:
                follow_container(entrypoint, command, container)
        case "yaml":
            documents = load_documents(text, site.line)
            _keep_config_maps(documents, site.reading)
            for document in documents:
                _follow_document(document, text, site)
        case "line":  # A blank after a backslash is a fault in a script, but not in a pasted line.
            follow_shell_text(re.sub(r"\\[ \t]*\r?\n", "\\\n", text), site)
        case _:
            follow_shell_text(text, _with_slurm_request(text, site))


def _follow_document(document: Any, text: str, site: Site) -> None:
    keys = {key.replace("_", "-") for key in document} if isinstance(document, Table) else set()
    engines = [name for name, engine in ENGINES.items() if keys & set(engine["config_keys"])]
    services = table_at(document, "services").values()
    if any(at(service, key) for service in services for key in ("image", "build", "extends")):
        follow_compose(document, site)
    elif engines and text_at(document, "model", "model-path", "model_path") and "image" not in keys:
        placed = replace(site, line=document.line, texts={"config.yaml": text})
        add_launch(engines[-1], (engines[-1], "serve"), ["--config", "config.yaml"], placed)
    else:
        walk(document, site)


def _follow_markdown(text: str, site: Site) -> None:
    """Each fenced block is read alone, after the variables that earlier blocks set."""
    fence, language, start = "", "", 0
    lines, settings = text.split("\n"), list[str]()
    for row, line in enumerate(lines):
        found = _FENCE.match(line)
        if found and not fence:
            fence, language, start = found[1], found[2].lower(), row + 1
        elif found and found[1].startswith(fence) and not found[2]:
            fence, block = "", textwrap.dedent("\n".join(lines[start:row])) + "\n"
            block = _typed_lines(re.sub(r"(?m)^> ?", "", block))
            if language in _FENCED_FORMATS and _ENGINE.search(block):
                variables = env_file("\n".join(settings[-200:]), site) | site.environment
                placed = replace(site, line=start + 1, environment=variables)
                try:
                    with placed.blamed():
                        _follow(_FENCED_FORMATS[language], block, placed)
                except MetError as error:  # A block with no language may be a log.
                    site.reading.faults += [error] if _FENCED_FORMATS[language] else []
            settings += re.findall(r"(?m)^(?:export )?\w+=\S+$", block)


def _typed_lines(block: str) -> str:
    """In a transcript, keep the commands after each prompt, and blank the lines of output."""
    if not re.search(r"(?m)^\$ ", block):
        return block
    return re.sub(r"(?m)^(?:\$ ((?:.*\\\n)*.*)|.*)", r"\1", block)


def _with_slurm_request(text: str, site: Site) -> Site:
    if not (asked := _SLURM_GPUS.search(text)):
        return site
    spans_nodes = re.search(r"(?m)^#SBATCH +(--nodes[= ]|-N ?)(?!1\b)", text)
    gpus = None if spans_nodes else count(asked[2])
    return replace(site, gpus=gpus, devices=(asked[1],) if asked[1] else ())


def _whole_servers(launches: list[Launch]) -> list[Launch]:
    """Count each launch's GPUs, drop repeats, and add a worker node to the server that it joins."""
    servers: dict[object, Launch] = {}
    leader: object = None
    for launch in launches:
        site, first = launch.site, servers.get(leader)
        visible = (listed(site.environment.get(name)) for name in _VISIBLE)
        counts = [number for number in (site.gpus, *visible) if number is not None]
        if site.nodes == 1:
            site = replace(site, gpus=min(counts, default=None))
        is_worker = launch.option("--node-rank", "-r") not in (None, "0")
        if is_worker and first and first.site.nodes < (count(first.option("--nnodes", "-n")) or 1):
            gpus = first.site.gpus and site.gpus and first.site.gpus + site.gpus
            joined = replace(first.site, gpus=gpus, nodes=first.site.nodes + 1)
            servers[leader] = replace(first, site=joined)
        else:
            where = (site.line, site.gpus, site.devices, *site.environment.items())
            leader = (launch.version, launch.arguments, where)
            servers.setdefault(leader, replace(launch, site=site))
    return list(servers.values())
