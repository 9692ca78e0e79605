import json

import pytest

from met.errors import MetError
from met.serving import traces
from met.serving.traces import read_trace

OURS = "arrival_s,input_tokens,output_tokens\n10,100,7\n11.5,600,9\n"


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def request(timestamp, inputs, outputs, **more):
    return {"timestamp": timestamp, "input_length": inputs, "output_length": outputs, **more}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        path = tmp_path / "trace"
        path.write_bytes(text.encode(encoding))
        return read_trace(path)

    return read


def rows(traffic):
    return list(zip(traffic.arrivals_s, traffic.input_tokens, traffic.output_tokens, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        OURS,
        "arrival_ms,input_tokens,output_tokens\n1500,600,9\n0,100,7\n",
        "Monday\n\nArrival (s);Input Tokens;Output Tokens\r\n10;100;7\r\n;;\r\n11,5;600;9\r\n",
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        "2023-12-31 23:59:59.2500000,100,7\n2024-01-01 01:00:00.75+01:00,600,9\n",
        "Timestamp,Model,Request tokens,Response tokens\n5,a,100,7\n6,a,50,0\n6.5,a,600,9\n",
        "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,100.0,7\n# noon\n1.5,6e+02,9\n",
        lines(request(0, 100, 7, hash_ids=[0]), request(1500, 600, 9, hash_ids=[0, 1])),
        lines(request(0, 100, 7, chat_id=0), request(1.5, 600, 9, chat_id=1)),
        json.dumps([request(0, 100, 7), request(1500, 600, 9)], indent=2),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_format_gives_the_same_requests(read, text, encoding):
    traffic, _ = read(text, encoding)
    assert rows(traffic) == [(0, 100, 7), (1.5, 600, 9)]


def test_a_file_of_lengths_has_no_arrivals(read):
    traffic, findings = read("input_length,output_length\n100,7\n")
    assert (list(traffic.input_tokens), list(traffic.arrivals_s), findings) == ([100], [], ())


@pytest.mark.parametrize("block", [16, 64, 100, 512])
def test_the_block_size_follows_from_the_counts(read, block):
    sizes = (block, 200 * block, 200 * block + 1, 3 * block - 1)
    records = [request(0, size, 1, hash_ids=list(range(-(-size // block)))) for size in sizes]
    traffic, _ = read(lines(*records))
    assert traffic.block_tokens == block
    assert list(traffic.blocks_of(3)) == [0, 1, 2]


def test_failed_requests_are_counted(read):
    assert read(OURS)[1] == ()
    [finding] = read(OURS + "12,5,0\n13,0,0\n")[1]
    assert finding.code == "trace_failed_requests"
    assert " 2 failed" in finding.text


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is empty"),
        ("arrival_s,input_tokens,output_tokens\n", "has no requests"),
        ("arrival_s,input_tokens\n0,5\n", "trace:1: has no column output_tokens"),
        (OURS + "12,-5,3\n", "trace:4: row 3, input_tokens: '-5' is not a count"),
        (OURS + "12,5,many\n", "trace:4: row 3, output_tokens: 'many'"),
        (OURS + "12,1.000,3\n", "'1.000' is not a count"),
        (OURS + "12,1,000,3\n", "trace:4: row 3: has 4 cells"),
        (OURS + "12,5\n", "row 3, output_tokens: is missing"),
        (OURS + "-1,5,3\n", "row 3, arrival_s: '-1' is not a time"),
        (OURS + "#N/A,5,3\n", "'#N/A' is not a time"),
        (OURS + "nan,5,3\n", "'nan' is not a time"),
        (OURS + "1700000000000,5,3\n", "in another unit than s"),
        ("time,input_tokens,output_tokens\n3,5,5\n", "row 1, time: has a number with no unit"),
        (lines(request(0.5, 5, 5)), "has a number with no unit"),
        (lines(request(1_700_000_000, 5, 5)), "in another unit than ms"),
        (lines(request(0, True, 5)), "'True' is not a count"),
        (lines(request(0, 5, 5)) + "{broken\n", "trace:2: is not a request"),
        (lines(request(0, 5, 5, hash_ids=["a"])), "is not a list of block ids"),
        (
            lines(request(0, 999, 5, hash_ids=[1]), request(0, 40, 5, hash_ids=[1, 2, 3])),
            "row 2, hash_ids: has 3 ids for 40 tokens",
        ),
    ],
)
def test_bad_input_gets_one_error_with_its_row(read, text, said):
    with pytest.raises(MetError) as caught:
        read(text)
    assert said in str(caught.value)


@pytest.mark.parametrize(("limit", "value"), [("MAX_REQUESTS", 2), ("MAX_TRACE_BYTES", len(OURS))])
def test_a_trace_past_a_limit_is_refused(read, monkeypatch, limit, value):
    monkeypatch.setattr(traces, limit, value)
    assert len(read(OURS)[0]) == 2
    with pytest.raises(MetError, match="limit"):
        read(OURS + "12,5,3\n")


@pytest.mark.parametrize(
    ("name", "requests", "second_s", "block_tokens"),
    [
        ("traffic/azure-2023-conv.csv", 19_366, 4.314579, 0),
        ("traffic/vidur-splitwise-conv.first500.csv", 500, 4.314579, 0),
        ("traffic/burstgpt-1.quoted3.csv", 3, 40, 0),
        ("traffic/burstgpt-3.quoted1.csv", 1, None, 0),
        ("traffic/bailian-thinking.quoted1.jsonl", 1, None, 16),
        ("traffic/mooncake-conversation.first4000.jsonl", 4000, 0, 512),
        ("traffic/mooncake-synthetic.first1000.jsonl", 1000, 0, 512),
        ("traffic/mlperf-cnn-dailymail-lengths.csv", 13_368, None, 0),
    ],
)
def test_published_traces_are_read(shared, name, requests, second_s, block_tokens):
    traffic, _ = read_trace(shared / name)
    assert (len(traffic), traffic.block_tokens) == (requests, block_tokens)
    if second_s is not None:
        assert traffic.arrivals_s[1] == pytest.approx(second_s, abs=1e-5)
