"""Job submission, progress display, and notices for missing or stale results."""

import time
from typing import Any

import streamlit as st

from trajcal.base import progress
from trajcal.base.errors import InputError
from trajcal.ingest.steps import RECORDS, RecordsSummary
from trajcal.pipeline.jobs import CommandCall, Job, cancel_job, dismiss_job, list_jobs, list_queued_jobs, submit_job
from trajcal.pipeline.step import Step, find_stale_cause
from trajcal.release.writers import escape_markdown
from trajcal.study import Artifact, Study
from trajcal.ui.widgets import render_error, render_page_link
from trajcal.workflows.status import is_rebuildable


def start_job(study: Study, title: str, *calls: CommandCall, queued: bool = False) -> None:
    """Submit a job and rerun the page. An invalid setting is reported inline, and the rest of the page still renders.

    Args:
        study: Study in which the job runs.
        title: Title shown in the progress bar and the queue.
        *calls: (command name, options) pairs to run in order.
        queued: Whether the job waits for earlier jobs.
    """
    try:
        submit_job(study, title, list(calls), queued=queued)
    except InputError as error:
        render_error(str(error))
    else:
        st.rerun()


def has_active_job(study: Study) -> bool:
    """Return whether a job is running or queued.

    Args:
        study: Study whose jobs are checked.
    """
    return any(job.is_active for job in list_jobs(study))


def render_job_banner(study: Study) -> None:
    """Render the progress of active jobs, or else the last job's failure. The page reruns whenever a step ends.

    Args:
        study: Study shown on the page.
    """
    recent_jobs = list_jobs(study)
    if any(job.is_active for job in recent_jobs):
        _poll_job_progress(study, _get_job_states(recent_jobs), st.query_params.to_dict())
    elif recent_jobs:
        _render_job_failure(study, recent_jobs[0])


def _render_job_failure(study: Study, job: Job) -> None:
    if not job.is_stopped or (job.state == "cancelled" and len(job.calls) == 1):
        return
    render_error(f"{job.title} did not finish. {job.message or 'It was cancelled.'}")
    with st.container(horizontal=True):
        if job.state != "failed" and st.button("Resume", key="resume-last"):
            start_job(study, job.title, *job.calls)
        st.button("Dismiss", key="dismiss-last", on_click=dismiss_job, args=(study, job.id))


def _get_job_states(recent_jobs: list[Job]) -> list[tuple[int, bool, bool, int]]:
    return [(job.id, job.is_active, job.is_queued, job.finished) for job in recent_jobs]


@st.fragment(run_every=1)
def _poll_job_progress(
    study: Study, rendered_states: list[tuple[int, bool, bool, int]], query_params: dict[str, str]
) -> None:
    recent_jobs = list_jobs(study)
    if _get_job_states(recent_jobs) != rendered_states:
        st.query_params.update(query_params)  # A poll sent just after a click still carries the previous URL.
        st.rerun()
    queued_jobs = list_queued_jobs(study)
    queued_ids = {job.id for job in queued_jobs}
    displayed_jobs = [
        job for job in reversed(recent_jobs) if job.is_active and job.id not in queued_ids
    ] or queued_jobs[:1]
    undisplayed_count = len(queued_ids - {job.id for job in displayed_jobs})
    for job in displayed_jobs:
        progress_column, button_column = st.columns([8, 1], vertical_alignment="center")
        label_parts = [job.title]
        if len(job.calls) > 1:
            label_parts.append(f"step {min(job.finished + 1, len(job.calls))} of {len(job.calls)}")
        label_parts.append(progress.format_progress(job.stage, job.done, time.time() - job.stage_started))
        if undisplayed_count:
            label_parts.append(f"{undisplayed_count} more waiting")
        progress_column.progress(
            min((job.finished + job.done) / len(job.calls), 1.0), escape_markdown(" · ".join(label_parts))
        )
        button_column.button(
            "Cancel", key=f"cancel-{job.id}", on_click=cancel_job, args=(study, job.id), width="stretch"
        )


def render_missing_result_prompt(study: Study, message: str, label: str, *calls: CommandCall) -> None:
    """Render a notice about a missing result and, unless a job is active, a button that builds it.

    Args:
        study: Study in which the job runs.
        message: Sentence that names the missing result, to which " yet." is appended.
        label: Button label and job title.
        *calls: (command name, options) pairs that build the result.
    """
    if has_active_job(study):
        st.info(f"{message} yet. This page updates as the running job progresses.", icon=":material/hourglass_top:")
        return
    st.info(f"{message} yet.", icon=":material/info:")
    if st.button(label, type="primary", key=f"offer-{label}"):
        start_job(study, label, *calls)


def require_records(study: Study, *, needs_towers: bool = False) -> Artifact[RecordsSummary]:
    """Return the selected records, or stop the page with a notice if there are none.

    Args:
        study: Study shown on the page.
        needs_towers: Whether to stop also if the study contains visits instead of tower records.
    """
    records = RECORDS.get_selected(study)
    if records and not (needs_towers and records.summary["visits"]):
        return records
    if records:
        st.info("This study holds visits rather than tower records, so there is nothing to show here.")
        render_page_link("Runs", "Train a model on them")
    elif has_active_job(study):
        st.info(
            "The records have not been imported yet. This page updates as the running job progresses.",
            icon=":material/hourglass_top:",
        )
    else:
        st.info("This study has no records yet.", icon=":material/info:")
        render_page_link("Data", "Import records")
    st.stop()


def require_result[Summary](study: Study, step: Step[Summary]) -> Artifact[Summary]:
    """Return a step's selected artifact, or stop the page with a button that builds it. A stale artifact gets a
    warning.

    Args:
        study: Study shown on the page.
        step: Step that declares a command.
    """
    assert step.command, f"{step.kind} has no command for a page to offer"
    if artifact := step.get_selected(study):
        warn_if_stale(study, step, artifact)
        return artifact
    if not render_rebuild_prompt(study, step):
        require_records(study)
        render_missing_result_prompt(
            study, f"The study has no {step.title}", step.command.help.rstrip("."), (step.command.name, {})
        )
    st.stop()


def render_rebuild_prompt(study: Study, step: Step[Any], variant: str | None = None) -> bool:
    """If a step's result was deleted, render a button that rebuilds it with its last settings, and return True.

    Args:
        study: Study shown on the page.
        step: Step whose result the page shows.
        variant: The variant of the step's role.
    """
    if not is_rebuildable(study, step, variant):
        return False
    render_missing_result_prompt(
        study,
        f"Results were deleted together with records, and the study has no new {step.title}",
        "Rebuild with the last settings",
        ("update", {"only": [step.get_role(variant)]}),
    )
    return True


def warn_if_stale[Summary](study: Study, step: Step[Summary], artifact: Artifact[Summary]) -> None:
    """Render a warning with the cause and an update button if an artifact is stale.

    Args:
        study: Study shown on the page.
        step: Step that built `artifact`.
        artifact: The artifact shown on the page.
    """
    if not (cause := find_stale_cause(study, artifact)):
        return
    with st.container(horizontal=True, vertical_alignment="center"):
        st.warning(f"Stale {step.title}: {cause}.", icon=":material/history:")
        if st.button("Bring up to date", key=f"update-{step.kind}", disabled=has_active_job(study)):
            start_job(study, f"Updating the {step.title}", ("update", {"only": [step.kind]}))
