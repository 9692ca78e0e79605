"""Reading a day of traffic, and diagnosing a long log."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools.bench.harness import MET, ROOT, Result, timed

_READ = "import pathlib, sys, met.serving.traces as t; t.read_trace(pathlib.Path(sys.argv[1]))"
_SERVED = 'INFO:     192.0.2.1:5 - "POST /v1/chat/completions HTTP/1.1" 200 OK\n'


def measure() -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        path, times = Path(folder) / "input", []
        for requests in (100_000, 1_000_000):
            rows = (
                f"{row / 12:.3f},{100 + row % 3001},{9 + row % 503}\n" for row in range(requests)
            )
            path.write_text("arrival_s,input_tokens,output_tokens\n" + "".join(rows))
            times.append(timed(sys.executable, "-c", _READ, str(path), runs=3))
        small, large = times
        ratio = large.seconds / small.seconds
        said = f"{large.seconds:.1f} s and {large.peak_mb:.0f} MB, {ratio:.1f} times a tenth of it"
        holds = ratio < 11 and large.peak_mb < 100
        yield Result("trace of a million requests", said, "under 11 times, and 100 MB", holds)

        times = []
        for lines in (30_000, 300_000):
            path.write_text(_SERVED * lines + (ROOT / "examples" / "crash.log").read_text())
            times.append(timed(MET, "diagnose", str(path), runs=3))
        small, large = times
        said = f"{large.seconds:.1f} s, {large.seconds / small.seconds:.1f} times a tenth of it"
        yield Result("log of 20 MB", said, "under 11 times", large.seconds < 11 * small.seconds)
