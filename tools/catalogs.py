"""One engine's rules on one device, for checks that ask a catalog without a model."""

from met.engines.catalog import Catalog
from met.engines.load import load_engine


def load_catalog(tree, registry, engine, device, target=None):
    return Catalog(load_engine(tree, registry, engine, target), device, registry.class_of(device))
