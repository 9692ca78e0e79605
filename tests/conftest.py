import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from met.commands.app import main
from met.hardware.registry import load_registry
from met.tree import Tree

SHARED = Path(__file__).resolve().parents[2] / "shared"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code in (0, 1), self.err
        return json.loads(self.out)

    def refused(self, *words):
        """True for one clear error: exit 2, no data, a fix, and each of `words`."""
        assert (self.code, self.out) == (2, ""), self
        assert "\nFix: " in self.err
        assert [word for word in words if word not in self.err] == [], self.err
        return True


@pytest.fixture
def met(capsys):
    """Run the command line in this process."""

    def run(*arguments):
        code = 0
        try:
            main([str(each) for each in arguments])
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def registry():
    return load_registry(Tree())
