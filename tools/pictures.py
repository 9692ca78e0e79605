"""Photograph a plan's page and an estimate's for the README: `python -m tools.pictures`."""

import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from playwright.sync_api import Browser, sync_playwright

from met.commands.estimate.build import Question, estimate_model
from met.commands.estimate.loads import LoadFlags
from met.commands.estimate.page import estimate_page
from met.commands.plan.build import StepChoice, plan_model
from met.commands.plan.page import plan_page
from met.serving.load import Targets
from met.tree import Tree
from met.workspace import Subject, Workspace

ROOT = Path(__file__).resolve().parents[1]
CHECKPOINT, DEVICE = "unsloth/Qwen3.8-27B-NVFP4", "h100-sxm"
TRAFFIC_CHECKPOINT = "Qwen/Qwen3-8B"
TRAFFIC = LoadFlags(traffic=str(ROOT / "examples" / "traffic.csv"), rate=18)
TARGETS = Targets(tpot_ms=50, ttft_ms=800, percentile=95)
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


def photograph(browser: Browser, html: str, last_section: str, name: str) -> None:
    """Save a page from its top to the end of the section that a selector finds."""
    tab = browser.new_page(viewport={"width": _WIDTH_PX, "height": 1600}, device_scale_factor=1.5)
    tab.set_content(html)
    bottom_px = tab.locator(last_section).evaluate("box => box.offsetTop + box.offsetHeight")
    shot = tab.screenshot(clip={"x": 0, "y": 0, "width": _WIDTH_PX, "height": bottom_px + 13})
    picture = ROOT / "docs" / "img" / name
    image = Image.open(io.BytesIO(shot)).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE).save(picture, optimize=True)
    print(f"{name}: {picture.stat().st_size // 1000} KB")


def main() -> None:
    workspace = Workspace(Tree())
    plan = plan_model(Subject(workspace, CHECKPOINT), DEVICE, StepChoice())
    question = Question(TRAFFIC, TARGETS)
    traffic = estimate_model(Subject(workspace, TRAFFIC_CHECKPOINT), DEVICE, question)
    with chromium() as browser:
        plan_html = plan_page(plan.document, plan.timeline())
        photograph(browser, plan_html, "section:has(.bar)", "plan.png")
        photograph(browser, estimate_page(traffic), "section >> nth=1", "traffic.png")


if __name__ == "__main__":
    main()
