"""Regenerate tests/executor/expected/ with transformers, in an environment of its own.

python -m tools.oracles.logits [CASE...]
"""

import subprocess
import sys

from tools.bench.harness import ROOT, environment

REQUIREMENTS = (
    "torch==2.13.0",
    "transformers==5.27.1",
    "compressed-tensors==0.21.0",
    "accelerate==1.16.0",
)


def torch_python():
    return environment("transformers", *REQUIREMENTS) / "python"


if __name__ == "__main__":
    command = [torch_python(), "-m", "tools.oracles.logits_torch", *sys.argv[1:]]
    sys.exit(subprocess.run(command, cwd=ROOT).returncode)
