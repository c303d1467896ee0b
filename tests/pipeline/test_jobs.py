import os
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.support import wait_until
from trajcal import InputError
from trajcal.pipeline.jobs import (
    cancel_job,
    dismiss_job,
    get_job_lock,
    list_jobs,
    list_queued_jobs,
    move_to_front,
    remove_queued_job,
    submit_job,
    try_start_job,
    update_job,
)
from trajcal.prediction.steps import RUN

LONG_RUN = ("train", {"model": "deepmove", "batch_size": 1, "device": "cpu"})


def get_job(study, job_id):
    return next(candidate for candidate in list_jobs(study) if candidate.id == job_id)


def wait_for_job(study, job_id):
    wait_until(lambda: not get_job(study, job_id).is_active)
    return get_job(study, job_id)


def test_failed_job_reports_its_error_and_the_queue_continues(study):
    failing = submit_job(study, "first", [("split", {"test_from": "2030-01-01"})], queued=True)
    succeeding = submit_job(study, "second", [("people", {}), ("train", {"model": "stay"})], queued=True)
    assert (wait_for_job(study, succeeding).state, get_job(study, succeeding).finished) == ("done", 2)
    assert wait_for_job(study, failing).state == "failed" and "--test-from" in get_job(study, failing).message
    assert RUN.get_current(study).summary["model"] == "stay"
    with pytest.raises(InputError, match="--model"):
        submit_job(study, "third", [("train", {"model": "oracle"})])


def test_running_and_queued_jobs_can_be_cancelled(study):
    running, queued = (submit_job(study, "run", [LONG_RUN], queued=True) for _ in range(2))
    assert wait_until(lambda: get_job(study, running).figures)[0]["valid_loss"] > 0
    assert get_job(study, queued).state == "waiting"
    for job in (queued, running):
        cancel_job(study, job)
        assert wait_for_job(study, job).state == "cancelled"
    assert study.get_selected("run") is None and list(study.path.glob("unfinished/run-*/.checkpoint"))


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the job's process through /proc")
def test_killed_job_is_detected_and_releases_the_study(study):
    job = submit_job(study, "run", [LONG_RUN])
    wait_until(lambda: get_job(study, job).stage == "Training")
    children = [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]
    (pid,) = (pid for pid in children if str(study.path) in Path(f"/proc/{pid}/cmdline").read_text())
    os.kill(int(pid), signal.SIGKILL)
    assert wait_for_job(study, job).state == "interrupted"
    assert wait_for_job(study, submit_job(study, "next", [("people", {})], queued=True)).state == "done"


def test_queued_jobs_start_in_queue_order(village, monkeypatch):
    monkeypatch.setattr("trajcal.pipeline.jobs.subprocess.Popen", Mock())
    first, second, third = (submit_job(village, "run", [("slots", {})], queued=True) for _ in range(3))
    move_to_front(village, third)
    cancel_job(village, first)
    assert [job.id for job in list_queued_jobs(village)] == [third, second] and get_job(village, first).was_removed
    with get_job_lock(village, second), get_job_lock(village, third):
        for job in (second, third):
            update_job(village, job, state="waiting")
        assert [try_start_job(village, job) for job in (second, third, second)] == [False, True, False]
        update_job(village, third, state="done")
        assert try_start_job(village, second)
        remove_queued_job(village, second)  # a click on a list that was rendered before the job started
        assert get_job(village, second).state == "running" and not list_queued_jobs(village)


def test_stopped_job_shows_its_settings_and_can_be_dismissed(village, monkeypatch, open_page):
    monkeypatch.setattr("trajcal.pipeline.jobs.subprocess", Mock())
    job = submit_job(village, "rnn", [("train", {"model": "rnn", "width": 12})])
    dismiss_job(village, job)
    assert get_job(village, job).is_active
    update_job(village, job, state="failed", message="Out of memory.")
    app = open_page("Runs", village)
    assert any("width 12" in caption.value for caption in app.caption)
    app.button(key=f"dismiss-{job}").click().run()
    assert not any(button.label == "Dismiss" for button in open_page("Runs", village).button)
