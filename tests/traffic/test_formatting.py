import pytest

from trajcal.traffic.formatting import RuleDescriber, format_class_labels, format_class_ranges, get_class_names
from trajcal.traffic.rules import DEFAULT_RULES, TrafficRules, build_paper_rules

EDGES = (0.25, 0.5, 0.75, 1.0)
CLASS_NAMES = get_class_names(EDGES)


def test_classes_have_names_and_ranges():
    assert format_class_labels([-0.2, 0.3]) == ["Quiet (under -20%)", "Normal (-20% to +30%)", "Busy (+30% or more)"]
    assert format_class_ranges(EDGES, 800) == [
        "under 1,000",
        "1,000 to 1,200",
        "1,200 to 1,400",
        "1,400 to 1,600",
        "1,600 or more",
    ]
    assert len(set(get_class_names([edge / 10 for edge in range(-3, 6)]))) == 10


@pytest.mark.parametrize(
    ("rule", "constants", "weight", "sentence"),
    [
        (
            "Around(c,t1,+b) ^ Next(t1,t2) => Class(c,t2,+k)",
            {"b": "30", "k": "2"},
            1,
            "When the neighbours are 30% to 50% above usual now, this cell is likelier to be Busy next.",
        ),
        (
            "Class4(c1,t1) ^ Next(t1,t2) ^ Neighbors(c1,c2) => !Class0(c2,t2)",
            {},
            1,
            "When a neighbour is Surging now, this cell is less likely to be Normal next.",
        ),
        (
            "Band(c,t0,-15) ^ Next(t0,t1) ^ Next(t1,t2) ^ Day(t2,Sun) => !Class0(c,t2)",
            {},
            -1,
            "When this cell is 0% to 15% below usual a step ago and it is Sunday, "
            "this cell is likelier to be Normal next.",
        ),
        ('Class1("x",t)', {}, -2, "Cell x is less likely to be Fairly busy next."),
        (
            "Part(t,Night) => !Class4(c,t).",
            {},
            1_000,
            "When it is night, it is ruled out that this cell is Surging next.",
        ),
        (
            "Neighbors(a,b) => (Class0(a,t) <=> Class0(b,t))",
            {},
            1,
            "It is likelier that this cell is Normal next just when a neighbour is Normal next.",
        ),
    ],
)
def test_rules_are_described_in_english(rule, constants, weight, sentence):
    (compiled,) = TrafficRules(rule, ["x", "y"], 5).program.rules
    assert RuleDescriber(compiled, constants, CLASS_NAMES).describe_rule(weight) == sentence


@pytest.mark.parametrize("text", [DEFAULT_RULES, build_paper_rules(5)])
def test_builtin_weights_have_distinct_descriptions(text):
    weights = TrafficRules(text, ["x"], 5).program.weights
    assert len({RuleDescriber(rule, constants, CLASS_NAMES).describe_rule() for rule, constants in weights}) == len(
        weights
    )
