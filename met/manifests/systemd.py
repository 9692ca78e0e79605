"""Read a systemd service, or a Podman container unit."""

import re

from msgspec.structs import replace

from met.manifests.commands import follow_command
from met.manifests.site import Site
from met.manifests.values import assignments, opaque, split_words
from met.manifests.variables import env_file, interpolate

_SETTING = re.compile(r"^[ \t]*(\w+)[ \t]*=((?:.*\\[ \t]*\n(?:[ \t]*[#;].*\n)*)*.*)", re.M)
_CONTAINER_OPTIONS = {"AddDevice": "--device", "Volume": "-v", "Entrypoint": "--entrypoint"}


def follow_unit(text: str, site: Site) -> None:
    settings: dict[str, list[tuple[int, str]]] = {}
    for found in _SETTING.finditer(text):
        value = re.sub(r"\\[ \t]*\n(?:[ \t]*[#;].*\n)*", " ", found[2]).strip()
        value = re.sub("%[iI]", opaque("INSTANCE"), value).replace("%h", "~")
        earlier = settings.setdefault(found[1], [])
        if value:
            earlier.append((found.start(), value))
        else:  # An empty value clears the list, which is how a drop-in replaces a command.
            earlier.clear()

    def words(key: str) -> list[str]:
        return [word for _, value in settings.get(key, ()) for word in split_words(value)]

    variables = site.environment | assignments(words("Environment"), {})
    for path in (path.removeprefix("-") for path in words("EnvironmentFile")):
        # The unit names where the file is installed, and a repository keeps it beside the unit.
        variables |= env_file(site.text(path) or site.text(path.rpartition("/")[2]), site)
    for start, value in settings.get("ExecStart") or settings.get("Exec") or ():
        line = site.line + text.count("\n", 0, start)
        with replace(site, line=line, environment=variables).blamed() as placed:
            written = split_words(value.lstrip("@+!:" if "Image" in settings else "-@+!:"))
            command = [word for one in written for word in _expanded(one, placed)]
            if "Image" in settings:
                options = [
                    f"{flag}={word}"
                    for key, flag in _CONTAINER_OPTIONS.items()
                    for word in words(key)
                ]
                options += [f"--env={name}" for name in variables]
                command = [
                    "podman",
                    "run",
                    *options,
                    *words("PodmanArgs"),
                    *words("Image"),
                    *command,
                ]
            follow_command(command, placed)


def _expanded(word: str, site: Site) -> list[str]:
    """A lone `$NAME` splits into words, and `${NAME}` never does."""
    variables = site.environment
    if re.fullmatch(r"\$\w+", word):
        return split_words(interpolate(word, variables, site))
    return [re.sub(r"\$\$|\$\{[^}]*\}", lambda found: interpolate(found[0], variables, site), word)]
