"""trajcal's cleaners compared with fastmob and TransBigData on the same records."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import fastmob.preprocessing as fastmob
import numpy as np
import pandas as pd
import transbigdata

import trajcal
from benchmarks.diaries import compute_distances_m
from benchmarks.harness import (
    BenchmarkContext,
    Tables,
    clean_with_method,
    measure_call,
    read_records_with_truth,
)
from trajcal.base.tracks import mark_run_starts
from trajcal.cleaning.network import build_network, fit_network
from trajcal.cleaning.settings import CleanSettings
from trajcal.ingest.steps.reading import sample_records
from trajcal.mobility.diaries import fit_diary_model
from trajcal.mobility.steps.diaries import load_diary_builder

_PEERS: dict[str, Callable[[pd.DataFrame], Any]] = {
    "fastmob, 200 km/h and loops": lambda rows: fastmob.filter(
        rows, max_speed_kmh=200, include_loops=True, is_sorted=True
    ),
    "TransBigData drift filter": lambda rows: transbigdata.traj_clean_drift(
        rows, col=["uid", "datetime", "lng", "lat"]
    ),
}


def _to_site_ids(towers: pd.Series) -> pd.Series:
    """Strip the hyphen and digit that follow the site id in a simulated tower id."""
    return towers.str.replace(r"-\d$", "", regex=True)


def _evaluate_cleaning(rows: pd.DataFrame, cleaned: pd.DataFrame) -> dict[str, str]:
    is_same_user = ~mark_run_starts(rows["uid"].to_numpy())
    site, true_site = (_to_site_ids(towers) for towers in (cleaned["clean_tower_id"], rows["true_tower"]))
    is_wrong = site.ne(true_site)
    is_move = mark_run_starts(site.to_numpy()) & is_same_user
    is_true_move = mark_run_starts(true_site.to_numpy()) & is_same_user
    return {
        "Wrong tower": f"{is_wrong.mean():.1%}",
        "False moves per true move": f"{(is_move & ~is_true_move).sum() / is_true_move.sum():.2f}",
        "True moves kept": f"{is_move[is_true_move].mean():.1%}",
        "Correct records made wrong": f"{is_wrong[_to_site_ids(rows['tower_id']).eq(true_site)].mean():.1%}",
        "Mean error": f"{compute_distances_m(cleaned, '', rows, 'true_').mean():.0f} m",
    }


def benchmark_cleaning_accuracy(context: BenchmarkContext) -> Tables:
    """Compare cleaning accuracy. A record that another library drops takes the previous record's tower."""
    for city in (*context.find_public_data("radio_city"), context.get_city(1_000)):
        rows = read_records_with_truth(city)
        study = context.import_city(city)
        results = {method: clean_with_method(study, rows, method) for method in ("none", "rules", "hmm")}
        for name, peer in _PEERS.items():
            retained = pd.DataFrame(peer(rows[["uid", "datetime", "lng", "lat"]]))[["uid", "datetime"]].assign(
                kept=True
            )
            is_retained = rows[["uid", "datetime"]].merge(retained, how="left")["kept"].notna() | mark_run_starts(
                rows["uid"].to_numpy()
            )
            results[name] = (
                rows[["tower_id", "lon", "lat"]]
                .where(is_retained)
                .ffill()
                .rename(columns={"tower_id": "clean_tower_id"})
            )
        yield pd.DataFrame([{city.name: name} | _evaluate_cleaning(rows, result) for name, result in results.items()])


def benchmark_gps_error(context: BenchmarkContext) -> Tables:
    """Measure position error on one real driver's records, subsampled at several intervals and offsets."""
    for directory in context.find_public_data("hangzhou_gps"):
        rows = pd.read_csv(directory / "records.csv", parse_dates=["timestamp"]).join(
            pd.read_csv(directory / "truth.csv")
        )
        time_s = rows["timestamp"].to_numpy("M8[s]").astype(np.int64)
        table = []
        for interval_s, offsets_s in ((5, [0]), (60, range(0, 60, 10)), (300, range(0, 300, 50))):
            samples = [
                rows[mark_run_starts((time_s + offset_s) // interval_s)] if interval_s > 5 else rows
                for offset_s in offsets_s
            ]
            cleaned = [trajcal.clean_records(sample, time="timestamp") for sample in samples]
            raw_errors = [compute_distances_m(sample, "", sample, "true_") for sample in samples]
            cleaned_errors = [compute_distances_m(sample, "", sample, "true_") for sample in cleaned]
            medians = [np.median(errors) for errors in cleaned_errors]
            is_within_radius = np.concatenate(cleaned_errors) <= pd.concat(cleaned)["radius_m"]
            table.append(
                {
                    "Seconds between records": interval_s,
                    "Site, median m": np.median(np.concatenate(raw_errors)).round(),
                    "trajcal": np.median(np.concatenate(cleaned_errors)).round(),
                    "Range over starts": f"{min(medians):.0f}–{max(medians):.0f}",
                    "Site, 90th percentile": np.quantile(np.concatenate(raw_errors), 0.9).round(),
                    "trajcal, 90th percentile": np.quantile(np.concatenate(cleaned_errors), 0.9).round(),
                    "Within the radius": f"{is_within_radius.mean():.0%}",
                }
            )
        yield pd.DataFrame(table)


def benchmark_cleaning_speed(context: BenchmarkContext) -> Tables:
    """Measure throughput on sorted, in-memory records, on one core."""
    for city in (
        *context.find_public_data("radio_city"),
        *context.find_public_data("sector_city"),
        *context.find_public_data("call_city"),
    ):
        yield _measure_throughput(context, city)
    yield _measure_throughput(context, context.get_city(1_000))


def _measure_throughput(context: BenchmarkContext, city: Path) -> pd.DataFrame:
    rows = read_records_with_truth(city)[["uid", "datetime", "lng", "lat"]]
    diaries = trajcal.diaries(context.import_city(city))
    tracks = sample_records(diaries.load_parent("records"), len(rows))
    builder = load_diary_builder(diaries)
    towers = diaries.load_parent("records").load_parent("towers").read_frame("towers")

    def fit_models() -> None:
        build_network(fit_network(tracks, towers, builder.site_x, builder.site_y))
        fit_diary_model(cleaned, builder.period)

    cleaned = builder.clean_raw_tracks(tracks)
    methods: dict[str, Callable[[], Any]] = {
        "fastmob filter and compression": lambda: fastmob.compress(
            fastmob.filter(rows, max_speed_kmh=200, is_sorted=True)
        ),
        "TransBigData drift filter": lambda: _PEERS["TransBigData drift filter"](rows),
        "rules, records to trips": lambda: replace(builder, settings=CleanSettings(method="rules"))(tracks),
        "hmm, records to trips": lambda: builder(tracks),
        "hmm, the fit alone": fit_models,
    }
    rates = [(name, round(len(rows) / measure_call(method, 3)[1] / 1e6, 2)) for name, method in methods.items()]
    return pd.DataFrame(rates, columns=[f"{city.name}, {len(rows):,} records", "M records per CPU second"])
