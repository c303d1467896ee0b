import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from trajcal.base.clock import DAY_US, HOUR_US, MINUTE_US, to_day_number
from trajcal.base.tracks import Tracks, mark_run_starts
from trajcal.incidents.schedule import IncidentSchedule
from trajcal.mobility.codes import COMMUTER, OUTSIDE_GAP, RESIDENT, UNKNOWN_GAP, UNKNOWN_SEGMENT
from trajcal.mobility.purposes import HOME, OTHER
from trajcal.people.aggregation import aggregate_draws, compute_count_columns, merge_aggregates
from trajcal.people.baseline_profile import HourlyPopulation
from trajcal.people.disclosure_control import find_coarser_groupings
from trajcal.people.districts import cluster_blocks
from trajcal.people.period import StudyPeriod
from trajcal.people.presence import Presence
from trajcal.people.sampling import DRAW_COUNT, NO_INDEX, SampledDiaries, sample_blocks
from trajcal.people.settings import Grouping
from trajcal.people.unobserved_trips import (
    compute_expansion_factors,
    compute_temporal_coverage,
    count_subsampled_trips,
    fit_half_saturation,
)
from trajcal.people.weights import ExpansionWeights, find_home_stays, measure_coverage

pytestmark = pytest.mark.quick
MONDAY = to_day_number(pd.Timestamp("2024-03-04").date())


@pytest.mark.parametrize("distance_m", [0, 100, 300])
def test_draws_across_a_border_match_the_gaussian_tail(distance_m):
    y = np.arange(2_000.0)
    blocks = sample_blocks(
        np.full(len(y), -float(distance_m)), y, np.full(len(y), 400.0), lambda x, y: (x > 0).astype(int)
    )
    assert blocks.mean() == pytest.approx(norm.sf(distance_m / (400 / 1.794)), abs=0.01)


def test_equal_positions_get_equal_draws_and_unknown_ones_none():
    x = np.array([5.0, np.nan, 5.0])
    blocks = sample_blocks(x, x, np.full(3, 300.0), lambda x, y: (x > 0) + 2 * (y > 0))
    assert blocks[0].tolist() == blocks[2].tolist() and set(blocks[0]) == {0, 1, 2, 3}
    assert set(blocks[1]) == {NO_INDEX}


def test_aggregate_draws_matches_analytic_values():
    bin_index = np.array([[7, 7, 7, 9], [7, 7, 7, 7], [9, 9, 9, NO_INDEX]])
    table = aggregate_draws(bin_index, np.array([3, 3, 5]), np.array([[1.0] * 4, [10.0] * 4]), np.ones(3)).set_index(
        "bin"
    )
    assert table["value"].to_dict() == {7: 1.75, 9: 7.75}
    assert table["users"].to_dict() == {7: 1, 9: 1}  # user 3 counts once, in bin 7, which is their most probable
    assert table["variance"].tolist() == pytest.approx([3 / 16, 3 / 16 + 100 * 0.75 - 10 * 0.75**2])


def test_aggregates_of_disjoint_users_are_additive():
    rng = np.random.default_rng(0)
    bin_index = rng.integers(-1, 30, (400, DRAW_COUNT))
    user = np.repeat(np.arange(100), 4)
    weights = rng.uniform(1, 9, (100, DRAW_COUNT))
    expansion_factors = rng.uniform(1, 2, 400)
    batches = [
        aggregate_draws(
            bin_index[4 * n : 4 * n + 40],
            user[4 * n : 4 * n + 40],
            weights[n : n + 10],
            expansion_factors[4 * n : 4 * n + 40],
        )
        for n in range(0, 100, 10)
    ]
    pd.testing.assert_frame_equal(
        merge_aggregates(batches), merge_aggregates([aggregate_draws(bin_index, user, weights, expansion_factors)])
    )


def test_intervals_have_nominal_coverage():
    rng = np.random.default_rng(1)
    bin_of_person = rng.integers(0, 500, 200_000)
    trips_of_person = rng.integers(1, 4, 200_000)
    sampled = np.flatnonzero(rng.random(200_000) < 0.1)
    user = np.repeat(sampled, trips_of_person[sampled])
    table = merge_aggregates(
        [aggregate_draws(bin_of_person[user][:, None], user, np.full((len(sampled), 1), 10.0), np.ones(len(user)))]
    )
    estimate = compute_count_columns(table, "trips")
    expected = np.bincount(bin_of_person, trips_of_person)
    assert np.mean((estimate["low"] <= expected) & (expected <= estimate["high"])) == pytest.approx(0.95, abs=0.025)


def test_users_are_located_at_stays_and_along_routes():
    times = {"time": np.array([0, 0, 20]), "end": np.array([900, 0, 900])}
    stays = Tracks({"user": np.array([0, 1, 1]), "trip": np.array([False, False, True]), **times})
    trips = Tracks({"user": np.array([1]), "time": np.array([0]), "end": np.array([20])})
    period = StudyPeriod(np.arange(2), "UTC")
    multiplier = np.repeat([[1, 0], [1, 1]], 24, axis=1)
    gap_hours = {"time": np.array([25, 27]) * HOUR_US, "end": np.array([26, 48]) * HOUR_US}
    gaps = Tracks({"user": np.array([1, 1]), "kind": np.array([OUTSIDE_GAP, UNKNOWN_GAP]), **gap_hours})
    diaries = SampledDiaries(
        stays=stays,
        trips=trips,
        stay_blocks=np.array([[9, 9], [1, 1], [4, 4]], np.int32),
        departures=np.array([[100, 200]]),
        route_blocks=np.array([[2, 3]], np.int32),
        expansion_factors=np.ones(1),
        homes=np.array([[9, 9], [1, 1]]),
        workplaces=np.zeros((2, 2)),
        segments=np.full(2, RESIDENT),
        nights=np.ones(2),
        presence=Presence(period, np.arange(2), multiplier, np.zeros((2, 48), bool), gaps),
        weights=np.ones((2, 2)),
    )
    blocks = diaries.locate_users(np.array([0, 105, 115, 120, DAY_US]), slice(None))
    assert blocks[0, :, 0].tolist() == [9, 9, 9, 9, NO_INDEX]
    assert blocks[1].T.tolist() == [[1, 2, 3, 4, 4], [1, 1, 1, 1, 4]]
    in_gaps = diaries.locate_users(np.array([25, 26, 30]) * HOUR_US, slice(1, 2))
    assert in_gaps[0, :, 0].tolist() == [NO_INDEX, 4, 1]  # outside, at the last stay, at home


@pytest.mark.parametrize(
    ("timezone", "date", "hour_count"),
    [("Europe/Berlin", "2024-03-31", 23), ("Europe/Berlin", "2024-10-27", 25), ("Asia/Kathmandu", "2024-03-04", 24)],
)
def test_period_hours_follow_local_time(timezone, date, hour_count):
    period = StudyPeriod(np.array([to_day_number(pd.Timestamp(date).date())]), timezone)
    expected = pd.date_range(date, periods=hour_count, freq="h", tz=timezone).as_unit("us")
    assert period.hours.tolist() == expected.asi8.tolist()
    edges = np.array([period.hours[0] - 1, period.hours[0], period.hours[-1] + HOUR_US - 1, period.hours[-1] + HOUR_US])
    assert period.get_hour_index(edges)[1:].tolist() == [0, hour_count - 1, NO_INDEX]
    assert period.get_hour_index(edges)[0] == NO_INDEX


def test_day_with_very_few_records_is_excluded():
    period = StudyPeriod.from_record_counts(np.arange(4), np.array([900, 1_000, 400, 3]), "UTC", IncidentSchedule())
    assert period.days.tolist() == [0, 1, 2]


def test_presence_fills_short_gaps_and_extrapolates_only_for_residents():
    observed = ["..x...x...", "x....x....", "..x.x....."]
    user, day = np.nonzero(np.array([list(days) for days in observed]) == "x")
    records = Tracks({"user": user, "time": (MONDAY + day) * DAY_US})
    present = StudyPeriod(MONDAY + np.arange(10), "UTC").infer_presence(records, np.array([True, True, False]))
    assert ["".join(np.where(days, "x", ".")) for days in present] == ["xxxxxxxxxx", "x....x....", "..xxx....."]


def test_weights_sum_to_the_census_and_shrink_towards_neighbors():
    residents = np.array([10_000, 400, 500, np.nan])
    users = np.array([100, 1, 0, 7.0])
    weights = ExpansionWeights.from_census(residents, users, np.array([[0, 1], [1, 2]]))
    assert weights.by_block[:3] @ users[:3] == pytest.approx(10_900)
    assert weights.by_block[0] == pytest.approx(100, rel=0.07)
    assert 200 < weights.by_block[1] < 300  # between its own ratio, 400, and its neighbourhood's, 108
    assert weights.by_block[3] == weights.default == pytest.approx(10_900 / 101)


def test_user_observed_on_most_days_is_a_resident_without_a_detected_home():
    purpose = np.array([OTHER, HOME, OTHER, OTHER, OTHER])
    stays = Tracks({"user": np.array([0, 0, 1, 1, 2]), "purpose": purpose, "first_seen": np.zeros(5)})
    stays = stays.assign(last_seen=np.array([9, 1, 8, 2, 5]))
    is_long_term = np.array([False, True, False])
    assert find_home_stays(stays, np.full(3, UNKNOWN_SEGMENT), is_long_term).tolist() == [1, 2, -1]
    assert find_home_stays(stays, np.array([RESIDENT, COMMUTER, RESIDENT]), is_long_term).tolist() == [1, -1, 4]


def test_census_coverage_matches_analytic_values():
    coverage = measure_coverage(pd.DataFrame({"residents": [500, 300, 200], "users": [8, 2, 0]}))
    assert coverage == pytest.approx((1.0, 0.3, 0.2))


def test_subsampling_fit_recovers_unobserved_trips():
    """Each user has one stay of random length a day, which is detected if any record falls in it."""
    rng = np.random.default_rng(2)
    user_count, day_count = 600, 10
    quarter = np.arange(day_count * 96)
    departures = rng.integers(32, 64, (user_count, day_count)).repeat(96, axis=1)
    returns = departures + rng.geometric(1 / 4, (user_count, day_count)).repeat(96, axis=1)
    is_away = (quarter % 96 >= departures) & (quarter % 96 < returns)
    user, observed_quarter = np.nonzero(rng.random(is_away.shape) < rng.uniform(0.08, 0.4, (user_count, 1)))
    place = np.where(is_away[user, observed_quarter], 1 + observed_quarter // 96, 0)
    records = Tracks({"user": user, "time": MONDAY * DAY_US + observed_quarter * 15 * MINUTE_US, "place": place})

    def detect_trips(records):
        trips = records.take(mark_run_starts(records["user"], records["place"]) & (records["place"] > 0))
        trips = trips.assign(distance_m=np.zeros(len(trips)))
        return trips.assign(origin_purpose=np.full(len(trips), HOME), purpose=np.full(len(trips), OTHER))

    trip_counts = count_subsampled_trips(records, detect_trips)[1, 0]
    coverage = compute_temporal_coverage(
        records, np.ones((user_count, 24 * day_count)), StudyPeriod(MONDAY + np.arange(day_count), "UTC")
    )
    estimated = trip_counts[:, 0] @ compute_expansion_factors(
        coverage, np.array(fit_half_saturation(coverage, trip_counts))
    )
    assert trip_counts[:, 0].sum() < 0.6 * user_count * day_count
    assert estimated == pytest.approx(user_count * day_count, rel=0.08)


def test_expansion_factor_is_one_at_full_coverage_or_zero_parameter():
    assert compute_expansion_factors(np.array([1.0, 0.1]), np.array([0.3, 0.0])).tolist() == pytest.approx([1, 1])


def test_districts_are_compact_and_nested():
    x = np.array([0, 1, 10, 11, 100, 101, 110, 111.0])
    fine, coarse = (cluster_blocks(x, np.zeros(8), count) for count in (4, 2))
    assert pd.factorize(fine)[0].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert pd.factorize(coarse)[0].tolist() == [0, 0, 0, 0, 1, 1, 1, 1]


def test_finest_sufficient_groupings_are_suggested():
    shares = {("hour", None): 0.1, ("day", None): 0.4, ("period", None): 0.8, ("hour", 10): 0.6, ("day", 10): 0.75}
    shares |= {("period", 10): 1.0, ("hour", 3): 0.65, ("day", 3): 0.9}
    suggestions = find_coarser_groupings(
        {Grouping(by=by, districts=n): share for (by, n), share in shares.items()}, Grouping()
    )
    assert suggestions == {Grouping(by="period"): 0.8, Grouping(by="day", districts=10): 0.75}


def test_baseline_is_the_mean_of_other_days_of_the_same_type():
    people = np.repeat([10.0, 20, np.nan, 40, 90, 5], 24)[:, None]  # Monday to Saturday
    counts = HourlyPopulation(StudyPeriod(MONDAY + np.arange(6), "UTC"), people, people, people)
    assert set(counts.compute_baseline(0).ravel()) == {50}
    assert np.isnan(counts.compute_baseline(5)).all()
