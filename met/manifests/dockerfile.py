"""Read what a Dockerfile's last stage runs."""

import json
import posixpath
import re
from collections import ChainMap

from msgspec.structs import replace

from met.manifests.site import Site
from met.manifests.values import assignments, pinned_versions, split_words
from met.manifests.variables import interpolate

# An instruction goes on past a backslash, and past any comments and blank lines after one.
_INSTRUCTION = re.compile(r"^[ \t]*(\w+)[ \t]+((?:.*\\[ \t]*\n(?:[ \t]*(?:#.*)?\n)*)*.*)", re.M)


def read_dockerfile(
    text: str, site: Site, context: str = "."
) -> tuple[list[str] | None, list[str], Site]:
    """The entry point, the command and the container. `context` is the folder that is built."""
    arguments, environment = dict(site.reading.given), dict[str, str]()
    mounts, versions, stages = dict[str, str](), dict[str, str](), dict[str, str]()
    entrypoint: list[str] | None = None
    command: list[str] = []
    image, folder, start = "", "/", 0
    for found in _INSTRUCTION.finditer(text):
        keyword = found[1].upper()
        written = re.sub(r"\\[ \t]*\n(?:[ \t]*(?:#.*)?\n)*", "", found[2]).strip()
        filled = interpolate(written, ChainMap(environment, arguments), site)
        words = [word for word in filled.split() if not word.startswith("--")] or [""]
        if keyword == "FROM":
            if words[0] not in stages:
                environment, mounts, versions, entrypoint, command = {}, {}, {}, None, []
            image = stages[words[-1]] = stages.get(words[0], words[0])
        elif keyword == "ARG":
            arguments |= assignments(split_words(filled), {}) | site.reading.given
        elif keyword == "ENV":
            pairs = split_words(filled) if "=" in words[0] else ["=".join(filled.split(None, 1))]
            environment |= assignments(pairs, {})
        elif keyword == "WORKDIR":
            folder = posixpath.join(folder, words[0])
        elif keyword in ("COPY", "ADD"):
            target = posixpath.join(folder, words[-1])
            for source in words[:-1]:
                into = words[-1].endswith(("/", ".")) and "." in posixpath.basename(source)[1:]
                inner = posixpath.normpath(
                    f"{target}/{posixpath.basename(source)}" if into else target
                )
                for path in (inner, posixpath.relpath(inner, folder)):
                    mounts[path] = posixpath.join(context, source)
        elif keyword == "RUN":
            versions |= pinned_versions(word.strip("\"'") for word in words)
        elif keyword == "ENTRYPOINT":
            entrypoint, start = _command(written), found.start()
        elif keyword == "CMD":
            command, start = _command(written), found.start()
    line = site.line + text.count("\n", 0, start)
    changes = {"environment": environment, "mounts": mounts, "versions": versions}
    return entrypoint, command, replace(site, line=line, image=image, **changes)


def _command(written: str) -> list[str]:
    """Docker hands a shell whatever is not a JSON list."""
    try:
        words = json.loads(written) if written.startswith("[") else None
    except ValueError:
        words = None
    return [str(word) for word in words] if isinstance(words, list) else ["sh", "-c", written]
