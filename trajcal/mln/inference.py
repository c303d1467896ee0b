"""Marginal inference, MAP inference and Gibbs sampling.

Isolated unknowns have a closed form. Small connected components are enumerated exactly. Larger ones use belief
propagation, which is exact on trees and approximate on graphs with cycles.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.special import softmax

from trajcal.base.kernels import inline_kernel, kernel
from trajcal.mln.network import LogPotentials

MAX_ENUMERATED_WORLDS = 20_000
_MAX_SWEEPS = 60
_UNDAMPED_SWEEPS = 6
_DAMPING = 0.3
_CONVERGENCE_TOLERANCE = 1e-4
_MIN_LOG_POTENTIAL = -60  # a lower value would underflow to a potential of zero, and messages are divided by it


class EdgeIncidence(NamedTuple):
    """The edges incident to each unknown, in CSR layout.

    An endpoint's index is 2 × edge at the edge's first unknown, and 2 × edge + 1 at its second.
    """

    start: np.ndarray  # the endpoints of unknown u are `endpoints[start[u] : start[u + 1]]`
    endpoints: np.ndarray


def build_incidence(edges: np.ndarray, unknown_count: int) -> EdgeIncidence:
    """Group the endpoints of the edges by unknown.

    Args:
        edges: The two unknowns of each edge, shape [edge, 2].
        unknown_count: Number of unknowns, including isolated ones.
    """
    unknown_by_endpoint = edges.ravel()
    return EdgeIncidence(
        np.append(0, np.bincount(unknown_by_endpoint, minlength=unknown_count).cumsum()),
        np.argsort(unknown_by_endpoint, kind="stable"),
    )


def compute_marginals(scores: LogPotentials, max_enumerated_worlds: int = MAX_ENUMERATED_WORLDS) -> np.ndarray:
    """Compute the marginal distribution of every unknown.

    Args:
        scores: Log-potentials of the network.
        max_enumerated_worlds: Components with more joint assignments than this use sum-product belief propagation.

    Returns:
        Probabilities, shape [unknown, value].
    """
    if not len(scores.edges):
        return softmax(scores.unary, axis=1)
    return _compute_beliefs(scores, max_enumerated_worlds, maximize=False)


def find_map_assignment(scores: LogPotentials, max_enumerated_worlds: int = MAX_ENUMERATED_WORLDS) -> np.ndarray:
    """Find the jointly most probable (MAP) value of every unknown.

    Args:
        scores: Log-potentials of the network.
        max_enumerated_worlds: Components with more joint assignments than this use max-product belief propagation.

    Returns:
        Value indices, shape [unknown]. An approximate result is a local optimum under changes of a single unknown.
    """
    if not len(scores.edges):
        return scores.unary.argmax(axis=1)
    world = _compute_beliefs(scores, max_enumerated_worlds, maximize=True).argmax(axis=1)
    _run_iterated_conditional_modes(scores, build_incidence(scores.edges, len(world)), world)
    return world


@kernel
def run_gibbs_sweep(scores: LogPotentials, incidence: EdgeIncidence, world: np.ndarray, uniform: np.ndarray) -> None:
    """Resample each unknown in turn from its distribution conditional on the others.

    Args:
        scores: Log-potentials of the network.
        incidence: Edges incident to each unknown.
        world: Current values, shape [unknown]; updated in place.
        uniform: Random numbers in [0, 1), shape [unknown].
    """
    cumulative = np.empty(scores.unary.shape[1])
    for unknown in range(len(world)):
        _compute_conditional_scores(scores, incidence, world, unknown, cumulative)
        max_score = cumulative.max()
        total = 0.0
        for value in range(len(cumulative)):
            total += np.exp(cumulative[value] - max_score)
            cumulative[value] = total
        sampled_value = 0
        while sampled_value < len(cumulative) - 1 and cumulative[sampled_value] <= uniform[unknown] * total:
            sampled_value += 1
        world[unknown] = sampled_value


def _compute_beliefs(scores: LogPotentials, max_enumerated_worlds: int, maximize: bool) -> np.ndarray:
    """Return marginals [unknown, value], or with `maximize` an array whose row-wise argmax is the MAP assignment."""
    unknown_count, value_count = scores.unary.shape
    adjacency = sparse.coo_array(
        (np.ones(len(scores.edges), np.int8), tuple(scores.edges.T)), shape=(unknown_count, unknown_count)
    )
    _, component = connected_components(adjacency, directed=False)
    members = np.argsort(component, kind="stable")
    bounds = np.append(0, np.bincount(component).cumsum())
    spans = np.column_stack([bounds[:-1], bounds[1:]])
    is_small = np.diff(bounds) * np.log(value_count) <= np.log(max_enumerated_worlds) + 1e-9

    incidence = build_incidence(scores.edges, unknown_count)
    potentials = LogPotentials(
        _to_potentials(scores.unary, axis=1), scores.edges, _to_potentials(scores.pair, axis=(1, 2))
    )
    beliefs = np.empty((unknown_count, value_count))
    _enumerate_components(scores, incidence, members, spans[is_small], maximize, beliefs)
    _propagate_beliefs(potentials, incidence, members, spans[~is_small], maximize, beliefs)
    return beliefs


def _to_potentials(scores: np.ndarray, axis: int | tuple[int, ...]) -> np.ndarray:
    return np.exp((scores - scores.max(axis, keepdims=True)).clip(_MIN_LOG_POTENTIAL))


@inline_kernel
def _get_pair_entry(pair: np.ndarray, endpoint: int, own_value: int, other_value: int) -> float:
    """Return an entry of an edge's table, indexed from the side of `endpoint`."""
    if endpoint % 2 == 0:
        return pair[endpoint // 2, own_value, other_value]
    return pair[endpoint // 2, other_value, own_value]


@inline_kernel
def _get_adjacent_unknown(edges: np.ndarray, endpoint: int) -> int:
    return edges[endpoint // 2, 1 - endpoint % 2]


@inline_kernel
def _compute_conditional_scores(
    scores: LogPotentials, incidence: EdgeIncidence, world: np.ndarray, unknown: int, out: np.ndarray
) -> None:
    for value in range(len(out)):
        out[value] = scores.unary[unknown, value]
    for position in range(incidence.start[unknown], incidence.start[unknown + 1]):
        endpoint = incidence.endpoints[position]
        other_value = world[_get_adjacent_unknown(scores.edges, endpoint)]
        for value in range(len(out)):
            out[value] += _get_pair_entry(scores.pair, endpoint, value, other_value)


@kernel
def _enumerate_components(
    scores: LogPotentials,
    incidence: EdgeIncidence,
    members: np.ndarray,
    spans: np.ndarray,
    maximize: bool,
    beliefs: np.ndarray,
) -> None:
    """Score every joint assignment of each component. The digits of an assignment's index are its members' values."""
    value_count = scores.unary.shape[1]
    world = np.zeros(len(scores.unary), np.int64)
    for start, stop in spans:
        component = members[start:stop]
        totals = np.zeros(value_count ** len(component))
        for world_index in range(len(totals)):
            for digit, unknown in enumerate(component):
                world[unknown] = world_index // value_count**digit % value_count
            for unknown in component:
                totals[world_index] += scores.unary[unknown, world[unknown]]
                for endpoint in incidence.endpoints[incidence.start[unknown] : incidence.start[unknown + 1]]:
                    other_value = world[_get_adjacent_unknown(scores.edges, endpoint)]
                    totals[world_index] += _get_pair_entry(scores.pair, endpoint, world[unknown], other_value) / 2

        best = np.argmax(totals)
        weights = np.exp(totals - totals[best])
        if maximize:
            weights[:] = 0.0
            weights[best] = 1.0
        total = weights.sum()
        for digit, unknown in enumerate(component):
            beliefs[unknown] = 0.0
            for world_index in range(len(totals)):
                beliefs[unknown, world_index // value_count**digit % value_count] += weights[world_index] / total


@kernel
def _propagate_beliefs(
    potentials: LogPotentials,
    incidence: EdgeIncidence,
    members: np.ndarray,
    spans: np.ndarray,
    maximize: bool,
    beliefs: np.ndarray,
) -> None:
    """Run sum-product, or max-product with `maximize`. `incoming[endpoint]` is the message to that endpoint."""
    value_count = potentials.unary.shape[1]
    incoming = np.full((len(incidence.endpoints), value_count), 1 / value_count)
    scratch = np.empty((2, value_count))
    for start, stop in spans:
        for sweep in range(_MAX_SWEEPS):
            damping = _DAMPING if sweep >= _UNDAMPED_SWEEPS else 0.0
            change = 0.0
            for position in range(start, stop):
                unknown = members[position if sweep % 2 else start + stop - 1 - position]
                belief = beliefs[unknown]
                _update_belief(potentials, incidence, incoming, unknown, belief)
                for endpoint in incidence.endpoints[incidence.start[unknown] : incidence.start[unknown + 1]]:
                    change = max(
                        change, _send_message(potentials.pair, incoming, endpoint, belief, maximize, damping, scratch)
                    )
            if change < _CONVERGENCE_TOLERANCE and sweep > 0:
                break


@inline_kernel
def _update_belief(
    potentials: LogPotentials, incidence: EdgeIncidence, incoming: np.ndarray, unknown: int, belief: np.ndarray
) -> None:
    """Set `belief` to the normalised product of the unknown's unary potential and its incoming messages."""
    for value in range(len(belief)):
        belief[value] = potentials.unary[unknown, value]
    for position in range(incidence.start[unknown], incidence.start[unknown + 1]):
        total = 0.0
        for value in range(len(belief)):
            belief[value] *= incoming[incidence.endpoints[position], value]
            total += belief[value]
        for value in range(len(belief)):
            belief[value] /= total


@inline_kernel
def _send_message(
    pair: np.ndarray,
    incoming: np.ndarray,
    endpoint: int,
    belief: np.ndarray,
    maximize: bool,
    damping: float,
    scratch: np.ndarray,
) -> float:
    """Update the message from `endpoint` to the edge's other endpoint, and return its largest absolute change."""
    value_count = len(belief)
    cavity = scratch[0]
    message = scratch[1]
    for value in range(value_count):
        cavity[value] = belief[value] / incoming[endpoint, value]
    total = 0.0
    for other_value in range(value_count):
        combined = 0.0
        for value in range(value_count):
            term = cavity[value] * _get_pair_entry(pair, endpoint, value, other_value)
            combined = max(combined, term) if maximize else combined + term
        message[other_value] = combined
        total += combined

    other_endpoint = endpoint ^ 1
    change = 0.0
    for other_value in range(value_count):
        old = incoming[other_endpoint, other_value]
        new = message[other_value] / total
        incoming[other_endpoint, other_value] = damping * old + (1 - damping) * new
        change = max(change, abs(new - old))
    return change


@kernel
def _run_iterated_conditional_modes(scores: LogPotentials, incidence: EdgeIncidence, world: np.ndarray) -> None:
    """Set each unknown to its conditional mode, in place, until no value changes."""
    conditional_scores = np.empty(scores.unary.shape[1])
    changed = True
    while changed:
        changed = False
        for unknown in range(len(world)):
            _compute_conditional_scores(scores, incidence, world, unknown, conditional_scores)
            if conditional_scores.max() > conditional_scores[world[unknown]] + 1e-9:
                world[unknown] = np.argmax(conditional_scores)
                changed = True
