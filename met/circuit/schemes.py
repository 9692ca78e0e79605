"""Give each of a model's matrices a scheme. Dialects, headers, recipes and what-ifs all use it."""

from collections.abc import Iterator

from msgspec.structs import replace

from met.checkpoint.model import Model, Module, SchemeOf, Stored
from met.circuit.build import build_circuit
from met.formats import Scheme, parse_format


def modules(model: Model) -> Iterator[tuple[str, int | None, Module]]:
    """Yield every matrix that can be quantised, after its name pattern and its layer."""
    for block in build_circuit(model).blocks:
        for node in block.nodes:
            if node.role is None or node.scheme is None:
                continue
            scheme = node.scheme if parse_format(node.scheme.weight).quantised else None
            stems = [matrix.name.removesuffix(".weight") for matrix in node.matrices]
            patterns = [node.module, *(stem.replace("{expert}", "0") for stem in stems)]
            columns = node.matrices[0].shape[1]
            for layer in block.layers or (None,):
                name, *parts = (pattern.replace("{layer}", str(layer)) for pattern in patterns)
                yield node.module, layer, Module(name, tuple(parts), node.role, columns, scheme)


def assign_schemes(model: Model, scheme_of: SchemeOf) -> Model:
    """Return the model with each matrix stored as `scheme_of` says."""
    found: dict[tuple[str, Scheme], list[int]] = {}
    for pattern, layer, module in modules(model):
        scheme = scheme_of(module)
        if scheme and parse_format(scheme.weight).quantised:
            found.setdefault((pattern, scheme), []).extend(() if layer is None else (layer,))
    stored = (Stored(*key, tuple(sorted(layers))) for key, layers in found.items())
    return replace(model, stored=tuple(sorted(stored, key=lambda item: (item.module, item.layers))))
