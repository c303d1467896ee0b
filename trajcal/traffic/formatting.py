"""Text formatting of class names, counts, scores and rules."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import pandas as pd

from trajcal.base.formatting import format_count
from trajcal.mln.syntax import Atom, Compound, Formula, Rule, Term, iter_atoms
from trajcal.traffic.evidence import CONSTANTS
from trajcal.traffic.metrics import compute_alert_scores
from trajcal.traffic.rules import split_lag

_NAMES_ABOVE_NORMAL = {
    1: ["Busy"],
    2: ["Busy", "Very busy"],
    3: ["Busy", "Very busy", "Surging"],
    4: ["Fairly busy", "Busy", "Very busy", "Surging"],
}
_NAMES_BELOW_NORMAL = {1: ["Quiet"], 2: ["Quiet", "Very quiet"]}
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_CONNECTIVES = {
    "conjunction": "{} and {}",
    "disjunction": "{} or {}",
    "implies": "if {} then {}",
    "iff": "{} just when {}",
}


def get_class_names(edges: Sequence[float]) -> list[str]:
    """Return each class's name: Normal for the class that contains the baseline, quiet below it and busy above it.

    Args:
        edges: Class boundaries, as relative deviations from the baseline.
    """
    below_count = sum(edge <= 0 for edge in edges)
    above_count = len(edges) - below_count
    quiet_names = _NAMES_BELOW_NORMAL.get(below_count, [f"Quiet {rank + 1}" for rank in range(below_count)])
    busy_names = _NAMES_ABOVE_NORMAL.get(above_count, [f"Busy {rank + 1}" for rank in range(above_count)])
    return [*reversed(quiet_names), "Normal", *busy_names]


def format_class_labels(edges: Sequence[float]) -> list[str]:
    """Format each class's name with its relative range, such as "Busy (+50% to +75%)".

    Args:
        edges: Class boundaries, as relative deviations from the baseline.
    """
    ranges = _format_ranges([f"{edge:+.0%}" for edge in edges])
    return [f"{name} ({span})" for name, span in zip(get_class_names(edges), ranges, strict=True)]


def format_class_ranges(edges: Sequence[float], baseline: float) -> list[str]:
    """Format each class's range in counts, such as "1,200 to 1,400".

    Args:
        edges: Class boundaries, as relative deviations from the baseline.
        baseline: Mean count of the cell at that time of day.
    """
    return _format_ranges([format_volume(max(baseline * (1 + edge), 0)) for edge in edges])


def format_volume(count: float) -> str:
    """Format a count with three significant digits, or as an integer from 100 upwards.

    Args:
        count: Count, which may be fractional.
    """
    return f"{count:,.0f}" if abs(count) >= 100 else f"{count:.3g}"


def format_with_interval(scores: Mapping[str, Any], name: str, *, signed: bool = False) -> str:
    """Format a score with its confidence interval, such as "+2.1 (+1.4 to +2.8)".

    Args:
        scores: Mapping with the keys `name`, `{name}_low` and `{name}_high`.
        name: Key of the score.
        signed: Show the sign of positive values.
    """
    format_spec = "+.1f" if signed else ".1f"
    estimate, low, high = (format(scores[key], format_spec) for key in (name, f"{name}_low", f"{name}_high"))
    return f"{estimate} ({low} to {high})"


def build_alert_backtest_table(outcomes: Mapping[str, Mapping[str, int]]) -> pd.DataFrame:
    """Build the table of hits, misses and false alarms, with precision, recall and F1.

    Args:
        outcomes: The numbers of `hits`, `misses` and `false_alarms`, by the label of their row.
    """
    rows = [
        (
            label,
            *(counts[name] for name in ("hits", "misses", "false_alarms")),
            *("" if math.isnan(score) else f"{score:.0f}%" for score in compute_alert_scores(counts).values()),
        )
        for label, counts in outcomes.items()
    ]
    return pd.DataFrame(rows, columns=["Warning", "Hits", "Misses", "False alarms", "Precision", "Recall", "F1"])


def format_minutes(minutes: int) -> str:
    """Format a duration in hours if it is a multiple of 60 minutes, otherwise in minutes.

    Args:
        minutes: Duration, in minutes.
    """
    if minutes % 60:
        return format_count(minutes, "minute")
    return format_count(minutes // 60, "hour")


def _format_ranges(edges: list[str]) -> list[str]:
    inner = [f"{low} to {high}" for low, high in pairwise(edges)]
    return [f"under {edges[0]}", *inner, f"{edges[-1]} or more"]


class RuleDescriber:
    """Describes a compiled rule in English.

    Args:
        rule: Rule with lagged predicate names, from `TrafficRules.program`.
        constants: Constants to substitute for variables. Other variables get a generic description.
        class_names: Display name of each class.
    """

    def __init__(self, rule: Rule, constants: Mapping[str, str], class_names: Sequence[str]) -> None:
        self.constants = constants
        self.class_names = class_names
        self.antecedent: Formula | None = None
        self.consequent = rule.formula
        self.is_hard = rule.is_hard
        if isinstance(rule.formula, Compound) and rule.formula.operator == "implies":
            self.antecedent, self.consequent = rule.formula.operands
        forecast_atoms = [atom for atom in (*iter_atoms(self.consequent), *rule.atoms) if atom.predicate == "Class"]
        self.subject = forecast_atoms[0].terms[0]
        self.relations = [
            operand
            for operand in _split_conjuncts(self.antecedent)
            if isinstance(operand, Atom) and self._is_subject_relation(operand)
        ]

    @property
    def has_atomic_consequent(self) -> bool:
        return isinstance(self.consequent, Atom)

    @property
    def has_negated_consequent(self) -> bool:
        return isinstance(self.consequent, Compound) and self.consequent.operator == "negate"

    def describe_rule(self, weight: float = 1.0) -> str:
        """Describe the rule in a sentence, such as "When it is night, this cell is likelier to be Busy next."

        Args:
            weight: The rule's weight. Its sign selects "likelier" or "less likely".
        """
        conditions = self.describe_condition()
        outcome = self._describe_consequent(weight)
        return f"When {conditions}, {outcome}." if conditions else f"{outcome[0].upper()}{outcome[1:]}."

    def describe_condition(self) -> str:
        """Describe the antecedent, omitting the atoms that only relate times and cells."""
        operands = [
            operand
            for operand in _split_conjuncts(self.antecedent)
            if operand not in self.relations and not (isinstance(operand, Atom) and operand.predicate == "Next")
        ]
        return " and ".join(self._describe_formula(operand, is_nested=len(operands) > 1) for operand in operands)

    def _describe_consequent(self, weight: float) -> str:
        consequent = self.consequent
        is_favored = weight >= 0
        if isinstance(consequent, Compound) and consequent.operator == "negate":
            (consequent,) = consequent.operands
            is_favored = not is_favored
        if self.is_hard:
            return f"it is {'certain' if is_favored else 'ruled out'} that {self._describe_formula(consequent)}"
        likelihood = "likelier" if is_favored else "less likely"
        if isinstance(consequent, Atom) and consequent.predicate == "Class":
            cell, _, value = consequent.terms
            is_in_condition = any(value in atom.terms for atom in iter_atoms(self.antecedent or consequent))
            generic_class = "in that class" if self.antecedent and is_in_condition else "in some classes"
            return (
                f"{self._describe_cell(cell)} is {likelihood} to be {self._get_class_name(value) or generic_class} next"
            )
        return f"it is {likelihood} that {self._describe_formula(consequent)}"

    def _describe_formula(self, formula: Formula, *, is_nested: bool = False) -> str:
        if isinstance(formula, Atom):
            return self._describe_atom(formula)
        operands = [self._describe_formula(operand, is_nested=True) for operand in formula.operands]
        if formula.operator == "negate":
            return f"it is not so that {operands[0]}"
        phrase = _CONNECTIVES[formula.operator].format(*operands)
        return f"({phrase})" if is_nested else phrase

    def _describe_atom(self, atom: Atom) -> str:
        name, lag = split_lag(atom.predicate)
        time_phrase = {0: "next", 1: "now", 2: "a step ago"}.get(lag, f"{lag - 1} steps ago")
        cell = self._describe_cell(atom.terms[0])
        value = self._resolve_constant(atom.terms[-1])
        match name:
            case "Next":
                return "one time follows the other"
            case "Neighbors":
                return f"{cell} touches {self._describe_cell(atom.terms[1])}"
            case "Link":
                return f"{cell} has a link to {self._describe_cell(atom.terms[1])}"
            case "Class":
                return f"{cell} is {self._get_class_name(atom.terms[-1]) or 'in a given class'} {time_phrase}"
            case "Chance":
                _, _, class_term, _ = atom.terms
                probability_phrase = f"a chance of {_format_bin('chance', value, '%')}" if value else "a high chance"
                return f"the volume forecast gives {self._get_class_name(class_term) or 'a class'} {probability_phrase}"
            case "Outlook":
                return f"the volume forecast puts {cell} {_format_deviation_bin('level', value)}"
            case "Level" | "Band":
                return f"{cell} is {_format_deviation_bin(name.lower(), value)} {time_phrase}"
            case "Around":
                neighbor_phrase = "the neighbours" if atom.terms[0] == self.subject else f"the neighbours of {cell}"
                return f"{neighbor_phrase} are {_format_deviation_bin('band', value)} {time_phrase}"
            case "Trend":
                return f"{cell} is {(value or 'falling, steady or rising').lower()} {time_phrase}"
            case "Noise":
                return f"{cell} has lately been {(value or 'calm or jumpy').lower()}"
            case "Usual":
                return f"the usual count of {cell} is {_format_bin('size', value) if value else 'of a given size'}"
            case "Day":
                return f"it is {_WEEKDAYS[CONSTANTS['day'].index(value)] if value else 'a given weekday'}"
            case _:
                return f"it is {(value or 'a given part of the day').lower()}"

    def _resolve_constant(self, term: Term) -> str | None:
        return self.constants.get(term.name) if term.is_variable else term.name

    def _get_class_name(self, term: Term) -> str | None:
        class_index = self._resolve_constant(term)
        return self.class_names[int(class_index)] if class_index else None

    def _describe_cell(self, term: Term) -> str:
        if name := self._resolve_constant(term):
            return f"cell {name}"
        if term == self.subject:
            return "this cell"
        for relation in self.relations:
            if term in relation.terms[:2] and relation.predicate == "Neighbors":
                return "a neighbour"
            if term in relation.terms[:2]:
                return f"a cell with the link {self._resolve_constant(relation.terms[-1]) or 'in question'}"
        return "another cell"

    def _is_subject_relation(self, atom: Atom) -> bool:
        if atom.predicate not in {"Neighbors", "Link"}:
            return False
        cells = atom.terms[:2]
        return self.subject in cells and all(cell.is_variable for cell in cells)


def _split_conjuncts(formula: Formula | None) -> list[Formula]:
    if isinstance(formula, Compound) and formula.operator == "conjunction":
        return [conjunct for operand in formula.operands for conjunct in _split_conjuncts(operand)]
    return [formula] if formula else []


def _get_upper_edge(type_name: str, lower: str) -> str | None:
    constants = CONSTANTS[type_name]
    return dict(pairwise(constants)).get(lower)


def _format_bin(type_name: str, lower: str, unit: str = "") -> str:
    upper = _get_upper_edge(type_name, lower)
    return f"{lower}{unit} to {upper}{unit}" if upper else f"{lower}{unit} or more"


def _format_deviation_bin(type_name: str, lower: str | None) -> str:
    if lower is None:
        return "above or below usual"
    if int(lower) >= 0:
        return f"{_format_bin(type_name, lower, '%')} above usual"
    min_deviation = abs(int(_get_upper_edge(type_name, lower) or 0))
    return (
        f"over {min_deviation}% below usual"
        if lower == CONSTANTS[type_name][0]
        else f"{min_deviation}% to {-int(lower)}% below usual"
    )
