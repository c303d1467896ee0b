"""The `reproduce` command: the experiment of the paper on calibration, with its Table 3 and Figure 9."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from trajcal.charts.quality import assign_bins
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import COMMANDS, OutputLine
from trajcal.prediction.confidence_intervals import estimate_ratio
from trajcal.prediction.steps.comparison import Comparison, format_comparison, get_calibration_scores
from trajcal.quality.settings import LAYER_OPTIONS
from trajcal.study import Study
from trajcal.workflows.settings import ReproduceSettings

_BASELINES = ("markov", "pmm")
_NETWORKS = ("rnn", "deeptransport", "deepmove")
_BIN_COUNT = 10


@dataclass(frozen=True)
class Reproduction:
    """The results of the paper's experiment on a study.

    Attributes:
        comparison: Table 3, with the paired test of each network against its calibrated form.
        score_distribution: Figure 9, as the percentage of users per range of scores, with 95% intervals.
    """

    comparison: Comparison
    score_distribution: pd.DataFrame

    @property
    def summary(self) -> dict[str, Any]:
        return self.comparison.summary | {"score_distribution": self.score_distribution.to_dict("records")}


@expose_with_options(ReproduceSettings)
def reproduce(study: Study, settings: ReproduceSettings) -> Reproduction:
    """Run the paper's protocol: its cleaning rules, split, strict filter, scorer and eight methods.

    The rules and the paper's split become the study's selected cleaner and split. Repeating an interrupted call reuses
    the finished steps, and resumes the interrupted run from its last round.

    Args:
        study: Study with tower records.
        settings: The options, passed as keywords.
    """
    network_options = settings.model_dump(include={"device", *LAYER_OPTIONS})
    with study.open_draft() as draft:  # one draft, so that a study that does not suit the protocol stays unchanged
        COMMANDS["split"].run(study=draft, paper=True)
        COMMANDS["clean"].run(study=draft, method="rules")
        COMMANDS["select"].run(study=draft)
        runs = [COMMANDS["train"].run(study=draft, model=model, strict=True) for model in _BASELINES]
    # A run's seed is added to the selected scorer's, so each seed gets its own scorer.
    COMMANDS["score"].run(study=study, scorer="paper", steps=settings.steps, **network_options)
    options = network_options | {"strict": True, "rounds": settings.rounds}
    runs += [
        COMMANDS["train"].run(study=study, model=model, calibrate=calibrate, seed=settings.seed + offset, **options)
        for offset in range(settings.seeds)
        for model in _NETWORKS
        for calibrate in ("none", "paper")
    ]
    comparison = COMMANDS["compare"].run(study=study, run=runs[-1].id, only=[run.id for run in runs])
    scorers = {scores.id: scores for scores in map(get_calibration_scores, runs) if scores}
    user_scores = [scores.read_frame("users", ["score"])["score"].to_numpy() for scores in scorers.values()]
    return Reproduction(comparison, estimate_score_distribution(user_scores))


def estimate_score_distribution(user_scores: Sequence[np.ndarray]) -> pd.DataFrame:
    """Estimate the percentage of users in each tenth of the score range, with intervals over users and seeds.

    Args:
        user_scores: For each seed, the scores [user] of the same users.

    Returns:
        Rows (at_least, below, users_pct, low, high). The last range includes 1.
    """
    bins = np.stack([assign_bins(scores, _BIN_COUNT) for scores in user_scores])
    estimates = [estimate_ratio(100.0 * (bins == index), np.ones(bins.shape[1])) for index in range(_BIN_COUNT)]
    edges = np.arange(_BIN_COUNT + 1) / _BIN_COUNT
    shares = pd.DataFrame(np.clip(estimates, 0, 100), columns=["users_pct", "low", "high"])
    return pd.DataFrame({"at_least": edges[:-1], "below": edges[1:]}).join(shares)


def format_reproduction(result: Reproduction) -> Iterator[OutputLine]:
    """Yield the lines that `trajcal reproduce` prints.

    Args:
        result: Result of `reproduce`.
    """
    yield "Table 3: accuracy on the strictly selected test days"
    yield from format_comparison(result.comparison)
    yield ""
    yield "Figure 9: distribution of the scores (95% intervals in brackets)"
    yield "Score", "Users %", ""
    for row in result.score_distribution.to_dict("records"):
        share = f"{row['users_pct']:.1f} ({row['low']:.1f}–{row['high']:.1f})"
        yield f"{row['at_least']:.1f}–{row['below']:.1f}", share, "#" * round(row["users_pct"] / 2)
    yield ""
    yield "The study now uses the paper's cleaner and split. `trajcal clean` and `trajcal split` restore the defaults."
