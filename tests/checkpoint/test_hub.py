import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoint.files import LLAMA, LLAMA_PARAMETERS, llama_tensors, safetensors, write

EXTRA = {"model.extra.weight": ("BF16", [100])}  # shows that the header was read
WEIGHTS = safetensors(llama_tensors() | EXTRA)
TINY = {"config.json": LLAMA, "model.safetensors": WEIGHTS}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1000\n"
BERT = {"architectures": ["BertForMaskedLM"], "model_type": "bert", "hidden_size": 768}
NOT_MODELS = {
    "GGUF": {"q4/model.gguf": b"GGUF", "model.gguf": b"GGUF", "config.json": LLAMA},
    "LoRA adapter": {"adapter_config.json": {"base_model_name_or_path": "a/b"}},
    "encoder": {"config.json": BERT},
    "diffusion": {"model_index.json": {"_class_name": "FluxPipeline"}},
    "Git LFS pointer": {"config.json": POINTER},
    "holds no config.json": {"README.md": b"hello"},
    "Hugging Face release": {"params.json": {}, "consolidated.safetensors": WEIGHTS},
}


@pytest.fixture
def show(met):
    return lambda *words: met("model", "show", *words, "--format", "json")


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_an_id_is_read_from_its_header_without_one_byte_of_weights(hub, show):
    hub.add("acme/tiny", TINY)
    shown = show("acme/tiny").json
    assert (shown["checkpoint"], shown["weights_bytes"]) == (
        "acme/tiny",
        2 * LLAMA_PARAMETERS + 200,
    )
    assert hub.sent["model.safetensors"] == 8 + int.from_bytes(WEIGHTS[:8], "little")
    assert show("https://huggingface.co/acme/tiny").json == shown


def test_a_mirror_that_ignores_ranges_gives_the_same_answer(hub, show):
    hub.add("acme/tiny", TINY)
    hub.honours_ranges = False
    assert show("acme/tiny").json["weights_bytes"] == 2 * LLAMA_PARAMETERS + 200


@pytest.mark.parametrize("how", ["offline", "unplugged", "failing"])
def test_an_id_that_was_read_once_gives_the_same_bytes_without_the_hub(hub, show, monkeypatch, how):
    hub.add("acme/tiny", TINY)
    hub.add("acme/other", TINY)
    online = show("acme/tiny")
    if how == "offline":
        go_offline(monkeypatch)
    elif how == "unplugged":
        hub.unplug()
    else:
        hub.status = 503
    assert (show("acme/tiny").out, online.code) == (online.out, 0)
    assert show("acme/other").refused("offline mode" if how == "offline" else "unreachable")


def test_a_revision_is_that_commit_and_skips_the_pin(hub, show):
    hub.add("Qwen/Qwen3-8B", TINY)
    commit = hub.add("Qwen/Qwen3-8B", {"config.json": LLAMA | {"num_hidden_layers": 5}}, "old")
    assert show("Qwen/Qwen3-8B").json["layers"] == 36
    layers = [
        show("Qwen/Qwen3-8B", "--revision", r).json["layers"] for r in ("main", "old", commit)
    ]
    assert layers == [2, 5, 5]
    assert show("Qwen/Qwen3-8B", "--revision", "new").refused("no revision 'new'")


def test_a_branch_that_moves_is_followed(hub, show):
    hub.add("acme/tiny", TINY)
    assert show("acme/tiny").json["layers"] == 2
    hub.add("acme/tiny", {"config.json": LLAMA | {"num_hidden_layers": 5}})
    assert show("acme/tiny").json["layers"] == 5


def test_a_gated_repository_says_so_and_opens_with_a_token(hub, show, monkeypatch):
    hub.add("acme/tiny", TINY)
    hub.gated.add("acme/tiny")
    assert show("acme/tiny").refused("is gated", "HF_TOKEN")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert show("acme/tiny").json["weights_bytes"] == 2 * LLAMA_PARAMETERS + 200


def test_a_mistyped_pin_gets_the_closest_names_with_or_without_the_hub(hub, show):
    assert show("Qwen/Qwen3-32B-FP9").refused("not found", "did you mean Qwen/Qwen3-32B-FP8")
    hub.unplug()
    assert show("Qwen/Qwen3-32B-FP9").refused("unreachable", "did you mean Qwen/Qwen3-32B-FP8")
    assert show("qwen3-32b").refused("did you mean Qwen/Qwen3-32B ")


def test_a_missing_path_gets_its_neighbours(hub, show, tmp_path):
    write(tmp_path / "our-model", LLAMA)
    assert show(tmp_path / "our-modle").refused(f"did you mean {tmp_path / 'our-model'}")
    assert show(tmp_path / "our-model", "--revision", "v1").refused("only a Hub id")


@pytest.mark.parametrize("name", ["", " ", "a" * 5000, "a/b/c", "~nobody-here/x", "a\0b"])
def test_a_name_that_can_be_nothing_is_refused(hub, show, name):
    assert show(name).refused()


@pytest.mark.parametrize("kind", NOT_MODELS)
def test_what_is_not_a_language_model_gets_its_own_message(hub, show, tmp_path, kind):
    hub.add("acme/thing", NOT_MODELS[kind])
    assert show("acme/thing").refused(kind, "acme/thing")
    flat = {name: each for name, each in NOT_MODELS[kind].items() if "/" not in name}
    assert show(write(tmp_path / "thing", files=flat)).refused(kind)


def test_gguf_beside_real_weights_is_no_obstacle(hub, show):
    hub.add("acme/tiny", TINY | {"model.gguf": b"GGUF"})
    assert show("acme/tiny").code == 0


def test_headers_that_are_withheld_are_noted_and_asked_for_again(hub, show):
    hub.add("acme/tiny", TINY)
    hub.weights_status = 403
    assert "headers could not be read" in show("acme/tiny").json["notes"][-1]
    hub.weights_status = 0
    assert show("acme/tiny").json["weights_bytes"] == 2 * LLAMA_PARAMETERS + 200


def test_another_programs_download_reads_offline_and_by_path_under_its_id(hub, show, monkeypatch):
    from huggingface_hub import hf_hub_download

    hub.add("acme/tiny", TINY)
    (snapshot,) = {Path(hf_hub_download("acme/tiny", file)).parent for file in TINY}
    go_offline(monkeypatch)
    shown = show("acme/tiny").json
    assert (shown["checkpoint"], shown["weights_bytes"]) == (
        "acme/tiny",
        2 * LLAMA_PARAMETERS + 200,
    )
    assert show(snapshot).json == show(snapshot.parents[1]).json == shown
    assert show(snapshot / "config.json").json["checkpoint"] == "acme/tiny"


def test_smollm2_plans_from_the_real_hub_and_then_offline(tmp_path):
    def plan(**settings):
        words = "plan HuggingFaceTB/SmolLM2-135M-Instruct --device l4 --format json"
        settings = os.environ | {"HF_HOME": str(tmp_path)} | settings
        command = [sys.executable, "-m", "met", *words.split()]
        return subprocess.run(command, env=settings, capture_output=True, text=True)

    online = plan()
    if online.returncode and "Hub" in online.stderr:
        pytest.skip("needs the Hugging Face Hub")
    # The file's size, less its header and the header's length.
    assert json.loads(online.stdout)["memory"]["weights_bytes"] == 269_060_552 - 30_528 - 8
    assert plan(HF_HUB_OFFLINE="1").stdout == online.stdout
