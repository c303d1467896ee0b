"""Selections shared between widgets, and downloads of the selected data."""

import io
import re

import numpy as np
import pandas as pd
from PIL import Image
from playwright.sync_api import expect
from scipy.ndimage import uniform_filter

import trajcal
from benchmarks.browser import wait_for_script
from tests.browser.actions import (
    MAP_SELECTOR,
    click_center,
    click_map_until,
    download_file,
    select_option,
    select_table_row,
)
from trajcal.charts.palette import FLAGGED_COLOR, to_rgba
from trajcal.charts.quality import compute_histogram
from trajcal.quality.settings import HIGH_SCORE_THRESHOLD


def test_histogram_and_group_selections_are_mutually_exclusive(open_tab, server, populated_study):
    scores = populated_study.get_selected("scores").read_frame("users")["score"]
    bin_counts = compute_histogram(scores)
    page = open_tab(f"{server}/quality")
    group = page.get_by_role("radio", name="Above the high threshold")
    caption = page.get_by_text("Tick one to open their map")
    group.click()
    expect(caption).to_have_text(re.compile(f"^{(scores > HIGH_SCORE_THRESHOLD).sum()} users"))
    click_center(page, f".barlayer .point >> nth={bin_counts.argmax()}")
    expect(caption).to_have_text(re.compile(f"^{bin_counts.max()} users"))
    wait_for_script(page)
    group.click()
    expect(caption).to_have_text(re.compile(f"^{(scores > HIGH_SCORE_THRESHOLD).sum()} users"))

    released = pd.read_csv(download_file(page, page.get_by_role("button", name="CSV")))
    assert len(released) and released["min_users"].eq(15).all()
    page.get_by_role("button", name="Each user's scores").click()
    page.get_by_role("textbox", name="Recipient").fill("Office")
    page.keyboard.press("Enter")
    button = page.get_by_test_id("stPopoverBody").get_by_role("button", name="Download")
    expect(button).to_be_visible()
    pseudonyms = trajcal.table(populated_study, "scores", individual=True, recipient="Office")["user_id"]
    assert pd.read_csv(download_file(page, button))["user_id"].tolist() == pseudonyms.tolist()


def test_last_click_selects_cell_and_download_follows_selected_forecaster(open_tab, server, populated_study):
    ranked_ids = trajcal.table(populated_study, "alerts")["cell_id"].tolist()
    page = open_tab(f"{server}/traffic?view=Alerts")
    expect(page.get_by_text(f"Cell {ranked_ids[0]}, each day")).to_be_visible()
    other_cell_pattern = re.compile(f"Cell (?!{ranked_ids[0]}|{ranked_ids[1]})\\w+, each day")
    select_table_row(page, 1)
    expect(page.get_by_text(f"Cell {ranked_ids[1]}, each day")).to_be_visible()
    click_map_until(page, other_cell_pattern, x_fraction=0.25, y_fraction=0.3)
    select_table_row(page, 1)  # This would deselect the row if the table had kept its selection.
    expect(page.get_by_text(f"Cell {ranked_ids[1]}, each day")).to_be_visible()

    page.get_by_test_id("stButtonGroup").get_by_text("Classes", exact=True).click()
    select_option(page, "Forecaster", "Majority")
    forecasts = pd.read_csv(download_file(page, page.get_by_role("button", name="Forecasts of Majority")))
    assert forecasts["predicted"].nunique() == 1 < forecasts["walk"].nunique()


def test_hot_spot_table_and_map_selections_are_mutually_exclusive(open_tab, server):
    page = open_tab(f"{server}/trajectories?view=Hot+spots")
    caption = page.get_by_text("Users affected by")
    initial_text = caption.inner_text()
    select_table_row(page, 1)
    expect(caption).not_to_have_text(initial_text)
    selected_text = caption.inner_text()
    x_fraction, y_fraction = locate_color(page, FLAGGED_COLOR)
    click_map_until(page, re.compile(f"^(?!{selected_text})Users affected by"), x_fraction, y_fraction)
    select_table_row(page, 1)
    expect(caption).to_have_text(selected_text)


def locate_color(page, color):
    """Return the position of the map patch closest to `color`, as fractions of the map's width and height."""
    page.wait_for_timeout(1_000)
    pixels = np.asarray(Image.open(io.BytesIO(page.locator(MAP_SELECTOR).screenshot())).convert("RGB"), float)
    distance = uniform_filter(np.abs(pixels - to_rgba(color)[:3]).sum(axis=2), 4)
    row, column = np.unravel_index(distance.argmin(), distance.shape)
    return column / distance.shape[1], row / distance.shape[0]
