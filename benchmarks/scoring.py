"""Correlation of quality scores with each user's true error rate."""

import pandas as pd

import trajcal
from benchmarks.harness import BenchmarkContext, Tables, clean_with_method, read_records_with_truth


def benchmark_correlations(context: BenchmarkContext) -> Tables:
    """Compute rank correlations of both scores with the share of correct towers, before and after cleaning."""
    city = context.get_city(1_000)
    rows = read_records_with_truth(city)
    study = context.import_city(city)
    towers = {
        "Before cleaning": rows["tower_id"],
        "After cleaning": clean_with_method(study, rows, "hmm")["clean_tower_id"],
    }
    truth = pd.DataFrame(towers).eq(rows["true_tower"], axis=0).groupby(rows["user_id"]).mean()
    people = pd.read_csv(city / "truth_users.csv", index_col="user_id")
    truth["Before cleaning"] = 1 - people["noise_share"]  # Another tower of the correct site is not an error.
    trajcal.score(study)
    scores = trajcal.table(study, "scores", individual=True).set_index("user_id")
    table = pd.DataFrame({name: truth.corrwith(scores[name], method="spearman") for name in scores}).T
    rank_error = scores["score"].rank(pct=True) - truth["Before cleaning"].rank(pct=True)
    table.loc["score", "Couriers' shift, percentiles"] = 100 * rank_error[people["kind"] == "courier"].mean()
    yield table.round(3).rename_axis("Score").reset_index()
