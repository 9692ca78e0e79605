"""Refit the shipped calibration from ../shared: run `refit()` of every module here, or those named.

`refit()` returns each file's text by its name in kernels/calibration. With `--check`, nothing is
written, and the exit code is 1 if a shipped file differs.
"""

import pkgutil
import sys
from importlib import import_module

import tools.calibration
from met.files import write_text
from met.tree import BUILT_IN

named = [each for each in sys.argv[1:] if each != "--check"]
found = [module.name for module in pkgutil.iter_modules(tools.calibration.__path__)]
# Kernels first: the other fits price whole plans with them.
names = sorted(named or [each for each in found if each[0] != "_"], key=lambda n: n != "kernels")
stale = 0
for name in names:
    for file, text in import_module(f"tools.calibration.{name}").refit().items():
        path = BUILT_IN / "calibration" / file
        same = path.is_file() and path.read_bytes() == text.encode()
        print(f"{'same   ' if same else 'differs'} {file} ({len(text):,} bytes)", flush=True)
        if "--check" in sys.argv:
            stale += not same
        elif not same:
            write_text(path, text)
sys.exit(1 if stale else 0)
