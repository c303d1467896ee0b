"""Compilation of rules against a schema of predicates and types.

A rule's count of true groundings is a constant minus its count of false ones. The negated rule is split into disjoint
*cases*, each a conjunction of literals. A case's evidence is grounded by joins, which reduces a grounding to its hidden
atoms and a *pattern*: a table of the weights that each assignment of those atoms violates.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from trajcal.base.errors import InputError
from trajcal.mln.syntax import Atom, Rule, Term, evaluate_formula, iter_atoms

HARD_WEIGHT = 1_000.0
MAX_WEIGHTS = 100_000
MAX_TABLE_SIZE = 2_000_000

Literal = tuple[Atom, bool]  # an atom and its truth value
Unknown = tuple[Term, ...]  # a hidden atom's arguments, without the last (its value)


@dataclass(frozen=True)
class MlnSchema:
    """The argument types of each predicate, the constants of each type, and the name of the hidden predicate.

    A type without constants, such as time, can be used only through variables.
    """

    predicates: Mapping[str, tuple[str, ...]]
    constants: Mapping[str, Sequence[str]]
    hidden_predicate: str
    ordered_types: Collection[str] = ()  # types whose constants are ordinal

    @property
    def unknown_types(self) -> tuple[str, ...]:
        return self.predicates[self.hidden_predicate][:-1]

    @property
    def value_type(self) -> str:
        return self.predicates[self.hidden_predicate][-1]

    @property
    def value_count(self) -> int:
        """The number of values that an unknown can take."""
        return len(self.constants[self.value_type])

    def get_constant_index(self, type_name: str, term: Term) -> int:
        """Return the index of a constant within its type.

        Args:
            type_name: A key of `constants`.
            term: A constant of that type.
        """
        return self.constants[type_name].index(term.name)


@dataclass(frozen=True)
class FalsifyingCase:
    """One conjunction of literals that makes a rule false."""

    rule: Rule
    types: dict[str, str]  # type of each variable to be grounded
    evidence: list[Literal]
    unknowns: list[Unknown]
    key_variables: list[str]  # the grounded variables that select the pattern
    first_unary_pattern: int  # unary patterns also apply when both unknowns are the same
    first_pair_pattern: int


@dataclass(frozen=True)
class _RuleVariables:
    """A rule's variables, grouped by role."""

    types: dict[str, str]
    sizes: dict[str, int]  # number of constants of each variable whose type lists them
    plus: list[str]  # variables with one weight per constant
    summed: list[str]  # used only as a hidden atom's value: patterns sum over them, so they are not grounded
    key_variables: list[str]  # grounded variables that select a grounding's weight or value

    @classmethod
    def from_rule(cls, rule: Rule, schema: MlnSchema) -> Self:
        """Classify the variables of a rule.

        Args:
            rule: Parsed rule.
            schema: Predicates and types that the rule is validated against.
        """
        types = infer_variable_types(rule, schema)
        plus_terms = [term for atom in iter_atoms(rule.formula) for term in atom.terms if term.has_plus]
        for term in plus_terms:
            if types[term.name] not in schema.constants:
                raise rule.make_error(
                    term, f"+{term.name} is invalid: a {types[term.name]} cannot have a weight of its own."
                )
        grounded = set()
        value_variables = []
        for atom in rule.atoms:
            is_hidden = atom.predicate == schema.hidden_predicate
            grounded |= {term.name for term in (_get_unknown(atom) if is_hidden else atom.terms) if term.is_variable}
            if is_hidden and atom.terms[-1].is_variable:
                value_variables.append(atom.terms[-1].name)
        plus = list(dict.fromkeys(term.name for term in plus_terms))
        return cls(
            types,
            sizes={
                name: len(schema.constants[type_name])
                for name, type_name in types.items()
                if type_name in schema.constants
            },
            plus=plus,
            summed=[name for name in types if name not in grounded],
            key_variables=[name for name in dict.fromkeys(plus + value_variables) if name in grounded],
        )

    def get_shape(self, names: list[str]) -> list[int]:
        """Return the number of constants of each variable.

        Args:
            names: Variable names.
        """
        return [self.sizes[name] for name in names]


class MlnProgram:
    """Compiled rules. The sparse matrices `unary` and `pair` map weights to each pattern's log-potentials.

    Args:
        rules: Parsed rules; at least one.
        schema: Predicates and types that the rules are validated against.
    """

    def __init__(self, rules: Sequence[Rule], schema: MlnSchema) -> None:
        if not rules:
            raise InputError("The rule set is empty. Give at least one rule.")
        self.rules = list(rules)
        self.schema = schema
        self.cases: list[FalsifyingCase] = []
        # per weight: its rule and the constants of the + variables
        self.weights: list[tuple[Rule, dict[str, str]]] = []
        self._unary_tables: list[sparse.coo_array] = []
        self._pair_tables: list[sparse.coo_array] = []
        self._second_difference_tables: list[sparse.coo_array] = []
        for rule in rules:
            self._add_rule(rule)
        self.unary = self._stack_tables(self._unary_tables)
        self.pair = self._stack_tables(self._pair_tables)
        # Second differences of the weights along ordered types, for the smoothness prior.
        self.second_differences = self._stack_tables(self._second_difference_tables)
        # NaN where a weight is learned.
        self.fixed_weights = np.array([_get_fixed_weight(rule) for rule, _ in self.weights])

    def _stack_tables(self, tables: list[sparse.coo_array]) -> sparse.csr_array:
        for table in tables:
            table.resize(table.shape[0], len(self.weights))
        return sparse.vstack([sparse.coo_array((0, len(self.weights))), *tables], format="csr")

    def _add_rule(self, rule: Rule) -> None:
        hidden_predicate = self.schema.hidden_predicate
        variables = _RuleVariables.from_rule(rule, self.schema)
        if len(self.weights) + math.prod(variables.get_shape(variables.plus)) > MAX_WEIGHTS:
            raise rule.make_error(
                None, f"the rules would have more than {MAX_WEIGHTS:,} weights. Use fewer + variables."
            )
        hidden_atoms = [atom for atom in rule.atoms if atom.predicate == hidden_predicate]
        if len({_get_unknown(atom) for atom in hidden_atoms}) > 2:
            raise rule.make_error(hidden_atoms[-1], "a rule may relate at most two unknowns.")
        open_cases = [
            case for case in iter_falsifying_cases(rule, hidden_predicate) if any(atom in case for atom in hidden_atoms)
        ]
        if not open_cases:
            raise rule.make_error(None, f"the rule does not constrain the predicate {hidden_predicate}.")

        for literals in open_cases:
            self._add_case(rule, variables, literals)
        self._add_second_differences(variables)
        constants = [self.schema.constants[variables.types[name]] for name in variables.plus]
        self.weights += [
            (rule, dict(zip(variables.plus, binding, strict=True))) for binding in itertools.product(*constants)
        ]

    def _add_case(self, rule: Rule, variables: _RuleVariables, literals: dict[Atom, bool]) -> None:
        value_count = self.schema.value_count
        hidden_literals = [
            (atom, is_true) for atom, is_true in literals.items() if atom.predicate == self.schema.hidden_predicate
        ]
        unknowns = list(dict.fromkeys(_get_unknown(atom) for atom, _ in hidden_literals))
        case = FalsifyingCase(
            rule,
            types={name: type_name for name, type_name in variables.types.items() if name not in variables.summed},
            evidence=[literal for literal in literals.items() if literal not in hidden_literals],
            unknowns=unknowns,
            key_variables=variables.key_variables,
            first_unary_pattern=sum(table.shape[0] for table in self._unary_tables) // value_count,
            first_pair_pattern=sum(table.shape[0] for table in self._pair_tables) // value_count**2,
        )
        self.cases.append(case)
        self._unary_tables.append(self._build_table(case, variables, hidden_literals, unknown_count=1))
        if len(unknowns) == 2:
            self._pair_tables.append(self._build_table(case, variables, hidden_literals, unknown_count=2))

    def _build_table(
        self, case: FalsifyingCase, variables: _RuleVariables, hidden_literals: list[Literal], unknown_count: int
    ) -> sparse.coo_array:
        """Return the negated counts of false groundings: a row per pattern and assignment, a column per weight."""
        unknown_axes = [f"unknown {number}" for number in range(unknown_count)]
        row_shape = variables.get_shape(variables.key_variables) + [self.schema.value_count] * unknown_count
        shape = row_shape + variables.get_shape(variables.summed)
        if math.prod(shape) > MAX_TABLE_SIZE:
            raise case.rule.make_error(None, "the rule has too many combinations of values. Use fewer variables.")
        axes = variables.key_variables + unknown_axes + variables.summed
        grid = dict(zip(axes, np.indices(shape).reshape(len(shape), -1), strict=True))

        is_false = np.ones(math.prod(shape), bool)
        for atom, is_true in hidden_literals:
            term = atom.terms[-1]
            atom_value = (
                grid[term.name] if term.is_variable else self.schema.get_constant_index(self.schema.value_type, term)
            )
            unknown = min(case.unknowns.index(_get_unknown(atom)), unknown_count - 1)
            is_false &= (grid[unknown_axes[unknown]] == atom_value) == is_true

        weight = np.zeros(len(is_false), np.int64)
        for name in variables.plus:
            weight = weight * variables.sizes[name] + grid[name]
        row = np.ravel_multi_index([grid[axis] for axis in variables.key_variables + unknown_axes], row_shape)
        entries = (row[is_false], len(self.weights) + weight[is_false])
        return sparse.coo_array((np.full(is_false.sum(), -1.0), entries), shape=(math.prod(row_shape), MAX_WEIGHTS))

    def _add_second_differences(self, variables: _RuleVariables) -> None:
        """Add second differences of the weights along each ordered + variable, if the rule has two or more."""
        shape = variables.get_shape(variables.plus)
        weights = len(self.weights) + np.arange(math.prod(shape)).reshape(shape)
        ordered_axes = [
            axis for axis, name in enumerate(variables.plus) if variables.types[name] in self.schema.ordered_types
        ]
        if len(ordered_axes) < 2:
            return
        for axis in ordered_axes:
            axis_first = np.moveaxis(weights, axis, 0)
            triples = np.stack([axis_first[:-2], axis_first[1:-1], axis_first[2:]]).reshape(3, -1)
            difference_count = triples.shape[1]
            entries = (np.tile(np.arange(difference_count), 3), triples.ravel())
            coefficients = np.repeat([1.0, -2.0, 1.0], difference_count)
            self._second_difference_tables.append(
                sparse.coo_array((coefficients, entries), shape=(difference_count, MAX_WEIGHTS))
            )


def _get_unknown(atom: Atom) -> Unknown:
    return atom.terms[:-1]


def _get_fixed_weight(rule: Rule) -> float:
    if rule.is_hard:
        return HARD_WEIGHT
    return np.nan if rule.weight is None else rule.weight


def infer_variable_types(rule: Rule, schema: MlnSchema) -> dict[str, str]:
    """Validate a rule's atoms against a schema and return the type of each variable.

    Args:
        rule: Parsed rule.
        schema: Predicates, types and constants.

    Raises:
        RuleError: A predicate or constant is undefined, an arity is wrong, or a variable has two types.
    """
    types: dict[str, str] = {}
    for atom in rule.atoms:
        if (argument_types := schema.predicates.get(atom.predicate)) is None:
            raise rule.make_error(
                atom, f"there is no predicate {atom.predicate}; choose from {', '.join(schema.predicates)}."
            )
        if len(argument_types) != len(atom.terms):
            raise rule.make_error(atom, f"{atom.predicate} takes ({', '.join(argument_types)}).")
        for term, type_name in zip(atom.terms, argument_types, strict=True):
            if term.is_variable and types.setdefault(term.name, type_name) != type_name:
                raise rule.make_error(term, f"{term.name} is a {type_name} here but a {types[term.name]} elsewhere.")
            if type_name in schema.constants and not schema.constants[type_name]:
                raise rule.make_error(term, f"no {type_name} has been declared.")
            if not term.is_variable and term.name not in (valid_names := schema.constants.get(type_name, ())):
                hint = f"; choose from {', '.join(valid_names[:24])}" if valid_names else ""
                raise rule.make_error(term, f"{term.name} is not a {type_name}{hint}.")
    return types


def iter_falsifying_cases(rule: Rule, hidden_predicate: str) -> Iterator[dict[Atom, bool]]:
    """Yield disjoint conjunctions whose union is the rule's negation, by Shannon expansion.

    Args:
        rule: Parsed rule.
        hidden_predicate: Predicate whose atoms are expanded last, after the evidence.
    """
    atoms = sorted(rule.atoms, key=lambda atom: atom.predicate == hidden_predicate)

    def expand_assignment(assignment: dict[Atom, bool]) -> Iterator[dict[Atom, bool]]:
        value = evaluate_formula(rule.formula, assignment)
        if value is False:
            yield assignment
        elif value is None:
            for is_true in (True, False):
                yield from expand_assignment(assignment | {atoms[len(assignment)]: is_true})

    return expand_assignment({})
