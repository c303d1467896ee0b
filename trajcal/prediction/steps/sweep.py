"""The `sweep` command: train a grid of settings, and select the best by validation loss."""

import math
from collections.abc import Iterator
from itertools import product
from statistics import fmean
from typing import Any, TypedDict

from trajcal.base.errors import DivergenceError, InputError
from trajcal.base.formatting import format_count
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.prediction.registry import NEURAL_MODELS
from trajcal.prediction.settings import SWEEP_OPTIONS, SweepSettings, TrainSettings
from trajcal.prediction.steps import RUN
from trajcal.prediction.steps.comparison import read_validation_scores
from trajcal.prediction.steps.labels import update_run_label
from trajcal.prediction.steps.training import check_network_argument, filter_relevant_settings, train
from trajcal.study import Study

_MAX_RUNS = 1_000


class SweepTrial(TypedDict):
    values: dict[str, Any]  # of the varied settings
    runs: list[str]  # one id per seed; empty if training diverged
    valid_loss: float | None  # this and the next two are means over seeds
    valid_top1: float | None
    top1: float | None  # on the test targets; it plays no part in the selection


class SweepResult(TypedDict):
    best: SweepTrial
    trials: list[SweepTrial]  # by increasing validation loss


@expose_with_options(SweepSettings)
def sweep(study: Study, settings: SweepSettings, network: type | None = None) -> SweepResult:
    """Train every combination of the `vary` values, and select the one with the lowest mean validation loss.

    The best combination gets the `name` and `notes`, and its first seed becomes the run that other commands use.
    Repeating an interrupted call reuses the finished runs.

    Args:
        study: Study with records or visits.
        settings: The options, passed as keywords.
        network: A user-defined subclass of `trajcal.Network`. `vary` may then also name its hyperparameters.
    """
    trials = [_run_trial(study, values, seeds, network) for values, seeds in plan_sweep(settings, network)]
    trials.sort(key=lambda trial: math.inf if trial["valid_loss"] is None else trial["valid_loss"])
    if not trials[0]["runs"]:
        raise DivergenceError("Training diverged for every combination. Lower the learning rate.")
    with study.open_draft() as draft:
        RUN.select_artifact(draft, draft.load_artifact(trials[0]["runs"][0]))
        for run_id in trials[0]["runs"]:
            update_run_label(draft, run_id, settings)
    return {"best": trials[0], "trials": trials}


def plan_sweep(
    settings: SweepSettings, network: type | None = None
) -> list[tuple[dict[str, Any], list[TrainSettings]]]:
    """Validate a sweep, and list each combination's values with the settings of its runs, one per seed.

    Args:
        settings: The sweep's options.
        network: The user-defined network class, or None for a built-in model.

    Raises:
        InputError: If a combination is invalid, or a varied setting has no effect.
    """
    if (run_count := settings.seeds * math.prod(map(len, settings.vary.values()))) > _MAX_RUNS:
        raise InputError(f"--vary and --seeds give {run_count:,} runs; the limit is {_MAX_RUNS:,}.")
    shared = settings.model_dump(exclude={"vary", "seeds", "name", "notes"})
    for name in settings.vary:
        if name not in SWEEP_OPTIONS and (name in TrainSettings.model_fields or not network):
            raise InputError(f"--vary cannot change {name!r}. Choose from {', '.join(SWEEP_OPTIONS)}.")
    plan = {}
    effective_names: set[str] = set()
    for combination in product(*settings.vary.values()):
        values = dict(zip(settings.vary, combination, strict=True))
        options = shared | {name: value for name, value in values.items() if name in SWEEP_OPTIONS}
        hyperparameters = {name: value for name, value in values.items() if name not in SWEEP_OPTIONS}
        options["hyperparameters"] = settings.hyperparameters | hyperparameters
        runs = [TrainSettings.from_options(options | {"seed": settings.seed + i}) for i in range(settings.seeds)]
        check_network_argument(runs[0], network)
        if not network and runs[0].model not in NEURAL_MODELS:
            raise InputError(f"A sweep needs a neural network, and --model {runs[0].model} is not one.")
        relevant = filter_relevant_settings(runs[0], network)
        effective_names |= relevant.keys() - ({"model"} if network else set())
        plan[str(relevant)] = {name: relevant[name] for name in values if name in relevant} | hyperparameters, runs
    if ignored := [name for name in settings.vary if name in SWEEP_OPTIONS and name not in effective_names]:
        raise InputError(f"--vary {ignored[0]} has no effect on this model.")
    return list(plan.values())


def _run_trial(study: Study, values: dict[str, Any], seeds: list[TrainSettings], network: type | None) -> SweepTrial:
    try:
        runs = [train.__wrapped__(study, settings, network) for settings in seeds]
    except DivergenceError:
        return {"values": values, "runs": [], "valid_loss": None, "valid_top1": None, "top1": None}
    scores = [read_validation_scores(run) for run in runs]
    return {
        "values": values,
        "runs": [run.id for run in runs],
        "valid_loss": fmean(score["valid_loss"] or 0.0 for score in scores),
        "valid_top1": fmean(score["valid_top1"] or 0.0 for score in scores),
        "top1": fmean(run.summary["all"]["top1"] or 0.0 for run in runs),
    }


def format_sweep_result(result: SweepResult) -> Iterator[OutputLine]:
    """Yield the lines that `trajcal sweep` prints.

    Args:
        result: Result of `sweep`.
    """
    yield "Settings", "Validation loss", "Validation Top@1", "Test Top@1"
    for trial in result["trials"]:
        values = ", ".join(f"{name} {value}" for name, value in trial["values"].items())
        if trial["runs"]:
            yield values, f"{trial['valid_loss']:.4f}", f"{trial['valid_top1']:.1f}%", f"{trial['top1']:.1f}%"
        else:
            yield values, "diverged", None, None
    yield ""
    run_ids = result["best"]["runs"]
    yield f"The first row has the lowest validation loss over {format_count(len(run_ids), 'seed')}."
    yield f"Its run {run_ids[0]} is now the default for --run."
