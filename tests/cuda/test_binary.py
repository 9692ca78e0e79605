"""Binaries that nvcc builds here, whose archs are those that it was asked for."""

import random
import struct
import subprocess
import zipfile

import pytest

from met.cuda import binary
from met.cuda.archs import Image
from met.errors import MetError

MIXED = ["80,code=sm_80", "90a,code=sm_90a", "100f,code=sm_100f", "120,code=compute_120"]


@pytest.fixture(scope="module")
def built(nvcc, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")

    def run(tool, *flags):
        subprocess.run([tool, *flags], cwd=folder, check=True, capture_output=True)

    for name in "ab":
        (folder / f"{name}.cu").write_text(f"__global__ void {name}(float* p) {{ *p = 1; }}")
    compile_ = ("-c", "-Xcompiler", "-fPIC")
    run(nvcc.nvcc, *compile_, *(f"-gencode=arch=compute_{code}" for code in MIXED), "a.cu")
    run(nvcc.nvcc, *compile_, "-gencode=arch=compute_90,code=sm_90", "b.cu")
    run("g++", "-shared", "a.o", "b.o", "-o", "libk.so.1")
    run(nvcc.nvcc, "-fatbin", "-arch=sm_86", "a.cu")
    run(nvcc.nvcc, "-ptx", "-arch=sm_89", "a.cu")
    for arch in ("sm_89", "sm_90a", "sm_100", "sm_100f", "sm_120a"):
        run(nvcc.ptxas, f"-arch={arch}", "a.ptx", "-o", f"{arch}.cubin")
    with zipfile.ZipFile(folder / "k-1.0.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr("k/__init__.py", "raise SystemExit")
        wheel.write(folder / "libk.so.1", "k/_C.so")
        wheel.write(folder / "a.ptx", "k/a.ptx")
    return folder


@pytest.fixture
def scan(met):
    def run(path, *flags):
        return met(
            "kernels", "scan", path, "--format", "json", *(flags or ("--device", "h100-sxm"))
        )

    return run


@pytest.mark.parametrize(
    ("name", "cubins", "ptx", "loads"),
    [
        ("libk.so.1", ["sm_80", "sm_90", "sm_90a", "sm_100f"], ["sm_120"], True),
        ("b.o", ["sm_90"], [], True),
        ("a.fatbin", ["sm_86"], ["sm_86"], True),
        ("a.ptx", [], ["sm_89"], True),
        *(
            (f"{arch}.cubin", [arch], [], arch == "sm_90a")
            for arch in ("sm_89", "sm_90a", "sm_100", "sm_100f", "sm_120a")
        ),
    ],
)
def test_a_binary_has_the_archs_that_it_was_built_for(scan, built, name, cubins, ptx, loads):
    (found,) = scan(built / name).json["binaries"]
    assert (found["cubins"], found["ptx"], found["loads"]) == (cubins, ptx, loads)


def test_a_wheel_lists_each_file_with_gpu_code_and_counts_the_modules_that_load(scan, built):
    rows = scan(built / "k-1.0.whl", "--arch", "sm_75,sm_86,sm_90").json["binaries"]
    assert [(r["file"].split(".whl/")[1], r["loads"], r["modules_loading"]) for r in rows] == [
        *(("k/_C.so", False, 0), ("k/a.ptx", False, 0)),
        *(("k/_C.so", True, 1), ("k/a.ptx", False, 0)),
        *(("k/_C.so", True, 2), ("k/a.ptx", True, 1)),
    ]
    assert "no kernel image is available for 1 of its 2 modules" in rows[2]["reason"]


@pytest.mark.parametrize(
    ("image", "gpus"),
    [
        (Image("sm_80"), [80, 86, 89]),
        (Image("sm_86"), [86, 89]),
        (Image("sm_87"), [87]),
        (Image("sm_100"), [100, 103]),
        (Image("sm_100f"), [100, 103]),
        (Image("sm_100a"), [100]),
        (Image("sm_120"), [120, 121]),
        (Image("sm_100", is_ptx=True), [100, 103, 110, 120, 121]),
        (Image("sm_100f", is_ptx=True), [100, 103]),
        (Image("sm_90a", is_ptx=True), [90]),
    ],
)
def test_an_image_runs_where_cuda_says(image, gpus):
    every = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
    assert [gpu for gpu in every if image.runs_on(gpu)] == gpus


@pytest.mark.parametrize("target", ["sm_89", "sm_90a", "sm_100f", "sm_103f", "sm_120a", "sm_120f"])
def test_ptx_runs_where_ptxas_assembles_it(nvcc, target):
    ptx = f".version 9.0\n.target {target}\n.entry k() {{ ret; }}"
    for gpu in (90, 100, 103, 110, 120, 121):
        assembles = nvcc.assemble(ptx, f"sm_{gpu}a").cubin is not None
        assert Image(target, is_ptx=True).runs_on(gpu) is assembles, gpu


def test_a_cubin_of_the_older_abi_has_its_arch_in_the_low_byte(scan, built, tmp_path):
    data = bytearray((built / "sm_89.cubin").read_bytes())
    data[8], data[48:52] = 7, struct.pack("<I", 0x5A0D5A)  # as CUDA 12.4 marks sm_90a
    (tmp_path / "old.cubin").write_bytes(data)
    assert scan(tmp_path / "old.cubin").json["binaries"][0]["cubins"] == ["sm_90a"]


@pytest.mark.parametrize("name", ["k-1.0.whl", "libk.so.1", "a.fatbin", "sm_89.cubin"])
def test_a_truncated_file_gets_one_error(scan, built, tmp_path, name):
    data = (built / name).read_bytes()
    for length in (5, len(data) // 2):
        (tmp_path / name).write_bytes(data[:length])
        assert scan(tmp_path / name).refused(name, "truncated or corrupt")


def test_damage_in_a_wheel_is_caught_by_its_checksum(scan, built, tmp_path):
    with zipfile.ZipFile(tmp_path / "k.whl", "w") as wheel:
        wheel.write(built / "libk.so.1", "_C.so")
    data = bytearray((tmp_path / "k.whl").read_bytes())
    data[5000] ^= 1
    (tmp_path / "k.whl").write_bytes(data)
    assert scan(tmp_path / "k.whl").refused("k.whl/_C.so", "CRC")


def test_limits_are_stated(scan, built, monkeypatch):
    monkeypatch.setattr(binary, "MAX_IMAGES", 3)
    assert scan(built / "libk.so.1").refused("limit of 3 images")
    monkeypatch.setattr(binary, "MAX_EXPANDED_BYTES", 1024)
    assert scan(built / "k-1.0.whl").refused("once expanded", "limit")


def test_what_is_not_read_is_unknown(scan, tmp_path):
    (tmp_path / "k.a").write_bytes(b"!<arch>\n")
    (found,) = scan(tmp_path / "k.a").json["binaries"]
    assert (found["loads"], found["reason"]) == (None, "met does not read a static library")


@pytest.mark.parametrize("name", ["k-1.0.whl", "libk.so.1", "a.fatbin", "sm_90a.cubin", "a.ptx"])
def test_fuzzed_files_are_read_or_refused(built, tmp_path, name):
    chance, original, refused = random.Random(name), (built / name).read_bytes(), 0
    fatbin = max(original.find(b"\x50\xed\x55\xba"), 0)
    for _ in range(150):
        data = bytearray(original)
        for _ in range(chance.randint(1, 8)):
            # Headers lie at the two ends and at the start of a fatbin.
            start, span = chance.choice([(0, 200), (fatbin, 96), (-2500, 2500), (-200, 200)])
            data[(start + chance.randrange(span)) % len(data)] = chance.choice([0, 1, 127, 255])
        (tmp_path / name).write_bytes(data)
        try:
            binary.read_binaries(tmp_path / name)
        except MetError:
            refused += 1
    assert 0 < refused < 150
