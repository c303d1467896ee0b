"""Compare the engine with a reference that grounds every formula with every constant in every possible world."""

import itertools

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.special import logsumexp, softmax

from trajcal.mln.grounding import EvidenceDatabase, ground_program
from trajcal.mln.inference import compute_marginals, find_map_assignment
from trajcal.mln.learning import PseudoLikelihood, fit_pseudo_likelihood, fit_voted_perceptron
from trajcal.mln.network import LogPotentials
from trajcal.mln.program import MlnProgram, MlnSchema, infer_variable_types
from trajcal.mln.syntax import Atom, RuleError, iter_atoms, parse_rules

PREDICATES = {"Is": ("item", "label"), "Was": ("item", "label"), "Near": ("item", "item"), "Odd": ("item",)}
RULES = """
Is(x,+k)
Was(x,+j) => Is(x,+k)
Was(x,k) ^ Near(x,y) => !Is(y,k)
Near(x,y) ^ Is(x,+j) => Is(y,+k)
Near(x,y) => (Is(x,A) <=> Is(y,A))
!Odd(x) ^ (Is(x,B) v Is(x,C))
Near(x,x) v Odd(+y) v Is(y,C)
Is("0",k) => Is("1",k)
"""
OPERATORS = {"negate": lambda a: not a, "conjunction": lambda a, b: a and b, "disjunction": lambda a, b: a or b}
OPERATORS |= {"implies": lambda a, b: b or not a, "iff": lambda a, b: a == b}


def build_network(text, true_atoms, item_count):
    schema = MlnSchema(PREDICATES, {"item": list(map(str, range(item_count))), "label": list("ABC")}, "Is")
    program = MlnProgram(parse_rules(text), schema)
    database = EvidenceDatabase(
        {"item": item_count, "label": 3}, lambda p: np.array(sorted(true_atoms[p])).reshape(-1, len(PREDICATES[p])).T
    )
    return program, ground_program(program, database)


def count_groundings_by_enumeration(program, true_atoms, values):
    true_atoms = true_atoms | {"Is": set(enumerate(values))}
    constants = program.schema.constants
    counts = {(rule.line, *binding_values.values()): 0 for rule, binding_values in program.weights}

    def is_satisfied(formula, binding):
        if isinstance(formula, Atom):
            names = (binding[term.name] if term.is_variable else term.name for term in formula.terms)
            return (
                tuple(
                    constants[type_name].index(n)
                    for n, type_name in zip(names, PREDICATES[formula.predicate], strict=True)
                )
                in true_atoms[formula.predicate]
            )
        return OPERATORS[formula.operator](*(is_satisfied(operand, binding) for operand in formula.operands))

    for rule in program.rules:
        types = infer_variable_types(rule, program.schema)
        plus = dict.fromkeys(term.name for atom in iter_atoms(rule.formula) for term in atom.terms if term.has_plus)
        for binding_values in itertools.product(*(constants[type_name] for type_name in types.values())):
            binding = dict(zip(types, binding_values, strict=True))
            counts[rule.line, *(binding[name] for name in plus)] += is_satisfied(rule.formula, binding)
    return np.array(list(counts.values()), float)


@pytest.fixture(scope="module", params=range(3))
def case(request):
    rng = np.random.default_rng(request.param)
    sizes = {"Was": (4, 3), "Near": (4, 4), "Odd": (4,)}
    true_atoms = {name: set(map(tuple, np.argwhere(rng.random(size) < 0.45).tolist())) for name, size in sizes.items()}
    program, network = build_network(RULES, true_atoms, 4)
    worlds = np.array(list(itertools.product(range(3), repeat=4)))
    return (
        network,
        worlds,
        np.array([count_groundings_by_enumeration(program, true_atoms, world) for world in worlds]),
        rng.normal(size=len(program.weights)),
    )


def test_grounding_counts_match_enumeration(case):
    network, worlds, counts, _ = case
    actual = np.array([network.count_true_groundings(world) for world in worlds])
    np.testing.assert_allclose(actual - actual[0], counts - counts[0])


def test_map_and_marginals_match_enumeration(case):
    network, worlds, counts, weights = case
    scores = network.compute_log_potentials(weights)
    probabilities = softmax(counts @ weights)
    assert find_map_assignment(scores).tolist() == worlds[probabilities.argmax()].tolist()
    np.testing.assert_allclose(compute_marginals(scores), np.tensordot(probabilities, np.eye(3)[worlds], 1), atol=1e-9)


def test_pseudo_likelihood_and_gradient_match_enumeration(case):
    network, worlds, counts, weights = case

    def compute_reference_loss(weights):
        conditioning_masks = ((np.delete(worlds, u, axis=1) == np.delete(worlds[50], u)).all(axis=1) for u in range(4))
        return sum(logsumexp(counts[rows] @ weights) - counts[50] @ weights for rows in conditioning_masks)

    loss, gradient = PseudoLikelihood(network, worlds[50])(weights)
    assert loss == pytest.approx(compute_reference_loss(weights))
    np.testing.assert_allclose(gradient, approx_fprime(weights, compute_reference_loss), atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_belief_propagation_is_exact_on_trees_and_close_on_loops(seed):
    rng = np.random.default_rng(seed)
    tree = np.array([(rng.integers(u), u) for u in range(1, 8)])
    loops = np.unique(np.vstack([tree, [(0, 7), (1, 6), (2, 5)]]), axis=0)
    for edges, strength, tolerance in ((tree, 1.0, 1e-3), (loops, 0.3, 0.02)):
        scores = LogPotentials(rng.normal(size=(8, 3)), edges, strength * rng.normal(size=(len(edges), 3, 3)))
        np.testing.assert_allclose(
            compute_marginals(scores, max_enumerated_worlds=1), compute_marginals(scores), atol=tolerance
        )
        assert find_map_assignment(scores, max_enumerated_worlds=1).tolist() == find_map_assignment(scores).tolist()


def test_hard_rules_override_soft_weights():
    program, network = build_network("50 Is(x,A)\nNear(x,y) ^ Is(x,A) => Is(y,B).", {"Near": {(0, 1), (0, 2)}}, 3)
    scores = network.compute_log_potentials(program.fixed_weights)
    assert find_map_assignment(scores).tolist()[1:] == [0, 0]
    assert compute_marginals(scores)[0, 0] < 1e-9


def test_likelihood_recovers_known_weights_and_keeps_fixed_ones():
    rng = np.random.default_rng(0)
    previous = rng.integers(3, size=6_000)
    scores = 1.5 * np.eye(3)[previous] + [0.7, 0, 0]
    network = build_network("Was(x,k) => Is(x,k)\n0.7 Is(x,A)", {"Was": set(enumerate(previous.tolist()))}, 6_000)[1]
    assert fit_pseudo_likelihood(network, (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)).tolist() == [
        pytest.approx(1.5, abs=0.08),
        0.7,
    ]


def test_perceptron_fits_separable_data():
    previous = np.arange(30) % 3
    true_atoms = {"Was": set(enumerate(previous.tolist())), "Near": {(u, u + 1) for u in range(0, 30, 2)}}
    network = build_network("Was(x,+j) => Is(x,+k)\nNear(x,y) ^ Is(x,k) => Is(y,k)", true_atoms, 30)[1]
    scores = network.compute_log_potentials(fit_voted_perceptron(network, (previous + 1) % 3, epochs=200))
    assert find_map_assignment(scores).tolist() == ((previous + 1) % 3).tolist()


PAIRWISE_RULES = "Is(x,A)\nIs(x,C)\nWas(x,k) => Is(x,k)\nNear(x,y) => (Is(x,A) <=> Is(y,A))"


def sample_pairs(weights, pair_count, evidence_fraction=1.0):
    """Sample pairs exactly from PAIRWISE_RULES. A second item has evidence with rate `evidence_fraction`."""
    rng = np.random.default_rng(0)
    previous = rng.choice(3, (pair_count, 2), p=[0.6, 0.3, 0.1])
    previous[rng.random(pair_count) >= evidence_fraction, 1] = -1
    common_weight, rare_weight, persistence_weight, agreement_weight = weights
    unary = [common_weight, 0, rare_weight] + persistence_weight * (previous[..., None] == np.arange(3))
    is_a = np.arange(3) == 0
    joint = unary[:, 0, :, None] + unary[:, 1, None, :] + agreement_weight * (is_a[:, None] == is_a)
    sampled = (joint + rng.gumbel(size=joint.shape)).reshape(pair_count, 9).argmax(axis=1)
    true_atoms = {
        "Was": {(item, label) for item, label in enumerate(previous.ravel().tolist()) if label >= 0},
        "Near": {(item, item + 1) for item in range(0, 2 * pair_count, 2)},
    }
    return true_atoms, np.column_stack(np.divmod(sampled, 3)).ravel()


@pytest.mark.parametrize("learn", [fit_voted_perceptron, fit_pseudo_likelihood])
def test_weights_are_recovered_with_a_rare_class_and_pairwise_rules(learn):
    weights = [1.0, -1.5, 2.0, 0.8]
    true_atoms, world = sample_pairs(weights, 3_000)
    assert np.mean(world == 2) < 0.06
    assert learn(build_network(PAIRWISE_RULES, true_atoms, len(world))[1], world) == pytest.approx(weights, abs=0.15)


def test_pairwise_rules_improve_accuracy_for_unknowns_without_evidence():
    true_atoms, world = sample_pairs([0.0, 0.0, 3.0, 2.0], 1_000, evidence_fraction=0.0)
    accuracies = []
    for rules in (PAIRWISE_RULES, PAIRWISE_RULES.rpartition("\n")[0]):
        network = build_network(rules, true_atoms, len(world))[1]
        predicted = compute_marginals(network.compute_log_potentials(fit_pseudo_likelihood(network, world))).argmax(
            axis=1
        )
        accuracies.append(np.mean((predicted == world)[1::2]))
    assert accuracies[0] > accuracies[1] + 0.1


def test_rule_over_the_grounding_limit_is_rejected():
    with pytest.raises(RuleError, match=r"Line 1.*200 times"):
        build_network("Is(x,A) => Is(y,A)", {}, 100_000)
