import pytest

from met.engines.load import resolve_engine
from met.engines.releases import RELEASES, release_of
from met.tree import Tree
from tests.plans import plan, workspace
from tools.releases.__main__ import pack, unpack

QWEN = ("Qwen/Qwen3-8B", "h100-sxm")


def levels(document):
    return {finding.code: finding.level for finding in document.findings}


@pytest.mark.parametrize(
    "name",
    [*(f"vllm@0.{minor}" for minor in range(19, 36)), "sglang@0.5.14", "sglang@1.0"],
)
def test_every_supported_release_is_shipped_whole(name):
    release = release_of(name)
    assert release.is_read
    least = {"options": 230, "variables": 220, "architectures": 220, "model_types": 400}
    assert [table for table in least if len(release.table(table)) < least[table]] == []


@pytest.mark.parametrize("package", ["vllm", "sglang"])
def test_adding_a_release_leaves_the_others_as_they_are(package):
    path = RELEASES / f"{package}.json"
    assert pack(unpack(path)) == path.read_text()


@pytest.mark.parametrize(
    ("asked", "name", "rules"),
    [
        ("vllm", "vllm@0.24", ""),
        ("vllm@latest", "vllm@0.35", ""),
        ("vllm@v0.29.1rc1", "vllm@0.29.1", "vllm@0.24"),
        ("vllm@0.30", "vllm@0.30", "vllm@0.35"),
        ("sglang@0.5.20", "sglang@0.5.20", "sglang@0.5.14"),
        ("trtllm@1.2.1", "trtllm@1.2.1", "trtllm@1.3"),
    ],
)
def test_a_version_takes_the_nearest_rules_and_says_so(asked, name, rules):
    document = plan(*QWEN, engine=asked)
    assert (document.engine, document.verdict) == (name, "yes")
    said = [finding.text for finding in document.findings if finding.code == "version_nearest"]
    assert [rules in text for text in said] == ([True] if rules else [])


def test_an_unnamed_version_is_the_newest_and_is_assumed():
    name, (finding,) = resolve_engine(Tree(), "sglang", None)
    assert (name, finding.level) == ("sglang@1.0", "assumed")


def test_a_release_keeps_its_own_default_utilization():
    def default(name):
        return next(workspace().engines(name)).server.base.utilization

    assert [default(f"vllm@0.{minor}") for minor in (19, 24, 33, 35)] == [0.9, 0.92, 0.92, 1.0]


@pytest.mark.parametrize(
    ("checkpoint", "engine", "code", "level"),
    [
        ("Qwen/Qwen3-8B", "vllm@0.6.0", "architecture_unlisted", "refused"),
        ("Qwen/Qwen3-8B", "vllm@0.8.0", "architecture_unlisted", "unknown"),  # It falls back.
        ("Qwen/Qwen3-8B", "vllm@0.8.5", "architecture_unlisted", "unknown"),  # 0.9 lists it.
        ("Qwen/Qwen3-8B", "vllm@0.9.0", "architecture_unlisted", None),
        ("meta-llama/Llama-3.1-8B-Instruct", "vllm@0.2.0", "version_unknown", "unknown"),
    ],
)
def test_an_architecture_is_judged_by_the_release(checkpoint, engine, code, level):
    assert levels(plan(checkpoint, "h100-sxm", engine=engine)).get(code) == level


def test_a_class_without_lora_refuses_it():
    def level(checkpoint):
        document = plan(checkpoint, "b200", tp=8, enable_lora=True, max_model_len=4096)
        return levels(document).get("feature_unsupported")

    assert level("deepseek-ai/DeepSeek-V4-Flash") == "refused"
    assert level("Qwen/Qwen3-8B") is None


def test_a_backend_that_only_the_newer_release_names_is_no_error_there():
    document = plan(*QWEN, engine="vllm@0.35", attention_backend="hpc_attn")
    assert document.verdict != "yes"
