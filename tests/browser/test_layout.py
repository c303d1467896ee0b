"""Rendering in the dark theme and on laptop and tablet viewports."""

import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from benchmarks.browser import wait_for_script
from tests.browser.actions import MAP_SELECTOR, download_file, open_sidebar_page

LAPTOP = {"viewport": {"width": 1280, "height": 800}}
TABLET = {"viewport": {"width": 820, "height": 1180}, "has_touch": True}
_FIND_OVERFLOW_SCRIPT = """() => [...document.querySelectorAll(
        "[data-testid=stMain], [data-testid=stMain] :is(button, [data-testid^=stMetric]) :is(p, div)")]
    .filter(part => part.clientWidth && part.scrollWidth > part.clientWidth + 1)
    .map(part => part.innerText.slice(0, 60))"""


@pytest.mark.parametrize(
    ("device", "page_names"),
    [(LAPTOP, ["Trajectories"]), (TABLET, ["Overview", "Data", "Trajectories", "People", "Traffic"])],
    ids=["laptop", "tablet"],
)
def test_no_page_overflows_horizontally_or_truncates_labels(open_tab, server, device, page_names):
    page = open_tab(f"{server}/review", **device)
    page.get_by_role("textbox", name="Your name").fill("Ann")
    page.get_by_role("button", name="Start rating").click()
    expect(page.get_by_role("button", name="only roughly be identified")).to_be_in_viewport(ratio=1)
    wait_for_script(page)
    assert page.evaluate(_FIND_OVERFLOW_SCRIPT) == []
    for name in page_names:
        open_sidebar_page(page, name)
        assert page.evaluate(_FIND_OVERFLOW_SCRIPT) == [], name


def load_grayscale(image_file):
    return np.asarray(Image.open(image_file).convert("L"))


def test_dark_theme_map_image_has_light_text(open_tab, server):
    page = open_tab(f"{server}/blocks", color_scheme="dark", **LAPTOP)
    expect(page.locator(MAP_SELECTOR)).to_be_visible()
    wait_for_script(page)
    page.wait_for_timeout(1_500)
    assert np.median(load_grayscale(io.BytesIO(page.screenshot()))) < 60
    saved_pixels = load_grayscale(download_file(page, page.get_by_role("button", name="Save image")))
    height = int(page.locator(MAP_SELECTOR).bounding_box()["height"])
    for region in (
        saved_pixels[height - 45 : height, :150],
        saved_pixels[height:, :120],
    ):  # The scale bar and the legend title.
        assert np.median(region) < 60 and region.max() > 180
