"""Read a row of a table of serving runs: the server, the load that it had, and its times."""

from collections.abc import Collection
from math import isfinite
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from met.engines.settings import SETTINGS, TRUTHS, Settings, parse_setting
from met.errors import MetError, suggest
from met.measurements.timings import Sheet
from met.serving.load import LENGTH_SPREAD, MAX_CONCURRENCY, Load
from met.serving.platforms import engine_release

Statistic = Literal["mean", "median", "rate", "gap"]  # `rate` is a TPOT of 1 / the mean rate.


class RunLabels(Struct, frozen=True, kw_only=True):
    """What a run says of its model and device. Blank text means that it does not say."""

    model: str
    checkpoint: str  # This was served, and has the shapes of `model`.
    device: str
    precision: str  # of all the weights, unless one of the next two is given
    gemm_quant: str
    moe_quant: str


class Workers(Struct, frozen=True, kw_only=True):
    """Like servers that share a load. A size of 0 means that the run does not say."""

    count: int
    settings: Settings  # These come from columns, and take precedence over `flags`.
    flags: str  # They are a launch line's arguments, or `key=value` pairs between semicolons.
    recipe: bool  # A vendor tuned this server, whether or not its flags were recorded.
    moe_tp: int = 0
    moe_ep: int = 0
    cache_tokens: int = 0


class Measurement(Struct, frozen=True, kw_only=True):
    labels: RunLabels
    workers: Workers  # These only decode, if there is a pool for prefill.
    prefill: Workers | None
    load: Load
    replay_file: Path | None  # Its requests take the place of the load's own.
    in_flight: int  # A run at a rate had this many requests on average, or does not say.
    statistic: Statistic
    source: str
    times_ms: dict[str, float]  # Each of `TIME_COLUMNS` is here, as NaN if it was not measured.

    @property
    def settings(self) -> Settings:
        return self.workers.settings

    @property
    def setup(self) -> tuple[object, ...]:
        """Runs that share these err together."""
        settings, engine = self.settings, self.settings.engine.partition("@")[0]
        layout = settings.tp, settings.pp, settings.dp, self.prefill is not None
        return self.labels, engine, self.source, *layout


LOAD_COLUMNS = ("input_tokens", "output_tokens", "concurrency")
NEEDED_COLUMNS = ("model", "device", "engine", "input_tokens", "output_tokens")
BOUNDED_COLUMNS = ("tpot_ms", "ttft_ms")
TIME_COLUMNS = (*BOUNDED_COLUMNS, "e2e_ms", "tpot_p99_ms", "ttft_p99_ms", "e2e_p99_ms")
# A column has its setting's name. The published tables name these differently.
TABLE_NAMES = {
    "dp": "attention_dp",
    "kv_dtype": "kv_format",
    "enable_prefix_caching": "prefix_caching",
}
SERVING_COLUMNS = frozenset(
    {"prefix_tokens", "acceptance", "equal_lengths", "moe_tp", "moe_ep", "flag", "engine_version"}
).union(
    ("load", "lengths", "request_rate", "burstiness", "num_prompts", "replicas", "prefix_groups"),
    (*TABLE_NAMES.values(), *NEEDED_COLUMNS, *LOAD_COLUMNS, *TIME_COLUMNS),
    (*RunLabels.__struct_fields__, *SETTINGS),
)
_LARGEST_COUNT = 16 * MAX_CONCURRENCY
_SWITCHES = {"on": "true", "off": "false", "default": ""}
_STATISTICS: dict[str, Statistic] = {"median itl": "gap", "median": "median", "1/mean": "rate"}
# These sources publish vendors' recipes without their flags. Their notes give the lengths.
_RECIPES = {"inferencex": "narrow", "nvidia": "equal"}
_PATTERNS = ("closed", "burst", "poisson", "gamma", "replay", "decode_only")
# Lengths are uniform within this share of their mean. It is assumed for those that are `varied`.
_SPREADS = {"equal": 0.0, "narrow": LENGTH_SPREAD, "uniform": 1.0, "varied": 0.9}
_CYCLES = 60  # A run that does not count its requests is assumed to repeat its prompts this often.
_NARROW_MEAN = 0.9  # InferenceX states the longest length, and not the mean.


class _Row:
    """One row's cells. An error's field is the column at fault."""

    def __init__(self, sheet: Sheet, row: int) -> None:
        self.sheet, self._row = sheet, row

    def text(self, name: str) -> str:
        return self.sheet.text(self._row, name)

    def word(self, name: str) -> str:
        return self.text(name).lower()

    def choice(self, name: str, known: Collection[str], default: str) -> str:
        if (word := self.word(name) or default) not in known:
            raise MetError(f"{word[:40]!r} is not known", field=name, fix=suggest(word, known))
        return word

    def count(self, name: str, least: int = 1, *, needed: bool = False) -> int:
        text = self.word(name)
        if (text or needed) and not self.sheet.is_count(text, least, _LARGEST_COUNT):
            fix = f"give a number from {least} to {_LARGEST_COUNT}, in digits alone"
            cause = f"{text[:40]!r} is not a count" if text else "is missing"
            raise MetError(cause, field=name, fix=fix)
        return int(self.sheet.number(text or "0"))

    def amount(self, name: str, *, needed: bool = False) -> float:
        value = self.sheet.number(text := self.word(name))
        if (text or needed) and not 0 < value <= _LARGEST_COUNT:
            cause = f"{text[:40]!r} is not a positive number" if text else "is missing"
            raise MetError(cause, field=name, fix=f"give a number up to {_LARGEST_COUNT}")
        return value if text else 0.0

    def mean_tokens(self, name: str) -> float:
        """A mean may have a fraction, but "1.000" is some locales' thousand."""
        is_mean = self.amount(name, needed=True) % 1 and self.sheet.number(self.word(name)) > 1
        return self.amount(name) if is_mean else self.count(name)


def measurement_of(sheet: Sheet, row: int, alpha: float) -> Measurement:
    cells = _Row(sheet, row)
    for name in ("model", "device", "engine"):
        if not cells.word(name):
            raise MetError("is empty", field=name, fix=f"name the run's {name}")
    pooled = bool(cells.word("decode_workers") or cells.word("prefill_workers"))
    workers = _pool(cells, "decode") if pooled else _servers(cells)
    labels = RunLabels(
        model=cells.text("model"),
        checkpoint=cells.text("checkpoint"),
        device=cells.word("device"),
        precision=cells.word("precision").replace(workers.settings.precision, ""),
        gemm_quant=cells.word("gemm_quant"),
        moe_quant=cells.word("moe_quant"),
    )
    if workers.settings.draft_tokens and not cells.word("acceptance"):
        fix = "give the chance that a draft is kept, such as 0.7"
        raise MetError("is missing, and the run has drafts", field="acceptance", fix=fix)
    if not (replay_file := cells.text("replay_file")) and cells.word("load") == "replay":
        raise MetError("is missing", field="replay_file", fix="name the file of its requests")
    load = _load(cells, 1 if pooled else workers.count, alpha)
    named = (kind for words, kind in _STATISTICS.items() if words in cells.word("statistic"))
    knows_cap = load.concurrency or TRUTHS.get(cells.word("uncapped"))
    return Measurement(
        labels=labels,
        workers=workers,
        prefill=_pool(cells, "prefill") if pooled else None,
        load=load,
        replay_file=sheet.path.parent / replay_file if cells.word("load") == "replay" else None,
        in_flight=0 if knows_cap else load.replicas * cells.count("concurrency", least=0),
        statistic=next(named, "mean"),
        source=cells.word("source"),
        times_ms={name: sheet.number(cells.word(name)) for name in TIME_COLUMNS},
    )


def _load(cells: _Row, replicas: int, alpha: float) -> Load:
    has_rate = cells.word("request_rate") not in ("", "inf")
    at_rate = has_rate and not cells.word("concurrency")
    pattern = cells.choice("load", _PATTERNS, "poisson" if at_rate else "closed")
    is_open, replayed = pattern in ("poisson", "gamma"), pattern == "replay"
    paced = is_open or (has_rate and not replayed)
    # The tables count the clients of one server. At a rate, that count is only an outcome.
    clients = 0 if is_open or replayed else replicas * cells.count("concurrency", needed=True)
    clients = cells.count("concurrency") if replayed else clients
    requests = clients if pattern in ("burst", "decode_only") else cells.count("num_prompts")
    if is_open and not requests and cells.word("distinct_prompts"):
        # Prompts that come in a cycle are cold only once, so a short run would overstate the tail.
        requests = _CYCLES * cells.count("distinct_prompts")
    source, equal = cells.word("source"), cells.word("equal_lengths")
    # A published run that names its load, but not equal lengths, is taken to have sent real text.
    lengths = _RECIPES.get(source, "varied" if source and cells.word("load") else "narrow")
    if equal:
        lengths = "equal" if TRUTHS.get(equal) else "narrow"
    spread = _SPREADS[cells.choice("lengths", _SPREADS, lengths)] if pattern != "decode_only" else 0
    scale = _NARROW_MEAN if _RECIPES.get(source) == "narrow" else 1
    return Load(
        input_tokens=round(cells.mean_tokens("input_tokens") * scale),
        output_tokens=round(cells.mean_tokens("output_tokens") * scale),
        concurrency=clients,
        prefix_tokens=cells.count("prefix_tokens", least=0),
        acceptance=cells.sheet.number(cells.word("acceptance") or "0"),
        alpha=alpha,
        equal_lengths=not spread,
        length_spread=spread or LENGTH_SPREAD,
        rate=cells.amount("request_rate", needed=True) if paced else None,
        burstiness=cells.amount("burstiness") or 1.0,
        num_requests=requests or None,
        prefix_groups=cells.count("prefix_groups") or 1,
        distinct_prompts=cells.count("distinct_prompts"),
        decode_only=pattern == "decode_only",
        replicas=replicas,
    )


def _servers(cells: _Row) -> Workers:
    return Workers(
        count=cells.count("replicas") or 1,
        settings=_settings(cells, TABLE_NAMES),
        flags=cells.text("server_flags") or cells.text("other_flags"),
        recipe=cells.word("source") in _RECIPES,
        moe_tp=cells.count("moe_tp"),
        moe_ep=cells.count("moe_ep"),
        cache_tokens=cells.count("kv_cache_tokens"),
    )


def _pool(cells: _Row, role: str) -> Workers:
    return Workers(
        count=cells.count(f"{role}_workers", needed=True),
        settings=_settings(cells, TABLE_NAMES | {"tp": f"{role}_tp", "dp": f"{role}_dp"}),
        flags=cells.text(f"{role}_flags"),
        recipe=cells.word("source") in _RECIPES,
        moe_ep=cells.count(f"{role}_ep"),
    )


def _settings(cells: _Row, columns: dict[str, str]) -> Settings:
    values: dict[str, Any] = {}
    for name, setting in SETTINGS.items():
        column = columns[name] if cells.text(columns.get(name, "")) else name
        text = _plain_cell(cells, column, setting.kind)
        # The column `precision` is also a label, such as fp8.
        if not text or (name == "precision" and text != "recipe"):
            continue
        try:
            values[name] = parse_setting(name, text)
        except ValueError as error:
            fix = f"give a value that {setting.flag} takes"
            raise MetError(str(error), field=column, fix=fix) from None
    if "eager" in cells.word("regime"):
        values.setdefault("enforce_eager", True)
    version, date = cells.word("engine_version"), cells.word("date")
    values["engine"] = engine_release(values["engine"], version, date)
    return Settings(**values, sources=tuple((name, "the table") for name in values))


def _plain_cell(cells: _Row, column: str, kind: type) -> str:
    """A cell as a flag's value would be written."""
    text = cells.word(column)
    if kind is bool:
        return _SWITCHES.get(text, text)
    if kind is str or not isfinite(number := cells.sheet.number(text)):
        return text
    if kind is int and not cells.sheet.is_count(text, 0, 1 << 40):
        raise MetError(f"{text[:40]!r} is not a count", field=column, fix="write it in digits")
    return f"{number:.15g}"
