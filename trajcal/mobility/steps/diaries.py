"""The diaries step: fit the shared diary model, then find each user's stays, trips, home and work."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from trajcal.base import progress
from trajcal.base.tracks import Tracks
from trajcal.cleaning.cleaners import clean_tracks
from trajcal.cleaning.network import FIT_SAMPLE_SIZE, RadioNetwork
from trajcal.cleaning.settings import CleanSettings
from trajcal.cleaning.steps import CLEAN, CleanSummary
from trajcal.cleaning.steps.network import load_cleaning_network
from trajcal.incidents.schedule import IncidentSchedule
from trajcal.incidents.steps import INCIDENTS, IncidentsSummary
from trajcal.incidents.steps.reading import load_incident_schedule
from trajcal.ingest.steps import RECORDS, RecordsSummary
from trajcal.ingest.steps.reading import RecordReader, read_site_positions, sample_records
from trajcal.mobility.codes import SEGMENTS
from trajcal.mobility.departures import BINS_PER_DAY, TRIP_TYPE_COUNT
from trajcal.mobility.diaries import Diaries, DiaryModel, build_diaries, convert_visits_to_records, fit_diary_model
from trajcal.mobility.machines import CityActivity
from trajcal.mobility.observation import ObservationPeriod
from trajcal.mobility.silences import PresenceModel
from trajcal.mobility.steps import DIARIES, HABITS, DiariesSummary, HabitsSummary
from trajcal.pipeline.api import expose_command
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.shards import read_shard_outputs, stack_tables, write_shards
from trajcal.study import Artifact, Study

_READ_COLUMNS = ["user", "time", "site", "clean", "place", "x", "y", "radius_m"]


@expose_command
def diaries(study: Study) -> Artifact[DiariesSummary]:
    """Find each user's stays, trips, home and work.

    Args:
        study: A study of tower records, which are cleaned if necessary, or of visits.
    """
    records = RECORDS.get_or_build(study)
    cleaned = None if records.summary["visits"] else CLEAN.get_or_build(study)
    incidents = INCIDENTS.get_or_build(study)
    period = _load_period(records, incidents, study.timezone)
    parents: dict[str, Artifact[Any] | None] = {"records": records, "incidents": incidents, "clean": cleaned}
    model_artifact = HABITS.build_artifact(
        study, partial(_write_diary_model, records, cleaned, period), parents=parents
    )

    def write_artifact(directory: Path) -> DiariesSummary:
        read_batches = (
            partial(cleaned.iter_batches, "records", columns=_READ_COLUMNS)
            if cleaned
            else partial(_iter_visit_batches, records)
        )
        process_shard = partial(_build_shard_diaries, read_batches, load_diary_model(model_artifact), period)
        write_shards(directory, process_shard, records.shard_count, "Finding stays and trips")
        users = read_shard_outputs(directory, "users").to_pandas()
        people = users[~users["machine"]]
        return {
            "people": len(people),
            "machines": users["machine"].sum(),
            "stays": people["stays"].sum(),
            "trips": people["trips"].sum(),
            "user_days": people["days"].sum(),
            "homes": people["home"].ge(0).sum(),
            "workplaces": people["work"].ge(0).sum(),
            "inferred_trips": read_shard_outputs(directory, ".inferred")["trips"].to_numpy().sum(),
            "segments": {
                SEGMENTS[code]: count for code, count in people["segment"].value_counts().sort_index().items()
            },
        }

    return DIARIES.select_artifact(
        study, DIARIES.build_artifact(study, write_artifact, parents=parents | {"habits": model_artifact})
    )


def format_diaries_result(artifact: Artifact[DiariesSummary]) -> Iterator[OutputLine]:
    """Yield the output of `trajcal diaries`.

    Args:
        artifact: The result of `diaries`.
    """
    summary = artifact.summary
    yield "People", summary["people"]
    for segment, count in summary["segments"].items():
        yield f"Segment: {segment}", count
    yield "With a home", summary["homes"]
    yield "With a workplace", summary["workplaces"]
    yield "Stays", summary["stays"]
    yield "Trips", f"{summary['trips']:,} ({summary['trips'] / max(summary['user_days'], 1):.1f} per observed user-day)"
    yield "Of which inferred", summary["inferred_trips"]
    yield "Machines (excluded)", summary["machines"]


def load_diary_model(artifact: Artifact[Any]) -> DiaryModel:
    """Load the fitted model that diaries were built with.

    Args:
        artifact: Diaries, or an artifact derived from them.
    """
    model_artifact = HABITS.find_ancestor(artifact)
    profiles = model_artifact.read_table("departures")["share"].to_numpy().reshape(TRIP_TYPE_COUNT, BINS_PER_DAY).copy()
    summary = model_artifact.summary
    extents_m = None if summary["extents_m"] is None else np.array(summary["extents_m"])
    return DiaryModel(
        profiles,
        CityActivity(summary["night_share"], summary["clockwork_share"]),
        PresenceModel(np.array(summary["hourly_activity"]), summary["activity_rate"], extents_m),
        np.array(summary["home_profile"]),
        summary["commuter_share"],
    )


def _load_period(
    records: Artifact[RecordsSummary], incidents: Artifact[IncidentsSummary] | None, timezone: str
) -> ObservationPeriod:
    schedule = load_incident_schedule(incidents) if incidents else IncidentSchedule()
    return ObservationPeriod.from_days(records.read_table("days")["day"].to_numpy(), timezone, schedule)


@dataclass(frozen=True)
class DiaryBuilder:
    """Callable that turns raw records into diaries with a study's fitted models and settings."""

    site_x: np.ndarray
    site_y: np.ndarray
    network: RadioNetwork | None  # None for a study of visits
    settings: CleanSettings
    model: DiaryModel
    period: ObservationPeriod

    def clean_raw_tracks(self, raw: Tracks) -> Tracks:
        """Clean tower records, or convert visits to the same columns.

        Args:
            raw: Records with the columns user, time, site and, for tower records, tower.
        """
        if self.network is None:
            return convert_visits_to_records(raw, self.site_x, self.site_y)
        return clean_tracks(raw, self.network, self.settings)

    def __call__(self, raw: Tracks) -> Diaries:
        return build_diaries(self.clean_raw_tracks(raw), self.model, self.period)


def load_diary_builder(artifact: Artifact[DiariesSummary]) -> DiaryBuilder:
    """Load a builder with the network, diary model and settings of stored diaries.

    Args:
        artifact: Artifact of the diaries step.
    """
    cleaned = artifact.load_parent("clean") if artifact.parents["clean"] else None
    incidents = artifact.load_parent("incidents") if artifact.parents.get("incidents") else None
    records = artifact.load_parent("records")
    return DiaryBuilder(
        *read_site_positions(records.load_parent("towers")),
        network=load_cleaning_network(cleaned) if cleaned else None,
        settings=CleanSettings.from_options(cleaned.settings if cleaned else {}),
        model=load_diary_model(artifact),
        period=_load_period(records, incidents, artifact.metadata["timezone"]),
    )


def _write_diary_model(
    records: Artifact[RecordsSummary],
    cleaned: Artifact[CleanSummary] | None,
    period: ObservationPeriod,
    directory: Path,
) -> HabitsSummary:
    progress.report_progress("Fitting departure and activity profiles")
    if cleaned:
        users = cleaned.read_table("users", ["user", "records"])
        last_row = min(int(users["records"].to_numpy().cumsum().searchsorted(FIT_SAMPLE_SIZE)), len(users) - 1)
        sample = cleaned.read_user_tracks("records", 0, users["user"][last_row].as_py() + 1)
    else:
        sample = convert_visits_to_records(
            sample_records(records, FIT_SAMPLE_SIZE), *read_site_positions(records.load_parent("towers"))
        )
    model = fit_diary_model(sample, period)
    trip_type, half_hour = np.indices(model.departures.shape, np.int8).reshape(2, -1)
    table = pd.DataFrame({"kind": trip_type, "half_hour": half_hour, "share": model.departures.ravel()})
    table.to_parquet(directory / "departures.parquet")
    return {
        "night_share": model.activity.night_share,
        "clockwork_share": model.activity.clockwork_share,
        "hourly_activity": model.presence.hourly_activity.tolist(),
        "activity_rate": model.presence.activity_rate,
        "extents_m": None if model.presence.extents_m is None else model.presence.extents_m.tolist(),
        "home_profile": model.home_profile.tolist(),
        "commuter_share": model.commuter_share,
    }


def _iter_visit_batches(records: Artifact[RecordsSummary], shard: int) -> Iterator[Tracks]:
    site_x, site_y = read_site_positions(records.load_parent("towers"))
    return (
        convert_visits_to_records(visits, site_x, site_y)
        for visits in RecordReader.from_records(records).iter_shard_batches(shard)
    )


def _build_shard_diaries(
    read_batches: Callable[[int], Iterator[Tracks]], model: DiaryModel, period: ObservationPeriod, shard: int
) -> dict[str, pa.Table]:
    batches = [_to_tables(build_diaries(batch, model, period)) for batch in read_batches(shard) if len(batch)]
    if not batches:  # all records of the shard's users were rejected or erased
        empty_tables = {name: DIARIES.tables[name].schema.empty_table() for name in Diaries._fields}
        return empty_tables | {".inferred": pa.table({"trips": [0]})}
    return stack_tables(batches)


def _to_tables(batch_diaries: Diaries) -> dict[str, pa.Table]:
    tables = {
        name: rows.select(list(DIARIES.tables[name].columns)).to_table()
        for name, rows in batch_diaries._asdict().items()
    }
    return tables | {".inferred": pa.table({"trips": [batch_diaries.trips["inferred"].sum()]})}
