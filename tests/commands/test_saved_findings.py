"""Saved plans are compared by their facts and codes, and never by their wording."""

import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from met.commands.diff import compare
from met.commands.findings import findings_html, findings_markdown, findings_text
from met.commands.matrix.build import MATRIX, Cell, Golden, Goldens, cell_markdown, cells_markdown
from met.commands.matrix.plans_folder import find_drifts, write_plans
from met.commands.plan.file import parse_plan, plan_file
from met.commands.plan.text import plan_table
from met.findings import Finding, texts_of, verdict_of
from tests.plans import LLAMA_8B, plan

ROUTINE = Finding("overhead", "assumed", "Overhead is an estimate.", brief="estimated overhead")
DOUBT = Finding("flag", "unknown", "The flag <b>*x*</b> is not known.")
REFUSAL = Finding("too-long", "refused", "It is too long.", "Shorten it.", "max_model_len")
REPORT = "hw/h100/llama.md"


@pytest.fixture(scope="module")
def with_findings():
    document = plan(LLAMA_8B, "h100-sxm")
    return lambda *findings: replace(
        document, verdict=verdict_of(findings), findings=findings, notes=texts_of(findings)
    )


@pytest.fixture
def drifted(tmp_path):
    """Store one plan's goldens, edit them, and list those that another plan finds out of date."""

    def goldens(document):
        cells = (Cell("llama", "h100", REPORT, document),)
        files = {
            "one.plan": Golden(plan_file(document), document),
            REPORT: Golden(cell_markdown(document), document),
            MATRIX: Golden(cells_markdown(cells), None),
        }
        return Goldens(files, cells)

    def paths(stored, fresh, edit=lambda text: text):
        write_plans(tmp_path / "plans", goldens(stored))
        for name in goldens(stored).files:
            path = tmp_path / "plans" / name
            path.write_bytes(edit(path.read_bytes().decode()).encode())
        return {drift.path for drift in find_drifts(tmp_path / "plans", goldens(fresh))}

    return paths


def uncoded(document, *notes):
    return replace(document, verdict=None, findings=(), notes=notes)


def without_starts_column(text):
    return re.sub(r"(?m)^((?:\| [^|]+){3})\| [^|]+", r"\1", text) if "| starts |" in text else text


def test_a_report_shows_refusals_first_and_folds_routine_findings():
    findings = [ROUTINE, replace(ROUTINE, brief="even routing"), DOUBT, REFUSAL]
    assert findings_text(findings).splitlines() == [
        "Refused It is too long. Fix: Shorten it.",
        f"Unknown {DOUBT.text}",
        "Assumes estimated overhead; even routing.",
    ]
    assert ROUTINE.text in findings_text(findings, explain=True)
    assert REFUSAL.text in findings_text([replace(REFUSAL, brief="too long")])
    assert "<b>" not in findings_html(findings) + findings_markdown(findings)


@pytest.mark.parametrize(
    ("finding", "word"), [(ROUTINE, "yes"), (DOUBT, "unknown"), (REFUSAL, "NO")]
)
def test_a_report_and_the_matrix_show_the_verdict(with_findings, finding, word):
    document = with_findings(finding)
    assert f"\nStarts  {word}\n" in plan_table(document)
    assert f"| h100 | 1 | {word} | yes |" in cells_markdown((Cell("m", "h100", REPORT, document),))


def test_a_saved_plan_keeps_its_verdict_and_findings(with_findings):
    saved = parse_plan(plan_file(with_findings(REFUSAL, ROUTINE)), Path("plan"))
    assert (saved.verdict, saved.findings) == ("no", (REFUSAL, ROUTINE))
    assert saved.notes == (REFUSAL.text, ROUTINE.text)


def test_a_saved_plan_is_read_by_its_own_header(with_findings, drifted):
    def with_a_column(text):
        text = text.replace("# site ", "# a comment\n# colour site ")
        return text.replace("\ngroup ", "\ngroup blue ")

    document = with_findings()
    text = plan_file(document)
    assert parse_plan(with_a_column(text), Path("plan")) == parse_plan(text, Path("plan"))
    assert drifted(document, document, with_a_column) == set()
    swapped = parse_plan(text.replace(" site op ", " op site "), Path("plan"))
    assert swapped.groups[0].op == document.groups[0].site != document.groups[0].op


def test_rewording_a_finding_or_a_route_is_no_drift(with_findings, drifted):
    old = with_findings(DOUBT, ROUTINE)
    new = with_findings(replace(DOUBT, text="New.", fix="Do."), replace(ROUTINE, brief=None))
    new = replace(new, routes=tuple(replace(arm, why="it is new") for arm in new.routes))
    assert not compare(old, new).differs
    assert drifted(old, new) == set()


@pytest.mark.parametrize(
    "findings",
    [
        (),
        (replace(ROUTINE, code="other"),),
        (replace(ROUTINE, level="info"),),
        (ROUTINE, replace(ROUTINE, text="More.")),
    ],
)
def test_another_code_level_or_count_is_a_drift(with_findings, drifted, findings):
    assert drifted(with_findings(ROUTINE), with_findings(*findings)) == {"one.plan", REPORT}


def test_a_new_refusal_is_named_and_moves_the_matrix(with_findings, drifted):
    old, new = with_findings(ROUTINE), with_findings(REFUSAL, ROUTINE)
    diff = compare(old, new)
    assert [fact.key for fact in diff.facts] == ["verdict"] and diff.added == (REFUSAL.text,)
    assert drifted(old, new) == {"one.plan", REPORT, MATRIX}


def test_goldens_without_codes_pass_whatever_their_notes(with_findings, drifted):
    new = with_findings(ROUTINE)
    old = uncoded(new, "Older words.")
    assert drifted(old, new, without_starts_column) == set()
    assert compare(
        old, uncoded(new, "Other words.")
    ).differs  # Two such plans have only their text.


@pytest.mark.parametrize(
    ("before", "after", "files"),
    [
        (" torch_linear bf16", " marlin bf16", {"one.plan", REPORT}),
        ("| torch_linear |", "| marlin |", {REPORT}),
        ("linear 32 ", "linear 31 ", {"one.plan", REPORT}),
        ("weights_bytes=", "weights_bytes=1", {"one.plan", REPORT}),
        ("runs=true", "runs=false", {"one.plan", REPORT}),
        ("fits=true", "fits=false", {"one.plan", REPORT}),
        ("**Fits:** yes", "**Fits:** NO", {REPORT}),
        ("| yes | yes |", "| yes | NO |", {MATRIX}),
        (" GiB", "1 GiB", {REPORT, MATRIX}),
    ],
)
def test_goldens_without_codes_fail_on_a_fact(with_findings, drifted, before, after, files):
    def edit(text):
        return without_starts_column(text).replace(before, after)

    new = with_findings(ROUTINE)
    assert drifted(uncoded(new, "Older words."), new, edit) == files
