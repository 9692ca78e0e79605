import pytest

from met.errors import MetError
from tests.plans import LLAMA_8B, QWEN_27B, QWEN_35B_FP8, plan


def formats(document):
    return {
        each.site: each.weight_format for each in document.groups if each.weight_format != "none"
    }


def test_a_what_if_changes_the_linear_layers_by_the_bytes_that_it_should():
    plain, fp8 = plan(LLAMA_8B, "h100"), plan(LLAMA_8B, "h100", weights="fp8")
    rows, elements = 6144 + 4096 + 2 * 14336 + 4096, 4096 * (6144 + 4096 + 3 * 14336)
    assert plain.memory.weights_bytes - fp8.memory.weights_bytes == 32 * (elements - 4 * rows)
    assert formats(fp8)["lm_head"] == "bf16"
    assert any("what-if" in note for note in fp8.notes)


def test_a_role_changes_only_its_own_layers_of_a_quantised_checkpoint():
    before = formats(plan(QWEN_35B_FP8, "b200"))
    after = formats(plan(QWEN_35B_FP8, "b200", weights="experts=nvfp4"))
    assert after == before | {"mlp.experts": "nvfp4/g16"}


def test_a_what_if_can_undo_quantisation():
    document = plan(QWEN_27B, "h200", weights="bf16,head=bf16,cache=bf16")
    assert (set(formats(document).values()), document.server.kv_format) == ({"bf16"}, "bf16")


@pytest.mark.parametrize(
    "spec", ["fp5", "expert=nvfp4", "experts=nvfp4", "cache=int4", "fp32", ","]
)
def test_a_what_if_that_means_nothing_here_is_refused(spec):
    with pytest.raises(MetError):
        plan(LLAMA_8B, "h100", weights=spec)
