"""Ask this machine's driver which GPU it has, for `--device local`."""

import re
import subprocess
from contextlib import suppress
from functools import cache

from met.errors import MetError

_TIMEOUT_S = 20
# Each tool's command, and the pattern of a GPU's name in what it prints.
_QUERIES = (
    (("nvidia-smi", "--query-gpu=name", "--format=csv,noheader"), r"(?m)^([^,\n]+)"),
    (("amd-smi", "static", "--asic", "--json"), r'"market_name":\s*"([^"]+)"'),
)


@cache
def local_gpu_name() -> str:
    for command, pattern in _QUERIES:
        with suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(
                command, capture_output=True, errors="replace", timeout=_TIMEOUT_S, check=True
            )
            names = sorted({name.strip() for name in re.findall(pattern, done.stdout)})
            if len(names) > 1:
                cause = f"this machine has several kinds of GPU: {', '.join(names)}"
                raise MetError(cause, field="--device", fix="name the one that you mean")
            if names:
                return str(names[0])
    cause = "neither nvidia-smi nor amd-smi reports a GPU on this machine"
    raise MetError(cause, field="--device", fix="give an id from `met device list`")
