"""Put the cases on standard input to vLLM, one JSON line each. The argument is their GPU."""

import gc
import json
import re
import sys
import traceback

from tools.oracles.engine import start
from tools.oracles.engine.gpu import plug_in

# Anything else that is raised says more about the missing GPU than about the launch.
_REFUSALS = (ValueError, AssertionError, RuntimeError)
# vLLM 0.24 predates the way in which our release of transformers describes Gemma 4.
_NEWER_CONFIG = "is a per-layer attribute"
# Weights within these shares of the memory may or may not leave room for a run.
_SURELY_FIT, _SURELY_TOO_LARGE = 0.85, 1.05


def judge(words, cache_share, memory_bytes):
    cache_mib = None  # This stays unset if vLLM refuses before memory matters.
    try:
        config = start.configure(start.parse(words))
        stages = start.load(config)
        weights_bytes = max(stage.parameter_bytes for stage in stages)
        # Weights that are quantised as they load are still counted here in 16 bits.
        shrinks = (
            "--quantization" in words
            and not config.model_config.model_arch_config.quantization_config
        )
        if weights_bytes > _SURELY_TOO_LARGE * memory_bytes and not shrinks:
            return {"verdict": "no", "cache_mib": 0, "why": "weights exceed the memory"}
        if weights_bytes > _SURELY_FIT * memory_bytes:
            return {"verdict": "", "why": "the weights nearly fill the memory"}
        cache_mib = int(cache_share * (0.9 * memory_bytes - weights_bytes)) >> 20
        facts = start.facts_of(config, stages, start.size_cache(config, stages, cache_mib << 20))
    except Exception as error:
        cause = re.sub(r"(?s)^\d+ validation errors? for \w+|\[type=.*", "", str(error))
        place = traceback.extract_tb(error.__traceback__)[-1]
        why = f"{place.name}: {' '.join(cause.split())[:400]}"
        verdict = "no" if isinstance(error, _REFUSALS) and _NEWER_CONFIG not in why else ""
        return {"verdict": verdict, "cache_mib": cache_mib, "why": why}
    return {"verdict": "yes", "cache_mib": cache_mib, **facts}


def main(device):
    answers, sys.stdout = sys.stdout, sys.stderr
    memory_bytes = plug_in(device).memory_mib << 20
    gc.disable()  # Each collection would walk all of torch's objects again.
    for index, line in enumerate(sys.stdin):
        print(json.dumps(judge(*json.loads(line), memory_bytes)), file=answers, flush=True)
        if index % 10 == 0:
            gc.collect()
            gc.freeze()


if __name__ == "__main__":
    main(sys.argv[1])
