"""The People page in a browser, from sign-in by start token to a downloaded table."""

import pandas as pd
from playwright.sync_api import expect

import trajcal
from benchmarks.browser import TOKEN, serve_app, wait_for_script
from tests.browser.actions import click_map_until
from tests.people.town import build_town_study


def test_present_population_is_displayed_and_exported(open_tab, tmp_path):
    town = build_town_study(tmp_path / "town")
    with serve_app(tmp_path) as url:
        page = open_tab(f"{url}/people?study=town", signed_in=False)
        expect(page.get_by_role("textbox", name="Access token")).to_be_visible()
        page.goto(f"{url}/people?study=town&token={TOKEN}&block=west")
        expect(page.get_by_text("Block west")).to_be_visible()
        page.reload()  # The cookie keeps the session signed in.
        expect(page.get_by_text("Block west")).to_be_visible()
        assert TOKEN not in page.url
        wait_for_script(page)

        page.locator("[data-testid=stDeckGlJsonChart]").hover()
        expect(page.get_by_text("centre: 51")).to_be_visible()
        click_map_until(page, "Block centre", y_fraction=0.5)
        page.get_by_text("Play", exact=True).click()
        page.wait_for_function("() => document.body.innerText.includes('14:00')")  # Polls on every frame.

        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.get_by_text("Hand over").click()
        expect(page.get_by_text("would be released")).to_be_visible()
        wait_for_script(page)
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        table = pd.read_csv(download.value.path())
        assert table["people"].tolist() == trajcal.table(town, "population")["people"].tolist()
        assert not [address for address in requests if address.startswith(f"{url}/media")]
        assert trajcal.privacy(town)["releases"][1]["to"] == "Download of population.csv"
