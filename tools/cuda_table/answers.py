"""Ask the compiler about many texts on many archs, and keep its answers."""

import hashlib
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from met.cuda.compiler import Compiler
from met.files import write_text

CACHE = Path(__file__).resolve().parents[2] / ".cache" / "cuda-table"
Ask = Callable[[Compiler, str, list[str]], set[str]]


def ask_each(
    ask: Ask, compiler: Compiler, archs: list[str], texts: list[str]
) -> dict[str, set[str]]:
    """The archs that accept each text. Answers are kept, so a rerun asks only about new texts."""
    version = subprocess.check_output([compiler.nvcc, "--version"])
    accepting = defaultdict(set)
    for arch in archs:
        print(f"{ask.__name__}: {len(texts)} texts on {arch}", file=sys.stderr)
        path = CACHE / f"{ask.__name__}-{arch}-{hashlib.sha256(version).hexdigest()[:8]}.json"
        known = json.loads(path.read_text()) if path.exists() else {}
        if new := [text for text in dict.fromkeys(texts) if text not in known]:
            passed = ask(compiler, arch, new)
            known |= {text: text in passed for text in new}
            write_text(path, json.dumps(known))
        for text in filter(known.get, texts):
            accepting[text].add(arch)
    return dict(accepting)
