"""Statistical disclosure control for counts of users: the Gaussian mechanism on clipped sums, and a noisy threshold.

Versions of the same days compose as in Gaussian differential privacy (Dong, Roth and Su): their precisions add up.
Version k gets the share 1 / (k (k + 1)) of the total, so all versions together leave `NOISE_SD_USERS`. The variates
come from a keyed hash of each row's labels, so a repeated request returns the same values. OpenDP is not used, because
its samplers cannot be seeded.

The module also predicts the share of a table that is released in each grouping, so that a coarser one can be suggested
without counting again.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
import pandas as pd

from trajcal.people.aggregation import Z_95, compute_bound_columns, round_up_bound
from trajcal.people.settings import MIN_USERS, Grouping, TimeGrouping

# In contribution bounds. The best guess at one user's presence is then right with probability Φ(1 / 4) = 0.599.
NOISE_SD_USERS = 2.0
# Revision noise of hourly presence, in average users. With the first version's noise, a mean of six hours retains 2.
PRESENCE_REVISION_SD_USERS = 4.2
_MIN_THRESHOLD_SHARE = 2 / 3  # of `min_users`; the first version's threshold is uniform from here to 4 / 3
_FALLBACK_BOUND_FACTOR = 2  # times the mean contribution, in a table without clipped values
_DESCRIPTIVE_LABELS = ["incident"]  # labels that do not identify a row
_SIGNIFICANT_DIGITS = 3
TARGET_RELEASED_SHARE = 0.7
MIN_RELEASED_SHARE = 0.5  # below this, an export warns and suggests a coarser grouping
NO_DISTRICTS = 0
_BLOCKS_PER_DISTRICT = (4, 16, 64, 256)
_MIN_DISTRICTS = 2
_MAX_DISTRICT_LEVELS = 3
_MAX_PROFILE_USERS = 1_000  # larger user counts are clipped to this
TIME_GROUPING_LABELS = {
    "hour": "by hour",
    "day": "by day",
    "weekday-hour": "by hour of a typical weekday",
    "weekday": "for a typical weekday",
    "period": "for the whole period",
}


@dataclass(frozen=True)
class DisclosureControl:
    """Releases one version of some rows of a count table.

    A row's noise has two independent parts. The version's part persists when the same records are estimated again, so
    such revisions cannot be averaged. The revision's part is redrawn, so they cannot be subtracted either.

    Attributes:
        secret: Key of this version's noise, of at most 64 bytes.
        revision: Identifies the result that the rows come from.
        version: Number of this version among those that the recipient has of the same days, from 1.
        min_users: Mean suppression threshold of the first version.
        revision_sd_users: Standard deviation of the revision's part, in users of average weight.
    """

    secret: bytes
    revision: str = ""
    version: int = 1
    min_users: int = MIN_USERS
    revision_sd_users: float = NOISE_SD_USERS

    def release_rows(
        self, table: pd.DataFrame, label_columns: Sequence[str], count_columns: Sequence[str]
    ) -> tuple[pd.DataFrame, float]:
        """Suppress the rows with too few contributors, and add noise to the other rows' clipped counts.

        Args:
            table: Output of `add_missing_bounds`. Optional `low` and `high` are the interval of the first count.
            label_columns: Columns that identify a row; they are copied unchanged.
            count_columns: Columns to perturb.

        Returns:
            The released rows with `min_users`, `noise_sd_users` and `noise_sd`, sorted by their labels because an order
            by size would disclose exact ranks; and the noisy total of the first count in the suppressed rows.
        """
        first_count = count_columns[0]
        rows = table[table["contributors"] > _MIN_THRESHOLD_SHARE * self.min_users]
        row_hashes = _hash_labels(rows[list(label_columns)])
        probability = compute_release_probability(rows["contributors"].to_numpy(), self.min_users, self.version)
        is_released = self._draw_uniform(row_hashes, "threshold") < probability
        rows, row_hashes = rows[is_released], row_hashes[is_released]

        released = rows[list(label_columns)].copy()
        for column in count_columns:
            noise = self._draw_noise(rows, row_hashes, column)
            noisy = np.maximum(rows[f"{column}_clipped"].to_numpy() + noise, 0)
            is_integer = rows[column].dtype.kind in "iu"
            released[column] = noisy.round().astype(np.int64) if is_integer else _round_significant(noisy)
        noise_sd = np.hypot(*self._compute_noise_sds(rows, first_count))
        if "high" in rows:
            count = released[first_count].to_numpy()
            margin = np.sqrt(_estimate_dispersion(rows, first_count) * count + (Z_95 * noise_sd) ** 2)
            released["low"] = _round_significant(np.maximum(count - margin, 0))
            released["high"] = _round_significant(count + margin)
        released = released.assign(
            min_users=self.min_users, noise_sd_users=NOISE_SD_USERS, noise_sd=_round_significant(noise_sd)
        )

        suppressed_total = 0.0
        if len(rows) < len(table):
            suppressed_total = table[f"{first_count}_clipped"].sum() - rows[f"{first_count}_clipped"].sum()
            suppressed_total += self._draw_noise(table.head(1), np.zeros(1, np.uint64), first_count)[0]
        return released.sort_values(list(label_columns), ignore_index=True), float(suppressed_total)

    def _compute_noise_sds(self, rows: pd.DataFrame, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's standard deviations of the version's and the revision's noise, in the column's unit."""
        bound = rows[f"{column}_bound"].to_numpy()
        version_sd = NOISE_SD_USERS * _compute_version_factor(self.version) * bound
        return version_sd, self.revision_sd_users * rows["mean_weight_share"].to_numpy() * bound

    def _draw_noise(self, rows: pd.DataFrame, row_hashes: np.ndarray, column: str) -> np.ndarray:
        from scipy.special import ndtri  # slow to import

        version_sd, revision_sd = self._compute_noise_sds(rows, column)
        version_noise = version_sd * ndtri(self._draw_uniform(row_hashes, "version", column))
        return version_noise + revision_sd * ndtri(self._draw_uniform(row_hashes, "revision", column, self.revision))

    def _draw_uniform(self, row_hashes: np.ndarray, *context: str) -> np.ndarray:
        """Return a variate in (0, 1) for each row, from BLAKE2b keyed by the secret, the version and `context`."""
        key = hashlib.blake2b(repr((self.version, context)).encode(), key=self.secret).digest()
        digests = b"".join(
            hashlib.blake2b(row_hash.to_bytes(8), key=key, digest_size=8).digest() for row_hash in row_hashes.tolist()
        )
        return ((np.frombuffer(digests, "<u8") >> 12) + 0.5) / 2**52


def _compute_version_factor(version: int) -> float:
    return (version * (version + 1)) ** 0.5


def _hash_labels(labels: pd.DataFrame) -> np.ndarray:
    """Hash each row's labels, whatever their numeric type or time unit."""
    labels = labels.drop(columns=_DESCRIPTIVE_LABELS, errors="ignore")
    labels = labels.astype(dict.fromkeys(labels.select_dtypes("number"), float))
    if "time" in labels:
        labels = labels.assign(time=labels["time"].dt.as_unit("us"))
    return pd.util.hash_pandas_object(labels, index=False).to_numpy()


def _estimate_dispersion(rows: pd.DataFrame, column: str) -> np.ndarray:
    """Return the median squared margin per unit counted. A row's own margin would disclose a dominant user."""
    dispersion = (rows["high"] - rows[column]) ** 2 / rows[column]
    return _round_significant(dispersion.groupby(rows.get("incident", np.zeros(len(rows)))).transform("median").array)


def compute_release_probability(contributors: np.ndarray, min_users: int, version: int = 1) -> np.ndarray:
    """Compute the probability that a row passes the noisy threshold.

    By default it rises from 0 at 10 contributors to 1 at 20, so one user changes it by at most 0.1. The range widens
    upwards for later versions, in proportion to their noise.

    Args:
        contributors: [row], numbers of contributing users.
        min_users: Mean threshold of the first version. With 0, every row with a contributor passes.
        version: Number of the version, from 1.
    """
    width = 2 * (1 - _MIN_THRESHOLD_SHARE) * min_users * _compute_version_factor(version) / _compute_version_factor(1)
    return np.clip((contributors - _MIN_THRESHOLD_SHARE * min_users) / max(width, 1e-9), 0, 1)


def add_missing_bounds(table: pd.DataFrame, count_columns: Sequence[str]) -> pd.DataFrame:
    """Add defaults for the optional columns that `CountColumns` describes.

    A count that was not clipped by user gets twice the table's mean contribution as its bound, and is clipped by row.

    Args:
        table: Exact table with `users`.
        count_columns: Columns that receive noise.
    """
    defaults = {"contributors": table["users"], "mean_weight_share": 1.0}
    for column in count_columns:
        if f"{column}_bound" not in table:
            mean_contribution = table[column].sum() / max(table["users"].sum(), 1) or 1.0
            bound = 1.0 if column == "users" else round_up_bound(_FALLBACK_BOUND_FACTOR * mean_contribution)
            defaults[f"{column}_bound"] = bound
            defaults[f"{column}_clipped"] = np.minimum(table[column], table["users"] * bound)
    return table.assign(**{name: values for name, values in defaults.items() if name not in table})


def drop_bound_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Drop the columns that only disclosure control reads.

    Args:
        table: Exact count table.
    """
    return table.drop(columns=table.filter(regex=r"_(clipped|bound)$|^(contributors|mean_weight_share|cell_key)$"))


def describe_disclosure_control(min_users: int) -> str:
    """Return the statement of the threshold and noise that accompanies a released table.

    Args:
        min_users: Suppression threshold.
    """
    return (
        f"Rows with about {min_users} users or fewer are suppressed, so a missing row is not a zero. Each user's "
        "contribution is bounded, and each figure carries random noise, whose standard deviation is at least "
        f"{NOISE_SD_USERS:g} times that bound."
    )


def _round_significant(values: np.ndarray) -> np.ndarray:
    values = np.asarray(values)
    decimals = _SIGNIFICANT_DIGITS - 1 - np.floor(np.log10(np.where(values > 0, values, 1)))
    scale = 10 ** np.abs(decimals)
    return np.where(decimals >= 0, np.round(values * scale) / scale, np.round(values / scale) * scale)


def list_district_counts(block_count: int) -> list[int]:
    """List the district counts to suggest, in descending order.

    Args:
        block_count: Number of blocks in the study.
    """
    counts = [max(block_count // district_size, _MIN_DISTRICTS) for district_size in _BLOCKS_PER_DISTRICT]
    return [count for count in dict.fromkeys(counts) if count < block_count][-_MAX_DISTRICT_LEVELS:]


def build_release_profile_rows(
    table_name: str, grouping: Grouping, aggregates: pd.DataFrame, divisor: float = 1.0
) -> pd.DataFrame:
    """Build one grouping's rows of the release profile: the total `value` in bins with each number of contributors.

    Args:
        table_name: `population`, `flows` or `commuting`.
        grouping: The grouping that `aggregates` was computed with.
        aggregates: Output of `aggregate_draws`.
        divisor: Number of days that the table averages over.
    """
    contributors = compute_bound_columns(aggregates, "value", divisor)["contributors"].round().astype(int)
    value = np.bincount(np.minimum(contributors, _MAX_PROFILE_USERS), aggregates["value"], minlength=1)
    users = np.flatnonzero(value)
    districts = grouping.districts or NO_DISTRICTS
    labels = {"table": table_name, "by": grouping.by, "purpose": grouping.purpose, "districts": districts}
    return pd.DataFrame(labels | {"users": users, "value": value[users].astype(float)})


def compute_released_shares(release_profile: pd.DataFrame, table_name: str, min_users: int) -> dict[Grouping, float]:
    """Compute the share of a table's people or trips that a first version releases in each profiled grouping.

    Args:
        release_profile: The people step's stored table `reach`.
        table_name: `population`, `flows` or `commuting`.
        min_users: Suppression threshold.
    """
    shares = {}
    for (by, purpose, districts), rows in release_profile[release_profile["table"] == table_name].groupby(
        ["by", "purpose", "districts"]
    ):
        grouping = Grouping(by=by, purpose=bool(purpose), districts=int(districts) or None)
        probability = compute_release_probability(rows["users"].to_numpy(), min_users)
        shares[grouping] = float(np.average(probability, weights=rows["value"]))
    return shares


def find_coarser_groupings(shares: dict[Grouping, float], requested: Grouping) -> dict[Grouping, float]:
    """Suggest, for each zoning no finer than requested, the finest time grouping with `TARGET_RELEASED_SHARE`.

    A zoning is omitted if a finer one already suffices at that time grouping. The split by purpose is dropped only if
    no grouping suffices with it.

    Args:
        shares: Output of `compute_released_shares`.
        requested: The grouping that the user requested.

    Returns:
        The released share of each suggested grouping.
    """
    time_groupings = get_args(TimeGrouping)
    suggestions: dict[Grouping, float] = {}
    finest_time_index = len(time_groupings)
    for grouping in sorted(
        shares, key=lambda grouping: (-_get_zone_count(grouping), time_groupings.index(grouping.by))
    ):
        is_coarser = _get_zone_count(grouping) <= _get_zone_count(requested) and time_groupings.index(
            requested.by
        ) <= time_groupings.index(grouping.by)
        is_finer_in_time = (
            grouping.purpose == requested.purpose and time_groupings.index(grouping.by) < finest_time_index
        )
        if is_coarser and is_finer_in_time and shares[grouping] >= TARGET_RELEASED_SHARE:
            suggestions[grouping] = shares[grouping]
            finest_time_index = time_groupings.index(grouping.by)
    if not suggestions and requested.purpose:
        return find_coarser_groupings(shares, requested.model_copy(update={"purpose": False}))
    return suggestions


def _get_zone_count(grouping: Grouping) -> float:
    return grouping.districts or np.inf


def describe_grouping(table_name: str, grouping: Grouping) -> str:
    """Describe a grouping as a phrase, such as "by day, in 15 districts".

    Args:
        table_name: Table that is grouped; `commuting` and `homes` have no time grouping.
        grouping: Grouping to describe.
    """
    zones = f"in {grouping.districts:,} districts" if grouping.districts else "in blocks"
    if table_name in {"commuting", "homes"}:
        return zones
    return f"{TIME_GROUPING_LABELS[grouping.by]}{' and by purpose' if grouping.purpose else ''}, {zones}"
