import csv
import io
import json

import pytest

HEADER = "device,engine,format,m,n,k,latency_us\n"
ROW = "h100-sxm,vllm,bf16,16,4096,4096,15.5\n"
OWN_CARD = """schema = 1
[[device]]
id = "my-card"
class = "ada"
arch = "sm_89"
mma_family = "mma_sync"
sms = 60
memory_mib = 24000
dram_gb_per_s = 500
source = "test"
peak_tflops = { bf16 = 100 }
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="table.csv", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return path

    return write


@pytest.fixture
def predict(met):
    def predict(*arguments):
        outcome = met("cost", "predict", *arguments)
        assert outcome.code == 0, outcome.err
        return list(csv.DictReader(io.StringIO(outcome.out)))

    return predict


def timings(device, widths):
    """A slow machine: 20 us to launch, 200 GB/s and 40 TFLOPS."""
    return HEADER + "".join(
        f"{device},vllm,bf16,{m},{n},{k},{20 + 2 * n * k / 200e3 + 2 * m * n * k / 40e6:.2f}\n"
        for n in widths
        for k in widths
        for m in (1, 8, 64, 256, 1024, 4096)
    )


def test_predict_keeps_rows_in_order_and_says_why_one_has_no_price(write, predict):
    rows = predict(
        write(
            "note,device,format,m,n,k\n"
            '"=1+1, ""x""",H100,bf16,1,4096,4096\n'
            "b,h999,bf16,1,4096,4096\n"
            "c,l4,bf16,1,4096,4096\n"
            "d,l4,bf17,1,4096,4096\n"
            "e,l4,bf16,-1,4096,4096\n"
            "f,H100,bf16,9000000,4096,4096\n"
            "g,l4,bf16,1e12,1e12,1e12\n"
        )
    )
    assert [row["note"] for row in rows] == ['\'=1+1, "x"', *"bcdefg"]
    assert [row["basis"] for row in rows] == [
        "measured",
        "",
        "borrowed",
        "",
        "",
        "extrapolated",
        "",
    ]
    for row, words in zip(rows, ["", "h999", "", "bf16?", "'-1'", "", "39 hours"], strict=True):
        assert words in row["reason"]
        assert bool(row["reason"]) == (row["estimate_us"] == "") == (row["upper_us"] == "")
    assert 10 < float(rows[0]["estimate_us"]) < float(rows[0]["upper_us"]) < 20


def test_predict_prices_block_fp8_as_it_was_timed(write, predict):
    rows = [f"h100-sxm,{engine},fp8_block,4,1024,1024,1\n" for engine in ("vllm", "sglang")]
    vllm, sglang = (float(row["estimate_us"]) for row in predict(write(HEADER + "".join(rows))))
    assert 50 < vllm < 70
    assert sglang < 8


def test_predict_counts_a_cached_prefix(write, predict):
    header = "device,format,heads,kv_heads,head_dim,batch,query_tokens,kv_tokens\n"
    rows = [f"h100-sxm,bf16,32,8,128,1,2048,{total}\n" for total in (2048, 16384)]
    fresh, continued = predict(write(header + "".join(rows)))
    roofline_us = 4 * 32 * 128 * (16384**2 - 14336**2) / 2 / 989.5e6
    assert roofline_us < float(continued["estimate_us"]) < 15 * float(fresh["estimate_us"])  # pairs
    assert (fresh["basis"], continued["basis"]) == ("measured", "borrowed")


def test_predict_writes_a_file_that_it_can_read_again(met, write, predict):
    path = write(HEADER + ROW)
    summary = met("cost", "predict", path, "--out", "out.csv", "--format", "json").json
    assert (summary["rows"], summary["priced"]) == (1, 1)
    assert predict("out.csv") == predict(path)
    assert met("cost", "predict", path, "--out", path).refused("new .csv")
    assert path.read_text() == HEADER + ROW


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ((HEADER + ROW).replace("\n", "\r\n"), "utf-16"),
        ((HEADER + ROW).replace(",", ";").replace(".", ","), "utf-8-sig"),
        (HEADER + "# A padded comment" + "," * HEADER.count(",") + "\n" + ROW, "utf-8"),
        ("My timings\n\n" + (HEADER.upper() + "\n" + ROW).replace(",", "\t") + "\t\t\n", "cp1252"),
        ((HEADER.replace("latency_us", "Latency (us)") + ROW).replace(",", ", "), "utf-8"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(met, write, text, encoding):
    clean = met("cost", "score", write(HEADER + ROW, "clean.csv"), "--format", "json").json
    assert clean["scores"][0]["priced"] == 1
    assert met("cost", "score", write(text, encoding=encoding), "--format", "json").json == clean


def test_a_spreadsheets_error_is_not_skipped_as_a_comment(met, write):
    assert met("cost", "score", write(HEADER + ROW + "#REF!\n")).refused("table.csv:3", "row 2")


@pytest.mark.parametrize("command", [("score",), ("fit", "--out", "fitted")])
@pytest.mark.parametrize("time", ["0", "-3", "fast", "", "nan", "inf", "1e-9"])
def test_a_bad_time_is_reported_with_its_row(met, write, command, time):
    path = write(HEADER + ROW + ROW.replace("15.5", time))
    assert met("cost", *command, path).refused("table.csv:3", "row 2, latency_us")
    assert not (path.parent / "fitted").exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (HEADER.replace(",k,", ",depth,") + ROW, "no column k"),
        (HEADER.replace("latency_us", "time") + ROW, "no column latency_us"),
        (HEADER.replace("engine", "m") + ROW, "twice"),
        (HEADER, "no rows"),
        ("", "is empty"),
        ("a,b\n1,2\n", "no known table"),
        (HEADER + "h100-sxm,vllm\n", "has 2 cells"),
        (HEADER + '"' + ROW, "not valid CSV"),
        ("PAR1 cut short", "not a Parquet table"),
    ],
)
def test_a_broken_table_is_refused(met, write, text, words):
    assert met("cost", "score", write(text)).refused("table.csv", words)


def test_bad_options_are_refused(met, write):
    path = write(HEADER + ROW)
    assert met("cost", "score", path, "--alpha", "1").refused("alpha")
    assert met("cost", "score", path, "--checkpoints", "nowhere").refused("not a folder")
    assert met("cost", "fit", path, "--out", path).refused("not a folder")
    assert met("cost", "fit", write(HEADER + "x" + ROW), "--out", "x").refused("row 1, device")


@pytest.mark.parametrize("device", ["h100-sxm", "my-card"])
def test_a_teams_fit_overrides_ours_on_shapes_that_it_never_timed(met, write, predict, device):
    write(OWN_CARD, "kernels/DEVICES.toml")
    unseen = write(timings(device, (1536, 3072, 6144)), "unseen.csv")
    other = write(HEADER + ROW.replace("h100-sxm", "b200"), "other.csv")

    def error():
        return met("cost", "score", unseen, "--format", "json").json["scores"][0]["median_error"]

    before, untouched = error(), predict(other)
    timed = write(timings(device, (1024, 2048, 4096, 8192)))
    assert met("cost", "fit", timed, "--out", "kernels/calibration").code == 0
    assert before > 0.4
    assert error() < 0.05
    assert {row["basis"] for row in predict(unseen)} == {"measured"}
    assert predict(other) == untouched


def test_a_fit_is_repeatable_keeps_earlier_series_and_states_its_level(met, write):
    def fit(device, out):
        table = write(timings(device, (1024, 4096)))
        return met("cost", "fit", table, "--out", out, "--format", "json").json["fits"][0]

    assert fit("l4", "a")["bound_level"] == 0.8  # four families reach 4/5
    fit("l4", "b")
    first, second = (write("").parent / folder / "gemm.json" for folder in "ab")
    assert first.read_bytes() == second.read_bytes()
    fit("t4", "a")
    assert [each["device"] for each in json.loads(first.read_text())["series"]] == ["l4", "t4"]


def test_one_timing_moves_the_estimate_but_earns_no_tight_bound(met, write, predict):
    write("schema = 1\n", "kernels/DEVICES.toml")
    table = write(HEADER + ROW.replace("15.5", "31"))
    assert met("cost", "fit", table, "--out", "kernels").code == 0
    [row] = predict(table)
    assert float(row["estimate_us"]) == pytest.approx(31, rel=0.05)
    assert float(row["upper_us"]) > 1.3 * 31


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda file: file.update(schema=2), "schema"),
        (lambda file: file["residuals"].update(family=[1, 3, 2]), "not sorted"),
        (lambda file: file["residuals"].update(family=[]), "no residuals"),
        (lambda file: file["series"][0]["coefficients"].pop(), "series[0]"),
        (lambda file: file["series"][0].update(rows="many"), "series[0].rows"),
    ],
)
def test_a_damaged_calibration_is_refused(met, write, change, words):
    tree = write("schema = 1\n", "kernels/DEVICES.toml").parent
    table = write(HEADER + ROW)
    met("cost", "fit", table, "--out", tree)
    stored = json.loads((tree / "calibration/gemm.json").read_text())
    change(stored)
    (tree / "calibration/gemm.json").write_text(json.dumps(stored))
    assert met("cost", "predict", table).refused("gemm.json", words)


@pytest.mark.parametrize("name", ["mla", "linear_attention", "all_reduce", "collectives"])
def test_the_shipped_calibration_prices_every_measured_row(met, shared, name):
    table = shared / f"measurements/kernels/{name}.parquet"
    score = met("cost", "score", table, "--format", "json").json["scores"][0]
    assert (score["table"], score["priced"]) == (name, score["rows"])
    assert score["median_error"] < 0.04
    assert score["coverage"] > 0.88


def test_a_refit_reproduces_a_shipped_file(shared):
    from met.tree import BUILT_IN
    from tools.calibration.kernels import table_text

    assert table_text("collectives") == (BUILT_IN / "calibration/collectives.json").read_text()


def test_a_misspelt_engine_is_not_priced_and_its_row_is_named(met, tmp_path):
    path = tmp_path / "gemm.csv"
    rows = [f"h100-sxm,{engine},bf16,16,4096,4096,15.2" for engine in ("vllm", "vlm", "tgi")]
    path.write_text("\n".join(["device,engine,format,m,n,k,latency_us", *rows]))
    _, known, misspelt, other = met("cost", "predict", path).out.splitlines()
    assert "did you mean vllm?" in misspelt
    assert ("measured" in known, "borrowed" in other) == (True, True)
    scored = met("cost", "score", path, "--format", "json").json
    assert scored["scores"][0]["priced"] == 2
    assert "row 2, engine" in scored["notes"][0]
