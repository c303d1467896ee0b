"""Parameters of the hidden Markov model: the network's swap model, and each user's frequent sites and noise rate.

A *swap* is a record at one site while the phone stays at another.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from trajcal.base.clock import HOUR_US, SECOND_US
from trajcal.base.kernels import find_sorted, inline_kernel, kernel

STAYING, TRAVELLING, OUTLIER = 0, 1, 2  # hidden states

_NEIGHBOR_COUNT = 48
_SPACING_RANK = 3  # a site's spacing is the distance to its third-nearest neighbour
_SPACING_BOUNDS_M = (50.0, 5_000.0)
_DISTANT_OUTLIER_SHARE = 0.03  # share of outlier records from sites well beyond the neighbours
_DISTANT_SPACINGS_SQUARED = 40.0
_DISTANCE_PRIOR_USERS = 3.0  # weight of the distance kernel against users' observed swaps

_MAX_ANCHORS, _MIN_ANCHOR_RECORDS = 8, 3
_PRIOR_STAYS, _PRIOR_STAY_S = 4.0, 4.0 * HOUR_US / SECOND_US
_PRIOR_RECORDS, _PRIOR_NOISE_RATE, _MAX_NOISE_RATE = 4.0, 0.1, 0.85
_INITIAL_NOISE_RATE = 0.25


class SwapModel(NamedTuple):
    """For each site, the distribution of the observed site in the outlier records of a phone that stays there.

    The probability is `kernel_weight` × a distance kernel, plus the `swap_share` estimated for the pair. The swaps of
    site
    `k` are the entries `swap_start[k]:swap_start[k + 1]`, sorted by `swap_site`.
    """

    x: np.ndarray
    y: np.ndarray
    spacing_squared: np.ndarray
    kernel_weight: np.ndarray
    swap_start: np.ndarray
    swap_site: np.ndarray
    swap_share: np.ndarray


def compute_site_geometry(x: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    """Compute each site's spacing and the normalising factor of its distance kernel.

    Args:
        x, y: Site coordinates in metres, each of shape (sites,).

    Returns:
        One row per site, with x, y, spacing (metres) and near (the factor).
    """
    from scipy.spatial import KDTree  # slow to import

    points = np.column_stack([x, y])
    distances = KDTree(points).query(points, _NEIGHBOR_COUNT + 1)[0][:, 1:]
    spacing = distances[:, max(min(_SPACING_RANK, len(x) - 1), 1) - 1].clip(*_SPACING_BOUNDS_M)
    total = (1 / (1 + (distances / spacing[:, None]) ** 2) ** 2).sum(axis=1)
    return pd.DataFrame({"x": x, "y": y, "spacing": spacing, "near": 1 / np.maximum(total, 1.0)})


def build_swap_model(sites: pd.DataFrame, swaps: pd.DataFrame | None = None) -> SwapModel:
    """Combine the distance prior with the observed swaps.

    Args:
        sites: Result of `compute_site_geometry`.
        swaps: The columns site, other and weight, sorted by site and other. None uses the prior alone.
    """
    swaps = pd.DataFrame({"site": [], "other": [], "weight": []}) if swaps is None else swaps
    site = swaps["site"].to_numpy(np.int64)
    weight = swaps["weight"].to_numpy(float)
    total_weight = (np.bincount(site, weight, minlength=len(sites)) + _DISTANCE_PRIOR_USERS) / (
        1 - _DISTANT_OUTLIER_SHARE
    )
    return SwapModel(
        sites["x"].to_numpy(copy=True),
        sites["y"].to_numpy(copy=True),
        sites["spacing"].to_numpy() ** 2,
        sites["near"].to_numpy() * _DISTANCE_PRIOR_USERS / total_weight,
        np.searchsorted(site, np.arange(len(sites) + 1)),
        swaps["other"].to_numpy(np.int32, copy=True),
        weight / total_weight[site],
    )


@inline_kernel
def compute_distance_prior(model: SwapModel, site: int, observed_site: int) -> float:
    """Return the term of `compute_swap_probability` that depends on distance only.

    Args:
        model: Emission model of the network.
        site: Site at which the phone stays.
        observed_site: Site of the outlier record.
    """
    distance_squared = (model.x[site] - model.x[observed_site]) ** 2 + (model.y[site] - model.y[observed_site]) ** 2
    spacing_squared = model.spacing_squared[site]
    distant_scale = _DISTANT_SPACINGS_SQUARED * spacing_squared
    near_weight = model.kernel_weight[site] * spacing_squared**2
    distant_weight = _DISTANT_OUTLIER_SHARE / (_SPACING_RANK * _DISTANT_SPACINGS_SQUARED) * distant_scale**2
    return (
        near_weight / (spacing_squared + distance_squared) ** 2
        + distant_weight / (distant_scale + distance_squared) ** 2
    )


@inline_kernel
def compute_swap_probability(model: SwapModel, site: int, observed_site: int) -> float:
    """Return the probability of `observed_site`, given an outlier record of a phone that stays at `site`.

    Args:
        model: Emission model of the network.
        site: Site at which the phone stays.
        observed_site: Site of the outlier record.
    """
    entry = find_sorted(model.swap_site, model.swap_start[site], model.swap_start[site + 1], observed_site)
    return compute_distance_prior(model, site, observed_site) + (model.swap_share[entry] if entry >= 0 else 0.0)


class UserSequence(NamedTuple):
    """One user's observed sites and their current decoding."""

    time: np.ndarray
    site: np.ndarray
    clean: np.ndarray
    state: np.ndarray
    causal: np.ndarray


class SiteIndex(NamedTuple):
    """Scratch arrays with one entry per site of the network. They are zeroed after each user."""

    column: np.ndarray  # 1-based index among the user's sites
    row: np.ndarray  # 1-based index among the user's anchors
    arrival_counts: np.ndarray  # stays that began at the site


class UserModel(NamedTuple):
    """Per-user parameters. An *anchor* is one of the user's most frequent sites. Row 0 and column 0 pool all other
    sites.
    """

    sites: SiteIndex
    emission_counts: np.ndarray  # [row, column]: records of the column's site while staying at the row's
    swap_probability: np.ndarray  # [row, column]: from the network's `SwapModel`
    stay_record_counts: np.ndarray  # [row]: records while staying at the row's site
    best_anchor: np.ndarray  # [column]: the anchor that best explains the site as an outlier, or -1
    total_arrivals: float
    mean_stay_s: float
    noise_rate: float


@kernel
def index_user_sites(site: np.ndarray, index: SiteIndex) -> np.ndarray:
    """Fill `index.column`, and return the user's distinct sites in order of first appearance.

    Args:
        site: Observed site of each of one user's records.
        index: Zeroed scratch arrays.
    """
    sites = np.empty(len(site), np.int32)
    site_count = 0
    for observed_site in site:
        if not index.column[observed_site]:
            sites[site_count] = observed_site
            site_count += 1
            index.column[observed_site] = site_count
    return sites[:site_count]


@kernel
def fit_user_model(
    track: UserSequence,
    stop: int,
    first_pass: bool,
    sites: np.ndarray,
    index: SiteIndex,
    swaps: SwapModel,
    max_gap: int,
) -> UserModel:
    """Estimate a user's parameters from the current decoding.

    Args:
        track: The user's records and their decoding.
        stop: Only records before this index are used.
        first_pass: Choose anchors by observed site and leave the emission counts at zero, so that an early decoding
            error cannot reinforce itself.
        sites: Result of `index_user_sites`.
        index: Scratch arrays; `row` and `arrival_counts` are overwritten.
        swaps: Emission model of the network.
        max_gap: Cap on each gap's contribution to the observed duration, in microseconds.
    """
    for site in sites:
        index.row[site] = 0
        index.arrival_counts[site] = 0
    stay_counts = np.zeros(len(sites) + 1)
    total_arrivals = _PRIOR_STAYS
    observed_duration = 0
    outlier_count = _PRIOR_RECORDS * _PRIOR_NOISE_RATE
    stay_record_count = _PRIOR_RECORDS
    for i in range(stop):
        if i > 0:
            observed_duration += min(track.time[i] - track.time[i - 1], max_gap)
        if track.state[i] != STAYING:
            continue
        stay_counts[index.column[track.site[i] if first_pass else track.clean[i]]] += 1
        if i > 0 and track.state[i - 1] == STAYING and track.clean[i - 1] == track.clean[i]:
            # A stay's first record is excluded, because it may have determined the stay's site.
            outlier_count += track.site[i] != track.clean[i]
            stay_record_count += 1
        else:
            index.arrival_counts[track.clean[i]] += 1
            total_arrivals += 1

    model = UserModel(
        sites=index,
        emission_counts=np.zeros((_MAX_ANCHORS + 1, len(stay_counts))),
        swap_probability=np.zeros((_MAX_ANCHORS + 1, len(stay_counts))),
        stay_record_counts=np.zeros(_MAX_ANCHORS + 1),
        best_anchor=np.full(len(stay_counts), -1, np.int32),
        total_arrivals=total_arrivals,
        mean_stay_s=(_PRIOR_STAYS * _PRIOR_STAY_S + observed_duration / SECOND_US) / total_arrivals,
        noise_rate=min(outlier_count / stay_record_count, _MAX_NOISE_RATE) if stop else _INITIAL_NOISE_RATE,
    )
    _choose_anchors(model, sites, stay_counts, np.zeros(len(stay_counts)), swaps)
    if first_pass:
        return model
    for i in range(stop):
        if track.state[i] == STAYING:
            row = index.row[track.clean[i]]
            model.emission_counts[row, index.column[track.site[i]]] += 1
            model.stay_record_counts[row] += 1
    return model


@inline_kernel
def _choose_anchors(
    model: UserModel, sites: np.ndarray, stay_counts: np.ndarray, best_expected: np.ndarray, swaps: SwapModel
) -> None:
    """Fill `sites.row`, `swap_probability` and `best_anchor` of `model`. Overwrites `stay_counts`."""
    for row in range(1, _MAX_ANCHORS + 1):
        best_column = 0
        for column in range(1, len(stay_counts)):
            if stay_counts[column] > stay_counts[best_column]:
                best_column = column
        if stay_counts[best_column] < _MIN_ANCHOR_RECORDS:
            return
        anchor = sites[best_column - 1]
        model.sites.row[anchor] = row
        for column in range(1, len(stay_counts)):
            model.swap_probability[row, column] = compute_distance_prior(swaps, anchor, sites[column - 1])
        for entry in range(swaps.swap_start[anchor], swaps.swap_start[anchor + 1]):
            model.swap_probability[row, model.sites.column[swaps.swap_site[entry]]] += swaps.swap_share[entry]
        model.swap_probability[row, best_column] = 0.0
        for column in range(1, len(stay_counts)):
            expected = stay_counts[best_column] * model.swap_probability[row, column]
            if expected > best_expected[column]:
                best_expected[column] = expected
                model.best_anchor[column] = anchor
        stay_counts[best_column] = 0
