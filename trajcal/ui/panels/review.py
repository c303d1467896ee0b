"""Review page: blind rating of trajectories, the results of a round, and the creation of a round."""

import numpy as np
import pandas as pd
import streamlit as st

from trajcal.base.clock import MINUTE_US
from trajcal.base.formatting import format_count
from trajcal.blocks.steps import BLOCKS
from trajcal.charts.palette import RAW_COLOR
from trajcal.charts.quality import build_review_table, describe_agreement
from trajcal.charts.trajectories import SITE_HEATMAP_LEGEND, AnimatedTrack, plot_day_animation, plot_site_heatmap
from trajcal.cleaning.steps import CleanSummary
from trajcal.mobility.steps.inspection import load_user_track
from trajcal.review.settings import ReviewSettings, RoundSettings
from trajcal.review.steps import ROUND, RoundSummary
from trajcal.review.steps.rounds import RUBRIC, ReviewDesk, review_desk, review_results
from trajcal.study import Artifact, Study
from trajcal.ui import cache, maps
from trajcal.ui.downloads import render_export_button, render_table_with_csv
from trajcal.ui.forms import render_settings_form
from trajcal.ui.jobs import has_active_job, start_job
from trajcal.ui.widgets import render_chart, render_command_line, render_legend, render_metrics, render_url_choice

_MAX_DISPLAYED_DAYS = 10


def render_round_selector(study: Study, rounds: list[Artifact[RoundSummary]]) -> Artifact[RoundSummary]:
    """Render the round selector and return the round in the URL, or else the latest.

    The round is written to the URL, so that creating another round does not redirect active reviewers.

    Args:
        study: Study shown on the page.
        rounds: All review rounds, oldest first.
    """
    rounds_by_id = {review_round.id: review_round for review_round in rounds}
    labels = {
        review_round.id: f"Round {number}: {format_count(sum(review_round.summary['groups'].values()), 'user')}"
        for number, review_round in enumerate(rounds, start=1)
    }
    latest_round = ROUND.get_selected(study) or rounds[-1]
    selector_options = {"format_func": labels.get, "width": 220, "label_visibility": "collapsed"}
    round_id = render_url_choice(
        st.selectbox, "Round", "round", list(rounds_by_id)[::-1], default=latest_round.id, **selector_options
    )
    if not has_active_job(study) or st.session_state.get("reviewer"):
        st.query_params["round"] = round_id
    return rounds_by_id[round_id]


def render_round_form(study: Study) -> None:
    """Render the form that samples a review round, with an unused seed as the default.

    Args:
        study: Study shown on the page.
    """
    st.write(
        "Draw two groups of users for people to rate. Reviewers see neither scores, groups nor each other's ratings."
    )
    existing_settings = [review_round.settings for review_round in ROUND.list_artifacts(study)]
    unused_seed = max((settings["seed"] + 1 for settings in existing_settings), default=0)
    fields = ReviewSettings.model_fields
    values = render_settings_form(ReviewSettings, fields, f"round-{unused_seed}", {"seed": unused_seed}, column_count=5)
    if values in existing_settings:
        st.info("A round was drawn with these settings already. Choose another seed to draw other users.")
    if st.button("Draw the round", type="primary"):
        st.session_state.pop("reviewer", None)
        st.query_params.pop("round", None)
        st.query_params["view"] = "Rate"
        start_job(study, "Drawing a review round", ("review create", values))
    render_command_line(study, "review create", values)


def render_rating_view(study: Study, cleaned: Artifact[CleanSummary], review_round: Artifact[RoundSummary]) -> None:
    """Ask for the reviewer's name, then render their next unrated item with the rating buttons.

    Args:
        study: Study shown on the page.
        cleaned: Cleaned records. Only their raw positions are shown.
        review_round: Round being rated.
    """
    if not st.session_state.get("reviewer"):
        with st.form("reviewer-name", width=420):
            name = st.text_input("Your name", help="Give the same name again to carry on where you stopped.")
            if st.form_submit_button("Start rating", type="primary"):
                st.session_state["reviewer"] = review_desk(study, name, review_round.id).reviewer
                st.rerun()
        return
    reviewer_desk = review_desk(study, st.session_state["reviewer"], review_round.id)
    item = reviewer_desk.next_item()
    rated_count, item_count = reviewer_desk.get_progress()
    left, right = st.columns([5, 2])
    with right:
        st.progress(rated_count / item_count, f"{rated_count} of {item_count} rated")
        if item is not None:
            _render_rating_buttons(reviewer_desk, item)
        with st.container(horizontal=True):
            st.button("Undo", shortcut="U", on_click=reviewer_desk.undo)
            st.button("Change reviewer", on_click=st.session_state.pop, args=("reviewer",), type="tertiary")
    with left:
        if item is None:
            st.success("You have rated the whole round. Thank you.")
        else:
            _render_review_item(study, cleaned, review_round, reviewer_desk.user(item), item)


def _render_rating_buttons(reviewer_desk: ReviewDesk, item: int) -> None:
    """Key each button by item, so that a shortcut pressed while the next item loads cannot rate that item."""
    st.write("How understandable is this trajectory?")
    for rating, description in enumerate(RUBRIC):
        label = f"**{rating}** · {description}"  # In the label, so that a narrow layout cannot separate the two.
        st.button(
            label,
            f"rate-{item}-{rating}",
            shortcut=str(rating),
            on_click=reviewer_desk.rate,
            args=(item, rating),
            width="stretch",
            wrap=True,
        )
    st.button("Skip for now", f"skip-{item}", shortcut="S", on_click=reviewer_desk.rate, args=(item, None))


def _render_review_item(
    study: Study, cleaned: Artifact[CleanSummary], review_round: Artifact[RoundSummary], user: int, item: int
) -> None:
    """Render raw records only, because the cleaner's corrections would reveal the score."""
    records = load_user_track(cleaned, cache.load_sites(cleaned), study.timezone, user).records
    is_review_day = records["day"].isin(np.array(review_round.summary["days"], "M8[D]").astype(int))
    days = (
        records["day"][is_review_day if is_review_day.any() else slice(None)].unique()[-_MAX_DISPLAYED_DAYS:].tolist()
    )
    records = records[records["day"].isin(days)].head(maps.MAX_POINTS)
    bbox = maps.compute_bounding_box(records["raw_lon"], records["raw_lat"])
    local_times = pd.to_datetime((records["day"] * 1_440 + records["minute"]) * MINUTE_US, unit="us")
    tracks = {"Serving tower": AnimatedTrack(RAW_COLOR, records["raw_lon"].to_numpy(), records["raw_lat"].to_numpy())}
    outlines = maps.select_block_outlines(BLOCKS.get_selected(study), bbox)
    render_chart(plot_day_animation(local_times.dt.strftime("%a %H:%M").tolist(), tracks, outlines), f"item-{item}")
    render_legend(SITE_HEATMAP_LEGEND)
    render_chart(plot_site_heatmap(records, days, ("site",)))


def render_review_results(study: Study, review_round: Artifact[RoundSummary]) -> None:
    """Render a round's inter-rater agreement, its correlation with the score, and the ratings by group.

    Args:
        study: Study shown on the page.
        review_round: Round to summarize.
    """
    summary = review_results.__wrapped__(study, RoundSettings(round=review_round.id))
    if not summary["ratings"]:
        st.info("Nobody has rated this round yet. Choose **Rate** to begin.", icon=":material/info:")
        return
    statistics = {
        "Fleiss' kappa": summary["agreement"]["kappa"],
        "Rank correlation with the score": summary["correlation_with_score"],
    }
    render_metrics(
        {"Reviewers": summary["reviewers"], "Ratings": summary["ratings"]}
        | {label: "–" if value is None else f"{value:.2f}" for label, value in statistics.items()}
    )
    st.write(describe_agreement(summary))
    render_table_with_csv(study, "review-results", build_review_table(summary))
    if st.checkbox("Export the ratings with the users' original ids. The export is logged."):
        render_export_button(study, "Ratings", "ratings", run=review_round.id, individual=True)
    render_command_line(study, "review results", {"round": review_round.id})
