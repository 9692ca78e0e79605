"""Read the results of benchmark tools as rows of a serving table."""

import json
from math import fsum
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from met.csv_files import plain_name
from met.errors import MetError
from met.files import KERNELS, at, convert, parse_json, read_text, read_versioned_toml
from met.measurements.serving_rows import SERVING_COLUMNS, TABLE_NAMES
from met.measurements.timings import MAX_TABLE_BYTES, Sheet, column_of

Row = dict[str, Any]
_EVEN_BURSTINESS = 1000  # Gaps from a gamma of this shape are nearly equal.
# If fewer than this share of a run's requests were in flight at a time, they were not one wave.
_WAVE_SHARE = 0.1
_AS_SAVED = "give the file as the tool saved it, of a run whose requests succeeded"


class _Tool(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    mark: str  # Only this tool's files, or those of a tool after it, have a value here.
    statistics: dict[str, str]
    times: dict[str, list[str]]  # A statistic's name takes the place of `{}`.
    columns: dict[str, list[str]]
    runs: str = ""
    engine: str = "vllm"
    in_seconds: tuple[str, ...] = ()
    server_info: tuple[str, ...] = ()


def read_bench_results(path: Path) -> Sheet:
    rows = result_rows(read_text(path, MAX_TABLE_BYTES), path)
    if not all("device" in row for row in rows):
        fix = "run the benchmark with --metadata device=ID engine=vllm tp=N, or add those keys"
        raise MetError("does not say which GPU it ran on", file=path, fix=fix)
    return sheet_of(rows, path)


def sheet_of(rows: list[Row], path: Path) -> Sheet:
    def cell(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value)

    header = tuple(dict.fromkeys(name for row in rows for name in row))
    columns = {name: column_of([cell(row.get(name, "")) for row in rows]) for name in header}
    return Sheet(path, header, columns, None)


def result_rows(text: str, path: Path) -> list[Row]:
    """Read one result, a list of them, or one on each line as `--append-result` writes them."""
    lines = [line for line in text.split("\n") if line.strip()]
    appended = len(lines) > 1 and all(line[0] == "{" and line.rstrip()[-1] == "}" for line in lines)
    documents = [parse_json(part, path) for part in (lines if appended else [text])]
    results = documents[0] if isinstance(documents[0], list) else documents
    source = KERNELS / "benchmarks.toml"
    tools = convert(read_versioned_toml(source)["tool"], list[_Tool], source)
    try:
        if at(results, "0.metadata.worker_id"):
            results = [_aiperf_summary(results)]
        rows = [row for result in results for row in _rows(result, tools)]
    except MetError as error:
        raise error.at(file=path) from None
    if not rows:
        raise MetError("has no results", file=path, fix="give a file that --save-result wrote")
    return rows


def _positive(data: Any, *paths: str) -> float:
    value = at(data, *paths)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e20:
        cause = "is missing" if value is None else f"{str(value)[:40]} is not a positive number"
        raise MetError(cause, field=paths[0], fix=_AS_SAVED)
    return value


def _rows(result: Any, tools: list[_Tool]) -> list[Row]:
    named = result.items() if isinstance(result, dict) else ()
    given = {plain_name(key): value for key, value in named if value is not None}
    tool = next((tool for tool in tools if at(given, tool.mark) is not None), None)
    if tool is None:
        cause = "is not a result of `vllm bench serve`, SGLang's benchmark, guidellm or AIPerf"
        raise MetError(cause, fix="give the JSON that one of them saved, or a table")
    for key, column in (*TABLE_NAMES.items(), ("tensor_parallel_size", "tp")):
        if key in given:
            given.setdefault(column, given.pop(key))
    runs = convert(given[tool.runs], list[Row], "", tool.runs) if tool.runs else [given]
    rows = [_row(given | run, tool) for run in runs]
    # A key with a column's name is the user's own word on the run, unless the tool writes it too.
    own = SERVING_COLUMNS - {"num_prompts", "request_rate", "burstiness", "concurrency"}
    metadata = {name: given[name] for name in sorted(own) if name in given}
    return [row | metadata for row in rows]


def _row(run: Row, tool: _Tool) -> Row:
    def said(column: str) -> Any:
        return at(run, *tool.columns.get(column, ()))

    def positive(column: str) -> float:
        return _positive(run, *tool.columns[column])

    def mean(column: str) -> float:
        is_total = column not in tool.columns
        return positive(f"total_{column}") / requests if is_total else positive(column)

    requests, times = round(positive("num_prompts")) or 1, {}
    for name, paths in tool.times.items():
        for statistic, key in tool.statistics.items():
            places = [path.format(key) for path in paths]
            # A run of single tokens has no TPOT, and the tools write 0 for it.
            if at(run, *places) not in ((None,) if name == "ttft" else (None, 0)):
                column = f"{name}_ms" if statistic == "mean" else f"{name}_{statistic}_ms"
                times[column] = _positive(run, *places) * (1e3 if name in tool.in_seconds else 1)
    outputs, backend = mean("output_tokens"), str(said("backend"))
    is_equal = abs(outputs - round(outputs)) < 1e-9
    row: Row = {
        "model": said("model") or "",
        "engine": next((one for one in ("sglang", "vllm") if backend.startswith(one)), tool.engine),
        "input_tokens": max(round(mean("input_tokens")), 1),
        "output_tokens": max(round(outputs), 1),
        "lengths": "equal" if is_equal else "varied",
        "num_prompts": requests,
    }
    if run.keys() & {"device", "equal_lengths"}:  # Metadata for met says if lengths were equal.
        del row["lengths"]
    if said("duration_s") is not None:
        row["requests_per_s"] = requests / positive("duration_s")
        row["output_tokens_per_s"] = row["requests_per_s"] * outputs
    limit = min(round(positive("concurrency")), requests) if said("concurrency") else None
    rate = said("request_rate")
    rate = None if rate in (None, "inf", "trace", float("inf")) else positive("request_rate")
    is_even = said("pacing") == "constant" or said("burstiness") in ("inf", float("inf"))
    shape = _EVEN_BURSTINESS if is_even else positive("burstiness") if said("burstiness") else 1
    row |= _pacing(row | times, limit, rate, shape)
    info = {key: at(run, f"server_info.{key}") for key in tool.server_info}
    flags = ";".join(f"{key}={value}" for key, value in info.items() if value is not None)
    others = {
        "engine_version": said("engine_version"),
        "failed": said("failed") and round(positive("failed")),
        "server_flags": flags,
    }
    return row | times | {name: value for name, value in others.items() if value}


def _pacing(row: Row, limit: int | None, rate: float | None, shape: float) -> Row:
    """How requests were sent. `concurrency` is the limit, or else the mean number in flight."""
    paced = {"request_rate": rate, "burstiness": shape} if rate else {}
    if limit and not (rate and limit == row["num_prompts"]):
        return {"load": "closed", "concurrency": limit, **paced}
    if "requests_per_s" not in row:
        raise MetError("is missing", field="duration", fix=_AS_SAVED)
    later_ms = (row["output_tokens"] - 1) * row.get("tpot_ms", 0)
    request_ms = row.get("e2e_ms", row.get("ttft_ms", 0) + later_ms)
    in_flight = max(round(row["requests_per_s"] * request_ms / 1e3), 1)  # This is Little's law.
    if not rate and in_flight >= _WAVE_SHARE * row["num_prompts"]:
        return {"load": "burst", "concurrency": row["num_prompts"]}
    paced = paced or {"request_rate": row["requests_per_s"]}
    load = "poisson" if shape == 1 else "gamma"
    # The tool says that it had no limit, so none may be inferred from the times that it measured.
    return {"load": load, "concurrency": in_flight, "uncapped": True, **paced}


def _aiperf_summary(records: list[Any]) -> Row:
    """Sum up AIPerf's file of single requests, as its summary does. The load is not in it."""
    served = [record for record in records if not at(record, "error")]
    if not served:
        raise MetError("has no request that succeeded", fix=_AS_SAVED)
    summary: Row = {"request_count": {"avg": len(served)}}
    summary["error_request_count"] = {"avg": len(records) - len(served)}
    names = "ttft time_to_first_token inter_token_latency request_latency"
    for name in (*names.split(), "input_sequence_length", "output_sequence_length"):
        path = f"metrics.{name}.value"
        if values := [_positive(one, path) for one in served if at(one, path)]:
            ranked = {f"p{rank}": float(np.percentile(values, rank)) for rank in (50, 90, 95, 99)}
            summary[name] = {"avg": fsum(values) / len(values), **ranked}
    sent = "metadata.request_start_ns", "metadata.timestamp_ns"
    starts_ms = [_positive(one, *sent) / 1e6 for one in served]
    spans_ms = [_positive(one, "metrics.request_latency.value") for one in served]
    duration_ms = max(map(float.__add__, starts_ms, map(float, spans_ms))) - min(starts_ms) or 1
    clients = max(round(fsum(spans_ms) / duration_ms), 1)
    summary["benchmark_duration"] = {"avg": duration_ms / 1e3}
    return summary | {"input_config": {"loadgen": {"concurrency": clients}}}
