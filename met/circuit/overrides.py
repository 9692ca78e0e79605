"""Ask what a model would be in other formats: `--weights`, and a team's recipes."""

from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import replace

from met.checkpoint.model import Model, Module
from met.circuit.schemes import assign_schemes
from met.errors import MetError, suggest
from met.formats import CACHE_FORMATS, Scheme, parse_format

ROLES = ("dense", "experts", "head", "cache")
# Elements that are usually served with activations of their own kind.
_QUANTISE_INPUT = ("fp8", "mxfp8", "nvfp4", "int8")


class Override(Struct, frozen=True, forbid_unknown_fields=True):
    """One line of a recipe. `layers` is a glob over module names, or `cache`."""

    layers: str
    format: str
    why: str
    activations: str = ""


class UnmatchedPattern(MetError):
    def __init__(self, pattern: str, example: str) -> None:
        fix = f"match a module's whole name, such as {example}; * stands for any text"
        super().__init__(f"the pattern {pattern!r} matches no layer", fix=fix)
        self.pattern = pattern


def usual_scheme(weights: str, activations: str = "") -> Scheme:
    """Pair a weight format with `activations`, or else with the ones usual for it."""
    weight = parse_format(weights)
    if activations:
        usual = str(parse_format(activations))
    elif weight.element not in _QUANTISE_INPUT or (weight.element == "int8" and weight.size):
        usual = "bf16"
    else:
        scales = f"g{weight.size}" if weight.size else weight.granularity
        usual = f"{weight.element}/{scales}"
    usual = usual.replace("/channel", "/token")  # an activation's rows are tokens
    return Scheme(str(weight), usual, static=usual.endswith("/tensor"))


def cache_format(name: str) -> str:
    element = name.strip().lower().partition("/")[0]
    if element not in CACHE_FORMATS:
        raise MetError(f"{name!r} is not a cache format", fix=suggest(name, CACHE_FORMATS))
    return element


def with_weights(model: Model, spec: str, activations: str = "") -> Model:
    """Apply `spec`, which is one format for dense and expert matrices, or `ROLE=FORMAT,...`."""
    by_role: dict[str, str] = {}
    for item in spec.split(","):
        role, _, name = item.strip().lower().rpartition("=")
        if role and role not in ROLES:
            raise MetError(f"{role!r} is not a role", field="--weights", fix=suggest(role, ROLES))
        by_role |= {role: name} if role else {"dense": name, "experts": name} | by_role
    cache = cache_format(by_role.pop("cache")) if "cache" in by_role else model.kv_format
    schemes = {role: usual_scheme(name, activations) for role, name in by_role.items()}
    if any(scheme.weight == "fp32" for scheme in schemes.values()):
        raise MetError("fp32 is not a serving format", field="--weights", fix="use bf16")
    seen: set[str] = set()

    def scheme_of(module: Module) -> Scheme | None:
        seen.add(module.role)
        if module.role == "gates" and "dense" in schemes:
            return None
        return schemes.get(module.role, module.scheme)

    changed = assign_schemes(model, scheme_of)
    if schemes and not seen & schemes.keys():
        cause = f"this model has no {' or '.join(schemes)} matrix of its own"
        fix = f"name one of {', '.join(role for role in ROLES if role in seen)}"
        raise MetError(cause, field="--weights", fix=fix)
    note = f"A what-if: weights are planned as {spec}, not as the checkpoint stores them."
    return replace(changed, kv_format=cache, correction_bytes=0, notes=(*model.notes, note))


def with_recipe(model: Model, overrides: tuple[Override, ...]) -> Model:
    """The first line that matches a module, or one of its parts, decides its format."""
    lines = [line for line in overrides if line.layers != "cache"]
    schemes = {line: usual_scheme(line.format, line.activations) for line in lines}
    matched: set[Override] = set()
    names: list[str] = []

    def scheme_of(module: Module) -> Scheme | None:
        names.append(module.name)
        spellings = (module.name, *module.parts)
        hits = [line for line in lines if any(fnmatchcase(name, line.layers) for name in spellings)]
        matched.update(hits)
        return schemes[hits[0]] if hits else module.scheme

    changed = assign_schemes(model, scheme_of)
    for line in lines:
        if line not in matched:
            raise UnmatchedPattern(line.layers, names[0])
    caches = [cache_format(line.format) for line in overrides if line.layers == "cache"]
    notes = (f"Recipe: {line.layers} is {line.format}; {line.why}." for line in overrides)
    kv_format = caches[0] if caches else model.kv_format
    return replace(changed, kv_format=kv_format, notes=(*model.notes, *notes))
