"""Compare a model with its safetensors headers, which decide its formats and its bytes."""

import re
from collections import Counter
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from met.checkpoint import packing
from met.checkpoint.dialects.names import bare, whole_experts
from met.checkpoint.headers import StoredTensor, element_bits
from met.checkpoint.model import Model, Module
from met.circuit.build import build_circuit
from met.circuit.graph import Circuit, Weight
from met.circuit.schemes import assign_schemes
from met.formats import Scheme, parse_format
from met.render.text import size

_LAYER = re.compile(r"layers\.(\d{1,9})\.")
_DRAFT = re.compile(r"(mtp|mtp_layers|nextn)\.")
_RECOMPUTED = re.compile(r".*(inv_freq|(cos|sin)_cached|position_ids|masked_bias)")
_TOWER = re.compile(r"\w*(vis(ion|ual)|audio|projector|patch_merge)|(vit|mlp1)\b")
_TENSORS_IN_A_NOTE = 3

Modules = dict[str, dict[str, StoredTensor]]  # by bare name


class _Expected(Struct):
    """What the circuit holds of one module."""

    bytes: int = 0
    values_bytes: int = 0  # without scales and biases
    scheme: Scheme | None = None


def reconcile(model: Model, tensors: Iterable[StoredTensor]) -> Model:
    """Give the model the headers' formats and bytes, and note where the config disagrees."""
    stored, tower_bytes = _loaded(model, tensors)
    model, format_notes = _with_stored_formats(model, stored)
    circuit = build_circuit(model)
    correction, byte_notes = _compare(_expected(circuit), stored)
    estimate = sum(w.bytes for block in circuit.of("tower") for w in block.nodes[0].weights)
    if estimate and tower_bytes:
        correction += tower_bytes - estimate
    elif estimate:
        byte_notes.append("The safetensors files hold no tower, but the config's is counted.")
    elif tower_bytes:
        byte_notes.append(
            f"The safetensors files hold {size(tower_bytes)} of towers, which the config does "
            "not load; they are not counted."
        )
    notes = (*model.notes, *format_notes, *byte_notes)
    return replace(model, correction_bytes=correction, notes=notes)


def _loaded(model: Model, tensors: Iterable[StoredTensor]) -> tuple[Modules, int]:
    """Return the language model's tensors that an engine loads, and the bytes of the towers."""
    tensors = list(tensors)
    embedding = f"{model.names.embedding}.weight"
    halved = any(bare(tensor.name) == embedding and tensor.dtype == "F32" for tensor in tensors)
    stored: Modules = {}
    tower_bytes, head, depth = 0, bare(model.names.head), model.depth
    for tensor in tensors:
        name = bare(tensor.name)
        module, suffix = packing.split_name(name)
        layer = _LAYER.match(name)
        drafts = _DRAFT.match(name) or (layer and int(layer[1]) >= depth)
        copy = model.tied and module == head and suffix != "bias"
        if drafts or copy or _RECOMPUTED.fullmatch(name[-40:]):
            continue
        if halved and tensor.dtype == "F32" and suffix in ("weight", "bias", ""):
            tensor = replace(tensor, dtype="BF16", bytes=tensor.bytes // 2)  # cast as it loads
        if _TOWER.match(name[:80]):
            tower_bytes += tensor.bytes
            continue
        own = stored.setdefault(module, {})
        if suffix in own:  # the experts differ in shape
            tensor = replace(own[suffix], bytes=own[suffix].bytes + tensor.bytes)
        own[suffix] = tensor
    return stored, tower_bytes


def _with_stored_formats(model: Model, stored: Modules) -> tuple[Model, list[str]]:
    changed: dict[tuple[str, str], list[str]] = {}

    def scheme_of(module: Module) -> Scheme | None:
        name, declared = _stored_name(module, stored), module.scheme
        if name is None:
            return declared
        weight = packing.stored_format(stored[name], module.columns)
        says = declared.weight if declared else ""
        if weight is None and declared is None:
            changed.setdefault(("packed in a way that met does not know", says), []).append(name)
        if weight is None or _alike(weight, says, module.columns):
            return declared
        changed.setdefault((weight, says), []).append(name)
        return packing.scheme_for(weight, stored[name], declared) if weight else None

    assigned = assign_schemes(model, scheme_of)
    notes = [
        f"The safetensors headers have {_some(names)} {f'as {weight}' if weight else 'unquantised'}"
        f", where the config says {says or 'unquantised'}; the headers were followed."
        for (weight, says), names in changed.items()
    ]
    return assigned, notes


def _alike(weight: str, declared: str, columns: int) -> bool:
    """Say whether two formats are the same. A group as wide as the row is a channel."""
    if not (weight and declared):
        return weight == declared
    one, other = parse_format(weight), parse_format(declared)
    whole_row = one.granularity == "channel" and other.granularity == "g" and other.size >= columns
    return one == other or (whole_row and one.element == other.element)


def _stored_name(module: Module, stored: Modules) -> str | None:
    """Find the stored module that stands for a fused one: its first part, or stacked experts."""
    fused = bare(module.name)
    names = [bare(module.parts[0]), fused]
    if module.role == "experts":
        parent = fused.rpartition(".")[0]
        names += [f"{fused}.gate_up_proj", f"{fused}.up_proj"]
        names += [f"{parent}.up_proj", f"{parent}.input_linear"]
    return next((name for name in names if packing.values_of(stored.get(name, {}))), None)


def _expected(circuit: Circuit) -> dict[str, _Expected]:
    """Size each module. A layer's experts count as one, as a checkpoint may stack or list them."""
    expected: dict[str, _Expected] = {}
    weights: dict[str, tuple[Weight, Scheme | None]] = {
        weight.name.replace("{layer}", str(layer)): (weight, node.scheme)
        for block in circuit.running()
        for node in block.nodes
        for weight in node.weights
        for layer in block.layers or (0,)
    }
    for name, (weight, scheme) in weights.items():
        # The engine pads the vocabulary and the files do not, so padding stays on top of them.
        weight = replace(weight, shape=(weight.shape[0] - weight.padding_rows, *weight.shape[1:]))
        module, suffix = packing.split_name(bare(name))
        own = expected.setdefault(whole_experts(module), _Expected(scheme=scheme))
        own.bytes += weight.bytes
        if packing.is_values(suffix):
            own.values_bytes += weight.elements * parse_format(weight.format).bits // 8
    return expected


def _compare(expected: dict[str, _Expected], stored: Modules) -> tuple[int, list[str]]:
    found: Counter[str] = Counter()
    values: Counter[str] = Counter()
    for module, tensors in stored.items():
        key = whole_experts(module)
        scheme = expected[key].scheme if key in expected else None
        found[key] += sum(packing.loaded_bytes(suffix, tensors, scheme) for suffix in tensors)
        if tensor := packing.values_of(tensors):
            wide = tensor.dtype in (*packing.FLOATS, "I64")
            values[key] += tensor.bytes * 16 // element_bits(tensor.dtype) if wide else tensor.bytes
    both = [key for key in expected if key in found]
    correction = sum(found[key] - expected[key].bytes for key in both)
    resized = [key for key in both if values[key] != expected[key].values_bytes]
    extra = {key: found[key] for key in found if key not in expected}
    absent = {key: expected[key].bytes for key in expected if key not in found}
    # An engine allocates what the config describes, so tensors that are absent still count.
    correction += max(sum(extra.values()) - sum(absent.values()), 0)
    extra = {key: amount for key, amount in extra.items() if values[key]}  # not mere cache scales
    _drop_renamed(extra, absent, values, expected)
    notes = []
    if resized:
        beyond = sum(found[key] - expected[key].bytes for key in resized)
        notes.append(
            f"The safetensors headers disagree with the config on the size of {_some(resized)}, "
            f"by {size(beyond)} in all; the headers' bytes are counted."
        )
    if extra:
        notes.append(
            f"The safetensors headers hold {_some(extra)}, {size(sum(extra.values()))} in all, "
            "which the circuit lacks; they count as weights, but take no time."
        )
    if absent:
        notes.append(
            f"The safetensors headers lack {_some(absent)}, {size(sum(absent.values()))} in all, "
            "which the config calls for; they are counted all the same."
        )
    return correction, notes


def _drop_renamed(
    extra: dict[str, int],
    absent: dict[str, int],
    values: Counter[str],
    expected: dict[str, _Expected],
) -> None:
    """If the extra tensors are exactly as large as the absent ones, they were only renamed."""

    def layer(key: str) -> str:
        return match[1] if (match := _LAYER.match(key)) else ""

    balance: Counter[str] = Counter()
    for key in extra:
        balance[layer(key)] += values[key]
    for key in absent:
        balance[layer(key)] -= expected[key].values_bytes
    for keys in (extra, absent):
        for key in [key for key in keys if balance[layer(key)] == 0 or balance.total() == 0]:
            del keys[key]


def _some(names: Iterable[str]) -> str:
    names = list(names)
    shown, rest = names[:_TENSORS_IN_A_NOTE], names[_TENSORS_IN_A_NOTE:]
    return ", ".join(name[:120] for name in shown) + (f" and {len(rest)} more" if rest else "")
