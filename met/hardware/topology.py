"""The link between any two GPUs of a server.

Ranks are numbered as engines place them: a node is filled before the next is begun.

    topology = Topology(registry.device("h200-sxm+network=25"))
    topology.between(0, 8).transfer_ns(1 << 20)
"""

from math import ceil
from typing import Literal

from msgspec import Struct, ValidationError, convert
from msgspec.structs import replace

from met.errors import MetError, suggest
from met.hardware.device import ASSUMED_NETWORK_GB_PER_S, ASSUMED_PCIE_GB_PER_S, Device

# `direct` is NVLink, in a node or across an NVL72 rack, or AMD's Infinity Fabric.
LinkKind = Literal["direct", "pcie", "network"]
# What one message costs before its first byte arrives. These are assumed.
LATENCY_NS: dict[LinkKind, int] = {"direct": 5000, "pcie": 10_000, "network": 15_000}
# The words that may follow a device's name, and the fields that they set.
_OVERRIDES = {
    "link": "link_gb_per_s",
    "pcie": "pcie_gb_per_s",
    "network": "network_gb_per_s",
    "host": "host_link_gb_per_s",
    "node": "gpus_per_node",
}


class Link(Struct, frozen=True):
    kind: LinkKind
    gb_per_s: float  # This is for one GPU, one way.

    def transfer_ns(self, size_bytes: float) -> int:
        return LATENCY_NS[self.kind] + ceil(size_bytes / self.gb_per_s)


class Topology(Struct, frozen=True):
    device: Device

    def between(self, first_rank: int, second_rank: int) -> Link:
        device = self.device
        node, joined = device.gpus_per_node, device.link_gpus or device.gpus_per_node
        if first_rank // node != second_rank // node:
            return Link("network", device.network_gb_per_s or ASSUMED_NETWORK_GB_PER_S)
        if device.link_gb_per_s and first_rank % node // joined == second_rank % node // joined:
            return Link("direct", device.link_gb_per_s)
        return Link("pcie", device.pcie_gb_per_s or ASSUMED_PCIE_GB_PER_S)

    def spanning(self, span_gpus: int) -> Link:
        """The slowest link in a collective over some neighbouring GPUs."""
        return Link(self.between(0, span_gpus - 1).kind, self.device.peer_gb_per_s(span_gpus))

    def ring_gb_per_s(self, gpus: int, span_gpus: int) -> float:
        """A ring enters and leaves each node once, through the adapters of all its GPUs there."""
        link, node = self.spanning(span_gpus), self.device.gpus_per_node
        in_node = gpus * node // span_gpus
        if link.kind != "network" or in_node < 2:
            return link.gb_per_s
        return min(link.gb_per_s * in_node, self.spanning(node).gb_per_s)

    def all_to_all_gb_per_s(self, gpus: int) -> float:
        """Only the messages for other nodes wait for the network."""
        link, node = self.spanning(gpus), self.device.gpus_per_node
        if link.kind != "network":
            return link.gb_per_s
        return link.gb_per_s * (gpus - 1) / (gpus - node)


def with_links(device: Device, overrides: str) -> Device:
    """The device with a user's own links, written as in `node=4+network=25`."""
    given: dict[str, str] = {}
    for word, _, value in (part.strip().partition("=") for part in overrides.lower().split("+")):
        if word not in _OVERRIDES:
            raise MetError(f"{word[:40]!r} is not a kind of link", fix=suggest(word, _OVERRIDES))
        try:
            hint = Device.__annotations__[_OVERRIDES[word]]
            device = replace(device, **{_OVERRIDES[word]: convert(value, hint, strict=False)})
        except ValidationError:
            fix = "give GB/s one way for each GPU, or GPUs for `node`, as in +network=25+node=4"
            raise MetError(f"{word} cannot be {value[:40]!r}", fix=fix) from None
        given[word] = value
    return replace(device, id="+".join([device.id, *map("=".join, sorted(given.items()))]))
