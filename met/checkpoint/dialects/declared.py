"""What every dialect's reader shares. Readers call the quantisation table `q`."""

from collections.abc import Callable

from msgspec import Struct

from met.checkpoint.fields import Fields
from met.checkpoint.model import Module, SchemeOf
from met.formats import Scheme

# A weight-only scheme computes in the model's own type, which the circuit fills in.
UNQUANTISED = "bf16"
_CACHES = {"fp8": "fp8", "float8": "fp8", "nvfp4": "nvfp4", "float4": "nvfp4", "none": "", "": ""}


class Declared(Struct, frozen=True):
    scheme_of: SchemeOf
    kv_format: str = ""


def agreed(q: Fields, module: Module, of_part: Callable[[str], Scheme | None]) -> Scheme | None:
    """Return the one scheme of a fused module's parts. vLLM will not load parts that differ."""
    schemes = [of_part(part) for part in module.parts]
    if len(set(schemes)) > 1:
        formats = ", ".join(
            f"{part.rpartition('.')[2]} is {scheme.weight if scheme else 'unquantised'}"
            for part, scheme in zip(module.parts, schemes, strict=True)
        )
        cause = f"the parts of {module.name} differ, and vLLM fuses them: {formats}"
        raise q.error("quant_method", cause, "quantise all of them alike, or exclude them all")
    return schemes[0]


def kv_format(q: Fields) -> str:
    """Read the cache type that `kv_cache_scheme` or `kv_cache_quant_algo` turns on."""
    keys = ("kv_cache_scheme", "kv_cache_quant_algo")
    if isinstance(q.raw(keys), dict):
        scheme = q.child(keys)
        asked = f"{scheme.text('type', 'int')}{scheme.count('num_bits')}" if scheme.table else ""
    else:
        asked = q.text(keys).lower()
    if asked not in _CACHES:
        q.note(f"The checkpoint asks for a {asked[:40]!r} cache, which vLLM does not turn on.")
    return _CACHES.get(asked, "")
