"""A family: the configs that it answers for, and its mapping onto the shared parts."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from met.checkpoint.fields import Fields
from met.checkpoint.model import Model, Names, Tower


class Wrapper(Struct, frozen=True):
    """A multimodal model that holds a family's language model beside a vision tower."""

    model_type: str
    text_type: str  # the language model's type, if its `text_config` names none
    vision: Callable[[Fields, int], Tower]  # sizes the tower from its table and the hidden size
    names: Names = Names()


class Family(Struct, frozen=True):
    read: Callable[[Fields], Model]
    model_types: str  # separated by spaces, as are the next two
    architectures: str
    ignored: str = ""  # config fields that change nothing in the circuit
    defaults: dict[str, Any] = {}  # read from its config class in transformers
    wrapper: Wrapper | None = None
    # transformers 5 saves some fields under new names. This gives them under the publisher's.
    respell: Callable[[Fields], dict[str, Any]] | None = None
    caveats: dict[str, str] = {}  # a note for each architecture whose structure is unconfirmed
