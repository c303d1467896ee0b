"""Runs and Compare pages: sweeps, the paper's experiment, model files, and the parameters and labels of runs."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import streamlit as st

from trajcal.base.errors import InputError
from trajcal.base.formatting import format_count
from trajcal.catalog import COMMANDS
from trajcal.charts.models import assign_method_colors, plot_validation_curves
from trajcal.prediction.registry import MODELS, NEURAL_MODELS
from trajcal.prediction.settings import SweepSettings
from trajcal.prediction.steps import RunSummary
from trajcal.prediction.steps.comparison import VALIDATION_TOP1_COLUMNS, Comparison, read_validation_scores
from trajcal.prediction.steps.labels import get_run_label
from trajcal.prediction.steps.runs import tabulate_parameters
from trajcal.prediction.steps.sweep import plan_sweep
from trajcal.quality.settings import LAYER_OPTIONS
from trajcal.study import Artifact, Study
from trajcal.ui import cache
from trajcal.ui.downloads import render_csv_button, render_download_button
from trajcal.ui.forms import render_settings_form, resolve_data_path
from trajcal.ui.jobs import start_job
from trajcal.ui.widgets import render_chart, render_command_line, render_error, render_legend
from trajcal.workflows.model_export import is_transferable
from trajcal.workflows.settings import ReproduceSettings

_MAX_DEFAULT_CURVES = 8
get_cached_validation_scores = cache.cache_results(1_000)(read_validation_scores)


def render_sweep_form(study: Study) -> None:
    """Render the form that queues a sweep over the settings of one network.

    Args:
        study: Study shown on the page.
    """
    st.write("List values, separated by commas. Every combination is trained, and the lowest validation loss wins.")
    model_column, options_column = st.columns([1, 3], vertical_alignment="bottom")
    model = model_column.selectbox("Model", NEURAL_MODELS, key="sweep-model")
    with options_column:
        values = {"model": model} | render_settings_form(
            SweepSettings, ("seeds", "rounds", "name"), "sweep", column_count=3
        )
    names = ["learning_rate", "batch_size", *(LAYER_OPTIONS if MODELS[model].uses_layer_config else ())]
    texts = {
        name: column.text_input(
            name.replace("_", " ").capitalize(),
            "0.001, 0.004" if name == "learning_rate" else "",
            placeholder="default",
            help=SweepSettings.model_fields[name].description,
            key=f"vary-{name}",
        )
        for name, column in zip(names, st.columns(max(len(names), 4)), strict=False)
    }
    values["vary"] = {name: text.replace(" ", "") for name, text in texts.items() if text.strip()}
    try:
        run_count = sum(len(runs) for _, runs in plan_sweep(SweepSettings.from_options(values)))
    except InputError as error:
        render_error(str(error))
        return
    if st.button(f"Queue {format_count(run_count, 'run')}", type="primary"):
        start_job(study, f"Sweep of {model}", ("sweep", values), queued=True)
    render_command_line(study, "sweep", values)


def render_reproduction_form(study: Study) -> None:
    """Render the form that queues the paper's experiment.

    Args:
        study: Study shown on the page.
    """
    st.write(
        "The paper's cleaning rules, split, strict filter, scorer and eight methods. **The rules and that split "
        "become the study's own.** Its Table 3 then appears under Compare, and its Figure 9 under Quality."
    )
    names = ("seeds", "rounds", "steps", "width", "place_width")
    values = render_settings_form(ReproduceSettings, names, "reproduce", column_count=len(names))
    if st.button("Run the experiment", type="primary"):
        start_job(study, "The paper's experiment", ("reproduce", values), queued=True)
    render_command_line(study, "reproduce", values)


def render_model_download(study: Study, filename: str, **options: Any) -> None:
    """Render the button that downloads a model file.

    Args:
        study: Study that holds the model.
        filename: Name under which the browser saves the file.
        **options: Options of the `runs export` command.
    """
    render_download_button(
        "Model",
        filename,
        lambda path: COMMANDS["runs export"].run(study=study, out=path, **options),
        help="The weights, which another study can take as its pretrained model.",
    )


def render_pretrained_input(key: str) -> dict[str, Any]:
    """Render the inputs for a model file from another study, and return the options that they set.

    Args:
        key: Prefix of the widget keys.
    """
    help_text = "Path of a model file from another study, inside the data directory."
    path = st.text_input("Pretrained", placeholder="none", help=help_text, width=240, key=f"{key}-pretrained").strip()
    if not path:
        return {}
    fine_tune = st.checkbox("Fine tune", True, help="Otherwise, the model is applied as it is.", key=f"{key}-fine-tune")
    return {"pretrained": resolve_data_path(path), "fine_tune": fine_tune}


def render_run_editor(study: Study, run: Artifact[RunSummary]) -> None:
    """Render the inputs for a run's name and notes, and the button that deletes it.

    Args:
        study: Study shown on the page.
        run: The selected run.
    """
    label = get_run_label(study, run.id)
    with st.container(horizontal=True, vertical_alignment="bottom"):
        name = st.text_input("Run name", label["name"], max_chars=80, width=240, key=f"name-{run.id}")
        notes = st.text_input("Run notes", label["notes"], max_chars=2_000, key=f"notes-{run.id}")
        if st.button("Save", key="save-label"):
            COMMANDS["runs label"].run(study=study, run=run.id, name=name, notes=notes)
            st.rerun()
        if is_transferable(run):
            render_model_download(study, "routine.safetensors", run=run.id)
        with st.popover("Delete"):
            st.write(f"Delete `{run.id}` with its weights and predictions? This cannot be undone.")
            if st.button("Delete the run", type="primary", key=f"delete-{run.id}"):
                start_job(study, "Deleting a run", ("runs delete", {"runs": [run.id]}), queued=True)


def render_row_selector(table: pd.DataFrame, key: str, **dataframe_options: Any) -> Sequence[int]:
    """Render a table with multi-row selection, and return the positions of the selected rows in order.

    Args:
        table: Rows to show.
        key: Widget key.
        **dataframe_options: Passed to `st.dataframe`.
    """
    event = st.dataframe(
        table, hide_index=True, on_select="rerun", selection_mode="multi-row", key=key, **dataframe_options
    )
    return sorted(row for row in event["selection"]["rows"] if row < len(table))


def render_parameter_comparison(study: Study, comparison: Comparison, view: str) -> None:
    """Render each run's parameters beside its validation and test scores, and the overlaid loss curves.

    Args:
        study: Study shown on the page.
        comparison: Comparison of the runs on one test set.
        view: Name of the target subset.
    """
    entries = [(method, run) for method, runs in comparison.methods.items() for run in runs]
    entries.sort(key=lambda entry: get_cached_validation_scores(entry[1])["valid_loss"] or float("inf"))
    runs = [run for _, run in entries]
    validation = pd.DataFrame(map(get_cached_validation_scores, runs), dtype=float)
    summaries: list[Any] = [run.summary for run in runs]
    scores = {
        "Valid. loss": validation["valid_loss"],
        "Valid. Top@1 %": validation.get(VALIDATION_TOP1_COLUMNS.get(view), float("nan")),
        "Test Top@1 %": pd.Series([summary.get(view, {}).get("top1") for summary in summaries], dtype=float),
    }
    labels = pd.DataFrame([get_run_label(study, run.id) for run in runs]).rename(columns=str.capitalize)
    labels = labels.loc[:, labels.ne("").any()]
    table = pd.concat([labels.filter(["Name"]), tabulate_parameters(runs), pd.DataFrame(scores)], axis=1)
    table = table.join(labels.filter(["Notes"])).assign(Id=[run.id for run in runs])
    st.write("Runs by validation loss, with the settings in which they differ. Tick rows to plot and export them.")
    column_config = {
        name: st.column_config.NumberColumn(format="%.3f" if name == "Valid. loss" else "%.1f") for name in scores
    }
    rows = render_row_selector(table, "parameters", placeholder="–", column_config=column_config)
    render_csv_button(study, "runs", lambda: table.iloc[list(rows)] if rows else table)
    plotted = [entries[row] for row in rows] or entries[:_MAX_DEFAULT_CURVES]
    curves = {
        f"{method}, seed {run.settings['seed']}": cache.load_table(run, "curve")
        for method, run in plotted
        if get_cached_validation_scores(run)["valid_loss"] is not None
    }
    if not curves:
        st.caption("These runs have no validation curve to compare.")
        return
    colors = assign_method_colors(list(curves))
    render_chart(plot_validation_curves(curves, colors))
    render_legend(colors)
