"""Read serving runs: from a table, or from the result files of `vllm bench serve`."""

import json
import re
from math import isfinite, nan
from pathlib import Path
from typing import Any

from met.errors import MetError
from met.files import parse_json, read_text
from met.measurements.serving_runs import Run, Setup
from met.measurements.timings import MAX_TABLE_BYTES, Sheet, column_of, plain_name
from met.serving.load import MAX_CONCURRENCY, Load

NEEDED = ("model", "device", "engine", "input_tokens", "output_tokens", "concurrency")
TIME_COLUMNS = ("tpot_ms", "ttft_ms")
_WORDS = ("model", "device", "engine", "precision", "gemm_quant", "moe_quant", "kv_format")
_SIZES = tuple(name for name in Setup.__struct_fields__ if name not in _WORDS)
_OF_LOAD = ("prefix_tokens", "draft_tokens", "acceptance", "equal_lengths")
SERVING_COLUMNS = frozenset((*NEEDED, *TIME_COLUMNS, *_WORDS, *_SIZES, *_OF_LOAD, "flag"))
# InferenceX draws lengths from 80-100% of the nominal one. NVIDIA's runs keep to it.
_MEAN_LENGTH = {"inferencex": 0.9}
_EQUAL_LENGTHS = ("nvidia",)
_THOUSANDS = re.compile(r"\d{1,3}[.,]000")  # which would read as a small whole number
_FLAG_NAMES = {"dp": "attention_dp", "kv_dtype": "kv_format", "tensor_parallel_size": "tp"}
_METADATA_FIX = "run the benchmark with --metadata device=ID engine=vllm tp=N, or add those keys"


def word(sheet: Sheet, row: int, name: str) -> str:
    return sheet.columns[name].cell(row).strip() if name in sheet.columns else ""


def run_of(sheet: Sheet, row: int, alpha: float) -> Run:
    """Raises an error whose field is the column at fault."""

    def count(name: str, least: int = 1) -> int | None:
        if not (text := word(sheet, row, name)) and name not in NEEDED:
            return None
        value = nan if _THOUSANDS.fullmatch(text) else sheet.number(text)
        if not (isfinite(value) and value == int(value) and least <= value <= 16 * MAX_CONCURRENCY):
            fix = f"give a number from {least} to {16 * MAX_CONCURRENCY}, in digits alone"
            raise MetError(f"{text[:40]!r} is not a count", field=name, fix=fix)
        return int(value)

    words: dict[str, Any] = {name: word(sheet, row, name).lower() for name in _WORDS}
    for name in ("model", "device", "engine"):
        if not words[name]:
            raise MetError("is empty", field=name, fix=f"name the run's {name}")
    words |= {name: size for name in _SIZES if (size := count(name))}
    words["model"] = word(sheet, row, "model")  # whose letter case is its own
    source, equal = word(sheet, row, "source").lower(), word(sheet, row, "equal_lengths").lower()
    lengths = [(count(name) or 1) * _MEAN_LENGTH.get(source, 1) for name in NEEDED[3:5]]
    load = Load(
        round(lengths[0]),
        round(lengths[1]),
        count("concurrency") or 1,
        count("prefix_tokens", 0) or 0,
        count("draft_tokens", 0) or 0,
        sheet.number(word(sheet, row, "acceptance") or "0"),
        alpha,
        equal in ("1", "true", "yes") if equal else source in _EQUAL_LENGTHS,
    )
    if load.draft_tokens and not word(sheet, row, "acceptance"):
        fix = "give the chance that a draft is kept, such as 0.7"
        raise MetError("is missing, and the run has drafts", field="acceptance", fix=fix)
    return Run(Setup(**words), load)


def is_bench_result(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl")


def read_bench_results(path: Path) -> Sheet:
    """One result, a list of them, or one a line as `--append-result` writes them."""
    text = read_text(path, MAX_TABLE_BYTES)
    lines = [line for line in text.splitlines() if line.strip()]
    appended = len(lines) > 1 and all(line[0] == "{" and line.rstrip()[-1] == "}" for line in lines)
    found = [parse_json(each, path) for each in (lines if appended else [text])]
    results = found[0] if isinstance(found[0], list) else found
    if not results:
        raise MetError("has no results", file=path, fix="give a file that --save-result wrote")
    rows = [_bench_row(each, path) for each in results]
    header = tuple(dict.fromkeys(name for row in rows for name in row))
    columns = {name: column_of([row.get(name, "") for row in rows]) for name in header}
    return Sheet(path, header, columns, None)


def _bench_row(result: Any, path: Path) -> dict[str, str]:
    if not isinstance(result, dict) or "total_input_tokens" not in result:
        fix = "give a file that its --save-result wrote, or a CSV or Parquet table"
        raise MetError("is not a result of `vllm bench serve`", file=path, fix=fix)
    given = {plain_name(key): value for key, value in result.items() if value is not None}

    given |= {name: given[flag] for flag, name in _FLAG_NAMES.items() if flag in given}

    def positive(key: str) -> float:
        value = given.get(key)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e15:
            cause = "is missing" if value is None else f"{str(value)[:40]} is not a positive number"
            raise MetError(
                cause,
                file=path,
                field=key,
                fix="give the file as vLLM saved it, of a run whose requests succeeded",
            )
        return value

    if "device" not in given:
        raise MetError("does not say which GPU it ran on", file=path, fix=_METADATA_FIX)
    completed = positive("completed")
    if "max_concurrency" in given and given.get("request_rate", "inf") == "inf":
        concurrency = min(positive("max_concurrency"), completed)
    else:  # Little's law
        later_tokens = positive("total_output_tokens") / completed - 1
        request_ms = positive("mean_ttft_ms") + later_tokens * positive("mean_tpot_ms")
        concurrency = completed / positive("duration") * request_ms / 1e3
    row = {
        "model": given.get("model_id", ""),
        "device": given["device"],
        "engine": "vllm",
        "input_tokens": round(positive("total_input_tokens") / completed),
        "output_tokens": round(positive("total_output_tokens") / completed),
        "concurrency": max(round(concurrency), 1),
        **{name: positive(f"mean_{name}") for name in TIME_COLUMNS if f"mean_{name}" in given},
        **{name: given[name] for name in sorted(SERVING_COLUMNS) if name in given},
    }
    return {name: it if isinstance(it, str) else json.dumps(it) for name, it in row.items()}
