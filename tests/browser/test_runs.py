"""The Runs page in a browser."""

import pytest
from playwright.sync_api import expect

import trajcal
from benchmarks.browser import serve_app, wait_for_script
from trajcal.pipeline.jobs import list_queued_jobs
from trajcal.study.ledger import open_ledger


@pytest.fixture
def url(study):
    with serve_app(study.path.parent) as address:
        yield address


def add_jobs(study, *states):
    """Insert (title, stage) jobs that have no process. The `starting` state makes them count as active."""
    with open_ledger(study) as database:
        for queue_position, (title, stage) in enumerate(states):
            row = (title, '[["slots", {}]]', stage, queue_position, 4e9)
            database.execute("INSERT INTO jobs VALUES (NULL, ?, ?, 'starting', 0, ?, 0, ?, '[]', '', ?)", row)


def test_queue_controls_views_and_validation_work_during_job_polling(study, url, open_tab):
    trajcal.train(study, model="stay")
    trajcal.score(study)
    queued_stage = "Waiting for earlier jobs"
    add_jobs(study, ("busy", "Working"), ("first", queued_stage), ("second", queued_stage), ("third", queued_stage))
    page = open_tab(f"{url}/runs?study=study")
    expect(page.get_by_role("heading", name="Finished scorers")).to_be_visible()

    page.get_by_role("button", name="Run next").last.click()
    expect(page.get_by_test_id("stExpanderDetails").first).to_contain_text("thirdRun nextRemovefirst")
    page.get_by_role("button", name="Remove").nth(1).click()
    expect(page.get_by_text("Queue: 2 waiting")).to_be_visible()
    assert [job.title for job in list_queued_jobs(study)] == ["third", "second"]

    for view, button in [
        ("Scorer", "Start scoring"),
        ("Split of days", "Split the days"),
        ("Predictor", "Start training"),
    ]:
        add_jobs(study, (view, "Working"))  # Makes the next poll rerun the page.
        page.get_by_text(view, exact=True).first.click()
        page.wait_for_timeout(1_500)
        wait_for_script(page)
        expect(page.get_by_role("button", name=button)).to_be_visible()

    page.get_by_role("spinbutton", name="Seed").fill("-1")
    page.keyboard.press("Enter")
    expect(page.locator("code").filter(has_text="--seed -1")).to_be_visible()
    page.get_by_role("button", name="Start training").click()
    expect(page.get_by_test_id("stAlert")).to_contain_text("“Seed”")
    expect(page.get_by_role("heading", name="Finished scorers")).to_be_visible()
