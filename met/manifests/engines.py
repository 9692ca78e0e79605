"""How the built-in engines are recognised in a deployment, and how each is deployed."""

from typing import Any

from met.files import KERNELS, read_versioned_toml

PLATFORMS = read_versioned_toml(KERNELS / "platforms.toml")
ENGINES: dict[str, Any] = PLATFORMS["engines"]
# Only these small files are read, since loading every engine's rules would slow each start.
_LAUNCHES = {
    name: read_versioned_toml(KERNELS / "engines" / name / "launch.toml")["launch"]
    for name in ENGINES
}
CONFIG_FLAGS = {flag for launch in _LAUNCHES.values() for flag in launch["config"]}
# The engine that each sequence of words starts. A module is among an engine's `programs`.
PROGRAMS = {
    tuple(program): name
    for name, launch in _LAUNCHES.items()
    for program in (*map(str.split, launch["programs"]), launch["command"])
    if program[0] != "python"
}
