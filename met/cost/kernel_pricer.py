"""Price a plan's kernel calls on one device, in plain integers.

    pricer = KernelPricer(KernelLibrary.of_tree(tree, registry), device, "vllm")
    pricer.price(KernelCall("gemm", ("torch.nn.functional.linear",), m=32, n=4096, k=4096))

A price is of the call as a model makes it, not as a benchmark does: weights and cache arrive
cold, and a replayed graph pays neither the host nor a graph launch for each call.
"""

from functools import cache, cached_property
from math import isqrt
from operator import attrgetter

from msgspec.structs import replace

from met.cost.borrowing import SHARED_LIBRARY, FittedCurves, SeriesQuery
from met.cost.conformal import DEFAULT_ALPHA, Bound, check_alpha
from met.cost.fixed import ONE, scale_ns
from met.cost.kernel_call import ROUTINGS, Basis, KernelCall, KernelPrice
from met.cost.kernel_library import EXTRAPOLATED, FittedRange, KernelLibrary
from met.cost.kernel_model import KernelModel, lane_of, scalar_arithmetic
from met.cost.kernel_tables import COMMUNICATION, TABLES, KernelTable
from met.cost.physics import LAUNCH_NS, NETWORK_NS, attended_pairs, generic_ns, rates_of
from met.cost.table_formats import FORMATS
from met.errors import MetError, suggest
from met.hardware.device import Device

# These are assumed, as no table isolates them.
GRAPH_LAUNCH_NS = 4000  # Each attention timing includes this, as its graph held that one call.
COLD_DRAM_SHARE = 0.95  # A cold read reaches at most this share of the datasheet's bandwidth.
_THIN_ROWS = 256  # Up to this many rows, a product's time is nearly flat.

_ATTENTION = ("attention_prefill", "attention_decode", "mla")
_KIND = ("table", "labels", "graph", "link_gb_per_s")
# For each table, these are the fields of a call that choose its series.
_SETTING = {
    name: attrgetter(*_KIND, *table.keys, *(() if name in COMMUNICATION else table.family))
    for name, table in TABLES.items()
}
_Chosen = tuple[
    FittedCurves, KernelModel, FittedRange, dict[int, Bound]
]  # The bounds are by reach.


class KernelPricer:
    def __init__(
        self, library: KernelLibrary, device: Device, engine: str, alpha: float = DEFAULT_ALPHA
    ) -> None:
        check_alpha(alpha)
        self.library = library
        self.device, self.engine, self.alpha = device, engine.partition("@")[0], alpha
        self._rates = rates_of(device)
        reached = device.roofline.dram_gb_per_s / device.dram_gb_per_s
        self._cold_share = min(COLD_DRAM_SHARE, reached)
        self.price = cache(self._price)
        self._sources: dict[tuple[object, ...], list[FittedCurves]] = {}
        self._models: dict[tuple[object, ...], _Chosen] = {}
        self._built: dict[tuple[str, tuple[int, ...]], KernelModel] = {}

    def host_ns(self, call: KernelCall) -> int:
        """What a GEMM that was timed without a graph costs the host, which rows do not change."""
        if call.table != "gemm":
            return 0
        eager, replayed = (self.price(replace(call, m=1, graph=each)) for each in (False, True))
        return max(eager.estimate_ns - replayed.estimate_ns, 0)

    @cached_property
    def device_is_timed(self) -> bool:
        return any(each.device == self.device.card for each in self.library.table("gemm").series)

    def has_timings(self, table: str, labels: tuple[str, ...], format: str | None = None) -> bool:
        """Whether a kernel with one of these labels was timed on a device of this class."""
        if table not in TABLES:
            return False
        keys, devices = TABLES[table].keys, self.library.registry.devices
        any_format = format is None or "format" not in keys
        return any(
            (series.kernel in labels or not series.kernel)
            and series.engine in (self.engine, SHARED_LIBRARY)
            and series.device in devices
            and devices[series.device].class_id == self.device.class_id
            and (any_format or series.key[keys.index("format")] == format)
            for series in self.library.table(table).series
        )

    def _price(self, call: KernelCall) -> KernelPrice:
        words = ((call.format, FORMATS), (call.kv_format, FORMATS), (call.routing, ROUTINGS))
        for word, known in words:
            if word not in known:
                raise MetError(f"{word!r} is not in the timing tables", fix=suggest(word, known))
        if call.table == "generic":
            bound = self.library.widest("generic", ["roofline"], False, self.alpha)
            return _bounded(int(generic_ns(call, self._rates)), bound, "roofline")
        if call.table in COMMUNICATION:
            if call.gpus < 2 or call.message_bytes < 1:
                return KernelPrice(0, 0, 1 - self.alpha, "measured")
            launch = "graph" if call.graph else "eager"
            return self._fitted(call if call.launch == launch else replace(call, launch=launch))
        if call.table not in _ATTENTION:
            return self._fitted(call)
        prices = [self._fitted(each) for each in _timed_equivalents(call)]
        if len(prices) == 1 and (call.query_tokens < 2 or call.kv_tokens <= call.query_tokens):
            return prices[0]
        return KernelPrice(
            max(each.estimate_ns for each in prices),
            max(each.upper_ns for each in prices),
            min(each.level for each in prices),
            "borrowed" if prices[0].basis == "measured" else prices[0].basis,
        )

    def _fitted(self, call: KernelCall) -> KernelPrice:
        table = TABLES[call.table]
        if min([getattr(call, name) for name in table.growing]) < 1:
            return KernelPrice(0, 0, 1 - self.alpha, "measured")
        setting = _SETTING[call.table](call)
        source, model, fitted, margins = self._models.get(setting) or self._choose(
            table, call, setting
        )
        terms, axes = table.work(call, self._rates)
        base_ns, factor = model.base_and_factor(terms, axes, lane_of(call))
        time_ns = scale_ns(int(base_ns), factor)
        if call.graph and call.table in _ATTENTION:
            time_ns -= min(GRAPH_LAUNCH_NS, time_ns // 2)
        if table.streamed is not None:
            time_ns = max(time_ns, int(LAUNCH_NS + terms[table.streamed] / self._cold_share))
        if call.table in ("gemm", "moe"):
            time_ns = max(time_ns, int(terms[table.terms.index("compute")]))
            if not source.measured:
                time_ns = max(time_ns, self._with_fewer_rows_ns(table, call))
        reach = fitted.reach(call)
        if call.table in COMMUNICATION and call.gpus > self.device.gpus_per_node:
            time_ns, reach = time_ns + NETWORK_NS, EXTRAPOLATED
        if reach not in margins:
            margins[reach] = self.library.margin(table.name, source, reach, self.alpha)
        basis: Basis = "measured" if source.measured else "borrowed"
        return _bounded(time_ns, margins[reach], "extrapolated" if reach == EXTRAPOLATED else basis)

    def _with_fewer_rows_ns(self, table: KernelTable, call: KernelCall) -> int:
        """A borrowed curve may dip. Never price a product below the same one with fewer rows."""
        (name,) = table.growing
        if (rows := getattr(call, name)) == 1:
            return 0
        power_below = min(1 << ((rows - 1).bit_length() - 1), _THIN_ROWS)
        return self.price(replace(call, **{name: power_below})).estimate_ns

    def _choose(self, table: KernelTable, call: KernelCall, setting: tuple[object, ...]) -> _Chosen:
        """One series for a layer at every batch size, so that its time has no seams."""
        kind = setting[: len(_KIND) + len(table.keys)]
        if kind not in self._sources:
            # A collective with no label is the engine's own, not an untimed one.
            named = call.table not in COMMUNICATION
            self._sources[kind] = self.library.sources(
                table, SeriesQuery(self.device, self.engine, call, named)
            )
        source, fitted = min(
            ((each, FittedRange(table, each)) for each in self._sources[kind]),
            key=lambda pair: pair[1].distance(call, ignored=table.growing),
        )
        if (built := (table.name, source.coefficients)) not in self._built:
            self._built[built] = KernelModel(table, source.coefficients, scalar_arithmetic())
        self._models[setting] = source, self._built[built], fitted, {}
        return self._models[setting]


def _bounded(time_ns: int, margin: Bound, basis: Basis) -> KernelPrice:
    return KernelPrice(
        scale_ns(time_ns, ONE), scale_ns(time_ns, margin.residual), margin.level, basis
    )


def _timed_equivalents(call: KernelCall) -> list[KernelCall]:
    """Attention as the tables time it; the slowest of these calls stands for `call`.

    They time whole prompts and single tokens. Several tokens after a cached prefix cost at least
    a prompt with as many query and key pairs, and at least one pass over the cache.
    """
    new, total = call.query_tokens, max(call.kv_tokens, call.query_tokens)
    is_mla = call.table == "mla"
    prefill = call.table == "attention_prefill" or (is_mla and call.phase == "prefill")
    if new < 1 or (new == 1 and not prefill):
        return [call if call.kv_tokens == total else replace(call, kv_tokens=total if new else 0)]
    if is_mla and not prefill:
        # Absorbed queries of several tokens share one pass over the latent cache.
        return [replace(call, kv_tokens=total)]
    window = 0 if is_mla else call.window
    pairs = int(attended_pairs(total, window) - attended_pairs(total - new, window))
    length = (isqrt(8 * pairs + 1) - 1) // 2
    if window and length > window:
        length = (pairs + window * (window - 1) // 2) // window
    prompt = replace(
        call,
        table="mla" if is_mla else "attention_prefill",
        query_tokens=length,
        kv_tokens=length,
    )
    if total == new and prefill:
        return [prompt]
    token = replace(
        call,
        table="mla" if is_mla else "attention_decode",
        phase="decode",
        format="bf16",
        query_tokens=1,
        kv_tokens=total,
    )
    return [prompt, token] if prefill else [token, prompt]
