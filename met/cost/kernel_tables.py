"""The kinds of kernel table: their columns, their shape families and the curves fitted to them."""

from collections.abc import Callable

from msgspec import Struct

from met.cost import physics
from met.cost.kernel_call import ROUTINGS, KernelCall, TableName


class CurveAxis(Struct, frozen=True):
    """A quantity that curves follow from 2**low to 2**high; they are flat beyond."""

    name: str
    low: int
    high: int
    stiffness: float = 1.0  # This is higher where only a few shape families tell curves apart.


class Curve(Struct, frozen=True):
    axis: int
    term: int | None  # The curve multiplies this term, or with None the sum of the terms.
    octaves: float  # The knots are this far apart.
    knots: int  # Each lane has this many.
    lanes: int  # There is one, or one for each MoE routing.
    start: int  # The first knot has this index in a series' coefficients.


class KernelTable(Struct, frozen=True):
    name: TableName
    keys: tuple[str, ...]  # With the device, the engine and the kernel, these name a series.
    switches: tuple[str, ...]  # These other columns hold words.
    sizes: tuple[str, ...]  # These columns hold counts.
    family: tuple[str, ...]  # Rows that share these are left out of a fit together.
    growing: tuple[str, ...]  # These sizes grow with a step's rows or context.
    work: Callable[[KernelCall, physics.Rates], physics.TermsAndAxes]
    terms: tuple[str, ...]
    axes: tuple[CurveAxis, ...]
    curves: tuple[Curve, ...]
    streamed: int | None  # A real model reads this term's bytes cold from memory.
    smoothing: float

    @property
    def columns(self) -> tuple[str, ...]:
        return self.keys + self.switches + self.sizes

    @property
    def coefficients(self) -> int:
        """A weight for each term, then the knots of each curve."""
        return len(self.terms) + sum(curve.knots * curve.lanes for curve in self.curves)


def _table(
    name: TableName,
    work: Callable[[KernelCall, physics.Rates], physics.TermsAndAxes],
    *,
    keys: str,
    sizes: str,
    family: str,
    growing: str,
    axes: list[CurveAxis],
    overall: str,
    terms: dict[str, str],
    streamed: str = "",
    switches: str = "",
    smoothing: float = 1.0,
) -> KernelTable:
    """A curve is written `axis:octaves between knots`, with `*` for one lane a routing."""
    names = [axis.name for axis in axes]
    curves: list[Curve] = []
    start = len(terms)
    for term, written in [(None, overall), *enumerate(terms.values())]:
        for word in written.split():
            axis_name, _, spacing = word.rstrip("*").partition(":")
            axis, octaves = names.index(axis_name), float(spacing)
            knots = int(-((axes[axis].low - axes[axis].high) // octaves)) + 1
            lanes = len(ROUTINGS) if word.endswith("*") else 1
            curves.append(Curve(axis, term, octaves, knots, lanes, start))
            start += knots * lanes
    return KernelTable(
        name,
        tuple(keys.split()),
        tuple(switches.split()),
        tuple(sizes.split()),
        tuple(family.split()),
        tuple(growing.split()),
        work,
        tuple(terms),
        tuple(axes),
        tuple(curves),
        list(terms).index(streamed) if streamed else None,
        smoothing,
    )


def _collective(name: TableName, keys: str) -> KernelTable:
    return _table(
        name,
        physics.collective,
        keys=keys,
        sizes="message_bytes",
        family="message_bytes",
        growing="message_bytes",
        axes=[CurveAxis("bytes", 8, 28)],
        overall="bytes:1",
        terms={"launch": "", "wire": ""},
        smoothing=0.05,
    )


# The axes, knots and smoothing were chosen by hand on the H100 and B200 timings.
_ALL = (
    _table(
        "gemm",
        physics.gemm,
        keys="format",
        sizes="m n k",
        family="n k",
        growing="m",
        streamed="weights",
        axes=[
            CurveAxis("m", 2, 15),
            CurveAxis("n", 5, 16),
            CurveAxis("k", 5, 16),
            CurveAxis("fill", -7, 7),
            CurveAxis("footprint", -8, 6),
            CurveAxis("intensity", -6, 4),
        ],
        overall="m:1 n:0.5 k:0.5 fill:0.5 footprint:1 intensity:1",
        terms={
            "launch": "m:2 n:2 k:2",
            "weights": "m:1 n:2 k:2 footprint:1",
            "inputs": "m:2 k:2",
            "outputs": "m:2 k:2",
            "compute": "m:2 n:2 k:2",
            "waves": "m:2 k:2 fill:1",
        },
    ),
    _table(
        "attention_prefill",
        physics.attention_prefill,
        keys="format kv_format",
        sizes="heads kv_heads head_dim window batch query_tokens",
        family="heads kv_heads head_dim window",
        growing="batch query_tokens",
        axes=[
            CurveAxis("tokens", 0, 14),
            CurveAxis("batch", 0, 8),
            CurveAxis("heads", 0, 7),
            CurveAxis("group", 0, 6),
            CurveAxis("width", 6, 9),
            CurveAxis("window", 7, 14),
            CurveAxis("fill", -7, 9),
        ],
        overall="tokens:1 batch:2 heads:1 group:1 fill:1",
        terms={
            "launch": "tokens:2 width:1",
            "queries": "tokens:2 width:0.5 group:2",
            "cache": "tokens:2 width:1 group:2",
            "compute": "tokens:2 width:0.5 window:1 fill:2",
            "diagonal": "tokens:2 width:0.5 window:1 group:2",
            "longest_tile": "tokens:2 width:1 window:1 fill:2",
        },
    ),
    _table(
        "attention_decode",
        physics.attention_decode,
        keys="format kv_format",
        sizes="heads kv_heads head_dim window batch kv_tokens",
        family="heads kv_heads head_dim window",
        growing="batch kv_tokens",
        streamed="cache",
        axes=[
            CurveAxis("span", 1, 17),
            CurveAxis("batch", 0, 11),
            CurveAxis("fill", -7, 9),
            CurveAxis("group", 0, 6),
            CurveAxis("width", 6, 9),
            CurveAxis("window", 7, 14),
            CurveAxis("footprint", -8, 8),
        ],
        overall="span:1 batch:1 fill:1 window:1 footprint:1",
        terms={
            "launch": "span:2 group:2 width:1",
            "cache": "span:2 fill:1 group:1 width:0.5",
            "compute": "fill:2 group:1 width:0.5",
            "blocks": "span:2 fill:2 group:1 width:0.5",
            "longest": "span:1 fill:2 group:2 width:1 window:1",
        },
    ),
    _table(
        "mla",
        physics.mla,
        keys="phase scope format kv_format weight_format",
        sizes="heads batch query_tokens kv_tokens",
        family="heads",
        growing="batch query_tokens kv_tokens",
        streamed="cache",
        axes=[
            CurveAxis("span", 0, 17),
            CurveAxis("batch", 0, 10),
            CurveAxis("heads", 0, 7, stiffness=10),
            CurveAxis("tokens", 0, 17),
            CurveAxis("fill", -7, 9),
            CurveAxis("cached", 6, 24),
        ],
        overall="span:1 batch:1 tokens:1 cached:1",
        terms={
            "launch": "heads:1",
            "cache": "heads:1 fill:2",
            "compute": "heads:1 span:2",
            "longest": "span:2 fill:2",
            "activations": "span:2",
            "weights": "",
            "projections": "tokens:2",
        },
        smoothing=0.3,
    ),
    _table(
        "moe",
        physics.moe,
        keys="format",
        switches="gated routing",
        sizes="hidden intermediate experts topk moe_tp moe_ep tokens",
        family="hidden intermediate experts topk",
        growing="tokens",
        streamed="weights",
        axes=[
            CurveAxis("tokens", 0, 16),
            CurveAxis("load", -6, 12),
            CurveAxis("width", 5, 14, stiffness=3),
            CurveAxis("ep", 0, 8),
            CurveAxis("local", 0, 9, stiffness=3),
            CurveAxis("hidden", 11, 13, stiffness=30),
            CurveAxis("streamed", 8, 22),
            CurveAxis("topk", 0, 4, stiffness=30),
        ],
        overall="tokens:1 load:1 streamed:2",
        terms={
            "launch": "tokens:2 local:3 hidden:2",
            "weights": "load:2* ep:2* width:1 local:3",
            "compute": "load:2 ep:2* local:3* width:2",
            "activations": "ep:2* width:3",
            "scatter": "tokens:4 ep:2 topk:2",
            "longest": "load:3 width:3",
        },
    ),
    _table(
        "linear_attention",
        physics.linear_attention,
        keys="phase stage format",
        sizes="k_heads v_heads k_dim v_dim conv_width batch query_tokens",
        family="k_heads v_heads",
        streamed="state",
        growing="batch query_tokens",
        axes=[
            CurveAxis("length", 0, 15),
            CurveAxis("batch", 0, 10),
            CurveAxis("heads", 1, 6, stiffness=3),
            CurveAxis("fill", -6, 8),
            CurveAxis("footprint", -8, 8),
        ],
        overall="length:1 batch:1 heads:1 fill:1 footprint:1",
        terms={
            "launch": "length:2",
            "state": "length:2",
            "activations": "length:2 heads:2",
            "compute": "length:2 fill:2",
            "longest": "length:2 fill:1",
        },
        smoothing=0.2,
    ),
    _collective("all_reduce", keys="launch gpus"),
    _collective("collectives", keys="collective gpus"),
)
TABLES: dict[str, KernelTable] = {table.name: table for table in _ALL}
# Terms, by name, that the device's bandwidth or its peak sets; the rest are latencies.
MEMORY_TERMS = (
    "weights",
    "inputs",
    "outputs",
    "queries",
    "cache",
    "activations",
    "scatter",
    "state",
)
COMPUTE_TERMS = ("compute", "waves", "diagonal", "projections", "longest_tile")
COMMUNICATION = ("all_reduce", "collectives")
