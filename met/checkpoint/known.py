"""Every family in `families/`, by the names that configs use. A new file there is all it takes."""

from importlib import import_module
from pkgutil import iter_modules

from met.checkpoint import families
from met.checkpoint.family import Family

FAMILIES: tuple[Family, ...] = tuple(
    family
    for module in iter_modules(families.__path__)
    for family in import_module(f"{families.__name__}.{module.name}").FAMILIES
)
BY_TYPE = {name: family for family in FAMILIES for name in family.model_types.split()}
BY_ARCHITECTURE = {name: family for family in FAMILIES for name in family.architectures.split()}

# Architectures whose mapping rests on structure that no outside count confirms.
UNCONFIRMED = {
    "KimiK3ForConditionalGeneration": (
        "Kimi-K3's structure is unconfirmed: its gates, latent experts and attention residuals "
        "are inferred from the config's field names, with no outside parameter count to check."
    ),
    "Step3p7FlashForCausalLM": (
        "This Step-3.7 config is abridged, and its structure unconfirmed: it does not describe "
        "the head gates, or the windowed layers' own head count, which transformers' model has."
    ),
}
