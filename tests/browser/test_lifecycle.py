"""An uploaded census and the settings survive an erasure and retention that are done on the pages."""

import datetime as dt

import pandas as pd
from playwright.sync_api import expect

import trajcal
from benchmarks.browser import serve_app, wait_for_script
from tests.browser.actions import open_sidebar_page
from tests.people.town import DAYS, build_town_study
from tests.support import wait_until
from trajcal.people.steps import PEOPLE


def test_an_uploaded_census_survives_erasure_and_retention(open_tab, tmp_path):
    study = trajcal.Study(build_town_study(tmp_path / "town"))
    census = tmp_path / "census.csv"
    pd.DataFrame({"block_id": ["west", "centre"], "residents": [3_000, 2_000]}).to_csv(census, index=False)
    with serve_app(tmp_path, TRAJCAL_STUDY=str(study.path)) as url:
        page = open_tab(f"{url}/people?study=town&view=Census")
        page.locator("input[type=file]").set_input_files(census)
        page.get_by_role("button", name="Count with this census").click()
        expect(page.get_by_text("users represent the")).to_be_visible()

        open_sidebar_page(page, "Privacy")
        page.get_by_role("button", name="Erase a user").click()
        page.get_by_label("The user's original id").fill("w00")
        page.get_by_role("button", name="Erase permanently").click()
        expect(page.get_by_text("Records erased")).to_be_visible()
        page.keyboard.press("Escape")
        wait_for_script(page)

        page.get_by_role("button", name="Retention period").click()
        today = pd.Timestamp.now(study.timezone).date()
        page.get_by_label("Days to keep").fill(str((today - dt.date.fromisoformat(DAYS[1])).days))
        page.keyboard.press("Enter")
        expect(page.get_by_text(f"from before {DAYS[1]}")).to_be_visible()
        assert trajcal.privacy(study)["first_day"] == DAYS[0]
        page.get_by_role("button", name="records permanently").click()
        expect(page.get_by_text("only the released population")).to_be_visible()
        page.keyboard.press("Escape")

        open_sidebar_page(page, "People")
        expect(page.get_by_text("1 day with deleted records")).to_be_visible()
        page.get_by_role("button", name="Rebuild with the last settings").click()
        people = wait_until(lambda: PEOPLE.get_current(study))
    # The one user who lives outside the census has the mean weight of the 49 remaining residents.
    assert (people.summary["census"], people.summary["people"]) == ("census.csv", round(5_000 + 5_000 / 49, 1))
    assert not people.settings["hidden_trips"] and study.get_selected("clean").settings["method"] == "none"
