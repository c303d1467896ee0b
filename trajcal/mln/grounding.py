"""Rule grounding by joins over integer columns, without a Python object per ground clause."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trajcal.base.tracks import concatenate_ranges
from trajcal.mln.network import GroundNetwork
from trajcal.mln.program import FalsifyingCase, MlnProgram
from trajcal.mln.syntax import Atom, Term

MAX_GROUNDINGS_PER_UNKNOWN = 200
_MIN_GROUNDING_LIMIT = 100_000


class AtomMatches(NamedTuple):
    """Result of an index lookup: the true atoms that match key i are `order[start[i] : start[i] + size[i]]`."""

    order: np.ndarray
    start: np.ndarray
    size: np.ndarray


class EvidenceDatabase:
    """The evidence for grounding, loaded and indexed on demand.

    Args:
        sizes: Number of constants of each type.
        load_atoms: Maps a predicate name to its true atoms, as one integer column per argument.
    """

    def __init__(self, sizes: Mapping[str, int], load_atoms: Callable[[str], Sequence[np.ndarray]]) -> None:
        self.sizes = sizes
        self._load_atoms = load_atoms
        self._columns: dict[str, list[np.ndarray]] = {}
        self._indexes: dict[tuple[str, tuple[int, ...]], _AtomIndex] = {}

    def get_atoms(self, predicate: str) -> list[np.ndarray]:
        """Return the true atoms of a predicate as one int32 column per argument.

        Args:
            predicate: Predicate name.
        """
        if predicate not in self._columns:
            self._columns[predicate] = [np.asarray(column, np.int32) for column in self._load_atoms(predicate)]
        return self._columns[predicate]

    def count_atoms(self, predicate: str) -> int:
        """Count the true atoms of a predicate.

        Args:
            predicate: Predicate name.
        """
        return len(self.get_atoms(predicate)[0])

    def find_atoms(self, predicate: str, sizes: dict[int, int], keys: np.ndarray) -> AtomMatches:
        """Find the true atoms that match each key, building an index on first use.

        Args:
            predicate: Predicate name.
            sizes: Number of constants of each bound argument, by argument position.
            keys: Mixed-radix encoding of the bound arguments, one key per query.
        """
        index_key = (predicate, tuple(sizes))
        if index_key not in self._indexes:
            columns = self.get_atoms(predicate)
            digits = [(columns[position], size) for position, size in sizes.items()]
            self._indexes[index_key] = _AtomIndex(
                _encode_mixed_radix(digits, self.count_atoms(predicate)), math.prod(sizes.values())
            )
        return self._indexes[index_key].find_matches(keys)


class _AtomIndex:
    """Index of true atoms by key: a lookup table if the key space is dense, otherwise a sorted array."""

    def __init__(self, keys: np.ndarray, key_space_size: int) -> None:
        self.order = np.argsort(keys, kind="stable")
        self.is_dense = key_space_size <= 16 * len(keys) + 10_000
        if self.is_dense:
            self.starts = np.append(0, np.bincount(keys, minlength=key_space_size).cumsum())
        else:
            self.sorted_keys = keys[self.order]

    def find_matches(self, keys: np.ndarray) -> AtomMatches:
        """Return the range of true atoms that match each key.

        Args:
            keys: Integer keys, one per query.
        """
        start = self.starts[keys] if self.is_dense else self.sorted_keys.searchsorted(keys)
        stop = self.starts[keys + 1] if self.is_dense else self.sorted_keys.searchsorted(keys, "right")
        return AtomMatches(self.order, start, stop - start)


def _encode_mixed_radix(digits: Sequence[tuple[np.ndarray | int, int]], row_count: int) -> np.ndarray:
    """Encode (digit, radix) pairs as one int64 key per row, most significant digit first."""
    key = np.zeros(row_count, np.int64)
    for digit, radix in digits:
        key *= radix
        key += digit
    return key


def ground_program(program: MlnProgram, database: EvidenceDatabase) -> GroundNetwork:
    """Ground a program into a pairwise network.

    Args:
        program: Compiled rules.
        database: Type sizes and evidence.

    Returns:
        The network over all unknowns, indexed by the hidden predicate's arguments in row-major order.

    Raises:
        RuleError: A rule has more than `MAX_GROUNDINGS_PER_UNKNOWN` groundings per unknown.
    """
    type_names = program.schema.unknown_types
    unknown_count = math.prod(database.sizes[type_name] for type_name in type_names)
    max_groundings = max(MAX_GROUNDINGS_PER_UNKNOWN * unknown_count, _MIN_GROUNDING_LIMIT)
    unary = [np.empty((2, 0), np.int32)]
    pairs = [np.empty((3, 0), np.int32)]
    for case in program.cases:
        join = _EvidenceJoin(program, database, case, max_groundings)
        join.run()
        pattern = _encode_mixed_radix(
            [(join.bindings[name], database.sizes[case.types[name]]) for name in case.key_variables], join.row_count
        )
        first = join.encode_terms(case.unknowns[0], type_names)
        second = join.encode_terms(case.unknowns[-1], type_names)
        is_pair = first != second
        if is_pair.any():
            pairs.append(np.stack([first, second, case.first_pair_pattern + pattern], dtype=np.int32)[:, is_pair])
            first = first[~is_pair]
            pattern = pattern[~is_pair]
        unary.append(np.stack([first, case.first_unary_pattern + pattern], dtype=np.int32))
    return GroundNetwork.from_groundings(program, unknown_count, np.hstack(unary), np.hstack(pairs))


class _EvidenceJoin:
    """All bindings of a case's variables that satisfy its evidence, as one column of `bindings` per variable."""

    def __init__(
        self, program: MlnProgram, database: EvidenceDatabase, case: FalsifyingCase, max_groundings: int
    ) -> None:
        self.schema = program.schema
        self.database = database
        self.case = case
        self.max_groundings = max_groundings
        self.bindings: dict[str, np.ndarray] = {}
        self.row_count = 1

    def run(self) -> None:
        """Join the positive literals in order of fan-out, bind the free variables, then filter by the negative
        literals.
        """
        pending_atoms = [atom for atom, is_true in self.case.evidence if is_true]
        while pending_atoms:
            pending_atoms.sort(key=self._estimate_fan_out)
            self._join_atom(pending_atoms.pop(0))
        for name, type_name in self.case.types.items():
            if name not in self.bindings:
                self._bind_all_constants(name, self.database.sizes[type_name])
        for atom, is_true in self.case.evidence:
            if not is_true:
                self._repeat_rows(self._find_matches(atom).size == 0)

    def encode_terms(self, terms: Sequence[Term], type_names: Sequence[str]) -> np.ndarray:
        """Encode the constants that some terms take in each row as one integer.

        Args:
            terms: Constants or bound variables.
            type_names: Type of each term.
        """
        digits = [
            (
                self.bindings[term.name] if term.is_variable else self.schema.get_constant_index(type_name, term),
                self.database.sizes[type_name],
            )
            for term, type_name in zip(terms, type_names, strict=True)
        ]
        return _encode_mixed_radix(digits, self.row_count)

    def _get_bound_types(self, atom: Atom) -> dict[int, str]:
        """Return the types of the atom's constant or bound arguments, by position."""
        type_names = self.schema.predicates[atom.predicate]
        return {
            position: type_names[position]
            for position, term in enumerate(atom.terms)
            if not term.is_variable or term.name in self.bindings
        }

    def _estimate_fan_out(self, atom: Atom) -> float:
        """Estimate the number of output rows per input row of a join with `atom`."""
        key_space_size = math.prod(self.database.sizes[type_name] for type_name in self._get_bound_types(atom).values())
        return self.database.count_atoms(atom.predicate) / max(key_space_size, 1)

    def _find_matches(self, atom: Atom) -> AtomMatches:
        bound_types = self._get_bound_types(atom)
        keys = self.encode_terms([atom.terms[position] for position in bound_types], list(bound_types.values()))
        sizes = {position: self.database.sizes[type_name] for position, type_name in bound_types.items()}
        return self.database.find_atoms(atom.predicate, sizes, keys)

    def _join_atom(self, atom: Atom) -> None:
        """Replace each row by one row per matching true atom, and bind the atom's free variables."""
        bound_types = self._get_bound_types(atom)
        order, start, match_counts = self._find_matches(atom)
        self._repeat_rows(match_counts)
        atom_indices = order[
            start[match_counts > 0] if match_counts.max(initial=0) <= 1 else concatenate_ranges(start, match_counts)
        ]
        is_consistent = np.ones(self.row_count, bool)
        for position, term in enumerate(atom.terms):
            if position not in bound_types:
                values = self.database.get_atoms(atom.predicate)[position][atom_indices]
                # A variable may repeat in an atom.
                is_consistent &= self.bindings.setdefault(term.name, values) == values
        self._repeat_rows(is_consistent)

    def _bind_all_constants(self, name: str, constant_count: int) -> None:
        row_count = self.row_count
        self._repeat_rows(np.full(row_count, constant_count))
        self.bindings[name] = np.tile(np.arange(constant_count, dtype=np.int32), row_count)

    def _repeat_rows(self, repeats: np.ndarray) -> None:
        """Repeat row i `repeats[i]` times; zero drops the row."""
        row_count = int(repeats.sum())
        if row_count > self.max_groundings:
            raise self.case.rule.make_error(
                None,
                f"the rule would be grounded over {MAX_GROUNDINGS_PER_UNKNOWN} times per unknown. "
                "Relate its variables through an evidence predicate.",
            )
        if row_count != self.row_count or not repeats.all():
            self.bindings = {name: values.repeat(repeats) for name, values in self.bindings.items()}
        self.row_count = row_count
