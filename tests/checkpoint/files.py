"""Small checkpoints, written by hand, whose sizes can be worked out by hand."""

import json
from math import prod

from met.circuit.schemes import modules
from met.loader.load import load_model
from met.tree import Tree

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1024,
    "max_position_embeddings": 4096,
    "torch_dtype": "bfloat16",
}
ROUTED = LLAMA | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
# Two tables, two layers of attention, an MLP and two norms, and the last norm.
LLAMA_PARAMETERS = 2 * 1024 * 256 + 2 * (768 * 256 + 3 * 512 * 256 + 2 * 256) + 256
MATRICES = {
    "self_attn.q_proj": (256, 256),
    "self_attn.k_proj": (128, 256),
    "self_attn.v_proj": (128, 256),
    "self_attn.o_proj": (256, 256),
    "mlp.gate_proj": (512, 256),
    "mlp.up_proj": (512, 256),
    "mlp.down_proj": (256, 512),
}
_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I64": 8, "F8_E4M3": 1, "U8": 1, "I8": 1}


def llama_tensors(packed=None, dtype="BF16"):
    """Name to (dtype, shape). `packed(rows, columns)` gives each matrix's own tensors."""
    tensors = {
        "model.embed_tokens.weight": (dtype, [1024, 256]),
        "lm_head.weight": (dtype, [1024, 256]),
        "model.norm.weight": (dtype, [256]),
    }
    for layer in range(2):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"model.layers.{layer}.{norm}.weight"] = (dtype, [256])
        for name, shape in MATRICES.items():
            own = packed(*shape) if packed else {"weight": (dtype, list(shape))}
            tensors |= {f"model.layers.{layer}.{name}.{key}": each for key, each in own.items()}
    return tensors


def tensor_bytes(tensors):
    return sum(_BYTES[dtype] * prod(shape) for dtype, shape in tensors.values())


def safetensors(tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + _BYTES[dtype] * prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    return with_header(json.dumps(header).encode()) + bytes(end)


def with_header(header):
    return len(header).to_bytes(8, "little") + header


def as_bytes(content):
    return content if isinstance(content, bytes) else json.dumps(content).encode()


def write(folder, config=None, files=None):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in (({"config.json": config} if config else {}) | (files or {})).items():
        (folder / name).write_bytes(as_bytes(content))
    return folder


def load(folder, config=None, files=None):
    if config or files:
        write(folder, config, files)
    return load_model(Tree(), str(folder))


def schemes(model):
    """Each matrix's scheme, or None, by its name."""
    return {module.name: module.scheme for _, _, module in modules(model)}


PASS = object()  # A fault of the mock Hub returns this to let a request through.
