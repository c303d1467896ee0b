"""Compare page: the ranking of predictors, accuracy breakdowns, and pairwise comparison."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import streamlit as st

from trajcal.base.clock import DAY_US, MINUTE_US
from trajcal.base.formatting import format_count
from trajcal.blocks.steps import BlocksSummary
from trajcal.charts.models import (
    VIEW_DESCRIPTIONS,
    assign_method_colors,
    plot_accuracy_against_time,
    plot_accuracy_by_group,
    plot_method_lines,
    plot_metric_intervals,
)
from trajcal.charts.palette import MUTED_COLOR, RAW_COLOR, to_rgba
from trajcal.charts.trajectories import format_day, format_time_of_day
from trajcal.pipeline.step import find_stale_cause
from trajcal.prediction.settings import CompareSettings
from trajcal.prediction.steps import RUN, RunSummary
from trajcal.prediction.steps.breakdowns import (
    RunsByMethod,
    compute_hit_differences,
    compute_top1_by,
    compute_top1_by_quality,
    compute_top_k_curves,
    list_user_predictions,
)
from trajcal.prediction.steps.comparison import (
    VIEW_TITLES,
    Comparison,
    abbreviate_method_names,
    compare,
    format_leaderboard,
)
from trajcal.prediction.steps.exports import COMPARISON_TABLES
from trajcal.prediction.steps.labels import get_run_label
from trajcal.prediction.verdicts import format_signed
from trajcal.quality.steps import SCORES
from trajcal.release.figure_data import write_figure_data
from trajcal.release.writers import escape_markdown
from trajcal.study import Artifact, Study
from trajcal.ui import cache, maps
from trajcal.ui.downloads import (
    render_csv_button,
    render_download_button,
    render_export_button,
    render_individual_export_button,
)
from trajcal.ui.panels.experiments import render_row_selector
from trajcal.ui.widgets import (
    build_column_tooltips,
    get_url_option,
    render_chart,
    render_command_line,
    render_legend,
    render_page_link,
    render_selectable_table,
    render_url_choice,
)

_get_cached_top_k_curves = cache.cache_results(8)(compute_top_k_curves)
_get_cached_top1_by_group = cache.cache_results(16)(compute_top1_by)
_get_cached_top1_by_quality = cache.cache_results(8)(compute_top1_by_quality)
_MAX_LISTED_USERS = 200
_MAX_METHOD_WIDTH_PX = 230
_CHARACTER_WIDTH_PX = 7
_PREDICTIONS_WIDTH_PX = 175
_PREDICTIONS_PER_TARGET = 3
_get_cached_leads = cache.cache_results(8)(compute_hit_differences)


@cache.cache_results()
def _compute_comparison(run: Artifact[RunSummary], run_names: dict[str, str]) -> Comparison:
    """Compare the runs that share the test set of `run`. `run_names`, by run id, only invalidates the cache."""
    return compare.__wrapped__(Study(run.directory.parent.parent), CompareSettings(run=run.id))


def render_test_set_selector(study: Study, default_run: Artifact[RunSummary]) -> Comparison:
    """Render a test set selector if there are several, and return the comparison of the selected set's runs.

    Args:
        study: Study shown on the page.
        default_run: Run whose test set is used if the URL names no run.
    """
    runs = {run.id: run for run in RUN.list_artifacts(study)}
    reference_run = runs[get_url_option("run", list(runs), default_run.id)]
    runs_by_test_set = {run.summary["test_set"]: run for run in runs.values()} | {
        reference_run.summary["test_set"]: reference_run
    }
    if len(runs_by_test_set) > 1:
        labels = {run.id: _describe_test_set(study, run) for run in runs_by_test_set.values()}
        reference_run = runs[
            render_url_choice(
                st.selectbox, "Test targets", "run", list(labels), default=reference_run.id, format_func=labels.get
            )
        ]
    if cause := find_stale_cause(study, reference_run):
        st.warning(
            f"These runs are stale: {cause}. Train again to compare on the current data.", icon=":material/history:"
        )
    return _compute_comparison(reference_run, {run_id: get_run_label(study, run_id)["name"] for run_id in runs})


def render_target_selector(comparison: Comparison) -> str:
    """Render a selector for the subset of test targets, and return the subset's name.

    Args:
        comparison: Comparison whose target subsets are offered.
    """
    radio_options = {"label_visibility": "collapsed", "horizontal": True}
    return render_url_choice(
        st.radio, "Targets", "targets", comparison.views, format_func=VIEW_TITLES.get, **radio_options
    )


def _describe_test_set(study: Study, run: Artifact[RunSummary]) -> str:
    slots = run.load_parent("slots")
    parts = [
        f"{format_count(run.summary['all']['targets'], 'target')} in {format_count(slots.summary['places'], 'place')}"
    ]
    if test_days := run.load_parent("split").summary.get("test"):
        parts.append(f"tested from {test_days[0]}")
    if slots.parents["clean"]:
        parts.append(f"cleaned by {slots.load_parent('clean').settings['method']}")
    if run.settings["strict"]:
        parts.append("strictly selected")
    parts.append("stale" if find_stale_cause(study, run) else "current")
    return ", ".join(parts)


def _get_ranked_methods(comparison: Comparison, view: str) -> dict[str, list[Artifact[RunSummary]]]:
    return {name: runs for name, runs in comparison.methods.items() if name in comparison.rank_methods(view)}


def render_ranking(study: Study, comparison: Comparison, view: str) -> None:
    """Render the accuracy table, the calibration verdicts, the Top@k charts and their downloads.

    Args:
        study: Study shown on the page.
        comparison: Comparison of the runs on one test set.
        view: Name of the target subset.
    """
    rows = comparison.table[comparison.table["view"] == view]
    if not rows["targets"].iloc[0]:
        st.info("This subset contains no test targets.")
        return
    best_row = rows.loc[rows["top1"].idxmax()]
    st.markdown(
        f"**{escape_markdown(best_row['method'])}** leads with a Top@1 of **{best_row['top1']:.1f}%**, over "
        f"{format_count(best_row['targets'], 'target')} of {format_count(best_row['users'], 'user')}. "
        f"{VIEW_DESCRIPTIONS[view]}"
    )
    best_method, *other_methods = comparison.rank_methods(view)
    if other_methods:
        st.markdown(escape_markdown(comparison.versus(best_method, other_methods[0], view)))
    for verdict in comparison.verdicts:
        st.info(escape_markdown(verdict), icon=":material/tune:")
    display_table = format_leaderboard(comparison, view)
    ranked_methods = display_table["Method"].tolist()
    display_table["Method"] = abbreviate_method_names(ranked_methods)
    method_width = min(_CHARACTER_WIDTH_PX * (int(display_table["Method"].str.len().max()) + 4), _MAX_METHOD_WIDTH_PX)
    column_config = build_column_tooltips(display_table) | {"Method": st.column_config.Column(width=method_width)}
    column_order = sorted(display_table, key=lambda name: name not in {"Method", "Valid. Top@1 %"})
    selected_rows = render_row_selector(
        display_table, f"ranking-{view}", height="content", column_config=column_config, column_order=column_order
    )
    selected_methods = [ranked_methods[row] for row in selected_rows]
    st.caption(
        "Test scores, with 95% intervals over users, and over seeds where there are several. "
        "Tick rows to export only those."
    )
    if not comparison.verdicts:
        render_page_link("Runs", "Train a network with calibration to see whether it helps")
    colors = assign_method_colors(list(comparison.methods))
    left, right = st.columns(2)
    with left:
        render_chart(plot_metric_intervals(rows["method"], rows, "top1", "Top@1 %", colors))
    with right:
        render_chart(
            plot_method_lines(
                _get_cached_top_k_curves(_get_ranked_methods(comparison, view), view), "k", "Top@k %", "", colors
            )
        )
    run_id = comparison.methods[best_method][0].id
    if selected_methods:
        _render_selection_exports(study, [comparison.methods[method][0].id for method in selected_methods])
        return
    with st.container(horizontal=True):
        render_export_button(study, "CSV", "comparison", run=run_id)
        render_export_button(study, "Markdown", "leaderboard", "md", run=run_id)
        render_export_button(study, "LaTeX", "leaderboard", "tex", run=run_id)
        if other_methods:
            render_export_button(study, "Paired tests", "differences", run=run_id)
    render_command_line(study, "compare", {"run": run_id if comparison.other_run_count else None})


def _render_selection_exports(study: Study, run_ids: list[str]) -> None:
    """Render the downloads of the comparison of only the methods of `run_ids`."""
    options: dict[str, Any] = {"run": run_ids[0], "only": run_ids}

    def write_table(table: str, path: Path) -> None:
        write_figure_data(study, table, COMPARISON_TABLES[table](compare(study, **options)), path)

    files = {"CSV": "comparison.csv", "Markdown": "leaderboard.md", "LaTeX": "leaderboard.tex"}
    if len(run_ids) > 1:
        files["Paired tests"] = "differences.csv"
    with st.container(horizontal=True, vertical_alignment="center"):
        for label, filename in files.items():
            render_download_button(label, filename, partial(write_table, Path(filename).stem))
        st.caption(f"Only the {format_count(len(run_ids), 'ticked row')}.")
    render_command_line(study, "compare", options)


def render_breakdowns(study: Study, comparison: Comparison, view: str) -> None:
    """Render Top@1 accuracy by training time, hour, novelty of the place, and quality score.

    Args:
        study: Study shown on the page.
        comparison: Comparison of the runs on one test set.
        view: Name of the target subset.
    """
    methods = _get_ranked_methods(comparison, view)
    colors = assign_method_colors(list(comparison.methods))
    by_novelty = _get_cached_top1_by_group("new", methods, view).rename({0: "Known to the user", 1: "New to the user"})
    costs = comparison.table[comparison.table["view"] == view]
    by_hour = _get_cached_top1_by_group("hour", methods, view)
    charts = {
        "training-time": (plot_accuracy_against_time(costs, colors), costs.set_index("method")[["training_s", "top1"]]),
        "hour": (plot_method_lines(by_hour, "Hour of the target", "Top@1 %", "By hour", colors), by_hour),
        "kind-of-place": (
            plot_accuracy_by_group(by_novelty, "", "By known or new place", colors),
            by_novelty.rename_axis("place"),
        ),
    }
    if scores := SCORES.get_selected(study):
        by_quality: pd.DataFrame = _get_cached_top1_by_quality(methods, view, scores).rename_axis("score")
        axis_label = f"Users' {scores.settings['scorer']} score"
        charts["quality"] = (plot_accuracy_by_group(by_quality, axis_label, "By quality band", colors), by_quality)
    render_legend({name: colors[name] for name in methods})
    for column, (name, (figure, rows)) in zip(st.columns(2) * 2, charts.items(), strict=False):
        with column:
            render_chart(figure)
            render_csv_button(study, f"top1-by-{name}", rows.reset_index)


def render_pairwise_comparison(study: Study, comparison: Comparison, view: str) -> None:
    """Render two methods' paired test, a map of where each is more accurate, and their predictions for one user's day.

    Args:
        study: Study shown on the page.
        comparison: Comparison of the runs on one test set.
        view: Name of the target subset.
    """
    ranking = comparison.rank_methods(view)
    if len(ranking) < 2 or not comparison.differences["view"].eq(view).any():
        st.info("A pairwise comparison needs two methods with the same test targets, and targets in this subset.")
        render_page_link("Runs", "Train another")
        return
    with st.container(horizontal=True):
        first = render_url_choice(st.selectbox, "One method", "one", ranking)
        second = render_url_choice(st.selectbox, "Against", "other", [name for name in ranking if name != first])
    st.info(escape_markdown(comparison.versus(first, second, view)), icon=":material/balance:")
    methods = {name: comparison.methods[name] for name in (first, second)}
    colors = {name: assign_method_colors(list(comparison.methods))[name] for name in methods}
    blocks = methods[first][0].load_parent("slots").load_parent("blocks")
    places = cache.load_geometries(blocks, "blocks")
    left, right = st.columns(2)
    with right:
        runs = _render_seed_selectors(methods)
        predictions = _render_user_predictions(study, runs, places["block_id"].to_numpy(), view)
    first_label, first_run = next(iter(runs.items()))
    render_individual_export_button(
        study, escape_markdown(f"All predictions of {first_label}"), "predictions", run=first_run.id
    )
    if places["lon"].isna().any():
        left.info("These places have no coordinates, so there is no map.")
        return
    with left:
        _render_lead_map(blocks, methods, colors, view)
    with right:
        run_colors = dict(zip(runs, colors.values(), strict=True))
        _render_prediction_map(blocks, predictions, run_colors | {"Truth": RAW_COLOR, "Current place": MUTED_COLOR})


def _render_seed_selectors(methods: RunsByMethod) -> dict[str, Artifact[RunSummary]]:
    """Render a seed selector for each method with several seeds, and return the selected runs by label."""
    selected_runs = {}
    with st.container(horizontal=True):
        for parameter, (name, runs) in zip(("one-seed", "other-seed"), methods.items(), strict=True):
            if len(runs) == 1:
                selected_runs[name] = runs[0]
                continue
            by_seed = {run.settings["seed"]: run for run in runs}
            help_text = "Predictions belong to one seed. The test and the map of leads average over all seeds."
            label = escape_markdown(f"Seed of {name}")
            seed = render_url_choice(st.selectbox, label, parameter, list(by_seed), help=help_text)
            selected_runs[f"{name}, seed {seed}"] = by_seed[seed]
    return selected_runs


def _render_lead_map(blocks: Artifact[BlocksSummary], methods: RunsByMethod, colors: dict[str, str], view: str) -> None:
    first, second = methods
    table = _get_cached_leads(methods[first], methods[second], "places", view).head(maps.MAX_POINTS)
    places = cache.load_geometries(blocks, "blocks").iloc[table["key"]]
    colors_by_sign = {1: colors[first], -1: colors[second], 0: MUTED_COLOR}
    fill = np.array([to_rgba(colors_by_sign[np.sign(lead)], 215) for lead in table["lead"]])
    tooltips = [
        f"{name}: {format_signed(lead)} of {format_count(round(target_count), 'target')}"
        for name, lead, target_count in zip(places["block_id"], table["lead"], table["targets"], strict=True)
    ]
    radius = 2 + 14 * np.sqrt(table["lead"].abs() / max(table["lead"].abs().max(), 1))
    bbox = maps.compute_city_bounds(places)
    point_layer = maps.build_point_layer("winners", places["lon"], places["lat"], radius.round(1), fill, tip=tooltips)
    maps.render_map(
        [*maps.build_background_layers(blocks, places.head(0), bbox), point_layer],
        bbox,
        "winners",
        height=560,
        width=520,
    )
    legend_items = {f"{name} wins": color for name, color in colors.items()}
    render_legend(legend_items | {"Tie": MUTED_COLOR}, "By true place, sized by the lead:")


def _render_user_predictions(
    study: Study, runs: dict[str, Artifact[RunSummary]], block_ids: np.ndarray, view: str
) -> dict[str, list[int]]:
    """Render one user's targets on one day, and return the place indices to draw for the selected target, by label."""
    first, second = runs.values()
    users = _get_cached_leads([first], [second], "users", view)["key"].head(_MAX_LISTED_USERS).tolist()
    with st.container(horizontal=True):
        user = render_url_choice(
            st.selectbox,
            "User, by largest disagreement",
            "user",
            users,
            format_func="No. {} in this study".format,
            help="Users are shown by their index in the study, never by the operator's id.",
        )
        targets = list_user_predictions(runs, user, view, study.timezone, _PREDICTIONS_PER_TARGET)
        day = render_url_choice(st.selectbox, "Day", "day", targets["day"].unique().tolist(), format_func=format_day)
    targets = targets[targets["day"] == day]
    rows = [
        {"Time": format_time_of_day(target["wall"] % DAY_US / MINUTE_US), "Truth": block_ids[target["actual"]]}
        | {name: _format_predictions(places, target["actual"], block_ids) for name, places in target["guesses"].items()}
        for target in targets.to_dict("records")
    ]
    column_config = {
        label: st.column_config.Column(width=_PREDICTIONS_WIDTH_PX, help=escape_markdown(label)) for label in runs
    }
    row = render_selectable_table(pd.DataFrame(rows), f"day-{user}-{day}", height=200, column_config=column_config)
    target = targets.iloc[0 if row is None else row.name]
    return {"Current place": [target["current"]], **target["guesses"], "Truth": [target["actual"]]}


def _format_predictions(places: list[int], actual: int, block_ids: np.ndarray) -> str:
    return ", ".join(f"{block_ids[place]} ✓" if place == actual else block_ids[place] for place in places)


def _render_prediction_map(
    blocks: Artifact[BlocksSummary], predictions: dict[str, list[int]], colors: dict[str, str]
) -> None:
    places = cache.load_geometries(blocks, "blocks")
    displayed_places = places.iloc[[place for place_indices in predictions.values() for place in place_indices]]
    bbox = maps.compute_bounding_box(displayed_places["lon"], displayed_places["lat"], 0.02, margin=0.1)
    layers = []
    for (name, place_indices), radius in zip(predictions.items(), (19, 14, 10, 5), strict=True):
        locations = places.iloc[place_indices]
        layers.append(
            maps.build_point_layer(
                name,
                locations["lon"],
                locations["lat"],
                radius,
                to_rgba(colors[name], 235),
                tip=[name] * len(place_indices),
            )
        )
    maps.render_map(
        [*maps.build_background_layers(blocks, places.head(0), bbox), *layers],
        bbox,
        "candidates",
        height=300,
        width=520,
        max_height=300,
    )
    render_legend(colors)
