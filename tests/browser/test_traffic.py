from playwright.sync_api import expect

import trajcal
from benchmarks.browser import serve_app
from tests.browser.actions import click_map_until
from tests.support import TIMEZONE
from trajcal.pipeline.jobs import list_jobs


def test_cells_selected_on_map_are_forecast(open_tab, tmp_path, city):
    study = trajcal.Study(tmp_path / "town")
    trajcal.import_counts(study, city / "counts.csv.gz", cells=city / "cells.geojson", timezone=TIMEZONE)
    with serve_app(tmp_path) as url:
        page = open_tab(f"{url}/traffic?study=town&view=Cells+and+counts")
        expect(page.get_by_text("This selects")).to_be_visible()
        page.get_by_text("Clicks choose cells").click()
        click_map_until(page, "This selects 1 of", x_fraction=0.4, y_fraction=0.5)
        click_map_until(page, "This selects 2 of", x_fraction=0.6, y_fraction=0.5)
        page.get_by_role("button", name="Forecast volumes").click()
        expect(page.get_by_text("is forecast for 2 cells")).to_be_visible()
    assert len(list_jobs(study)) == 1
