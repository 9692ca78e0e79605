import pytest

from met.hardware.check import check_registry
from met.hardware.registry import load_registry
from met.tree import Tree

NEW_CARD = """id = "card"
class = "blackwell-rtx"
arch = "sm_120a"
mma_family = "mma_sync"
sms = 1
memory_mib = 1
dram_gb_per_s = 1
source = "a test"
peak_tflops = { bf16 = 1, fp8 = 2 }"""


def problems(folder, device="", hopper=""):
    (folder / "DEVICES.toml").write_text("schema = 1\n" + (device and f"[[device]]\n{device}\n"))
    (folder / "hopper").mkdir()
    (folder / "hopper/HARDWARE.toml").write_text(f"schema = 1\n{hopper}\n")
    return [f"{it.subject}: {it.problem}" for it in check_registry(load_registry(Tree(folder)))]


def test_an_honest_registry_has_no_finding(tmp_path):
    assert problems(tmp_path, NEW_CARD.replace("fp8 = 2", "fp8 = 2, nvfp4 = 4, fp32 = 1")) == []


@pytest.mark.parametrize(
    ("device", "problem"),
    [
        ('id = "l4"\nclass = "lovelace"', "l4: there is no class 'lovelace'"),
        ('id = "l4"\nclass = "hopper"', "l4: is sm_89, but class hopper builds sm_90a"),
        (
            'id = "b200"\nclass = "blackwell"',
            "b200: is sm_100a, but class blackwell builds no arch",
        ),
        ('id = "gb10"\nmma_family = "tcgen05"', "gb10: claims the MMA family tcgen05"),
        ('id = "a10g"\npeak_tflops = { fp8 = 1 }', "a10g: claims a peak for fp8"),
        ('id = "mi355x"\npeak_tflops = { nvfp4 = 1 }', "mi355x: claims a peak for nvfp4"),
        ('id = "h20"\nmma_family = "mma_sync"', "h20: claims a peak for fp8 through mma_sync_e4m3"),
        (
            'id = "l4"\nmeasured = { dram_gb_per_s = 1, source = "", peak_tflops = { nvfp4 = 1 } }',
            "l4: claims a peak for nvfp4",
        ),
        (NEW_CARD, "card: has no nvfp4 peak"),
    ],
)
def test_a_device_that_contradicts_its_class_is_named(tmp_path, device, problem):
    assert problems(tmp_path, device)[0].startswith(problem)


@pytest.mark.parametrize(
    ("hopper", "problem"),
    [
        ('undefines = ["MET_NO_FP4_MMA"]', "does not define MET_NO_FP4_MMA"),
        ('defines = ["MET_NO_FP8_MMA"]', "defines MET_NO_FP8_MMA, though sm_90a has"),
        ('instructions = ["wgmma", "wgmmma"]', "'wgmmma', which is no instruction"),
    ],
)
def test_a_class_with_a_wrong_guard_names_its_devices(tmp_path, hopper, problem):
    (found,) = problems(tmp_path, hopper=hopper)
    assert found.startswith("h100-sxm, ")
    assert problem in found
