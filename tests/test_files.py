import subprocess
import sys

import pytest

from met.errors import MetError
from met.files import (
    MAX_NESTING,
    atomic_writer,
    decode_text,
    read_json,
    read_text,
    read_toml,
    write_text,
)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"]
)
def test_every_usual_encoding_reads_alike(tmp_path, encoding):
    (tmp_path / "a").write_bytes("a = 'é'\r\nb = 2\r".encode(encoding))
    assert read_text(tmp_path / "a") == "a = 'é'\nb = 2\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "",
        "model,time (µs)\nllama,1.5\n",
        '[[device]]\nid = "a"\nnote = "from Müller, São Paulo, at 70 °C"\n',
        "// coding: latin-1 © Café\n#if (A && !B) || (C >= 900)\n{{{[[[;;;]]]}}}\n#endif\n",
    ],
)
def test_tables_and_code_keep_their_accents(tmp_path, text, encoding):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a") == text


def test_symbols_do_not_turn_utf8_into_another_encoding(tmp_path):
    text = "A plan goes one way.\n" * 30 + "config ─► Model ─► Circuit ─► plan\n" * 30
    (tmp_path / "a").write_bytes(text.encode())
    assert read_text(tmp_path / "a") == text


def test_a_binary_file_is_refused(tmp_path):
    (tmp_path / "a").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)))
    with pytest.raises(MetError, match="is not a text file"):
        read_text(tmp_path / "a")


def test_only_a_users_file_loads_the_decoder(tmp_path):
    (tmp_path / "a").write_text("a")
    script = (
        "import sys, pathlib, met, met.files\n"
        "met.plan('Qwen/Qwen3-0.6B', 'h100-sxm')\n"
        "assert 'charset_normalizer' not in sys.modules\n"
        "met.files.read_text(pathlib.Path(sys.argv[1]))\n"
        "assert 'charset_normalizer' in sys.modules\n"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a"], check=True)


def test_nesting_is_refused_only_past_the_limit(tmp_path):
    path = tmp_path / "deep.json"
    path.write_text("[" * MAX_NESTING + "]" * MAX_NESTING)
    assert read_json(path)
    for depth in (MAX_NESTING + 2, 100_000):
        path.write_text("[" * depth + "]" * depth)
        with pytest.raises(MetError, match="nested deeper"):
            read_json(path)


def test_size_is_refused_only_past_the_limit(tmp_path):
    (tmp_path / "a").write_text("12345")
    assert read_text(tmp_path / "a", 5) == "12345"
    with pytest.raises(MetError, match="larger than"):
        read_text(tmp_path / "a", 4)


def test_broken_toml_names_its_line(tmp_path):
    (tmp_path / "a.toml").write_text("a = 1\nb = 3,350\n")
    with pytest.raises(MetError, match=r"a\.toml:2: is not valid TOML"):
        read_toml(tmp_path / "a.toml")


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "a"
    write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), atomic_writer(path) as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("a", "old")]


@pytest.mark.parametrize("text", ["é", "a→b", "# µs → ms ± 1\nx = 1\n", "名前"])
def test_valid_utf8_is_never_read_as_windows_1252(text):
    assert decode_text(text.encode(), "file") == text
