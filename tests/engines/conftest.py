from functools import cache

import pytest

from met.hardware.registry import load_registry
from met.tree import Tree
from tools.catalogs import load_catalog


@pytest.fixture(scope="session")
def catalog(registry):
    """A built-in engine on a device."""

    @cache
    def load(device, engine="vllm"):
        return load_catalog(Tree(), registry, engine, registry.device(device))

    return load


class Team:
    """A team's tree in a scratch folder."""

    def __init__(self, root):
        self.root, self.tree = root, Tree(root)
        self.write("DEVICES.toml", "")

    def write(self, relative, text):
        path = self.root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"schema = 1\n{text}" if path.suffix == ".toml" else text)
        return path

    def rules(self, text, engine="vllm"):
        return self.write(f"engines/{engine}/KERNEL_FAMILIES.toml", text)

    @property
    def registry(self):
        return load_registry(self.tree)

    def catalog(self, device="h100-sxm", engine="vllm", target=None):
        registry = self.registry
        return load_catalog(self.tree, registry, engine, registry.device(device), target)


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path / "kernels")
