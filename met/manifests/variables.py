"""Variables as Compose, systemd, Dockerfiles and `.env` files fill them in."""

import re
from collections import ChainMap
from collections.abc import Mapping

from met.manifests.site import Site
from met.manifests.values import unset, uses_default

_REFERENCE = re.compile(r"\$(?:\$|(\w+)|\{(\w+)(?:(:?[-=+?])((?:[^{}]|\{[^{}]*\})*))?\})")
_SETTING = re.compile(
    r"""^[ \t]*(?:export +)?(\w+) *= *(?:'([^']*)'|"((?:\\.|[^"\\])*)"|(.*))""", re.MULTILINE
)


def interpolate(text: str, variables: Mapping[str, str], site: Site) -> str:
    """Fill in `$NAME` and `${NAME:-default}`."""

    def fill(found: re.Match[str]) -> str:
        name, operator = found[1] or found[2], found[3] or "?"
        if not name:
            return "$"
        value = variables.get(name, unset(name))
        missing = uses_default(operator, value)
        if operator[-1] == "+":
            return "" if missing else interpolate(found[4], variables, site)
        if missing and operator[-1] != "?":
            return interpolate(found[4], variables, site)
        return site.reading.copied(value)

    return _REFERENCE.sub(fill, text)


def env_file(text: str | None, site: Site) -> dict[str, str]:
    """The variables of a `.env` file. The site's own win where one refers to another."""
    variables: dict[str, str] = {}
    for name, literal, quoted, bare in _SETTING.findall(text or ""):
        value = quoted.replace('\\"', '"') or bare.partition(" #")[0].strip()
        variables[name] = literal or interpolate(value, ChainMap(site.environment, variables), site)
    return variables
