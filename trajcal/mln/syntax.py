"""Parser for the rule language. Rules become syntax trees and are never executed as code."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedInput

from trajcal.base.errors import InputError

MAX_RULES = 1_000
MAX_LINE_LENGTH = 400
MAX_ATOMS = 10
MAX_WEIGHT = 100
_MAX_NESTING = 40
_GRAMMAR = r"""
    start: [NUMBER] iff [HARD]
    ?iff: implies | implies ("<=>" | "⇔") implies -> iff
    ?implies: disjunction | disjunction ("=>" | "⇒") implies -> implies
    ?disjunction: conjunction | disjunction (_V | "|" | "∨") conjunction -> disjunction
    ?conjunction: unary | conjunction ("^" | "&" | "∧") unary -> conjunction
    ?unary: ("!" | "¬") unary -> negate | "(" iff ")" | NAME "(" term ("," term)* ")" -> atom
    term: [PLUS] VARIABLE | NAME | NUMBER | TEXT
    HARD: "."
    PLUS: "+"
    _V: "v"
    NAME: /[A-Z][A-Za-z0-9_]*/
    VARIABLE: /[a-z][A-Za-z0-9_]*/
    NUMBER: /-?[0-9]+(\.[0-9]+)?/
    TEXT: /"[^"]*"/
    %ignore /\s+/
    %ignore /(\/\/|#).*/
"""


class RuleError(InputError):
    """An invalid rule, with the 1-based line and column of the error."""

    def __init__(self, line: int, column: int, message: str) -> None:
        super().__init__(f"Line {line}, column {column}: {message}")
        self.line = line
        self.column = column


@dataclass(frozen=True)
class Term:
    """An argument of an atom: a variable or a constant."""

    name: str
    is_variable: bool
    has_plus: bool = field(default=False, compare=False)  # one weight per constant of this variable
    column: int = field(default=1, compare=False)


@dataclass(frozen=True)
class Atom:
    """A predicate applied to terms."""

    predicate: str
    terms: tuple[Term, ...]
    column: int = field(default=1, compare=False)

    @property
    def variables(self) -> list[str]:
        return [term.name for term in self.terms if term.is_variable]


@dataclass(frozen=True)
class Compound:
    """A logical operator applied to formulas."""

    operator: str  # negate, conjunction, disjunction, implies or iff
    operands: tuple[Formula, ...]


Formula = Atom | Compound


@dataclass(frozen=True)
class Rule:
    """A formula that is hard, has a fixed `weight`, or has a weight to be learned (`weight` is None)."""

    formula: Formula
    text: str
    line: int
    weight: float | None = None
    is_hard: bool = False

    @property
    def atoms(self) -> list[Atom]:
        return list(dict.fromkeys(iter_atoms(self.formula)))

    def make_error(self, node: Atom | Term | None, message: str) -> RuleError:
        """Return an error located in this rule.

        Args:
            node: Atom or term whose column is reported; None reports column 1.
            message: Description of the error.
        """
        return RuleError(self.line, node.column if node else 1, message)

    def replace_atoms(self, replacements: Mapping[Atom, Atom]) -> Rule:
        """Return a copy of the rule with some atoms replaced.

        Args:
            replacements: New atom for each atom to be replaced.
        """

        def replace_in_formula(formula: Formula) -> Formula:
            if isinstance(formula, Atom):
                return replacements.get(formula, formula)
            return replace(formula, operands=tuple(map(replace_in_formula, formula.operands)))

        return replace(self, formula=replace_in_formula(self.formula))


def iter_atoms(formula: Formula) -> Iterator[Atom]:
    """Yield the atoms of a formula from left to right, including repeats.

    Args:
        formula: An atom or a compound formula.
    """
    if isinstance(formula, Atom):
        yield formula
    else:
        for operand in formula.operands:
            yield from iter_atoms(operand)


def evaluate_formula(formula: Formula, assignment: Mapping[Atom, bool]) -> bool | None:
    """Evaluate a formula in three-valued logic.

    Args:
        formula: An atom or a compound formula.
        assignment: Truth values of some of its atoms.

    Returns:
        The truth value, or None if `assignment` does not determine it.
    """
    if isinstance(formula, Atom):
        return assignment.get(formula)
    operand_values = [evaluate_formula(operand, assignment) for operand in formula.operands]
    if formula.operator == "negate":
        return _evaluate_not(*operand_values)
    left, right = operand_values
    if formula.operator == "disjunction":
        return _evaluate_or(left, right)
    if formula.operator == "conjunction":
        return _evaluate_not(_evaluate_or(_evaluate_not(left), _evaluate_not(right)))
    if formula.operator == "implies":
        return _evaluate_or(_evaluate_not(left), right)
    return None if None in operand_values else left == right


def _evaluate_not(value: bool | None) -> bool | None:
    return None if value is None else not value


def _evaluate_or(left: bool | None, right: bool | None) -> bool | None:
    if left or right:
        return True
    return None if None in (left, right) else False


class _FormulaTransformer(Transformer[Token, Any]):
    """Converts a Lark parse tree to terms, atoms and compounds. Lark dispatches on the grammar's rule names."""

    def term(self, children: list[Token | None]) -> Term:
        """Build a term.

        Args:
            children: The optional plus sign and the name token.
        """
        token: Any = children[-1]
        name = token[1:-1] if token.type == "TEXT" else str(token)
        has_plus = any(child is not None and child.type == "PLUS" for child in children)
        return Term(name, is_variable=token.type == "VARIABLE", has_plus=has_plus, column=token.column)

    def atom(self, children: list[Any]) -> Atom:
        """Build an atom.

        Args:
            children: The predicate token, followed by the terms.
        """
        predicate, *terms = children
        return Atom(str(predicate), tuple(terms), predicate.column)

    def __default__(self, data: str, children: list[Any], meta: Any) -> Any:
        return children if data == "start" else Compound(str(data), tuple(children))


@cache
def _get_parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", maybe_placeholders=True)


def parse_rules(text: str) -> list[Rule]:
    """Parse one rule per line, skipping blank lines and comments.

    Args:
        text: Rules. A leading number fixes a rule's weight, and a trailing full stop makes the rule hard.

    Raises:
        RuleError: A line has a syntax error or exceeds a size limit.
    """
    lines = {
        line_number: line
        for line_number, line in enumerate(text.splitlines(), start=1)
        if line.strip() and not line.lstrip().startswith(("#", "//"))
    }
    if len(lines) > MAX_RULES:
        raise RuleError(list(lines)[MAX_RULES], 1, f"there are more than {MAX_RULES:,} rules.")
    return [_parse_rule(line_number, line) for line_number, line in lines.items()]


def _parse_rule(line_number: int, line: str) -> Rule:
    if len(line) > MAX_LINE_LENGTH or sum(map(line.count, "!¬(")) > _MAX_NESTING:
        raise RuleError(
            line_number,
            1,
            f"a rule may have up to {MAX_LINE_LENGTH} characters and {_MAX_NESTING} brackets and negations.",
        )
    try:
        weight, formula, hard = _FormulaTransformer().transform(_get_parser().parse(line))
    except UnexpectedInput as error:
        if getattr(getattr(error, "token", None), "type", "") == "$END":
            raise RuleError(line_number, len(line.rstrip()) + 1, "unexpected end of the rule.") from None
        unexpected_text = line[error.column - 1 :].split()[0][:12]
        raise RuleError(line_number, error.column, f"{unexpected_text!r} is not expected here.") from None
    rule = Rule(formula, line.strip(), line_number, None if weight is None else float(weight), hard is not None)
    if len(rule.atoms) > MAX_ATOMS:
        raise rule.make_error(rule.atoms[MAX_ATOMS], f"a rule may have up to {MAX_ATOMS} different atoms.")
    if rule.weight is not None and (rule.is_hard or abs(rule.weight) > MAX_WEIGHT):
        raise rule.make_error(None, f"a rule is either hard or has a weight, of up to ±{MAX_WEIGHT}.")
    return rule
