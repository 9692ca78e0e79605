"""What a page's bytes do, and do not, depend on."""

import os
import re
import subprocess
import sys

import pytest

PAGES = ("marked plan", "plan", "diff", "matrix", "sim", "search", "estimate")


def test_pages_are_the_same_under_another_seed_locale_zone_folder_and_style(
    commands, written, tmp_path
):
    (tmp_path / "matplotlibrc").write_text("font.size: 30\nlines.linewidth: 9\naxes.grid: True\n")
    (tmp_path / "write.py").write_text(
        "from contextlib import suppress\nfrom met.commands.app import main\n"
        f"for name, words in {[(name, list(map(str, commands[name]))) for name in PAGES]!a}:\n"
        "    with suppress(SystemExit):\n"
        "        main([*words, '--format', 'html', '--out', name])\n"
    )
    elsewhere = {"PYTHONHASHSEED": "7", "LC_ALL": "C", "TZ": "Asia/Tokyo", "COLUMNS": "43"}
    elsewhere["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"  # as in a notebook
    subprocess.run(
        [sys.executable, "write.py"], cwd=tmp_path, env=os.environ | elsewhere, check=True
    )
    assert [it for it in PAGES if (tmp_path / it).read_bytes() != written(it).read_bytes()] == []


@pytest.mark.parametrize("name", PAGES)
def test_a_page_names_no_address_and_no_library(written, name):
    assert re.findall(r"https?:|<script|@import|Matplotlib", written(name).read_text("utf-8")) == []


@pytest.mark.parametrize("name", ["plan", "search", "estimate"])
def test_without_the_extra_a_page_keeps_its_tables(met, commands, written, monkeypatch, name):
    pytest.importorskip("matplotlib")
    whole = written(name).read_text("utf-8")
    monkeypatch.delitem(sys.modules, "met.render.plot")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    bare = met(*commands[name], "--format", "html")
    assert bare.code == 0
    assert ("<svg" in whole, "<svg" in bare.out) == (True, False)
    assert ("pip install" in whole, "pip install" in bare.out) == (False, True)
    assert re.findall("<tr>.*", bare.out) == re.findall("<tr>.*", whole) != []


@pytest.mark.parametrize("edit", ["total_bytes=0", "gpu_memory_utilization=1e29"])
def test_an_edited_plan_with_no_sense_in_its_memory_is_still_drawn(met, written, tmp_path, edit):
    saved, edited = written("plan", "plan"), tmp_path / "edited.plan"
    edited.write_text(re.sub(rf"{edit.partition('=')[0]}=\S+", edit, saved.read_text()))
    outcome = met("circuit", "diff", saved, edited, "--format", "html")
    assert outcome.code == 1
    assert max(map(float, re.findall(r"(?:left|width):([-\w.+]+)%", outcome.out))) == 100
