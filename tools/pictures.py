"""Photograph a real plan's page for the README: `python -m tools.pictures`."""

import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from playwright.sync_api import Browser, sync_playwright

from met.commands.plan.build import StepChoice, plan_model
from met.commands.plan.page import plan_page
from met.tree import Tree
from met.workspace import Subject, Workspace

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "img" / "plan.png"
CHECKPOINT, DEVICE = "unsloth/Qwen3.8-27B-NVFP4", "h100-sxm"
_WIDTH_PX = 1140
_OFFLINE = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)


@contextmanager
def chromium() -> Iterator[Browser]:
    """The system's own, so that Playwright downloads no browser."""
    program = shutil.which("chromium")
    if program is None:
        raise SystemExit("chromium is not on the PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=_OFFLINE) as browser,
    ):
        yield browser


def main() -> None:
    result = plan_model(Subject(Workspace(Tree()), CHECKPOINT), DEVICE, StepChoice())
    with chromium() as browser:
        tab = browser.new_page(
            viewport={"width": _WIDTH_PX, "height": 1600}, device_scale_factor=1.5
        )
        tab.set_content(plan_page(result.document, result.timeline()))
        bottom_px = tab.locator("section:has(.bar)").evaluate(
            "it => it.offsetTop + it.offsetHeight"
        )
        shot = tab.screenshot(clip={"x": 0, "y": 0, "width": _WIDTH_PX, "height": bottom_px + 13})
    PICTURE.parent.mkdir(exist_ok=True)
    image = Image.open(io.BytesIO(shot)).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE).save(PICTURE, optimize=True)
    print(f"{PICTURE.name}: {PICTURE.stat().st_size // 1000} KB")


if __name__ == "__main__":
    main()
