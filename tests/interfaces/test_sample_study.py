"""The archive of the sample study, and its unpacking."""

import json
import re
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import trajcal
from trajcal.base.directories import get_sample_directory
from trajcal.catalog import STEPS
from trajcal.cli.sample_builder import BUILD_HEADER, describe_build
from trajcal.release.sample import SAMPLE_ARCHIVE_NAME, is_untouched_sample, unpack_sample
from trajcal.study.manifest import FORMAT_VERSION, read_manifest
from trajcal.study.secrets import get_secret_key

ARCHIVE_PATH = get_sample_directory() / SAMPLE_ARCHIVE_NAME
STALE_MESSAGE = "The sample study is stale. Run `make sample`."


@pytest.fixture
def sample(tmp_path):
    study = trajcal.Study(tmp_path / "sample")
    unpack_sample(study)
    return study


def test_archive_is_current(sample):
    with tarfile.open(ARCHIVE_PATH) as archive:
        assert json.loads(archive.pax_headers[BUILD_HEADER]) == describe_build(), STALE_MESSAGE
    assert read_manifest(sample.path)["format"] == FORMAT_VERSION, STALE_MESSAGE
    for artifact in sample.list_artifacts("*"):
        step = STEPS[artifact.kind]
        assert artifact.revision == step.revision, STALE_MESSAGE
        assert all(artifact.has_table(name) for name, table in step.tables.items() if not table.optional), STALE_MESSAGE
        assert step.summary.__required_keys__ <= artifact.summary.keys(), STALE_MESSAGE
    assert not [row for row in trajcal.status(sample)["results"] if row["state"] == "stale"], STALE_MESSAGE
    assert trajcal.check(sample)["sound"]


def test_archive_is_small_and_holds_no_key_or_local_path():
    assert ARCHIVE_PATH.stat().st_size < 8e6
    with tarfile.open(ARCHIVE_PATH, "r|xz") as archive:
        for member in archive:
            assert member.name.startswith(("artifacts/", "manifest")) and not member.uname
            if member.name.endswith(".json"):
                assert not re.search(rb'"(/\w|\w:\\)', archive.extractfile(member).read()), member.name


def test_each_copy_has_its_own_keys_and_private_directory(sample, tmp_path):
    second_sample = trajcal.Study(tmp_path / "second")
    unpack_sample(second_sample)
    for name in ("noise", "pseudonyms"):
        assert get_secret_key(sample, name) != get_secret_key(second_sample, name)
    assert sample.path.stat().st_mode & 0o077 == 0
    assert is_untouched_sample(sample)


def test_sample_of_an_earlier_release_stays_open_to_guests(sample):
    (record_path,) = sample.path.glob("artifacts/source-*/artifact.json")
    record = json.loads(record_path.read_text())
    record["settings"]["sha256"] = "a701720b6db921ab7a398d7d761199ef53a2c358df111352e63b7d3024f6864d"  # of 0.2.1
    record_path.write_text(json.dumps(record))
    assert is_untouched_sample(sample)


def test_concurrent_unpacking_leaves_one_study(tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(unpack_sample, [trajcal.Study(tmp_path / "sample")] * 3))
    assert [path.name for path in tmp_path.iterdir()] == ["sample"]


def test_existing_study_is_not_overwritten(village):
    manifest = village.manifest
    unpack_sample(village)
    assert village.manifest == manifest and not is_untouched_sample(village)


def test_truncated_archive_is_reported_and_leaves_no_study(tmp_path, monkeypatch):
    (tmp_path / SAMPLE_ARCHIVE_NAME).write_bytes(ARCHIVE_PATH.read_bytes()[:100_000])
    monkeypatch.setattr("trajcal.release.sample.get_sample_directory", lambda: tmp_path)
    with pytest.raises(trajcal.StudyError, match="missing or damaged"):
        unpack_sample(trajcal.Study(tmp_path / "studies" / "sample"))
    assert not list((tmp_path / "studies").iterdir())


def test_commands_rebuild_the_sample(sample):
    user_count = sample.get_selected("records").summary["users"]
    blocks = trajcal.build_blocks(sample, count=60)
    trajcal.erase(sample, "sim0000193")
    trajcal.update(sample, only="people")
    assert sample.get_selected("people").load_parent("blocks").summary["blocks"] == blocks.summary["blocks"]
    assert sample.get_selected("records").summary["users"] == user_count - 1
