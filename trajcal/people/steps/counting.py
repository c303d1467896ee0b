"""`trajcal people`: present population, flows, commuting, and their release profile."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from trajcal.base import progress
from trajcal.base.clock import to_date
from trajcal.base.errors import InputError
from trajcal.base.formatting import format_count
from trajcal.blocks.steps import BLOCKS, BlocksSummary
from trajcal.cleaning.steps.frozen_days import has_same_frozen_days
from trajcal.incidents.steps import INCIDENTS
from trajcal.incidents.steps.reading import load_incident_schedule
from trajcal.ingest.steps import RECORDS
from trajcal.mobility.steps import DIARIES
from trajcal.people.aggregation import AggregateAccumulator
from trajcal.people.disclosure_control import build_release_profile_rows, list_district_counts
from trajcal.people.limitations import describe_limitations
from trajcal.people.period import StudyPeriod
from trajcal.people.sampling import DRAW_COUNT, NO_INDEX
from trajcal.people.settings import Grouping, PeopleSettings, TimeGrouping
from trajcal.people.steps import CENSUS, PEOPLE, CensusSummary, PeopleSummary
from trajcal.people.steps.sampling import DiarySampler, load_period
from trajcal.people.steps.weighting import (
    build_period,
    fit_unobserved_trips,
    store_census,
    write_user_tables,
    write_weights,
)
from trajcal.people.steps.zoning import build_zoning
from trajcal.people.tables import (
    ODPairs,
    aggregate_homes,
    aggregate_od_pairs,
    aggregate_population,
    aggregate_travel,
    build_commuting_table,
    build_flows_table,
    build_homes_table,
    build_population_table,
    build_travel_table,
    compute_min_length_km,
)
from trajcal.people.unobserved_trips import NO_CORRECTION, UnobservedTripModel
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.shards import get_thread_count, map_shards
from trajcal.study import Artifact, Study

MAX_PROFILE_DRAWS = 1_000_000
_MIN_SAMPLED_ORIGINS = 20
MAX_FLOW_LINES = 400
_MAX_FLOW_LINE_BLOCKS = 200
_FLOW_LINE_DISTRICTS = 100
_PERIOD_GROUPING = Grouping(by="period")


@expose_with_options(PeopleSettings)
def count_people(study: Study, settings: PeopleSettings) -> Artifact[PeopleSummary]:
    """Estimate the people in each block at each hour, their trips between blocks, and their commutes.

    With a census, users are weighted to its residents. Machines are excluded.

    Args:
        study: Study with records. Missing blocks and diaries are built first.
        settings: The options, passed as keywords: the census, and whether to correct for unobserved trips.
    """
    if settings.census_column and not settings.census:
        raise InputError(f"--census-column {settings.census_column!r} requires --census.")
    if settings.census and settings.without_census:
        raise InputError("Pass either --census or --without-census, not both.")
    RECORDS.get_or_build(study)
    census = None if settings.without_census else CENSUS.get_selected(study)
    if settings.census:
        census = store_census(
            study, settings.census, settings.census_column, BLOCKS.get_or_build(study), settings.encoding
        )
    return _build_people(study, settings, census)


def rebuild_people(study: Study, last_settings: dict[str, Any]) -> Artifact[PeopleSummary]:
    """Repeat the last count with the stored census. The unobserved-trip fit is reused while frozen days are shared.

    Args:
        study: Study that has been counted before.
        last_settings: Stored `PeopleSettings` of that count.
    """
    settings = PeopleSettings.from_options(last_settings)
    census = CENSUS.get_or_build(study) if settings.census else CENSUS.get_selected(study)
    previous = PEOPLE.get_selected(study)
    if (
        previous
        and previous.revision == PEOPLE.revision
        and has_same_frozen_days(DIARIES.get_or_build(study), previous)
    ):
        previous_fit = UnobservedTripModel(previous.summary["half_heard"], previous.summary["length_factors"])
        return _build_people(study, settings, census, previous_fit=previous_fit)
    return _build_people(study, settings, census)


def format_people_result(people: Artifact[PeopleSummary]) -> Iterator[OutputLine]:
    """Yield the command-line output of `count_people`.

    Args:
        people: Artifact of the people step.
    """
    summary = people.summary
    yield "Period", f"{summary['first_day']} to {summary['last_day']} ({format_count(summary['days'], 'day')})"
    yield "Users", summary["users"]
    if summary["machines_left_out"]:
        yield "Machines excluded", summary["machines_left_out"]
    if summary["census"]:
        yield "Census", summary["census"]
        yield "Users with a home in the census", summary["users_with_home_in_census"]
        if summary["blocks_not_in_census"]:
            yield "Blocks not in the census", summary["blocks_not_in_census"]
        if summary["census_rows_not_used"]:
            yield "Census rows without a block", summary["census_rows_not_used"]
    yield "People on an average day", round(summary["people"])
    if summary["non_residents"]:
        yield "Of whom not residents", round(summary["non_residents"])
    yield "Trips detected", summary["trips_found"]
    yield "Trips estimated", f"{summary['trips']:,.0f} ({summary['hidden_trips_share']:.1%} unobserved)"
    yield "Trips per person", f"{summary['trips_per_person_day']:.2f} a day"
    yield from describe_limitations(load_period(people))
    if not summary["census"]:
        yield "Each user counts as one person. Add --census FILE to weight users to residents."


def choose_flow_line_districts(blocks: Artifact[BlocksSummary]) -> int | None:
    """Return the number of districts to draw flow lines between, or None to draw them between blocks.

    Lines between many small blocks show mostly sampling noise.

    Args:
        blocks: The study's blocks.
    """
    return _FLOW_LINE_DISTRICTS if len(build_zoning(blocks, None).ids) > _MAX_FLOW_LINE_BLOCKS else None


def _build_people(
    study: Study,
    settings: PeopleSettings,
    census: Artifact[CensusSummary] | None,
    previous_fit: UnobservedTripModel | None = None,
) -> Artifact[PeopleSummary]:
    diaries = DIARIES.get_or_build(study)
    blocks = BLOCKS.get_or_build(study)
    incidents = INCIDENTS.get_or_build(study)

    def write_people(directory: Path) -> PeopleSummary:
        if diaries.read_table("users", ["machine"])["machine"].to_numpy().all():
            raise InputError("Every user of this study is classified as a machine, so there are no people to count.")
        period = build_period(diaries, load_incident_schedule(incidents))
        pd.DataFrame({"day": period.days}).to_parquet(directory / "days.parquet")
        write_user_tables(directory, diaries, blocks, period)
        weights = write_weights(directory, blocks, census, period)
        trip_model = (
            (previous_fit or fit_unobserved_trips(directory, diaries)) if settings.hidden_trips else NO_CORRECTION
        )
        sampler = DiarySampler(diaries, blocks, period, weights, trip_model, directory)
        return _summarize_people(sampler, census, _write_tables(sampler))

    if census is None:
        study.manifest["selected"].pop(CENSUS.kind, None)
    parents: dict[str, Artifact[Any] | None] = {
        "diaries": diaries,
        "blocks": blocks,
        "census": census,
        "incidents": incidents,
    }
    identity = settings.hidden_trips and (previous_fit or True)
    artifact = PEOPLE.build_artifact(
        study, write_people, parents=parents, settings=settings.to_json_dict(), identity=identity
    )
    return PEOPLE.select_artifact(study, artifact)


@dataclass(frozen=True)
class _ShardCounts:
    aggregates: dict[str | Grouping, pd.DataFrame]  # keyed by table name, or by grouping for flow lines
    trips: ODPairs  # only the draws that the release profile uses
    commuters: ODPairs
    totals: pd.Series


def _list_flow_line_groupings(sampler: DiarySampler) -> list[Grouping]:
    districts = choose_flow_line_districts(sampler.blocks)
    time_groupings = [by for by in list_time_groupings(sampler.period) if by in ("weekday-hour", "period")]
    return [Grouping(by=by, purpose=purpose, districts=districts) for by in time_groupings for purpose in (False, True)]


def _count_shard(sampler: DiarySampler, profile_draw_count: int, shard: int) -> _ShardCounts:
    diaries = sampler.sample_shard(shard)
    trips = ODPairs.from_trips(diaries)
    commuters = ODPairs.from_commuters(diaries)
    aggregates_by_table: dict[str | Grouping, pd.DataFrame] = {
        "population": aggregate_population(diaries, sampler.make_bins(Grouping())),
        "commuting": aggregate_od_pairs(commuters, sampler.make_bins(_PERIOD_GROUPING)),
        "homes": aggregate_homes(diaries, trips, sampler.make_bins(_PERIOD_GROUPING)),
        "travel": aggregate_travel(diaries, trips, sampler.period),
    }
    for grouping in _list_flow_line_groupings(sampler):
        aggregates_by_table[grouping] = aggregate_od_pairs(trips, sampler.make_bins(grouping))
    period = sampler.period
    trip_weights, mean_trip_weights = (
        trips.weights[trips.owner].sum(axis=1, where=trips.select_days(period, days).hour != NO_INDEX) / DRAW_COUNT
        for days in (period.select_sum_days(), period.select_mean_days())
    )
    people = diaries.weights.mean(axis=1) * diaries.presence.mean_day_share
    totals = {
        "users": len(people),
        "people": people.sum(),
        "non_residents": people[diaries.homes[:, 0] == NO_INDEX].sum(),
        "trips_found": len(diaries.trips),
        "trips_seen": trip_weights @ (trips.expansion_factors / diaries.expansion_factors[trips.source]),
        "trips": trip_weights @ trips.expansion_factors,
        "daily_trips": mean_trip_weights @ trips.expansion_factors / period.select_mean_days().sum(),
    }
    return _ShardCounts(aggregates_by_table, trips.take_first_draws(profile_draw_count), commuters, pd.Series(totals))


def _write_tables(sampler: DiarySampler) -> pd.Series:
    """Write the count tables, and return the study's totals."""
    observed_trip_count = sampler.diaries.read_table("users", ["trips"])["trips"].to_numpy().sum()
    profile_draw_count = int(np.clip(MAX_PROFILE_DRAWS // max(observed_trip_count, 1), 1, DRAW_COUNT))
    accumulators: dict[str | Grouping, AggregateAccumulator] = defaultdict(AggregateAccumulator)
    shards = []
    for counts in map_shards(
        partial(_count_shard, sampler, profile_draw_count), range(sampler.diaries.shard_count), "Counting people"
    ):
        while counts.aggregates:
            name, aggregates = counts.aggregates.popitem()
            accumulators[name].add_aggregates(aggregates)
        shards.append(counts)
    aggregates_by_table = {name: aggregates.compute_total() for name, aggregates in accumulators.items()}

    totals = sum(counts.totals for counts in shards)

    progress.report_progress("Profiling disclosure control")
    trips = ODPairs.from_shards([counts.trips for counts in shards])
    commuters = ODPairs.from_shards([counts.commuters for counts in shards])
    period_bins = sampler.make_bins(_PERIOD_GROUPING)
    tables = {
        "population": build_population_table(aggregates_by_table["population"], sampler.make_bins(Grouping())),
        "commuting": build_commuting_table(aggregates_by_table["commuting"], period_bins),
        "homes": build_homes_table(aggregates_by_table["homes"], period_bins),
        "travel": build_travel_table(
            aggregates_by_table["travel"], _measure_min_length_km(sampler), _compute_unobserved_share(totals)
        ),
        "lines": pd.concat(
            _select_largest_flows(aggregates_by_table[grouping], sampler, grouping)
            for grouping in _list_flow_line_groupings(sampler)
        ),
        "centres": build_zoning(sampler.blocks, choose_flow_line_districts(sampler.blocks)).get_centers().reset_index(),
        "reach": build_release_profile(sampler, aggregates_by_table["population"], trips, commuters),
    }
    for name, table in tables.items():
        table.to_parquet(sampler.directory / f"{name}.parquet", index=False)
    return totals


def _compute_unobserved_share(totals: pd.Series) -> float:
    return round(1 - totals["trips_seen"] / totals["trips"], 3) if totals["trips"] else 0.0


def _measure_min_length_km(sampler: DiarySampler) -> int:
    return compute_min_length_km(sampler.diaries.read_tracks("stays", 0, ["user", "radius_m"])["radius_m"])


def _select_largest_flows(aggregates: pd.DataFrame, sampler: DiarySampler, grouping: Grouping) -> pd.DataFrame:
    """Select the largest flows of each hour and purpose. `hour` and `purpose` are null where a row covers all."""
    table = build_flows_table(aggregates, sampler.make_bins(grouping)).sort_values(
        "trips", ascending=False, kind="stable"
    )
    keys = [name for name in ("hour", "purpose") if name in table]
    largest = table.groupby(keys).head(MAX_FLOW_LINES) if keys else table.head(MAX_FLOW_LINES)
    return largest.reindex(columns=table.columns.union(["hour", "purpose"], sort=False)).astype({"purpose": "str"})


def list_time_groupings(period: StudyPeriod) -> list[TimeGrouping]:
    """List the valid time groupings; those of a typical weekday need a day from Monday to Friday.

    Args:
        period: Days that the counts cover.
    """
    return [by for by in get_args(TimeGrouping) if period.is_weekday.any() or not by.startswith("weekday")]


def build_release_profile(
    sampler: DiarySampler, population: pd.DataFrame, trips: ODPairs, commuters: ODPairs
) -> pd.DataFrame:
    """Build the table `reach`, from which the released share of each grouping follows for any threshold.

    Args:
        sampler: Provides the period and zonings.
        population: Population aggregates by hour and block.
        trips: Trips of all users.
        commuters: Home-to-work pairs of all users.
    """
    block_count = len(build_zoning(sampler.blocks, None).ids)
    profile_zoning = partial(_profile_zoning, sampler, population, trips, commuters)
    with ThreadPoolExecutor(get_thread_count()) as pool:
        rows = pd.concat(pool.map(profile_zoning, (None, *list_district_counts(block_count))))
    return rows.astype({"table": "str", "by": "str", "purpose": bool, "districts": np.int64})


def _profile_zoning(
    sampler: DiarySampler, population: pd.DataFrame, trips: ODPairs, commuters: ODPairs, districts: int | None
) -> pd.DataFrame:
    zone_of_block = build_zoning(sampler.blocks, districts).zone_of_block
    hour, block = np.divmod(population["bin"].to_numpy(), len(zone_of_block))
    by_zone = population.groupby(hour * len(zone_of_block) + zone_of_block[block], sort=False)
    by_zone = by_zone.agg(dict.fromkeys(["users", "value", "items"], "sum") | {"max_items": "max", "max_weight": "max"})
    commutes = aggregate_od_pairs(commuters, sampler.make_bins(Grouping(by="period", districts=districts)))
    rows = [
        build_release_profile_rows("population", Grouping(districts=districts), by_zone),
        build_release_profile_rows("commuting", Grouping(districts=districts), commutes),
    ]
    sampled_trips = _subsample_by_origin(trips, zone_of_block)
    for by in list_time_groupings(sampler.period):
        for purpose in (False, True):
            grouping = Grouping(by=by, purpose=purpose, districts=districts)
            bins = sampler.make_bins(grouping)
            flows = aggregate_od_pairs(sampled_trips, bins)
            rows.append(build_release_profile_rows("flows", grouping, flows, bins.count_averaged_days().max()))
    return pd.concat(rows)


def _subsample_by_origin(trips: ODPairs, zone_of_block: np.ndarray) -> ODPairs:
    """Subsample a large set of trips systematically by origin zone size, so that the retained bins are complete."""
    zone = zone_of_block[trips.origin[:, 0]]
    by_size = np.argsort(np.bincount(zone))
    stride = min(len(zone) // MAX_PROFILE_DRAWS, len(by_size) // _MIN_SAMPLED_ORIGINS)
    return trips.take_rows(np.isin(zone, by_size[stride // 2 :: stride])) if stride > 1 else trips


def _summarize_people(
    sampler: DiarySampler, census: Artifact[CensusSummary] | None, totals: pd.Series
) -> PeopleSummary:
    period = sampler.period
    days = period.days
    by_block = pd.read_parquet(sampler.directory / "weights.parquet").dropna()
    return {
        "users": int(totals["users"]),
        "machines_left_out": RECORDS.find_ancestor(sampler.diaries).summary["users"] - int(totals["users"]),
        "first_day": to_date(days[0]).isoformat(),
        "last_day": to_date(days[-1]).isoformat(),
        "days": len(days),
        "people": round(totals["people"], 1),
        "trips_found": int(totals["trips_found"]),
        "trips": round(totals["trips"], 1),
        "daily_trips": round(totals["daily_trips"], 1),
        "hidden_trips_share": _compute_unobserved_share(totals),
        "trips_per_person_day": round(totals["daily_trips"] / totals["people"], 2) if totals["people"] else 0.0,
        "half_heard": sampler.trip_model.half_saturation,
        "length_factors": sampler.trip_model.length_factors,
        "min_length_km": _measure_min_length_km(sampler),
        "non_residents": round(totals["non_residents"], 1),
        "census": census.summary["file"] if census else None,
        "users_with_home_in_census": round(by_block["users"].sum()),
        "blocks_not_in_census": max(sampler.blocks.summary["blocks"] - len(by_block), 0) if census else 0,
        "census_rows_not_used": census.summary["other_rows"] if census else 0,
    }
