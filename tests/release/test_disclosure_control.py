"""Contribution bounds, the noisy threshold, Gaussian noise and the version ledger, on synthetic tables."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from trajcal.people.aggregation import aggregate_draws, compute_count_columns, merge_aggregates
from trajcal.people.disclosure_control import DisclosureControl, add_missing_bounds
from trajcal.release.version_ledger import VersionLedger

CONTROL = DisclosureControl(b"a test's secret")
FIRST_VERSION_SD = 12**0.5  # of the version's noise, 2 √2, and the revision's, 2


def make_exact_table(users, weight=1.0):
    """Return a table with one row for each number of users. Each user contributes `weight`."""
    people = weight * np.array(users)
    columns = {"people": people, "users": users, "people_clipped": people, "people_bound": weight}
    return add_missing_bounds(pd.DataFrame({"zone": np.arange(len(users)), **columns}), ["people"])


def release_people(table, control=CONTROL):
    return control.release_rows(table, ["zone"], ["people"])[0]


def count_trips(trips_by_user, weights, divisor=1.0):
    """Return the count columns of one row, from two shards of users."""
    shards = []
    for users in np.array_split(np.arange(len(weights)), 2):
        user = np.repeat(users, np.array(trips_by_user)[users])
        user_weights = np.array(weights, float)[users, None]
        shards.append(aggregate_draws(np.zeros((len(user), 1), np.int64), user, user_weights, np.ones(len(user))))
    return pd.DataFrame(compute_count_columns(merge_aggregates(shards), "trips", divisor)).iloc[0]


def test_courier_is_clipped_to_the_bound_of_the_table():
    row = count_trips([2] * 500 + [20], [4] * 500 + [8])
    assert row[["trips", "trips_clipped", "trips_bound"]].tolist() == [4_160, 4_016, 16]


def test_users_who_pass_once_do_not_lift_a_mean_over_the_threshold():
    row = count_trips([1] * 34, [1] * 34, divisor=170)
    assert row[["trips", "users", "contributors", "trips_bound"]].tolist() == pytest.approx([0.2, 34, 0.2, 1])


@pytest.mark.parametrize(("version", "expected"), [(1, [0, 0.1, 0.5, 0.6, 1]), (3, [0, 0.04, 0.2, 0.24, 0.41])])
def test_one_user_changes_the_probability_of_release_by_at_most_a_tenth(version, expected):
    users = np.repeat([10, 11, 15, 16, 20], 2_000)
    zones = release_people(make_exact_table(users), replace(CONTROL, version=version))["zone"]
    assert np.bincount(zones // 2_000) / 2_000 == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("weight", [1.0, 7.0])
def test_noise_is_normal_with_the_stated_deviation(weight):
    table = release_people(make_exact_table([40] * 4_000, weight))
    assert list(table) == ["zone", "people", "min_users", "noise_sd_users", "noise_sd"]
    assert table["noise_sd"].to_numpy() == pytest.approx(FIRST_VERSION_SD * weight, rel=0.005)
    assert stats.kstest((table["people"] / weight - 40) / FIRST_VERSION_SD, "norm").statistic < 0.04


def test_noise_does_not_depend_on_the_other_rows():
    table = make_exact_table([40] * 50)
    all_rows = release_people(table)
    assert release_people(table.iloc[30:10:-1])["people"].tolist() == all_rows["people"][11:31].tolist()
    assert release_people(table, DisclosureControl(b"another secret"))["people"].ne(all_rows["people"]).mean() > 0.9


def test_revisions_can_be_neither_averaged_nor_subtracted():
    table = make_exact_table([40] * 1_000)
    values = np.array([release_people(table, replace(CONTROL, revision=str(index)))["people"] for index in range(20)])
    assert values.mean(axis=0).std() > 2.7 and (values[0] - values[1]).std() > 2.7


def test_suppressed_total_has_noise():
    table = make_exact_table([40, 6])
    totals = [DisclosureControl(bytes([key])).release_rows(table, ["zone"], ["people"])[1] for key in range(60)]
    assert np.mean(totals) == pytest.approx(6, abs=1.2) and np.std(totals) > 2.5


def test_interval_covers_the_exact_count_without_disclosing_its_own_width():
    table = make_exact_table([25] * 2_000).assign(high=25.0)
    result = release_people(table)
    assert ((result["low"] <= 25) & (result["high"] >= 25)).mean() == pytest.approx(0.95, abs=0.025)
    table.loc[0, "high"] = 90  # a dominant user
    pd.testing.assert_frame_equal(release_people(table), result)


def test_integer_dtype_is_preserved_and_full_suppression_gives_no_rows():
    assert release_people(make_exact_table([20] * 5, 3))["people"].dtype == np.int64
    assert release_people(make_exact_table([3] * 5).assign(high=9.0)).empty


def test_no_two_versions_of_a_day_share_a_number():
    ledger = VersionLedger({})
    requests = [("a", ["Mon"]), ("total", ["Mon", "Tue"]), ("b", ["Tue"]), ("c", ["Tue"]), ("total", ["Mon", "Tue"])]
    numbers = []
    for version_id, days in requests:
        numbers.append(ledger.find_version_number(version_id, days))
        ledger.add_version(version_id, days, numbers[-1])
    assert numbers == [1, 2, 1, 3, 2]
