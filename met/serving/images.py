"""The tokens that images add to a prompt, and the time that the vision encoder adds to a step."""

import re
from bisect import bisect_left
from math import ceil, floor, sqrt
from pathlib import Path
from typing import Literal

from msgspec import Struct, convert
from msgspec.structs import replace

from met.checkpoint.model import Model, Tower
from met.engines.settings import Settings
from met.errors import MetError
from met.files import read_toml
from met.findings import Finding
from met.planner.deployment import Deployment
from met.planner.loading import most_items
from met.serving.load import Images, Load
from met.serving.service import Pool
from met.serving.step_timer import StepShape

# Assumed, as no encoder was timed: it reaches this share of the device's 16-bit peak.
_SHARE_OF_PEAK = 0.3
_FACTS = Path(__file__).with_suffix(".toml")


class Processor(Struct, frozen=True, forbid_unknown_fields=True):
    architectures: tuple[str, ...]
    # An image keeps about its size, is scaled to the most tokens, or is squeezed into a square.
    resize: Literal["nearest", "fill", "square"]
    most_tokens: int
    patches_per_token: int
    marker_tokens: int  # These stand before and after each image.
    token_side_px: int = 1
    fewest_tokens: int = 1
    attention_layers: int = 0  # This many see the whole image, if not all the tower's layers do.

    def tokens(self, width: int, height: int) -> int:
        if self.resize == "square":
            return self.most_tokens
        tokens = round(width / self.token_side_px) * round(height / self.token_side_px)
        ratios = width / height, height / width
        if self.resize == "fill" or tokens > self.most_tokens:
            columns, rows = (max(floor(sqrt(self.most_tokens * ratio)), 1) for ratio in ratios)
            return min(columns * rows, self.most_tokens)
        if tokens < self.fewest_tokens:
            columns, rows = (ceil(sqrt(self.fewest_tokens * ratio)) for ratio in ratios)
            return columns * rows
        return tokens


def with_images(load: Load, model: Model, count: int, size: str) -> Load:
    """The load with images in each prompt. Where no processor is known, they add no tokens."""
    if (tower := _vision_tower(model)) is None:
        cause = f"needs a vision tower, and met finds none in {model.checkpoint}"
        raise MetError(cause, field="--images", fix="leave it out, or choose a vision model")
    if not (sides := re.fullmatch(r"([1-9]\d{0,4}) *[x*] *([1-9]\d{0,4})", size.strip().lower())):
        fix = "give the width and height in pixels, such as 1280x720"
        raise MetError(f"is {size[:40]!r}", field="--image-size", fix=fix)
    width, height = map(int, sides.groups())
    tokens = encoder_flops = None
    for processor in convert(read_toml(_FACTS)["processor"], list[Processor]):
        if model.architecture in processor.architectures and tower.hidden_size:
            patches = processor.tokens(width, height) * processor.patches_per_token
            tokens = processor.tokens(width, height) + processor.marker_tokens
            layers = processor.attention_layers or tower.num_hidden_layers
            encoder_flops = 2 * patches * (tower.split_parameters + tower.whole_parameters)
            encoder_flops += 4 * patches * patches * tower.hidden_size * layers
    images = Images(count, width, height, tokens, encoder_flops)
    return replace(load, images=images, input_tokens=load.input_tokens + count * (tokens or 0))


def image_finding(model: Model, settings: Settings, load: Load) -> Finding:
    """What an estimate with images rests on. A server that would refuse them is an error."""
    images = load.images
    assert images
    if images.count > most_items(settings, "image"):
        fix = "allow them with --limit-mm-per-prompt, and leave out --language-model-only"
        raise MetError(f"is {images.count}, more than the server takes", field="--images", fix=fix)
    if images.tokens is None:
        text = f"An image's tokens are unknown for {model.architecture}, so the times are too."
        fix = "Count them in --input-tokens, and leave out --images; the encoder is then not timed."
        return Finding("image_tokens_unknown", "unknown", text, fix)
    text = (
        f"Each image adds {images.tokens:,} tokens, by the model's default processor, and its "
        f"encoder is assumed to reach {_SHARE_OF_PEAK:.0%} of the GPU's peak. Decoding and "
        "resizing are not counted. No measured run had images, so the bounds are untested on them."
    )
    return Finding("encoder_time_assumed", "assumed", text)


def encoder_ns(deployment: Deployment, images: Images) -> int:
    """The time for one image. Tensor parallelism shares it, if the engine splits the tower."""
    tower = _vision_tower(deployment.circuit.model)
    gpus = deployment.circuit.layout.tp if tower and tower.split_parameters else 1
    flops_per_ns = 1e3 * deployment.device.roofline.tflops("bf16") * _SHARE_OF_PEAK
    return int((images.encoder_flops or 0) / gpus / flops_per_ns)


def encoding(pool: Pool, deployment: Deployment, load: Load) -> Pool:
    """As in vLLM, an image is encoded in the step that reaches its first token."""
    if not (load.images and load.images.tokens):
        return pool
    image_ns = encoder_ns(deployment, load.images)
    starts = range(load.prefix_tokens, load.fixed_tokens, load.images.tokens)

    def step_ns(shape: StepShape) -> float:
        reached = sum(
            bisect_left(starts, chunk.context_tokens)
            - bisect_left(starts, chunk.context_tokens - chunk.new_tokens)
            for chunk in shape.chunks
        )
        return pool.step_ns(shape) + reached * image_ns

    return replace(pool, step_ns=step_ns)


def _vision_tower(model: Model) -> Tower | None:
    return next((tower for tower in model.towers if tower.name == "vision"), None)
