"""Class forecasters. Each is fitted on the training rows and predicts consecutive rows as [row, cell]."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from trajcal.base import progress
from trajcal.base.clock import DAY_US
from trajcal.base.errors import InputError
from trajcal.mln.inference import compute_marginals, find_map_assignment
from trajcal.mln.learning import fit_pseudo_likelihood, fit_voted_perceptron
from trajcal.mln.network import GroundNetwork, LogPotentials
from trajcal.mln.program import HARD_WEIGHT
from trajcal.traffic.classes import TrafficDataset, sample_rows
from trajcal.traffic.decision_rule import DecisionRule
from trajcal.traffic.evidence import TrafficEvidence
from trajcal.traffic.intraday import drop_warm_up_rows
from trajcal.traffic.rules import TrafficRules

BASELINE_MODELS = ("walk", "majority", "random")
_MAX_TRAINING_VALUES = 300_000
_MAX_PERCEPTRON_VALUES = 100_000
_MAX_VALIDATION_VALUES = 150_000
_VALUES_PER_CHUNK = 100_000
_FOLD_COUNT = 3

ProbabilityFunction = Callable[[np.ndarray], np.ndarray]  # row indices to probabilities [row, cell, class]


class ClassPrediction(NamedTuple):
    """Predicted classes and class probabilities."""

    classes: np.ndarray  # [row, cell]
    probabilities: np.ndarray  # [row, cell, class]


@dataclass(frozen=True)
class FittedClassifier:
    """A prediction function over row indices, with the fitted model's details where it has any."""

    predict: Callable[[np.ndarray], ClassPrediction]
    decision_description: str | None = None
    rules: TrafficRules | None = None
    weights: np.ndarray | None = None
    log_losses: tuple[float, float] | None = None  # on validation days, with and without the collective rules


@dataclass(frozen=True)
class _CrossValidationResult:
    decision_rule: DecisionRule
    probabilities: np.ndarray  # [row, cell, class] on the held-out days
    log_loss: float


def compute_class_frequencies(traffic: TrafficDataset) -> np.ndarray:
    """Compute the relative class frequencies in the training rows, with a pseudocount of 0.5.

    Args:
        traffic: Counts and classes.
    """
    train_classes = traffic.classes[: traffic.first_test_row]
    counts = np.bincount(train_classes[train_classes >= 0], minlength=traffic.class_count) + 0.5
    return counts / counts.sum()


def predict_random_walk(classes: np.ndarray, rows: np.ndarray, horizon: int, default_class: int) -> np.ndarray:
    """Predict each cell's last class observed at least `horizon` steps earlier, shape [row, cell].

    Args:
        classes: Classes of the full time grid, shape [row, cell]; negative where missing.
        rows: Row indices to predict.
        horizon: Forecast horizon, in time steps.
        default_class: Prediction for a cell with no earlier observation.
    """
    latest_row = np.maximum.accumulate(np.where(classes >= 0, np.arange(len(classes), dtype=np.int32)[:, None], 0))
    last = np.take_along_axis(classes, latest_row[np.maximum(rows - horizon, 0)], axis=0)
    return np.where(last >= 0, last, np.int8(default_class))


def fit_baseline(model: str, traffic: TrafficDataset, horizon: int, seed: int = 0) -> FittedClassifier:
    """Fit a baseline forecaster.

    Args:
        model: "walk" (last observed class), "majority", or "random" (sampled from the class frequencies).
        traffic: Counts and classes.
        horizon: Forecast horizon, in time steps.
        seed: Seed of the random baseline.
    """
    frequencies = compute_class_frequencies(traffic)
    majority_class = int(frequencies.argmax())
    rng = np.random.default_rng(seed)

    def predict(rows: np.ndarray) -> ClassPrediction:
        if model == "walk":
            predicted = predict_random_walk(traffic.classes, rows, horizon, majority_class)
            return ClassPrediction(predicted, np.eye(len(frequencies), dtype=np.float32)[predicted])
        shape = (len(rows), traffic.cell_count)
        predicted = (
            rng.choice(len(frequencies), shape, p=frequencies) if model == "random" else np.full(shape, majority_class)
        )
        return ClassPrediction(
            predicted.astype(np.int8), np.broadcast_to(frequencies.astype(np.float32), (*shape, len(frequencies)))
        )

    return FittedClassifier(predict)


def validate_hard_rules(rules: TrafficRules, evidence: TrafficEvidence, seed: int) -> None:
    """Raise `InputError` if no assignment of classes satisfies the hard rules, on a sample of all steps.

    Args:
        rules: Compiled rules.
        evidence: Features of the time grid.
        seed: Seed of the sample.
    """
    is_hard = np.array([rule.is_hard for rule, _ in rules.program.weights])
    if not is_hard.any():
        return
    rows = np.arange(evidence.horizon, len(evidence.classes))
    network = rules.build_network(evidence, sample_rows(rows, evidence.traffic.cell_count, _VALUES_PER_CHUNK, seed))
    world = find_map_assignment(network.compute_log_potentials(is_hard * HARD_WEIGHT))
    if len(violated := np.flatnonzero(is_hard & (network.count_true_groundings(world) < 0))):
        rule, _ = rules.program.weights[violated[0]]
        raise rule.make_error(
            None,
            "this hard rule contradicts the hard rules: no classes were found that satisfy them all. Make one soft.",
        )


def fit_paper_mln(rules: TrafficRules, evidence: TrafficEvidence, seed: int) -> FittedClassifier:
    """Fit the MLN of Lippi et al. (2018): 1,000 epochs of the voted perceptron, and MAP inference.

    Args:
        rules: Compiled rules.
        evidence: Features of the time grid.
        seed: Seed of the training sample and the Gibbs sampler.
    """
    rows = sample_rows(get_training_rows(evidence), evidence.traffic.cell_count, _MAX_PERCEPTRON_VALUES, seed)
    weights = fit_voted_perceptron(*build_training_network(rules, evidence, rows), seed=seed)

    def predict(rows: np.ndarray) -> ClassPrediction:
        map_classes = _run_inference(find_map_assignment, rules, weights, evidence, rows).astype(np.int8)
        return ClassPrediction(map_classes, _run_inference(compute_marginals, rules, weights, evidence, rows))

    return FittedClassifier(predict, "the most probable world", rules, weights)


def fit_mln(
    rules: TrafficRules, local_rules: TrafficRules | None, evidence: TrafficEvidence, seed: int
) -> FittedClassifier:
    """Fit an MLN by pseudo-likelihood, and select its decision rule by cross-validation.

    Args:
        rules: Compiled rules.
        local_rules: `rules` without the collective rules, or None. Used unless `rules` has a lower validation log-loss.
        evidence: Features of the time grid.
        seed: Seed of the training and validation samples.
    """
    weights: dict[TrafficRules, np.ndarray] = {}

    def fit(rule_set: TrafficRules, rows: np.ndarray) -> ProbabilityFunction:
        # The objective is convex, so a warm start from the previous fold saves time and gives the same optimum.
        network, world = build_training_network(rule_set, evidence, rows)
        weights[rule_set] = fit_pseudo_likelihood(
            network, world, rule_set.compute_prior_weights(), initial_weights=weights.get(rule_set)
        )
        return partial(_run_inference, compute_marginals, rule_set, weights[rule_set], evidence)

    rule_sets = [local_rules, rules] if local_rules else [rules]
    validations = {rule_set: _cross_validate(evidence, partial(fit, rule_set), seed) for rule_set in rule_sets}
    best_rules = min(rule_sets, key=lambda rule_set: validations[rule_set].log_loss)
    log_losses = (validations[rules].log_loss, validations[local_rules].log_loss) if local_rules else None
    validation = validations[best_rules]
    predict = partial(
        _predict_with_rule, validation, fit(best_rules, sample_training_rows(evidence, seed)), evidence.traffic
    )
    return FittedClassifier(predict, str(validation.decision_rule), best_rules, weights[best_rules], log_losses)


def fit_boosted_trees(evidence: TrafficEvidence, seed: int) -> FittedClassifier:
    """Fit gradient-boosted trees on the undiscretised MLN evidence, and select a decision rule as `fit_mln` does.

    Args:
        evidence: Features of the time grid.
        seed: Seed of the samples and the trees.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier  # slow to import

    traffic = evidence.traffic

    def fit(rows: np.ndarray) -> ProbabilityFunction:
        progress.report_progress("Fitting trees")
        actual = evidence.classes[rows].ravel()
        classifier = HistGradientBoostingClassifier(
            learning_rate=0.06,
            max_depth=4,
            min_samples_leaf=50,
            l2_regularization=5,
            early_stopping=False,
            random_state=seed,
        )
        classifier.fit(_build_features(evidence, rows)[actual >= 0], actual[actual >= 0])

        def predict_probabilities(rows: np.ndarray) -> np.ndarray:
            probabilities = np.zeros((len(rows) * traffic.cell_count, traffic.class_count), np.float32)
            seen_probabilities = classifier.predict_proba(_build_features(evidence, rows))
            probabilities[:, classifier.classes_] = seen_probabilities[:, : len(classifier.classes_)]
            return probabilities.reshape(len(rows), traffic.cell_count, -1)

        return partial(_apply_in_chunks, predict_probabilities, traffic.cell_count)

    validation = _cross_validate(evidence, fit, seed)
    predict = partial(_predict_with_rule, validation, fit(sample_training_rows(evidence, seed)), traffic)
    return FittedClassifier(predict, str(validation.decision_rule))


def _build_features(evidence: TrafficEvidence, target_rows: np.ndarray) -> np.ndarray:
    """Return the feature matrix, shape [row × cell, feature]."""
    origins = target_rows - evidence.horizon
    deviation = evidence.relative_deviation[origins]
    features = [
        *np.moveaxis(evidence.intraday_forecaster.predict_class_probabilities(origins), -1, 0),
        evidence.predict_relative_deviation(origins),
        deviation,
        evidence.compute_trend(origins),
        evidence.traffic.compute_neighbor_mean(deviation),
        evidence.noise[origins],
        np.broadcast_to(evidence.compute_codes("Part", target_rows)[:, None], deviation.shape),
        evidence.baseline[target_rows],
    ]
    return np.nan_to_num(np.column_stack([feature.ravel() for feature in features]))


def get_training_rows(evidence: TrafficEvidence) -> np.ndarray:
    """Return the rows before the test that have a forecast origin and at least one class.

    Args:
        evidence: Features of the time grid.

    Raises:
        InputError: The rows cover fewer than two days.
    """
    rows = np.arange(evidence.horizon, evidence.traffic.first_test_row)
    rows = rows[(evidence.classes[rows] >= 0).any(axis=1)]
    if len(np.unique(evidence.traffic.day[rows])) < 2:
        raise InputError(
            "A learned forecaster needs counts on at least two days before the test. Use a later --test-from."
        )
    return rows


def sample_training_rows(evidence: TrafficEvidence, seed: int) -> np.ndarray:
    """Sample the training rows that follow the warm-up days.

    Args:
        evidence: Features of the time grid.
        seed: Seed of the sample.
    """
    rows = drop_warm_up_rows(get_training_rows(evidence), evidence.traffic)
    return sample_rows(rows, evidence.traffic.cell_count, _MAX_TRAINING_VALUES, seed)


def _cross_validate(
    evidence: TrafficEvidence, fit: Callable[[np.ndarray], ProbabilityFunction], seed: int
) -> _CrossValidationResult:
    """Hold out every third training day in turn, stopping once about `_MAX_VALIDATION_VALUES` values are held out."""
    traffic = evidence.traffic
    rows = drop_warm_up_rows(get_training_rows(evidence), traffic)
    _, day_number = np.unique(traffic.day[rows], return_inverse=True)
    fold = day_number % _FOLD_COUNT
    held_out = []
    forecasts = []
    for fold_index in np.unique(fold):
        predict = fit(sample_rows(rows[fold != fold_index], traffic.cell_count, _MAX_VALIDATION_VALUES, seed))
        held_out.append(sample_rows(rows[fold == fold_index], traffic.cell_count, _MAX_VALIDATION_VALUES, seed))
        forecasts.append(predict(held_out[-1]))
        if sum(map(len, held_out)) * traffic.cell_count >= 0.9 * _MAX_VALIDATION_VALUES:
            break

    rows = np.concatenate(held_out)
    probabilities = np.concatenate(forecasts)
    actual = evidence.classes[rows]
    walk_predictions = predict_random_walk(
        evidence.classes, rows, evidence.horizon, int(compute_class_frequencies(traffic).argmax())
    )
    true_class_probability = np.take_along_axis(probabilities, actual[..., None], axis=-1)[actual >= 0]
    log_loss = float(-np.log(true_class_probability + 1e-6).mean())
    return _CrossValidationResult(
        DecisionRule.from_validation(probabilities, actual, walk_predictions), probabilities, log_loss
    )


def _predict_with_rule(
    validation: _CrossValidationResult,
    predict_probabilities: ProbabilityFunction,
    traffic: TrafficDataset,
    rows: np.ndarray,
) -> ClassPrediction:
    probabilities = predict_probabilities(rows)
    return ClassPrediction(
        validation.decision_rule.predict_adaptively(
            probabilities, validation.probabilities, DAY_US // traffic.series.step
        ),
        probabilities,
    )


def build_training_network(
    rules: TrafficRules, evidence: TrafficEvidence, rows: np.ndarray
) -> tuple[GroundNetwork, np.ndarray]:
    """Return the ground network restricted to the observed classes at `rows`, and those classes.

    Args:
        rules: Compiled rules.
        evidence: Features of the time grid.
        rows: Row indices.
    """
    progress.report_progress("Grounding the rules")
    world = evidence.classes[rows].T.ravel().astype(np.int64)
    return rules.build_network(evidence, rows).select_unknowns(world >= 0), world[world >= 0]


def _run_inference(
    method: Callable[[LogPotentials], np.ndarray],
    rules: TrafficRules,
    weights: np.ndarray,
    evidence: TrafficEvidence,
    rows: np.ndarray,
) -> np.ndarray:
    cell_count = evidence.traffic.cell_count

    def infer_chunk(chunk: np.ndarray) -> np.ndarray:
        result = method(rules.build_network(evidence, chunk).compute_log_potentials(weights)).astype(np.float32)
        return result.reshape(cell_count, len(chunk), *result.shape[1:]).swapaxes(0, 1)

    return _apply_in_chunks(infer_chunk, cell_count, rows)


def _apply_in_chunks(function: Callable[[np.ndarray], np.ndarray], cell_count: int, rows: np.ndarray) -> np.ndarray:
    rows_per_chunk = max(_VALUES_PER_CHUNK // cell_count, 1)
    results = []
    for start in range(0, len(rows), rows_per_chunk):
        progress.report_progress("Forecasting", start / len(rows))
        results.append(function(rows[start : start + rows_per_chunk]))
    return np.concatenate(results)
