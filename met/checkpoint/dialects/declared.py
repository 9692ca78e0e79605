"""What a dialect's reader returns."""

from collections.abc import Callable

from msgspec import Struct

from met.checkpoint.fields import Fields
from met.checkpoint.model import Module
from met.formats import Scheme

SchemeOf = Callable[[Module], Scheme | None]
# A weight-only scheme computes in the model's own type, which the circuit fills in.
UNQUANTISED = "bf16"
_CACHES = {"fp8": "fp8", "float8": "fp8", "nvfp4": "nvfp4", "float4": "nvfp4", "none": "", "": ""}


class Declared(Struct, frozen=True):
    scheme_of: SchemeOf
    kv_format: str = ""


def agreed(q: Fields, module: Module, of_part: Callable[[str], Scheme | None]) -> Scheme | None:
    """The one scheme of a fused module's parts. vLLM will not load parts that differ."""
    schemes = [of_part(part) for part in module.parts]
    if len(set(schemes)) > 1:
        each = ", ".join(
            f"{part.rpartition('.')[2]} is {scheme.weight if scheme else 'unquantised'}"
            for part, scheme in zip(module.parts, schemes, strict=True)
        )
        raise q.error(
            "quant_method",
            f"the parts of {module.name} differ, and vLLM fuses them: {each}",
            "quantise all of them alike, or exclude them all",
        )
    return schemes[0]


def kv_format(q: Fields) -> str:
    """The cache type that `kv_cache_scheme` or `kv_cache_quant_algo` turns on."""
    keys = ("kv_cache_scheme", "kv_cache_quant_algo")
    if isinstance(q.raw(keys), dict):
        scheme = q.child(keys)
        asked = f"{scheme.text('type', 'int')}{scheme.count('num_bits')}" if scheme.table else ""
    else:
        asked = q.text(keys).lower()
    if asked not in _CACHES:
        q.note(f"The checkpoint asks for a {asked[:40]!r} cache, which vLLM does not turn on.")
    return _CACHES.get(asked, "")
