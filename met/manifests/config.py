"""An engine's own YAML file of settings, and a chart's values, which have the same form."""

import json
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from met.errors import MetError
from met.manifests.engines import CONFIG_FLAGS
from met.manifests.secrets import without_secrets
from met.manifests.site import Site
from met.manifests.yaml_tables import load_documents

_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def config_of(words: Sequence[str], site: Site) -> dict[str, Any] | None:
    """The values of the file that the arguments name, if the deployment holds it."""
    parts = (part for word in words for part in word.split("=", 1))
    path = next((path for flag, path in pairwise(parts) if flag in CONFIG_FLAGS), None)
    if not path or (text := site.text(path)) is None:
        return None
    try:
        tables = [table for table in load_documents(text) if isinstance(table, dict)]
    except MetError as error:
        raise error.at(file=site.host_path(path) or f"{site.file} ({path})") from None
    return dict(typed(tables[0])) if tables else {}


def typed(value: Any, key: str = "") -> Any:
    """Give scalars the types that a YAML loader would, and mask the secret ones."""
    if isinstance(value, dict):
        return {name: typed(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [typed(item, key) for item in value]
    if not isinstance(value, str) or value.lower() in _TRUTHS:
        return _TRUTHS.get(str(value).lower(), value)
    value = without_secrets([f"--{key}", value], {})[1]
    if re.fullmatch(r"-?\d{1,18}(\.\d+)?", value):
        return float(value) if "." in value else int(value)
    return value


def flags_of(values: dict[str, Any]) -> list[str]:
    """The flags that a chart or an operator writes for its values."""
    words = []
    for key, value in typed(values).items():
        if isinstance(value, bool):
            words += [f"--{key}"] if value else [f"--no-{key}"] if "enable" in key else []
        elif value is not None:
            words += [
                f"--{key}",
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False),
            ]
    return words
