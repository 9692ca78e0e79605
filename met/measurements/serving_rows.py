"""Read serving runs from a table."""

from math import isfinite
from typing import Any

from msgspec import Struct

from met.engines.settings import SETTINGS, Settings, parse_setting
from met.errors import MetError
from met.measurements.timings import Sheet
from met.serving.load import MAX_CONCURRENCY, Load


class RunLabels(Struct, frozen=True, kw_only=True):
    """What a run says of itself beyond its flags. Blank text and 0 mean that it does not say."""

    model: str
    device: str
    precision: str  # of all the weights, unless one of the next two is given
    gemm_quant: str
    moe_quant: str
    moe_tp: int
    moe_ep: int


class Measurement(Struct, frozen=True, kw_only=True):
    """One serving run. Its times are means, and NaN where it has none."""

    labels: RunLabels
    settings: Settings
    load: Load
    tpot_ms: float
    ttft_ms: float

    @property
    def group(self) -> tuple[str, str, str, str]:
        """Runs that share these err together."""
        return self.labels.model, self.labels.device, self.settings.engine, self.labels.precision


LOAD_COLUMNS = ("input_tokens", "output_tokens", "concurrency")
NEEDED_COLUMNS = ("model", "device", "engine", *LOAD_COLUMNS)
TIME_COLUMNS = ("tpot_ms", "ttft_ms")
# A column has its setting's name. The published tables name these two differently.
TABLE_NAMES = {"dp": "attention_dp", "kv_dtype": "kv_format"}
SERVING_COLUMNS = frozenset(
    {"prefix_tokens", "acceptance", "equal_lengths", "flag", *TABLE_NAMES.values()}
).union(NEEDED_COLUMNS, TIME_COLUMNS, RunLabels.__struct_fields__, SETTINGS)
_LARGEST_COUNT = 16 * MAX_CONCURRENCY
# Read from the data set's notes: InferenceX draws lengths from 80-100% of the nominal one.
_INFERENCEX_MEAN_LENGTH = 0.9


def measurement_of(sheet: Sheet, row: int, alpha: float) -> Measurement:
    """Read one row. An error's field is the column at fault."""

    def word(name: str) -> str:
        return sheet.text(row, name).lower()

    def count(name: str, least: int = 1) -> int:
        if not word(name) and name not in NEEDED_COLUMNS:
            return 0
        if not sheet.is_count(word(name), least, _LARGEST_COUNT):
            fix = f"give a number from {least} to {_LARGEST_COUNT}, in digits alone"
            raise MetError(f"{word(name)[:40]!r} is not a count", field=name, fix=fix)
        return int(sheet.number(word(name)))

    for name in ("model", "device", "engine"):
        if not word(name):
            raise MetError("is empty", field=name, fix=f"name the run's {name}")
    settings = _settings(sheet, row)
    labels = RunLabels(
        model=sheet.text(row, "model"),
        device=word("device"),
        precision="" if word("precision") == settings.precision else word("precision"),
        gemm_quant=word("gemm_quant"),
        moe_quant=word("moe_quant"),
        moe_tp=count("moe_tp"),
        moe_ep=count("moe_ep"),
    )
    if settings.draft_tokens and not word("acceptance"):
        fix = "give the chance that a draft is kept, such as 0.7"
        raise MetError("is missing, and the run has drafts", field="acceptance", fix=fix)
    mean_length = _INFERENCEX_MEAN_LENGTH if word("source") == "inferencex" else 1
    equal = word("equal_lengths")
    load = Load(
        input_tokens=round(count("input_tokens") * mean_length),
        output_tokens=round(count("output_tokens") * mean_length),
        concurrency=count("concurrency"),
        prefix_tokens=count("prefix_tokens", least=0),
        acceptance=sheet.number(word("acceptance") or "0"),
        alpha=alpha,
        equal_lengths=equal in ("1", "true", "yes") if equal else word("source") == "nvidia",
    )
    times_ms = {name: sheet.number(word(name)) for name in TIME_COLUMNS}
    return Measurement(labels=labels, settings=settings, load=load, **times_ms)


def _settings(sheet: Sheet, row: int) -> Settings:
    values: dict[str, Any] = {}
    for name, setting in SETTINGS.items():
        column = TABLE_NAMES[name] if sheet.text(row, TABLE_NAMES.get(name, "")) else name
        text = sheet.text(row, column)
        # The column `precision` is also a label, such as fp8.
        if not text or (name == "precision" and text.lower() != "recipe"):
            continue
        try:
            values[name] = parse_setting(name, _plain_cell(sheet, text, setting.kind))
        except ValueError as error:
            fix = f"give a value that {setting.flag} takes"
            raise MetError(str(error), field=column, fix=fix) from None
    return Settings(**values)


def _plain_cell(sheet: Sheet, text: str, kind: type) -> str:
    """A cell as a flag's value would be written."""
    if kind is int and isfinite(sheet.number(text)) and not sheet.is_count(text, 0, 1 << 40):
        raise ValueError(f"{text[:40]!r} is not a count")
    if kind is str:
        return text.lower()
    return f"{sheet.number(text):.15g}" if isfinite(sheet.number(text)) else text
