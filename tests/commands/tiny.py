"""A tiny seeded checkpoint with a tokeniser whose words are `w0`, `w1` and so on."""

import json

import pytest

from tools.oracles import logits_cases as cases
from tools.oracles.logits_weights import seeded, write_checkpoint

TOKENISER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
    "model": {
        "type": "WordLevel",
        "vocab": {f"w{id}": id for id in range(cases.VOCAB)},
        "unk_token": "w0",
    },
}


def write_tiny(parent, case="llama", edit=None, **fields):
    config, tensors = seeded(case)
    if edit:
        edit(tensors)
    folder = write_checkpoint(parent / case, config | fields, tensors)
    (folder / "tokenizer.json").write_text(json.dumps(TOKENISER))
    return folder


def smol_folder():
    from huggingface_hub import snapshot_download

    files = ["*.json", "model.safetensors"]
    try:
        return snapshot_download(cases.SMOL, allow_patterns=files, cache_dir=cases.HUB_CACHE)
    except Exception as error:
        pytest.skip(f"needs {cases.SMOL} from the Hub ({type(error).__name__})")
