"""A recipient of ordinary exports of a simulated city guesses one person's presence right at most six times in ten.

Each trial measures the error of the recipient's estimate against the exact table. The best guess between two cases
that differ by one person is then right with probability Φ(1 / (2 sd)), even if the recipient knows everyone else.
"""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import trajcal
from tests.support import TIMEZONE

pytestmark = pytest.mark.filterwarnings("ignore::trajcal.release.exporting.MostlySuppressedWarning")
MAX_ACCURACY = 0.6


@pytest.fixture(scope="module")
def studies(city, tmp_path_factory):
    """The city before and after the import of a file with one more person."""
    directory = tmp_path_factory.mktemp("recipient")
    records = pd.read_csv(city / "records.csv.gz", dtype=str)
    is_person = records["user_id"] == records["user_id"].value_counts().index[30]
    before = directory / "before"
    trajcal.import_records(before, records[~is_person], towers=city / "towers.csv", timezone=TIMEZONE)
    trajcal.build_blocks(before, roads=city / "roads.geojson", count=3)
    trajcal.clean(before, method="none")
    trajcal.count_people(before)
    after = shutil.copytree(before, directory / "after")
    trajcal.import_records(after, records[is_person])
    trajcal.update(after)
    return before, after


def set_noise_key(studies, key):
    for study in studies:
        (study / "noise.key").write_bytes(bytes([key]))
        (study / "versions.json").unlink(missing_ok=True)


def load_population(study, **options):
    table = trajcal.table(study, "population", **options)
    return table.set_index([name for name in ("block_id", "time") if name in table])


def compute_best_accuracy(errors):
    errors = pd.concat(errors).dropna()
    assert len(errors) >= 100
    return stats.norm.cdf(1 / (2 * errors.std()))


def test_exports_before_and_after_a_file_with_one_person(studies):
    set_noise_key(studies, 0)
    exact_before, exact_after = (load_population(study, individual=True)["people"] for study in studies)
    before = load_population(studies[0])["people"]
    shutil.copy(studies[0] / "versions.json", studies[1])
    after = load_population(studies[1])
    assert after.attrs["version"] == 2
    difference = (after["people"] - before).dropna()
    assert (difference != 0).mean() > 0.95
    assert compute_best_accuracy([difference - (exact_after - exact_before)]) <= MAX_ACCURACY


def test_six_hours_away_compared_with_the_other_days(studies):
    exact = load_population(studies[1], individual=True)["people"]
    errors = []
    for key in range(8):
        set_noise_key(studies, key)
        noise = (load_population(studies[1])["people"] - exact).dropna().reset_index()
        spans = noise.groupby(["block_id", noise["time"].dt.hour // 6, noise["time"].dt.date])["people"]
        means = spans.mean()[spans.size() == 6]
        days = means.groupby(level=[0, 1])
        errors.append(means - (days.transform("sum") - means) / (days.transform("size") - 1).replace(0, np.nan))
    assert compute_best_accuracy(errors) <= MAX_ACCURACY


def test_means_of_the_period_have_the_stated_noise_and_real_contributors(studies):
    exact = load_population(studies[1], by="period", individual=True)
    assert (exact["people"] < 10).any()
    errors = []
    for key in range(12):
        set_noise_key(studies, key)
        released = load_population(studies[1], by="period")
        assert (exact.loc[released.index, "people"] > 10).all() and (released["noise_sd"] > 2).all()
        errors.append(released["people"] - exact["people"])
    assert pd.concat(errors).std() > 2


def test_best_mean_of_many_zonings(studies):
    set_noise_key(studies, 0)
    exact = load_population(studies[1], individual=True)["people"]
    versions = [load_population(studies[1], districts=100 + index, min_users=1) for index in range(8)]  # same zones
    assert [version.attrs["version"] for version in versions] == list(range(1, 9))
    rows = pd.concat(versions)
    precision = rows["noise_sd"] ** -2
    mean = (rows["people"] * precision).groupby(level=[0, 1]).sum() / precision.groupby(level=[0, 1]).sum()
    assert compute_best_accuracy([(mean - exact)[exact > 20]]) <= MAX_ACCURACY

    pd.testing.assert_frame_equal(load_population(studies[1], districts=102, min_users=1), versions[2])
    assert load_population(studies[1], districts=102, recipient="University").attrs["version"] == 1
    assert load_population(studies[1], recipient=" UNIVERSITY").attrs["version"] == 2
