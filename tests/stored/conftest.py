import shutil
from pathlib import Path

import pytest

RELEASED = Path(__file__).with_name("bd79124")


@pytest.fixture
def team(tmp_path, monkeypatch):
    """Work in a copy of the released repository."""
    copy = shutil.copytree(RELEASED, tmp_path / "team")
    monkeypatch.chdir(copy)
    return copy


@pytest.fixture
def edit(team):
    """Replace text that must be in one of the copy's files."""

    def replace(path, old, new):
        text = (team / path).read_text()
        assert old in text
        (team / path).write_text(text.replace(old, new))

    return replace
