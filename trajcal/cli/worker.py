"""The entry point of a background job's process: `python -m trajcal.cli.worker STUDY JOB_ID [queued]`."""

import json
import os
import shutil
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from trajcal.base import progress
from trajcal.base.errors import TrajcalError
from trajcal.catalog import COMMANDS
from trajcal.pipeline.command import STUDY
from trajcal.pipeline.jobs import (
    Job,
    get_job_lock,
    get_log_path,
    list_jobs,
    list_queued_jobs,
    try_start_job,
    update_job,
)
from trajcal.study import Study

_POLL_INTERVAL_S = 0.4
_FAST_POLL_QUEUE_LENGTH = 2  # jobs further back in the queue poll less often


class JobWorker:
    """Runs one job's commands, and writes its progress to the ledger."""

    def __init__(self, study: Study, job_id: int) -> None:
        self.study = study
        self.id = job_id
        self.progress_fields: dict[str, Any] = {}
        self.metric_history: list[dict[str, float]] = []

    @property
    def job(self) -> Job:
        return next(job for job in list_jobs(self.study, 10_000) if job.id == self.id)

    def run(self, queued: bool) -> None:
        """Run the job to its end.

        Args:
            queued: Whether to wait until all earlier jobs have ended.
        """
        with get_job_lock(self.study, self.id):
            update_job(self.study, self.id, only_if=("starting",), state="waiting" if queued else "running")
            while self.job.state == "waiting" and not try_start_job(self.study, self.id):
                next_job_ids = [job.id for job in list_queued_jobs(self.study)][:_FAST_POLL_QUEUE_LENGTH]
                time.sleep(_POLL_INTERVAL_S if self.id in next_job_ids else 5 * _POLL_INTERVAL_S)
            self._stop_if_cancelled()
            threading.Thread(target=self._poll_ledger, daemon=True).start()
            state, message = self._run_calls()
            update_job(
                self.study,
                self.id,
                **self.progress_fields,
                figures=json.dumps(self.metric_history),
                state=state,
                message=message,
            )

    def _run_calls(self) -> tuple[str, str]:
        calls = self.job.calls
        try:
            with progress.use_callback(self._record_progress):
                for call_count, (name, values) in enumerate(calls, start=1):
                    command = COMMANDS[name]
                    self._record_progress(command.help.rstrip("."), 0, {})
                    command.run(**({"study": self.study} if STUDY in command.arguments else {}), **values)
                    update_job(self.study, self.id, finished=call_count)
        except (TrajcalError, OSError) as error:
            return "failed", str(error)
        except Exception as error:
            traceback.print_exc()
            return (
                "failed",
                f"Unexpected {type(error).__name__}. The details are in {get_log_path(self.study, self.id)}.",
            )
        for directory in (self.study.path / "unfinished").glob("upload-*"):
            if directory.name in json.dumps(calls):
                shutil.rmtree(directory, ignore_errors=True)
        return "done", ""

    def _record_progress(self, stage: str, fraction: float, metrics: dict[str, float]) -> None:
        start_time = (
            self.progress_fields["stage_started"] if self.progress_fields.get("stage") == stage else time.time()
        )
        self.progress_fields = {"stage": stage, "done": fraction, "stage_started": start_time}
        if metrics:
            self.metric_history = [*self.metric_history, metrics] if self._is_continuation(metrics) else [metrics]

    def _is_continuation(self, metrics: dict[str, float]) -> bool:
        """Return whether `metrics` extend the current curve. Their first entry is a step or round counter."""
        counter_name = next(iter(metrics))
        return (
            bool(self.metric_history)
            and self.metric_history[-1].get(counter_name, metrics[counter_name]) < metrics[counter_name]
        )

    def _poll_ledger(self) -> None:
        while True:
            time.sleep(_POLL_INTERVAL_S)
            self._stop_if_cancelled()
            update_job(self.study, self.id, **self.progress_fields, figures=json.dumps(self.metric_history))

    def _stop_if_cancelled(self) -> None:
        if self.job.state in {"cancelling", "cancelled"}:
            update_job(self.study, self.id, state="cancelled")
            os._exit(0)  # safe at any time, because artifacts appear only by an atomic rename


if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(10)  # the dashboard has priority
    # Limits the busy-waiting of torch's OpenMP threads, which is very slow when another process occupies a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    JobWorker(Study(Path(sys.argv[1])), int(sys.argv[2])).run(queued=len(sys.argv) > 3)
