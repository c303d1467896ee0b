"""Weighted sums of draws by bin, with the variance for intervals and the contribution bounds for disclosure control."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from trajcal.base.kernels import inline_kernel, kernel
from trajcal.base.tracks import Tracks
from trajcal.people.sampling import NO_INDEX

Z_95 = 1.96
# Candidate bounds on the items that one user adds to a bin: 1, 1.5, 2, 3, 4, 6, ... 768.
_ITEM_BOUNDS = np.outer(2.0 ** np.arange(10), [1, 1.5]).ravel()
_MAX_CLIPPED_SHARE = 0.05  # of a table's total
_ROUNDING_TOLERANCE = 1 + 1e-6
_MAXIMUM_COLUMNS = ("max_items", "max_weight")  # merged by maximum; all other columns by sum
_OUTPUT_DTYPES = {"value": np.float64, "variance": np.float64, "users": np.int64} | dict.fromkeys(
    ("items", *_MAXIMUM_COLUMNS), np.float32
)
# `last_added` and `last_counted` are the 1-based index of the last user who added to `value` and to `users`.
_ACCUMULATOR_DTYPE = np.dtype(
    [*_OUTPUT_DTYPES.items(), ("added_by_user", np.float64), ("last_added", np.int32), ("last_counted", np.int32)]
)


class _ItemBins(NamedTuple):
    """The distinct bins among one item's draws."""

    bin_index: np.ndarray
    draw_count: np.ndarray  # number of draws in the bin
    weight: np.ndarray  # sum of those draws' weights


def aggregate_draws(
    bin_index: np.ndarray,
    user: np.ndarray,
    weights: np.ndarray,
    expansion_factors: np.ndarray,
    bin_offsets: np.ndarray | None = None,
) -> pd.DataFrame:
    """Sum weighted items, such as trips, by bin. Results for disjoint users combine with `merge_aggregates`.

    Args:
        bin_index: [item, draw], each draw's bin, or `NO_INDEX`.
        user: [item], user numbers. A user's items are adjacent.
        weights: [distinct user, draw], people represented by each user, in the order of `user`.
        expansion_factors: [item], items represented by each item, including unobserved ones.
        bin_offsets: [item], added to the item's bins. Consecutive items with equal `bin_index` are processed faster.

    Returns:
        One row for each `bin`, with its `value` and `variance`. `users` counts the users with an item whose most
        probable bin it is, so the tails of many users' uncertainty cannot lift a bin above the suppression threshold.
        `items` is the unweighted sum, `max_items` and `max_weight` are the largest of any user, and
        `excess_N` is the part of `value` above `_ITEM_BOUNDS[N]` items per user.
    """
    rows, bin_offsets, bin_of_row = _assign_accumulator_rows(
        bin_index, np.zeros(len(bin_index), np.int64) if bin_offsets is None else bin_offsets
    )
    users = Tracks({"user": user})
    accumulators = np.zeros(len(bin_of_row), _ACCUMULATOR_DTYPE)
    excess = np.zeros((len(_ITEM_BOUNDS), len(bin_of_row)), np.float32)
    _accumulate_draws(rows, bin_offsets, users.offsets, weights, expansion_factors, accumulators, excess)
    used_rows = np.flatnonzero(accumulators["last_added"])
    columns = {name: accumulators[name][used_rows] for name in _OUTPUT_DTYPES}
    exceeded_bounds = np.flatnonzero(columns["max_items"].max(initial=0) > _ITEM_BOUNDS * _ROUNDING_TOLERANCE)
    columns |= {f"excess_{index}": excess[index, used_rows] for index in exceeded_bounds}
    return pd.DataFrame({"bin": bin_of_row[used_rows], **columns}, copy=False)


def _assign_accumulator_rows(
    bin_index: np.ndarray, bin_offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each draw's accumulator row, each item's offset and each row's bin. Dense bins are their own rows."""
    size = int(bin_index.max(initial=0)) + int(bin_offsets.max(initial=0)) + 1
    if size <= bin_index.size:
        return bin_index.astype(np.int64, copy=False), bin_offsets, np.arange(size)
    is_counted = bin_index != NO_INDEX
    rows = np.full(bin_index.shape, NO_INDEX)
    rows[is_counted], unique_bins = pd.factorize((bin_index + bin_offsets[:, None])[is_counted])
    return rows, np.zeros_like(bin_offsets), unique_bins


@kernel
def _accumulate_draws(
    rows: np.ndarray,
    bin_offsets: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    expansion_factors: np.ndarray,
    accumulators: np.ndarray,
    excess: np.ndarray,
) -> None:
    """Add all draws to `accumulators`, and the parts above each item bound to `excess` [bound, row].

    The variance has two terms. Sampling of users: a user of weight w who contributes y adds (1 - 1/w) y². Uncertainty
    of location and expansion: an item with expansion factor c that is in the bin with probability p adds w² c p (c -
    p).
    """
    draw_count = rows.shape[1]
    item_bins = _ItemBins(np.empty(draw_count, np.int64), np.empty(draw_count, np.int64), np.empty(draw_count))
    entry_count = modal_entry = 0
    for owner in range(len(offsets) - 1):
        mean_weight = max(weights[owner].mean(), 1e-9)
        sampling_factor = max(1 - 1 / mean_weight, 0.0)
        for item in range(offsets[owner], offsets[owner + 1]):
            if item == offsets[owner] or _is_different_from_previous(rows, item):
                entry_count, modal_entry = _group_draws(rows[item], weights[owner], item_bins)
            for entry in range(entry_count):
                row = item_bins.bin_index[entry] + bin_offsets[item]
                accumulator = accumulators[row]
                if accumulator["last_added"] != owner + 1:
                    accumulator["last_added"] = owner + 1
                    accumulator["added_by_user"] = 0.0
                contribution = expansion_factors[item] * item_bins.weight[entry] / draw_count
                probability = item_bins.draw_count[entry] / draw_count
                accumulator["value"] += contribution
                accumulator["variance"] += (
                    sampling_factor * contribution * (2 * accumulator["added_by_user"] + contribution)
                )
                accumulator["variance"] += (
                    mean_weight**2 * expansion_factors[item] * probability * (expansion_factors[item] - probability)
                )
                accumulator["added_by_user"] += contribution
                accumulator["items"] += contribution / mean_weight
                accumulator["max_items"] = max(accumulator["max_items"], accumulator["added_by_user"] / mean_weight)
                accumulator["max_weight"] = max(accumulator["max_weight"], mean_weight)
                for bound in range(len(_ITEM_BOUNDS)):
                    above_bound = accumulator["added_by_user"] - _ITEM_BOUNDS[bound] * mean_weight
                    if above_bound <= 0:
                        break
                    excess[bound, row] += min(above_bound, contribution)
                if entry == modal_entry and accumulator["last_counted"] != owner + 1:
                    accumulator["last_counted"] = owner + 1
                    accumulator["users"] += 1


@inline_kernel
def _is_different_from_previous(rows: np.ndarray, item: int) -> bool:
    differences = 0
    for draw in range(rows.shape[1]):
        differences += rows[item, draw] != rows[item - 1, draw]
    return differences > 0


@inline_kernel
def _group_draws(rows: np.ndarray, weights: np.ndarray, item_bins: _ItemBins) -> tuple[int, int]:
    """Fill `item_bins`. Return the number of entries, and the first entry to reach the maximum draw count."""
    entry_count = 0
    modal_entry = 0
    for draw in range(len(rows)):
        if rows[draw] == NO_INDEX:
            continue
        item_bins.bin_index[entry_count] = rows[draw]
        item_bins.draw_count[entry_count] = 0
        item_bins.weight[entry_count] = 0.0
        entry = 0
        while item_bins.bin_index[entry] != rows[draw]:
            entry += 1
        entry_count += entry == entry_count
        item_bins.draw_count[entry] += 1
        item_bins.weight[entry] += weights[draw]
        if item_bins.draw_count[entry] > item_bins.draw_count[modal_entry]:
            modal_entry = entry
    return entry_count, modal_entry


class AggregateAccumulator:
    """Incremental sum of the aggregates of disjoint users, in memory proportional to the number of bins."""

    def __init__(self) -> None:
        self._pending: list[pd.DataFrame] = []

    def add_aggregates(self, aggregates: pd.DataFrame) -> None:
        """Add the aggregates of further users.

        Args:
            aggregates: Output of `aggregate_draws`.
        """
        self._pending.append(aggregates)
        if sum(map(len, self._pending)) > 3 * len(self._pending[0]):
            self._pending = [self._sum_pending()]

    def compute_total(self) -> pd.DataFrame:
        """Return the sum of all added aggregates, sorted by bin."""
        summed = self._sum_pending() if len(self._pending) > 1 else self._pending[0]
        return summed.sort_values("bin", ignore_index=True)

    def _sum_pending(self) -> pd.DataFrame:
        rows = pd.concat(self._pending)
        functions = {name: "max" if name in _MAXIMUM_COLUMNS else "sum" for name in rows.columns.drop("bin")}
        return rows.groupby("bin", sort=False, as_index=False).agg(functions)


def merge_aggregates(batches: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Sum the aggregates of disjoint users, sorted by bin.

    Args:
        batches: At least one output of `aggregate_draws`.
    """
    accumulator = AggregateAccumulator()
    for aggregates in batches:
        accumulator.add_aggregates(aggregates)
    return accumulator.compute_total()


def compute_count_columns(
    aggregates: pd.DataFrame, value_column: str, divisor: float | np.ndarray = 1.0
) -> dict[str, np.ndarray]:
    """Compute a table's value, its 95% normal interval `low` and `high`, `users`, and its contribution bounds.

    Args:
        aggregates: Output of `aggregate_draws`.
        value_column: Name of the value column.
        divisor: Scalar or [row], such as the number of hours to average over.
    """
    value = aggregates["value"].to_numpy() / divisor
    margin = Z_95 * np.sqrt(np.maximum(aggregates["variance"].to_numpy(), 0)) / divisor
    return {
        value_column: value,
        "low": np.maximum(value - margin, 0),
        "high": value + margin,
        "users": aggregates["users"].to_numpy(),
    } | compute_bound_columns(aggregates, value_column, divisor)


def compute_bound_columns(
    aggregates: pd.DataFrame, value_column: str, divisor: float | np.ndarray = 1.0
) -> dict[str, np.ndarray]:
    """Clip each user's contribution to each row, for disclosure control.

    One bound on items holds for the whole table: the lowest that keeps 95% of its total, and at least one item in the
    table's unit, that is, after the division.

    Args:
        aggregates: Output of `aggregate_draws` for all users.
        value_column: Name of the value column.
        divisor: Scalar or [row], such as the number of hours to average over.

    Returns:
        The optional columns that `CountColumns` describes, each [row].
    """
    value, items = aggregates["value"].to_numpy(), aggregates["items"].to_numpy(float)
    max_divisor = np.max(divisor, initial=1)
    if aggregates["max_items"].to_numpy().max(initial=0) <= max_divisor * _ROUNDING_TOLERANCE:  # as in any presence
        item_bound, clipped_values = 1.0, [value]
    else:
        bounds = _ITEM_BOUNDS[min(max_divisor, _ITEM_BOUNDS[-1]) <= _ITEM_BOUNDS]
        clipped_values = []
        for index in range(len(_ITEM_BOUNDS) - len(bounds), len(_ITEM_BOUNDS)):
            clipped_values.append(value - np.nan_to_num(aggregates.get(f"excess_{index}", 0.0)))
            if clipped_values[-1].sum() >= (1 - _MAX_CLIPPED_SHARE) * value.sum():
                break
        item_bound = max(bounds[len(clipped_values) - 1] / max_divisor, 1.0)
    weight_bound = round_up_bound(aggregates["max_weight"].to_numpy().max(initial=1))
    mean_weight = round_up_bound(value.sum() / items.sum()) if items.any() else weight_bound
    clipped_items = items * np.divide(clipped_values[0], value, out=np.zeros(len(value)), where=value > 0) / divisor
    return {
        f"{value_column}_clipped": clipped_values[-1] / divisor,
        f"{value_column}_bound": np.full(len(value), item_bound * weight_bound),
        "mean_weight_share": np.full(len(value), min(mean_weight / weight_bound, 1.0)),
        "contributors": np.minimum(aggregates["users"].to_numpy(), clipped_items),
    }


def round_up_bound(value: float) -> float:
    """Round a bound up to a power of 2^(1/4), so that it seldom changes with one user.

    Args:
        value: A positive bound.
    """
    return float(2 ** (np.ceil(4 * np.log2(value / _ROUNDING_TOLERANCE)) / 4))
