"""End-to-end workflows in a browser: the sample study, an import, and a review round."""

import re

import numpy as np
from playwright.sync_api import expect

import trajcal
from benchmarks.browser import serve_app, wait_for_script
from tests.browser.actions import MAP_SELECTOR, click_center, click_map_until, open_sidebar_page, select_option
from tests.support import TIMEZONE, wait_until
from trajcal.pipeline.jobs import list_jobs
from trajcal.review.agreement import compute_fleiss_kappa
from trajcal.ui.widgets import PAGES


def test_first_run_builds_sample_and_renders_every_page(open_tab, tmp_path):
    with serve_app(tmp_path) as url:
        page, study = open_tab(url), trajcal.Study(tmp_path / "sample")
        expect(page.locator(MAP_SELECTOR).first).to_be_visible()
        expect(page.get_by_text("Synthetic data")).to_be_visible()
        expect(page.get_by_text(re.compile(r"Raw: \d\d jumps between sites"))).to_be_visible()
        open_sidebar_page(page, "Blocks")
        expect(page.locator(MAP_SELECTOR).first).to_be_visible()
        click_map_until(page, re.compile(r"\d neighbour"))

        open_sidebar_page(page, "Trajectories")
        expect(page.get_by_text(re.compile(r"The cleaner moved [1-9]"))).to_be_visible()
        expect(page.locator(MAP_SELECTOR).first).to_be_visible()
        page.get_by_text("with the reason for each position").click()
        expect(page.get_by_text(re.compile(r"tower T\d+.* served the phone"))).to_be_visible()
        page.get_by_role("button", name="Next").click()
        expect(page.get_by_text("2 of 299")).to_be_visible()

        open_sidebar_page(page, "Quality")
        expect(page.locator(".barlayer .point")).to_have_count(25)
        click_center(page, ".barlayer .point >> nth=24")
        expect(page.get_by_text("Tick one to open their map")).to_be_visible()

        open_sidebar_page(page, "Runs")
        select_option(page, "Model", "frequent")
        page.get_by_role("button", name="Start training").click()
        wait_until(lambda: study.get_selected("run").summary["model"] == "frequent")

        open_sidebar_page(page, "Compare")
        expect(page.get_by_text("leads with a Top@1")).to_be_visible()
        expect(page.locator(".ytick", has_text="frequent")).to_be_visible()
        with page.expect_download() as download:
            page.get_by_role("button", name="Markdown").click()
        assert "| frequent |" in download.value.path().read_text()

        open_sidebar_page(page, "Traffic")
        page.get_by_test_id("stButtonGroup").get_by_text("Classes", exact=True).click()
        expect(page.get_by_text("Confusion matrices")).to_be_visible()
        wait_for_script(page)
        click_center(page, ".scatterlayer .point >> nth=24")
        expect(page.get_by_text("of Surging forecast as Surging")).to_be_visible()
        for name in PAGES:
            open_sidebar_page(page, name)
            assert "sim0000" not in page.content() + page.url
        assert len(list_jobs(study)) == 1


def test_import_by_path_and_upload_into_new_study(open_tab, tmp_path, city):
    with serve_app(tmp_path, TRAJCAL_STUDY=str(tmp_path / "first"), TRAJCAL_DATA=str(city)) as url:
        page = open_tab(f"{url}/data")
        page.get_by_role("button", name="New study").click()
        page.get_by_label("Name of the study").fill("my city")
        page.get_by_role("button", name="Create").click()
        expect(page).to_have_url(re.compile("study=my"))
        page.keyboard.press("Escape")
        page.get_by_role("textbox", name="Records: or a path").fill("records.csv.gz")
        page.keyboard.press("Enter")
        expect(page.get_by_text("Columns of the records")).to_be_visible()
        wait_for_script(page)
        page.locator("input[type=file]").nth(1).set_input_files(city / "towers.csv")
        expect(page.get_by_text("Columns of the tower table")).to_be_visible()
        select_option(page, "Time zone of the city", TIMEZONE)
        assert "sim0000" not in page.content()
        page.get_by_role("button", name="Import", exact=True).click()
        expect(page.get_by_text("Row counts by file")).to_be_visible()
        open_sidebar_page(page, "Trajectories")
        page.get_by_role("button", name="Remove oscillation and estimate each phone's position").click()
        expect(page.get_by_text("1 of 80")).to_be_visible()
    assert not list((tmp_path / "my city").glob("unfinished/upload-*"))


def test_keyboard_ratings_persist_across_authenticated_restart(open_tab, study):
    trajcal.create_round(study, size=2)
    tokens = {"TRAJCAL_TOKEN": "analyst-0123456789", "TRAJCAL_REVIEW_TOKEN": "reviewer-0123456789"}
    ratings_by_reviewer = {"first": [0, 1, 2, 2], "second": [0, 1, 2, 0]}

    def sign_in(address, token_variable):
        page = open_tab(address)
        page.get_by_role("textbox", name="Access token").fill(tokens[token_variable])
        assert "Quality" not in page.locator("body").inner_text()
        page.get_by_role("button", name="Sign in").click()
        return page

    with serve_app(study.path.parent, TRAJCAL_STUDY=str(study.path), **tokens) as url:
        for name, ratings in ratings_by_reviewer.items():
            # The first iteration is a deep link into a cold server.
            page = sign_in(f"{url}/quality", "TRAJCAL_REVIEW_TOKEN")
            page.get_by_role("textbox", name="Your name").fill(name)
            page.get_by_role("button", name="Start rating").click()
            for rated_count in range(4):
                expect(page.get_by_text(f"{rated_count} of 4 rated")).to_be_visible()
                wait_for_script(page)
                page.wait_for_timeout(300)
                page.keyboard.press(str(ratings[trajcal.review_desk(study, name).next_item()]))
            expect(page.get_by_text("You have rated the whole round")).to_be_visible()
    stored = trajcal.table(study, "ratings", individual=True).groupby("reviewer")["rating"].agg(sorted)
    assert stored.to_dict() == {name: sorted(ratings) for name, ratings in ratings_by_reviewer.items()}
    # Observed agreement is 3/4 and expected agreement is 22/64, so kappa is 13/21.
    assert np.isclose(compute_fleiss_kappa(np.eye(3)[list(ratings_by_reviewer.values())].sum(axis=0)), 13 / 21)
    with serve_app(study.path.parent, TRAJCAL_STUDY=str(study.path), **tokens) as url:
        expect(
            sign_in(f"{url}/review?view=Results", "TRAJCAL_TOKEN").get_by_text("Fleiss' kappa is 0.62")
        ).to_be_visible()
