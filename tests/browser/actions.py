"""Playwright actions that tolerate slow rendering and concurrent Streamlit reruns."""

import contextlib

from playwright.sync_api import TimeoutError as PlaywrightTimeout
from playwright.sync_api import expect

from benchmarks.browser import wait_for_script
from tests.support import wait_until

MAP_SELECTOR = "[data-testid=stDeckGlJsonChart] canvas"
_MAX_ATTEMPTS = 5
_ROW_HEIGHT_PX = 33


def click_map_until(page, text, x_fraction=0.5, y_fraction=0.4):
    """Click the map at fractions of its width and height until the page shows `text`.

    Retries are needed because a click before the map has rendered selects nothing.
    """
    for _ in range(_MAX_ATTEMPTS):
        wait_for_script(page)
        box = page.locator(MAP_SELECTOR).first.bounding_box()
        x, y = box["x"] + x_fraction * box["width"], box["y"] + y_fraction * box["height"]
        page.mouse.move(x, y, steps=3)
        page.wait_for_timeout(500)
        # deck.gl treats a press of over 250 ms as a drag. Under CPU load its picking takes that long, so freeze the
        # clock.
        page.evaluate("() => { const now = Date.now(); window.realNow = Date.now; Date.now = () => now }")
        page.mouse.click(x, y)
        page.wait_for_timeout(500)
        page.evaluate("() => { Date.now = window.realNow }")
        with contextlib.suppress(PlaywrightTimeout):
            page.get_by_text(text).first.wait_for(timeout=15_000)
            return
    raise AssertionError(f"No click on the map led to {text!r}.")


def open_sidebar_page(page, name):
    page.get_by_test_id("stSidebar").get_by_role("link", name=name).click()
    expect(page.locator("h1")).to_have_text(name)
    wait_for_script(page)
    expect(page.get_by_test_id("stException")).to_have_count(0)


def select_option(page, label, option):
    """Select `option` in a selectbox, retrying because a concurrent rerun closes the dropdown."""

    def try_select():
        wait_for_script(page)
        page.get_by_role("combobox", name=label).click()
        page.keyboard.press("ControlOrMeta+a")
        page.keyboard.type(option)
        with contextlib.suppress(PlaywrightTimeout):
            page.get_by_role("option", name=option, exact=True).click(timeout=3_000)
            return True

    wait_until(try_select, 60)
    page.wait_for_timeout(500)
    wait_for_script(page)


def click_center(page, selector):
    page.locator(selector).first.scroll_into_view_if_needed()
    box = page.locator(selector).first.bounding_box()
    page.mouse.move(x := box["x"] + box["width"] / 2, y := box["y"] + box["height"] / 2, steps=3)
    page.wait_for_timeout(500)
    page.mouse.click(x, y, delay=50)


def select_table_row(page, row):
    """Select a row of the page's first table by coordinates, because the table is drawn on a canvas."""
    wait_for_script(page)
    page.get_by_test_id("stDataFrame").first.locator("canvas").first.scroll_into_view_if_needed()
    box = page.get_by_test_id("stDataFrame").first.bounding_box()
    x, y = box["x"] + 16, box["y"] + _ROW_HEIGHT_PX * (row + 1.5)
    page.mouse.move(x, y, steps=3)
    page.wait_for_timeout(300)
    page.mouse.click(x, y, delay=50)


def download_file(page, button):
    """Click a download button and return the path of the saved file."""
    wait_for_script(page)
    with page.expect_download() as download:
        button.click()
    return download.value.path()
