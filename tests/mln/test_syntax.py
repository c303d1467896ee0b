import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trajcal import InputError
from trajcal.mln.syntax import Atom, RuleError, parse_rules
from trajcal.traffic.rules import DEFAULT_RULES, TrafficRules


def format_tree(formula):
    return (
        formula.predicate
        if isinstance(formula, Atom)
        else f"{formula.operator}({' '.join(map(format_tree, formula.operands))})"
    )


def test_precedence_weights_and_comments():
    soft, fixed, hard = parse_rules(
        "// note\n!A(x) v B(v) ^ C(x) => D(x) <=> E(x)\n\n-1.5 A(x) ∧ ¬B(x) # why\nA(x) => B(x) => C(x)."
    )
    assert format_tree(soft.formula) == "iff(implies(disjunction(negate(A) conjunction(B C)) D) E)"
    assert format_tree(hard.formula) == "implies(A implies(B C))"
    assert [(rule.line, rule.weight, rule.is_hard) for rule in (soft, fixed, hard)] == [
        (2, None, False),
        (4, -1.5, False),
        (5, None, True),
    ]


@pytest.mark.parametrize(
    ("rule", "column", "message"),
    [
        ("Class0(c,t) ^^ Class1(c,t)", 14, "not expected"),
        ("Class0(c,t) =>", 15, "unexpected end"),
        ("__import__('os')", 1, "not expected"),
        ("Class0(c,t) ^ Rain(t)", 15, "no predicate Rain"),
        ("Class0(c)", 1, "takes"),
        ("Class7(c,t)", 1, "7 is not a class"),
        ("Class0(c,t) ^ Day(c,Mon)", 19, "c is a time here"),
        ("Class0(c,+t)", 11, "weight of its own"),
        ("Level(c,t,+l) => Class0(c,t)", 1, "not observed at the forecast time"),
        ("Class4(c,t2) ^ Next(t1,t2) => Class4(c,t1)", 31, "leaks future data"),
        ("Class0(c,t1) => Class0(c,t2)", 1, "through Next"),
        ("Class0(c,t1) ^ !Next(t1,t2) => Class0(c,t2)", 17, "any two times"),
        ("Class0(a,t) ^ Class0(b,t) => Class0(c,t)", 30, "two unknowns"),
        ("Class0(a,t) ^ Link(a,b,+n)", 25, "no link has been declared"),
        ("Day(t,Mon)", 1, "does not constrain"),
        ("900 Class0(c,t)", 1, "±100"),
        ("(" * 50 + "Class0(c,t)" + ")" * 50, 1, "brackets"),
        (" v ".join(f"Neighbors(a{i},c)" for i in range(11)), 181, "10 different atoms"),
        (" ^ ".join(f"Level(c,t1,+l{i})" for i in range(4)) + " ^ Next(t1,t2) => Class0(c,t2)", 1, "100,000 weights"),
    ],
)
def test_errors_report_line_and_column(rule, column, message):
    with pytest.raises(RuleError, match=message) as error_info:
        TrafficRules(f"Class0(c,t)\n{rule}", ["a", "b"], 5)
    assert (error_info.value.line, error_info.value.column) == (2, column)


_FRAGMENTS = [*'()!^,.+"\n ', " v ", "=>", "<=>", "//", "1.5", "c", "t", "Class0(c,t)", "Class(d,t2,+k)", "Next(t,t2)"]
_FRAGMENTS += ["Next(t,t)", "Neighbors(c,d)", 'Link("a","b",X)', "Link(c,d,+n)", "Level(c,t,l)", "Class", "Day(t2,Mon)"]
_ATOMS = st.sampled_from([fragment for fragment in _FRAGMENTS if fragment.endswith(")") and len(fragment) > 1])
_FORMULAS = st.recursive(
    _ATOMS,
    lambda part: st.builds(
        "{}({}{}{})".format, st.sampled_from(["", "!"]), part, st.sampled_from([" ^ ", " v ", "=>", "<=>"]), part
    ),
    max_leaves=6,
)
_MUTATED_RULES = st.builds(
    lambda at, text: DEFAULT_RULES[:at] + text + DEFAULT_RULES[at + 1 :], st.integers(0, 600), st.text(max_size=2)
)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(st.text() | st.lists(st.sampled_from(_FRAGMENTS), max_size=12).map("".join) | _FORMULAS | _MUTATED_RULES)
def test_any_text_compiles_or_raises_input_error(text):
    with contextlib.suppress(InputError):
        program = TrafficRules(text, ["a", "b"], 5).program
        assert program.unary.shape[1] == len(program.weights) > 0
