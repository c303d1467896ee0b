import numpy as np
import pandas as pd
import pytest
import torch

import trajcal
from tests.support import format_sites, make_tracks
from trajcal import InputError
from trajcal.base.days import SLOTS_PER_DAY
from trajcal.base.tracks import Tracks
from trajcal.mobility.slots import as_visits
from trajcal.prediction.multi_step.backtest import predict_last_week, run_backtest, score_days
from trajcal.prediction.multi_step.decoding import decode_days
from trajcal.prediction.multi_step.features import find_occupied_slots
from trajcal.prediction.multi_step.forecast import MultiStepForecaster
from trajcal.prediction.multi_step.metrics import compute_dtw, compute_geo_bleu
from trajcal.prediction.multi_step.network import MultiStepNetwork, fit_network

XY = np.column_stack([np.arange(8) * 5_000.0, np.zeros(8)])


def make_slots(*users, minutes=30, fill_stays=False):
    return find_occupied_slots(as_visits(make_tracks(*users, minutes=minutes), "UTC"), fill_stays=fill_stays)


def compute_reference_geo_bleu(proximity):
    """Compute GEO-BLEU directly from its definition."""
    precisions = []
    for n in range(1, min(3, len(proximity)) + 1):
        size = len(proximity) - n + 1
        pairs = {(i, j): np.prod(proximity[range(i, i + n), range(j, j + n)]) for i in range(size) for j in range(size)}
        total = 0
        while pairs:
            best = max(pairs, key=pairs.get)
            total += pairs[best]
            pairs = {pair: value for pair, value in pairs.items() if pair[0] != best[0] and pair[1] != best[1]}
        precisions.append(total / size)
    return np.prod(precisions) ** (1 / len(precisions))


def test_geo_bleu_and_dtw_match_reference_values():
    rng = np.random.default_rng(0)
    for size in [1, 2, *rng.integers(3, 12, 30)]:
        proximity = rng.integers(4, size=(size, size)) / 3  # with many ties
        assert compute_geo_bleu(proximity) == pytest.approx(compute_reference_geo_bleu(proximity))
    assert compute_dtw(np.abs(np.subtract.outer([0.0, 0, 3], [0.0, 3, 4]))) == 1
    one_grid_step_off = score_days(make_slots("A"), np.array([1]), XY / 10)
    assert one_grid_step_off == pytest.approx({"top1": 0, "geo_bleu": np.exp(-0.5), "dtw_km": 0.5})


def test_stays_are_filled_within_a_day_and_gaps_between_places_are_not():
    slots = make_slots("AABBB", minutes=np.array([0, 90, 180, 1_410, 1_500]), fill_stays=True)
    assert format_sites(slots["place"]) == "AAAA" + "B" * 43
    assert slots["slot"].tolist() == [0, 1, 2, 3, *range(6, 48), 2]


def test_last_week_baseline_falls_back_to_the_previous_day():
    days = make_slots("ABCDEFGHAA", minutes=1_440)
    for cutoff, expected in ((8, "BC"), (3, "CC")):
        first_day = days["day"][cutoff]
        assert (
            format_sites(predict_last_week(days.take(slice(cutoff)), days.take(slice(cutoff, cutoff + 2)), first_day))
            == expected
        )


def test_trained_network_outperforms_untrained_network_and_last_week():
    """Each user works at one place on weekdays, except at one hour on Fridays. A fifth of the slots are noise."""
    rng = np.random.default_rng(0)
    workday = "A" * 9 + "B" * 8 + "A" * 7
    week = workday * 4 + "A" * 9 + "BBCCCBBB" + "A" * 7 + "A" * 48
    schedule = np.array([ord(letter) - ord("A") for letter in week * 5])
    users = (
        format_sites(np.where(rng.random(len(schedule)) < 0.2, rng.integers(8, size=len(schedule)), schedule))
        for _ in range(3)
    )
    slots = make_slots(*users, minutes=60)
    cutoff = int(slots["day"].max()) - 6
    network = fit_network(slots.take(slots["day"] < cutoff), XY, 7 * SLOTS_PER_DAY, 0, torch.device("cpu"))
    trained, untrained = (
        run_backtest(MultiStepForecaster(candidate, XY, False), slots, cutoff).set_index("method")
        for candidate in (network, MultiStepNetwork())
    )
    assert trained["top1"]["Forecast"] > untrained["top1"]["Forecast"] + 1 > trained["top1"]["Same as last week"] + 5
    assert trained["people_error_pct"].idxmin() == "Forecast"


def test_decoding_selects_a_daily_stop_with_a_varying_time():
    days = np.arange(20)
    slot = np.tile(np.arange(16, 19), 20)
    past = Tracks(
        {"user": 0 * slot, "day": days.repeat(3), "slot": slot, "place": (slot == 16 + days.repeat(3) % 3) * 1}
    )
    probabilities = np.tile([1.0, 0.0], (1, SLOTS_PER_DAY, 1))
    probabilities[0, 16:19] = [0.6, 0.4]
    assert decode_days(probabilities, np.array([21]), np.arange(2), past, XY).sum() == 1


def make_commuter_visits(timezone, first, last):
    times = pd.date_range(first, last, freq="h", tz=timezone)
    place = np.where((times.hour >= 9) & (times.hour < 17), "work", "home")
    return pd.concat(pd.DataFrame({"user": user, "time": times, "place": place}) for user in ("a", "b"))


@pytest.mark.parametrize(
    ("timezone", "last", "slots"), [("Europe/Berlin", "2024-10-26", 50), ("America/Santiago", "2024-09-07", 46)]
)
def test_days_ahead_cover_each_local_slot_when_the_clocks_change(timezone, last, slots, tmp_path):
    visits = make_commuter_visits(timezone, str((pd.Timestamp(last) - pd.Timedelta(days=4)).date()), f"{last} 20:00")
    trajcal.import_records(tmp_path, visits, visits=True, timezone=timezone)
    summary = trajcal.predict(tmp_path, days=2).summary
    assert (summary["slots"], summary["run"], summary["held_out"][0]["top1"]) == (slots + 48, None, 100)
    forecast = trajcal.table(tmp_path, "next", individual=True)
    best = forecast.query("rank == 1 and user_id == 'a'").set_index("time")["block_id"]
    assert len(best) == slots + 48 and best.index[-1].strftime("%H:%M") == "23:30"
    assert set(best.index.minute) == {0, 30} and set(best.index.second) == {0}
    assert set(best.between_time("10:00", "15:30")) == {"work"} and set(best.between_time("19:00", "7:00")) == {"home"}
    assert forecast.groupby(["user_id", "time"])["probability"].sum().between(0.8, 1 + 1e-6).all()
    people = trajcal.table(tmp_path, "expected", individual=True).groupby("time")["people"].sum()
    assert people.tolist() == pytest.approx([2] * (slots // 2 + 24), abs=1e-4)


def test_named_run_predicts_after_new_places_are_imported(tmp_path):
    trajcal.import_records(
        tmp_path, make_commuter_visits("UTC", "2024-03-04", "2024-03-08"), visits=True, timezone="UTC"
    )
    run = trajcal.train(tmp_path, model="markov")
    trajcal.train(tmp_path, model="stay")
    later = pd.DataFrame({"user": ["a", "b", "c"], "time": "2024-03-08 01:00", "place": ["cafe", "home", "cafe"]})
    trajcal.import_records(tmp_path, later, visits=True)
    summary = trajcal.predict(tmp_path, run=run.id).summary
    assert (summary["method"], summary["users"], summary["time"]) == (
        "habits and markov",
        3,
        "2024-03-08T01:30:00+00:00",
    )
    forecast = trajcal.table(tmp_path, "next", individual=True).groupby("user_id")["block_id"].agg(list)
    assert (forecast["b"], forecast["c"]) == (["home", "work"], ["cafe"])
    with pytest.raises(InputError, match="only the next slot"):
        trajcal.predict(tmp_path, run=run.id, days=1)


def test_a_single_visit_can_be_forecast(tmp_path):
    trajcal.import_records(
        tmp_path, make_commuter_visits("UTC", "2024-03-04", "2024-03-04")[:1], visits=True, timezone="UTC"
    )
    assert "held_out" not in trajcal.predict(tmp_path, days=1).summary
    assert set(trajcal.table(tmp_path, "next", individual=True)["block_id"]) == {"home"}
