"""The model types of the Transformers release that an engine's release would install."""

import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from packaging.specifiers import SpecifierSet

from tools.releases.source import wheel_source


@cache
def _versions() -> list[str]:
    """The newest is first."""
    command = [sys.executable, "-m", "pip", "index", "versions", "transformers"]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return listing.partition("Available versions: ")[2].splitlines()[0].split(", ")


def model_types(engine_root: Path, cache_folder: Path) -> list[str]:
    """Those of the newest release that the engine allows. An image may hold an older one."""
    metadata = next(engine_root.glob("*.dist-info/METADATA")).read_text()
    required = re.search(r"Requires-Dist: transformers ?([<>=!][^;\n]*)", metadata)
    version = next(iter(SpecifierSet(required[1] if required else "").filter(_versions())))
    folder = wheel_source("transformers", version, cache_folder) / "transformers/models/auto"
    pattern = r"\(\s*\"([\w.-]+)\",\s*\"\w+Config\",?\s*\)"
    return [name for path in folder.glob("*.py") for name in re.findall(pattern, path.read_text())]
