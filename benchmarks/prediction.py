"""Accuracy of every next-place model on every data set, training time on check-ins, and multi-day forecasts."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import trajcal
from benchmarks.harness import TIMEZONE, BenchmarkContext, Tables
from trajcal.prediction.registry import MODELS


def _iter_studies(context: BenchmarkContext) -> Iterator[tuple[str, trajcal.Study]]:
    for directory in context.find_public_data("hangzhou"):
        trajcal.import_records(study := context.reset_study("study"), directory / "movement.csv", timezone=TIMEZONE)
        trajcal.build_blocks(study, roads=directory / "roads.shp")
        yield directory.name, study
    for directory in (*context.find_public_data("geolife"), *context.find_public_data("yjmob")):
        trajcal.import_records(
            study := context.reset_study("study"), directory / "visits.csv", visits=True, timezone="UTC"
        )
        yield directory.name, study
    if not context.data_directory:
        study = context.import_city(context.get_city(1_000))
        trajcal.build_blocks(study, roads=context.get_city(1_000) / "roads.geojson", count=200)
        yield "simulated", study


def benchmark_models(context: BenchmarkContext, seed_count: int = 3) -> Tables:
    """Evaluate every model with its defaults. Neural models report the mean and range over seeds."""
    for name, study in _iter_studies(context):
        has_coordinates = study.list_artifacts("towers")[0].read_frame("sites")["lon"].notna().all()
        targets = context.find_public_data(f"{name}/targets.csv")
        rows = []
        for model, entry in MODELS.items():
            if has_coordinates or model != "pmm":
                runs = (
                    _train_and_test(study, model, seed, *targets)
                    for seed in range(seed_count if entry.is_neural else 1)
                )
                rows.append({name: model, **pd.DataFrame(runs).apply(_format_mean_and_range)})
        yield pd.DataFrame(rows)


def _train_and_test(study: trajcal.Study, model: Any, seed: int, targets: Path | None = None) -> dict[str, float]:
    """Return a run's metrics on the published `targets`, or else on every test visit."""
    run = trajcal.train(study, model=model, seed=seed)
    predictions = trajcal.table(study, "predictions", individual=True)
    if targets:
        target_rows = pd.read_csv(targets, dtype={"user_id": str})
        predictions = predictions.merge(
            target_rows.assign(time=pd.to_datetime(target_rows["timestamp"], utc=True))[["user_id", "time"]]
        )
    ranks = {"All": predictions["rank"], "Moves": predictions["move_rank"].dropna()}
    accuracies = {f"{subset} @{k}": 100 * rank.le(k).mean() for subset, rank in ranks.items() for k in (1, 5, 10)}
    return accuracies | {"Training s": run.summary.get("training_s", 0.0)}


def _format_mean_and_range(values: pd.Series) -> str:
    return f"{values.mean():.1f}" + (f" ({values.min():.1f} to {values.max():.1f})" if len(values) > 1 else "")


def make_synthetic_check_ins(
    user_count: int = 500, place_count: int = 5_000, visits_per_user: int = 200
) -> pd.DataFrame:
    """Simulate users who revisit a place with probability 0.6, and otherwise try a popular place nearby."""
    rng = np.random.default_rng(0)
    xy_km = rng.normal(0, 6, (place_count, 2))
    popularity = rng.pareto(1.5, place_count) + 0.2
    place = np.empty((user_count, visits_per_user), int)
    place[:, 0] = rng.integers(place_count, size=user_count)
    for step in range(1, visits_per_user):
        candidates = rng.integers(place_count, size=(user_count, 200))
        weights = popularity[candidates] / (
            0.5 + np.square(xy_km[candidates] - xy_km[place[:, step - 1, None]]).sum(axis=2)
        )
        new_place = candidates[np.arange(user_count), (weights / rng.exponential(size=weights.shape)).argmax(axis=1)]
        earlier_place = place[np.arange(user_count), rng.integers(step, size=user_count)]
        place[:, step] = np.where(rng.random(user_count) < 0.6, earlier_place, new_place)
    seconds = np.sort(rng.integers(300 * 86_400, size=place.shape), axis=1) + 1_704_067_200
    lon, lat = (xy_km[place.ravel()] / 111 + 10).T
    visits = {"user": np.arange(user_count).repeat(visits_per_user), "time": seconds.ravel(), "place": place.ravel()}
    return pd.DataFrame(visits | {"lon": lon, "lat": lat})


def benchmark_check_ins(context: BenchmarkContext) -> Tables:
    """Train on 100,000 synthetic check-ins of 500 users at 5,000 places."""
    trajcal.import_records(
        study := context.reset_study("study"), make_synthetic_check_ins(), visits=True, timezone="UTC"
    )
    rows = []
    for model in ("own-markov", "routine"):
        start_time = time.process_time()
        metrics = trajcal.train(study, model=model).summary["all"]
        seconds = time.process_time() - start_time
        rows.append({"Model": model, "Top@1": metrics["top1"], "Top@10": metrics["top10"], "CPU seconds": seconds})
    yield pd.DataFrame(rows).round(1)


def benchmark_days_ahead(context: BenchmarkContext) -> Tables:
    """Report the forecast's held-out metrics, with and without joint decoding of each day's places."""
    for directory in context.find_public_data("yjmob_days"):
        trajcal.import_records(
            study := context.reset_study("study"), directory / "visits.csv.gz", visits=True, timezone="UTC"
        )
        for sequences in (True, False):
            start_time = time.process_time()
            held_out = trajcal.predict(study, days=15, sequences=sequences).summary["held_out"]
            yield pd.DataFrame(held_out).assign(
                sequences=sequences, cpu_seconds=round(time.process_time() - start_time)
            )
