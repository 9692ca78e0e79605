"""The repository stands alone: it needs no folder, and no mirror, of whoever worked on it."""

import gzip
import io
import re
import zipfile

import pytest

from tests.clone import ROOT, tracked_files

REFERENCE_DATA = re.compile(rb"\.\.[/\\]shared\b|\bshared/(checkpoints|measurements|deployments)")
# Each pattern is spelt so that it does not match itself.
MACHINE_PATH = re.compile(rb"(?<![\w.})-])/(tmp/(wt|pytest-of)|work|opt/(wheels|pypi))\b")
REGISTRY_HOST = re.compile(
    rb"(pypi|pythonhosted|anaconda|npmjs|deb\.debian|download\.pytorch|proxy\.golang)\.(org|com)"
)


def contents(data):
    """A file's bytes, and those of whatever it holds compressed."""
    yield data
    if data.startswith(b"\x1f\x8b"):
        yield from contents(gzip.decompress(data))
    elif data.startswith(b"PK\x03\x04"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        for name in archive.namelist():
            yield from contents(archive.read(name))


def holders(pattern, names, folder=ROOT):
    return [
        name for name in names if any(map(pattern.search, contents((folder / name).read_bytes())))
    ]


def test_one_page_names_the_reference_data_and_the_product_never_does():
    names = [name for name in tracked_files() if not name.startswith(("tests/", "tools/"))]
    assert holders(REFERENCE_DATA, names) == ["docs/contributing.md"]


@pytest.mark.parametrize("pattern", [MACHINE_PATH, REGISTRY_HOST], ids=["path", "host"])
def test_no_tracked_file_holds_a_machines_path_or_a_registrys_host(pattern):
    assert holders(pattern, tracked_files()) == []


@pytest.mark.parametrize(
    ("pattern", "forbidden", "allowed"),
    [
        (REFERENCE_DATA, "met cost score ../shared/runs.csv", "shared memory, shared/local"),
        (MACHINE_PATH, "/".join(['loc("', "tmp", "wt", 'k.py")']), "/tmp/engine.sock"),
        (MACHINE_PATH, "/".join(["cd ", "work", "main"]), "/workspace and my/work"),
        (REGISTRY_HOST, ".".join(["https://files", "pythonhosted", "org"]), "a name on PyPI"),
    ],
    ids=["data", "scratch", "checkout", "host"],
)
def test_the_search_finds_what_is_planted_even_in_an_archive(tmp_path, pattern, forbidden, allowed):
    (tmp_path / "allowed").write_text(allowed)
    (tmp_path / "plain").write_text(forbidden)
    (tmp_path / "packed.gz").write_bytes(gzip.compress(forbidden.encode() * 9))
    with zipfile.ZipFile(tmp_path / "packed.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("inside", forbidden * 9)
    planted = ["plain", "packed.gz", "packed.npz"]
    assert holders(pattern, ["allowed", *planted], tmp_path) == planted
