"""Widgets whose value is synchronized with a URL query parameter."""

from streamlit.testing.v1 import AppTest


def render_color_page():
    import streamlit as st

    from trajcal.ui.widgets import render_url_choice

    if older_url := st.session_state.pop("older URL", None):
        st.query_params.from_dict(older_url)  # Mimics an interrupted rerun, between a click's callback and its rerun.
    st.text(render_url_choice(st.selectbox, "Colour", "colour", ["red", "green", "blue"]))


def test_click_overrides_url_restored_by_interrupted_rerun():
    app = AppTest.from_function(render_color_page, default_timeout=60).run()
    app.session_state["older URL"] = {"colour": "red"}
    app.selectbox[0].select("green").run()
    assert app.text[0].value == app.query_params["colour"] == "green"


def test_later_url_overrides_earlier_click():
    app = AppTest.from_function(render_color_page, default_timeout=60).run()
    app.selectbox[0].select("green").run()
    app.query_params["colour"] = "blue"
    assert app.run().text[0].value == "blue"
