"""Damaged files are reported, and following the reported advice loses no data."""

import json
import os
import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest

import trajcal
from tests.support import ROOT, hash_directory, run_cli
from trajcal import StudyError


def read_records(study):
    return trajcal.table(study, "records", individual=True)


def invert_byte(path):
    content = bytearray(path.read_bytes())
    offset = 40
    if path.suffix == ".parquet":
        column = pq.read_metadata(path).row_group(0).column(0)
        offset = (column.dictionary_page_offset or column.data_page_offset) + column.total_compressed_size - 1
    content[offset] ^= 0xFF
    path.write_bytes(content)


CORRUPTIONS = {"truncated": lambda path: os.truncate(path, 100), "flipped": invert_byte, "deleted": os.remove}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    ("role", "file"), [("clean", "records/00000.parquet"), ("records", "users.parquet"), ("clean", "artifact.json")]
)
def test_damaged_derived_file_is_reported_and_rebuilt(village, role, file, corruption):
    expected = read_records(village)
    artifact = village.get_selected(role)
    CORRUPTIONS[corruption](artifact.directory / file)
    assert [(issue["damaged"], issue["files"]) for issue in trajcal.check(village)["problems"]] == [
        (artifact.id, [file])
    ]
    assert trajcal.check(village, repair=True)["sound"]
    assert village.get_selected(role) == artifact
    pd.testing.assert_frame_equal(read_records(village), expected)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_reading_a_damaged_file_raises_with_repair_advice(village, corruption):
    CORRUPTIONS[corruption](village.get_selected("clean").get_path("records/00000.parquet"))
    with pytest.raises(StudyError, match=r"Delete nothing.*trajcal check"):
        read_records(village)


def test_deleted_artifact_is_rebuilt_with_its_settings(village):
    cleaned = village.get_selected("clean")
    shutil.rmtree(cleaned.directory)
    assert not trajcal.check(village)["sound"]
    assert trajcal.check(village, repair=True)["sound"]
    assert village.get_selected("clean") == cleaned


def test_reimporting_a_damaged_day_preserves_the_other_days(village):
    expected = read_records(village)
    invert_byte(next(village.path.glob("artifacts/source-*/records/00000/2024-03-04.parquet")))
    (issue,) = trajcal.check(village, repair=True)["problems"]
    assert "Import 2024-03-04.csv again" in issue["advice"]
    trajcal.import_records(village, village.path.parent / "2024-03-04.csv")
    trajcal.update(village)
    pd.testing.assert_frame_equal(read_records(village), expected)


@pytest.mark.parametrize("deleted_files", [["manifest.json"], ["manifest.json", "manifest.backup.json"]])
def test_missing_manifest_blocks_prune_and_is_rebuilt(village, deleted_files):
    manifest = village.manifest
    for name in deleted_files:
        (village.path / name).unlink()
    before = hash_directory(village.path)
    for command in (trajcal.prune, lambda study: trajcal.import_records(study, study.path.parent / "2024-03-04.csv")):
        with pytest.raises(StudyError, match="trajcal check STUDY --repair"):
            command(village)
    assert hash_directory(village.path) == before
    assert trajcal.check(village, repair=True)["sound"]
    assert village.timezone == manifest["timezone"]
    assert all(village.manifest["selected"][role] == manifest["selected"][role] for role in ("records", "clean"))
    trajcal.prune(village)
    assert len(read_records(village)) == 144


def test_a_format_1_study_without_its_manifest_is_rebuilt(tmp_path):
    shutil.unpack_archive(ROOT / "tests/fixtures/study-format-1.zip", tmp_path)
    selected = json.loads((tmp_path / "manifest.json").read_text())["selected"]
    (tmp_path / "manifest.json").unlink()
    assert "erased users is lost" in trajcal.check(tmp_path, repair=True)["repaired"][0]
    study = trajcal.Study(tmp_path)
    assert study.timezone == "Asia/Shanghai"
    assert all(
        study.get_selected(role).id == selected[role] for role in ("records", "blocks", "run", "round", "counts")
    )


def test_check_command_fails_until_damage_is_repaired(village):
    (village.path / "manifest.json").write_text('{"form')
    process = run_cli("check", village.path)
    assert process.returncode == 1 and "manifest.json is damaged" in process.stdout
    assert run_cli("check", village.path, "--repair").returncode == 0


def test_manually_edited_timezone_is_rejected(village):
    (village.path / "manifest.json").write_text(json.dumps(village.manifest | {"timezone": "Europe/Rome"}))
    for command in (trajcal.clean, trajcal.split, trajcal.status, read_records):
        with pytest.raises(StudyError, match=r"Restore Asia/Shanghai in manifest\.json"):
            command(village)
