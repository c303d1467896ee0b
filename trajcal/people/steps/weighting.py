"""The inputs to users' weights: days present, the correction for unobserved trips, and the census."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from trajcal.base import progress
from trajcal.base.errors import InputError
from trajcal.base.tracks import Tracks
from trajcal.blocks.steps import BlocksSummary
from trajcal.incidents.schedule import IncidentSchedule
from trajcal.ingest.steps import RECORDS
from trajcal.ingest.steps.reading import RecordReader, sample_records
from trajcal.mobility.codes import OUTSIDE_GAP, RESIDENT, UNKNOWN_SEGMENT
from trajcal.mobility.steps import DiariesSummary
from trajcal.mobility.steps.diaries import load_diary_builder
from trajcal.people.census import read_census
from trajcal.people.period import StudyPeriod
from trajcal.people.presence import Presence, find_affected_users, mask_covered_intervals
from trajcal.people.sampling import NO_INDEX
from trajcal.people.steps import CENSUS, CensusSummary
from trajcal.people.steps.sampling import get_user_epochs, mask_regular_users, read_without_machines, sample_home_blocks
from trajcal.people.steps.zoning import build_zoning
from trajcal.people.unobserved_trips import (
    NO_CORRECTION,
    UnobservedTripModel,
    compute_temporal_coverage,
    count_subsampled_trips,
    fit_unobserved_trip_model,
)
from trajcal.people.weights import ExpansionWeights, count_users_by_home
from trajcal.pipeline.shards import read_shard_outputs, sum_shard_outputs, write_shards
from trajcal.study import Artifact, Study

_FIT_SAMPLE_RECORDS = 1_000_000


def store_census(
    study: Study, path: Path, column: str | None, blocks: Artifact[BlocksSummary], encoding: str
) -> Artifact[CensusSummary]:
    """Parse a census and select it as an artifact, so that the study can be recounted without the file.

    Args:
        study: Study to store it in.
        path: Census table.
        column: Name of the residents column, or None to detect it.
        blocks: Blocks that the census's ids refer to.
        encoding: Text encoding of the table.
    """
    zones = build_zoning(blocks, None)
    census = read_census(path.expanduser(), zones.ids.tolist(), column, encoding)
    table = pd.DataFrame({"block_id": zones.ids, "residents": census.residents, "zone_key": zones.keys}).dropna()

    def write_census(directory: Path) -> CensusSummary:
        table.to_parquet(directory / "residents.parquet", index=False)
        residents = table["residents"].sum()
        return {
            "file": path.name,
            "blocks": len(table),
            "residents": residents,
            "other_rows": census.unmatched_row_count,
        }

    identity = [path.name, census.unmatched_row_count, table.to_csv(index=False)]
    return CENSUS.select_artifact(study, CENSUS.build_artifact(study, write_census, parents={}, identity=identity))


def read_block_residents(census: Artifact[CensusSummary], blocks: Artifact[BlocksSummary]) -> np.ndarray:
    """Return the residents of each block; NaN for a block that is not in the census.

    Args:
        census: Stored census.
        blocks: Current blocks.

    Raises:
        InputError: If the blocks' ids or shapes have changed since the census was stored.
    """
    zones = build_zoning(blocks, None)
    table = census.read_frame("residents")
    block = zones.get_zone_indices(table["block_id"])
    if (block < 0).any() or (zones.keys[block] != table["zone_key"]).any():
        raise InputError(
            f"The census {census.summary['file']} was given for other blocks. Run `trajcal people` again, with a "
            "census of the current blocks or with --without-census."
        )
    residents = np.full(len(zones.ids), np.nan)
    residents[block] = table["residents"]
    return residents


def build_period(diaries: Artifact[DiariesSummary], incidents: IncidentSchedule) -> StudyPeriod:
    """Build the period to count.

    Args:
        diaries: Diaries to count.
        incidents: The study's incidents.

    Raises:
        InputError: If incidents leave no hour to count.
    """
    days = RECORDS.find_ancestor(diaries).read_frame("days")
    period = StudyPeriod.from_record_counts(
        days["day"].to_numpy(),
        days["records"].to_numpy(),
        diaries.metadata["timezone"],
        incidents,
    )
    if not len(period.days):
        raise InputError("Incidents cover every hour of this study, so nothing can be counted. Review them on Data.")
    return period


def fit_unobserved_trips(directory: Path, diaries: Artifact[DiariesSummary]) -> UnobservedTripModel:
    """Fit the correction for unobserved trips on a sample of users, excluding machines.

    Args:
        directory: Directory that `write_user_tables` wrote to.
        diaries: Diaries whose records are subsampled and whose settings detect the trips.

    Returns:
        The model. It adds no trips in a study of visits, since visits are reported explicitly.
    """
    records = RECORDS.find_ancestor(diaries)
    if records.summary["visits"]:
        return NO_CORRECTION
    progress.report_progress("Estimating unobserved trips")
    sample = sample_records(records, _FIT_SAMPLE_RECORDS)
    users = diaries.read_user_tracks("users", 0, sample.users[-1] + 1)
    users = users.take(~users["machine"])
    sample = sample.select_users(users["user"])
    if not len(sample):
        return NO_CORRECTION
    make_diaries = load_diary_builder(diaries)
    inferred_counts = []  # at each subsampling rate, of which the first is 1

    def detect_observed_trips(subsample: Tracks) -> Tracks:
        trips = make_diaries(subsample).trips
        inferred_counts.append(int(trips["inferred"].sum()))
        return trips.take(~trips["inferred"])

    trip_counts = count_subsampled_trips(sample, detect_observed_trips)
    coverage = read_shard_outputs(directory, "users").to_pandas().set_index("user")["heard_share"]
    return fit_unobserved_trip_model(coverage.loc[sample.users].to_numpy(), trip_counts, inferred_counts[0])


def _iter_record_times(diaries: Artifact[DiariesSummary], shard: int) -> Iterator[Tracks]:
    if diaries.parents["clean"]:
        return diaries.load_parent("clean").iter_batches("records", shard, ["user", "time", "site"])
    return RecordReader.from_records(diaries.load_parent("records")).iter_shard_batches(shard)


def write_user_tables(
    directory: Path, diaries: Artifact[DiariesSummary], blocks: Artifact[BlocksSummary], period: StudyPeriod
) -> None:
    """Write each shard's temporal coverage, absences, users affected by incidents and users by home block.

    Args:
        directory: Directory of the people artifact being built.
        diaries: Stays and users.
        blocks: Blocks that homes are assigned to.
        period: Days that the counts cover.
    """
    build_tables = partial(_build_user_tables, diaries, blocks, period)
    write_shards(directory, build_tables, diaries.shard_count, "Weighting users")


def _build_user_tables(
    diaries: Artifact[DiariesSummary], blocks: Artifact[BlocksSummary], period: StudyPeriod, shard: int
) -> dict[str, pa.Table]:
    users = read_without_machines(diaries, "users", shard)
    stays, gaps = (read_without_machines(diaries, table, shard) for table in ("stays", "gaps"))
    homes = sample_home_blocks(blocks, stays, users, period)
    epoch, is_regular = get_user_epochs(stays, period), mask_regular_users(users, homes)
    present = np.ones((len(users), len(period.days)), bool)
    coverage = np.zeros(len(users))
    sampled_hours = np.zeros(len(users))
    affected = []
    for batch in _iter_record_times(diaries, shard):
        records = batch.select_users(users["user"])
        rows = users["user"].searchsorted(records.users)
        if not period.incidents.id_period_days:
            present[rows] = _infer_days_in_sample(records, users["segment"][rows], homes[rows], gaps, period)
        affected.append(find_affected_users(records, period))
        presence = Presence.from_days(
            period, records.users, present[rows], epoch[rows], is_regular[rows], gaps, affected[-1]
        )
        coverage[rows] = compute_temporal_coverage(records, presence.compute_observable_hours(), period)
        sampled_hours[rows] = presence.multiplier.sum(axis=1)

    block_count = len(build_zoning(blocks, None).ids)
    epoch_count = period.epoch_of_hour[-1] + 1
    is_counted = (homes != NO_INDEX) & (sampled_hours > 0)[:, None]
    epoch_homes = np.where(is_counted, epoch[:, None] * block_count + homes, NO_INDEX)
    user_hours = count_users_by_home(epoch_homes, sampled_hours, epoch_count * block_count)
    absent_user, absent_day = np.nonzero(~present)
    return {
        "users": pa.table({"user": users["user"], "heard_share": coverage}),
        "absences": pa.table({"user": users["user"][absent_user], "day": absent_day.astype(np.int32)}),
        "affected": Tracks.concatenate_parts(affected).to_table(),
        ".homes": pa.table({"epoch_block": np.arange(len(user_hours)), "user_hours": user_hours}),
    }


def _infer_days_in_sample(
    records: Tracks, segments: np.ndarray, homes: np.ndarray, gaps: Tracks, period: StudyPeriod
) -> np.ndarray:
    """Return [user, day]. A resident who is outside the area stays in the sample, as the census includes them."""
    midnights = period.hours[period.first_hour_of_day]
    outside_gaps = gaps.take(gaps["kind"] == OUTSIDE_GAP)
    return (
        period.infer_presence(records, homes[:, 0] != NO_INDEX)
        | mask_covered_intervals(outside_gaps, records.users, midnights, midnights + 1)
        | ~np.isin(segments, (RESIDENT, UNKNOWN_SEGMENT))[:, None]
    )


def write_weights(
    directory: Path, blocks: Artifact[BlocksSummary], census: Artifact[CensusSummary] | None, period: StudyPeriod
) -> ExpansionWeights:
    """Compute and store the expansion weights: one row for each block, then one for the default weight.

    Args:
        directory: Directory that `write_user_tables` wrote to.
        blocks: Blocks with their adjacency.
        census: Stored census, or None for weights of 1.
        period: Days that the counts cover.
    """
    epoch_hours = np.bincount(period.epoch_of_hour, ~period.is_missing)
    user_hours = sum_shard_outputs(directory, "homes", ["epoch_block"])["user_hours"].to_numpy()
    user_hours = user_hours.reshape(len(epoch_hours), -1)
    users = user_hours.sum(axis=0) / epoch_hours.sum()
    residents = np.full(len(users), np.nan)
    weights = ExpansionWeights.make_uniform(len(users))
    if census:
        residents = read_block_residents(census, blocks)
        adjacency = (
            blocks.read_frame("adjacency").to_numpy() if blocks.has_table("adjacency") else np.empty((0, 2), int)
        )
        weights = ExpansionWeights.from_census(residents, users, adjacency)
        if period.incidents.id_period_days:
            weights = weights.calibrate_epochs(residents, user_hours / np.maximum(epoch_hours, 1)[:, None], adjacency)
            assert weights.by_epoch is not None
            pd.DataFrame({"weight": np.ravel(weights.by_epoch)}).to_parquet(directory / "epoch_weights.parquet")
    table = pd.DataFrame({"residents": residents, "users": users, "weight": weights.by_block})
    table.loc[len(table)] = [np.nan, 0.0, weights.default]
    table.to_parquet(directory / "weights.parquet", index=False)
    return weights
