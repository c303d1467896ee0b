"""Class forecast views of the Traffic page: scores, maps with explanations, predictability, and MLN rules."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import streamlit as st

from trajcal.base.errors import InputError
from trajcal.base.formatting import format_count
from trajcal.charts.palette import MUTED_COLOR, SEQUENTIAL_COLORS, interpolate_colors, make_class_colors
from trajcal.charts.traffic import plot_confusion_matrix, plot_predictability_bounds, plot_rule_effects
from trajcal.mln.syntax import RuleError
from trajcal.release.writers import escape_markdown
from trajcal.study import Artifact, Study
from trajcal.traffic.entropy import ENTROPY_KINDS
from trajcal.traffic.evidence import CONSTANTS, PREDICATES
from trajcal.traffic.formatting import (
    format_class_labels,
    format_class_ranges,
    format_minutes,
    format_volume,
    format_with_interval,
    get_class_names,
)
from trajcal.traffic.rules import TrafficRules, get_builtin_rules
from trajcal.traffic.settings import ClassSettings, ForecastSettings
from trajcal.traffic.steps import CLASSES, COUNTS, ENTROPY, FORECAST, ForecastSummary
from trajcal.traffic.steps.class_forecasts import (
    CLASS_MODEL_NAMES,
    RULE_LEARNER_NAMES,
    StoredForecast,
    build_class_scores_table,
    label_forecasts,
    list_forecasts,
)
from trajcal.traffic.steps.rule_sets import choose_rule_set_name, list_rule_sets
from trajcal.traffic.steps.selection import read_cell_ids, select_cell_ids, validate_selection
from trajcal.ui import cache
from trajcal.ui.downloads import render_csv_button, render_download_button, render_export_button, render_table_with_csv
from trajcal.ui.jobs import has_active_job, render_missing_result_prompt, start_job, warn_if_stale
from trajcal.ui.panels.traffic_widgets import (
    MAX_LISTED_ROWS,
    PROBABILITY_COLUMN,
    get_clicked_cell,
    get_last_options,
    render_cell_filter,
    render_cell_map,
    render_cell_selector,
    render_validated_form,
)
from trajcal.ui.selection import SharedSelection
from trajcal.ui.widgets import (
    render_chart,
    render_command_line,
    render_error,
    render_legend,
    render_selectable_table,
    render_url_choice,
)

_load_cached_forecast = cache.cache_results(12)(lambda result: StoredForecast(result))
_MAP_TITLES = ("Now", "Forecast", "Truth")
_MAX_EXPLANATION_TERMS = 12
_MAX_LISTED_RULES = 30
_MAX_LISTED_WEIGHTS = 2_000


class _ClassForecastSelection(NamedTuple):
    name: str
    forecast: StoredForecast
    comparable_forecasts: dict[str, StoredForecast]  # Forecasts with the same classes and horizon, by name.


def _render_forecast_selectors(study: Study, *, rules_only: bool = False) -> _ClassForecastSelection | None:
    """Render the horizon and forecaster selectors, which default to the selected forecast. Return None without one."""
    classes = CLASSES.get_selected(study)
    forecasts = list_forecasts(study, classes) if classes else []
    forecasts = [forecast for forecast in forecasts if forecast.settings["rules_text"] or not rules_only]
    if not (classes and forecasts):
        return None
    latest = next((forecast for forecast in forecasts if forecast == FORECAST.get_selected(study)), forecasts[-1])
    horizon = render_url_choice(
        st.selectbox,
        "Horizon",
        "horizon",
        sorted({forecast.settings["horizon"] for forecast in forecasts}),
        default=latest.settings["horizon"],
        format_func=lambda steps: f"{format_minutes(steps * classes.summary['step_minutes'])} ahead",
        width=190,
    )
    forecasts_by_name = label_forecasts(forecasts, horizon)
    default = next((name for name, forecast in forecasts_by_name.items() if forecast == latest), None)
    name = render_url_choice(st.selectbox, "Forecaster", "model", list(forecasts_by_name), default=default, width=190)
    comparable_forecasts = {name: _load_cached_forecast(forecast) for name, forecast in forecasts_by_name.items()}
    return _ClassForecastSelection(name, comparable_forecasts[name], comparable_forecasts)


def _require_class_forecast(study: Study) -> tuple[_ClassForecastSelection, st.delta_generator.DeltaGenerator]:
    """Return the selected forecast and its selectors' container, or stop the page with the forecast form."""
    notice_container = st.container()
    with (controls := st.container(horizontal=True, vertical_alignment="bottom")):
        selection = _render_forecast_selectors(study)
    if selection:
        with notice_container:
            warn_if_stale(study, FORECAST, selection.forecast.artifact)
        return selection, controls
    if has_active_job(study):
        st.info("The classes are not forecast yet. This page updates as the running job progresses.")
    else:
        st.info("These cells and classes have no forecasts yet.", icon=":material/info:")
        _render_class_forecast_form(study)
    st.stop()


def _render_class_legend(edges: list[float], **extra_items: str) -> None:
    colors = dict(zip(format_class_labels(edges), make_class_colors(len(edges) + 1), strict=True))
    render_legend(colors | extra_items, "Relative to the mean count at that time:")


def _render_forecast_command(study: Study, artifact: Artifact[ForecastSummary]) -> None:
    values = artifact.load_parent("classes").settings | artifact.settings
    is_stored = list_rule_sets(study).get(values.get("rule_set", "")) == values["rules_text"]
    needs_file = _load_cached_forecast(artifact).has_custom_rules and not is_stored
    render_command_line(study, "traffic forecast", values | ({"rules": "rules.txt"} if needs_file else {}))


def render_class_scores(study: Study) -> None:
    """Render the class forecasters' scores, and the confusion matrices of the selected one and the random walk.

    Args:
        study: Study shown on the page.
    """
    (name, forecast, comparable_forecasts), _ = _require_class_forecast(study)
    scores = forecast.scores
    st.markdown(
        f"**{name}** gets **{scores['accuracy']:.1f}%** of {forecast.artifact.summary['forecasts']:,} classes right, "
        f"with a macro-F1 of **{scores['macro_f1']:.1f}**. Against the random walk that is "
        f"{format_with_interval(scores, 'lead_accuracy', signed=True)} and "
        f"{format_with_interval(scores, 'lead_macro_f1', signed=True)}."
    )
    render_table_with_csv(study, "class-scores", build_class_scores_table(comparable_forecasts))
    st.caption("In brackets: 95% intervals. Differences from the random walk are paired by day.")

    st.subheader("Confusion matrices", anchor=False)
    _render_class_legend(forecast.edges)
    normalize_rows = st.toggle("Row shares", True)
    st.caption("Click a square to list its cases.")
    displayed_names = [
        label for label in dict.fromkeys([name, CLASS_MODEL_NAMES["walk"]]) if label in comparable_forecasts
    ]
    for column, label in zip(st.columns(2), displayed_names, strict=False):
        with column:
            _render_confusion_matrix(study, label, comparable_forecasts[label], normalize_rows)
    with st.container(horizontal=True):
        render_export_button(study, f"Forecasts of {name}", "forecasts", run=forecast.artifact.id)
        render_export_button(study, f"{name} past the end of the data", "future", run=forecast.artifact.id)
    with st.expander("Run more forecasters"):
        _render_class_forecast_form(study)
    _render_forecast_command(study, forecast.artifact)


def _render_confusion_matrix(study: Study, name: str, forecast: StoredForecast, normalize_rows: bool) -> None:
    names = get_class_names(forecast.edges)
    matrix = np.array(forecast.artifact.summary["confusion"])
    figure = plot_confusion_matrix(matrix, names, name, as_shares=normalize_rows)
    points = render_chart(figure, f"confusion-{forecast.artifact.id}", selectable=True)
    by_class = pd.DataFrame(matrix, names, names).reset_index(names="True class")
    render_csv_button(study, f"confusion-{name.lower().replace(' ', '-')}", lambda: by_class)
    if not points:
        return
    actual = points[0]["y"]
    predicted = points[0]["x"]
    cases = forecast.find_cases(actual, predicted)
    st.caption(
        f"{format_count(len(cases), 'case')} of {names[actual]} forecast as {names[predicted]}. Tick one for its map."
    )
    key = f"cases-{forecast.artifact.id}-{actual}-{predicted}"
    offset = 0
    if len(cases) > MAX_LISTED_ROWS:
        page_count = -(-len(cases) // MAX_LISTED_ROWS)
        page = st.number_input(f"Page, of {page_count:,}", 1, page_count, key=f"page-{key}", width=160)
        offset = (page - 1) * MAX_LISTED_ROWS
    cases = cases[offset : offset + MAX_LISTED_ROWS]
    table = pd.DataFrame({"Time": cases["time"].dt.strftime("%a %d %b %H:%M"), "Cell": cases["cell_id"]})
    if (row := render_selectable_table(table, f"{key}-{offset}", height=200)) is not None:
        case = cases.loc[row.name]
        st.query_params.update(view="Maps", model=name, step=str(case["step"]), cell=case["cell_id"])
        st.rerun()


def _render_class_forecast_form(study: Study) -> None:
    counts = COUNTS.get_selected(study)
    assert counts, "the Traffic page stops earlier if there are no counts"
    models = st.multiselect(
        "Forecasters to run",
        list(CLASS_MODEL_NAMES),
        list(CLASS_MODEL_NAMES),
        format_func=CLASS_MODEL_NAMES.__getitem__,
    )
    options = get_last_options(study, ClassSettings)
    values, settings = render_validated_form(
        ForecastSettings,
        ("horizon", "step_minutes", "test_from", "seed"),
        "forecast",
        options | render_cell_filter(counts, f"forecast-{counts.id}", options),
        lambda settings: validate_selection(counts, settings),
    )
    rule_set = _render_rule_set_selector(study, "Rules of the MLN", FORECAST.get_last_settings(study).get("rule_set"))
    if st.button("Forecast", type="primary", disabled=not (models and settings)):
        runs = [values | {"model": model, "rule_set": rule_set if model == "mln" else None} for model in models]
        start_class_forecasts(study, runs[::-1])


def _render_rule_set_selector(study: Study, label: str, default: str | None) -> str | None:
    """Return the name of the chosen rule set, or None for the built-in rules."""
    names = [None, *list_rule_sets(study)]
    index = names.index(default) if default in names else 0
    return st.selectbox(label, names, index, format_func=lambda name: name or "Built-in", width=260)


def start_class_forecasts(study: Study, runs: list[dict[str, Any]], title: str = "Forecasting classes") -> None:
    """Start a job that runs class forecasts, and reset the URL so that the page then shows the last one.

    Args:
        study: Study in which the job runs.
        runs: Options of the `traffic forecast` command, one dict per forecast.
        title: Job title.
    """
    st.query_params.pop("horizon", None)
    st.query_params.pop("model", None)
    start_job(study, title, *(("traffic forecast", values) for values in runs))


def render_class_maps(study: Study) -> None:
    """Render the current, forecast and observed classes of one time step, and explain one cell's forecast.

    Args:
        study: Study shown on the page.
    """
    (_, forecast, _), controls = _require_class_forecast(study)
    ids = forecast.cell_ids.tolist()
    example_steps = forecast.example_steps
    times = forecast.times.strftime("%a %d %b %H:%M")
    step = render_url_choice(
        st.select_slider,
        "Time forecast",
        "step",
        range(len(times)),
        default=next(iter(example_steps), 0),
        format_func=times.__getitem__,
    )
    selection = SharedSelection("moment", *_MAP_TITLES)
    with controls:
        clicks = [get_clicked_cell(selection, title) for title in _MAP_TITLES]
        cell = render_cell_selector(ids, ids[forecast.find_example_cell(step)], selection, *clicks)
        st.button(
            "Next rise predicted by this model but not the random walk",
            on_click=_select_next_step,
            args=(example_steps, step, selection),
            disabled=not example_steps,
        )

    # The last entry of each list is for the missing class, whose index is -1.
    colors = [*make_class_colors(len(forecast.edges) + 1), MUTED_COLOR]
    names = [*get_class_names(forecast.edges), "missing"]
    counts = forecast.classes.load_parent("counts")
    grids = (forecast.walk, forecast.predicted, forecast.actual)
    for column, title, grid in zip(st.columns(3), _MAP_TITLES, grids, strict=True):
        with column:
            st.markdown(f"**{title}** (not known)" if (grid[step] < 0).all() else f"**{title}**")
            fill = [colors[class_index] for class_index in grid[step]]
            tooltips = [names[class_index] for class_index in grid[step]]
            render_cell_map(
                study,
                counts,
                forecast.cell_ids,
                fill,
                tooltips,
                selection.get_key(title),
                highlighted_index=cell,
                height=330,
                width=330,
            )
    _render_class_legend(forecast.edges, Missing=MUTED_COLOR)
    _render_class_probabilities(forecast, step, cell, times[step])


def _select_next_step(steps: list[int], step: int, selection: SharedSelection) -> None:
    selection.clear_selection()
    next_step = steps[(steps.index(step) + 1) % len(steps)] if step in steps else steps[0]
    st.query_params["step"] = str(next_step)
    st.query_params.pop("cell", None)


def _render_class_probabilities(forecast: StoredForecast, step: int, cell: int, time_label: str) -> None:
    names = get_class_names(forecast.edges)
    baseline, count = forecast.get_baseline_and_count(step, cell)
    st.subheader(f"Cell {escape_markdown(forecast.cell_ids.iloc[cell])} on {time_label}", anchor=False)
    if np.isnan(baseline):
        st.write("This cell had no counts at this time of day before the test, so it has no classes.")
        return
    ranges = format_class_ranges(forecast.edges, baseline)
    predicted_class = forecast.predicted[step, cell]
    outcome = "" if np.isnan(count) else f" The count was {format_volume(count)}: {names[forecast.actual[step, cell]]}."
    st.markdown(
        f"It was forecast to be **{names[predicted_class]}**: {ranges[predicted_class]}, "
        f"against a baseline of {format_volume(baseline)}.{outcome}"
    )
    left, right = st.columns([1, 2])
    table = pd.DataFrame({"Class": names, "Count": ranges, "Probability": 100 * forecast.get_probabilities(step, cell)})
    left.dataframe(table, hide_index=True, column_config={"Probability": PROBABILITY_COLUMN})
    if table["Probability"].argmax() != predicted_class and forecast.artifact.settings["model"] in {"mln", "boosted"}:
        left.caption("A rare class is predicted once it is probable enough, even if another is more probable.")
    with right:
        if forecast.can_explain:
            _render_explanation(forecast, step, cell)
        elif forecast.artifact.settings["rules_text"]:
            st.caption("Bring this forecast up to date to see the reasons for it.")


def _render_explanation(forecast: StoredForecast, step: int, cell: int) -> None:
    names = get_class_names(forecast.edges)
    explanation = forecast.explain_step(step, cell)
    reasons = explanation.reasons.head(_MAX_EXPLANATION_TERMS)
    predicted_class = names[explanation.predicted_class]
    alternative_class = names[explanation.alternative_class]
    st.markdown(f"**Evidence for {predicted_class} versus {alternative_class}**")
    render_chart(plot_rule_effects(reasons, predicted_class, alternative_class))
    with st.expander("Formulas"):
        table = reasons.round(2).rename(columns={"reason": "Reason", "rule": "Formula", "effect": "Log-odds"})
        st.dataframe(table[["Reason", "Formula", "Log-odds"]], hide_index=True)


def render_predictability(study: Study) -> None:
    """Render the upper bounds on class accuracy that each cell's entropy implies.

    Args:
        study: Study shown on the page.
    """
    entropy = ENTROPY.get_selected(study)
    if entropy is None:
        options = get_last_options(study, ClassSettings)
        render_missing_result_prompt(
            study, "Predictability has not been measured", "Measure it", ("traffic entropy", options)
        )
        return
    warn_if_stale(study, ENTROPY, entropy)
    table = cache.load_table(entropy, "cells")
    classes = entropy.load_parent("classes")
    if table.empty:
        st.info("No cell has classes at two steps in a row, so there is nothing to measure.")
        return
    spatiotemporal_medians = next(row for row in entropy.summary["medians"] if row["kind"] == "space and time")
    st.markdown(
        f"Given its past and its neighbours, the median cell seems up to "
        f"**{spatiotemporal_medians['bound']:.0%}** predictable. Held-out days put that at "
        f"**{spatiotemporal_medians['held_out_bound']:.0%}**; the gap is the plug-in estimate's bias."
    )
    left, right = st.columns(2)
    with left:
        render_chart(plot_predictability_bounds(table))
    with right:
        conditioning = render_url_choice(
            st.selectbox, "Held-out bound, given", "kind", ENTROPY_KINDS[1:], default="time"
        )
        ids = read_cell_ids(classes)
        bound = table[table["kind"] == conditioning].set_index("cell_id")["held_out_bound"].reindex(ids)
        colors = interpolate_colors(((bound - bound.min()) / max(bound.max() - bound.min(), 1e-9)).to_numpy())
        tooltips = [f"{value:.1%}" for value in bound]
        render_cell_map(study, classes.load_parent("counts"), ids, colors, tooltips, "bounds", height=290, width=520)
        legend_values = np.linspace(bound.min(), bound.max(), len(SEQUENTIAL_COLORS))
        render_legend(
            {f"{value:.0%}": color for value, color in zip(legend_values, SEQUENTIAL_COLORS, strict=True)},
            "Highest possible accuracy:",
        )
    render_export_button(study, "Entropies per cell", "entropy", run=entropy.id)
    render_command_line(study, "traffic entropy", classes.settings)


def render_rules(study: Study) -> None:
    """Render the learned weights of a Markov logic network, and the rule editor.

    Args:
        study: Study shown on the page.
    """
    notice_container = st.container()
    with st.container(horizontal=True, vertical_alignment="bottom"):
        selection = _render_forecast_selectors(study, rules_only=True)
    if selection:
        with notice_container:
            warn_if_stale(study, FORECAST, selection.forecast.artifact)
        _render_learned_weights(study, selection.name, selection.forecast)
    _render_rule_editor(study, selection.forecast if selection else None)
    if selection:
        _render_forecast_command(study, selection.forecast.artifact)


def _render_learned_weights(study: Study, name: str, forecast: StoredForecast) -> None:
    st.subheader(f"What {name} learned", anchor=False)
    _render_class_legend(forecast.edges)
    strongest = forecast.strongest_weights
    for weight in strongest.head(_MAX_LISTED_RULES).itertuples():
        description_column, formula_column = st.columns([3, 2], vertical_alignment="center")
        description_column.markdown(escape_markdown(weight.words))
        if weight.cases > 0 and abs(weight.observed_rate - weight.overall_rate) > 1e-9:
            description_column.caption(
                f"Observed: {weight.observed_rate:.1%} of {format_count(int(weight.cases), 'such case')}, "
                f"against {weight.overall_rate:.1%} of all."
                + (" The weight has the opposite sign, because it corrects the other rules." * weight.contradicts_rates)
            )
        formula_column.code(f"{weight.weight:+.2f}  {weight.rule}", language=None, wrap_lines=True)
    summary = forecast.artifact.summary
    sentences = [
        "Each rule is shown with its most influential weight, with all other evidence held constant.",
        "The observed rates are of the training days.",
        f"The forecast is {summary['decision']}.",
    ]
    if len(strongest) > _MAX_LISTED_RULES:
        sentences.append(f"These are the first {_MAX_LISTED_RULES} of {len(strongest):,} rules.")
    st.caption(" ".join(sentences))
    if "collective_rules" in summary:
        st.markdown(
            f"{summary['collective_rules']} Collective rules tie the forecasts of two cells together. "
            "They help where a cell lacks evidence that its neighbours have."
        )
    weights = forecast.weights.sort_values("weight", key=abs, ascending=False).head(_MAX_LISTED_WEIGHTS)
    qualifier = "All" if len(weights) == len(forecast.weights) else "The strongest"
    with st.expander(f"{qualifier} {format_count(len(weights), 'weight')}"):
        columns = {"words": "In words", "weight": "Weight", "cases": "Cases", "observed_rate": "Observed rate"}
        columns |= {"overall_rate": "Overall rate", "rule": "Formula", "values": "For"}
        st.dataframe(weights[list(columns)].round(3).rename(columns=columns), hide_index=True)
    render_export_button(study, f"All weights of {name}", "weights", run=forecast.artifact.id)


def _render_rule_editor(study: Study, forecast: StoredForecast | None) -> None:
    st.subheader("Edit the rules", anchor=False)
    options = get_last_options(study, ClassSettings)
    settings = ClassSettings.from_options(options)
    forecast_settings: dict[str, Any] = forecast.artifact.settings if forecast else {"model": "mln", "horizon": 1}
    learned_text = forecast_settings.get("rules_text") or get_builtin_rules("mln", len(settings.edges) + 1)
    rule_set = _render_rule_set_selector(study, "Start from", forecast_settings.get("rule_set"))
    initial_text = learned_text
    if rule_set != forecast_settings.get("rule_set"):
        initial_text = (
            list_rule_sets(study)[rule_set] if rule_set else get_builtin_rules("mln", len(settings.edges) + 1)
        )
    left, right = st.columns([3, 2])
    with right:
        _render_syntax_help(settings)
    with left:
        text = _render_rule_text_area(study, initial_text)
        is_valid = _validate_rule_text(study, text, settings)
        models = ["mln", "paper-mln"]
        model = st.radio(
            "Learn as",
            models,
            models.index(forecast_settings["model"]),
            format_func=RULE_LEARNER_NAMES.__getitem__,
            horizontal=True,
        )
        with st.container(horizontal=True):
            is_builtin = text == get_builtin_rules(model, len(settings.edges) + 1)
            default_name = "" if is_builtin else rule_set or choose_rule_set_name(study, text)
            name = st.text_input("Save as", default_name, max_chars=60, placeholder="Built-in").strip()
            horizon = st.number_input("Horizon (steps)", 1, 1_440, forecast_settings["horizon"])
        with st.container(horizontal=True):
            if st.button("Learn and forecast", type="primary") and is_valid:
                run = options | {"model": model, "horizon": horizon, "rules_text": text, "rule_set": name or None}
                start_class_forecasts(study, [run], "Learning rules")
            st.button(
                "Discard the draft",
                on_click=_discard_rule_draft,
                args=(study,),
                disabled=text == initial_text,
            )
            render_download_button("These rules", "rules.txt", lambda path: path.write_text(text, encoding="utf-8"))
        if forecast and text != learned_text:
            st.caption("This draft differs from the rules whose weights are shown above.")


def _get_rule_drafts() -> dict[Path, str]:
    """Return the edited rule texts by study path. Streamlit discards a widget's own state when its view is left."""
    return st.session_state.setdefault("rule-drafts", {})


def _discard_rule_draft(study: Study) -> None:
    _get_rule_drafts().pop(study.path, None)


def _render_rule_text_area(study: Study, learned_text: str) -> str:
    def save_draft() -> None:
        _get_rule_drafts()[study.path] = st.session_state["rules"]

    if _get_rule_drafts().get(study.path) == learned_text:
        del _get_rule_drafts()[study.path]
    st.session_state["rules"] = _get_rule_drafts().get(study.path, learned_text)
    return st.text_area("One rule per line", key="rules", on_change=save_draft, height=400)


def _validate_rule_text(study: Study, text: str, settings: ClassSettings) -> bool:
    counts = COUNTS.get_selected(study)
    assert counts, "the Traffic page stops earlier if there are no counts"
    try:
        TrafficRules(text, select_cell_ids(counts, settings).tolist(), len(settings.edges) + 1)
    except InputError as error:
        render_error(str(error))
        if isinstance(error, RuleError):
            st.code(f"{text.splitlines()[error.line - 1]}\n{'^':>{error.column}}", language=None)
        return False
    return True


def _render_syntax_help(settings: ClassSettings) -> None:
    st.caption(
        "Join atoms with `^ v ! => <=>`. `+x` learns a weight for each value of x. A number in front fixes the weight; "
        'a final full stop makes a rule hard. `Link("A", "B", Stadium)` on a line of its own links two cells.'
    )
    st.code(
        "\n".join(f"{name}({', '.join(argument_types)})" for name, argument_types in PREDICATES.items()), language=None
    )
    classes = [f"{class_index} is {label}" for class_index, label in enumerate(format_class_labels(settings.edges))]
    with st.expander("The values of each type"):
        values = {"class": classes, **CONSTANTS}
        st.table(pd.Series({type_name: ", ".join(names) for type_name, names in values.items()}, name="Values"))
