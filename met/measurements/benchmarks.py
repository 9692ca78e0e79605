"""Read the result files of benchmark tools."""

import json
from pathlib import Path
from typing import Any

from met.errors import MetError
from met.files import parse_json, plain_name, read_text
from met.measurements.serving_rows import SERVING_COLUMNS, TABLE_NAMES, TIME_COLUMNS
from met.measurements.timings import MAX_TABLE_BYTES, Sheet, column_of


def read_bench_results(path: Path) -> Sheet:
    """Read one result, a list of them, or one on each line as `--append-result` writes them."""
    text = read_text(path, MAX_TABLE_BYTES)
    lines = [line for line in text.splitlines() if line.strip()]
    appended = len(lines) > 1 and all(line[0] == "{" and line.rstrip()[-1] == "}" for line in lines)
    documents = [parse_json(part, path) for part in (lines if appended else [text])]
    results = documents[0] if isinstance(documents[0], list) else documents
    if not results:
        raise MetError("has no results", file=path, fix="give a file that --save-result wrote")
    rows = [_bench_row(result, path) for result in results]
    header = tuple(dict.fromkeys(name for row in rows for name in row))
    columns = {name: column_of([row.get(name, "") for row in rows]) for name in header}
    return Sheet(path, header, columns, None)


def _bench_row(result: Any, path: Path) -> dict[str, str]:
    if not isinstance(result, dict) or "total_input_tokens" not in result:
        fix = "give a file that its --save-result wrote, or a CSV or Parquet table"
        raise MetError("is not a result of `vllm bench serve`", file=path, fix=fix)
    given = {plain_name(key): value for key, value in result.items() if value is not None}
    for key, column in (*TABLE_NAMES.items(), ("tensor_parallel_size", "tp")):
        if key in given:
            given.setdefault(column, given.pop(key))

    def positive(key: str) -> float:
        value = given.get(key)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e15:
            cause = "is missing" if value is None else f"{str(value)[:40]} is not a positive number"
            fix = "give the file as vLLM saved it, of a run whose requests succeeded"
            raise MetError(cause, file=path, field=key, fix=fix)
        return value

    if "device" not in given:
        fix = "run the benchmark with --metadata device=ID engine=vllm tp=N, or add those keys"
        raise MetError("does not say which GPU it ran on", file=path, fix=fix)
    completed = positive("completed")
    if "max_concurrency" in given and given.get("request_rate", "inf") == "inf":
        concurrency = min(positive("max_concurrency"), completed)
    else:  # Little's law gives the mean number of requests in flight.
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
    return {name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in row.items()}
