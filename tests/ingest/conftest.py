import pandas as pd
import pytest

import trajcal
from tests.ingest.samples import TOWERS_CSV
from tests.support import TIMEZONE
from trajcal.base.clock import to_datetime_index
from trajcal.ingest.steps import RECORDS
from trajcal.ingest.steps.reading import RecordReader


@pytest.fixture
def import_file(write, tmp_path):
    """A function that imports a path, CSV text or a frame, and returns the summary."""

    def import_and_summarize(records, towers=TOWERS_CSV, *, name="records.csv", study="study", **options):
        if isinstance(records, pd.DataFrame):
            records = records.to_csv(index=False)
        path = write(name, records) if isinstance(records, str) else records
        towers = write("towers.csv", towers) if isinstance(towers, str) else towers
        return trajcal.import_records(
            tmp_path / study, path, **{"timezone": TIMEZONE, "towers": towers} | options
        ).summary

    return import_and_summarize


@pytest.fixture
def read_rows(tmp_path):
    """A function that returns a study's accepted records as sorted tuples, by default (user_id, time, tower_id)."""

    def read_columns(*columns, study="study"):
        study = trajcal.Study(tmp_path / study)
        records = RECORDS.get_selected(study)
        tracks = RecordReader.from_records(records).read_users(0, records.shard_bounds[-1])
        table = (
            records.load_parent("towers")
            .read_frame("towers")
            .iloc[tracks["tower"]]
            .assign(
                user=tracks["user"],
                user_id=records.read_frame("users")["user_id"].to_numpy()[tracks["user"]],
                time=to_datetime_index(tracks["time"], study.timezone).astype(str),
            )
        )
        return sorted(table[list(columns or ("user_id", "time", "tower_id"))].itertuples(index=False, name=None))

    return read_columns
