"""Every view of every page under Streamlit's AppTest: on empty, partial and complete studies, and behind sign-in."""

import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import streamlit as st
from streamlit.testing.v1 import AppTest

import trajcal
from tests.support import ROOT, TIMEZONE
from trajcal import InputError
from trajcal.release.authentication import get_start_token, is_shared
from trajcal.ui.forms import find_data_files
from trajcal.ui.widgets import PAGES, get_page_path

TOKEN, REVIEW_TOKEN = "a" * 16, "r" * 16
WRONG_PLURAL_PATTERN = re.compile(
    r"(?<![\d.,@])1\** (users|records|rows|days|trips|blocks|towers|cells|targets|people)\b"
)


@pytest.fixture
def load_page(monkeypatch, tmp_path):
    monkeypatch.setenv("TRAJCAL_STUDIES", str(tmp_path / "studies"))
    monkeypatch.chdir(ROOT)

    def load_page(study, name, **params):
        monkeypatch.setenv("TRAJCAL_STUDY", str(study))
        app = AppTest.from_file(ROOT / "app.py", default_timeout=120).switch_page(get_page_path(name))
        app.query_params.update(
            params, **({} if is_shared(st.get_option("server.address")) else {"token": get_start_token()})
        )
        app.run()
        assert not app.exception, app.exception
        return app

    return load_page


@pytest.fixture(scope="module")
def studies(prepared, city, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    full_study = shutil.copytree(prepared.path, directory / "full")
    for command in (
        trajcal.count_people,
        trajcal.score,
        trajcal.select,
        trajcal.create_round,
        trajcal.count_records,
        trajcal.predictability,
    ):
        command(full_study)
    trajcal.import_truth(full_study, city / "truth_users.csv")
    trajcal.review_desk(full_study, "one").rate(0, 1)
    trajcal.forecast(full_study, rules_text="Class(c,t1,+j) ^ Next(t1,t2) => Class(c,t2,+k)")
    for options in ({"model": "stay"}, {"rounds": 1}, {"rounds": 1, "calibrate": "consistency"}):
        trajcal.train(full_study, **options)
    trajcal.predict(full_study)
    trajcal.build_blocks(shutil.copytree(full_study, directory / "stale"), count=10)
    single_record = pd.DataFrame({"user": ["sim0000"], "time": 1_547_425_800, "lon": 1.0, "lat": 2.0})
    trajcal.import_records(directory / "one record", single_record, timezone=TIMEZONE)
    trajcal.count_people(directory / "one record")
    visits = pd.read_csv(city / "records.csv.gz").rename(columns={"tower_id": "place"})[::9]
    trajcal.import_records(directory / "visits", visits, visits=True, timezone=TIMEZONE)
    for model in ("stay", "markov"):
        trajcal.train(directory / "visits", model=model)
    trajcal.predict(directory / "visits")
    return directory


@pytest.mark.parametrize("study_name", ["empty", "one record", "visits", "stale", "full"])
@pytest.mark.parametrize("name", PAGES)
def test_every_view_renders_without_user_ids(load_page, studies, name, study_name):
    default_view = load_page(studies / study_name, name)
    assert default_view.title[0].value == name
    view_selector = next(
        (group for group in default_view.get("button_group") if group.key in {"choice-view", "choice-launch"}), None
    )
    for app in [
        default_view,
        *(
            load_page(studies / study_name, name, **{view_selector.key[7:]: view})
            for view in (view_selector.options[1:] if view_selector else [])
        ),
    ]:
        assert not app.error, app.error[0].value
        page_text = " ".join(str(getattr(element, "proto", "")) for element in app.main)
        assert "sim0000" not in page_text
        assert not WRONG_PLURAL_PATTERN.findall(page_text)


def test_missing_step_has_build_button(load_page, study):
    assert "Score each user's data quality" in [button.label for button in load_page(study.path, "Quality").button]


def test_trial_cleaner_leaves_study_unchanged(load_page, study):
    app, cleaned = load_page(study.path, "Trajectories"), study.get_selected("clean")
    statistics_pattern = re.compile(r"gyration ([\d.]+) km; entropy ([\d.]+) bits")
    original_statistics = statistics_pattern.search(app.main.markdown[0].value).groups()
    assert "The cleaner moved **0 of" not in app.main.markdown[0].value
    next(box for box in app.selectbox if box.label == "Method").select("none").run()
    summary = app.main.markdown[0].value
    assert "The cleaner moved **0 of" in summary and "Trial" in summary
    assert statistics_pattern.search(summary).groups() != original_statistics
    assert study.get_selected("clean") == cleaned


def test_id_lookup_puts_only_user_index_in_url(load_page, study):
    app = load_page(study.path, "Trajectories")
    app.text_input[0].set_value("sim0000042")
    next(button for button in app.button if button.label == "Find").click().run()
    user_index = study.get_selected("records").read_table("users")["user_id"].to_pylist().index("sim0000042")
    assert app.query_params["user"] in (str(user_index), [str(user_index)]) and "sim" not in str(app.query_params)


def test_invalid_rule_reports_line_and_column(load_page, studies):
    app = load_page(studies / "full", "Traffic", view="Rules")
    app.text_area[0].set_value("Class0(c,t)\nClass0(c,t) ^ Rain(t)")
    next(button for button in app.button if button.label == "Learn and forecast").click().run()
    assert "Line 2, column 15" in app.error[0].value


@pytest.mark.parametrize("name", PAGES)
@pytest.mark.parametrize("address", ["0.0.0.0", None])
def test_every_page_requires_sign_in_on_non_loopback_address(load_page, prepared, monkeypatch, name, address):
    monkeypatch.setattr(st, "get_option", lambda option: address)
    assert "TRAJCAL_TOKEN" in load_page(prepared.path, name).error[0].value
    monkeypatch.setenv("TRAJCAL_TOKEN", TOKEN)
    app = load_page(prepared.path, name)
    assert [title.value for title in app.title] == ["trajcal"] and not app.sidebar.children
    app.text_input[0].set_value(TOKEN)
    assert app.button[0].click().run().title[0].value == name


def test_reviewer_can_access_only_rating_view(load_page, studies, monkeypatch):
    monkeypatch.setenv("TRAJCAL_TOKEN", TOKEN)
    monkeypatch.setenv("TRAJCAL_REVIEW_TOKEN", REVIEW_TOKEN)
    app = load_page(studies / "full", "Quality", view="Results")
    app.text_input[0].set_value("an invalid token")
    assert "is not valid" in app.button[0].click().run().error[0].value
    app.text_input[0].set_value(REVIEW_TOKEN)
    app.button[0].click().run()
    assert app.title[0].value == "Review" and not app.metric and not app.get("button_group")


def test_input_paths_are_confined_to_data_directory(tmp_path, monkeypatch, write):
    monkeypatch.setattr("trajcal.ui.forms.require_analyst", lambda: None)
    (data_directory := tmp_path / "data").mkdir()
    monkeypatch.setenv("TRAJCAL_DATA", str(data_directory))
    inside, outside = write("data/a.csv", "x"), write("secret.csv", "x")
    assert find_data_files("*.csv") == find_data_files(str(inside)) == [inside]
    (data_directory / "link.csv").symlink_to(outside)
    for pattern in (str(outside), "../secret.csv", "../*.csv", "link.csv", "*.csv"):
        with pytest.raises(InputError, match="must stay inside"):
            find_data_files(pattern)


def test_no_page_imports_torch():
    code = "import importlib, pkgutil, sys, trajcal.ui as ui\n"
    code += (
        "for module in pkgutil.walk_packages(ui.__path__, 'trajcal.ui.'): importlib.import_module(module.name)\n"
        "print('torch' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, stderr=subprocess.DEVNULL).strip() == "False"
    )
