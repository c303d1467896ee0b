"""Site correction. Each letter is a record: sites A to Y are 400 m apart on a road, and Z is 20 km from it."""

import numpy as np
import pandas as pd
import pytest

import trajcal
from tests.cleaning.networks import ROAD, ROAD_SITES, clean_letter_tracks, make_geometric_network
from tests.support import MONDAY_US, TIMEZONE, format_sites, make_tracks
from trajcal.base.clock import SECOND_US
from trajcal.base.tracks import Tracks, mark_run_starts
from trajcal.cleaning.cleaners import clean_tracks
from trajcal.cleaning.corrections import REASONS
from trajcal.cleaning.hmm_parameters import build_swap_model, compute_swap_probability
from trajcal.cleaning.network import estimate_swaps
from trajcal.cleaning.settings import CleanSettings


def clean_letters(*letters, minutes=30, **settings):
    """Return the cleaned sites, and the reasons of the records whose site changed."""
    result = clean_letter_tracks(*letters, minutes=minutes, **settings)
    changed = result["clean"] != result["site"]
    return format_sites(result["clean"]), {REASONS[reason] for reason in result["reason"][changed]}


@pytest.mark.parametrize(
    ("letters", "minutes", "expected"),
    [
        ("AABAA", [0, 15, 15.5, 16, 30], ("AAAAA", {"stable period"})),
        ("AAZB", [0, 15, 16, 60], ("AAAB", {"stable period"})),
        ("AZB", [0, 4, 8], ("AAB", {"impossible speed"})),
        ("AZB", [0, 10, 20], ("AZB", set())),
        ("ABABB", [0, 1, 2, 3, 60], ("AAAAB", {"cycle"})),
        ("BABAA", [0, 1, 2, 3, 60], ("BBBBA", {"cycle"})),
        ("ABA", [0, 3, 6], ("ABA", set())),
        ("ABCDE", [0, 1, 2, 3, 4], ("ABCDE", set())),
    ],
)
def test_rules_correct_the_expected_records(letters, minutes, expected):
    assert clean_letters(letters, minutes=np.array(minutes), method="rules") == expected


def test_rule_thresholds_apply_and_users_are_independent():
    assert clean_letters("ABA", minutes=3, method="rules", cycle_minutes=6)[0] == "AAA"
    assert clean_letters("AB", "AC", minutes=1, method="rules")[0] == "ABAC"


def test_oscillation_of_a_stationary_phone_is_removed():
    assert clean_letters("CCCBCCDCCBBCCCDCCFCCCBCC") == ("C" * 24, {"oscillation"})
    assert clean_letters("CCCCCCCCZCCCCCCCC", minutes=2)[0] == "C" * 17


def test_real_trips_are_preserved():
    for letters in ("AAAAAAAAHPWWWWWWWWWWPHAAAAAAAA", "AAAAAAWWWAAAAAA", "AAAAAKKUDDQXHHMBTTAAAAA"):
        assert clean_letters(letters) == (letters, set())


def test_nothing_is_inferred_across_long_gaps():
    assert (
        clean_letters("CCCCBCCCC", minutes=np.array([0, 30, 60, 90, 600, 1_200, 1_230, 1_260, 1_290]))[0] == "CCCCBCCCC"
    )


def test_route_is_smoothed_and_jump_is_corrected():
    seconds = np.arange(0, 900, 5)
    true_x = 10.0 * seconds
    site = np.round(true_x / 400).astype(np.int32)
    site[90] = 25
    tracks = Tracks({"user": 0 * site, "time": MONDAY_US + seconds * SECOND_US, "site": site, "tower": site})
    result = clean_tracks(tracks, ROAD, CleanSettings())
    assert REASONS[result["reason"][90]] == "jump"
    assert np.abs(result["y"]).max() < 1
    assert np.std(result["x"] - true_x) < 0.5 * np.std(np.round(true_x / 400) * 400 - true_x)


def test_frequent_swaps_raise_the_swap_probability():
    swaps = estimate_swaps(make_tracks(*["KKKKKNKKKKNKKKKKKNKKKK" * 3] * 30), ROAD_SITES)
    assert swaps[["site", "other"]].to_numpy().tolist() == [[10, 13]]
    fitted_model = build_swap_model(ROAD_SITES, swaps)
    assert compute_swap_probability(fitted_model, 10, 13) > 0.6 > 0.1 > compute_swap_probability(ROAD.swaps, 10, 13)


def test_user_with_thousands_of_towers_is_decoded():
    rng = np.random.default_rng(0)
    network = make_geometric_network(*rng.uniform(0, 30_000, (2, 5_000)))
    true_site = rng.integers(5_000, size=5_000).repeat(20).astype(np.int32)
    site = np.where(np.arange(100_000) % 20 == 10, (true_site + 1) % 5_000, true_site)
    tracks = Tracks(
        {"user": 0 * site, "time": MONDAY_US + np.arange(100_000) * 600 * SECOND_US, "site": site, "tower": site}
    )
    assert (clean_tracks(tracks, network, CleanSettings())["clean"] == true_site).mean() > 0.99


def test_default_method_halves_the_tower_error_in_a_simulated_city(city, prepared):
    truth = pd.read_csv(city / "records.csv.gz").join(pd.read_parquet(city / "truth.parquet"))
    truth["time"] = pd.to_datetime(truth["timestamp"]).dt.tz_localize(TIMEZONE)
    rows = trajcal.table(prepared, "records", individual=True).merge(truth)
    assert len(rows) == len(truth)
    assert rows["clean_tower_id"].ne(rows["true_tower"]).mean() < 0.5 * rows["tower_id"].ne(rows["true_tower"]).mean()
    is_move, is_true_move = (mark_run_starts(rows[name].to_numpy()) for name in ("clean_tower_id", "true_tower"))
    assert is_move[is_true_move].mean() > 0.8
    assert (is_move & ~is_true_move).sum() < 0.3 * is_true_move.sum()


@pytest.mark.parametrize("method", ["hmm", "rules"])
def test_result_is_invariant_to_row_order_files_shards_and_threads(city, tmp_path, monkeypatch, method):
    rng, records = np.random.default_rng(0), pd.read_csv(city / "records.csv.gz", nrows=8_000)
    simultaneous = records.sample(300, random_state=rng).assign(
        tower_id=records["tower_id"].sample(300, random_state=rng).to_numpy()
    )
    records, results = pd.concat([records, simultaneous]), []
    for name, file_count, users_per_shard, thread_count in (
        ("one", 1, 10**6, 1),
        ("many", 3, int(rng.integers(3, 12)), 4),
    ):
        monkeypatch.setattr("trajcal.study.shards.USERS_PER_SHARD", users_per_shard)
        monkeypatch.setattr("trajcal.ingest.staging.ShardSorter.rows_per_chunk", 100 * users_per_shard)
        monkeypatch.setenv("TRAJCAL_THREADS", str(thread_count))
        shuffled = records.sample(frac=1, random_state=rng)
        for part in range(file_count):
            trajcal.import_records(
                tmp_path / name, shuffled[part::file_count], towers=city / "towers.csv", timezone=TIMEZONE
            )
        assert (trajcal.clean(tmp_path / name, method=method).shard_count > 1) == (name == "many")
        table = trajcal.table(tmp_path / name, "records", individual=True)
        results.append(table.sort_values("user_id", kind="stable", ignore_index=True))
    assert results[0].duplicated(["user_id", "time"]).sum() > 250
    pd.testing.assert_frame_equal(*results)
