import subprocess
import sys
from itertools import accumulate

import numpy as np
import pytest
from msgspec.structs import replace

from met.calibrate.curve_fit import ARRAY_ARITHMETIC
from met.cost.fixed import ONE, Overflow
from met.cost.kernel_call import KernelCall
from met.cost.kernel_library import KernelLibrary
from met.cost.kernel_model import KernelModel, lane_of, scalar_arithmetic
from met.cost.kernel_pricer import KernelPricer
from met.cost.kernel_tables import TABLES
from met.cost.physics import rates_of
from met.cost.table_formats import FORMATS, table_format
from met.tree import Tree
from tools.accuracy.reference import reference_ns

LINEAR = KernelCall("gemm", ("torch.nn.functional.linear",), m=16, n=8192, k=8192)
DECODE = KernelCall(
    "attention_decode", ("vllm_flash_attn_fa3",), heads=32, kv_heads=8, batch=8, kv_tokens=8192
)
PREFILL = replace(DECODE, table="attention_prefill", batch=1, query_tokens=4096, kv_tokens=0)
MOE = KernelCall("moe", tokens=64, hidden=7168, intermediate=2048, experts=256, topk=8, moe_tp=8)
ALL_REDUCE = KernelCall("all_reduce", message_bytes=1 << 24, gpus=8)


@pytest.fixture(scope="module")
def library(registry):
    return KernelLibrary.of_tree(Tree(), registry)


@pytest.fixture(scope="module")
def pricer(registry, library):
    def make(device="h100-sxm", engine="vllm", **options):
        found = registry.device(device) if isinstance(device, str) else device
        return KernelPricer(library, found, engine, **options)

    return make


def margin(price):
    return price.upper_ns / price.estimate_ns


def test_a_thin_gemm_takes_about_as_long_as_reading_its_weights(pricer):
    price = pricer().price(LINEAR)
    assert 1 < price.estimate_ns / (8192 * 8192 * 2 / 3350) < 1.35
    assert (price.basis, price.level) == ("measured", 0.9)


def test_the_bound_widens_as_the_evidence_thins(pricer):
    prices = [pricer(device).price(LINEAR) for device in ("b200", "gb300", "l40s")]
    assert [each.basis for each in prices] == ["measured", "borrowed", "borrowed"]
    assert 1 < margin(prices[0]) < margin(prices[1]) < margin(prices[2])
    assert margin(pricer("b200", alpha=0.01).price(LINEAR)) > margin(prices[0])


def test_a_shape_far_outside_the_fit_is_extrapolated_and_wider(pricer):
    near, far = (pricer().price(replace(LINEAR, m=rows)) for rows in (40_000, 4_000_000))
    assert (near.basis, far.basis) == ("measured", "extrapolated")
    assert margin(far) > 1.2 * margin(near)


def test_an_untimed_weight_only_gemm_is_borrowed_and_beats_bf16_on_few_rows(pricer):
    marlin = pricer().price(replace(LINEAR, labels=(), format="int4_wo"))
    assert marlin.basis == "borrowed"
    assert 0.25 < marlin.estimate_ns / pricer().price(LINEAR).estimate_ns < 0.6


def test_a_borrowed_product_does_not_share_its_donors_dips(pricer):
    call = KernelCall("gemm", format="int8_sq", n=17_920, k=1536)  # 11% faster at 32 rows than 16
    times = [pricer("rtx-4090").price(replace(call, m=1 << each)).estimate_ns for each in range(8)]
    assert times == sorted(times)
    assert pricer("rtx-4090").price(replace(call, m=129)).estimate_ns >= times[-1]


def test_no_weights_arrive_faster_than_a_devices_measured_bandwidth(pricer, registry):
    measured = replace(registry.device("gb10").measured, dram_gb_per_s=100)
    price = pricer(replace(registry.device("gb10"), measured=measured)).price(LINEAR)
    assert price.estimate_ns > 8192 * 8192 * 2 / 100


def test_an_unknown_engine_borrows_from_vllm(pricer):
    ours, theirs = pricer().price(LINEAR), pricer(engine="my-engine").price(LINEAR)
    assert (theirs.estimate_ns, theirs.basis) == (ours.estimate_ns, "borrowed")


@pytest.mark.parametrize("device", ["h100-sxm", "b200"])
def test_a_graph_leaves_out_the_host_overhead_of_block_fp8(pricer, device):
    call = KernelCall(
        "gemm", ("DeepGemmFp8BlockScaledMMKernel",), format="fp8_block", m=64, n=1024, k=1024
    )
    assert pricer(device).price(call).estimate_ns < 10_000
    assert pricer(device).price(replace(call, graph=False)).estimate_ns > 55_000


def test_a_graph_pays_no_launch_for_each_attention_call(pricer):
    eager, graph = (pricer().price(replace(DECODE, graph=each)) for each in (False, True))
    assert eager.estimate_ns - graph.estimate_ns == 4000


def test_a_cached_prefix_costs_the_pairs_that_it_adds(pricer):
    price = pricer().price
    whole, first = (price(replace(PREFILL, query_tokens=each)).estimate_ns for each in (8192, 4096))
    second = price(replace(PREFILL, kv_tokens=8192)).estimate_ns
    assert first + second == pytest.approx(whole, rel=0.1)


def test_a_few_new_tokens_cost_about_one_pass_over_the_cache(pricer):
    one, four = (pricer().price(replace(DECODE, query_tokens=each)) for each in (1, 4))
    assert one.estimate_ns <= four.estimate_ns < 1.5 * one.estimate_ns


def test_vllms_mla_kernel_is_borrowed_and_cheaper_than_its_timed_module(pricer):
    call = KernelCall("mla", ("FLASH_ATTN_MLA",), heads=16, batch=32, kv_tokens=4096)
    kernel = pricer().price(call)
    module = pricer().price(replace(call, scope="module", weight_format="bf16"))
    assert (kernel.basis, module.basis) == ("borrowed", "measured")
    assert 32 * 4096 * 1152 / 3350 < kernel.estimate_ns < module.estimate_ns


def test_a_collective_follows_its_link(pricer):
    price = pricer().price
    nvlink, pcie = price(ALL_REDUCE), price(replace(ALL_REDUCE, link_gb_per_s=32))
    assert (nvlink.basis, pcie.basis) == ("measured", "borrowed")
    assert pcie.estimate_ns > (1 << 24) * 2 * 7 / 8 / 32 > nvlink.estimate_ns
    assert price(replace(ALL_REDUCE, gpus=16)).basis == "extrapolated"
    assert price(replace(ALL_REDUCE, gpus=1)).estimate_ns == 0


def test_an_op_with_no_table_scales_its_roofline(pricer):
    price = pricer().price(KernelCall("generic", moved_bytes=335_000_000))
    assert (price.basis, 100_000 < price.estimate_ns < price.upper_ns) == ("roofline", True)


def test_timings_belong_to_a_class(pricer):
    assert pricer("h20").has_timings("gemm", LINEAR.labels, "bf16")
    assert not pricer("h20").has_timings("gemm", LINEAR.labels, "fp8")
    assert not pricer("l40s").has_timings("gemm", LINEAR.labels)
    assert not pricer().has_timings("gemm", ())


def test_every_gpu_prices_every_format_above_its_roofline(pricer, registry):
    own = replace(registry.device("l4"), id="my-card", dram_gb_per_s=100)
    for device in (*registry.devices.values(), own):
        if device.mma_family == "mxu":
            continue
        price = pricer(device).price
        for name, kind in FORMATS.items():
            thin, wide = (price(replace(LINEAR, format=name, m=m)).estimate_ns for m in (1, 8192))
            assert thin > 8192**2 * kind.weight_bytes / device.dram_gb_per_s
            assert wide >= int(2 * 8192**3 / rates_of(device).flops[name])
        longest = replace(PREFILL, heads=128, query_tokens=262_144)
        assert (
            price(longest).estimate_ns > 2 * 128 * 128 * 262_144**2 / rates_of(device).flops["bf16"]
        )
        for call in (DECODE, MOE, ALL_REDUCE, KernelCall("linear_attention"), KernelCall("mla")):
            assert 0 < price(call).estimate_ns < price(call).upper_ns


def test_a_time_too_long_to_hold_is_an_error(pricer):
    with pytest.raises(Overflow):
        pricer().price(replace(LINEAR, m=1 << 40, n=1 << 30))


@pytest.mark.parametrize("device", ["a100-sxm-80", "h100-sxm", "b200", "rtx-pro-6000", "l4"])
@pytest.mark.parametrize("name", ["bf16", "fp8_block", "int4_wo"])
def test_a_layer_never_gets_5_percent_faster_with_more_rows_or_context(pricer, device, name):
    price = pricer(device).price

    def layer_ns(rows, context):
        calls = [
            replace(LINEAR, format=name, m=rows, n=n, k=k) for n, k in ((6144, 4096), (4096, 4096))
        ]
        calls += [
            replace(MOE, format=name, tokens=rows),
            replace(DECODE, batch=rows, kv_tokens=context),
        ]
        return sum(price(call).estimate_ns for call in calls)

    sizes = sorted({int(1.3**power) for power in range(35)})
    for times in ([layer_ns(each, 100) for each in sizes], [layer_ns(7, each) for each in sizes]):
        assert (
            min(now / best for now, best in zip(times, accumulate(times, max), strict=True)) > 0.95
        )


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_row_and_an_array_give_the_same_bits_within_half_a_percent_of_floats(
    table, library, registry
):
    random = np.random.default_rng(0)
    for series in library.table(table.name).series[::4]:
        key = {n: int(v) if n == "gpus" else v for n, v in zip(table.keys, series.key, strict=True)}
        sizes = {
            name: np.floor(np.exp(random.uniform(np.log(low or 1), np.log(high or 1), 5)) + 0.5)
            for name, low, high in zip(table.sizes, series.low, series.high, strict=True)
        }
        rates = rates_of(registry.devices[series.device])

        def run(model, call, rates=rates):
            return model.base_and_factor(*table.work(call, rates), lane_of(call))

        batch = KernelModel(table, series.coefficients, ARRAY_ARITHMETIC)
        single = KernelModel(table, series.coefficients, scalar_arithmetic())
        bases, factors = run(batch, KernelCall(table.name, **key, **sizes))
        for row in range(5):
            call = KernelCall(table.name, **key, **{n: int(v[row]) for n, v in sizes.items()})
            assert run(single, call) == (bases[row], factors[row])
            exact_ns = reference_ns(table, series.coefficients, call, rates)
            assert bases[row] * factors[row] / ONE == pytest.approx(exact_ns, rel=0.005)


@pytest.mark.parametrize(
    ("arithmetic", "rows"), [(scalar_arithmetic(), 8), (ARRAY_ARITHMETIC, np.full(2, 8.0))]
)
def test_a_factor_that_overflows_is_an_error_and_never_a_wrap(arithmetic, rows, registry):
    table, call = TABLES["gemm"], KernelCall("gemm", m=rows, n=4096, k=4096)
    work = table.work(call, rates_of(registry.devices["h100-sxm"]))

    def factor(knot):
        knots = [knot] * (table.coefficients - len(table.terms))
        model = KernelModel(table, [0] * len(table.terms) + knots, arithmetic)
        return model.base_and_factor(*work)[1]

    assert factor(0) / ONE == pytest.approx(1, abs=1e-4)  # control: flat curves change nothing
    for knot in (512, 640, 1024):  # Each of the nine or more curves multiplies by 4 to 16.
        with pytest.raises(Overflow):
            factor(knot)


def test_pricing_never_imports_numpy():
    program = """
import sys
from met.cost.kernel_pricer import KernelCall, KernelLibrary, KernelPricer
from met.tree import Tree
from met.hardware.registry import load_registry
registry = load_registry(Tree())
library = KernelLibrary.of_tree(Tree(), registry)
KernelPricer(library, registry.device("l4"), "vllm").price(KernelCall("moe"))
print("numpy" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize(
    ("weight", "activation", "name"),
    [
        ("fp16", "fp16", "bf16"),
        ("fp8/block128", "fp8/g128", "fp8_block"),
        ("fp8/channel", "fp8/token", "fp8"),
        ("fp8/block128", "bf16", "fp8_wo"),
        ("nvfp4/g16", "nvfp4/g16", "nvfp4"),
        ("mxfp4/g32", "mxfp8/g32", "w4a8_mxfp4_mxfp8"),
        ("int4/g128", "fp16", "int4_wo"),
        ("int8/channel", "int8/token", "int8_sq"),
    ],
)
def test_a_plans_formats_have_a_name_in_the_tables(weight, activation, name):
    assert table_format(weight, activation) == name
