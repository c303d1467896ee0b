"""Behaviour derived from a step's declaration: staleness, retained settings, schema validation and status."""

import json
from dataclasses import replace

import geopandas as gpd
import pandas as pd
import pyarrow.parquet as pq
import pytest
from typing_extensions import TypedDict

import trajcal
from tests.support import TIMEZONE, TOWERS, hash_directory, make_day_records, run_cli
from trajcal import StaleResultWarning
from trajcal.cleaning.steps import CLEAN
from trajcal.ingest.steps import RECORDS
from trajcal.pipeline.schema import Table
from trajcal.pipeline.step import EXPORTS, STEPS, Step


def get_states(study):
    return {row["result"]: (row["state"], row["cause"]) for row in trajcal.status(study)["results"]}


def test_the_status_names_the_earliest_cause_and_runs_nothing(village):
    trajcal.slots(village)
    assert get_states(village)["slots"] == ("current", None)
    trajcal.clean(village, method="none")
    assert get_states(village)["slots"] == ("stale", "the cleaned records changed")
    trajcal.import_records(village, make_day_records("2024-03-06"))
    before = hash_directory(village.path)
    actual = get_states(village)
    assert actual["records"] == ("current", None)
    assert actual["clean"] == actual["slots"] == ("stale", "the records changed")
    assert actual["run"] == ("missing", None)
    assert hash_directory(village.path) == before


def test_stale_export_warns_and_runs_no_step(village, tmp_path):
    trajcal.train(village, model="stay")
    trajcal.import_records(village, make_day_records("2024-03-06"))
    artifacts = village.list_artifacts("*")
    for name in ("records", "predictions"):
        with pytest.warns(StaleResultWarning, match="the records changed"):
            assert trajcal.table(village, name, individual=True).attrs["stale"] == "the records changed"
    process = run_cli("export", village.path, "predictions", tmp_path / "p.parquet", "--individual")
    assert "is stale: the records changed" in process.stderr
    assert json.loads(pq.read_schema(tmp_path / "p.parquet").metadata[b"trajcal"])["stale"] == "the records changed"
    assert village.list_artifacts("*") == artifacts


def test_settings_persist_after_an_erasure(village):
    trajcal.clean(village, method="rules", stable_minutes=45)
    trajcal.erase(village, "bo")
    assert CLEAN.get_or_build(village).settings["stable_minutes"] == 45


def test_a_new_revision_makes_results_stale(village, monkeypatch):
    monkeypatch.setitem(STEPS, "clean", CLEAN)  # Restores the real declaration afterwards.
    for name in CLEAN.exports:
        monkeypatch.setitem(EXPORTS, name, EXPORTS[name])
    newer = replace(CLEAN, revision=CLEAN.revision + 1)
    assert newer.get_selected(village) and not newer.get_current(village)
    assert get_states(village)["clean"] == ("stale", "an earlier release of trajcal made the cleaned records")
    assert replace(newer, readable_from=newer.revision).get_selected(village) is None


class ExampleSummary(TypedDict):
    rows: int


@pytest.fixture
def build_example(village, monkeypatch):
    monkeypatch.setitem(STEPS, "example", None)
    tables = {"days": Table({"day": "int32"})}
    step = Step(kind="example", title="example", summary=ExampleSummary, inputs=(RECORDS,), tables=tables)

    def build_artifact(name, columns, summary, role="records"):
        def write_tables(directory):
            pd.DataFrame(columns).to_parquet(directory / f"{name}.parquet")
            return summary

        with village.open_draft() as draft:
            return step.build_artifact(draft, write_tables, parents={role: draft.get_selected(role)})

    return build_artifact


def test_stored_tables_have_their_declared_types(build_example):
    assert str(build_example("days", {"day": [1.0]}, {"rows": 1}).read_table("days")["day"].type) == "int32"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("hours", {"day": [1]}, {"rows": 1}), "days is missing; hours is not declared"),
        (("days", {"date": [1]}, {"rows": 1}), "date is not declared; in days, day is missing"),
        (("days", {"day": [1.5]}, {"rows": 1}), "truncated"),
        (("days", {"day": [1]}, {"count": 1}), "rows"),
        (("days", {"day": [1]}, {"rows": 1}, "clean"), "does not declare clean"),
    ],
)
def test_artifact_that_violates_its_declaration_is_not_stored(build_example, village, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build_example(*arguments)
    assert not village.list_artifacts("example")


@pytest.mark.parametrize("source", ["roads", "voronoi"])
def test_new_towers_preserve_blocks_and_the_trained_model(source, city, tmp_path):
    towers = pd.read_csv(city / "towers.csv")
    records = pd.read_csv(city / "records.csv.gz", nrows=9_000)
    initial_records = records[:6_000]
    initial_towers = towers[towers["tower_id"].isin(initial_records["tower_id"][::40])]
    trajcal.import_records(
        tmp_path,
        initial_records[initial_records["tower_id"].isin(initial_towers["tower_id"])],
        towers=initial_towers,
        timezone=TIMEZONE,
    )
    trajcal.build_blocks(tmp_path, **({"roads": city / "roads.geojson"} if source == "roads" else {"voronoi": True}))
    trajcal.clean(tmp_path, method="none")
    trajcal.train(tmp_path, model="markov")
    before = trajcal.table(tmp_path, "blocks").query("~outer")
    trajcal.import_records(tmp_path, records[6_000:], towers=towers)
    after = trajcal.table(tmp_path, "blocks").query("~outer")
    assert after["towers"].sum() > before["towers"].sum()
    assert after["block_id"].tolist() == before["block_id"].tolist()
    assert gpd.GeoSeries(after.geometry).geom_equals_exact(before.geometry, 1e-7).all()
    assert trajcal.predict(tmp_path).summary["users"] == records["user_id"].nunique()


def test_each_site_is_a_block_until_blocks_are_built(village):
    assert trajcal.table(village, "towers")["block_id"].tolist() == ["A", "B", "C"]
    extended_towers = pd.concat([TOWERS, pd.DataFrame({"tower_id": ["D"], "lon": 120.13, "lat": 30.21})])
    trajcal.import_records(village, make_day_records("2024-03-06"), towers=extended_towers)
    assert sorted(trajcal.table(village, "towers")["block_id"]) == ["A", "B", "C", "D"]
