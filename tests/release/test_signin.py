"""Access control of an app that was started with its defaults."""

import shutil

import pytest
from streamlit.testing.v1 import AppTest

from tests.support import ROOT
from trajcal.release.authentication import get_start_token


@pytest.fixture
def open_privacy_page(monkeypatch, tmp_path, village):
    shutil.copytree(village.path, tmp_path / "studies" / "secret")
    monkeypatch.setenv("TRAJCAL_STUDIES", str(tmp_path / "studies"))
    monkeypatch.setattr("trajcal.ui.signin._INVALID_TOKEN_DELAY_S", 0)
    monkeypatch.chdir(ROOT)

    def open_privacy_page(**params):
        app = AppTest.from_file(ROOT / "app.py", default_timeout=60).switch_page("pages/privacy.py")
        app.query_params.update(params)
        assert not app.run().exception
        return app

    return open_privacy_page


def test_without_the_token_only_the_sample_opens(open_privacy_page):
    assert open_privacy_page().title[0].value == "Privacy"
    assert open_privacy_page().sidebar.selectbox[0].options == ["sample"]
    for params in ({"study": "secret"}, {"study": "secret", "token": "wrong token"}):
        assert [title.value for title in open_privacy_page(**params).title] == ["trajcal"]


def test_token_link_opens_a_study_and_is_removed_from_the_url(open_privacy_page):
    app = open_privacy_page(study="secret", token=get_start_token())
    assert app.metric[0].value == "3" and "token" not in app.query_params
    assert not app.sidebar.button[0].click().run().metric  # signed out


def test_sign_out_in_another_tab_ends_the_session(open_privacy_page):
    first_tab, other_browser = (open_privacy_page(study="secret", token=get_start_token()) for _ in range(2))
    second_tab = open_privacy_page(study="secret", token=get_start_token())
    second_tab.session_state["ticket"] = first_tab.session_state["ticket"]  # as the shared cookie does
    first_tab.sidebar.button[0].click().run()
    assert not second_tab.run().metric and other_browser.run().metric


def test_a_sample_that_holds_other_records_needs_the_token(open_privacy_page, tmp_path):
    (tmp_path / "studies" / "secret").rename(tmp_path / "studies" / "sample")
    app = open_privacy_page()
    assert not app.metric
    app.text_input[0].set_value(f" {get_start_token()} ")
    assert app.button[0].click().run().metric[0].value == "3"


def test_link_to_a_missing_study_shows_an_error(open_privacy_page):
    assert "no study called 'typo'" in open_privacy_page(study="typo", token=get_start_token()).error[0].value
