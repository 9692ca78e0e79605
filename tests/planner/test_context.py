"""The default --max-model-len, against vLLM 0.24's `_get_and_verify_max_len`."""

import pytest

from tests.checkpoint.files import LLAMA, write
from tests.plans import plan

STATED = LLAMA | {"max_position_embeddings": 8192}
ORIGINAL = {"original_max_position_embeddings": 4096}
YARN = {"rope_type": "yarn", "factor": 4.0}
LONGROPE = ORIGINAL | {"rope_scaling": {"type": "longrope"}}


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({}, 8192),
        ({"rope_scaling": YARN}, 32768),
        ({"rope_scaling": YARN | ORIGINAL}, 16384),
        ({"rope_scaling": ORIGINAL | {"rope_type": "llama3", "factor": 8.0}}, 8192),
        ({"rope_parameters": {"full_attention": YARN | ORIGINAL, "sliding_attention": {}}}, 16384),
        ({"model_max_length": 131072}, 131072),
        ({"model_max_length": 10**30}, 8192),
        ({"max_sequence_length": 2048}, 2048),
        (LONGROPE, 4096),
    ],
)
def test_the_default_length_is_the_one_that_vllm_derives(tmp_path, fields, tokens):
    assert plan(write(tmp_path / "m", STATED | fields), "l4").server.max_model_len == tokens


def test_longrope_says_how_to_get_its_whole_context(tmp_path):
    folder = write(tmp_path / "m", STATED | LONGROPE)
    assert any("takes up to 8,192" in note for note in plan(folder, "l4").notes)
    asked = plan(folder, "l4", max_model_len=8192)
    assert not any("--max-model-len" in note for note in asked.notes)
    assert plan(folder, "l4", engine="sglang").server.max_model_len == 8192


def test_more_sequences_than_tokens_in_a_step_is_flagged(tmp_path):
    folder = write(tmp_path / "m", STATED)
    notes = (plan(folder, "l4", max_num_seqs=count).notes for count in (2048, 2049))
    assert ["above --max-num-batched-tokens" in " ".join(each) for each in notes] == [False, True]
