"""Submission, monitoring and cancellation of background jobs. Their state is stored in the study's ledger."""

import json
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trajcal.pipeline.command import COMMANDS
from trajcal.study import Study
from trajcal.study.ledger import open_ledger

CommandCall = tuple[str, dict[str, Any]]  # a command's name, and its arguments and options except the study
ACTIVE_STATES = ("starting", "waiting", "running", "cancelling")
_PENDING_STATES = ("starting", "waiting")
_STOPPED_STATES = ("failed", "cancelled", "interrupted")
WAITING_STAGE = "Waiting for earlier jobs"
_START_TIMEOUT_S = 60
_INTERRUPTED_MESSAGE = "Job {job_id} exited with no error message. The machine may have restarted or run out of memory."


@dataclass(frozen=True)
class Job:
    """One row of the ledger's `jobs` table."""

    id: int
    title: str
    calls: list[CommandCall]
    state: str  # one of ACTIVE_STATES, or done, failed, cancelled, interrupted, dismissed
    finished: int  # number of completed calls
    stage: str
    done: float  # completed fraction of the stage
    stage_started: float  # Unix seconds; also the queue order of waiting jobs
    figures: list[dict[str, float]]
    message: str
    created: float

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def is_queued(self) -> bool:
        return self.state in _PENDING_STATES and self.stage == WAITING_STAGE

    @property
    def is_stopped(self) -> bool:
        """Whether the job began, did not finish, and has not been dismissed."""
        return self.state in _STOPPED_STATES and not self.was_removed

    @property
    def was_removed(self) -> bool:
        """Whether the job was cancelled while it was still queued."""
        return self.state == "cancelled" and self.stage == WAITING_STAGE


def get_job_lock(study: Study, job_id: int) -> FileLock:
    """Return the lock that a job's process holds until it exits.

    Args:
        study: The study that the job runs on.
        job_id: The job's id in the ledger.
    """
    return FileLock(study.path / "jobs" / f"{job_id}.lock")


def submit_job(study: Study, title: str, calls: list[CommandCall], *, queued: bool = False) -> int:
    """Validate a job's options, start its process and return its id.

    Args:
        study: The study to run the commands on.
        title: The label that pages show.
        calls: The commands to run, in order.
        queued: Whether the job waits until all earlier jobs have ended.
    """
    for command, values in calls:
        fields = COMMANDS[command].settings.model_fields
        COMMANDS[command].settings.from_options({name: value for name, value in values.items() if name in fields})
    with open_ledger(study) as database:
        row = (title, json.dumps(calls, default=str), WAITING_STAGE if queued else "Starting", time.time(), time.time())
        job_id = database.execute(
            "INSERT INTO jobs VALUES (NULL, ?, ?, 'starting', 0, ?, 0, ?, '[]', '', ?)", row
        ).lastrowid
    log = get_log_path(study, int(job_id or 0))
    log.parent.mkdir(exist_ok=True)
    with log.open("wb") as output:
        # -P keeps the working directory, which may be an untrusted study, off the import path.
        arguments = [sys.executable, "-P", "-m", "trajcal.cli.worker", str(study.path), str(job_id)]
        if queued:
            arguments.append("queued")
        process = subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # the job survives Ctrl+C on the server, as by `creationflags` on Windows
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    threading.Thread(target=process.wait, daemon=True).start()
    return int(job_id or 0)


def get_log_path(study: Study, job_id: int) -> Path:
    """Return the path of the file that receives a job's standard output and error.

    Args:
        study: The study that the job runs on.
        job_id: The job's id in the ledger.
    """
    return study.path / "jobs" / f"{job_id}.log"


def update_job(study: Study, job_id: int, *, only_if: tuple[str, ...] = ACTIVE_STATES, **values: Any) -> None:
    """Set columns of a job's row, if the job is in an expected state.

    Args:
        study: The study that the job runs on.
        job_id: The job's id in the ledger.
        only_if: The states in which the update applies.
        **values: The new values by column name.
    """
    with open_ledger(study) as database:
        assignments = ", ".join(f"{name} = ?" for name in values)
        placeholders = ", ".join("?" for _ in only_if)
        database.execute(
            f"UPDATE jobs SET {assignments} WHERE id = ? AND state IN ({placeholders})",
            (*values.values(), job_id, *only_if),
        )


def list_jobs(study: Study, limit: int = 200) -> list[Job]:
    """Return the latest jobs, newest first. Active jobs whose process has exited are marked as interrupted.

    Args:
        study: The study that the jobs run on.
        limit: The maximum number of jobs.
    """
    with open_ledger(study) as database:
        rows = database.execute("SELECT * FROM jobs ORDER BY id DESC LIMIT ?", (limit,)).fetchall()
    recent_jobs = [Job(**dict(row) | {name: json.loads(row[name]) for name in ("calls", "figures")}) for row in rows]
    dead_jobs = [job for job in recent_jobs if job.is_active and not _is_alive(study, job)]
    for job in dead_jobs:
        update_job(
            study, job.id, only_if=(job.state,), state="interrupted", message=_INTERRUPTED_MESSAGE.format(job_id=job.id)
        )
    return list_jobs(study, limit) if dead_jobs else recent_jobs


def _is_alive(study: Study, job: Job) -> bool:
    if job.state == "starting" and time.time() < job.created + _START_TIMEOUT_S:
        return True
    try:
        with get_job_lock(study, job.id).acquire(blocking=False):
            return False
    except Timeout:
        return True


def cancel_job(study: Study, job_id: int) -> None:
    """Request that a job stop. Completed steps are retained, and training later resumes from its last round.

    Args:
        study: The study that the job runs on.
        job_id: The job's id in the ledger.
    """
    remove_queued_job(study, job_id)
    update_job(study, job_id, state="cancelling")


def remove_queued_job(study: Study, job_id: int) -> None:
    """Remove a job from the queue. A job that has started in the meantime keeps running.

    Args:
        study: The study that the job runs on.
        job_id: The job's id in the ledger.
    """
    update_job(study, job_id, only_if=_PENDING_STATES, state="cancelled")


def dismiss_job(study: Study, job_id: int) -> None:
    """Hide a stopped job from the pages. Repeating its command still resumes it.

    Args:
        study: The study that the job ran on.
        job_id: The job's id in the ledger.
    """
    update_job(study, job_id, only_if=_STOPPED_STATES, state="dismissed")


def list_queued_jobs(study: Study) -> list[Job]:
    """Return the queued jobs in execution order.

    Args:
        study: The study that the jobs run on.
    """
    queued_jobs = [job for job in list_jobs(study) if job.is_queued]
    return sorted(queued_jobs, key=lambda job: (job.stage_started, job.id))


def move_to_front(study: Study, job_id: int) -> None:
    """Make a queued job the next to run.

    Args:
        study: The study that the job runs on.
        job_id: The job's id in the ledger.
    """
    if queued_jobs := list_queued_jobs(study):
        update_job(study, job_id, only_if=_PENDING_STATES, stage_started=queued_jobs[0].stage_started - 1)


def try_start_job(study: Study, job_id: int) -> bool:
    """Mark a queued job as running if no job runs or precedes it, in one atomic statement, and return whether it was.

    Args:
        study: The study that the job runs on.
        job_id: The job's id in the ledger.
    """
    with open_ledger(study) as database:
        cursor = database.execute(
            """UPDATE jobs AS candidate SET state = 'running', stage = 'Starting' WHERE id = ? AND state = 'waiting'
            AND NOT EXISTS (
                SELECT 1 FROM jobs WHERE state IN ('running', 'cancelling') OR state IN ('starting', 'waiting')
                AND (stage_started, id) < (candidate.stage_started, candidate.id))""",
            (job_id,),
        )
        return cursor.rowcount == 1
