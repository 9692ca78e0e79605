import json

import pytest

from met.commands.model.show import describe
from met.errors import MetError
from met.loader.load import load_model
from met.tree import Tree
from tests.checkpoint.files import (
    LLAMA,
    LLAMA_PARAMETERS,
    MATRICES,
    ROUTED,
    llama_tensors,
    load,
    safetensors,
    schemes,
    tensor_bytes,
    with_header,
    write,
)

DOWN = "model.layers.1.mlp.down_proj"
SCALAR = ("F32", [])


def tensors_of(kind, bits, group=None, **more):
    weights = {"type": kind, "num_bits": bits, "group_size": group} | more
    groups = {"0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


# As each exporter lays a matrix out: its format, its config, and its tensors.
PACKINGS = {
    "fp8/block128": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        lambda n, k: {
            "weight": ("F8_E4M3", [n, k]),
            "weight_scale_inv": ("F32", [n // 128, k // 128]),
        },
    ),
    "fp8/tensor": (
        {"quant_method": "fp8", "activation_scheme": "static"},
        lambda n, k: {"weight": ("F8_E4M3", [n, k]), "weight_scale": SCALAR, "input_scale": SCALAR},
    ),
    "fp8/channel": (
        tensors_of("float", 8, strategy="channel"),
        lambda n, k: {"weight": ("F8_E4M3", [n, k]), "weight_scale": ("BF16", [n, 1])},
    ),
    "int8/channel": (
        tensors_of("int", 8, strategy="channel"),
        lambda n, k: {"weight": ("I8", [n, k]), "weight_scale": ("BF16", [n, 1])},
    ),
    "mxfp8/g32": (
        {"quant_method": "mxfp8", "ignored_layers": ["lm_head"]},
        lambda n, k: {"weight": ("F8_E4M3", [n, k]), "weight_scale_inv": ("U8", [n, k // 32])},
    ),
    "nvfp4/g16": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
        lambda n, k: {
            "weight": ("U8", [n, k // 2]),
            "weight_scale": ("F8_E4M3", [n, k // 16]),
            "weight_scale_2": SCALAR,
            "input_scale": SCALAR,
        },
    ),
    "mxfp4/g32": (
        tensors_of("float", 4, 32),
        lambda n, k: {"weight_packed": ("U8", [n, k // 2]), "weight_scale": ("U8", [n, k // 32])},
    ),
    "int4/g32": (
        tensors_of("int", 4, 32),
        lambda n, k: {
            "weight_packed": ("I32", [n, k // 8]),
            "weight_scale": ("BF16", [n, k // 32]),
        },
    ),
    "int4/g128": (
        {"quant_method": "awq", "bits": 4, "group_size": 128},
        lambda n, k: {
            "qweight": ("I32", [k, n // 8]),
            "qzeros": ("I32", [k // 128, n // 8]),
            "scales": ("F16", [k // 128, n]),
        },
    ),
    "int8/g64": (
        {"quant_method": "gptq", "bits": 8, "group_size": 64},
        lambda n, k: {"qweight": ("I32", [k // 4, n]), "scales": ("F16", [k // 64, n])},
    ),
    "nf4/g64": (
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
        lambda n, k: {"weight": ("U8", [n * k // 2, 1]), "weight.absmax": ("F32", [n * k // 64])},
    ),
}


@pytest.fixture
def read(tmp_path):
    def reading(tensors, config=LLAMA, quantisation=None):
        config = config | {"quantization_config": quantisation}
        return load(tmp_path, config, {"model.safetensors": safetensors(tensors)})

    return reading


def loaded_bytes(model):
    return describe(model).weights_bytes


@pytest.mark.parametrize("weight", PACKINGS)
def test_headers_that_agree_give_their_bytes_and_no_note(read, weight):
    quantisation, packed = PACKINGS[weight]
    model = read(llama_tensors(packed), quantisation=quantisation)
    assert (schemes(model)[DOWN].weight, model.notes) == (weight, ())
    assert loaded_bytes(model) == tensor_bytes(llama_tensors(packed))


@pytest.mark.parametrize("weight", PACKINGS)
def test_a_format_that_the_config_leaves_out_is_taken_from_the_headers(read, weight):
    model = read(llama_tensors(PACKINGS[weight][1]))
    assert (schemes(model)[DOWN].weight, schemes(model)["lm_head"]) == (weight, None)
    assert loaded_bytes(model) == tensor_bytes(llama_tensors(PACKINGS[weight][1]))
    (note,) = model.notes
    assert "layers.0.self_attn.q_proj" in note and weight in note


def test_a_matrix_that_the_exporter_skipped_is_unquantised_and_named(read):
    quantisation, packed = PACKINGS["int4/g128"]
    tensors = {name: t for name, t in llama_tensors(packed).items() if not name.startswith(DOWN)}
    model = read(tensors | {f"{DOWN}.weight": ("F16", [256, 512])}, quantisation=quantisation)
    assert schemes(model)[DOWN] is None
    assert schemes(model)["model.layers.0.mlp.down_proj"].dialect == "awq"
    assert "layers.1.mlp.down_proj unquantised" in model.notes[0]


def test_what_an_engine_does_not_load_is_left_out(read):
    quantisation, packed = PACKINGS["int8/g64"]
    tensors = llama_tensors(packed)
    head = tensors.pop("lm_head.weight")
    unloaded = {
        "lm_head.weight": head,
        "model.layers.2.eh_proj.weight": ("BF16", [256, 512]),
        "mtp.fc.weight": ("BF16", [256, 512]),
        "model.layers.0.self_attn.rotary_emb.inv_freq": ("F32", [32]),
        f"{DOWN}.g_idx": ("I32", [512]),
        f"{DOWN}.qzeros": ("I32", [8, 64]),  # of a symmetric scheme
    }
    model = read(tensors | unloaded, LLAMA | {"tie_word_embeddings": True}, quantisation)
    assert (loaded_bytes(model), model.notes) == (tensor_bytes(tensors), ())


def test_float32_weights_count_as_they_are_served(read):
    model = read(llama_tensors(dtype="F32"), LLAMA | {"torch_dtype": "float32"})
    assert loaded_bytes(model) == 2 * LLAMA_PARAMETERS


def test_an_extra_or_resized_tensor_is_counted_and_named(read):
    extra = read(llama_tensors() | {"model.layers.0.self_attn.q_norm.weight": ("BF16", [64])})
    assert extra.correction_bytes == 128 and "layers.0.self_attn.q_norm" in extra.notes[0]
    wider = read(llama_tensors() | {f"{DOWN}.weight": ("BF16", [256, 520])})
    assert wider.correction_bytes == 2 * 256 * 8 and "layers.1.mlp.down_proj" in wider.notes[0]


def test_an_absent_tensor_never_makes_a_model_smaller(read):
    tensors = llama_tensors()
    tensor = tensors.pop(f"{DOWN}.weight")
    model = read(tensors)
    assert model.correction_bytes == 0 and "lack layers.1.mlp.down_proj" in model.notes[0]
    renamed = read(tensors | {"model.layers.1.mlp.w2.weight": tensor})
    assert (renamed.correction_bytes, renamed.notes) == (0, ())


@pytest.mark.parametrize("stacked", [False, True])
def test_experts_are_read_whether_listed_or_stacked(read, stacked):
    tensors = {name: each for name, each in llama_tensors().items() if ".mlp." not in name}
    for prefix in ("model.layers.0", "model.layers.1"):
        tensors |= {f"{prefix}.self_attn.{x}_norm.weight": ("BF16", [64]) for x in "qk"}
        tensors[f"{prefix}.mlp.gate.weight"] = ("BF16", [4, 256])
        listed = {
            f"{expert}.{name}_proj": [256, 128] if name == "down" else [128, 256]
            for expert in range(4)
            for name in ("gate", "up", "down")
        }
        shapes = {"gate_up_proj": [4, 256, 256], "down_proj": [4, 256, 128]} if stacked else listed
        for name, (*rows, columns) in shapes.items():
            stem = f"{prefix}.mlp.experts.{name}"
            tensors[f"{stem}_blocks"] = ("U8", [*rows, columns // 32, 16])
            tensors[f"{stem}_scales"] = ("U8", [*rows, columns // 32])
    model = read(tensors, ROUTED)
    assert schemes(model)["model.layers.1.mlp.experts"].weight == "mxfp4/g32"
    assert (loaded_bytes(model), len(model.notes)) == (tensor_bytes(tensors), 1)


def test_only_the_files_of_the_index_are_read_and_all_must_be_there(tmp_path):
    tensors = list(llama_tensors(PACKINGS["fp8/tensor"][1]).items())
    shards = {"a.safetensors": dict(tensors[:20]), "b.safetensors": dict(tensors[20:])}
    index = {"weight_map": {name: file for file, own in shards.items() for name in own}}
    files = {file: safetensors(own) for file, own in shards.items()}
    files["copy.safetensors"] = safetensors({"tok.weight": ("BF16", [999])})
    model = load(tmp_path, LLAMA, files | {"model.safetensors.index.json": index})
    assert loaded_bytes(model) == tensor_bytes(dict(tensors))
    (tmp_path / "b.safetensors").unlink()
    partial = load(tmp_path)
    assert loaded_bytes(partial) == 2 * LLAMA_PARAMETERS and "b.safetensors" in partial.notes[0]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("model-00001-of-00003.safetensors", safetensors({}), "Only 1 of 3"),
        ("model.safetensors", safetensors(llama_tensors())[:-5], "may be incomplete"),
    ],
    ids=["pointer", "shard", "cut"],
)
def test_an_unfinished_download_plans_with_a_note(tmp_path, file, content, words):
    model = load(tmp_path, LLAMA, {file: content})
    assert loaded_bytes(model) == 2 * LLAMA_PARAMETERS and words in model.notes[0]


def entry(**changes):
    table = {"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]} | changes
    return with_header(json.dumps({"x": table}).encode())


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff" * 64,
        (500).to_bytes(8, "little") + b"{}",
        with_header(b"[]"),
        with_header(b'{"\xff": 1}'),
        with_header(b'{"x":' + b"[" * 100_000),
        entry(shape=[-2]),
        entry(shape=[3]),
        entry(shape=[2] * 1000),
        entry(dtype="text"),
        entry(data_offsets=[4, 0]),
    ],
    ids=range(11),
)
def test_a_damaged_header_is_refused_and_the_config_alone_still_plans(met, tmp_path, content):
    write(tmp_path, LLAMA, {"model.safetensors": content})
    assert met("model", "show", tmp_path).refused("model.safetensors", "not a whole safetensors")
    assert met("model", "show", tmp_path / "config.json").code == 0


def test_headers_have_a_limit_between_them(tmp_path, monkeypatch):
    files = {f"{name}.safetensors": safetensors({name: ("BF16", [2])}) for name in MATRICES}
    load(tmp_path, LLAMA, files)
    monkeypatch.setattr("met.checkpoint.headers.MAX_HEADER_BYTES", 300)
    with pytest.raises(MetError, match="headers pass the limit"):
        load(tmp_path)


def test_progress_counts_the_files(tmp_path):
    write(tmp_path, LLAMA, {f"{name}.safetensors": safetensors({}) for name in "abc"})
    told = []
    load_model(Tree(), str(tmp_path), progress=lambda *counts: told.append(counts))
    assert told == [(1, 3), (2, 3), (3, 3)]
