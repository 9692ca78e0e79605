import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from met.checkpoint.source import open_folder
from met.commands.run import checkpoint as opening
from met.executor import memory as run_memory
from met.executor.tokens import open_tokeniser
from tests.commands.tiny import smol_folder, write_tiny
from tools.oracles import logits_cases as cases
from tools.oracles.logits_weights import expected, seeded, write_safetensors

IDS = ",".join(map(str, cases.PROMPT))
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def tiny(tmp_path):
    return partial(write_tiny, tmp_path)


@pytest.fixture
def run(met):
    def command(checkpoint, *flags, device="h100-sxm", new=2, format="json"):
        prompt = () if any("--prompt" in str(each) for each in flags) else ("--prompt-tokens", IDS)
        usual = ("--device", device, "--max-new-tokens", new, "--format", format)
        return met("circuit", "run", checkpoint, *usual, *prompt, *flags)

    return command


def test_it_generates_from_text_and_saves_a_row_of_logits_for_each_token(run, tiny, tmp_path):
    text, saved = " ".join(f"w{id}" for id in cases.PROMPT), tmp_path / "logits.npy"
    found, wanted = run(tiny(), "--prompt", text, "--logits", saved, new=20).json, expected("llama")
    assert (found["prompt_tokens"], found["tokens"]) == (cases.PROMPT, wanted["tokens"].tolist())
    assert found["text"] == "".join(f" w{id}" for id in wanted["tokens"])
    assert np.load(saved).dtype == np.float32
    np.testing.assert_allclose(np.load(saved), wanted["logits"][:20], atol=1e-4)
    counters = found["counters"]
    assert (counters["readbacks"], counters["diagnostic_readbacks"]) == (21, 1)
    assert (counters["evictions"], counters["flops"]) == (0, found["planned_flops"])


def test_smollm2_agrees_with_transformers(run, tmp_path):
    folder = smol_folder()
    saved, wanted = tmp_path / "logits.npy", expected("smol")
    flags = ("--prompt", cases.SMOL_PROMPT, "--logits", saved, "--ignore-eos")
    found, logits = run(folder, *flags, new=20).json, np.load(saved)
    assert found["prompt_tokens"] == wanted["prompt"].tolist()
    assert (found["tokens"], found["text"]) == (wanted["tokens"].tolist(), wanted["text"])
    assert np.abs(logits[:, :: cases.SMOL_STRIDE] - wanted["logits"]).max() < 1e-3
    assert np.abs(logits.max(axis=1) - wanted["largest"]).max() < 1e-3
    tokeniser = open_tokeniser(open_folder(Path(folder)))
    assert tokeniser.encode(cases.SMOL_PROMPT, chat=True) == wanted["chat"].tolist()


def test_it_stops_at_an_end_of_sequence_token_unless_told_not_to(run, tiny):
    first = int(expected("llama")["tokens"][0])
    folder = tiny(eos_token_id=[39, first])
    found = run(folder, new=3).json
    assert (found["tokens"], found["stop"]) == ([first], "eos")
    assert len(run(folder, "--ignore-eos", new=3).json["tokens"]) == 3
    (folder / "generation_config.json").write_text('{"eos_token_id": "2"}')
    assert run(folder).refused("generation_config.json", "eos_token_id")


def test_a_chat_template_is_used_only_when_asked_for(run, tiny):
    folder = tiny()
    assert run(folder, "--prompt", "w5", "--chat").refused("no chat template")
    template = (
        "{{ bos_token }} {{ messages[0].content }}{% if add_generation_prompt %} w9{% endif %}"
    )
    settings = {"chat_template": template, "bos_token": {"content": "w1"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert run(folder, "--prompt", "w5").json["prompt_tokens"] == [5]
    assert run(folder, "--prompt", "w5", "--chat").json["prompt_tokens"] == [1, 5, 9]
    (folder / "chat_template.jinja").write_text("{{ messages.append(1) }}")
    assert run(folder, "--prompt", "w5", "--chat").refused("chat_template.jinja", "unsafe")


def test_each_product_is_done_as_the_plan_says(run, met, tiny, tmp_path):
    folder, logits = tiny(), {}
    for device, engine in (("b200", "vllm"), ("h100-sxm", "reference"), ("h100-sxm", "vllm")):
        flags, saved = ("--weights", "nvfp4", "--engine", engine), tmp_path / "logits.npy"
        found = run(folder, *flags, "--logits", saved, device=device).json
        plan = met("plan", folder, "--device", device, *flags, "--format", "json").json
        (planned,) = {it["execution"] for it in plan["groups"] if "nvfp4" in it["weight_format"]}
        assert found["products"][0]["execution"] == planned
        logits[planned] = saved.read_bytes()
    assert logits["native"] == logits["exact_fp8_emulation"] != logits["weight_only"]


@pytest.mark.parametrize("case", ["gpt_oss", "deepseek_v3", "nemotron_3"])
def test_fewer_bits_change_a_model_more(run, tiny, case):
    folder, changes = tiny(case), []
    for flags in (("--activations", "fp16"), ("--weights", "fp8"), ("--weights", "nvfp4")):
        found = run(folder, *flags, device="b200").json
        assert found["counters"]["flops"] == found["planned_flops"]
        assert found["reference_tokens"] == expected(case)["tokens"][:2].tolist()
        changes.append(found["change"]["kl_divergence"])
    assert 0 < changes[0] < changes[1] < changes[2]


@pytest.mark.parametrize(
    "flags",
    [
        *(("--weights", each) for each in ("fp8/block32", "int8", "int4/g32", "mxfp4", "bf16")),
        ("--weights", "cache=fp8"),
        ("--activations", "fp8/token"),
    ],
)
def test_every_what_if_reports_a_change(run, tiny, flags):
    change = run(tiny(), *flags).json["change"]
    assert (change["positions"], len(change["worst_layers"])) == (22, 2)
    assert 0 < change["kl_divergence"] < 0.2


def test_an_overflow_of_fp16_is_found_where_it_starts(run, tiny):
    def enlarge(tensors):
        tensors[UP][1][0] *= 1e6

    folder = tiny(edit=enlarge)
    assert run(folder).json["findings"] == []
    found = run(folder, "--activations", "fp16").json
    saturated = [each["site"] for each in found["findings"] if each["kind"] == "saturation"]
    assert saturated[0] == "layers.1.mlp.gate_up_proj"
    assert (found["stop"], found["change"]["kl_divergence"]) == ("not_finite", None)
    assert "not finite" in run(folder, "--activations", "fp16", format="table").out


def test_a_checkpoints_own_input_scales_are_used(run, tiny):
    def findings(scale):
        def calibrate(tensors):
            for name in [name for name in tensors if name.endswith("weight_scale")]:
                own = scale if "1.mlp.up_proj" in name or "1.mlp.gate_proj" in name else 1
                tensors[name.replace("weight_", "input_")] = ("F32", np.float32([own]))

        declared = {"quant_method": "fp8", "activation_scheme": "static"}
        found = run(tiny("fp8_tensor", calibrate, quantization_config=declared)).json
        return [each["site"] for each in found["findings"] if each["kind"] == "saturation"]

    assert findings(1e-3) == ["layers.1.mlp.gate_up_proj.input"]
    assert findings(1) == []


def test_shards_are_read_through_their_index(run, tiny):
    folder, (_, tensors) = tiny(), seeded("llama")
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{at % 2}.safetensors" for at, name in enumerate(tensors)}
    for file in set(files.values()):
        write_safetensors(folder / file, {k: v for k, v in tensors.items() if files[k] == file})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert run(folder).json["tokens"] == expected("llama")["tokens"][:2].tolist()
    (folder / "part-1.safetensors").unlink()
    assert run(folder).refused("part-1.safetensors", "missing")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda tensors: tensors.pop(UP), "is missing"),
        (lambda tensors: tensors.update({UP: ("F32", tensors[UP][1].T)}), "[64, 96]"),
        (lambda tensors: tensors.update({UP: ("F64", np.zeros((96, 64)))}), "is F64"),
    ],
)
def test_a_bad_tensor_is_named(run, tiny, edit, words):
    assert run(tiny(edit=edit)).refused(UP, words)


def test_a_truncated_tensor_is_named(run, tiny):
    file = tiny() / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    assert run(file.parent).refused("model.norm.weight", "truncated")


def test_pickled_weights_are_refused(run, tiny):
    folder = tiny()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert run(folder).refused("pytorch_model.bin", "pickled")


@pytest.mark.parametrize(
    ("case", "fields", "words"),
    [
        ("llama", {"rope_scaling": {"rope_type": "spiral"}}, "RoPE of kind 'spiral'"),
        ("deepseek_v3", {"scoring_func": "sqrtsoftplus"}, "router scoring 'sqrtsoftplus'"),
        (
            "deepseek_v3",
            {"index_topk": 4, "index_n_heads": 2, "index_head_dim": 8},
            "sparse attention",
        ),
        (
            "llama",
            {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
            "bitsandbytes nf4",
        ),
    ],
)
def test_what_it_cannot_run_is_refused_by_name_with_no_weights(run, tiny, case, fields, words):
    folder = tiny(case, **fields)
    (folder / "model.safetensors").unlink()
    assert run(folder).refused(words)


def test_a_model_too_large_for_this_machine_is_refused_before_the_hub_is_asked(run, monkeypatch):
    class Asked(Exception):
        pass

    def ask(*arguments):
        raise Asked

    monkeypatch.setattr(opening, "open_repository", ask)
    monkeypatch.setattr(run_memory, "available_bytes", lambda: 64 << 30)
    assert run("Qwen/Qwen3-32B-FP8").refused("too large for this machine's memory", "64.00 GiB")
    monkeypatch.setattr(run_memory, "available_bytes", lambda: 256 << 30)
    assert run("Qwen/Qwen3-32B-FP8", device="l4").refused("of weights, and l4 has")
    with pytest.raises(Asked):
        run("Qwen/Qwen3-32B-FP8")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("submission", "embed_tokens: out of memory"),
        ("execution:2", "layers.0.self_attn.qkv_proj: device lost"),
        ("readback:1", "lm_head: readback failed"),
        ("readback:2", "diagnostics: readback failed"),
    ],
)
def test_a_fault_names_its_site_and_leaves_no_file(run, tiny, tmp_path, fault, words):
    (out := tmp_path / "out").mkdir()
    assert run(tiny(), "--fault", fault, "--logits", out / "logits.npy").refused(words)
    assert list(out.iterdir()) == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--prompt", ""), "has no tokens"),
        (("--prompt", "\udcff"), "not valid UTF-8"),
        (("--prompt", "w1", "--prompt-tokens", "1"), "one prompt"),
        (("--prompt-tokens", "1,x"), "'x' is not a token id"),
        (("--prompt-tokens", "40"), "outside the vocabulary"),
        (("--max-new-tokens", "237"), "context of 256"),
        (("--max-new-tokens", "-1"), "--max-new-tokens"),
        (("--weights", "nf4"), "no quantiser"),
        (("--activations", "fp9"), "not a format"),
        (("--fault", "soon"), "not a fault"),
        (("--executor", "cuda"), "no executor 'cuda'"),
    ],
)
def test_a_bad_flag_gets_one_clear_error(run, tiny, flags, words):
    assert run(tiny(), *flags).refused(words)


PLUGIN = """
from met.executor.modelled import ModelledExecutor
from met.executor.protocol import Unsupported

class NoRope(ModelledExecutor):
    def unsupported(self, op):
        return Unsupported("trigonometry") if op.kind == "rope" else None
"""


def test_another_executor_can_be_plugged_in(run, tiny, tmp_path, monkeypatch):
    (tmp_path / "no_rope.py").write_text(PLUGIN)
    (info := tmp_path / "no_rope-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: no_rope\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[met.executors]\nx = no_rope:NoRope\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert run(tiny(), "--executor", "x").refused("trigonometry at self_attn.rope")
    assert run(tiny("nemotron_h"), "--executor", "x").json["executor"] == "x"
