"""Concurrent commands, threads and analysts on one study."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import trajcal
from tests.support import TIMEZONE, TOWERS, hash_directory, make_day_records
from trajcal import InputError, StudyError
from trajcal.base import progress
from trajcal.cleaning.steps import CLEAN


@contextmanager
def pause_at_stage(stage, function):
    """Run `function` in a thread that blocks at a progress `stage` until the enclosed block ends."""
    arrived, released = threading.Event(), threading.Event()

    def block_at_stage(current_stage, fraction, metrics):
        if current_stage == stage:
            arrived.set()
            assert released.wait(120)

    def run_with_callback():
        with progress.use_callback(block_at_stage):
            return function()

    with ThreadPoolExecutor() as pool:
        future = pool.submit(run_with_callback)
        future.add_done_callback(lambda _: arrived.set())
        arrived.wait(120)
        assert not future.done(), future.result()
        try:
            yield future
        finally:
            released.set()


def test_running_step_blocks_neither_readers_nor_other_steps(village):
    with pause_at_stage("Cleaning", lambda: trajcal.clean(village, method="none")) as cleaning:
        assert CLEAN.get_current(village).settings["method"] == "rules"
        assert len(trajcal.table(village, "records", individual=True)) == 144
        split = trajcal.split(village)
    assert village.get_selected("split") == split
    assert village.get_selected("clean") == cleaning.result()


def test_explicit_selection_overrides_a_concurrent_implicit_one(village):
    trajcal.import_records(village, make_day_records("2024-03-06"))
    with pause_at_stage("Cleaning", lambda: trajcal.slots(village)):
        requested = trajcal.clean(village, method="none")
    assert village.get_selected("clean") == requested


def test_concurrent_imports_are_both_committed(village):
    with ThreadPoolExecutor() as pool:
        for date in ("2024-03-06", "2024-03-07"):
            pool.submit(trajcal.import_records, village, make_day_records(date))
    assert village.get_selected("records").summary["accepted"] == 4 * 72


@pytest.mark.parametrize("attempt", range(4))
def test_failing_first_import_does_not_roll_back_a_concurrent_one(tmp_path, attempt):
    valid_records = make_day_records("2024-03-04")
    files = [valid_records, valid_records.assign(tower_id="unknown")][:: 1 if attempt % 2 else -1]
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(trajcal.import_records, tmp_path / "new", file, towers=TOWERS, timezone=TIMEZONE)
            for file in files
        ]
    assert sorted(type(future.exception()).__name__ for future in futures) == ["InputError", "NoneType"]
    assert trajcal.Study(tmp_path / "new").get_selected("records").summary["accepted"] == 72
    assert trajcal.check(tmp_path / "new")["sound"]


def test_prune_waits_for_running_steps(village):
    is_waiting = threading.Event()

    def run_prune():
        with progress.use_callback(lambda stage, fraction, metrics: is_waiting.set()):
            return trajcal.prune(village)

    with (
        ThreadPoolExecutor() as pool,
        pause_at_stage("Cleaning", lambda: trajcal.clean(village, method="none")) as cleaning,
    ):
        pruning = pool.submit(run_prune)
        assert is_waiting.wait(60) and not pruning.done()
    assert pruning.result()["results_deleted"] > 0
    assert village.list_artifacts("clean") == [cleaning.result()]


def test_trial_draft_does_not_change_the_manifest(village):
    before = village.manifest
    with village.open_trial() as draft:
        cleaned = trajcal.clean(draft, method="none")
        assert draft.get_selected("clean") == cleaned
    assert village.manifest == before


def test_invalid_input_leaves_the_study_unchanged(village):
    before = hash_directory(village.path)
    with pytest.raises(InputError):
        trajcal.import_records(village, make_day_records("2024-03-06").assign(tower_id="unknown"))
    assert hash_directory(village.path) == before


@pytest.mark.parametrize("name", ["prune", "status", "check", "update", "clean", "compare", "train", "forecast"])
def test_only_an_import_creates_a_study(tmp_path, name):
    with pytest.raises(StudyError, match="no study"):
        getattr(trajcal, name)(tmp_path / "typo")
    assert not list(tmp_path.iterdir())
