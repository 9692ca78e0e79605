"""Find the catalog of kernels for a model on a device, reading each engine's rules once."""

from met.checkpoint import parts
from met.checkpoint.model import Model
from met.circuit.build import mixers
from met.engines.catalog import Catalog
from met.engines.load import load_engine
from met.engines.rules import Engine
from met.engines.targets import Resolution, resolve_target
from met.hardware.device import Device
from met.hardware.registry import Registry
from met.tree import Tree


class Catalogs:
    def __init__(self, tree: Tree, registry: Registry) -> None:
        self.tree, self.registry = tree, registry
        self._targets: dict[tuple[object, ...], Resolution] = {}
        self._engines: dict[tuple[object, ...], Engine] = {}
        self._catalogs: dict[tuple[object, ...], Catalog] = {}

    def target(self, model: Model, device: Device) -> Resolution:
        shape = _shape_of(model)
        key = (device.class_id, model.checkpoint, *shape.values())
        if key not in self._targets:
            device_class = self.registry.class_of(device)
            self._targets[key] = resolve_target(self.tree, device_class, model.checkpoint, shape)
        return self._targets[key]

    def of(self, engine: str, model: Model, device: Device) -> Catalog:
        target = self.target(model, device).target
        rules = (engine, target and target.path)
        if rules not in self._engines:
            self._engines[rules] = load_engine(self.tree, self.registry, engine, target)
        if (key := (*rules, device.id)) not in self._catalogs:
            self._catalogs[key] = Catalog(
                self._engines[rules], device, self.registry.class_of(device)
            )
        return self._catalogs[key]


def _shape_of(model: Model) -> dict[str, int]:
    """The dimensions that a kernel target may require."""
    shape = {"layers": model.depth, "hidden": model.hidden, "vocab": model.vocab}
    shape |= dict.fromkeys(("heads", "kv_heads", "head_dim", "experts"), 0)
    for mixer in mixers(model):
        match mixer:
            case parts.Attention(heads, kv_heads, head_dim):
                shape |= {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
            case parts.LatentAttention():
                cached = mixer.kv_rank + mixer.rope_dim
                shape |= {"heads": mixer.heads, "kv_heads": 1, "head_dim": cached}
            case parts.CompressedAttention(heads, head_dim):
                shape |= {"heads": heads, "kv_heads": 1, "head_dim": head_dim}
            case parts.Experts(router):
                shape["experts"] = router.experts
    return shape
