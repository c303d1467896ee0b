"""Descriptions of learned MLN weights, and explanations of single predictions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from trajcal.mln.inference import compute_marginals
from trajcal.mln.network import GroundNetwork
from trajcal.mln.program import MlnProgram
from trajcal.traffic.evidence import TrafficEvidence
from trajcal.traffic.formatting import RuleDescriber, get_class_names
from trajcal.traffic.rules import TrafficRules


def build_weights_table(program: MlnProgram, weights: np.ndarray) -> pd.DataFrame:
    """Build a table with a row per weight.

    Args:
        program: Compiled rules.
        weights: Learned weights, shape [weight].

    Returns:
        Columns `line`, `rule` (its text), `values` (the constants of its + variables) and `weight`.
    """
    rows = [
        (rule.line, rule.text, ", ".join(f"{name}={value}" for name, value in constants.items()))
        for rule, constants in program.weights
    ]
    return pd.DataFrame(rows, columns=["line", "rule", "values"]).assign(weight=weights)


def compute_observed_rates(network: GroundNetwork, world: np.ndarray) -> pd.DataFrame:
    """Count how often the class that each weight names followed its condition, and how common that class is overall.

    A weight is an effect with all other evidence held constant, so its sign can differ from that of these rates.

    Args:
        network: Rules grounded on the training steps.
        world: Observed class of each unknown, shape [unknown].

    Returns:
        A row per weight: `cases` (the groundings in which the condition held), `observed_rate` in those cases, and
        `overall_rate`. The rates are NaN without cases, and for a collective rule.
    """
    program = network.program
    cases, _ = network.count_open_groundings()
    class_shares = np.bincount(world, minlength=network.value_count) / len(world)
    expected = sum(
        share * network.count_true_groundings(np.full_like(world, k)) for k, share in enumerate(class_shares)
    )
    has_rate = (cases > 0) & (abs(program.pair).sum(axis=0) == 0)
    false_rates = -np.array([network.count_true_groundings(world), expected]) / np.where(has_rate, cases, np.nan)
    is_negated = [RuleDescriber(rule, constants, ()).has_negated_consequent for rule, constants in program.weights]
    observed_rate, overall_rate = np.where(is_negated, false_rates, 1 - false_rates).clip(0, 1)
    return pd.DataFrame({"cases": cases.astype(np.int64), "observed_rate": observed_rate, "overall_rate": overall_rate})


def describe_weights(program: MlnProgram, weights: np.ndarray, class_names: Sequence[str]) -> list[str]:
    """Describe each weight in one English sentence.

    Args:
        program: Compiled rules.
        weights: Learned weights, shape [weight].
        class_names: Display name of each class.
    """
    return [
        RuleDescriber(rule, constants, class_names).describe_rule(weight)
        for (rule, constants), weight in zip(program.weights, weights, strict=True)
    ]


@dataclass(frozen=True)
class ClassExplanation:
    """Class probabilities for one cell and step, and each rule's contribution.

    `reasons` has a row per contributing rule, with `rule`, `reason` and `effect`, sorted by absolute effect. The
    effects
    sum to the log-odds of `predicted_class` against `alternative_class`, the most probable other class, with all other
    cells fixed at their most probable classes.
    """

    probabilities: np.ndarray
    predicted_class: int
    alternative_class: int
    reasons: pd.DataFrame


def explain_prediction(
    rules: TrafficRules, weights: np.ndarray, evidence: TrafficEvidence, row: int, cell: int, predicted_class: int
) -> ClassExplanation:
    """Decompose a prediction's log-odds into the contributions of the rules.

    Args:
        rules: Compiled rules.
        weights: Learned weights, shape [weight].
        evidence: Features of the time grid.
        row: Row index of the predicted step.
        cell: Cell index.
        predicted_class: Class whose prediction is explained.
    """
    network = rules.build_network(evidence, np.array([row]))
    probabilities = compute_marginals(network.compute_log_potentials(weights))
    alternative_class = next(
        int(candidate) for candidate in np.argsort(-probabilities[cell]) if candidate != predicted_class
    )

    def count_groundings_with(value: int) -> np.ndarray:
        world = probabilities.argmax(axis=1)
        world[cell] = value
        return network.count_true_groundings(world)

    count_difference = count_groundings_with(predicted_class) - count_groundings_with(alternative_class)
    names = get_class_names(evidence.traffic.edges)
    reasons: dict[int, dict[str, Any]] = {}  # by rule line
    for index in sorted(np.flatnonzero(count_difference), key=lambda index: count_difference[index]):
        rule, constants = rules.program.weights[index]
        # Weights are visited in increasing count difference, so a rule's last weight, which favours the predicted class
        # most, supplies its text.
        described_class = str(predicted_class if count_difference[index] > 0 else alternative_class)
        classes = {atom.terms[-1].name: described_class for atom in rule.atoms if atom.predicate == "Class"}
        describer = RuleDescriber(rule, classes | constants, names)
        reason = describer.describe_condition() or _describe_unconditional_rule(describer, weights[index])
        effect = reasons.get(rule.line, {}).get("effect", 0.0) + weights[index] * count_difference[index]
        reasons[rule.line] = {"rule": rule.text, "reason": reason[0].upper() + reason[1:], "effect": effect}
    table = pd.DataFrame(reasons.values(), columns=["rule", "reason", "effect"])
    return ClassExplanation(
        probabilities[cell], predicted_class, alternative_class, table.sort_values("effect", key=abs, ascending=False)
    )


def _describe_unconditional_rule(describer: RuleDescriber, weight: float) -> str:
    if describer.antecedent is None and describer.has_atomic_consequent:
        return "how common the two classes are"
    return describer.describe_rule(weight).removesuffix(".")
