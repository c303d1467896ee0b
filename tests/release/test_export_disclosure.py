"""A study's exports do not disclose an individual user."""

import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import shapely

import trajcal
from tests.people.town import TIMEZONE, TOWERS, USERS, ZONES, make_town_records
from trajcal import InputError
from trajcal.release.exporting import MostlySuppressedWarning


def load_counts(study, table_name="population", **options):
    table = trajcal.table(study, table_name, **options)
    count_column = "people" if "people" in table else "trips"
    return table.set_index(list(table.columns[: table.columns.get_loc(count_column)]))[count_column]


@pytest.mark.parametrize("name", ["population", "flows", "commuting", "homes"])
def test_single_user_rows_and_totals_are_not_released(town, name):
    table = trajcal.table(town, name)
    assert set(table.select_dtypes("str").to_numpy().ravel()) == {"west", "centre"}
    assert "users" not in table and not [name for name in table if name.endswith(("_clipped", "_bound"))]
    assert table.attrs["released_share"] > 0.8
    pd.testing.assert_frame_equal(trajcal.table(town, name), table)


def test_differencing_districts_and_blocks_yields_noise(town):
    estimates = []
    for key in range(10):
        (town / "noise.key").write_bytes(bytes([key]))
        (town / "versions.json").unlink(missing_ok=True)
        by_block = load_counts(town).groupby("time").sum()
        estimates.append(load_counts(town, districts=1).iloc[3] - by_block.iloc[3])
    assert np.std(estimates) > 2  # the exact difference is 1


def test_reshaped_zone_gets_new_noise_with_the_same_users(town):
    before = load_counts(town)["west"]
    shapes = [shapely.box(11.0, 48.0, 11.09, 48.1), shapely.box(11.09, 48.0, 11.2, 48.1), ZONES.geometry[2]]
    trajcal.build_blocks(town, zones=ZONES.set_geometry(shapes, crs=4326), zone_id="name")
    trajcal.update(town)
    assert load_counts(town, individual=True)["west"].iloc[0] == 30
    assert (load_counts(town)["west"] - before).std() > 2


def test_erasure_changes_the_noise_of_all_rows(town):
    before = load_counts(town)
    trajcal.erase(town, "loner")
    assert (load_counts(town) - before)["west"].std() > 2  # the erased user was never in this block


def test_new_day_is_a_new_version_of_totals_only(town):
    hours = trajcal.table(town, "population")
    assert trajcal.table(town, "flows", by="period").attrs["version"] == 1
    trajcal.import_records(town, make_town_records(["2024-03-07"], [user for user in USERS if user[1] != "W"]))
    trajcal.update(town)
    assert set(trajcal.table(town, "population")["noise_sd"]) == set(hours["noise_sd"]) == {5.06}
    assert trajcal.table(town, "flows", by="period").attrs["version"] == 2


def test_mostly_suppressed_table_suggests_a_coarser_grouping(town, tmp_path):
    with pytest.warns(
        MostlySuppressedWarning,
        match=r"suppresses \d+% of population.* released by hour, in 2 districts \(--districts 2",
    ):
        assert trajcal.export(town, "population", tmp_path / "people.csv", min_users=36)["rows"] < 72
    with pytest.raises(InputError, match="only to flows"):
        trajcal.table(town, "population", purpose=True)


def test_fully_suppressed_export_fails_and_uses_no_version(town, tmp_path):
    with pytest.raises(InputError, match=r"suppresses all of population.*No file was written"):
        trajcal.export(town, "population", tmp_path / "people.csv", by="day", min_users=90)
    assert not (tmp_path / "people.csv").exists() and not trajcal.privacy(town)["releases"]
    assert trajcal.table(town, "population").attrs["version"] == 1


def test_undated_tables_take_the_whole_period(town):
    pd.testing.assert_frame_equal(trajcal.table(town, "commuting", by="period"), trajcal.table(town, "commuting"))


def test_homes_by_district(town):
    blocks, (district,) = (
        trajcal.table(town, "homes", individual=True, districts=n).to_dict("records") for n in (None, 1)
    )
    assert district["people"] == pytest.approx(51)
    assert district["daily_trips"] == pytest.approx(sum(block["daily_trips"] for block in blocks))


def test_expected_people_by_time_and_district(town):
    trajcal.predict(town, days=1)
    hourly = trajcal.table(town, "expected", individual=True)
    daily = trajcal.table(town, "expected", by="day", districts=1, individual=True)
    assert daily[["block_id", "day"]].to_numpy().tolist() == [["district-1", "2024-03-07"]]
    assert daily["people"].item() == pytest.approx(hourly.groupby("time")["people"].sum().mean())
    assert daily["people"].item() == pytest.approx(51, abs=0.5)
    assert (load_counts(town, "expected") - load_counts(town, "expected", individual=True))["centre"].std() > 2
    assert len(trajcal.table(town, "expected", by="weekday-hour", districts=1)) == 24


def test_noise_shares_hold_no_locations(town):
    table = trajcal.table(town, "noise-shares", individual=True)
    assert list(table) == ["user_id", "records", "noise_share"] and set(table["user_id"]) == {
        user for user, *_ in USERS
    }


def test_source_names_and_lines_of_erased_users_are_not_released(tmp_path):
    study, numbers = tmp_path / "study", ["491701234501", "491701234502"]
    for number in numbers:
        records = make_town_records(users=[(number, "W", "C"), (f"friend of {number}", "C", "C")]).astype({"time": str})
        records.loc[5, "time"] = "unreadable"
        records.to_csv(tmp_path / f"{number}.csv", index=False)
        trajcal.import_records(study, tmp_path / f"{number}.csv", towers=TOWERS, timezone=TIMEZONE)
    for name, intake_only in (("report.html", False), ("intake.html", True)):
        trajcal.report(study, tmp_path / name, intake_only=intake_only)
        assert "4917012345" not in (tmp_path / name).read_text(encoding="utf-8")
    assert trajcal.table(study, "rejects")["file"].tolist() == ["file 1", "file 2"]
    trajcal.erase(study, numbers[0])
    erased = trajcal.table(study, "rejects", individual=True).query("cause == 'erased user'")
    assert len(erased) == len(records) // 2 - 1 and erased.drop(columns="cause").isna().all(axis=None)


def test_pseudonyms_are_the_same_for_one_recipient_and_differ_between_two(town):
    def load_user_ids(table, recipient):
        return set(trajcal.table(town, table, individual=True, recipient=recipient)["user_id"])

    office_ids = load_user_ids("stays", "Transport office")
    assert len(office_ids) == 51 and office_ids == load_user_ids("users", " transport  OFFICE")
    assert office_ids.isdisjoint(load_user_ids("users", "University")) and office_ids.isdisjoint(
        user for user, *_ in USERS
    )
    assert [release["recipient"] for release in trajcal.privacy(town)["releases"]][::2] == [
        "University",
        "Transport office",
    ]


@pytest.fixture
def coordinates_study(tmp_path):
    """A study of records with coordinates. Only the user "loner" is ever at longitude 11.23456."""
    table = make_town_records(users=USERS[-3:])
    lon = table.pop("tower_id").map({"C": 11.15, "E": 11.23456})
    trajcal.import_records(tmp_path / "study", table.assign(lon=lon, lat=48.05), timezone=TIMEZONE)
    return tmp_path / "study"


def test_positions_from_records_require_the_individual_flag(coordinates_study, tmp_path):
    for name, extension in (("towers", "csv"), ("blocks", "gpkg"), ("adjacency", "csv")):
        with pytest.raises(InputError, match="where users were"):
            trajcal.export(coordinates_study, name, tmp_path / f"out.{extension}")
    assert 11.23456 in trajcal.table(coordinates_study, "towers", individual=True)["lon"].tolist()
    trajcal.build_blocks(coordinates_study, zones=ZONES, zone_id="name")
    blocks = trajcal.table(coordinates_study, "blocks").set_index("block_id")
    assert blocks.loc["east", "lon"] == pytest.approx(11.25, abs=0.001) and "towers" not in blocks


@pytest.mark.parametrize("blocks", [{"voronoi": True}, {"zones": ZONES, "zone_id": "name"}])
def test_erasure_deletes_the_users_positions(coordinates_study, blocks):
    trajcal.build_blocks(coordinates_study, **blocks)
    trajcal.erase(coordinates_study, "loner")
    assert trajcal.table(coordinates_study, "towers", individual=True)["lon"].tolist() == [11.15]
    for path in coordinates_study.rglob("*.parquet"):
        assert not np.isclose(pd.read_parquet(path).get("lon", []), 11.23456, atol=1e-5, rtol=0).any(), path


def test_population_geopackage_includes_zone_attributes(town, tmp_path):
    trajcal.export(town, "population", tmp_path / "people.gpkg")
    assert set(gpd.read_file(tmp_path / "people.gpkg").query("block_id == 'west'")["mayor"]) == {"W. Mayor"}
    trajcal.export(town, "population", tmp_path / "districts.geoparquet", districts=1)
    assert gpd.read_parquet(tmp_path / "districts.geoparquet").total_bounds == pytest.approx(
        [11, 48, 11.3, 48.1], abs=1e-4
    )
