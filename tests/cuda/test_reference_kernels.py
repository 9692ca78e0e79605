"""The kernels' own sources against NumPy, on a CPU model of the instructions. No GPU runs."""

import ctypes
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from met.cuda import rates
from met.cuda.driver import Gpu, NoGpuError
from met.cuda.scan import scan
from met.errors import MetError
from met.tree import BUILT_IN
from tools import gpu_check, gpu_check_cases
from tools.gpu_check_cases import CASES

HOST = Path(__file__).parent / "host"
KERNELS = [case.kernel for case in CASES] + [probe.kernel for probe in rates.PEAK_PROBES]
KERNELS.append("read_bandwidth")


def build_driver(folder, kernels=BUILT_IN):
    if not shutil.which("g++") or sys.platform != "linux":
        pytest.skip("needs g++ on Linux")
    includes = "".join(f'#include "{path}"\n' for path in sorted(kernels.rglob("*.cu")))
    names = " ".join(f"X({name})" for name in KERNELS)
    (folder / "kernels.inc").write_text(f"{includes}#define KERNELS(X) {names}\n")
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fno-gnu-unique", f"-I{folder}"]
    library = folder / "driver.so"
    command = ["g++", *flags, "-D__CUDA_ARCH_FEAT_SM90_ALL", HOST / "driver.cpp", "-o", library]
    subprocess.run(command, check=True)
    return str(library)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def setting(library):
    """Set one of the stand-in's variables for one test."""
    before = []

    def assign(name, value):
        variable = ctypes.c_int.in_dll(ctypes.CDLL(library), name)
        before.append((variable, variable.value))
        variable.value = value

    yield assign
    for variable, value in before:
        variable.value = value


def verdicts(gpu):
    results = gpu_check.check(gpu, lambda source: None, lambda instruction: True)
    return {kernel: verdict for verdict, kernel, _ in results}


def test_every_kernel_in_the_tree_has_a_check(registry):
    found = {
        each.name
        for each in scan(BUILT_IN, registry.classes["gb10"]).kernels
        if each.kind == "kernel"
    }
    assert found == set(KERNELS)


def test_the_numpy_formats_agree_with_ml_dtypes():
    values = np.concatenate(
        [np.arange(0, 448, 2.0**-4), np.arange(0, 1, 2.0**-11)], dtype=np.float32
    )
    for table, dtype in (
        (gpu_check_cases.E4M3, "float8_e4m3fn"),
        (gpu_check_cases.E2M1, "float4_e2m1fn"),
    ):
        expected = values.astype(getattr(ml_dtypes, dtype)).astype(np.float64)
        assert (table[gpu_check_cases.nearest_code(values, table)] == expected).all()


def test_every_kernel_agrees_with_numpy(library):
    assert verdicts(Gpu(library)) == dict.fromkeys((case.kernel for case in CASES), "ok")


def test_a_wrong_layout_or_rounding_is_caught(tmp_path):
    tree = shutil.copytree(BUILT_IN, tmp_path / "kernels")
    for name, right, wrong in (
        ("multiply.cuh", "tile.place % 2 * 8", "tile.place / 2 * 8"),
        ("multiply.cuh", "tile.output(0) / 128 * blocks", "0"),
        ("nvfp4_emulation.cu", "eighth / 2 * 32 + token % 8 * 4", "eighth / 2 * 4 + token % 8 * 8"),
        ("numbers.cuh", "size > 2.5f", "size >= 2.5f"),
        ("gated_delta.cu", "slots[blockIdx.x]", "blockIdx.x"),
    ):
        path = tree / "engines" / "reference" / name
        assert right in path.read_text()
        path.write_text(path.read_text().replace(right, wrong))
    passed = {
        name for name, it in verdicts(Gpu(build_driver(tmp_path, tree))).items() if it == "ok"
    }
    untouched = {"bf16_gemm", "bf16_gemm_split_k", "fp8_gemm", "nvfp4_quantise_rows"}
    assert passed == untouched | {"gated_delta_step"}


def test_a_rate_is_the_work_that_the_probe_proved_over_its_time(library, monkeypatch):
    monkeypatch.setattr(rates, "_REPEATS", 1)
    gpu = Gpu(library)
    found = {probe.kernel: rates.peak_tflops(gpu, None, probe) for probe in rates.PEAK_PROBES}
    # 8 blocks of 4 warps, 2 rounds of 8 MMAs, each 16 x 8 x 64 multiply-adds, in 25 ms.
    assert found["peak_mma_nvfp4"] == pytest.approx(8 * 4 * 2 * 8 * 16384 / 0.025 / 1e12)
    assert rates.read_gb_per_s(gpu, None) == pytest.approx(8 * 2**20 / 0.025 / 1e9)
    miscounted = rates.PeakProbe("peak_mma_bf16", "", "bf16", 0x3F803F80, 1000)
    with pytest.raises(MetError, match="its rate would be wrong"):
        rates.peak_tflops(gpu, None, miscounted)


@pytest.mark.parametrize(
    ("capability", "device_class", "peaks"),
    [(121, "gb10", {"fp16", "bf16", "fp8", "nvfp4"}), (90, "hopper", {"bf16", "fp8"})],
)
def test_measure_prints_an_entry_that_a_tree_accepts(
    met, nvcc, library, setting, monkeypatch, tmp_path, capability, device_class, peaks
):
    setting("compute_capability", capability)
    monkeypatch.setattr("met.commands.measure.Gpu", lambda: Gpu(library))
    monkeypatch.setattr("met.commands.measure.peak_tflops", lambda *_: 123.44)
    printed = met("device", "measure").out
    (entry,) = tomllib.loads(printed)["device"]
    assert (entry["id"], entry["class"], entry["memory_mib"]) == ("host-gpu", device_class, 8192)
    assert entry["measured"]["peak_tflops"] == dict.fromkeys(peaks, 123.4)
    (tmp_path / "DEVICES.toml").write_text("schema = 1\n" + printed)
    assert met("kernels", "check", "--tree", tmp_path).code == 0
    (again,) = tomllib.loads(met("device", "measure", "--tree", tmp_path).out)["device"]
    assert again == {"id": "host-gpu", "measured": entry["measured"]}
    assert met("device", "measure", "--device", "t4").refused("t4 is sm_75", "Host GPU")


def test_without_a_gpu_both_commands_say_so(met, monkeypatch, tmp_path, capsys):
    def absent():
        return Gpu(str(tmp_path / "libcuda.so.1"))

    monkeypatch.setattr("met.commands.measure.Gpu", absent)
    monkeypatch.setattr(gpu_check, "Gpu", absent)
    assert met("device", "measure").refused("no NVIDIA GPU")
    assert (gpu_check.main([]), gpu_check.main(["--require-gpu"])) == (0, 2)
    assert "No kernel was run: there is no NVIDIA GPU" in capsys.readouterr().out


def test_a_broken_driver_is_not_taken_for_no_gpu(library, setting):
    setting("init_status", 100)
    with pytest.raises(NoGpuError):
        Gpu(library)
    setting("init_status", 803)
    with pytest.raises(MetError, match="cuInit failed with CUDA_ERROR"):
        Gpu(library)


def test_gpu_check_imports_no_dependency_but_numpy():
    code = "import sys, tools.gpu_check; print(*{'msgspec', 'typer', 'rich'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], cwd=BUILT_IN.parent, capture_output=True)
    assert (done.returncode, done.stdout.strip()) == (0, b"")
