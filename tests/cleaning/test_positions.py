"""Coverage, places, positions, and the estimates from handovers."""

import numpy as np
import pandas as pd
import pytest

import trajcal
from tests.cleaning.networks import ROAD, clean_letter_tracks, make_geometric_network, make_letter_tracks
from tests.support import TIMEZONE
from trajcal.base.clock import to_day_number
from trajcal.base.tracks import concatenate_ranges
from trajcal.cleaning.causal_positions import estimate_causal_positions, find_last_site_positions, lookup_site_positions
from trajcal.cleaning.cleaners import clean_recent_records, clean_tracks
from trajcal.cleaning.corrections import KEPT, REASONS, explain_reason
from trajcal.cleaning.coverage import compute_strength, locate_place
from trajcal.cleaning.network import estimate_azimuths, estimate_variance_scales
from trajcal.cleaning.positions import IN_TRANSIT, smooth_route
from trajcal.cleaning.settings import CleanSettings
from trajcal.cleaning.steps import CLEAN
from trajcal.cleaning.steps.network import load_cleaning_network

# 25 sites on a square 1 km grid, numbered row by row. The centre site, at the origin, is M.
GRID_Y, GRID_X = np.mgrid[-2_000:2_001:1_000, -2_000:2_001:1_000].reshape(2, -1).astype(float)
CENTER_SITE = 12


def make_grid_coverage(**antenna):
    """Return the grid's coverage, with the `antenna` values at its centre site."""
    columns = {name: np.where(np.arange(25) == CENTER_SITE, value, np.nan) for name, value in antenna.items()}
    return make_geometric_network(GRID_X, GRID_Y, **columns).coverage


def test_an_antenna_loses_three_decibels_at_half_its_beam_width():
    antennas = make_grid_coverage(azimuth=90, beam_width=60).antennas
    boresight = compute_strength(antennas, CENTER_SITE, 1_000.0, 0.0)
    beam_edge = compute_strength(antennas, CENTER_SITE, 1_000 * np.cos(np.pi / 6), 500.0)
    assert 3.8 * np.log(boresight / beam_edge) == pytest.approx(3, abs=0.06)
    assert 3.8 * np.log(boresight / compute_strength(antennas, CENTER_SITE, 10_000.0, 0.0)) == pytest.approx(
        35, abs=0.1
    )


@pytest.mark.parametrize("azimuth", [0, 90, 135, 250])
def test_coverage_centroid_lies_along_the_azimuth(azimuth):
    coverage = make_grid_coverage(azimuth=azimuth)
    bearing = np.degrees(np.arctan2(coverage.x[CENTER_SITE], coverage.y[CENTER_SITE]))
    assert abs((bearing - azimuth + 180) % 360 - 180) < 15
    assert 250 < np.hypot(coverage.x[CENTER_SITE], coverage.y[CENTER_SITE]) < 700


def test_narrow_beam_and_short_range_reduce_coverage():
    default = make_grid_coverage(azimuth=0)
    assert make_grid_coverage(azimuth=0, beam_width=25).area[CENTER_SITE] < 0.6 * default.area[CENTER_SITE]
    assert make_grid_coverage(azimuth=0, range_m=200).y[CENTER_SITE] < 0.6 * default.y[CENTER_SITE]
    assert make_grid_coverage().area[CENTER_SITE] == pytest.approx(1_000**2, rel=0.05)


def test_place_lies_between_its_towers_and_nearer_the_more_frequent():
    coverage = make_grid_coverage()
    towers = np.array([CENTER_SITE, CENTER_SITE + 1], np.int32)
    x, y, variance = locate_place(coverage, towers, np.array([20.0, 20.0]))
    assert (x, y) == pytest.approx((500, 0), abs=50)
    assert variance < coverage.variance[CENTER_SITE]
    assert 150 < locate_place(coverage, towers, np.array([20.0, 2.0]))[0] < x - 30


@pytest.mark.parametrize("spacing_km", [0.3, 1, 8])
def test_long_runs_at_three_adjacent_towers_form_one_place(spacing_km):
    letters = ("MMMMMMNMNNNNNMNNRRMRRRNM" * 2 + "AAAAAAAA") * 4
    cleaned = clean_tracks(
        make_letter_tracks(letters), make_geometric_network(GRID_X * spacing_km, GRID_Y * spacing_km), CleanSettings()
    )
    at_home = np.array(list(letters)) != "A"
    assert set(cleaned["place"][at_home]) == {0} and set(cleaned["place"][~at_home]) == {1}
    assert 150 < cleaned["x"][0] / spacing_km < 700 and 150 < cleaned["y"][0] / spacing_km < 700


@pytest.mark.parametrize(
    ("letters", "minutes", "is_stay"),
    [
        ("AAAMYYY", [0, 60, 120, 300, 480, 540, 600], False),  # on the line between two stays
        ("AAAMAAA", [0, 60, 120, 300, 480, 540, 600], True),  # round trip
        ("MMMAAMYYY", [-900, -800, -700, 60, 120, 300, 480, 540, 600], True),  # on the line, but a known place
        ("MMMAAMYYY", [-900, -800, -700, 60, 120, 128, 136, 540, 600], False),  # known, but with no time to stop
    ],
)
def test_single_observation_is_classified_as_stay_or_transit(letters, minutes, is_stay):
    place = clean_letter_tracks(letters, minutes=np.array(minutes))["place"]
    assert (place[letters.rindex("M")] != IN_TRANSIT) == is_stay


def test_smoother_matches_gaussian_process_regression():
    rng = np.random.default_rng(0)
    seconds = np.cumsum(rng.integers(5, 60, 12))
    x, y = rng.normal(0, 300, (2, 12)) + 10 * seconds
    measurement_variance = rng.uniform(100, 400, 12) ** 2
    # An initial position, a constant velocity and integrated white noise define a Gaussian process.
    elapsed = (seconds - seconds[0]).astype(float)
    early, late = np.minimum.outer(elapsed, elapsed), np.maximum.outer(elapsed, elapsed)
    prior = 1e10 + 15**2 * early * late + 0.5 * early**2 * (late / 2 - early / 6)
    expected = x[0] + prior @ np.linalg.solve(prior + np.diag(measurement_variance), x - x[0])
    smooth_route(seconds * 1_000_000, x, y, np.ones(12), measurement_variance)
    assert x == pytest.approx(expected, abs=0.05)


@pytest.fixture(scope="module")
def cleaned_city(prepared):
    cleaned = CLEAN.get_or_build(prepared)
    return cleaned.read_user_tracks("records", 0, cleaned.shard_bounds[-1]), load_cleaning_network(cleaned)


@pytest.mark.parametrize("method", ["hmm", "rules", "none"])
def test_reason_kept_implies_the_position_of_the_serving_site(cleaned_city, method):
    tracks, network = cleaned_city
    cleaned = clean_tracks(tracks, network, CleanSettings(method=method))
    shift = np.hypot(cleaned["x"] - network.swaps.x[tracks["site"]], cleaned["y"] - network.swaps.y[tracks["site"]])
    is_kept = cleaned["reason"] == KEPT
    assert (shift[is_kept] < 0.01).all()
    assert is_kept.all() == (method == "none")


def test_every_reason_has_an_explanation():
    assert explain_reason("oscillation", "home") == "At home, served by a neighbouring tower."
    assert all(explain_reason(reason, "").startswith("In transit") for reason in REASONS)


@pytest.mark.parametrize("seed", range(3))
def test_causal_estimates_do_not_depend_on_later_records(cleaned_city, seed):
    tracks, network = cleaned_city
    rows = concatenate_ranges(tracks.offsets[:-1], np.random.default_rng(seed).integers(1, tracks.lengths + 1))

    def estimate_causally(records):
        causal = clean_tracks(records, network, CleanSettings())["causal"]
        position = estimate_causal_positions(
            records.offsets, records["time"], records["tower"], causal, network.coverage
        )
        return np.column_stack([causal, *position])

    assert np.array_equal(estimate_causally(tracks.take(rows)), estimate_causally(tracks)[rows])


def test_later_records_get_the_last_position_of_their_site():
    earlier = make_letter_tracks("AABAB", "B")
    earlier = earlier.assign(causal=earlier["site"])
    x, y = (centroids.astype(np.float32)[earlier["tower"]] for centroids in (ROAD.coverage.x, ROAD.coverage.y))
    x[[1, 3]] = 11, 12  # the first user's A has had two places, and B none
    site_positions = find_last_site_positions(earlier, x, y, ROAD.coverage)
    later = make_letter_tracks("CB", "A").assign(causal=np.array([0, 1, 0], np.int32))
    later_x, _ = lookup_site_positions(later, site_positions, ROAD.coverage)
    assert later_x == pytest.approx([12, ROAD.coverage.x[1], ROAD.coverage.x[0]])


def test_recent_records_match_frozen_places_with_or_without_a_lead_in():
    tracks = make_letter_tracks("AAAAAAKKKKKKAAAAAA" + "AAKKKKUUUU")
    is_recent = np.arange(len(tracks)) >= 18
    frozen = clean_tracks(tracks.take(~is_recent), ROAD, CleanSettings())
    frozen = frozen.assign(place=5 - frozen["place"], x=frozen["x"] + np.float32(3))  # unlike a fresh cleaning
    at_a, at_k = frozen["place"][[0, 6]]
    for lead_in_start in tracks["time"][[0, 12, 18]]:
        recent = clean_recent_records(frozen, tracks.take(is_recent), lead_in_start, ROAD, CleanSettings())
        assert recent["place"][:6].tolist() == [at_a] * 2 + [at_k] * 4
        assert recent["x"][[0, 2]].tolist() == frozen["x"][[0, 6]].tolist()
        assert (recent["place"][6:] > 5).all()


def test_missing_azimuths_are_estimated_from_handovers(cleaned_city, prepared):
    network = CLEAN.get_or_build(prepared).load_parent("network")
    towers = network.read_frame("cells")
    estimated = estimate_azimuths(cleaned_city[0], towers.assign(azimuth=np.nan), network.read_frame("sites"))[
        "azimuth"
    ]
    error = ((estimated - towers["azimuth"] + 180) % 360 - 180).abs().dropna()
    assert len(error) > 150 and error.median() < 45  # random azimuths would give 90
    assert estimated[towers["azimuth"].isna()].isna().all()
    assert network.summary["learned_azimuths"] == 0


def test_distant_handovers_increase_the_variance_scale():
    tracks = make_letter_tracks(*["MKMOMCMW"] * 30, *["GHGFGBGL"] * 60, minutes=1)
    variance_scale = estimate_variance_scales(tracks, make_grid_coverage())
    assert variance_scale[CENTER_SITE] > 2 > 1.3 > variance_scale[6]


@pytest.fixture
def days(city):
    records = pd.read_csv(city / "records.csv.gz").query("user_id < 'sim0000020'")
    return [rows for _, rows in records.groupby(records["timestamp"].str[:10])]


def get_network_artifact(study):
    return CLEAN.get_or_build(trajcal.Study(study)).load_parent("network")


def test_network_fit_excludes_test_days(city, days, tmp_path):
    scrambled = [rows.assign(tower_id=rows["tower_id"].to_numpy()[::-1]) for rows in days[6:]]
    for name, rows in (("true", days), ("scrambled", days[:6] + scrambled)):
        trajcal.import_records(tmp_path / name, pd.concat(rows), towers=city / "towers.csv", timezone=TIMEZONE)
    for table in ("cells", "swaps"):
        pd.testing.assert_frame_equal(
            get_network_artifact(tmp_path / "true").read_frame(table),
            get_network_artifact(tmp_path / "scrambled").read_frame(table),
        )

    before = trajcal.clean(tmp_path / "true", stay_minutes=25)
    trajcal.split(tmp_path / "true", test_from="2024-03-11")
    assert CLEAN.get_current(trajcal.Study(tmp_path / "true")).settings == before.settings
    assert max(get_network_artifact(tmp_path / "true").summary["days"]) == to_day_number(
        pd.Timestamp("2024-03-10").date()
    )
    trajcal.split(tmp_path / "true", test_from="2024-03-07")
    assert max(get_network_artifact(tmp_path / "true").summary["days"]) == to_day_number(
        pd.Timestamp("2024-03-06").date()
    )
    assert CLEAN.get_current(trajcal.Study(tmp_path / "true")).settings["stay_minutes"] == 25


def test_new_day_reuses_the_fit_but_erasure_or_explicit_cleaning_refits(city, days, tmp_path):
    study = tmp_path / "study"
    trajcal.import_records(study, pd.concat(days[:6]), towers=city / "towers.csv", timezone=TIMEZONE)
    first = get_network_artifact(study)
    trajcal.import_records(study, days[6])
    assert get_network_artifact(study).read_frame("swaps").equals(first.read_frame("swaps"))
    refitted = trajcal.clean(study).load_parent("network").summary
    assert len(refitted["days"]) == len(first.summary["days"]) + 1
    trajcal.erase(study, ["sim0000003"])
    assert get_network_artifact(study).summary["sampled_records"] < refitted["sampled_records"]
