"""The rules against the kernels that the engines really ran."""

import csv
import re
from collections import Counter
from itertools import product

import pytest

from met.engines.query import Query
from tests.engines import queries as q

SCHEMES = {"bf16": q.BF16, "fp8_block": q.FP8_BLOCK, "nvfp4": q.NVFP4_CT}
# The tables do not record a model's activation or routing, so any of these may explain a row.
EXPERTS = [{"activation": each} for each in ("silu", "gelu_tanh", "swiglu_oai", "situ")]


def sizes(shapes, name, default):
    """The listed values of a dimension, or both ends of its range."""
    found = re.search(rf"\b{name}=(\S+)", shapes)
    return [int(each) for each in re.split(r"\||\.\.", found[1])] if found else [default]


def alternatives(row):
    """For each shape that the row names, the queries of which one must pick its kernel."""
    shapes, kind = row["shapes"], row["format"]
    cache = {"kv_format": row["kv_format"]}
    if row["op"] == "gemm":
        scheme = SCHEMES.get(kind, q.FP8_CHANNEL)
        corners = list(product(sizes(shapes, "n", 0), sizes(shapes, "k", 0)))
        for rows in sizes(shapes, "m", 1):
            yield [q.linear(scheme, rows=rows, n=n, k=k) for n, k in corners]
    elif row["op"].startswith("attention"):
        mode = row["op"].removeprefix("attention_")
        for size, rows in product(sizes(shapes, "head_dim", 0), sizes(shapes, "query_tokens", 1)):
            yield [q.attention(size, mode=mode, rows=rows, **cache)]
    elif row["op"] == "mla":
        for rows in sizes(shapes, "query_tokens", 1):
            yield [q.mla(mode=row["phase"], rows=rows, **cache)]
    elif row["op"] == "moe":
        mxfp4 = q.MXFP4_CT if "compressedtensors" in row["kernel"] else q.MXFP4_GPT_OSS
        others = {"fp8": q.FP8_MODELOPT, "w4a16_mxfp4": mxfp4, "w4a8_mxfp4_mxfp8": q.MXFP4_A8}
        for ranks in sizes(shapes, "moe_ep", 1):
            yield [q.moe((SCHEMES | others)[kind], moe_ep=ranks, **each) for each in EXPERTS]
    elif row["op"] == "linear_attention":
        op = "conv1d" if row["stage"] == "conv" else "gated_delta"
        yield [Query(op=op, mode=row["phase"], head_dim=128)]
    else:
        yield [Query(op="all_reduce", tp=2)]


def agrees(catalog, row):
    choose = catalog(row["device"]).choose
    return all(
        any(row["kernel"] in choose(query).timed_as for query in queries)
        for queries in alternatives(row)
    )


@pytest.fixture(scope="module")
def observed(shared):
    with (shared / "measurements" / "kernels_observed.csv").open() as stream:
        return list(csv.DictReader(stream))


def test_the_rules_pick_every_observed_kernel_but_those_that_the_doc_explains(catalog, observed):
    assert len(observed) >= 274
    differing = Counter(row["kernel"] for row in observed if not agrees(catalog, row))
    assert differing == {"TRTLLM_RAGGED": 9, "vLLM_custom_eager": 7}


def test_a_row_moved_to_another_class_disagrees(catalog, observed):
    row = next(each for each in observed if each["kernel"].startswith("FlashInferCuteDsl"))
    assert agrees(catalog, row)
    assert not agrees(catalog, row | {"device": "h100-sxm"})


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_every_timed_as_label_is_in_the_timing_tables(catalog, shared, engine):
    parquet = pytest.importorskip("pyarrow.parquet")
    labels = set()
    for path in (shared / "measurements" / "kernels").glob("*.parquet"):
        only = [("engine", "in", [engine, "nccl"])]
        labels |= set(
            parquet.read_table(path, columns=["kernel"], filters=only)[0].unique().tolist()
        )
    rules = catalog("h100-sxm", engine).rules
    outcomes = [each for rule in rules for each in (rule.outcome, *(it for _, it in rule.cases))]
    named = {label for each in outcomes for label in each.timed_as}
    assert named <= labels
    unclaimed = {each for each in labels - named if not each.endswith("_eager")}
    assert unclaimed == ({"TRTLLM_RAGGED"} if engine == "vllm" else set())
