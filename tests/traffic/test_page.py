"""Headless tests of the Traffic page."""

import shutil

import pytest

import trajcal
from tests.support import find_by_label

VIEWS = ("Volumes", "Alerts", "Unusual", "Classes", "Maps", "Rules", "Predictability", "Cells and counts")
CUSTOM_RULES = "Class(c,t,+k)\nClass(c,t1,+j) ^ Next(t1,t2) => Class(c,t2,+k)"


@pytest.fixture(scope="module")
def forecast_study(make_count_study, make_office_counts, tmp_path_factory):
    study = make_count_study(tmp_path_factory.mktemp("page") / "study", make_office_counts(12, noise=0.3))
    trajcal.capacity_alerts(study)
    trajcal.predictability(study)
    for model in ("walk", "mln"):
        trajcal.forecast(study, model=model)
    return study


@pytest.fixture
def study(forecast_study, tmp_path):
    return shutil.copytree(forecast_study, tmp_path / "study")


def test_every_view_renders_and_warns_of_a_stale_result(open_page, study, make_count_study, make_office_counts):
    assert not open_page("Traffic", study).warning
    make_count_study(study, make_office_counts(2), start="2024-03-16")
    for view in VIEWS:
        app = open_page("Traffic", study, view=view)
        assert not app.error
        assert view == "Cells and counts" or "the counts changed" in app.warning[0].value


def test_edited_rules_persist_across_views_and_show_learned_weights(open_page, study):
    app = open_page("Traffic", study, view="Rules")
    app.text_area[0].set_value(CUSTOM_RULES).run()
    for view in ("Classes", "Rules"):
        app.query_params["view"] = view
        app.run()
    assert app.text_area[0].value == CUSTOM_RULES
    trajcal.forecast(study, rules_text=CUSTOM_RULES)
    assert app.run().subheader[0].value == "What MLN (custom) learned"
    assert not any("Chance(c,t1" in code.value for code in app.code)


def test_download_uses_the_selected_model(open_page, study):
    app = open_page("Traffic", study, view="Classes", model="Random walk")
    assert find_by_label(app.button, "Forecasts of Random walk")


def test_prefix_shows_cell_count_and_error_appears_under_its_field(open_page, study):
    app = open_page("Traffic", study, view="Cells and counts")
    find_by_label(app.text_input, "Cell id prefix").set_value("B").run()
    assert any("This selects 1 of 4 cells" in caption.value for caption in app.caption)
    find_by_label(app.number_input, "Step (minutes)").set_value(90).run()
    column = next(column for column in app.columns if column.error)
    assert column.number_input[0].label == "Step (minutes)" and "multiple" in column.error[0].value
    assert find_by_label(app.button, "Forecast classes").disabled


def test_replacing_imported_counts_requires_confirmation(open_page, study):
    app = open_page("Traffic", study, view="Cells and counts")
    app.radio[0].set_value("This study's records").run()
    assert find_by_label(app.button, "Count people per block").disabled
    find_by_label(app.checkbox, "Replace the imported counts").check().run()
    assert not find_by_label(app.button, "Count people per block").disabled


def test_volume_button_keeps_the_step_and_forms_show_the_prefix(open_page, study, monkeypatch):
    trajcal.forecast_volumes(study, step_minutes=120, prefix="B")
    for view in ("Volumes", "Cells and counts"):
        app = open_page("Traffic", study, view=view)
        assert find_by_label(app.text_input, "Cell id prefix").value == "B"
    calls = []
    monkeypatch.setattr("trajcal.ui.panels.traffic_volumes.start_job", lambda study, title, *job: calls.extend(job))
    find_by_label(app.button, "Forecast volumes").click().run()
    assert calls[0][1]["step_minutes"] == 120
