"""Overview page: a study's key figures, map, status and findings."""

import numpy as np
import pandas as pd
import streamlit as st

from trajcal.base.formatting import format_count
from trajcal.blocks.steps import BLOCKS
from trajcal.catalog import COMMANDS
from trajcal.cleaning.steps import CLEAN
from trajcal.incidents.steps import INCIDENTS
from trajcal.ingest.steps import RECORDS, TOWERS
from trajcal.mobility.steps import DIARIES, DiariesSummary
from trajcal.mobility.steps.inspection import UserDiary, load_user_diary
from trajcal.release.writers import escape_markdown
from trajcal.study import Artifact, Study
from trajcal.ui import cache, maps
from trajcal.ui.downloads import render_download_button
from trajcal.ui.jobs import has_active_job, start_job
from trajcal.ui.panels import trajectory
from trajcal.ui.panels.blocks import render_block_map
from trajcal.ui.panels.user_search import rank_representative_users
from trajcal.ui.widgets import is_synthetic, render_command_line, render_metrics, render_page_link, render_view_selector
from trajcal.workflows.status import StepStatus, find_next_step, list_step_statuses
from trajcal.workflows.updating import describe_outdated_fits, find_outdated_fits

_LINK_WRAP_STYLE = "<style>.st-key-answers a * { white-space: normal; line-height: 1.35 }</style>"
_EXAMPLE_CANDIDATE_COUNT = 12
_PAGES_BY_QUESTION = {
    "How good is this data?": ("Data", "Quality", "Review"),
    "What did cleaning change?": ("Trajectories",),
    "Who is where?": ("People", "Blocks"),
    "How accurate are the models?": ("Compare",),
    "How much traffic is forecast?": ("Traffic",),
}


def render_study_metrics(study: Study) -> None:
    """Render the numbers of users, records and blocks, and the share of corrected records.

    Args:
        study: Study shown on the page.
    """
    records = RECORDS.get_selected(study)
    blocks = BLOCKS.get_selected(study)
    cleaned = CLEAN.get_current(study)
    render_metrics(
        {
            "Users": records.summary["users"] if records else "–",
            "Records": records.summary["accepted"] if records else "–",
            "Blocks": blocks.summary["blocks"] if blocks else "–",
            "Records corrected": f"{cleaned.summary['changed'] / cleaned.summary['records']:.1%}" if cleaned else "–",
        }
    )


def render_overview_map(study: Study) -> None:
    """Render the city map. A synthetic study opens on one cleaned day instead; a real user's day is never shown here.

    Args:
        study: Study shown on the page.
    """
    diaries = DIARIES.get_current(study) if is_synthetic(study) else None
    if diaries and render_view_selector("A day, raw and cleaned", "The city") != "The city":
        _render_example_day(study, diaries)
    else:
        _render_city_map(study)


@cache.cache_results()
def _select_example(diaries: Artifact[DiariesSummary]) -> tuple[int, int, UserDiary]:
    """Return the user index, day and diary of the candidate day with the highest detour ratio, preferring workdays."""
    candidates = []
    for user in rank_representative_users(diaries)[:_EXAMPLE_CANDIDATE_COUNT].tolist():
        diary = load_user_diary(diaries, cache.load_sites(diaries), user)
        day_index = trajectory.select_example_day(diary)
        candidates.append((user, day_index, diary.select_interval(day_index)))
    return max(
        candidates,
        key=lambda candidate: (
            candidate[2].stays["purpose"].eq("work").any(),
            _compute_detour_ratio(candidate[2].records),
        ),
    )


def _compute_detour_ratio(records: pd.DataFrame) -> float:
    """Return the length of the raw path divided by that of the cleaned path."""
    raw_length = np.hypot(records["raw_lon"].diff(), records["raw_lat"].diff()).sum()
    cleaned_length = np.hypot(records["lon"].diff(), records["lat"].diff()).sum()
    return raw_length / cleaned_length if cleaned_length else 0.0


def _render_example_day(study: Study, diaries: Artifact[DiariesSummary]) -> None:
    user, day_index, day = _select_example(diaries)
    sites = cache.load_sites(diaries)
    lon, lat = (day.records[[name, f"raw_{name}"]].to_numpy() for name in ("lon", "lat"))
    bbox = maps.compute_bounding_box(lon, lat, margin=0.08)
    background_layers = maps.build_background_layers(BLOCKS.get_current(study), sites, bbox)
    site_change_count = int(day.records["site"].diff().fillna(0).ne(0).sum())
    layers_by_title = {
        f"Raw: {format_count(site_change_count, 'jump')} between sites": trajectory.build_site_change_layers(
            day.records
        ),
        f"Cleaned: {format_count(len(day.trips), 'trip')}": trajectory.build_diary_layers(day, day_index, bbox),
    }
    west, south, east, north = bbox
    is_wide = east - west > 1.5 * (north - south)
    containers, width, height = ([st.container()] * 2, 560, 200) if is_wide else (st.columns(2), 270, 430)
    for container, (title, layers) in zip(containers, layers_by_title.items(), strict=True):
        with container, st.container(gap="xsmall"):
            st.markdown(f"**{title}**")
            maps.render_map(
                [*background_layers, *layers], bbox, f"overview-{title}", height=height, width=width, max_height=height
            )
    render_page_link(
        "Trajectories", f"Play this day of user no. {user}", user=user, day=day_index, layout="Play the day"
    )


def _render_city_map(study: Study) -> None:
    blocks = BLOCKS.get_selected(study)
    towers = TOWERS.get_selected(study)
    if blocks and blocks.summary["source"] != "places":
        render_block_map(study, blocks, ["Blocks", "Towers"], "Activity", height=440, width=620)
    elif towers and len(sites := cache.load_table(towers, "sites").dropna()):
        bbox = maps.compute_city_bounds(sites)
        maps.render_map(maps.build_background_layers(None, sites, bbox), bbox, "overview", height=440, width=620)
    elif not towers:
        st.info(
            "The map appears here once the blocks are built." if has_active_job(study) else "Begin on the Data page."
        )


def render_next_action(study: Study) -> None:
    """Render the deleted or stale results, the outdated models or the next step, with a button that resolves it.

    Args:
        study: Study shown on the page.
    """
    if has_active_job(study):
        return
    statuses = list_step_statuses(study)
    stale_statuses = [status for status in statuses if status.stale_reason and not status.step.is_trained]
    with st.container(horizontal=True, vertical_alignment="center"):
        if deleted_titles := [status.step.title for status in statuses if status.is_deleted]:
            st.warning(f"Deleted together with records: {', '.join(deleted_titles)}.", icon=":material/history:")
            if st.button("Rebuild with the last settings", type="primary"):
                start_job(study, "Rebuilding results", ("update", {}))
        elif stale_statuses:
            titles = ", ".join(status.step.title for status in stale_statuses)
            st.warning(
                f"{format_count(len(stale_statuses), 'stale result')}, as {stale_statuses[0].stale_reason}: {titles}.",
                icon=":material/history:",
            )
            if st.button("Bring all up to date", type="primary"):
                start_job(study, "Updating the study", ("update", {}))
        elif outdated_fits := find_outdated_fits(study):
            st.info(describe_outdated_fits(outdated_fits), icon=":material/history:")
            if st.button("Refit"):
                start_job(study, "Refitting models", ("update", {"refit": True}))
        elif (step := find_next_step(study, statuses)) and step.command:
            st.info(f"Next: the study has no {step.title} yet.", icon=":material/arrow_circle_right:")
            if st.button(step.command.help.rstrip("."), type="primary"):
                start_job(study, step.command.help.rstrip("."), (step.command.name, {}))


def render_findings(study: Study) -> None:
    """Render each result's main finding as a link to its page, grouped by question.

    Args:
        study: Study shown on the page.
    """
    st.html(_LINK_WRAP_STYLE)
    statuses = [status for status in list_step_statuses(study) if status.step.page and status.artifact]
    for question, pages in _PAGES_BY_QUESTION.items():
        st.markdown(f"**{question}**")
        matching_statuses = [status for status in statuses if status.step.page in pages]
        for status in matching_statuses:
            _render_finding(status)
        if not matching_statuses:
            render_page_link(pages[0], f"No result yet: go to {pages[0]}")


def _render_finding(status: StepStatus) -> None:
    finding = escape_markdown(status.finding or status.step.title.capitalize())
    with st.container(gap=None):
        render_page_link(str(status.step.page), finding, **({"view": "Incidents"} if status.step is INCIDENTS else {}))
        if status.stale_reason:
            st.badge(f"Stale: {status.stale_reason}", color="orange")


def render_study_actions(study: Study) -> None:
    """Render the report download, the pruning button and a link to the Privacy page.

    Args:
        study: Study shown on the page.
    """
    if not study.manifest["selected"]:
        return
    with st.container(horizontal=True, vertical_alignment="center"):
        render_download_button(
            "Report to forward", "report.html", lambda output_path: COMMANDS["report"].run(study=study, out=output_path)
        )
        with st.popover("Delete superseded results", disabled=has_active_job(study)):
            st.write(
                "This frees disk space. It also permanently deletes runs and forecasts on older records or blocks."
            )
            if st.button("Delete them"):
                start_job(study, "Pruning", ("prune", {}))
        render_page_link("Privacy", "Erase a user, or view the release log")
    render_command_line(study, "report", {"out": "report.html"})
