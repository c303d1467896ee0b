"""Quality page: score distributions, example users, score correlations, and the strict selection of test data."""

from typing import Any

import pandas as pd
import streamlit as st

from trajcal.blocks.steps import BLOCKS
from trajcal.charts.palette import CLEAN_COLOR, RAW_COLOR
from trajcal.charts.quality import (
    MODE_LEGEND,
    compute_histogram,
    describe_mode_shift,
    describe_selection_funnel,
    plot_daily_share,
    plot_mode_profile,
    plot_mode_shares,
    plot_score_correlation,
    plot_selection_funnel,
    plot_user_histogram,
)
from trajcal.charts.trajectories import SITE_HEATMAP_LEGEND, plot_site_heatmap, plot_trajectory_thumbnail
from trajcal.mobility.steps import DiariesSummary
from trajcal.mobility.steps.inspection import load_user_track
from trajcal.quality.settings import HIGH_SCORE_THRESHOLD, LOW_SCORE_THRESHOLD, SCORERS, SelectSettings
from trajcal.quality.steps import SCORES, SELECTION, TRUTH, ScoresSummary
from trajcal.quality.steps.diagnostics import (
    compute_daily_cleaned_score,
    read_score_covariates,
    sample_by_score_quantile,
)
from trajcal.study import Artifact, Study
from trajcal.ui import cache
from trajcal.ui.downloads import render_csv_button, render_histogram_download, render_individual_export_button
from trajcal.ui.forms import render_settings_form
from trajcal.ui.jobs import (
    render_missing_result_prompt,
    render_rebuild_prompt,
    require_result,
    start_job,
    warn_if_stale,
)
from trajcal.ui.panels.oscillation import is_in_selected_bins, render_scored_users
from trajcal.ui.selection import SharedSelection
from trajcal.ui.widgets import (
    render_chart,
    render_command_line,
    render_legend,
    render_metrics,
    render_page_link,
    render_url_choice,
    render_user_table,
)

_EXAMPLES_PER_GROUP = 3
_MAX_SCATTER_USERS = 1_500
_COVARIATE_LABELS = {
    "true_noise": "True share of wrong towers",
    "noise_share": "Share moved by the cleaner",
    "records": "Records",
    "spacing": "Tower spacing at home (m)",
    "gyration_km": "Radius of gyration (km)",
    "other": "The other scorer's score",
}
_get_cached_covariates = cache.cache_results()(read_score_covariates)
_get_cached_daily_scores = cache.cache_results()(compute_daily_cleaned_score)


def render_scorer_selector(study: Study) -> Artifact[ScoresSummary]:
    """Render the scorer selector and return its scores, or stop the page with a button that computes them.

    Args:
        study: Study shown on the page.
    """
    latest_scores = SCORES.get_selected(study) or require_result(study, SCORES)
    scorer = render_url_choice(
        st.selectbox, "Scorer", "scorer", SCORERS, default=latest_scores.settings["scorer"], width=200
    )
    scores = SCORES.get_selected(study, scorer)
    if scores is None:
        if not render_rebuild_prompt(study, SCORES, scorer):
            render_missing_result_prompt(
                study, f"The {scorer} scorer has not run", "Score the users", ("score", {"scorer": scorer})
            )
        st.stop()
    warn_if_stale(study, SCORES, scores)
    return scores


def render_score_distribution(study: Study, scores: Artifact[ScoresSummary], diaries: Artifact[DiariesSummary]) -> None:
    """Render the score histogram with adjustable thresholds, and example users of high and low quality.

    Args:
        study: Study shown on the page.
        scores: Quality scores to show.
        diaries: Diaries that provide the users' profiles and tracks.
    """
    users = cache.load_table(scores, "users")
    selection = SharedSelection("scores", "bars", "group")
    top_container = st.container()
    low, high = st.slider(
        "Thresholds for low and high quality", 0.0, 1.0, (LOW_SCORE_THRESHOLD, HIGH_SCORE_THRESHOLD), 0.01
    )
    low_quality_users = users[users["score"] < low]
    high_quality_users = users[users["score"] > high]
    with top_container:
        metrics = {
            "Mean score": f"{scores.summary['mean']:.2f}",
            f"Below {low:.2f}": f"{len(low_quality_users) / len(users):.1%}",
            f"Above {high:.2f}": f"{len(high_quality_users) / len(users):.1%}",
        }
        render_metrics(metrics | _get_scorer_metric(scores))
        label = "Quality score. Click a bar to list its users; shift-click for more."
        figure = plot_user_histogram(compute_histogram(users["score"]), label, thresholds=(low, high))
        points = render_chart(figure, selection.get_key("bars"), selectable=True)
        render_histogram_download(study, scores, "score")
    groups = {
        "Below the low threshold": lambda score: score < low,
        "Between the thresholds": lambda score: score.between(low, high),
        "Above the high threshold": lambda score: score > high,
    }
    with st.container(horizontal=True, horizontal_alignment="distribute", vertical_alignment="bottom"):
        selected_group = st.pills("List the users", list(groups), key=selection.get_key("group"))
        render_individual_export_button(study, "Each user's scores", "scores", run=scores.id)
    if points or selected_group:
        profiles = cache.load_user_profiles(diaries, scores, BLOCKS.get_current(study))
        mask = (
            groups[selected_group](profiles["score"]).to_numpy()
            if selected_group
            else is_in_selected_bins(profiles["score"], points)
        )
        render_scored_users(profiles, mask, "in-range")
    st.subheader("Example users", anchor=False)
    render_legend({"Raw path": RAW_COLOR, "Cleaned path": CLEAN_COLOR} | SITE_HEATMAP_LEGEND)
    for column, title, group in zip(
        st.columns(2), ("High quality", "Low quality"), (high_quality_users, low_quality_users), strict=True
    ):
        with column:
            st.markdown(f"**{title}**" if len(group) else f"**{title}**: no user is beyond this threshold.")
            for user in sample_by_score_quantile(group, _EXAMPLES_PER_GROUP).itertuples():
                _render_user_card(diaries, study.timezone, user.user, user.score)
    render_command_line(study, "score", scores.settings)


def _get_scorer_metric(scores: Artifact[ScoresSummary]) -> dict[str, str]:
    summary = scores.summary
    if summary["held_out_accuracy"] is not None:
        return {"Held-out pairs correct": f"{summary['held_out_accuracy']:.0%}"}
    if summary["scorer"] == "consistency" and "typical_stray_share" in summary:
        return {"Outlier share at a score of 0.5": f"{summary['typical_stray_share']:.0%}"}
    return {}


@cache.cache_results(24)
def _build_user_charts(
    diaries: Artifact[DiariesSummary], timezone: str, user: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    records = load_user_track(diaries, cache.load_sites(diaries), timezone, user).records
    days = records["day"].unique()[:7].tolist()
    return plot_trajectory_thumbnail(records[records["day"] <= days[-1]]), plot_site_heatmap(
        records, days, ("site",), row_px=12
    )


def _render_user_card(diaries: Artifact[DiariesSummary], timezone: str, user: int, score: float) -> None:
    with st.container(border=True):
        render_page_link("Trajectories", f"User no. {user} in this study, score {score:.2f}", user=user)
        user_charts = _build_user_charts(diaries, timezone, user)
        for column, name, figure in zip(st.columns([2, 3]), ("sketch", "strip"), user_charts, strict=True):
            with column:
                render_chart(figure, f"{name}-{user}")


def render_cleaned_scores(study: Study, scores: Artifact[ScoresSummary], diaries: Artifact[DiariesSummary]) -> None:
    """Render the scores of the cleaned records by user and by day, and list the lowest-scoring users.

    Args:
        study: Study shown on the page.
        scores: Quality scores to show.
        diaries: Unused. All score views share this signature.
    """
    if not scores.has_table("days"):
        render_missing_result_prompt(study, "The cleaned records have not been scored", "Score them", ("score", {}))
        return
    users = cache.load_table(scores, "users").set_index("user")
    st.markdown(
        f"For the average user, at most about **{scores.summary['mean_cleaned_score']:.0%}** of the cleaned records "
        "have the correct tower. The rest are ambiguous between two towers, or were recorded during trips."
    )
    left, right = st.columns(2)
    with left:
        label = "Cleaned score. Click a bar to list its users."
        figure = plot_user_histogram(compute_histogram(users["cleaned_score"]), label, "By user", color=CLEAN_COLOR)
        points = render_chart(figure, "cleaned", selectable=True)
        render_histogram_download(study, scores, "cleaned_score")
    with right:
        by_day = _get_cached_daily_scores(scores)
        render_chart(plot_daily_share(by_day, "Cleaned score"))
        render_csv_button(
            study, "cleaned-score-by-day", lambda: pd.DataFrame({"day": by_day.index.date, "score": by_day})
        )
    selected_users = users[is_in_selected_bins(users["cleaned_score"], points)] if points else users
    column_titles = {"cleaned_score": "Cleaned score", "score": "Raw score"}
    table: pd.DataFrame = selected_users.sort_values("cleaned_score")[list(column_titles)].rename(columns=column_titles)
    st.subheader("Users with the lowest cleaned scores", anchor=False)
    render_user_table(table, "doubtful")
    with st.container(horizontal=True):
        render_individual_export_button(study, "Each user's scores", "scores", run=scores.id)
        render_individual_export_button(study, "Each user's days", "daily-scores", run=scores.id)
    render_command_line(study, "score", scores.settings)


def render_score_correlations(study: Study, scores: Artifact[ScoresSummary], diaries: Artifact[DiariesSummary]) -> None:
    """Render scatter plots and Spearman correlations of the score against noise, activity and location covariates.

    Args:
        study: Study shown on the page.
        scores: Quality scores to show.
        diaries: Diaries that provide the covariates.
    """
    other_scorer = next(scorer for scorer in SCORERS if scorer != scores.settings["scorer"])
    users = _get_cached_covariates(diaries, scores, SCORES.get_current(study, other_scorer), TRUTH.get_selected(study))
    st.write("A useful score falls as noise rises, and depends little on users' activity or home location.")
    names = [name for name in _COVARIATE_LABELS if name in users]
    correlations = users[["score", *names]].corr("spearman")["score"]
    columns = st.columns(3)
    for i, name in enumerate(names):
        with columns[i % 3]:
            render_chart(
                plot_score_correlation(
                    users.head(_MAX_SCATTER_USERS), name, _COVARIATE_LABELS[name], correlations[name]
                )
            )
    table = pd.DataFrame(
        {"against": map(_COVARIATE_LABELS.get, names), "rank_correlation": correlations[names].to_numpy()}
    )
    render_csv_button(study, "score-correlations", lambda: table)
    if "other" not in users:
        score_call = ("score", SCORES.get_last_settings(study, other_scorer) | {"scorer": other_scorer})
        render_missing_result_prompt(
            study, f"The {other_scorer} scorer has not run", f"Score with the {other_scorer} scorer too", score_call
        )
    render_command_line(study, "score", scores.settings)


def render_test_selection(study: Study) -> None:
    """Render the strict selection's funnel, its effect on the shares of temporal modes, and its settings form.

    Args:
        study: Study shown on the page.
    """
    selection = SELECTION.get_selected(study)
    if selection:
        warn_if_stale(study, SELECTION, selection)
        summary = selection.summary
        st.markdown(f"**{describe_selection_funnel(summary)}** {describe_mode_shift(summary)}")
        left, right = st.columns(2)
        with left:
            render_chart(plot_selection_funnel(summary["funnel"]))
            render_csv_button(study, "selection-funnel", lambda: pd.DataFrame(summary["funnel"]))
        with right:
            render_chart(plot_mode_shares(summary["mode_shares"]))
            modes = pd.DataFrame(summary["mode_shares"]).rename(lambda mode: mode + 1).reset_index(names="mode")
            render_csv_button(study, "temporal-modes", lambda: modes)
        render_legend(MODE_LEGEND, "Each mode's day:")
        for mode, column in enumerate(st.columns(len(summary["mode_shares"]["all"]))):
            with column:
                render_chart(plot_mode_profile(cache.load_table(selection, "centres"), mode))
        render_individual_export_button(study, "The selected users and days", "selection", run=selection.id)
    else:
        st.info("Test users and days have not been selected yet.", icon=":material/info:")
    with st.expander("Conditions", expanded=not selection):
        values = render_settings_form(
            SelectSettings, SelectSettings.model_fields, "select", SELECTION.get_last_settings(study), column_count=5
        )
        if st.button("Select test data", type="primary"):
            start_job(study, "Selecting test data", ("select", values))
    render_command_line(study, "select", values)
