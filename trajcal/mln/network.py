"""A ground pairwise Markov network: a log-potential for each value of an unknown and each value pair of an edge."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from trajcal.mln.program import MlnProgram


class LogPotentials(NamedTuple):
    """Log-potentials. Their sum over a world's values is its log-probability, up to a constant."""

    unary: np.ndarray  # [unknown, value]
    edges: np.ndarray  # [edge, 2]: the two unknowns, lower index first
    pair: np.ndarray  # [edge, first unknown's value, second unknown's value]


@dataclass(frozen=True)
class GroundNetwork:
    """Counts of each unary pattern per unknown, and of each pairwise pattern per edge.

    Edges are directed from the lower to the higher unknown index. A grounding in the opposite direction is counted in
    the
    second half of the columns of `pair`.
    """

    program: MlnProgram
    unary: sparse.csr_array  # [unknown, pattern]
    edges: np.ndarray
    pair: sparse.csr_array  # [edge, pattern]

    @classmethod
    def from_groundings(cls, program: MlnProgram, unknown_count: int, unary: np.ndarray, pairs: np.ndarray) -> Self:
        """Aggregate groundings into pattern counts.

        Args:
            program: Compiled rules.
            unknown_count: Number of unknowns.
            unary: Rows (unknown, pattern), shape [2, grounding].
            pairs: Rows (first unknown, second unknown, pattern), shape [3, grounding].
        """
        value_count = program.schema.value_count
        unknown, unary_pattern = unary
        first, second, pair_pattern = pairs
        pair_pattern_count = program.pair.shape[0] // value_count**2
        keys = np.minimum(first, second).astype(np.int64) * unknown_count + np.maximum(first, second)
        edge_keys, edge = np.unique(keys, return_inverse=True)
        column = np.where(first > second, pair_pattern + pair_pattern_count, pair_pattern)
        return cls(
            program,
            unary=_build_count_matrix(unknown, unary_pattern, (unknown_count, program.unary.shape[0] // value_count)),
            edges=np.column_stack(np.divmod(edge_keys, unknown_count)),
            pair=_build_count_matrix(edge, column, (len(edge_keys), 2 * pair_pattern_count)),
        )

    @property
    def value_count(self) -> int:
        return self.program.schema.value_count

    @cached_property
    def _pair_table(self) -> sparse.csr_array:
        """The program's pairwise table, stacked on a copy with the two unknowns swapped."""
        rows = np.arange(self.program.pair.shape[0]).reshape(-1, self.value_count, self.value_count)
        return sparse.vstack([self.program.pair, self.program.pair[rows.swapaxes(1, 2).ravel()]], format="csr")

    def compute_log_potentials(self, weights: np.ndarray) -> LogPotentials:
        """Compute the unary and pairwise log-potentials.

        Args:
            weights: Rule weights, shape [weight].
        """
        unary = self.unary @ (self.program.unary @ weights).reshape(-1, self.value_count)
        pair = self.pair @ (self._pair_table @ weights).reshape(-1, self.value_count**2)
        return LogPotentials(unary, self.edges, pair.reshape(-1, self.value_count, self.value_count))

    def count_true_groundings(self, world: np.ndarray) -> np.ndarray:
        """Count each weight's true groundings, up to a constant that does not depend on the world.

        Args:
            world: Value of each unknown, shape [unknown].

        Returns:
            The negated number of false groundings, shape [weight].
        """
        first, second = world[self.edges.T]
        unary = _count_patterns_by_value(self.unary, world, self.value_count)
        pair = _count_patterns_by_value(self.pair, first * self.value_count + second, self.value_count**2)
        return unary @ self.program.unary + pair @ self._pair_table

    def count_open_groundings(self) -> tuple[np.ndarray, np.ndarray]:
        """Count the groundings whose truth value the evidence does not determine.

        Returns:
            The counts per weight, shape [weight], and per unknown, shape [unknown].
        """
        unary = _compute_max_false_counts(self.program.unary, self.value_count)
        pair = _compute_max_false_counts(self._pair_table, self.value_count**2)
        per_weight = self.unary.sum(axis=0) @ unary + self.pair.sum(axis=0) @ pair
        per_edge = self.pair @ pair.sum(axis=1)
        edge_groundings = np.bincount(self.edges.ravel(), per_edge.repeat(2), self.unary.shape[0])
        return per_weight, self.unary @ unary.sum(axis=1) + edge_groundings

    def select_unknowns(self, mask: np.ndarray) -> GroundNetwork:
        """Return the subnetwork induced by some unknowns.

        Args:
            mask: True for the unknowns to keep, shape [unknown].
        """
        is_edge_selected = mask[self.edges].all(axis=1)
        new_index = mask.cumsum() - 1
        return GroundNetwork(
            self.program, self.unary[mask], new_index[self.edges[is_edge_selected]], self.pair[is_edge_selected]
        )

    def build_conditional_factors(self, world: np.ndarray) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Factorise each unknown's log-potentials conditional on all other unknowns.

        Args:
            world: Value of each unknown, shape [unknown].

        Returns:
            Sparse `counts` and `table` such that `counts @ (table @ weights).reshape(-1, value_count)` is [unknown,
            value].
        """
        edge, pattern = self.pair.nonzero()
        first, second = self.edges[edge].T
        pattern_count = self.pair.shape[1]
        # The first unknown needs the transposed table, which is the same pattern in the other half of the columns.
        swapped = (pattern + pattern_count // 2) % max(pattern_count, 1)
        unknown = np.append(first, second)
        column = np.append(swapped * self.value_count + world[second], pattern * self.value_count + world[first])
        edge_counts = sparse.csr_array(
            (np.tile(self.pair.data, 2), (unknown.astype(np.int32), column.astype(np.int32))),
            shape=(len(world), pattern_count * self.value_count),
        )
        pattern_counts = sparse.hstack([self.unary, edge_counts], format="csr")
        return pattern_counts, sparse.vstack([self.program.unary, self._pair_table], format="csr")


def _build_count_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows)), (rows.astype(np.int32), columns.astype(np.int32))), shape=shape)


def _count_patterns_by_value(pattern_counts: sparse.csr_array, value: np.ndarray, value_count: int) -> np.ndarray:
    """Return flattened counts [pattern, value], where row i of `pattern_counts` has the value `value[i]`."""
    pattern_and_value = pattern_counts.indices * value_count + value.repeat(np.diff(pattern_counts.indptr))
    return np.bincount(pattern_and_value, pattern_counts.data, pattern_counts.shape[1] * value_count)


def _compute_max_false_counts(table: sparse.csr_array, value_count: int) -> sparse.csr_array:
    """Return the maximum over values of the number of false groundings, shape [pattern, weight]."""
    max_counts = -table[::value_count]
    for value in range(1, value_count):
        max_counts = max_counts.maximum(-table[value::value_count])
    return max_counts
