"""The names of CUDA's targets, and which GPUs run the code of each."""

import re
from collections.abc import Iterable

from msgspec import Struct

# NVIDIA does not promise that a cubin runs across minor versions on a Tegra part.
_TEGRA = (53, 62, 72, 87, 101)


class Image(Struct, frozen=True):
    """Code for one arch: machine code, or PTX that the driver compiles as it loads it."""

    arch: str
    is_ptx: bool = False

    def runs_on(self, gpu: int) -> bool:
        """`gpu` is a compute capability, such as 90."""
        built = capability(self.arch)
        if self.arch.endswith("a") or (not self.is_ptx and (gpu in _TEGRA or built in _TEGRA)):
            return gpu == built
        if self.is_ptx and not self.arch.endswith("f"):
            return gpu >= built
        return gpu >= built and gpu // 10 == built // 10


def capability(arch: str) -> int:
    return int(arch.removeprefix("sm_").rstrip("af"))


def parse_arch(text: str) -> str | None:
    """Read `sm_90a`, `compute_90a`, `90a` or `9.0a` as `sm_90a`."""
    found = re.fullmatch(r"(?:sm_?|compute_)?([1-9]\d?)\.?(\d[af]?)", text.lower())
    return f"sm_{found[1]}{found[2]}" if found else None


def in_order(archs: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(archs), key=lambda arch: (capability(arch), arch)))


def chosen_image(images: Iterable[Image], gpu: int) -> Image | None:
    """The image that the driver takes: a cubin before PTX, and then the newest."""
    return max(
        (image for image in images if image.runs_on(gpu)),
        key=lambda image: (not image.is_ptx, capability(image.arch), "a" in image.arch, image.arch),
        default=None,
    )
