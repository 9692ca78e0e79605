"""Give each line of standard input, a JSON list of words, to vLLM's own `serve` parser.

It runs in the oracle's Python, and answers with the refusal or with the parsed values. If the
checkpoint is a folder, the engine's config is built too, which makes further checks.
"""

import json
import sys
from pathlib import Path

from tools.oracles.engine import gpu


def main() -> None:
    gpu.plug_in("h100-sxm")
    from tools.oracles.engine.start import configure, parse

    for line in sys.stdin.read().splitlines():
        try:
            arguments = parse(json.loads(line))
            if Path(arguments.model).is_dir():
                configure(arguments)
            values = vars(arguments)
            simple = {k: v for k, v in values.items() if isinstance(v, int | float | str)}
            answer = {"values": simple}
        except Exception as error:  # The parser raises many kinds, and each stops the launch.
            answer = {"refusal": f"{type(error).__name__}: {error}"[:200]}
        print("ANSWER", json.dumps(answer, default=str))


if __name__ == "__main__":
    main()
