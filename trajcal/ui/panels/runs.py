"""Runs page: training forms, the job queue, and tables of finished runs and scorers."""

import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pandas as pd
import streamlit as st

from trajcal.base.errors import InputError
from trajcal.base.formatting import format_count
from trajcal.catalog import COMMANDS
from trajcal.charts.models import plot_loss_curve
from trajcal.ingest.steps import TOWERS
from trajcal.mobility.settings import SplitSettings
from trajcal.mobility.steps import SPLIT
from trajcal.pipeline.jobs import (
    Job,
    cancel_job,
    dismiss_job,
    list_jobs,
    list_queued_jobs,
    move_to_front,
    remove_queued_job,
    submit_job,
)
from trajcal.pipeline.step import find_stale_cause
from trajcal.prediction.registry import MODELS, NEURAL_MODELS
from trajcal.prediction.settings import TrainSettings
from trajcal.prediction.steps import RUN, RunSummary
from trajcal.prediction.steps.comparison import abbreviate_method_names, format_method_name, format_settings_name
from trajcal.prediction.steps.labels import get_run_label
from trajcal.prediction.verdicts import format_signed
from trajcal.quality.settings import LAYER_OPTIONS, SCORERS, ScoreSettings
from trajcal.quality.steps import SCORES
from trajcal.release.writers import escape_markdown
from trajcal.study import Artifact, Study
from trajcal.ui import cache
from trajcal.ui.downloads import render_csv_button
from trajcal.ui.forms import format_message, render_settings_form
from trajcal.ui.jobs import start_job
from trajcal.ui.panels.experiments import get_cached_validation_scores, render_pretrained_input, render_run_editor
from trajcal.ui.shell import list_studies
from trajcal.ui.widgets import (
    render_chart,
    render_command_line,
    render_error,
    render_metrics,
    render_page_link,
    render_selectable_table,
)
from trajcal.workflows.experiments import list_comparison_runs

_MAX_LISTED_RUNS = 100
_ONE_DECIMAL = st.column_config.NumberColumn(format="%.1f")


@st.cache_resource
def _start_device_detection() -> Future[list[str]]:
    """Detect the compute devices asynchronously in a subprocess, because the dashboard must not import torch."""

    def detect_devices() -> list[str]:
        code = "from trajcal.base.devices import list_available_devices; print(*list_available_devices())"
        arguments = [sys.executable, "-P", "-c", code]
        return subprocess.run(arguments, capture_output=True, text=True, check=False).stdout.split()

    return ThreadPoolExecutor(1).submit(detect_devices)


def _render_device_selector() -> dict[str, str]:
    devices = _start_device_detection().result() if _start_device_detection().done() else ["cpu"]
    device = st.selectbox(
        "Device",
        ["auto", *devices],
        help="Auto takes a GPU if there is one, unless the study is tiny.",
        width=160,
        key="device",
    )
    return {"device": device}


def _format_job_title(values: dict[str, Any]) -> str:
    method = format_settings_name(values) + (", strict" if values.get("strict") else "")
    return f"{method}, seed {values['seed']}" if values["model"] in NEURAL_MODELS else method


def _enqueue_runs(study: Study, runs: list[dict[str, Any]]) -> None:
    """Queue one job per run, or none if any run has an invalid setting."""
    try:
        for run in runs:
            TrainSettings.from_options(run)
    except InputError as error:
        render_error(str(error))
        return
    for run in runs:
        submit_job(study, _format_job_title(run), [("train", run)], queued=True)
    st.rerun()


def render_training_form(study: Study) -> None:
    """Render the form that queues one predictor run, or three runs with consecutive seeds.

    Args:
        study: Study shown on the page.
    """
    values = render_settings_form(
        TrainSettings, ("model", "calibrate", "seed", "name", "strict"), "train", column_count=5
    )
    model_spec = MODELS[values["model"]]
    if model_spec.is_neural:
        advanced_fields = ["rounds", "batch_size", "learning_rate"]
        if values["calibrate"] == "paper":
            advanced_fields.append("normalise")
        if model_spec.uses_layer_config:
            advanced_fields += LAYER_OPTIONS
        with st.expander("Training settings"):
            values |= render_settings_form(TrainSettings, advanced_fields, "train", column_count=5)
    runs = []
    with st.container(horizontal=True, vertical_alignment="bottom"):
        if model_spec.is_neural:
            values |= _render_device_selector()
        if values["model"] == "routine":
            values |= render_pretrained_input("train")
        if st.button("Start training", type="primary"):
            runs = [values]
        if model_spec.is_neural and st.button(
            "Train three seeds", help="A verdict on a network needs more than one seed."
        ):
            runs = [values | {"seed": (values["seed"] or 0) + offset} for offset in range(3)]
    if runs:
        _enqueue_runs(study, runs)
    render_command_line(study, "train", values)


def render_benchmark_form(study: Study) -> None:
    """Render the form that queues every run of the paper's comparison table.

    Args:
        study: Study shown on the page.
    """
    st.write("Every model, the neural ones with and without calibration and with three seeds, one after another.")
    values = render_settings_form(TrainSettings, ("rounds", "strict"), "table", column_count=4)
    towers = TOWERS.get_selected(study)
    scorers = ("paper",) if towers and towers.summary["visits"] else SCORERS
    with st.container(horizontal=True, vertical_alignment="bottom"):
        scorer = st.selectbox("Scorer", scorers, width=160)
        has_coordinates = towers is not None and cache.load_table(towers, "sites")["lon"].notna().all()
        planned_runs = list_comparison_runs(scorer, values | _render_device_selector(), with_pmm=bool(has_coordinates))
        is_submitted = st.button(f"Queue {len(planned_runs)} runs", type="primary")
    if is_submitted:
        _enqueue_runs(study, planned_runs)


def render_scoring_form(study: Study) -> None:
    """Render the form that queues a quality scorer.

    Args:
        study: Study shown on the page.
    """
    values = render_settings_form(ScoreSettings, ("scorer",), "score", column_count=4)
    if values["scorer"] == "paper":
        values |= render_settings_form(
            ScoreSettings, ("seed", "steps", "margin", *LAYER_OPTIONS), "score", column_count=4
        )
    other_studies = {
        name: other_study.path
        for name, other_study in list_studies().items()
        if other_study.path != study.path and other_study.exists
    }
    with st.container(horizontal=True, vertical_alignment="bottom"):
        if values["scorer"] == "paper":
            values |= _render_device_selector()
        elif other_studies:
            values["trained_in"] = other_studies.get(
                st.selectbox("On the scale of", ["this study", *other_studies], width=200)
            )
        is_submitted = st.button("Start scoring", type="primary")
    if is_submitted:
        start_job(study, f"{values['scorer']} scorer", ("score", values), queued=True)
    render_command_line(study, "score", values)


def render_split_form(study: Study) -> None:
    """Render the current training, validation and test days, and the form that changes them.

    Args:
        study: Study shown on the page.
    """
    current_split = SPLIT.get_current(study)
    if current_split and not current_split.summary["given"]:
        partitions = {"Training": "train", "Validation": "valid", "Test": "test"}
        days_by_partition: Mapping[str, Any] = current_split.summary
        spans = {
            name: days_by_partition[partition] for name, partition in partitions.items() if days_by_partition[partition]
        }
        sentences = [
            f"**{name}:** {format_count(len(days), 'day')}, {days[0]} to {days[-1]}" for name, days in spans.items()
        ]
        st.write(" · ".join(sentences))
    values = render_settings_form(
        SplitSettings,
        SplitSettings.model_fields,
        "split",
        current_split.settings if current_split else None,
        column_count=4,
    )
    if st.button("Split the days", type="primary"):
        start_job(study, "Splitting the days", ("split", values), queued=True)
    render_command_line(study, "split", values)


def render_active_jobs(study: Study) -> None:
    """Render the loss curves of running jobs, and the queue.

    Args:
        study: Study shown on the page.
    """
    active_jobs = [job for job in list_jobs(study) if job.is_active]
    if active_jobs:
        _poll_loss_curves(study)
    if queued_jobs := list_queued_jobs(study):
        with st.expander(f"Queue: {len(queued_jobs)} waiting", expanded=len(queued_jobs) <= 6):
            for job in queued_jobs:
                _render_queued_job(study, job, is_next=job is queued_jobs[0])
    if len(active_jobs) > 1 and st.button(f"Cancel all {len(active_jobs)} jobs"):
        for job in active_jobs:
            cancel_job(study, job.id)


def _render_queued_job(study: Study, job: Job, is_next: bool) -> None:
    title_column, priority_column, remove_column = st.columns([6, 1.2, 1.2], vertical_alignment="center")
    title_column.markdown(escape_markdown(job.title))
    callback_args = (study, job.id)
    priority_column.button(
        "Run next", key=f"first-{job.id}", on_click=move_to_front, args=callback_args, disabled=is_next, width="stretch"
    )
    remove_column.button(
        "Remove", key=f"remove-{job.id}", on_click=remove_queued_job, args=callback_args, width="stretch"
    )


@st.fragment(run_every=1)
def _poll_loss_curves(study: Study) -> None:
    for job in list_jobs(study):
        if job.state == "running" and job.figures and job.stage.startswith("Training"):
            latest_metrics = job.figures[-1]
            if "round" in latest_metrics:
                validation = {
                    "Validation loss": f"{latest_metrics['valid_loss']:.3f}",
                    "Validation Top@1": f"{latest_metrics['valid_top1']:.1f}%",
                }
                render_metrics(
                    {
                        "Round": int(latest_metrics["round"]),
                        **validation,
                        "Targets per second": int(latest_metrics["targets_per_s"]),
                        "Device": _format_gpu_memory(latest_metrics) or "CPU",
                    }
                )
            render_chart(plot_loss_curve(pd.DataFrame(job.figures), job.title), f"curve-{job.id}-{len(job.figures)}")


def _format_gpu_memory(metrics: Mapping[str, float]) -> str:
    return f"GPU, {metrics['gpu_memory_mb']:,.0f} MB" if "gpu_memory_mb" in metrics else ""


def render_stopped_jobs(study: Study) -> None:
    """Render the failed, cancelled and interrupted jobs, each with its commands and buttons to restart or dismiss it.

    Args:
        study: Study shown on the page.
    """
    latest_jobs: dict[str, Job] = {}
    for job in list_jobs(study):
        latest_jobs.setdefault(str(job.calls), job)
    stopped_jobs = [job for job in latest_jobs.values() if job.is_stopped]
    if stopped_jobs:
        st.subheader("Stopped", anchor=False)
    for job in stopped_jobs[:8]:
        text_column, button_column, dismiss_column = st.columns([7, 1, 1], vertical_alignment="center")
        text_column.markdown(f"**{escape_markdown(job.title)}** :gray-badge[{job.state}] {format_message(job.message)}")
        command_lines = [
            COMMANDS[name].format_command_line({"study": study.path.name, **values})
            for name, values in job.calls
            if name in COMMANDS
        ]
        text_column.caption(escape_markdown("; ".join(command_lines)))
        dismiss_column.button(
            "Dismiss", key=f"dismiss-{job.id}", on_click=dismiss_job, args=(study, job.id), width="stretch"
        )
        if button_column.button(
            "Retry" if job.state == "failed" else "Resume", key=f"resume-{job.id}", width="stretch"
        ):
            start_job(study, job.title, *job.calls, queued=True)


def _describe_staleness(study: Study, artifacts: list[Artifact[Any]]) -> list[str]:
    """Label each artifact as current or stale, checking each combination of parents and revision once."""
    representatives = {(str(artifact.parents), artifact.revision): artifact for artifact in artifacts}
    causes = {key: find_stale_cause(study, artifact) for key, artifact in representatives.items()}
    return [f"stale: {cause}" if (cause := causes[str(r.parents), r.revision]) else "current" for r in artifacts]


def render_finished_runs(study: Study) -> None:
    """Render the table of finished predictor runs, and the selected run's loss curve.

    Args:
        study: Study shown on the page.
    """
    runs = RUN.list_artifacts(study)[::-1][:_MAX_LISTED_RUNS]
    st.subheader("Finished", anchor=False)
    if not runs:
        st.caption("No run has finished yet.")
        return
    rows = [
        {
            "Name": get_run_label(study, run.id)["name"] or None,
            "Method": format_method_name(run),
            "Seed": run.settings.get("seed"),
            "Test targets": f"{run.summary['all']['targets']:,}" + (", strict" if run.settings["strict"] else ""),
            "Valid. Top@1 %": get_cached_validation_scores(run)["valid_top1"],
            "Top@1 %": run.summary["all"]["top1"],
            "Top@1 % on moves": run.summary["moves"]["top1"],
            "Training s": run.summary.get("training_s"),
            "Device": run.summary.get("device", "cpu"),
            "State": state,
            "Id": run.id,
        }
        for run, state in zip(runs, _describe_staleness(study, runs), strict=True)
    ]
    column_config = dict.fromkeys(("Valid. Top@1 %", "Top@1 %", "Top@1 % on moves", "Training s"), _ONE_DECIMAL)
    column_config["Method"] = st.column_config.Column(width="medium")
    table = pd.DataFrame(rows).astype({"Seed": "Int64"}).dropna(axis="columns", how="all")
    # The selection is a row position, so the key resets it when a run is added or deleted.
    display_table = table.assign(Method=abbreviate_method_names(table["Method"]))
    row = render_selectable_table(
        display_table, f"runs-{len(runs)}-{runs[0].id}", placeholder="–", column_config=column_config
    )
    render_csv_button(study, "runs", lambda: table)
    run = runs[0 if row is None else row.name]
    seed = f", seed {run.settings['seed']}" if "seed" in run.settings else ""
    st.markdown(f"**{escape_markdown(format_method_name(run))}**{seed} · `{run.id}`")
    render_run_editor(study, run)
    if "strength" in run.summary:
        _render_calibration_strength(run)
    if "rounds" in run.summary:
        curve = cache.load_table(run, "curve")
        last_round = curve.iloc[-1].to_dict()
        device = _format_gpu_memory(last_round) or run.summary["device"].upper()
        st.caption(f"{device} · {last_round['targets_per_s']:,.0f} targets per second in the last round")
        render_chart(plot_loss_curve(curve))
    render_page_link("Compare", "Compare with the runs on the same targets", run=run.id)


def _render_calibration_strength(run: Artifact[RunSummary]) -> None:
    trials_text = "; ".join(
        f"{format_signed(trial['moves_gain'])} ± {trial['moves_margin']:.1f} points at strength {trial['strength']:g}"
        for trial in run.summary["strengths_tried"]
    )
    strength = run.summary["strength"]
    outcome = f"Calibrated at strength {strength:g}" if strength else "Left uncalibrated"
    st.caption(f"{outcome}. Weighting changed Top@1 on reliable validation moves by {trials_text}.")


def render_finished_scorers(study: Study) -> None:
    """Render the table of finished scorers, and the selected scorer's loss curve.

    Args:
        study: Study shown on the page.
    """
    score_artifacts = SCORES.list_artifacts(study)[::-1][:_MAX_LISTED_RUNS]
    if not score_artifacts:
        return
    st.subheader("Finished scorers", anchor=False)
    rows = [
        {
            "Scorer": scores.summary["scorer"],
            "Seed": scores.settings.get("seed"),
            "Users": scores.summary["users"],
            "Mean score": scores.summary["mean"],
            "Held-out pairs correct": scores.summary["held_out_accuracy"],
            "Seconds": scores.metadata["seconds"],
            "State": state,
        }
        for scores, state in zip(score_artifacts, _describe_staleness(study, score_artifacts), strict=True)
    ]
    two_decimals = st.column_config.NumberColumn(format="%.2f")
    column_config = {"Mean score": two_decimals, "Held-out pairs correct": two_decimals, "Seconds": _ONE_DECIMAL}
    table = pd.DataFrame(rows).astype({"Seed": "Int64", "Held-out pairs correct": float})
    row = render_selectable_table(table, "scorers", placeholder="–", column_config=column_config)
    render_csv_button(study, "scorers", lambda: table)
    scores = score_artifacts[0 if row is None else row.name]
    if scores.has_table("curve") and len(curve := cache.load_table(scores, "curve")):
        render_chart(plot_loss_curve(curve, f"{scores.summary['scorer']} scorer"), "scorer-curve")
    render_page_link("Quality", "See the scores", scorer=scores.summary["scorer"])
