"""Studies of every released format open without loss. Never regenerate a fixture: it represents existing studies."""

import json
import shutil

import pandas as pd
import pytest
from pydantic import TypeAdapter

import trajcal
from tests.support import ROOT, capture_crash_states, make_day_records
from trajcal.catalog import EXPORTS, STEPS
from trajcal.ingest.steps.reading import RecordReader, get_projection
from trajcal.pipeline.schema import validate_tables
from trajcal.study.manifest import FORMAT_VERSION

pytestmark = pytest.mark.filterwarnings("ignore::trajcal.base.errors.StaleResultWarning")
FIXTURES = ROOT / "tests/fixtures"
# By fixture: the format in which its data was first stored. "2-from-1" is fixture "1" after its migration to format 2.
ORIGINAL_FORMATS = {"1": "1", "2-from-1": "1", "2": "2"}
# For format 1, these exports are recomputed from the stored records or have different columns.
RECOMPUTED_EXPORTS = {
    "users",
    "stays",
    "slots",
    "swaps",
    "flows",
    "expected",
    "unknown-towers",
    "comparison",
    "leaderboard",
}


def unpack_study(version, directory):
    shutil.unpack_archive(FIXTURES / f"study-format-{version}.zip", directory)
    return trajcal.Study(directory)


def read_stored_records(study):
    return RecordReader.from_records(study.get_selected("records")).read_shard(0).to_table()


@pytest.mark.parametrize("version", ORIGINAL_FORMATS)
def test_study_of_each_released_format_opens_without_loss(version, tmp_path):
    study = unpack_study(version, tmp_path / "study")
    expected_exports = json.loads((FIXTURES / f"study-format-{ORIGINAL_FORMATS[version]}.json").read_text())
    assert expected_exports.keys() <= EXPORTS.keys()
    for name, expected in expected_exports.items():
        table = trajcal.table(study, name, individual=True)
        if ORIGINAL_FORMATS[version] == "1" and name in RECOMPUTED_EXPORTS:
            assert len(table), name
        elif name == "rejects":  # the first row was an erased user's, whose file and line are no longer given
            assert (len(table), *table["cause"].tail(1)) == (expected["rows"], expected["first"][0][2])
        elif name == "expected" and version == "2":  # without the internal block index, which came second
            time, _, people, _ = expected["first"][0]
            assert (len(table), str(table["time"][0]), table["people"][0]) == (expected["rows"], time, float(people))
        else:
            if name == "expected":  # the fixture has the block's undocumented index in place of `block_id`
                block_ids = pd.Index(trajcal.table(study, "blocks", individual=True)["block_id"])
                table = table.assign(block=block_ids.get_indexer(table["block_id"]))[
                    ["time", "block", "people", "users"]
                ]
            first_row = table.iloc[:1, : len(expected["first"][0])].astype(str).fillna("nan").to_numpy().tolist()
            assert {"rows": len(table), "first": first_row} == expected, name
    assert trajcal.check(study)["sound"]
    assert "Next-place prediction" in trajcal.report(study, tmp_path / "report.html")["sections"]
    trajcal.import_records(study, pd.DataFrame({"user": ["new"], "time": "2024-03-08 08:00", "tower": "T0001"}))
    assert trajcal.predict(study).summary["users"] == expected_exports["scores"]["rows"] + 1


def test_every_fixture_is_tested():
    assert {path.stem.removeprefix("study-format-") for path in FIXTURES.glob("study-format-*.zip")} == {
        *ORIGINAL_FORMATS
    }


@pytest.mark.parametrize("version", ORIGINAL_FORMATS)
def test_migrated_inputs_match_their_declarations(version, tmp_path):
    study = unpack_study(version, tmp_path)
    assert {artifact.kind for artifact in study.list_artifacts("*")} <= STEPS.keys()
    for kind in ("source", "towerfile", "towers", "records", "outline", "cellmap", "countfile", "counts"):
        (artifact, *_) = study.list_artifacts(kind)
        TypeAdapter(STEPS[kind].summary).validate_python(artifact.summary, extra="forbid")
        assert validate_tables(artifact.directory, STEPS[kind].tables) == [], kind


@pytest.mark.parametrize("version", ["1", "2-from-1"])
def test_migrated_run_and_forecast_give_the_results_of_the_earlier_release(version, tmp_path):
    study = unpack_study(version, tmp_path)
    expected = json.loads((FIXTURES / "study-format-2-from-1.json").read_text())
    assert study.get_selected("next").read_table("expected").to_pydict() == expected["expected"]
    assert study.get_selected("records").read_table("unknown")["cell_key"].to_pylist() == expected["unknown_keys"]
    forecast = trajcal.predict(study, run=study.get_selected("run").id)
    probabilities = forecast.read_table("next")["probability"].to_pylist()
    assert probabilities == pytest.approx(expected["probabilities"], abs=1e-4)


def test_migrated_counts_can_be_reinterpreted_and_removed(tmp_path):
    study = unpack_study("2-from-1", tmp_path)
    old_counts = study.get_selected("counts")
    values = old_counts.read_frame("values")
    trajcal.change_timezone(study, "Asia/Tokyo")
    assert study.get_selected("counts").summary["first"] == "2024-03-04T00:00:00+09:00"
    pd.testing.assert_frame_equal(study.get_selected("counts").read_frame("values"), values)
    trajcal.remove(study, "earlier counts")
    assert [row["source"] for row in trajcal.sources(study)["sources"]] == ["r.csv", "earlier tower tables"]


def test_migration_neither_stops_at_damage_nor_hides_it(tmp_path):
    study = unpack_study("2-from-1", tmp_path)
    for pattern in ("records-*/unknown.parquet", "source-*/keys.parquet"):
        path = next(tmp_path.glob(f"artifacts/{pattern}"))
        path.write_bytes(path.read_bytes()[::-1])
    assert study.manifest["format"] == FORMAT_VERSION
    assert [issue["files"] for issue in trajcal.check(study)["problems"]] == [["unknown.parquet"], ["keys.parquet"]]


def test_migration_preserves_ids_settings_erasures_and_positions(tmp_path):
    study = unpack_study(1, tmp_path)
    old_manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert study.manifest["format"] == FORMAT_VERSION
    assert not study.has_artifact(old_manifest["selected"].pop("flows"))
    assert old_manifest["selected"].items() <= study.manifest["selected"].items()
    assert study.manifest["erased"]["hashes"] == old_manifest["erased"]["hashes"]
    assert study.manifest["settings"]["blocks"] == {"count": 8}
    assert len(read_stored_records(study)) == 2_536
    days = sorted(path.stem for path in tmp_path.glob("artifacts/source-*/records/**/*.parquet"))
    assert days == ["2024-03-04", "2024-03-05", "2024-03-06", "2024-03-07"]
    sites = study.get_selected("towers").read_frame("sites")
    x, y = get_projection(study.get_selected("towers")).to_meters(sites["lon"], sites["lat"])
    assert abs(x - sites["x"]).max() < 0.001 and abs(y - sites["y"]).max() < 0.001


def test_migration_resumes_after_a_kill_at_any_point(tmp_path, monkeypatch):
    study = unpack_study(1, tmp_path / "study")
    copies = capture_crash_states(study.path, lambda: study.manifest, monkeypatch)
    expected_metadata = {artifact.id: artifact.metadata for artifact in study.list_artifacts("*")}
    assert len(copies) > 40
    for copy in map(trajcal.Study, copies):
        assert copy.manifest == study.manifest
        assert {artifact.id: artifact.metadata for artifact in copy.list_artifacts("*")} == expected_metadata
        assert read_stored_records(copy).equals(read_stored_records(study))
        assert trajcal.check(copy)["sound"]


def test_new_users_and_days_do_not_modify_stored_records(village, monkeypatch):
    before = {path: path.read_bytes() for path in village.path.glob("artifacts/source-*/records/*/*.parquet")}
    new_users = [f"user{number}" for number in range(2_100)]
    records = trajcal.import_records(village, make_day_records("2024-03-06", new_users))
    assert records.shard_bounds == [0, 2_048, 2_103]
    assert len(before) == 2 and all(path.read_bytes() == content for path, content in before.items())
    new_files = set(village.path.glob("artifacts/source-*/records/*/*.parquet")) - before.keys()
    assert {f"{path.parent.name}/{path.stem}" for path in new_files} == {"00000/2024-03-06", "00001/2024-03-06"}
