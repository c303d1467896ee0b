"""The population, flow, commuting and travel tables, in any grouping by time and zone.

Each table is built in two stages: an `aggregate_*` function sums one shard's draws by bin, and a `build_*_table`
function labels the merged aggregates and adds their intervals.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from trajcal.base.clock import MINUTE_US, to_datetime_index
from trajcal.base.errors import InputError
from trajcal.base.kernels import kernel
from trajcal.base.tracks import mark_run_starts
from trajcal.mobility.codes import SEGMENTS
from trajcal.mobility.purposes import PURPOSES
from trajcal.people.aggregation import aggregate_draws, compute_bound_columns, compute_count_columns, merge_aggregates
from trajcal.people.period import StudyPeriod
from trajcal.people.sampling import DRAW_COUNT, NO_INDEX, SampledDiaries
from trajcal.people.settings import TimeGrouping

MAX_POPULATION_BINS = 1_000_000_000
_ITEMS_PER_BATCH = 200_000
# Lower edge of each class; the last class is open-ended. The first measure counts people, the others count trips.
TRAVEL_CLASS_EDGES = {
    "trips a day": tuple(half / 2 for half in range(13)),
    "length in km": (0, 1, *range(2, 31, 2)),
    "duration in minutes": tuple(range(0, 61, 5)),
    "departure hour": tuple(range(24)),
}
_MAX_CLASSES = 24
_CORRECTION_RELATIVE_SD = 1 / 3  # assumed error of the number of unobserved trips in one class
_MIN_LENGTH_RADII = 2.5  # two places closer than this many error radii are mostly detected as one


@dataclass(frozen=True)
class TableBins:
    """The numbering of a table's bins, by time span, purpose, segment and one or two zones."""

    period: StudyPeriod
    by: TimeGrouping
    zone_of_block: np.ndarray
    zone_ids: np.ndarray
    by_purpose: bool = False
    by_segment: bool = False

    @property
    def segment_count(self) -> int:
        return len(SEGMENTS) if self.by_segment else 1

    @cached_property
    def span_of_hour(self) -> np.ndarray:
        """The time span index of each hour in a table of trips, or `NO_INDEX` if the hour is excluded."""
        if self.by != "period":
            return self.mean_span_of_hour
        period = self.period
        return np.where(period.select_sum_days()[period.day_of_hour] & ~period.is_missing, 0, NO_INDEX)

    @cached_property
    def mean_span_of_hour(self) -> np.ndarray:
        """Like `span_of_hour`, for a table in which `period` is a mean over days and not a sum."""
        period = self.period
        if self.by == "hour":
            return np.where(period.is_missing, NO_INDEX, np.arange(len(period.hours)))
        if self.by == "day":
            span, is_selected = period.day_of_hour, period.select_sum_days()
        else:
            if self.by != "period" and not period.is_weekday.any():
                raise InputError(f"--by {self.by} needs a day from Monday to Friday, and the records have none.")
            span = period.clock_hour * (self.by == "weekday-hour")
            is_selected = period.select_mean_days(None if self.by == "period" else period.is_weekday)
        return np.where(is_selected[period.day_of_hour] & ~period.is_missing, span, NO_INDEX)

    def count_averaged_days(self) -> np.ndarray:
        """Return [span]: the number of days that a table of trips averages over, which is 1 for a sum."""
        is_included = self.span_of_hour != NO_INDEX
        span, period = self.span_of_hour[is_included], self.period
        if self.by == "weekday-hour":
            return np.bincount(span)
        day_count = len(np.unique(period.day_of_hour[is_included])) if self.by == "weekday" else 1
        return np.full(span.max() + 1, day_count)

    def widen_for_incidents(
        self, aggregates: pd.DataFrame, span: np.ndarray, *, is_mean: bool
    ) -> tuple[pd.DataFrame, np.ndarray]:
        """Increase each row's variance to that of a sample that is smaller by the span's lost share.

        Args:
            aggregates: Output of `aggregate_draws`.
            span: [row], time span indices.
            is_mean: Whether the spans are those of `mean_span_of_hour`.

        Returns:
            The aggregates, and [row] whether an incident affects the row's time span.
        """
        period = self.period
        span_of_hour = self.mean_span_of_hour if is_mean else self.span_of_hour
        is_included = span_of_hour != NO_INDEX
        lost_share = period.lost_share
        if self.by not in ("hour", "weekday-hour"):  # a day with missing hours is included only if no day is whole
            missing_share = np.bincount(period.day_of_hour, period.is_missing) / np.bincount(period.day_of_hour)
            lost_share = np.maximum(lost_share, missing_share[period.day_of_hour])
        included_span = span_of_hour[is_included]
        hour_counts = np.maximum(np.bincount(included_span), 1)
        row_share = (np.bincount(included_span, lost_share[is_included]) / hour_counts)[span]
        added_variance = (aggregates["variance"] + aggregates["value"]) * row_share / (1 - row_share)
        return aggregates.assign(variance=aggregates["variance"] + added_variance), row_share > 0

    def get_segment_labels(self, segment: np.ndarray) -> dict[str, Any]:
        """Return the column `segment`, or no column if the table is not split by segment.

        Args:
            segment: [row], indices into `SEGMENTS`.
        """
        return {"segment": _take_labels(SEGMENTS, segment)} if self.by_segment else {}

    def get_span_labels(self, span: np.ndarray) -> dict[str, Any]:
        """Return the label column (`time`, `day`, `hour` or none) of time spans.

        Args:
            span: [row], time span indices.
        """
        if self.by == "hour":
            return {"time": to_datetime_index(self.period.hours[span], self.period.timezone)}
        if self.by == "day":
            return {"day": _take_labels(self.period.days.astype("M8[D]").astype(str), span)}
        return {"hour": span} if self.by == "weekday-hour" else {}

    def get_zone_labels(self, zone: np.ndarray) -> pd.api.extensions.ExtensionArray:
        """Return the ids of zones as a string array.

        Args:
            zone: [row], zone indices.
        """
        return _take_labels(self.zone_ids, zone)


def _take_labels(names: Sequence[str] | np.ndarray, codes: np.ndarray) -> pd.api.extensions.ExtensionArray:
    return pd.array(names, dtype="str").take(codes)


def aggregate_population(diaries: SampledDiaries, bins: TableBins) -> pd.DataFrame:
    """Sum the people in each zone at each full hour over each time span.

    Args:
        diaries: Sampled diaries of one shard.
        bins: Time spans and zones of the table.
    """
    is_included = bins.mean_span_of_hour != NO_INDEX
    return aggregate_presence(diaries, bins, bins.period.hours[is_included], bins.mean_span_of_hour[is_included])


def aggregate_presence(
    diaries: SampledDiaries, bins: TableBins, instants: np.ndarray, span: np.ndarray
) -> pd.DataFrame:
    """Sum the people in each zone at arbitrary instants.

    Args:
        diaries: Sampled diaries of one shard.
        bins: Period and zones of the table.
        instants: [instant], ascending UTC times in microseconds.
        span: [instant], index of the time span that each instant is added to.

    Returns:
        Aggregates whose bin is `(span * segment_count + segment) * zone_count + zone`.
    """
    if len(instants) * len(bins.zone_ids) > MAX_POPULATION_BINS:
        raise InputError(
            f"{len(instants):,} time steps in {len(bins.zone_ids):,} blocks exceed the limit of "
            f"{MAX_POPULATION_BINS:,} population values. Use fewer blocks or a shorter period."
        )
    span_size = len(bins.zone_ids) * bins.segment_count
    zoned_diaries = diaries.map_to_zones(bins.zone_of_block)
    span_count = int(span.max()) + 1
    spans_per_batch = max(span_count * _ITEMS_PER_BATCH // (len(instants) * max(len(diaries.segments), 1)), 1)
    batch_aggregates = []
    for first_span in range(0, span_count, spans_per_batch):
        is_in_batch = (first_span <= span) & (span < first_span + spans_per_batch)
        if is_in_batch.any():
            bin_offsets = (span[is_in_batch] - first_span) * span_size
            aggregates = merge_aggregates(
                _aggregate_user_batches(zoned_diaries, bins, instants[is_in_batch], bin_offsets)
            )
            batch_aggregates.append(aggregates.assign(bin=aggregates["bin"] + first_span * span_size))
    return pd.concat(batch_aggregates, ignore_index=True)


def _aggregate_user_batches(
    diaries: SampledDiaries, bins: TableBins, instants: np.ndarray, bin_offsets: np.ndarray
) -> Iterator[pd.DataFrame]:
    """Yield the aggregates of each batch of users. `bin_offsets` is the bin of zone 0 at each instant."""
    hour = bins.period.get_hour_index(instants)
    segment_offsets = diaries.segments.astype(np.int64) * len(bins.zone_ids) * bins.by_segment
    batch_size = max(_ITEMS_PER_BATCH // len(instants), 1)
    for first_user in range(0, max(len(diaries.segments), 1), batch_size):
        users = slice(first_user, first_user + batch_size)
        zones = diaries.locate_users(instants, users)
        user = np.repeat(diaries.stays.users[users], len(instants))
        item_offsets = np.add.outer(segment_offsets[users], bin_offsets).ravel()
        multipliers = diaries.presence.multiplier[users][:, hour].astype(float).ravel()
        yield aggregate_draws(
            zones.reshape(-1, zones.shape[2]), user, diaries.weights[users], multipliers, item_offsets
        )


def build_population_table(aggregates: pd.DataFrame, bins: TableBins) -> pd.DataFrame:
    """Build the `population` table, in which `people` is the mean over a time span's full hours.

    Args:
        aggregates: Output of `aggregate_population`.
        bins: The bins that it was computed with.
    """
    group, zone = np.divmod(aggregates["bin"].to_numpy(), len(bins.zone_ids))
    span, segment = np.divmod(group, bins.segment_count)
    hours_in_span = np.bincount(bins.mean_span_of_hour[bins.mean_span_of_hour != NO_INDEX])
    aggregates, is_flagged = bins.widen_for_incidents(aggregates, span, is_mean=True)
    labels = {"block_id": bins.get_zone_labels(zone), **bins.get_span_labels(span)}
    counts = compute_count_columns(aggregates, "people", hours_in_span[span])
    return pd.DataFrame(labels | counts | bins.get_segment_labels(segment) | {"incident": is_flagged})


def build_presence_table(aggregates: pd.DataFrame, bins: TableBins, instants: np.ndarray) -> pd.DataFrame:
    """Build a population table with one time span for each instant.

    Args:
        aggregates: Output of `aggregate_presence`.
        bins: The bins that it was computed with.
        instants: [span], UTC times in microseconds.
    """
    span, zone = np.divmod(aggregates["bin"].to_numpy(), len(bins.zone_ids))
    labels = {"block_id": bins.get_zone_labels(zone), "time": to_datetime_index(instants[span], bins.period.timezone)}
    return pd.DataFrame(labels | compute_count_columns(aggregates, "people"))


@dataclass(frozen=True)
class ODPairs:
    """Sampled origin-destination pairs: trips, or home and workplace. Each user's rows are adjacent."""

    user: np.ndarray
    origin: np.ndarray  # [pair, draw], block indices
    destination: np.ndarray
    hour: np.ndarray  # [pair, draw], hour index in the period; NO_INDEX for an excluded draw
    purpose: np.ndarray
    segment: np.ndarray
    source: np.ndarray  # [pair], the row of the trip or stay that the pair was made from
    expansion_factors: np.ndarray
    owner: np.ndarray  # [pair], the user's row in `weights`
    weights: np.ndarray  # [user, draw], people represented by the user

    @classmethod
    def from_trips(cls, diaries: SampledDiaries) -> Self:
        """Create the pairs of all trips.

        Args:
            diaries: Sampled diaries of one shard.
        """
        origin = diaries.origin_stay
        return cls.from_events(diaries, origin, origin + 1, diaries.departures, diaries.expansion_factors)

    @classmethod
    def from_events(
        cls,
        diaries: SampledDiaries,
        origin: np.ndarray,
        destination: np.ndarray,
        times: np.ndarray,
        expansion_factors: np.ndarray,
    ) -> Self:
        """Create one pair for each event in a counted hour. In imputed hours, copies from donor days replace them.

        Args:
            diaries: Sampled diaries of one shard.
            origin: [event], ascending rows of `diaries.stays`.
            destination: [event], rows of `diaries.stays`.
            times: [event, draw], UTC times in microseconds.
            expansion_factors: [event], events represented by each one, including unobserved ones.
        """
        presence, period = diaries.presence, diaries.presence.period
        owner = diaries.stays.user_index[origin]
        hour = period.get_hour_index(times)
        multipliers = np.where(hour != NO_INDEX, presence.multiplier[owner[:, None], hour], 0)
        hour[(multipliers == 0) | presence.is_imputed[owner[:, None], hour]] = NO_INDEX
        is_counted = hour != NO_INDEX
        mean_multiplier = multipliers.sum(axis=1, where=is_counted) / np.maximum(is_counted.sum(axis=1), 1)
        parts = [(np.arange(len(owner)), hour, expansion_factors * mean_multiplier)]
        for day in np.unique(period.day_of_hour[presence.is_imputed.any(axis=0)]):
            rows = np.flatnonzero(presence.is_imputed[:, period.day_of_hour == day].any(axis=1)[owner])
            shifts = np.resize(period.donor_shifts[day], times.shape[1])  # draw j has donor j % DONOR_COUNT
            hour = period.get_hour_index(times[rows] - shifts)
            is_counted = (hour != NO_INDEX) & (period.day_of_hour[hour] == day)
            is_counted &= presence.is_imputed[owner[rows, None], hour]
            is_copied = is_counted.any(axis=1)
            rows = rows[is_copied]
            parts.append((rows, np.where(is_counted, hour, NO_INDEX)[is_copied], expansion_factors[rows]))
        source, hour, factors = (np.concatenate(columns) for columns in zip(*parts, strict=True))
        if len(parts) > 1:
            order = np.argsort(source, kind="stable")
            source, hour, factors = source[order], hour[order], factors[order]
        return cls(
            user=diaries.stays["user"][origin[source]],
            origin=diaries.stay_blocks[origin[source]],
            destination=diaries.stay_blocks[destination[source]],
            hour=hour,
            purpose=diaries.stays["purpose"][destination[source]],
            segment=diaries.segments[owner[source]],
            source=source,
            expansion_factors=factors,
            owner=owner[source],
            weights=diaries.weights,
        )

    @classmethod
    def from_commuters(cls, diaries: SampledDiaries) -> Self:
        """Create one home-to-work pair for each user who has both, weighted by their share of days present.

        Args:
            diaries: Sampled diaries of one shard.
        """
        is_commuter = (diaries.homes[:, 0] != NO_INDEX) & (diaries.workplaces[:, 0] != NO_INDEX)
        present_share = diaries.presence.mean_day_share
        is_commuter &= present_share > 0
        period = diaries.presence.period
        counted_hour = np.argmax(period.select_sum_days()[period.day_of_hour] & ~period.is_missing)
        return cls(
            user=diaries.stays.users[is_commuter],
            origin=diaries.homes[is_commuter],
            destination=diaries.workplaces[is_commuter],
            hour=np.full_like(diaries.homes[is_commuter], counted_hour, np.int32),
            purpose=np.full(is_commuter.sum(), PURPOSES.index("work"), np.int8),
            segment=diaries.segments[is_commuter],
            source=np.flatnonzero(is_commuter),
            expansion_factors=present_share[is_commuter],
            owner=np.flatnonzero(is_commuter),
            weights=diaries.weights,
        )

    @classmethod
    def from_shards(cls, shards: Sequence[Self]) -> Self:
        """Concatenate the pairs of disjoint sets of users.

        Args:
            shards: Pairs with the same number of draws.
        """
        columns = {name: np.concatenate([vars(shard)[name] for shard in shards]) for name in vars(shards[0])}
        owner_offsets = np.cumsum([0, *(len(shard.weights) for shard in shards[:-1])])
        columns["owner"] += np.repeat(owner_offsets, [len(shard.user) for shard in shards])
        return cls(**columns)

    def take_rows(self, rows: np.ndarray) -> Self:
        """Return a subset of the pairs.

        Args:
            rows: Row indices or a boolean mask.
        """
        return replace(self, **{name: column[rows] for name, column in vars(self).items() if name != "weights"})

    def select_days(self, period: StudyPeriod, is_selected: np.ndarray) -> Self:
        """Return a copy in which the draws on other days are excluded.

        Args:
            period: Period that defines the hours.
            is_selected: [day], the days to keep.
        """
        return replace(self, hour=np.where(is_selected[period.day_of_hour][self.hour], self.hour, NO_INDEX))

    def take_first_draws(self, draw_count: int) -> Self:
        """Return a copy with fewer draws.

        Args:
            draw_count: Number of draws to keep.
        """
        return replace(
            self, **{name: values[:, :draw_count].copy() for name, values in vars(self).items() if values.ndim == 2}
        )

    @property
    def user_weights(self) -> np.ndarray:
        return self.weights[self.owner[mark_run_starts(self.user)]]

    def aggregate_by_bin(self, bin_index: np.ndarray) -> pd.DataFrame:
        """Sum the pairs by arbitrary bins.

        Args:
            bin_index: [pair, draw] or [pair, 1], non-negative bin indices or `NO_INDEX`.
        """
        bin_index = np.where(self.hour == NO_INDEX, NO_INDEX, bin_index)
        return aggregate_draws(bin_index, self.user, self.user_weights, self.expansion_factors)


def aggregate_od_pairs(pairs: ODPairs, bins: TableBins) -> pd.DataFrame:
    """Sum pairs by time span, origin zone, destination zone and, optionally, purpose and segment.

    Args:
        pairs: Trips or commutes.
        bins: Time spans and zones of the table.
    """
    zone_count = len(bins.zone_ids)
    span_of_hour = np.where(bins.span_of_hour == NO_INDEX, NO_INDEX, bins.span_of_hour * bins.segment_count)
    bin_index = _compute_od_bins(
        pairs.origin, pairs.destination, pairs.hour, bins.zone_of_block, span_of_hour, zone_count
    )
    group = pairs.segment.astype(np.int64) * bins.by_segment * len(PURPOSES) + pairs.purpose * bins.by_purpose
    return aggregate_draws(bin_index, pairs.user, pairs.user_weights, pairs.expansion_factors, group * zone_count**2)


@kernel
def _compute_od_bins(
    origin: np.ndarray,
    destination: np.ndarray,
    hour: np.ndarray,
    zone_of_block: np.ndarray,
    span_of_hour: np.ndarray,
    zone_count: int,
) -> np.ndarray:
    """Return [pair, draw]: the bin of each draw's time span and zones, for purpose 0."""
    bin_index = np.empty(hour.shape, np.int64)
    for row in range(hour.shape[0]):
        for draw in range(hour.shape[1]):
            bin_index[row, draw] = NO_INDEX
            if hour[row, draw] != NO_INDEX and span_of_hour[hour[row, draw]] != NO_INDEX:
                zone_pair = zone_of_block[origin[row, draw]] * zone_count + zone_of_block[destination[row, draw]]
                bin_index[row, draw] = span_of_hour[hour[row, draw]] * len(PURPOSES) * zone_count**2 + zone_pair
    return bin_index


def build_flows_table(aggregates: pd.DataFrame, bins: TableBins) -> pd.DataFrame:
    """Build the `flows` table. `trips` is a sum over the time span, or the mean of the complete weekdays.

    Args:
        aggregates: Output of `aggregate_od_pairs` for trips.
        bins: The bins that it was computed with.
    """
    zone_count = len(bins.zone_ids)
    shape = (len(bins.period.hours) + 24, bins.segment_count, len(PURPOSES), zone_count, zone_count)
    span, segment, purpose, origin, destination = np.unravel_index(aggregates["bin"].to_numpy(), shape)
    labels = {"origin": bins.get_zone_labels(origin), "destination": bins.get_zone_labels(destination)}
    labels |= bins.get_span_labels(span)
    aggregates, is_flagged = bins.widen_for_incidents(aggregates, span, is_mean=False)
    counts = compute_count_columns(aggregates, "trips", bins.count_averaged_days()[span])
    table = pd.DataFrame(labels | counts | bins.get_segment_labels(segment) | {"incident": is_flagged})
    if bins.by_purpose:
        table.insert(len(labels) + 1, "purpose", _take_labels(PURPOSES, purpose))
    return table


def build_commuting_table(aggregates: pd.DataFrame, bins: TableBins) -> pd.DataFrame:
    """Build the `commuting` table: people by home zone and work zone.

    Args:
        aggregates: Output of `aggregate_od_pairs` for commutes.
        bins: The bins that it was computed with, which must span the entire period.
    """
    return (
        build_flows_table(aggregates, bins)
        .drop(columns="incident")
        .rename(columns={"origin": "home", "destination": "work", "trips": "people"})
    )


def compute_daily_trips(diaries: SampledDiaries, trips: ODPairs) -> np.ndarray:
    """Compute each user's trips per complete day in the area, including unobserved trips.

    Args:
        diaries: Sampled diaries of one shard.
        trips: `ODPairs.from_trips` of the same diaries.
    """
    period = diaries.presence.period
    is_mean_day = period.select_mean_days()
    expanded_trips = trips.expansion_factors * (trips.select_days(period, is_mean_day).hour != NO_INDEX).mean(axis=1)
    total = np.bincount(trips.owner, expanded_trips, minlength=len(diaries.segments))
    day_counts = diaries.presence.day_share[:, is_mean_day].sum(axis=1)
    return total / np.where(day_counts > 0, day_counts, 1)


def compute_min_length_km(radius_m: np.ndarray) -> int:
    """Return the lower edge of the first class of trip lengths that the network can resolve.

    Args:
        radius_m: Error radii of a sample of stays, in metres.
    """
    edges = np.array(TRAVEL_CLASS_EDGES["length in km"])
    resolution_km = _MIN_LENGTH_RADII * np.median(np.nan_to_num(radius_m)) / 1_000 if len(radius_m) else 0
    return int(edges[min(edges.searchsorted(resolution_km), len(edges) - 1)])


def aggregate_travel(diaries: SampledDiaries, trips: ODPairs, period: StudyPeriod) -> pd.DataFrame:
    """Sum people and trips by the classes of each measure in `TRAVEL_CLASS_EDGES`.

    Args:
        diaries: Sampled diaries of one shard.
        trips: `ODPairs.from_trips` of the same diaries.
        period: Days that the counts cover.
    """
    trip_rate_bins = np.repeat(
        _compute_travel_bins("trips a day", compute_daily_trips(diaries, trips))[:, None], DRAW_COUNT, axis=1
    )
    trips = trips.select_days(period, period.select_sum_days())
    minutes = (diaries.trips["end"] - diaries.trips["time"])[trips.source] / MINUTE_US
    length_km = diaries.trips["distance_m"][trips.source] / 1_000
    aggregates = [
        aggregate_users(diaries, trip_rate_bins),
        trips.aggregate_by_bin(_compute_travel_bins("length in km", length_km)[:, None]),
        trips.aggregate_by_bin(_compute_travel_bins("duration in minutes", minutes)[:, None]),
        trips.aggregate_by_bin(_compute_travel_bins("departure hour", period.clock_hour).take(trips.hour)),
    ]
    return pd.concat(aggregates)


def aggregate_users(diaries: SampledDiaries, bin_index: np.ndarray, values: np.ndarray | float = 1.0) -> pd.DataFrame:
    """Sum a per-user value by bin, weighting each user by their share of days present.

    Args:
        diaries: Sampled diaries of one shard.
        bin_index: [user, draw], bin indices or `NO_INDEX`.
        values: [user] or a scalar. The default counts people.
    """
    present_share = diaries.presence.mean_day_share
    return aggregate_draws(
        np.where(present_share[:, None] > 0, bin_index, NO_INDEX),
        diaries.stays.users,
        diaries.weights,
        present_share * values,
    )


def aggregate_homes(diaries: SampledDiaries, trips: ODPairs, bins: TableBins) -> pd.DataFrame:
    """Sum the residents of each zone in the bin `2 * zone`, and their daily trips in the next.

    Args:
        diaries: Sampled diaries of one shard.
        trips: `ODPairs.from_trips` of the same diaries.
        bins: Zones of the table.
    """
    bin_index = np.where(diaries.homes == NO_INDEX, NO_INDEX, 2 * bins.zone_of_block[diaries.homes])
    resident_trips = aggregate_users(diaries, bin_index, compute_daily_trips(diaries, trips))
    return pd.concat([aggregate_users(diaries, bin_index), resident_trips.assign(bin=resident_trips["bin"] + 1)])


def build_homes_table(aggregates: pd.DataFrame, bins: TableBins) -> pd.DataFrame:
    """Build the `homes` table: the people who live in each zone, and their daily trips.

    Args:
        aggregates: Output of `aggregate_homes`, sorted by bin.
        bins: The bins that it was computed with.
    """
    residents, trips = aggregates.iloc[::2], aggregates.iloc[1::2]
    labels = {"block_id": bins.get_zone_labels(residents["bin"].to_numpy() // 2)}
    trip_columns = {"daily_trips": trips["value"].to_numpy()} | compute_bound_columns(trips, "daily_trips")
    counts = compute_count_columns(residents, "people")
    return pd.DataFrame(labels | counts | {name: trip_columns[name] for name in trip_columns if name not in counts})


def _compute_travel_bins(measure: str, values: np.ndarray) -> np.ndarray:
    class_index = np.searchsorted(TRAVEL_CLASS_EDGES[measure], values, side="right") - 1
    return np.where(np.isfinite(values), list(TRAVEL_CLASS_EDGES).index(measure) * _MAX_CLASSES + class_index, NO_INDEX)


def build_travel_table(aggregates: pd.DataFrame, min_length_km: int, unobserved_share: float) -> pd.DataFrame:
    """Build the `travel` table: the `count` of people or trips in the class of `measure` that starts at `at_least`.

    Args:
        aggregates: Output of `aggregate_travel`.
        min_length_km: Classes of shorter trips are omitted, because most of their trips cannot be detected.
        unobserved_share: Share of the trips that the correction added. Its error widens the intervals of trips.
    """
    measure, class_index = np.divmod(aggregates["bin"].to_numpy(), _MAX_CLASSES)
    # Unobserved trips may depart in any hour, also in one with few detected trips.
    is_hour = measure == list(TRAVEL_CLASS_EDGES).index("departure hour")
    error_scale = np.hypot(aggregates["value"], is_hour * aggregates["value"][is_hour].sum() / 24)
    model_error = _CORRECTION_RELATIVE_SD * unobserved_share * error_scale * (measure > 0)
    aggregates = aggregates.assign(variance=aggregates["variance"] + model_error**2)
    names = [list(TRAVEL_CLASS_EDGES)[index] for index in measure]
    edges = [TRAVEL_CLASS_EDGES[name][index] for name, index in zip(names, class_index, strict=True)]
    labels = {"measure": pd.array(names, dtype="str"), "at_least": np.array(edges, float)}
    parts = (aggregates[measure == 0], aggregates[measure > 0])  # people and trips have different bounds
    counts = pd.concat([pd.DataFrame(compute_count_columns(part, "count"), part.index) for part in parts])
    table = pd.DataFrame(labels, aggregates.index).join(counts)
    is_unresolved = (table["measure"] == "length in km") & (table["at_least"] < min_length_km)
    return table[~is_unresolved].reset_index(drop=True)
