"""Built-in traffic rules, and compilation of temporal rules into rules over a single forecast step."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trajcal.mln.grounding import EvidenceDatabase, ground_program
from trajcal.mln.network import GroundNetwork
from trajcal.mln.program import MlnProgram, MlnSchema, infer_variable_types, iter_falsifying_cases
from trajcal.mln.syntax import Atom, Compound, Rule, Term, iter_atoms, parse_rules
from trajcal.traffic.evidence import (
    CONSTANTS,
    OBSERVED_PREDICATES,
    ORDERED_TYPES,
    PREDICATES,
    PROBABILITY_EDGES_PCT,
    TrafficEvidence,
)

DEFAULT_RULES = """\
// How common each class is.
Class(c,t,+k)
// The chance that the volume forecast gives each class.
Chance(c,t1,k,+p) ^ Next(t1,t2) => Class(c,t2,k)
// What follows each class, and each trend.
Class(c,t1,+j) ^ Next(t1,t2) => Class(c,t2,+k)
Trend(c,t1,+d) ^ Next(t1,t2) => Class(c,t2,+k)
// What the neighbours are doing.
Around(c,t1,+b) ^ Next(t1,t2) => Class(c,t2,+k)
// The time of day, and how many are usual then.
Part(t,+p) => Class(c,t,+k)
Usual(c,t,+s) => Class(c,t,+k)
// Collective: neighbours are in the lowest class together.
Neighbors(c1,c2) => (Class0(c1,t) <=> Class0(c2,t))
"""


def build_paper_rules(class_count: int) -> str:
    """Build the two rule templates of Lippi et al. (2018), plus the unit clause per class that Alchemy adds by default.

    Args:
        class_count: Number of classes.
    """
    lines = [f"Class{k}(c,t)" for k in range(class_count)]
    lines += [f"Class{k}(c,t1) ^ Next(t1,t2) => Class{k}(c,t2)" for k in range(class_count)]
    lines += [f"Class{k}(c1,t1) ^ Next(t1,t2) ^ Neighbors(c1,c2) => !Class0(c2,t2)" for k in range(1, class_count)]
    return "\n".join(lines) + "\n"


def get_builtin_rules(model: str, class_count: int) -> str:
    """Return the text of a model's built-in rules.

    Args:
        model: "paper-mln" for the paper's rules; any other value gives `DEFAULT_RULES`.
        class_count: Number of classes.
    """
    return build_paper_rules(class_count) if model == "paper-mln" else DEFAULT_RULES


class TrafficRules:
    """Rules compiled for a set of cells.

    `Next` orders a rule's time variables. The latest is the forecast time (lag 0). Its predecessor is the forecast
    origin
    (lag 1), `horizon` steps earlier, and each further lag is one step older. An atom at an earlier time becomes
    evidence,
    with the lag appended to its predicate name, as in `Class@1`.

    Args:
        text: Rules, one per line.
        cell_ids: Cell ids, in the order of the count columns.
        class_count: Number of classes.
        collective: Keep the collective rules, which relate the predictions of two cells.
    """

    def __init__(self, text: str, cell_ids: Sequence[str], class_count: int, *, collective: bool = True) -> None:
        parsed = [
            rule.replace_atoms({atom: _expand_class_shorthand(atom) for atom in rule.atoms})
            for rule in parse_rules(text)
        ]
        links = [rule.formula for rule in parsed if isinstance(rule.formula, Atom) and _is_link(rule)]
        constants = {
            "cell": list(cell_ids),
            "class": [str(k) for k in range(class_count)],
            "link": sorted({link.terms[-1].name for link in links}),
            **CONSTANTS,
        }
        schema = MlnSchema(PREDICATES, constants, hidden_predicate="Class", ordered_types=ORDERED_TYPES)
        for rule in parsed:
            infer_variable_types(rule, schema)
        link_codes = {
            tuple(map(schema.get_constant_index, PREDICATES["Link"], link.terms, strict=False)) for link in links
        }
        self.links = np.array(sorted(link_codes), int).reshape(-1, 3)

        rules = [_apply_lags(rule, schema) for rule in parsed if not _is_link(rule)]
        local_rules = [rule for rule in rules if not _is_collective(rule)]
        all_are_learned = not any(rule.is_hard or rule.weight is not None for rule in rules)
        self.can_drop_collective = all_are_learned and 0 < len(local_rules) < len(rules)
        lagged = {atom.predicate: PREDICATES[split_lag(atom.predicate)[0]] for rule in rules for atom in rule.atoms}
        self.program = MlnProgram(rules if collective else local_rules, replace(schema, predicates=PREDICATES | lagged))

    def compute_prior_weights(self) -> np.ndarray:
        """Compute prior means [weight] that reproduce the volume forecast's class probabilities; all others are 0."""
        bin_centers = np.convolve([*PROBABILITY_EDGES_PCT, 100], [0.5, 0.5], "valid") / 100
        log_odds = dict(zip(CONSTANTS["chance"], np.log(bin_centers * self.program.schema.value_count), strict=True))
        prior = np.zeros(len(self.program.weights))
        for index, (rule, constants) in enumerate(self.program.weights):
            if (name := _find_probability_variable(rule)) in constants:
                prior[index] = log_odds[constants[name]]
        return prior

    def build_network(self, evidence: TrafficEvidence, target_rows: np.ndarray) -> GroundNetwork:
        """Ground the rules for some forecast steps. Unknowns are ordered by cell, then by target row.

        Args:
            evidence: Features of the time grid.
            target_rows: Row indices to forecast.
        """

        def load_atoms(predicate: str) -> Sequence[np.ndarray]:
            if predicate == "Next":  # lags are encoded in predicate names, so Next is the identity
                return [np.arange(len(target_rows))] * 2
            if predicate == "Neighbors":
                return list(evidence.traffic.neighbors.T)
            if predicate == "Link":
                return list(self.links.T)
            name, lag = split_lag(predicate)
            rows = target_rows - (evidence.horizon + lag - 1 if lag else 0)
            codes = evidence.compute_codes(name, np.maximum(rows, 0))
            codes[rows < 0] = -1
            if "cell" in PREDICATES[name]:
                codes = codes.swapaxes(0, 1)
            return [*np.nonzero(codes >= 0), codes[codes >= 0]]

        sizes = {type_name: len(names) for type_name, names in self.program.schema.constants.items()}
        return ground_program(self.program, EvidenceDatabase(sizes | {"time": len(target_rows)}, load_atoms))


def split_lag(predicate: str) -> tuple[str, int]:
    """Split a compiled predicate name into its base name and lag.

    Args:
        predicate: A name such as "Class@1". Without a suffix the lag is 0.
    """
    name, _, lag = predicate.partition("@")
    return name, int(lag or 0)


def _find_probability_variable(rule: Rule) -> str:
    """Return `p` if the rule is `Chance(c,t1,k,p) ^ Next(t1,t2) => Class(c,t2,k)` up to renaming, else ""."""
    atoms = {atom.predicate: atom for atom in rule.atoms}
    if len(rule.atoms) != 3 or atoms.keys() != {"Chance@1", "Next", "Class"}:
        return ""
    cell, _, value, probability = atoms["Chance@1"].terms
    forecast_cell, _, forecast_value = atoms["Class"].terms
    is_consequent = isinstance(rule.formula, Compound) and rule.formula.operands[-1] == atoms["Class"]
    return probability.name if is_consequent and (cell, value) == (forecast_cell, forecast_value) else ""


def _expand_class_shorthand(atom: Atom) -> Atom:
    """Expand `Class4(c,t)` to `Class(c,t,4)`."""
    if match := re.fullmatch(r"Class(\d+)", atom.predicate):
        return Atom("Class", (*atom.terms, Term(match[1], is_variable=False, column=atom.column)), atom.column)
    return atom


def _is_link(rule: Rule) -> bool:
    return isinstance(rule.formula, Atom) and rule.formula.predicate == "Link" and not rule.formula.variables


def _is_collective(rule: Rule) -> bool:
    return len({atom.terms[:-1] for atom in rule.atoms if atom.predicate == "Class"}) != 1


def _apply_lags(rule: Rule, schema: MlnSchema) -> Rule:
    lags = _compute_lags(rule, schema)
    renamed = {}
    for atom in rule.atoms:
        argument_types = schema.predicates[atom.predicate]
        if atom.predicate == "Next" or "time" not in argument_types:
            continue
        lag = lags[atom.terms[argument_types.index("time")].name]
        if lag == 0 and atom.predicate in OBSERVED_PREDICATES:
            raise rule.make_error(atom, f"{atom.predicate} is not observed at the forecast time. Use an earlier time.")
        if lag > 0 or atom.predicate != "Class":
            renamed[atom] = replace(atom, predicate=f"{atom.predicate}@{lag}")
    lagged = rule.replace_atoms(renamed)
    _validate_time_order(lagged)
    return lagged


def _validate_time_order(rule: Rule) -> None:
    """Reject a rule that infers an earlier class from a later time, or that relates non-consecutive times."""
    if isinstance(rule.formula, Compound) and rule.formula.operator == "implies":
        _, consequent = rule.formula.operands
        class_atoms = [atom for atom in iter_atoms(consequent) if atom.predicate.startswith("Class")]
        if class_atoms and all(atom.predicate != "Class" for atom in class_atoms):
            raise rule.make_error(
                class_atoms[0], "the rule infers an earlier class from a later time, which leaks future data."
            )
    next_atoms = [atom for atom in rule.atoms if atom.predicate == "Next"]
    for literals in iter_falsifying_cases(rule, "Class"):
        if any(atom.predicate == "Class" for atom in literals) and not all(literals.get(atom) for atom in next_atoms):
            raise rule.make_error(
                next_atoms[0], "Next must be a condition of the whole rule, or it would relate any two times."
            )


def _compute_lags(rule: Rule, schema: MlnSchema) -> dict[str, int]:
    """Return the number of `Next` steps from each time variable to the rule's latest one."""
    times = [name for name, type_name in infer_variable_types(rule, schema).items() if type_name == "time"]
    next_atoms = [atom.variables for atom in rule.atoms if atom.predicate == "Next"]
    position = dict.fromkeys(times[:1], 0)
    for _ in next_atoms:
        for earlier, later in next_atoms:
            if earlier in position:
                position.setdefault(later, position[earlier] + 1)
            elif later in position:
                position[earlier] = position[later] - 1
    if len(position) < len(times) or any(position[later] - position[earlier] != 1 for earlier, later in next_atoms):
        raise rule.make_error(None, "the rule's times must follow one another through Next.")
    return {name: max(position.values()) - own_position for name, own_position in position.items()}
