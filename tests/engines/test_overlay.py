"""A team's rules over the built-in ones: order, sources, reachability and bad input."""

import re
import shutil
from pathlib import Path

import pytest

from met.engines.facts import FACTS
from met.engines.load import list_engines, load_engine
from met.engines.reach import check_rules
from met.engines.targets import resolve_target
from met.errors import MetError
from met.tree import BUILT_IN, Tree
from tests.engines import queries as q

MINE = '[[rule]]\nid = "mine"\nop = "linear"\nfamily = "nvfp4"\nkernel = "mine"\nwhy = "ours"\n'
KERNEL = """__global__ void mine(float* out) {
#if __CUDA_ARCH__ >= 1000
  out[threadIdx.x] = 1.0f;
#endif
}
"""


def pick(team, device="h100-sxm", forced=None, **fields):
    return team.catalog(device).choose(q.linear(q.NVFP4, **fields), forced)


def unreachable(team):
    return {it.rule: it.reason for it in check_rules(team.tree, team.registry, "vllm")}


def test_a_new_rule_goes_first_unless_it_gives_after(team):
    team.rules(MINE)
    assert (pick(team).kernel, pick(team, "b200").kernel) == ("mine", "mine")
    team.rules(MINE + 'after = "linear.nvfp4.cutlass"\n')
    assert (pick(team).kernel, pick(team, "b200").kernel) == ("mine", "flashinfer_cutedsl")


def test_a_backend_flag_passes_over_a_rule_of_another_backend(team):
    team.rules(MINE)
    assert pick(team, forced="marlin").kernel == "marlin"
    team.rules(MINE + 'backend = "ours"\n')
    assert pick(team, forced="ours").kernel == "mine"


def test_an_existing_rule_changes_field_by_field_and_keeps_its_place(team):
    team.rules('[[rule]]\nid = "linear.fp8_block.deepgemm"\nwhen = { rows = { min = 8 }, n = "*" }')
    choose = team.catalog("b200").choose
    assert choose(q.linear(q.FP8_BLOCK, rows=8, n=96)).kernel == "deepgemm"
    assert choose(q.linear(q.FP8_BLOCK, rows=7)).kernel == "cutlass_fp8_block"
    assert choose(q.linear(q.FP8_BLOCK, rows=8, k=96)).kernel == "cutlass_fp8_block"


def test_a_rule_can_be_removed_and_a_server_default_changed(team):
    team.rules('[server]\nutilization = 0.85\n[[rule]]\nid = "linear.nvfp4.marlin"\nremove = true')
    assert pick(team).kernel == "emulation"
    server = team.catalog().server
    assert (server.utilization, server.max_num_seqs) == (0.85, 1024)


def test_an_engine_extends_another_and_leaves_it_unchanged(team):
    team.rules('extends = "vllm@0.24"\n' + MINE, "ours")
    ours = team.catalog(engine="ours")
    assert (ours.engine, ours.timings) == ("ours", "vllm")
    assert ours.choose(q.linear(q.NVFP4)).kernel == "mine"
    assert pick(team).kernel == "marlin"


def test_an_extends_cycle_names_file_and_line(team):
    team.rules('extends = "b"', "a")
    path = team.rules('\nextends = "a"', "b")
    with pytest.raises(MetError, match="a -> b -> a") as caught:
        team.catalog(engine="a")
    assert (caught.value.file, caught.value.line) == (path, 3)


def test_a_guarded_kernel_is_never_picked_where_its_macro_is_defined(team):
    team.rules(MINE + 'guard = "MET_NO_FP4_MMA"\n')
    assert pick(team, "gb10").kernel == "mine"
    choice = pick(team, "b200")
    assert choice.kernel == "flashinfer_cutedsl"
    assert choice.losses[0].reason == "is compiled out: b200 defines MET_NO_FP4_MMA"


def test_a_kernel_that_its_source_compiles_out_is_never_picked(team):
    source = team.write("engines/vllm/mine.cu", KERNEL)
    team.rules(MINE + 'source = "mine.cu"\nsymbol = "mine"\n')
    assert pick(team, "b200").kernel == "mine"
    assert pick(team).kernel == "marlin"
    assert pick(team).losses[0].reason.startswith("is compiled out")
    rules = load_engine(team.tree, team.registry, "vllm").rules
    assert [it.source for it in rules if it.source] == [source]
    team.rules(MINE + 'source = "mine.cu"\nsymbol = "mien"\n')
    with pytest.raises(MetError, match="has no kernel 'mien'\nFix: did you mean mine"):
        pick(team)


@pytest.mark.parametrize("engine", list_engines(Tree()))
def test_every_built_in_rule_can_be_reached(registry, engine):
    assert check_rules(Tree(), registry, engine) == []


def test_shadowed_and_unsatisfiable_rules_are_found(team):
    def rule(name, test):
        return MINE.replace('id = "mine"', f'id = "{name}"') + test + "\n"

    team.rules(
        rule("small", "when = { rows = { max = 8 } }")
        + rule("large", "when = { rows = { min = 9 }, n = { multiple_of = 64 } }")
        + rule("covered_by_both", "when = { n = { multiple_of = 128 } }")
        + rule("not_covered", "when = { n = { multiple_of = 96 } }")
        + rule("two_arches", 'needs = ["wgmma", "tcgen05"]')
        + rule("wrong_family", 'when = { weight = "fp8/*" }')
    )
    assert unreachable(team) == {
        "covered_by_both": "is shadowed by large",
        "two_arches": "matches on no device",
        "wrong_family": "matches on no device",
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (MINE + "kernal = 1", "rule mine.kernal: is not a known key\nFix: did you mean kernel"),
        (MINE.replace('why = "ours"\n', ""), "rule mine.why: is missing"),
        (MINE.replace('"linear"', '"liner"'), "did you mean linear"),
        (MINE.replace('"nvfp4"', '"nvfp"'), "there is no family 'nvfp'"),
        (MINE + 'needs = "wgma"', "did you mean wgmma"),
        (MINE + 'vendor = "NVIDIA"', "did you mean nvidia"),
        (MINE + 'guard = "MET_NO_FP4"', "did you mean MET_NO_FP4_MMA"),
        (MINE + 'after = "linear.nvfp4.marln"', "did you mean linear.nvfp4.marlin"),
        (MINE + 'after = "mine"', "there is no other rule 'mine'"),
        (MINE + "after = [1]", "there is no other rule"),
        (MINE + "remove = true", "there is no earlier rule"),
        (MINE + "when = { row = 1 }", "when.row: is not a fact"),
        (MINE + 'when = { rows = "8" }', "give a whole number"),
        (MINE + "when = { n = { multiple_of = 0 } }", "1 or more"),
        (MINE + "when = { rows = { most = 4 } }", "when.rows.most: is not a test"),
        (MINE + 'when = { weight = "fp9" }', "'fp9' is not a format"),
        (MINE + 'when = { route = "none" }', "there is no route"),
        (MINE + 'execution = "fast"', "rule mine.execution"),
        (MINE + 'then = [{ colour = "red" }]', "then.colour: is not a known key"),
        (MINE + 'source = "gone.cu"\nsymbol = "k"', "there is no file"),
        (MINE.replace('"ours"', '"\\u001b[31m"'), "rule mine.why"),
        (MINE + MINE, "is defined twice"),
        (MINE.replace("[[rule]]", "[[rules]]"), "did you mean rule"),
        ('include = ["gone.toml"]', "there is no file 'gone.toml'"),
        ('extends = "vlm"', "did you mean vllm"),
        ("[server]\nutilization = 92", "server.utilization"),
        ("[shape]\nlayers = 1", "does not belong in this file"),
    ],
)
def test_a_bad_rule_file_is_refused_with_its_file_and_line(team, text, words):
    path = team.rules(text)
    with pytest.raises(MetError) as caught:
        team.catalog()
    assert words in str(caught.value)
    assert caught.value.file == path
    assert caught.value.line in (2, 3)


def test_a_file_saved_by_a_windows_editor_reads_the_same(team):
    path = team.rules(MINE)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert pick(team).kernel == "mine"


def test_the_manuals_examples_load_and_it_names_every_fact(team):
    manual = (Path(__file__).parents[2] / "docs" / "engines.md").read_text()
    engine, _, model = re.findall(r"```toml\nschema = 1\n(.*?)```", manual, re.DOTALL)
    team.rules(engine, "ours")
    team.write("blackwell-rtx/qwen3-8b/MODEL.toml", model)
    gb10, shape = team.registry.classes["gb10"], {"layers": 36, "hidden": 4096}
    target = resolve_target(team.tree, gb10, "Qwen/Qwen3-8B", shape).target
    choose = team.catalog("gb10", "ours", target).choose
    assert choose(q.linear(q.NVFP4)).kernel == "ours_nvfp4"
    assert choose(q.linear(q.NVFP4, site="lm_head")).kernel == "tuned_head"
    assert [fact for fact in FACTS if f"`{fact}`" not in manual] == []


def test_a_tree_that_copies_the_built_in_one_changes_nothing(team, tmp_path):
    copy = Tree(shutil.copytree(BUILT_IN, tmp_path / "copy"))
    for name in list_engines(Tree()):
        ours, theirs = (load_engine(tree, team.registry, name) for tree in (Tree(), copy))
        assert [rule.id for rule in theirs.rules] == [rule.id for rule in ours.rules]


def test_a_removed_rule_stays_removed_where_a_later_version_changes_it(team):
    def ids(engine):
        return [rule.id for rule in load_engine(team.tree, team.registry, engine).rules]

    name, before = "linear.int_a16.machete", ids("vllm@0.35")
    team.rules(f'[[rule]]\nid = "{name}"\nremove = true\n')
    assert name in before and ids("vllm@0.35") == [one for one in before if one != name]
    team.rules('extends = "vllm"\n' + MINE.replace('id = "mine"', f'id = "{name}"'), "ours")
    assert ids("ours")[0] == name  # A whole rule of that id is a new one.


def test_a_reason_on_two_lines_is_refused_in_plain_words(team):
    team.rules(MINE.replace('"ours"', '"""one pass\nover the weights"""'))
    with pytest.raises(MetError, match=r"mine\.why: .*\nFix: keep it on one line"):
        pick(team)


def test_one_shadowed_rule_is_found_among_many(team):
    def rule(name, rows):
        return MINE.replace('id = "mine"', f'id = "{name}"') + f"when = {{ rows = {rows} }}\n"

    team.rules("".join(rule(f"r{rows}", rows) for rows in range(1, 200)) + rule("again", [7, 150]))
    assert unreachable(team) == {"again": "is shadowed by r150"}
