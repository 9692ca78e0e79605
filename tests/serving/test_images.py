"""Images in a request: their tokens, the encoder's time, and what is not known."""

import shlex

import pytest
from msgspec.structs import replace

from met import estimate
from met.engines.settings import Settings
from met.serving.estimator import Estimator
from met.serving.images import encoder_ns, with_images
from met.serving.load import Load
from tests.serving.servers import WORKSPACE, serve

QWEN = "Qwen/Qwen2.5-VL-7B-Instruct"
TEXT = Load(200, 16, 1, num_requests=2, equal_lengths=True)
FLAGS = ("--device", "h200-sxm", "--input-tokens", 200, "--output-tokens", 16, "--concurrency", 2)
IMAGES = ("--images", 2, "--image-size", "1280x720")


def load_of(checkpoint, size, count=1):
    return with_images(TEXT, WORKSPACE.model(checkpoint, Settings()), count, size)


# The counts are those of transformers' `smart_resize`, vLLM's `_compute_num_soft_tokens`, and
# Gemma 3's `mm_tokens_per_image`.
@pytest.mark.parametrize(
    ("checkpoint", "counts", "markers"),
    [
        (QWEN, (1196, 8, 16170), 2),
        ("Qwen/Qwen3.5-9B", (880, 77, 16170), 2),
        ("google/gemma-4-E4B-it", (264, 252, 266), 2),
        ("google/gemma-3-27b-it", (256, 256, 256), 4),
    ],
)
def test_an_image_has_the_tokens_that_the_processor_gives_it(checkpoint, counts, markers):
    for size, tokens in zip(("1280x720", "100 X 60", "8000x6000"), counts, strict=True):
        assert load_of(checkpoint, size, 3).input_tokens == 200 + 3 * (tokens + markers)


def test_the_encoders_work_is_its_layers_arithmetic():
    # SigLIP has 27 layers of width 1,152 with an MLP of 4,304, and sees 64 x 64 patches.
    layer = 2 * 4096 * (4 * 1152**2 + 2 * 1152 * 4304) + 4 * 4096**2 * 1152
    images = load_of("google/gemma-3-27b-it", "9x9").images
    assert images.encoder_flops == pytest.approx(27 * layer, rel=0.03)


@pytest.mark.parametrize("budget", [8192, 512])
def test_each_image_is_encoded_once_however_its_prompt_is_chunked(budget):
    load = load_of(QWEN, "1280x720", 3)
    server = serve(QWEN, load=load, max_num_batched_tokens=budget)
    seen, text = (Estimator(server).estimate(each) for each in (load, replace(load, images=None)))
    image_ms = encoder_ns(server.deployment, load.images) / 1e6
    assert seen.ttft_ms - text.ttft_ms == pytest.approx(3 * image_ms, rel=0.01)
    assert image_ms > load.images.encoder_flops / 989.5e9  # It does not beat the H100's peak.
    assert seen.tpot_ms == pytest.approx(text.tpot_ms, rel=0.001)


def test_only_the_text_varies_in_length():
    load = replace(load_of(QWEN, "1280x720"), equal_lengths=False, num_requests=50)
    lengths = Estimator(serve(QWEN, load=load)).outcome(load).run.input_tokens
    assert 1198 + 180 <= min(lengths) < max(lengths) <= 1198 + 220


def test_an_estimate_with_images_says_what_it_rests_on_and_how_to_check_it(met):
    seen, text = (
        met("estimate", QWEN, *FLAGS, *more, "--format", "json").json for more in (IMAGES, ())
    )
    assert (seen["load"]["input_tokens"], text["load"]["images"]) == (200 + 2 * 1198, None)
    assert seen["basis"] in ("extrapolated", "roofline")
    assert ["No measured run had images" in " ".join(each["notes"]) for each in (seen, text)] == [
        True,
        False,
    ]
    words = shlex.split(seen["check_command"])
    assert words[words.index("--random-input-len") + 1] == "200"
    assert {"random-mm", "{(720, 1280, 1): 1}", "flag=images"} <= set(words)


def test_a_search_sizes_its_fleet_for_the_images_too(met):
    def search(checkpoint, *more):
        return met(
            "search", checkpoint, *FLAGS, "--max-gpus", 1, "--top", 1, *more, "--format", "json"
        )

    found, text = search(QWEN, *IMAGES).json, search(QWEN).json
    assert found["candidates"][0]["ttft_ms"] > 2 * text["candidates"][0]["ttft_ms"]
    assert "No measured run had images" in " ".join(found["notes"])
    assert search("moonshotai/Kimi-K2.5", *IMAGES).refused("unknown")


def test_the_api_takes_images():
    images = {"images": 1, "image_size": "1280x720"}
    found = estimate(QWEN, "h200-sxm", input_tokens=9, output_tokens=2, concurrency=1, **images)
    assert found.load.input_tokens == 9 + 1198


def test_a_tower_with_no_known_processor_gives_no_time(met):
    found = met(
        "estimate", "moonshotai/Kimi-K2.5", *FLAGS, "--tp", 8, *IMAGES, "--format", "json"
    ).json
    assert (found["ttft_ms"], found["load"]["images"]["tokens"]) == (None, None)
    assert {each["code"]: each["level"] for each in found["findings"]}[
        "image_tokens_unknown"
    ] == "unknown"


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (("Qwen/Qwen3-8B", *IMAGES), "needs a vision tower"),
        ((QWEN, "--images", 1), "needs --image-size"),
        ((QWEN, "--image-size", "9x9"), "needs --images"),
        ((QWEN, "--images", 0, "--image-size", "9x9"), "--images"),
        ((QWEN, "--images", 1, "--image-size", "720p"), "such as 1280x720"),
        ((QWEN, "--images", 1, "--image-size", "0x9"), "such as 1280x720"),
        ((QWEN, *IMAGES, "--language-model-only"), "more than the server takes"),
        ((QWEN, *IMAGES, "--limit-mm-per-prompt", '{"image": 1}'), "more than the server takes"),
        ((QWEN, *IMAGES, "--max-model-len", 2048), "a request has 2,612 tokens"),
    ],
)
def test_images_that_cannot_be_sent_are_one_clear_error(met, words, error):
    assert met("estimate", *words, *FLAGS).refused(error)
