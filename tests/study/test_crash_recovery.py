"""Killed processes, full disks and non-study directories give clear errors and lose no committed data."""

import errno
import json
import os
import random
import shutil
import stat

import pandas as pd
import pytest

import trajcal
from tests.support import TIMEZONE, TINY_NETWORK_OPTIONS, capture_crash_states, hash_directory, make_day_records
from trajcal import StudyError
from trajcal.base import progress
from trajcal.release.retention import apply_pending_deletions
from trajcal.study.secrets import get_secret_key

_KILL_POINT_COUNT = 6  # Number of kill points sampled for each slow step.


class SimulatedKill(BaseException):
    pass


def read_tables(study, names):
    return [trajcal.table(study, name, individual=True) for name in names]


def list_artifact_ids(study):
    return sorted(artifact.id for artifact in study.list_artifacts("*"))


STEPS = {
    "blocks": (
        lambda study, city: trajcal.build_blocks(
            study, roads=city / "roads.geojson", water=city / "water.geojson", count=9
        ),
        ["towers"],
    ),
    "clean": (
        lambda study, city: (trajcal.clean(study, method="rules"), trajcal.slots(study), trajcal.count_people(study)),
        ["records", "slots", "flows"],
    ),
    "score": (lambda study, city: trajcal.score(study, steps=3, device="cpu"), ["scores"]),
    "select": (
        lambda study, city: (trajcal.select(study), trajcal.create_round(study, groups="selection", size=2)),
        ["selection"],
    ),
    "train": (
        lambda study, city: (
            trajcal.train(study, model="rnn", rounds=2, **TINY_NETWORK_OPTIONS),
            trajcal.predict(study),
        ),
        ["predictions", "next"],
    ),
    "traffic": (
        lambda study, city: (trajcal.count_records(study), trajcal.forecast(study, rules_text="Class(c,t,+k)")),
        ["forecasts"],
    ),
    "erase": (lambda study, city: trajcal.erase(study, "sim0000003"), ["records"]),
}


@pytest.mark.parametrize("name", STEPS)
def test_step_recovers_from_a_kill_at_any_stage(name, prepared, city, tmp_path, monkeypatch):
    step, table_names = STEPS[name]
    study = shutil.copytree(prepared.path, tmp_path / "study")
    get_secret_key(trajcal.Study(study), "noise")  # Created now, so that all copies add the same noise.
    saved = read_tables(prepared, ["records"])[0]
    copies = capture_crash_states(study, lambda: step(study, city), monkeypatch)
    trajcal.update(study)
    expected = read_tables(study, table_names)
    assert len(copies) >= 3
    for copy in random.Random(name).sample(copies, min(len(copies), _KILL_POINT_COUNT)):
        if name != "erase":
            assert len(trajcal.Study(copy).get_selected("clean").read_table("records")) == len(saved)
        step(copy, city)
        trajcal.update(copy)
        for actual_table, expected_table in zip(read_tables(copy, table_names), expected, strict=True):
            pd.testing.assert_frame_equal(actual_table, expected_table)


def test_import_and_clean_recover_from_a_kill_at_every_point(village, monkeypatch):
    """A kill during finalisation must neither halve an artifact's counts nor leave it unreadable."""
    monkeypatch.setattr("trajcal.study.shards.USERS_PER_SHARD", 2)
    file = village.path.parent / "third.csv"
    make_day_records("2024-03-06", ["ann", "di"]).to_csv(file, index=False)
    saved = read_tables(village, ["records"])[0]

    def import_and_clean(study):
        return trajcal.import_records(study, file).summary["accepted"], trajcal.clean(study, method="rules").summary

    copies = capture_crash_states(village.path, lambda: import_and_clean(village), monkeypatch)
    expected = import_and_clean(village)
    assert expected[0] == len(saved) + 48 and len(copies) > 30
    for copy in map(trajcal.Study, copies):
        assert copy.get_selected("records").summary["accepted"] in (len(saved), expected[0])
        assert import_and_clean(copy) == expected


def test_killed_removal_is_atomic(village, monkeypatch):
    copies = capture_crash_states(village.path, lambda: trajcal.remove(village, "2024-03-04.csv"), monkeypatch)
    assert len(copies) > 10
    for copy in map(trajcal.Study, copies):
        if copy.get_selected("records").summary["days"] == 2:
            trajcal.remove(copy, "2024-03-04.csv")
        trajcal.status(copy)
        assert [source.id for source in copy.list_artifacts("source")] == [village.list_artifacts("source")[0].id]
        assert copy.manifest == village.manifest
        assert not list(copy.path.glob("unfinished/deleted-*"))


DELETIONS = {
    "remove": lambda study: trajcal.remove(study, "2024-03-04.csv"),
    "erase": lambda study: trajcal.erase(study, "bo"),
    "retain": lambda study: trajcal.retain(study, before="2024-03-05"),
}


@pytest.mark.parametrize("study_format", ["current", "2"])
@pytest.mark.parametrize("name", DELETIONS)
def test_opening_a_page_completes_a_killed_deletion(name, study_format, village, monkeypatch):
    copies = capture_crash_states(village.path, lambda: DELETIONS[name](village), monkeypatch)
    interrupted = [copy for copy in copies if "pending_deletions" in (copy / "manifest.json").read_text()]
    for path in (interrupted[0], interrupted[-1]):
        if study_format == "2":  # It had one manifest key for artifacts, and another for records.
            manifest = json.loads((path / "manifest.json").read_text())
            (deletion,) = manifest.pop("pending_deletions")
            manifest |= (
                {"dropping": deletion["records"]} if "records" in deletion else {"deleting": deletion["artifacts"]}
            )
            (path / "manifest.json").write_text(json.dumps(manifest | {"format": 2}))
        study = trajcal.Study(path)
        apply_pending_deletions(study)
        assert study.manifest == village.manifest
        assert list_artifact_ids(study) == list_artifact_ids(village)


def test_a_killed_change_of_time_zone_shifts_the_records_once(village, monkeypatch):
    copies = capture_crash_states(village.path, lambda: trajcal.change_timezone(village, "Europe/Rome"), monkeypatch)
    expected = village.get_selected("records").read_frame("hours")
    for copy in map(trajcal.Study, random.Random(0).sample(copies, 6) + copies[-2:]):
        trajcal.change_timezone(copy, "Europe/Rome")
        pd.testing.assert_frame_equal(copy.get_selected("records").read_frame("hours"), expected)


def test_export_creates_no_temporary_file_in_the_output_directory(village, tmp_path, monkeypatch):
    (output_directory := tmp_path / "exported").mkdir()
    observed_paths = []
    with progress.use_callback(lambda stage, fraction, metrics: observed_paths.extend(output_directory.iterdir())):
        monkeypatch.setattr(os, "fsync", lambda descriptor: observed_paths.extend(output_directory.iterdir()))
        trajcal.export(village, "records", output_directory / "records.csv", individual=True)
    assert {path.name for path in observed_paths} <= {"records.csv"}
    assert stat.S_IMODE((output_directory / "records.csv").stat().st_mode) == 0o600


def test_an_interrupted_step_resumes_from_its_finished_shards(city, tmp_path, monkeypatch):
    monkeypatch.setattr("trajcal.study.shards.USERS_PER_SHARD", 16)
    trajcal.import_records(tmp_path, city / "records.csv.gz", towers=city / "towers.csv", timezone=TIMEZONE)

    def raise_at_midpoint(stage, fraction, metrics):
        if fraction > 0.5:
            raise SimulatedKill

    with pytest.raises(SimulatedKill), progress.use_callback(raise_at_midpoint):
        trajcal.clean(tmp_path, method="rules")
    assert trajcal.Study(tmp_path).get_selected("clean") is None
    first_shard_stat = next(tmp_path.glob("unfinished/clean-*/records/00000.parquet")).stat()
    cleaned = trajcal.clean(tmp_path, method="rules")
    assert cleaned.get_path("records/00000.parquet").stat().st_ino == first_shard_stat.st_ino
    assert len(cleaned.read_table("records")) == cleaned.load_parent("records").summary["accepted"]


def test_full_disk_raises_and_preserves_the_study(study, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = hash_directory(study.path)
    with monkeypatch.context() as patch, pytest.raises(StudyError, match="disk is full"):
        patch.setattr(os, "fsync", raise_disk_full)
        trajcal.clean(study, method="rules")
    assert before.items() <= hash_directory(study.path).items()
    assert trajcal.clean(study, method="rules").summary["records"] > 0


@pytest.mark.parametrize(("manifest", "message"), [('{"format": 99}', "newer trajcal"), ('{"form', "damaged")])
def test_newer_or_damaged_study_is_not_modified(study, manifest, message):
    (study.path / "manifest.json").write_text(manifest)
    before = hash_directory(study.path)
    with pytest.raises(StudyError, match=message):
        trajcal.clean(study)
    assert hash_directory(study.path) == before


def test_a_manifest_cannot_point_outside_its_study(study):
    manifest = study.manifest
    manifest["selected"]["records"] = "../.."
    (study.path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(StudyError, match="no result"):
        study.get_selected("records")


def test_study_is_private_and_not_created_in_a_non_empty_directory(prepared, write, tmp_path):
    assert stat.S_IMODE(prepared.path.stat().st_mode) == 0o700
    write("notes.txt", "unrelated")
    with pytest.raises(StudyError, match="not a study"):
        trajcal.build_blocks(tmp_path, voronoi=True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
