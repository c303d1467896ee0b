import trajcal
from tests.support import make_day_records, wait_until
from trajcal.pipeline.jobs import list_jobs
from trajcal.prediction.steps import RUN


def test_overview_reports_next_step_and_stale_results(open_page, village):
    assert open_page("Overview", village).info[0].value.startswith("Next: the study has no")
    trajcal.import_records(village, make_day_records("2024-03-06"))
    app = open_page("Overview", village)
    assert "as the records changed: cleaned records" in app.warning[0].value
    assert "Bring all up to date" in [button.label for button in app.button]
    assert open_page("Trajectories", village).warning[0].value.endswith(": the records changed.")


def test_overview_offers_to_refit_outdated_model(open_page, village):
    trajcal.train(village, model="stay")
    trajcal.update(village, make_day_records("2024-03-06"))
    app = open_page("Overview", village)
    assert app.info[0].value == "Fitted on earlier data: the trained model."
    next(button for button in app.button if button.label == "Refit").click().run()
    assert wait_until(lambda: not list_jobs(village)[0].is_active) and RUN.get_current(village)


def test_block_count_preview_leaves_manifest_unchanged(open_page, study):
    original_manifest = study.manifest
    app = open_page("Blocks", study)
    max_count = app.slider[0].max
    app.slider[0].set_value(max_count).run()
    assert app.metric[0].value == f"{max_count:,.0f}"
    assert study.manifest == original_manifest
    assert trajcal.build_blocks(study, count=20_000).summary["blocks"] == max_count


def test_new_round_does_not_redirect_active_reviewer(open_page, study):
    trajcal.select(study)
    first = trajcal.create_round(study, groups="selection", size=1)
    app = open_page("Review", study)
    second = trajcal.create_round(study, groups="selection", size=1, seed=1)
    assert app.run().selectbox(key="choice-round").value == first.id
    assert open_page("Review", study).selectbox(key="choice-round").value == second.id
