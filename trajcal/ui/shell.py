"""The set-up that every page shares: sign-in, study selection, navigation and job status."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import streamlit as st

from trajcal.base.directories import get_studies_directory
from trajcal.base.errors import InputError, TrajcalError
from trajcal.release.retention import apply_pending_deletions, has_pending_deletion
from trajcal.release.sample import is_untouched_sample, unpack_sample
from trajcal.release.writers import escape_markdown
from trajcal.study import Study
from trajcal.ui.downloads import log_saved_images
from trajcal.ui.jobs import has_active_job, render_job_banner
from trajcal.ui.signin import (
    is_guest,
    is_reviewer,
    render_account_controls,
    require_analyst,
    require_token,
    resolve_session_role,
)
from trajcal.ui.widgets import PAGES, SAMPLE_STUDY_NAME, get_page_path, is_synthetic, render_error
from trajcal.workflows.precompilation import start_precompilation

_FAVICON_SVG = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32"><path d="M3 25 11 9l5 14 5-15 8 9" fill="none" '
    'stroke="#E69F00" stroke-width="2"/><path d="M3 25Q13 13 29 17" fill="none" stroke="#0072B2" '
    'stroke-width="4"/></svg>'
)
_PAGE_STYLE = """<style>
.stMainBlockContainer { padding: 3.75rem 2.5rem 3rem }  /* the top clears Streamlit's header */
[data-testid=stSidebar] { min-width: 220px }
.st-key-heading { align-items: baseline; row-gap: 0 }
.st-key-heading h1 { padding-top: 0 }
[class*=st-key-download-CSV-] button[kind=tertiary] { min-height: 0; opacity: .7 }
[class*=st-key-download-CSV-]:has(button[kind=tertiary]) { margin-top: -.7rem }
[data-testid=stMetricLabel] * { white-space: normal }
@media (max-width: 1100px) {
    .stMainBlockContainer { padding-inline: 1.2rem }
    .stColumn:has(.stMetric) { min-width: 13rem }
    .stColumn:has(.stDeckGlJsonChart, .stDataFrame) { min-width: 100% }
    .stColumn:has(.stPlotlyChart, .stButtonGroup):not(:has(.stDeckGlJsonChart, .stDataFrame)) { min-width: 17rem }
}
</style>"""


@contextmanager
def render_page(name: str) -> Iterator[Study]:
    """Render a page's frame and show the errors of its body. Every page needs it, since a deep link skips `app.py`.

    Args:
        name: The page's title, a key of `PAGES`.

    Yields:
        The selected study.
    """
    st.set_page_config(page_title=f"{name} · trajcal", page_icon=_FAVICON_SVG, layout="wide", initial_sidebar_state=220)
    st.html(_PAGE_STYLE)
    start_precompilation()
    resolve_session_role()
    if is_guest() and not _is_sample_requested():
        require_token()
    if is_reviewer() and name != "Review":
        st.switch_page(get_page_path("Review"), query_params={"study": st.query_params.get("study", "")})
    try:
        study = _render_sidebar()
        heading = st.container(horizontal=True, key="heading")
        heading.title(name, anchor=False, width="content")
        _prepare_study(study)
        badge = " &nbsp; :orange-badge[Synthetic data]" if is_synthetic(study) else ""
        heading.caption(PAGES[name][1] + badge, width="content")
        with heading.container(width=1):
            log_saved_images(study, name)
        with st.container():
            if not is_reviewer():
                render_job_banner(study)
        yield study
    except (TrajcalError, PermissionError) as error:
        render_error(str(error))
        st.stop()  # An error before the yield must also skip the body of the page.


def _is_sample_requested() -> bool:
    """Check whether the page would show the synthetic sample, the only study that guests may open."""
    requested_name = st.query_params.get("study", SAMPLE_STUDY_NAME)
    return (
        requested_name == SAMPLE_STUDY_NAME
        and not os.environ.get("TRAJCAL_STUDY")
        and is_untouched_sample(_get_sample_study())
    )


def _get_sample_study() -> Study:
    return Study(get_studies_directory() / SAMPLE_STUDY_NAME)


def list_studies() -> dict[str, Study]:
    """List the session's studies by name: the server's study or else the sample, then the stored ones."""
    if is_guest():
        return {SAMPLE_STUDY_NAME: _get_sample_study()}
    stored_studies = {
        path.parent.name: Study(path.parent) for path in sorted(get_studies_directory().glob("*/manifest.json"))
    }
    if configured_path := os.environ.get("TRAJCAL_STUDY"):
        study = Study(configured_path)
        name = f"{SAMPLE_STUDY_NAME} (given)" if study.path.name == SAMPLE_STUDY_NAME else study.path.name
        return {name: study} | {
            study_name: stored_studies[study_name] for study_name in stored_studies if study_name != name
        }
    return {SAMPLE_STUDY_NAME: _get_sample_study()} | stored_studies


def create_study(name: str) -> Study:
    """Create an empty study in the studies directory. Only an analyst may do so.

    Args:
        name: An unused name of up to 60 letters, digits, spaces, dots and hyphens.
    """
    require_analyst()
    if not re.fullmatch(r"\w[\w .-]{0,59}", name) or name in list_studies() or name == SAMPLE_STUDY_NAME:
        raise InputError("Give the study a name that no other has, of letters, digits, spaces and hyphens.")
    study = Study(get_studies_directory() / name)
    with study.open_draft("imports"):
        return study


def _render_sidebar() -> Study:
    studies = list_studies()
    requested_name = st.query_params.get("study") or st.session_state.get("study")
    name = requested_name if requested_name in studies else next(iter(studies))
    if st.query_params.get("study") not in (None, "", name):
        _show_missing_study(name)
    with st.sidebar:
        st.header("trajcal", anchor=False)
        if not is_reviewer():
            for title, (icon, _) in PAGES.items():
                st.page_link(get_page_path(title), label=title, icon=f":material/{icon}:", query_params={"study": name})
            selected_name = st.selectbox("Study", list(studies), list(studies).index(name), key=f"study-{name}")
            if selected_name != name:
                st.query_params.from_dict({"study": selected_name})
                st.rerun()
        render_account_controls()
    st.session_state["study"] = st.query_params["study"] = name
    return studies[name]


def _show_missing_study(fallback_name: str) -> None:
    st.title("trajcal", anchor=False)
    render_error(
        f"This server has no study called {st.query_params['study'][:80]!r}. It may have been renamed or deleted."
    )
    st.button(
        escape_markdown(f"Open {fallback_name}"), on_click=st.query_params.from_dict, args=({"study": fallback_name},)
    )
    st.stop()


def _prepare_study(study: Study) -> None:
    if st.session_state["study"] == SAMPLE_STUDY_NAME:
        unpack_sample(study)
    if not study.exists:
        with study.open_draft("imports"):
            pass
    if has_pending_deletion(study) and not has_active_job(study):  # a running job applies pending deletions itself
        with st.spinner("Finishing an erasure, or dropping records that are past the retention period"):
            apply_pending_deletions(study)
        st.cache_resource.clear()
