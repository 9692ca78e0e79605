import re

import pytest

from met.errors import MetError

CARD = """schema = 1

[[device]]
id = "my-h100"
class = "hopper"
arch = "sm_90a"
mma_family = "wgmma"
sms = 132
memory_mib = 81079
dram_gb_per_s = 3350
link_gb_per_s = 450
source = "NVIDIA H100 datasheet"
peak_tflops = { bf16 = 989.5, fp8 = 1979, int8 = 1979 }
"""


def test_the_registry_holds_every_row_of_the_reference(registry, shared):
    section = (shared / "reference/devices.md").read_text().split("## ")[1]
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in section.splitlines()]
    rows = [row for row in rows if len(row) > 2 and row[1].startswith(("sm_", "gfx"))]
    assert len(rows) >= 24
    for name, arch, units, smi, cuda, rate, *_ in rows:
        device = registry.devices[name.replace(" Workstation", "-ws").split()[0]]
        seen = re.search(r"\d+", cuda)
        assert device.memory_mib == (int(seen[0]) if seen else int(smi) - 750)
        assert (device.arch, device.sms) == (arch, int(units))
        assert device.dram_gb_per_s == int(rate.rstrip("?"))
        assert ("dram_gb_per_s" in device.unverified) == rate.endswith("?")
        assert device.source


def test_there_is_one_class_for_each_arch(registry):
    gpus = [each for each in registry.classes.values() if each.arch and each.vendor != "google"]
    assert sorted(each.vendor for each in gpus) == ["amd"] * 2 + ["nvidia"] * 10
    assert len({each.arch for each in gpus}) == 12


def test_the_two_fp4_instruction_families_are_disjoint(registry):
    fp4 = {name for name, each in registry.instructions.items() if "nvfp4" in each.peaks}
    b200, gb10 = (registry.classes[name].instructions & fp4 for name in ("b200", "gb10"))
    assert b200 and gb10 and not b200 & gb10


def test_only_gb10_has_a_measured_roofline(registry):
    rooflines = {name: device.roofline for name, device in registry.devices.items()}
    assert [name for name, each in rooflines.items() if each.basis == "measured"] == ["gb10"]
    assert (rooflines["gb10"].dram_gb_per_s, rooflines["h100-sxm"].dram_gb_per_s) == (249, 3350)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("H100", "h100-sxm"), ("4090", "rtx-4090"), ("DGX Spark", "gb10"), ("NVIDIA L40S", "l40s")],
)
def test_everyday_names_find_a_device(registry, name, expected):
    assert registry.device(name).id == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("NVIDIA A100 80GB PCIe", "a100-pcie-80"),
        ("NVIDIA-A100-SXM4-40GB", "a100-sxm-40"),
        ("NVIDIA A100-PCIE-40GB", "a100-pcie-40"),
        ("nvidia-a100-80gb", "a100-sxm-80"),
        ("nvidia-tesla-a100", "a100-sxm-40"),
        ("nvidia-tesla-t4", "t4"),
        ("NVIDIA-H100-80GB-HBM3", "h100-sxm"),
        ("nvidia-h200-141gb", "h200-sxm"),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("NVIDIA_H20-3e", "h20-3e"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("Tesla V100-SXM2-32GB", "v100-sxm-32"),
        ("AMD_Instinct_MI300X_OAM", "mi300x"),
        ("AMD Instinct MI325X VF", "mi325x"),
        ("p5.48xlarge", "h100-sxm"),
        ("p5en.48xlarge", "h200-sxm"),
        ("g6e.12xlarge", "l40s"),
        ("standard_nc24ads_a100_v4", "a100-pcie-80"),
    ],
)
def test_drivers_node_labels_and_instance_types_find_a_device(registry, name, expected):
    assert registry.device(name).id == expected


@pytest.mark.parametrize(
    "name", ["H800", "A100 SXM 64GB", "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb", "RTX 4080", "g6f.large"]
)
def test_another_card_is_never_offered(registry, name):
    with pytest.raises(MetError) as error:
        registry.device(name)
    assert "[[device]]" in error.value.fix
    assert not any(known in error.value.fix for known in registry.devices)


def test_a_bridge_counts_only_when_it_is_named(registry):
    assert registry.device("rtx-3090").peer_gb_per_s(2) == 32
    bridged = registry.device("RTX 3090 NVLink")
    assert bridged == registry.device("rtx-3090-nvlink")
    assert (bridged.peer_gb_per_s(2), bridged.peer_gb_per_s(4)) == (56, 32)
    assert not registry.named("rtx-4090-nvlink")


def test_a_grace_cpu_serves_its_gpus_over_nvlink(registry):
    # NVLink-C2C carries 900 GB/s in both directions together, for one GPU or for two.
    rates = [registry.devices[name].host_gb_per_s for name in ("gh200", "gb200", "h100-sxm")]
    assert rates == [900 / 2, 900 / 2 / 2, 64]


def test_an_ambiguous_name_lists_its_devices(registry):
    with pytest.raises(MetError, match="a100-sxm-80, a100-sxm-40, a100-pcie-80, a100-pcie-40"):
        registry.device("A100")


def test_an_unknown_device_suggests_the_closest(met):
    assert met("device", "show", "h100-sxn").refused("h100-sxm")


def test_links_slow_down_past_a_bridge_or_a_node(registry):
    rates = {"h100-sxm": (450, 450, 50), "h100-nvl": (300, 64, 50), "mi300x": (64, 7 * 64, 50)}
    for name, expected in rates.items():
        assert tuple(registry.devices[name].peer_gb_per_s(gpus) for gpus in (2, 8, 16)) == expected


def test_a_team_overlays_one_field_and_adds_a_card(met, tmp_path):
    (tmp_path / "DEVICES.toml").write_text(CARD + '[[device]]\nid = "l4"\ndram_gb_per_s = 280\n')
    listed = met("device", "list", "--tree", tmp_path, "--format", "json")
    devices = {each["id"]: each for each in listed.json["devices"]}
    assert (devices["l4"]["dram_gb_per_s"], devices["l4"]["sms"]) == (280, 58)
    assert "my-h100" in devices and str(tmp_path) in listed.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_registry_saved_on_windows_reads_the_same(met, tmp_path, encoding):
    path = tmp_path / "DEVICES.toml"
    path.write_text(CARD)
    clean = met("device", "show", "my-h100", "--tree", tmp_path)
    path.write_bytes(CARD.replace("\n", "\r\n").encode(encoding))
    assert met("device", "show", "my-h100", "--tree", tmp_path) == clean
    assert "3350 GB/s" in clean.out


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("sms = 132\n", "", ["my-h100.sms", "is missing"]),
        ("sms = 132", 'sms = "many"', ["my-h100.sms", "int"]),
        ("sms = 132", "sms = 0", ["my-h100.sms"]),
        ("= 3350", "= inf", ["dram_gb_per_s"]),
        ("link_gb_per_s", "link_gbps", ["link_gbps", "did you mean", "link_gb_per_s"]),
        ('"hopper"', '"hoper"', ["class", "did you mean hopper"]),
        ("bf16 = 989.5, ", "", ["peak_tflops", "16-bit"]),
        ("fp8 =", "fp9 =", ["peak_tflops", "fp9"]),
        ("[[device]]", "[device]", ["[[device]]"]),
        ("[[device]]", "[[devices]]", ["did you mean device"]),
        ("schema = 1", "schema = 2", ["schema", "upgrade met"]),
        ("schema = 1", CARD, ["my-h100", "twice"]),
    ],
)
def test_a_bad_registry_names_the_file_the_field_and_a_fix(met, tmp_path, old, new, words):
    (tmp_path / "DEVICES.toml").write_text(CARD.replace(old, new))
    assert met("device", "list", "--tree", tmp_path).refused("DEVICES.toml", *words)


def test_a_class_cycle_is_named(met, tmp_path):
    (tmp_path / "DEVICES.toml").write_text(CARD)
    (tmp_path / "ada").mkdir()
    (tmp_path / "ada/HARDWARE.toml").write_text('schema = 1\nparent = "hopper"\n')
    assert met("device", "list", "--tree", tmp_path).refused("HARDWARE.toml", "parent", "cycle")


def test_the_nearest_tree_upward_is_used_only_if_it_has_a_schema(met, tmp_path, monkeypatch):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a/b")
    (tmp_path / "kernels/DEVICES.toml").write_text(CARD)
    assert "my-h100" in met("device", "list").out
    (tmp_path / "kernels/DEVICES.toml").write_text(CARD.replace("schema = 1", ""))
    assert "my-h100" not in met("device", "list").out
