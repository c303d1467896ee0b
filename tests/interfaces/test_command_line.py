import json
import shlex
import subprocess
import sys

import pandas as pd
import pytest

import trajcal
from tests.support import TIMEZONE, run_cli
from trajcal.base import progress
from trajcal.catalog import COMMANDS
from trajcal.cli import output


def test_run_goes_from_files_to_a_table(city, tmp_path):
    process = run_cli(
        "run",
        tmp_path / "study",
        city / "records.csv.gz",
        "--towers",
        city / "towers.csv",
        "--timezone",
        TIMEZONE,
        "--roads",
        city / "roads.geojson",
        "--count",
        30,
        "--column",
        "user=1",
        "--json",
    )
    assert process.returncode == 0 and "leaked" not in process.stderr, process.stderr
    moves = {row["method"]: row["top1"] for row in json.loads(process.stdout)["table"] if row["view"] == "moves"}
    assert moves["routine"] > moves["own-markov"] > moves["markov"]
    assert "Moves only" in run_cli("compare", tmp_path / "study").stdout
    assert (
        "Rows " in run_cli("export", tmp_path / "study", "predictions", tmp_path / "p.parquet", "--individual").stdout
    )
    assert str(pd.read_parquet(tmp_path / "p.parquet")["time"].dt.tz) == TIMEZONE


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["import", "missing.csv", "--timezone", TIMEZONE], "There is no file missing.csv"),
        (["clean"], "no study"),
        (["compare"], "no study"),
        (["blocks"], "--roads FILE"),
        (["train", "--model", "oracle"], "--model"),
    ],
)
def test_errors_are_a_sentence_on_standard_error(tmp_path, arguments, cause):
    process = run_cli(arguments[0], tmp_path / "study", *arguments[1:])
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (1, "", 1)
    assert cause in process.stderr and not (tmp_path / "study").exists()


def test_the_command_that_a_page_shows_repeats_its_step(study, city):
    values = {"model": "walk", "edges": [-0.2, 0.3], "by_day_type": True, "horizon": 2, "prefix": "B"}
    trajcal.count_records(study)
    artifact = trajcal.forecast(study, **values)
    command_line = COMMANDS["traffic forecast"].format_command_line(
        {"study": study.path, **artifact.load_parent("classes").settings, **artifact.settings}
    )
    assert json.loads(run_cli(*shlex.split(command_line)[1:], "--json").stdout)["id"] == artifact.id


def test_help_imports_nothing_heavy():
    code = (
        "import sys; from trajcal.cli import build_app; build_app(); print({'numpy', 'pandas', 'torch'} & "
        "set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_status_imports_nothing_heavy(village):
    code = "import sys, trajcal; trajcal.status(sys.argv[1]); print({'numpy', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, village.path], text=True).strip() == "set()"


def test_any_name_reaches_a_pipe_whatever_the_code_page(village, monkeypatch):
    trajcal.rename_study(village, "杭州")
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert "杭州" in run_cli("status", village.path.with_name("杭州")).stdout


def test_a_shared_server_will_not_start_without_a_token():
    process = run_cli("app", "--address", "0.0.0.0", timeout=30)
    assert process.returncode == 1 and "TRAJCAL_TOKEN" in process.stderr


def test_the_simulator_is_seeded_and_has_the_papers_events(city, tmp_path):
    trajcal.simulate_city(tmp_path / "again", users=80, days=8, seed=3)
    assert all((tmp_path / "again" / path.name).read_bytes() == path.read_bytes() for path in city.iterdir())
    records, users = (
        pd.read_csv(city / "records.csv.gz", parse_dates=["timestamp"]),
        pd.read_csv(city / "truth_users.csv"),
    )
    assert records["event"].value_counts(normalize=True).to_dict() == pytest.approx(
        {"heartbeat": 0.8425, "call": 0.0813, "text": 0.0762}, abs=0.025
    )  # phones that are off at night send fewer heartbeats than in the paper
    assert records["timestamp"].is_monotonic_increasing
    assert records.groupby("user_id")["timestamp"].diff().median() <= pd.Timedelta(minutes=30)
    error_rate = (
        records["tower_id"].ne(pd.read_parquet(city / "truth.parquet")["true_tower"]).groupby(records["user_id"]).mean()
    )
    assert users["noise_share"].tolist() == pytest.approx(error_rate.tolist(), abs=1e-4)
    assert users["kind"].nunique() == 5 and error_rate.min() < 0.05 and error_rate.max() > 0.6


def test_table_rows_are_aligned_and_wrapped_at_120_characters():
    lines = list(output.format_lines([("Records", 26081), ("Radius", None), "note\x1b[2J", ("Cause", "word " * 40)]))
    assert lines[:3] == ["Records  26,081", "Radius   -", "note?[2J"]
    assert [line[:11] for line in lines[3:]] == ["Cause  word", "       word"]
    assert max(map(len, lines)) <= 120


def test_progress_in_a_log_is_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr(output, "_PROGRESS_LOG_INTERVAL_S", 0)
    with output.show_progress():
        progress.report_progress("Cleaning")
        progress.report_progress("Training", 0.5, loss=1.25)
    assert capsys.readouterr().err == "Cleaning\nTraining: 50%, up to 0 s left, loss 1.250\n"
