"""The replay's judgement. Each harmless difference has a control that is not harmless."""

import json

import pytest

from tools.replay.accepted import Accepted, excuse, read_accepted
from tools.replay.compare import Difference, Kind, compare
from tools.replay.runner import CRASHED, ROOT, run_case

REPORT = """\
Fits    yes: 9.79 requests of 40,960 tokens
attn    36  bf16  flash_attn_3  native  45.32 us
Note    Raise --max-num-seqs; no run had over 512.
"""
DATA = {
    "fits": True,
    "groups": [{"kernel": "marlin", "time_us": 2.5}],
    "command": "vllm serve m",
    "notes": ["It is off by 1.2 GiB.", "A guess."],
}
PLAN = 'schema 1\nplan runs=true\n# site kernel\ngroup head marlin\nnote "A guess."\nend\n'
PAGE = "<!doctype html><style>p{margin:1px}</style><tr><td>Fits</td><td>yes</td></tr>"


def judge(old, new, name="stdout"):
    return max((each.kind for each in compare({name: old}, {name: new})), default=Kind.IDENTICAL)


def test_only_the_same_bytes_are_identical():
    assert judge(REPORT, REPORT) is Kind.IDENTICAL
    assert judge('{"a": 1}', '{"a":1}') is Kind.REWORDED


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("requests of", "concurrent requests, each of", Kind.REWORDED),
        ("40,960", "40960", Kind.REWORDED),
        ("; no run had over 512", ", as 512 is the most\n        of all 9 runs", Kind.REWORDED),
        ("attn    36", "attn      36", Kind.REWORDED),
        ("9.79", "9.78", Kind.CHANGED),
        ("9.79 requests of", "9.78 concurrent requests of", Kind.CHANGED),
        ("9.79 requests of 40,960", "40,960 requests of 9.79", Kind.CHANGED),
        ("yes:", "no:", Kind.CHANGED),
        ("flash_attn_3", "flash_attn_2", Kind.CHANGED),
        ("native", "weight_only", Kind.CHANGED),
        (" us", " ms", Kind.CHANGED),
        ("--max-num-seqs", "--max-seqs", Kind.CHANGED),
    ],
)
def test_text_may_change_its_words_but_not_its_facts(old, new, kind):
    assert judge(REPORT, REPORT.replace(old, new)) is kind


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"verdict": "yes"}, Kind.ADDED),
        ({"groups": [{"kernel": "marlin", "time_us": 2.5, "why": ""}]}, Kind.ADDED),
        ({"notes": ["This is a guess, which may be off by 1.2 GiB."]}, Kind.REWORDED),
        ({"notes": ["A guess."]}, Kind.CHANGED),
        ({"fits": False, "verdict": "no"}, Kind.CHANGED),
        ({"fits": 1}, Kind.CHANGED),
        ({"groups": []}, Kind.CHANGED),
        ({"groups": [{"kernel": "marlin"}]}, Kind.CHANGED),
        ({"groups": [{"kernel": "machete", "time_us": 2.5}]}, Kind.CHANGED),
        ({"command": "sglang serve m"}, Kind.CHANGED),
    ],
)
def test_json_may_gain_keys_but_keeps_its_values(change, kind):
    assert judge(json.dumps(DATA), json.dumps(DATA | change)) is kind


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ("a,b\n1,2\n", "a,b,c\n1,2,3\n", Kind.ADDED),
        ("a,b\n1,2\n", "a,c\n1,2\n", Kind.CHANGED),
        (PLAN, PLAN.replace("kernel", "kernel rule").replace("marlin", "marlin r"), Kind.ADDED),
        (PLAN, PLAN.replace("A guess", "It is guessed"), Kind.REWORDED),
        (PLAN, PLAN.replace("marlin", "machete"), Kind.CHANGED),
        (PLAN, PLAN.replace("true", "false"), Kind.CHANGED),
        (PAGE, PAGE.replace("1px", "2px"), Kind.REWORDED),
        (PAGE, PAGE.replace("yes", "no"), Kind.CHANGED),
        ('{"a": 1}', "a is 1", Kind.CHANGED),
        ("Error: it failed", "", Kind.CHANGED),
    ],
)
def test_each_format_is_compared_by_its_own_structure(old, new, kind):
    assert judge(old, new) is kind


def test_an_exit_code_or_a_lost_file_is_a_change():
    assert judge("0", "1", "exit") is Kind.CHANGED
    assert [each.kind for each in compare({"file a": ""}, {})] == [Kind.CHANGED]
    assert [each.kind for each in compare({}, {"file a": ""})] == [Kind.ADDED]


def test_an_accepted_answer_excuses_nothing_else():
    entries = [Accepted("abc", ("plan-*",), ("exit: 0 -> 1",), "It must fail.")]
    mended, other = (
        Difference(Kind.CHANGED, "exit: 0 -> 1"),
        Difference(Kind.CHANGED, "exit: 0 -> 2"),
    )
    assert excuse("plan-long", mended, entries).kind is Kind.ACCEPTED
    assert excuse("plan-long", other, entries).kind is Kind.CHANGED
    assert excuse("search-long", mended, entries).kind is Kind.CHANGED


def test_accepted_answers_hold_for_one_base_and_give_a_reason(tmp_path):
    assert all(each.why for each in read_accepted(ROOT / "tools/replay/accepted.toml", "bd79124"))
    path = tmp_path / "accepted.toml"
    path.write_text('[[accepted]]\nbase = "abc"\ncases = []\ndifferences = []\nwhy = "Mended."')
    assert len(read_accepted(path, "abc123")) == 1
    assert read_accepted(path, "def123") == []


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_case_runs_the_given_source_and_records_all_that_it_leaves(tmp_path):
    (tmp_path / "met").mkdir()
    (tmp_path / "met/__init__.py").touch()
    (tmp_path / "met/__main__.py").write_text(
        "import os, sys\n"
        "print(os.getcwd()); print('said', file=sys.stderr)\n"
        "os.rename('given', sys.argv[1]); sys.exit(2)\n"
    )
    (tmp_path / "inputs").mkdir()
    (tmp_path / "inputs/given").write_text("text")
    outputs = run_case(["'a b'", "again"], tmp_path, tmp_path / "inputs")
    assert (outputs["exit 1"], outputs["stdout 1"], outputs["stderr 1"]) == (
        "2",
        "$WORK\n",
        "said\n",
    )
    assert (outputs["file a b"], outputs["file given"]) == ("text", "(deleted)")
    assert outputs["exit 2"] == str(CRASHED)
