import json

import geopandas as gpd
import pandas as pd
import pytest

import trajcal
from tests.support import TIMEZONE
from trajcal import InputError
from trajcal.catalog import EXPORTS

INDIVIDUAL_TABLES = [name for name, (_, export) in EXPORTS.items() if export.individual]


def test_every_table_exports_and_only_flagged_ones_hold_ids(study, city, tmp_path):
    trajcal.create_round(study, size=1)
    trajcal.review_desk(study, "one").rate(0, 1)
    trajcal.train(study, model="stay", strict=True)
    trajcal.predict(study)
    trajcal.count_records(study)
    trajcal.predictability(study)
    trajcal.forecast_next_hours(study, hours=1)
    trajcal.forecast(study, rules_text="Class(c,t,+k)")
    (study.path / "exports.log").unlink(missing_ok=True)
    for name in EXPORTS:
        if name in INDIVIDUAL_TABLES:
            with pytest.raises(InputError, match="individual=True"):
                trajcal.export(study, name, tmp_path / f"{name}.csv")
            assert not (tmp_path / f"{name}.csv").exists()
        rows = trajcal.export(study, name, tmp_path / f"{name}.csv", individual=True)["rows"]
        assert len(pd.read_csv(tmp_path / f"{name}.csv")) == rows
        assert ("sim0000" in (tmp_path / f"{name}.csv").read_text()) == (name in INDIVIDUAL_TABLES)
    log = (study.path / "exports.log").read_text()
    assert [json.loads(line)["table"] for line in log.splitlines()] == list(EXPORTS) and "sim0000" not in log
    sections = trajcal.report(study, tmp_path / "report.html")["sections"]
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert len(sections) == 9 and "sim0000" not in report and str(city) not in report and "<script src" not in report


def test_special_characters_are_escaped_in_every_format(tmp_path):
    special_ids = ['=HYPERLINK("x")', "@SUM(1)", "+8613800", "'; DROP TABLE rows;--", "<b>|_x_ 50%"]
    study = tmp_path / "it's a study"
    trajcal.import_records(
        study,
        pd.DataFrame(
            {
                "user": special_ids,
                "time": 1_547_425_800,
                "tower": special_ids[0],
                "lon": 1.0,
                "lat": 2.0,
                "event": "<i>x",
            }
        ),
        timezone=TIMEZONE,
    )
    for extension in ("parquet", "csv", "md", "tex"):
        trajcal.export(study, "records", tmp_path / f"out.{extension}", individual=True)
    assert sorted(pd.read_parquet(tmp_path / "out.parquet")["user_id"]) == sorted(special_ids)
    assert sorted(pd.read_csv(tmp_path / "out.csv")["user_id"]) == sorted(
        ["'" + special_ids[0], "'" + special_ids[1], *special_ids[2:]]
    )
    assert r"\<b\>\|\_x\_ 50%" in (tmp_path / "out.md").read_text()
    assert r"\_x\_ 50\%" in (tmp_path / "out.tex").read_text()
    trajcal.report(study, tmp_path / "report.html")
    assert "&lt;i&gt;x" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_blocks_export_as_maps_and_invalid_exports_raise(prepared, tmp_path):
    for extension in ("gpkg", "geojson"):
        trajcal.export(prepared, "blocks", tmp_path / f"blocks.{extension}")
        assert gpd.read_file(tmp_path / f"blocks.{extension}").query("~outer")["block_id"].nunique() == 40
    for table, out, message in (
        ("blocks", "b.xlsx", "extension"),
        ("nothing", "b.csv", "no table"),
        ("rejects", "b.gpkg", "no geometry"),
        ("blocks", "no/b.csv", "existing directory"),
        ("forecasts", "b.csv", "traffic forecast"),
    ):
        with pytest.raises(InputError, match=message):
            trajcal.export(prepared, table, tmp_path / out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["blocks.geojson", "blocks.gpkg"]


def test_erasing_keeps_the_rounds_that_did_not_show_the_user(study):
    rounds = [trajcal.create_round(study, size=1, seed=seed) for seed in range(2)]
    for review_round in rounds:
        trajcal.review_desk(study, "one", review_round.id).rate(0, 2)
    first_round_user = set.difference(
        *(set(review_round.read_table("items")["user"].to_pylist()) for review_round in rounds)
    ).pop()
    trajcal.erase(study, study.get_selected("records").read_table("users")["user_id"][first_round_user].as_py())
    assert study.list_artifacts("round") == rounds[1:]
    assert trajcal.review_results(study)["ratings"] == 1


def test_pruning_keeps_what_is_in_use(study):
    trajcal.train(study, model="markov")
    trajcal.clean(study, method="rules")
    current_runs = [trajcal.train(study, model=model) for model in ("markov", "stay")]
    before = trajcal.table(study, "predictions", individual=True)
    assert trajcal.prune(study)["results_deleted"] >= 3
    assert study.list_artifacts("run") == current_runs and len(study.list_artifacts("clean")) == 1
    pd.testing.assert_frame_equal(trajcal.table(study, "predictions", individual=True), before)
