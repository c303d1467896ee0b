"""Exports of the people step. Groupings that it does not store are recomputed from the diaries."""

from collections.abc import Callable
from functools import partial

import pandas as pd

from trajcal.ingest.steps.exports import FrameIterator
from trajcal.people.aggregation import merge_aggregates
from trajcal.people.sampling import SampledDiaries
from trajcal.people.settings import Grouping, TimeGrouping
from trajcal.people.steps import PeopleSummary
from trajcal.people.steps.sampling import DiarySampler
from trajcal.people.tables import (
    ODPairs,
    TableBins,
    aggregate_homes,
    aggregate_od_pairs,
    aggregate_population,
    build_commuting_table,
    build_flows_table,
    build_homes_table,
    build_population_table,
)
from trajcal.people.visitors import (
    aggregate_entries,
    aggregate_nights,
    aggregate_visitors,
    build_entries_table,
    build_nights_table,
    build_visitors_table,
)
from trajcal.pipeline.shards import map_shards
from trajcal.study import Artifact, Study

ShardAggregator = Callable[[SampledDiaries, TableBins], pd.DataFrame]
_DAILY_GROUPINGS: dict[TimeGrouping, TimeGrouping] = {"hour": "day", "weekday-hour": "weekday"}


def export_population(study: Study, people: Artifact[PeopleSummary], grouping: Grouping) -> FrameIterator:
    """Yield the exact `population` table.

    Args:
        study: Unused; part of the exporter signature.
        people: Artifact of the people step.
        grouping: Time spans and zones of the rows.
    """
    if grouping == Grouping():
        yield people.read_frame("population")
    else:
        yield build_population_table(*aggregate_all_shards(people, grouping, aggregate_population))


def export_flows(study: Study, people: Artifact[PeopleSummary], grouping: Grouping) -> FrameIterator:
    """Yield the exact `flows` table.

    Args:
        study: Unused; part of the exporter signature.
        people: Artifact of the people step.
        grouping: Time spans, purposes and zones of the rows.
    """
    yield build_flows_table(*aggregate_all_shards(people, grouping, _aggregate_trips))


def export_commuting(study: Study, people: Artifact[PeopleSummary], grouping: Grouping) -> FrameIterator:
    """Yield the exact `commuting` table.

    Args:
        study: Unused; part of the exporter signature.
        people: Artifact of the people step.
        grouping: Only its `districts` applies.
    """
    if grouping == Grouping():
        yield people.read_frame("commuting")
    else:
        period_grouping = Grouping(by="period", districts=grouping.districts)
        yield build_commuting_table(*aggregate_all_shards(people, period_grouping, _aggregate_commuters))


def export_homes(study: Study, people: Artifact[PeopleSummary], grouping: Grouping) -> FrameIterator:
    """Yield the exact `homes` table.

    Args:
        study: Unused; part of the exporter signature.
        people: Artifact of the people step.
        grouping: Only its `districts` applies.
    """
    if grouping == Grouping():
        yield people.read_frame("homes")
    else:
        yield build_homes_table(*aggregate_all_shards(people, grouping, _aggregate_residents))


def export_travel(study: Study, people: Artifact[PeopleSummary]) -> FrameIterator:
    """Yield the exact `travel` table.

    Args:
        study: Unused; part of the exporter signature.
        people: Artifact of the people step.
    """
    yield people.read_frame("travel")


def export_visitors(study: Study, people: Artifact[PeopleSummary], grouping: Grouping) -> FrameIterator:
    """Yield the exact `visitors` table.

    Args:
        study: Unused; part of the exporter signature.
        people: Artifact of the people step.
        grouping: Only its `by` applies. The finest time span is a day.
    """
    daily_grouping = Grouping(by=_DAILY_GROUPINGS.get(grouping.by, grouping.by))
    yield build_visitors_table(*aggregate_all_shards(people, daily_grouping, aggregate_visitors))


def export_nights(study: Study, people: Artifact[PeopleSummary]) -> FrameIterator:
    """Yield the exact `nights` table.

    Args:
        study: Unused; part of the exporter signature.
        people: Artifact of the people step.
    """
    yield build_nights_table(*aggregate_all_shards(people, Grouping(), aggregate_nights))


def export_entries(study: Study, people: Artifact[PeopleSummary], grouping: Grouping) -> FrameIterator:
    """Yield the exact `entries` table.

    Args:
        study: Unused; part of the exporter signature.
        people: Artifact of the people step.
        grouping: Time spans, segments and zones of the rows.
    """
    yield build_entries_table(*aggregate_all_shards(people, grouping, aggregate_entries))


def aggregate_all_shards(
    people: Artifact[PeopleSummary], grouping: Grouping, aggregate: ShardAggregator
) -> tuple[pd.DataFrame, TableBins]:
    """Sample and aggregate every shard, and return the merged aggregates with their bins.

    Args:
        people: Artifact of the people step.
        grouping: Defines the bins.
        aggregate: Aggregates one shard's sampled diaries.
    """
    sampler = DiarySampler.from_artifact(people)
    bins = sampler.make_bins(grouping)
    shard_aggregates = map_shards(
        partial(_aggregate_shard, sampler, bins, aggregate), range(people.shard_count), "Counting people"
    )
    return merge_aggregates(shard_aggregates), bins


def _aggregate_shard(sampler: DiarySampler, bins: TableBins, aggregate: ShardAggregator, shard: int) -> pd.DataFrame:
    return aggregate(sampler.sample_shard(shard), bins)


def _aggregate_trips(diaries: SampledDiaries, bins: TableBins) -> pd.DataFrame:
    return aggregate_od_pairs(ODPairs.from_trips(diaries), bins)


def _aggregate_residents(diaries: SampledDiaries, bins: TableBins) -> pd.DataFrame:
    return aggregate_homes(diaries, ODPairs.from_trips(diaries), bins)


def _aggregate_commuters(diaries: SampledDiaries, bins: TableBins) -> pd.DataFrame:
    return aggregate_od_pairs(ODPairs.from_commuters(diaries), bins)
