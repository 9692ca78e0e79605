"""What one TPU TensorCore's units cost, for the simulator."""

from msgspec import Struct


class TensorCore(Struct, frozen=True, forbid_unknown_fields=True):
    clock_ghz: float
