import pytest

from met.errors import MetError
from met.hardware.registry import load_registry
from met.hardware.topology import Link, Topology
from met.tree import Tree

REGISTRY = load_registry(Tree())
WIDE = ("deepseek-ai/DeepSeek-R1", "--dp", 32, "--expert-parallel", "--mode", "multi_seq")


def topology(name):
    return Topology(REGISTRY.device(name))


@pytest.mark.parametrize(
    ("name", "ranks", "link"),
    [
        ("h100-sxm", (0, 7), Link("direct", 450)),
        ("h100-sxm", (7, 8), Link("network", 50)),
        ("gb200", (0, 71), Link("direct", 900)),
        ("gb200", (71, 72), Link("network", 50)),
        ("rtx-3090", (0, 1), Link("pcie", 32)),
        ("rtx-3090-nvlink", (2, 3), Link("direct", 56)),
        ("rtx-3090-nvlink", (1, 2), Link("pcie", 32)),
        ("h100-sxm+link=0", (0, 1), Link("pcie", 64)),
        ("H100 SXM+node=4+network=25", (3, 4), Link("network", 25)),
    ],
)
def test_each_pair_of_ranks_has_its_link(name, ranks, link):
    assert topology(name).between(*ranks) == link


def test_a_ring_uses_every_adapter_of_a_node_and_an_all_to_all_only_its_own():
    hopper = topology("h200-sxm")
    assert hopper.ring_gb_per_s(16, 16) == 8 * 50
    assert hopper.ring_gb_per_s(2, 16) == 50  # One GPU of each node takes part.
    assert hopper.all_to_all_gb_per_s(16) == 50 * 15 / 8  # 8 of its 15 peers are remote.
    assert topology("h200-sxm+host=20").device.host_gb_per_s == 20


@pytest.mark.parametrize("links", ["lnk=3", "node=0", "node=1.5", "network=fast", "pcie=inf"])
def test_a_bad_override_is_refused(links):
    with pytest.raises(MetError, match=links.partition("=")[0]):
        REGISTRY.device(f"h100-sxm+{links}")


def test_an_override_slows_communication_and_keeps_the_cards_timings(met):
    def step(device, tp):
        flags = ("--device", device, "--tp", tp, "--mode", "prefill", "--format", "json")
        return met("plan", "Qwen/Qwen3-8B", *flags).json["time"]["estimate_us"]

    assert step("h100-sxm+link=0", 1) == step("h100-sxm", 1)
    assert step("h100-sxm+link=0", 4) > 1.5 * step("h100-sxm", 4)


def test_wide_experts_decode_near_the_published_rate(met):
    # vLLM reports 2,200 tokens a second for each H200, with DeepEP.
    plan = met("plan", *WIDE, "--rows", 256, "--device", "h200-sxm", "--format", "json").json
    assert 256e6 / plan["time"]["estimate_us"] == pytest.approx(2200, rel=0.25)
