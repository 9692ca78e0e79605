"""A family: the configs that it answers for, and its mapping onto the shared parts."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from met.checkpoint.fields import Fields
from met.checkpoint.model import Model


class Family(Struct, frozen=True):
    read: Callable[[Fields], Model]
    model_types: str  # separated by spaces, as are the next two
    architectures: str
    ignored: str = ""  # its fields that change nothing which the circuit holds
    defaults: dict[str, Any] = {}  # from its config class in transformers
