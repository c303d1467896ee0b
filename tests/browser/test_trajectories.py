"""The Trajectories page in a real browser."""

import re

from playwright.sync_api import expect


def test_diary_explanations_playback_and_invalid_trial_setting(open_tab, server):
    page = open_tab(f"{server}/trajectories")
    expect(page.get_by_text(re.compile(r"made \d+ trips in 8 days"))).to_be_visible()
    expect(page.get_by_text("left at about").first).to_be_visible()
    expect(page.locator("[data-testid=stDeckGlJsonChart] canvas").first).to_be_visible()

    page.get_by_text("with the reason for each position").click()
    expect(page.get_by_text(re.compile(r"served the phone, [\d,]+ m from its site\. (At|On) "))).to_be_visible()

    page.get_by_text("Play the day").click()
    expect(page.get_by_text("▶ Play")).to_be_visible()

    page.get_by_text("Try another cleaner on this user").click()
    page.get_by_role("spinbutton", name="Stay minutes").fill("-5")
    page.keyboard.press("Enter")
    expect(page.get_by_text(re.compile("Stay minutes.*greater than 0"))).to_be_visible()
    expect(page.get_by_text("left at about").first).to_be_visible()
