import pytest

KERNEL = "__global__ void k(int* p) { p[0] = 1; }"
GUARDED = f"// café\n#if __CUDA_ARCH__ >= 900\n{KERNEL}\n#endif\n"


@pytest.fixture
def scan(met, tmp_path):
    def run(files, *flags, device="h100-sxm"):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return met("kernels", "scan", tmp_path, "--device", device, "--format", "json", *flags)

    return run


def answers(outcome):
    return [(each["name"], each["file"], each["available"]) for each in outcome.json["kernels"]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_source_is_read_as_it_was_saved(scan, encoding):
    files = {"a.cu": GUARDED.replace("\n", "\r\n").encode(encoding)}
    assert answers(scan(files)) == [("k", "a.cu", True)]
    assert answers(scan(files, device="l4")) == [("k", "a.cu", False)]


def test_a_header_is_judged_as_its_includer_sees_it_and_listed_once(scan):
    files = {
        "lib/k.cuh": f"#ifndef K_CUH\n#define K_CUH\n#if WANTED\n{KERNEL}\n#endif\n#endif\n",
        "a.cu": '#include "lib/k.cuh"\n',
        "b.cu": '#define WANTED 1\n#include "lib/k.cuh"\n#include "lib/k.cuh"\n',
    }
    assert answers(scan(files)) == [("k", "lib/k.cuh", True)]
    assert answers(scan({"b.cu": ""})) == [("k", "lib/k.cuh", False)]


def test_a_missing_include_is_a_note_and_leaves_the_registrys_guards_known(scan):
    text = f'#include "gone.h"\n#ifndef MET_NO_FP4_MMA\n{KERNEL}\n#endif\n'
    outcome = scan({"a.cu": text}, device="gb10")
    assert (outcome.code, answers(outcome)) == (0, [("k", "a.cu", True)])
    assert "missing include gone.h (a.cu:1)" in outcome.json["notes"]


def test_a_header_is_found_through_an_include_flag(scan, tmp_path_factory):
    headers = tmp_path_factory.mktemp("headers")
    (headers / "config.h").write_text("#define ON 1\n")
    files = {"a.cu": f"#include <config.h>\n#if ON\n{KERNEL}\n#endif\n"}
    assert answers(scan(files)) == [("k", "a.cu", None)]
    assert answers(scan(files, "-I", headers)) == [("k", "a.cu", True)]


def test_the_table_and_csv_say_unknown_in_words(scan):
    files = {"=a.cu": f'#include "gone.h"\n#if ON\n{KERNEL}\n#endif\n'}
    assert "0 available, 0 not, 1 unknown" in scan(files, "--format", "table").out
    assert "k,'=a.cu,3,kernel,unknown," in scan(files, "--format", "csv").out


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"\n#if 1\n#ifdef A\n#endif\n{KERNEL}", ("a.cu:2", "never closed")),
        ("#define A \\\n 1\n#endif\n", ("a.cu:3", "has no #if")),
        ("#if 1\n#else\n#elif 2\n#endif\n", ("a.cu:3", "after an #else")),
        ("#if 1\n" * 101 + "#endif\n" * 101, ("a.cu:101", "limit")),
        (b"\x7fELF\x00\x00\x01", ("a.cu", "not a text file")),
    ],
)
def test_a_broken_source_is_named_with_its_line(scan, text, words):
    assert scan({"a.cu": text}).refused(*words)


def test_bad_arguments_are_refused(met, scan, tmp_path):
    assert scan({}).refused("holds no CUDA source")
    assert met("kernels", "scan", tmp_path / "no.cu", "--device", "l4").refused("no.cu")
    assert scan({"a.cu": KERNEL}, "-D", "1X").refused("-D", "not a macro")
    assert scan({}, "-I", tmp_path / "nowhere").refused("-I", "not a folder")


def test_runaway_includes_macros_and_blocks_end(scan):
    doubling = "".join(f"#define M{i + 1} M{i} M{i}\n" for i in range(40))
    nested = "__global__ void deep(int* p) " + "{" * 5000 + "*p = 1;" + "}" * 5000
    text = f'#include "a.cu"\n{doubling}__global__ void k() {{ M40; }}\n{nested}'
    assert answers(scan({"a.cu": text})) == [("k", "a.cu", None), ("deep", "a.cu", None)]
    headers = {f"h{i}.h": f'#include "h{i + 1}.h"\n' * 2 for i in range(40)}
    assert scan(headers | {"a.cu": '#include "h0.h"\n'}).refused("limit", "#pragma once")
