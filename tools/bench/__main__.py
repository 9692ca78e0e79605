"""Run `measure()` of every module here, or of those named, and exit 1 if a target is missed."""

import compileall
import pkgutil
import sys
from importlib import import_module

import tools.bench
from tools.bench.harness import ROOT

found = [module.name for module in pkgutil.iter_modules(tools.bench.__path__)]
# An installed package has its bytecode, and so do the peers.
compileall.compile_dir(ROOT / "met", quiet=1)
missed = 0
for name in sys.argv[1:] or [each for each in found if each not in ("__main__", "harness")]:
    for result in import_module(f"tools.bench.{name}").measure():
        missed += not result.met
        verdict = "ok  " if result.met else "MISS"
        print(f"{verdict} {result.name}: {result.measured} (target: {result.target})", flush=True)
sys.exit(1 if missed else 0)
