"""The training runs of a full model comparison."""

from typing import Any

from trajcal.prediction.registry import NEURAL_MODELS


def list_comparison_runs(scorer: str, options: dict[str, Any], *, with_pmm: bool = True) -> list[dict[str, Any]]:
    """List the runs of the paper's Table 3, with the default model and the baselines.

    Args:
        scorer: The scorer of the calibrated runs.
        options: Training options that all runs share.
        with_pmm: Whether to include the periodic mobility model.

    Returns:
        The options of each run: one per baseline, and for each neural model three seeds with and without calibration.
    """
    baseline_models = ["stay", "frequent", "own-markov", "markov"]
    if with_pmm:
        baseline_models.append("pmm")
    neural_runs: list[dict[str, Any]] = [
        {"model": model, "calibrate": calibrate, "seed": seed}
        for seed in range(3)
        for model in NEURAL_MODELS
        for calibrate in ("none", scorer)
    ]
    return [options | {"model": model, "calibrate": "none"} for model in baseline_models] + [
        options | run for run in neural_runs
    ]
