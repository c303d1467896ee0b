"""The tables about people from outside: how many come, how many nights they stay, and where they enter."""

import numpy as np
import pandas as pd

from trajcal.base.errors import InputError
from trajcal.mobility.codes import OVERNIGHT_VISITOR, SEGMENTS
from trajcal.people.aggregation import aggregate_draws, compute_count_columns
from trajcal.people.sampling import DRAW_COUNT, NO_INDEX, SampledDiaries
from trajcal.people.tables import ODPairs, TableBins, aggregate_od_pairs, build_flows_table

MAX_NIGHTS = 7


def aggregate_visitors(diaries: SampledDiaries, bins: TableBins) -> pd.DataFrame:
    """Sum the people who are in the area at any time of a day, by time span and segment.

    Args:
        diaries: Sampled diaries of one shard.
        bins: Time spans of whole days.
    """
    span_of_day = bins.mean_span_of_hour[bins.period.first_hour_of_day]
    share = diaries.presence.day_share
    bin_index = np.where(
        (share > 0) & (span_of_day != NO_INDEX), span_of_day * len(SEGMENTS) + diaries.segments[:, None], NO_INDEX
    )
    user = np.repeat(diaries.stays.users, len(span_of_day))
    return aggregate_draws(bin_index.reshape(-1, 1), user, diaries.weights.mean(axis=1, keepdims=True), share.ravel())


def build_visitors_table(aggregates: pd.DataFrame, bins: TableBins) -> pd.DataFrame:
    """Build the `visitors` table: the `people` of each segment on a day, or their mean over complete days.

    Args:
        aggregates: Output of `aggregate_visitors`.
        bins: The bins that it was computed with.
    """
    span, segment = np.divmod(aggregates["bin"].to_numpy(), len(SEGMENTS))
    span_of_day = bins.mean_span_of_hour[bins.period.first_hour_of_day]
    day_counts = np.bincount(span_of_day[span_of_day != NO_INDEX])
    aggregates, is_flagged = bins.widen_for_incidents(aggregates, span, is_mean=True)
    labels = {"segment": pd.array(SEGMENTS, dtype="str").take(segment), **bins.get_span_labels(span)}
    counts = compute_count_columns(aggregates, "people", day_counts[span])
    return pd.DataFrame(labels | counts | {"incident": is_flagged})


def aggregate_nights(diaries: SampledDiaries, bins: TableBins) -> pd.DataFrame:
    """Sum the overnight visitors by their number of nights in the area, up to `MAX_NIGHTS`.

    Args:
        diaries: Sampled diaries of one shard.
        bins: Unused; part of the aggregator signature.
    """
    is_counted = (diaries.segments == OVERNIGHT_VISITOR) & (diaries.nights > 0)
    bin_index = np.where(is_counted, np.minimum(diaries.nights, MAX_NIGHTS), NO_INDEX).astype(np.int64)
    draws = np.repeat(bin_index[:, None], DRAW_COUNT, axis=1)
    return aggregate_draws(draws, diaries.stays.users, diaries.weights, np.ones(len(draws)))


def build_nights_table(aggregates: pd.DataFrame, bins: TableBins) -> pd.DataFrame:
    """Build the `nights` table: the overnight visitors who spend that many `nights` of the period in the area.

    Args:
        aggregates: Output of `aggregate_nights`.
        bins: Provides the period.

    Raises:
        InputError: If ids change daily.
    """
    if bins.period.incidents.id_period_days == 1:
        raise InputError("The user ids of this study change daily, so the nights that a visitor spends are unknown.")
    return pd.DataFrame({"nights": aggregates["bin"].to_numpy()} | compute_count_columns(aggregates, "people"))


def aggregate_entries(diaries: SampledDiaries, bins: TableBins) -> pd.DataFrame:
    """Sum the entries from outside the covered area by time span and by the zone of the first position inside.

    Args:
        diaries: Sampled diaries of one shard.
        bins: Time spans and zones of the table.
    """
    rows = np.flatnonzero(diaries.stays["entry"])
    times = np.repeat(diaries.stays["time"][rows, None], diaries.stay_blocks.shape[1], axis=1)
    return aggregate_od_pairs(ODPairs.from_events(diaries, rows, rows, times, np.ones(len(rows))), bins)


def build_entries_table(aggregates: pd.DataFrame, bins: TableBins) -> pd.DataFrame:
    """Build the `entries` table, whose time spans are those of `flows`.

    Args:
        aggregates: Output of `aggregate_entries`.
        bins: The bins that it was computed with.
    """
    table = build_flows_table(aggregates, bins).drop(columns="destination")
    return table.rename(columns={"origin": "block_id", "trips": "entries"})
