"""Detection of outages: towers, or areas of towers, that fall silent while the rest of the city does not."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from trajcal.incidents.counts import FeedGrid
from trajcal.incidents.scan import (
    compute_deficit_evidence,
    compute_max_segment_scores,
    compute_valid_median,
    estimate_dispersion,
    find_segments,
    mark_weekend,
    score_silence,
    select_reference_days,
)

# Evidence is a log-likelihood ratio, divided by the dispersion. Ratios are observed over expected load.
_EVIDENCE_MARGIN = 4.0  # above the logarithm of the number of tests, which is about the sites times the hours
_MAX_OUTAGE_RATIO = 0.1
_MAX_SMALL_AREA_RATIO = 0.03  # an office or a venue can be nearly empty
_AREA_SITE_COUNTS = (1, 3, 8, 16, 32, 64, 128)
_MIN_MIXED_USE_SITES = 16  # an area this large is never empty for a whole weekend
_NEIGHBOR_SITE_COUNT = 7
_DISTRICT_COUNT = 10
_MAX_PRIOR_LOG_ODDS = 10.0
_MAX_CHUNK_VALUES = 4_000_000


@dataclass(frozen=True)
class TowerLayout:
    """Where and when the towers stand.

    Attributes:
        site: Site of each tower, shape (towers,).
        site_positions: Projected position of each site in metres, shape (sites, 2).
        valid_from: Start of each tower's service in UTC microseconds, shape (towers,).
        valid_to: Exclusive end of each tower's service, shape (towers,).
    """

    site: np.ndarray
    site_positions: np.ndarray
    valid_from: np.ndarray
    valid_to: np.ndarray


class Outage(NamedTuple):
    """An outage from the quarter hour `start` to the exclusive `stop`.

    `lost_share` is a share of the expected load of its `towers`, and `city_share` a share of that of all towers.
    """

    start: int
    stop: int
    lost_share: float
    city_share: float
    towers: np.ndarray


class _Seed(NamedTuple):
    """A group of towers that is silent in a span of rows."""

    evidence: float
    span: slice
    towers: np.ndarray


class OutageDetector:
    """Scans towers and nested areas for silent spans, then grows each into the set of all affected towers.

    Arrays have one row per hour of the days that have records, and one column per tower.

    Args:
        grid: The axes of the counts.
        load: Sum of `count_tower_load`, shape (days with records, 24, towers).
        layout: The towers.
        is_usable: Mask of the quarter hours to test.
    """

    def __init__(self, grid: FeedGrid, load: np.ndarray, layout: TowerLayout, is_usable: np.ndarray) -> None:
        self._layout = layout
        self._hours = (grid.day_indices[:, None] * 24 + np.arange(24)).ravel()
        self._is_usable = is_usable.reshape(-1, 4).all(axis=1)[self._hours]
        self._is_reference_day = select_reference_days(grid.days)
        self._observed = load.reshape(len(self._hours), -1) * self._is_usable[:, None]
        self._expected = self._compute_expected(grid.days)
        self._expected *= layout.valid_from <= grid.to_instants(4 * self._hours)[:, None]
        self._expected *= layout.valid_to >= grid.to_instants(4 * self._hours + 4)[:, None]
        self._min_evidence = _EVIDENCE_MARGIN + np.log(len(self._hours) * max(len(self._used_sites), 100))
        self._city_expected = self._expected.sum(axis=1)
        self._city_ratio = self._estimate_city_ratio()

    def find_outages(self) -> list[Outage]:
        """Return the outages, most significant first."""
        towers_by_span: dict[slice, np.ndarray] = {}
        is_explained = np.zeros(self._observed.shape, bool)
        for seed in sorted(self._iter_seeds(), key=lambda seed: -seed.evidence):
            expected = self._expected[seed.span, seed.towers]
            if expected[is_explained[seed.span, seed.towers]].sum() > 0.3 * expected.sum():
                continue
            span, towers = seed.span, seed.towers
            for _ in range(2):
                towers = self._find_silent_towers(span, towers, is_explained)
                span = self._find_silent_span(span, towers)
            is_explained[span, towers] = True
            if len(towers) and not self._is_absorbed(span, towers):
                towers_by_span[span] = np.union1d(towers_by_span.get(span, towers), towers)
        return [self._describe_outage(span, towers) for span, towers in towers_by_span.items()]

    def _compute_expected(self, days: np.ndarray) -> np.ndarray:
        """Return the mean load on the reference days of each day's type.

        With fewer than two, those of the other type are added, as an outage may cover a study's only weekend.
        """
        is_same_type = self._is_reference_day[mark_weekend(days).astype(int), np.arange(len(days))]
        expected = np.empty_like(self._observed)
        for hour in range(24):
            is_usable = self._is_usable[hour::24]
            is_few = (is_same_type & is_usable).sum(axis=1, keepdims=True) < 2
            weights = np.where(is_few, self._is_reference_day.any(axis=0), is_same_type) & is_usable
            weights = is_usable[:, None] * weights / np.maximum(weights.sum(axis=1), 1)[:, None]
            expected[hour::24] = sparse.csr_array(weights.astype(np.float32)) @ self._observed[hour::24]
        return expected

    def _estimate_city_ratio(self) -> np.ndarray:
        """Return each hour's ratio in the least affected districts, so that a citywide deficit is not an outage."""
        district_size = -(-len(self._used_sites) // _DISTRICT_COUNT)
        districts = self._group_nearest_sites(self._used_sites[:: -(-district_size // 3)], district_size)
        ratios = self._observed @ districts.T / np.maximum(self._expected @ districts.T, 1e-9)
        return np.minimum(np.quantile(ratios, 0.75, axis=1), 1)

    @cached_property
    def _used_sites(self) -> np.ndarray:
        return np.unique(self._layout.site[self._observed.any(axis=0)])

    def _group_nearest_sites(self, centers: np.ndarray, site_count: int) -> sparse.csr_array:
        """Return the towers of the `site_count` used sites nearest to each centre site, shape (centres, towers)."""
        site, positions = self._layout.site, self._layout.site_positions
        ranks = np.arange(min(site_count, len(self._used_sites))) + 1
        nearest = self._used_sites[KDTree(positions[self._used_sites]).query(positions[centers], ranks)[1]]
        sites_of_group = sparse.csr_array(
            (np.ones(nearest.size, np.float32), nearest.ravel(), np.arange(len(centers) + 1) * len(ranks)),
            (len(centers), len(positions)),
        )
        towers_of_site = sparse.csr_array(
            (np.ones(len(site), np.float32), (site, np.arange(len(site)))), (len(positions), len(site))
        )
        return sites_of_group @ towers_of_site

    def _iter_groups(self) -> Iterator[tuple[int, sparse.csr_array]]:
        """Yield a number of sites, 0 for single towers, and a chunk of such groups as rows of a mask of the towers."""
        levels = {0: sparse.eye_array(len(self._layout.site), dtype=np.float32, format="csr")}
        levels |= {
            site_count: self._group_nearest_sites(self._used_sites[:: max(site_count // 4, 1)], site_count)
            for site_count in _AREA_SITE_COUNTS
            if site_count < len(self._used_sites)
        }
        chunk_size = max(_MAX_CHUNK_VALUES // len(self._hours), 1)
        for site_count, groups in levels.items():
            for first in range(0, groups.shape[0], chunk_size):
                yield site_count, groups[first : first + chunk_size]

    def _iter_seeds(self) -> Iterator[_Seed]:
        for site_count, groups in self._iter_groups():
            is_mixed_use = site_count >= _MIN_MIXED_USE_SITES
            max_ratio = _MAX_OUTAGE_RATIO if is_mixed_use else _MAX_SMALL_AREA_RATIO
            observed = self._observed @ groups.T
            expected = self._expected @ groups.T * self._city_ratio[:, None]
            # Differences between consecutive days have twice the variance, and need no baseline that holidays bias.
            half_days = observed.reshape(-1, 2, 12, groups.shape[0]).sum(axis=2)
            dispersion = max(estimate_dispersion(half_days[1:], half_days[:-1]) / 2, 1)
            scores = score_silence(observed, expected) / dispersion
            for group in np.flatnonzero(compute_max_segment_scores(scores).max(axis=0) >= self._min_evidence):
                for start, stop in find_segments(scores[:, group], self._min_evidence):
                    span = slice(start, stop)
                    load = observed[span, group].sum()
                    baseline = self._sum_lowest_baseline(observed[:, group], span, is_mixed_use)
                    baseline = min(baseline, expected[span, group].sum())
                    evidence = compute_deficit_evidence(load, baseline) / dispersion / self._count_days(span)
                    if evidence >= self._min_evidence and load <= max_ratio * baseline:
                        yield _Seed(evidence, span, groups.indices[groups.indptr[group] : groups.indptr[group + 1]])

    def _count_days(self, span: slice) -> float:
        """Return the days in a span, at least 1. An area has the same users every day, so evidence is taken per day."""
        return max(self._is_usable[span].sum() / 24, 1)

    def _sum_lowest_baseline(self, load: np.ndarray, span: slice, is_mixed_use: bool) -> float:
        """Return a group's median load at the times of a span, on the quieter type of day.

        Offices may be empty on a holiday, and the median ignores the occasional crowd at a venue. A large, mixed-use
        area is not compared with days that the span covers. A small one is tested only against several weekdays.
        """
        is_in_span = np.zeros(len(load), bool)
        is_in_span[span] = self._is_usable[span]
        by_day = np.where(self._is_usable & ~(is_in_span & is_mixed_use), load, np.nan).reshape(-1, 24)
        total = 0.0
        for day in range(span.start // 24, (span.stop - 1) // 24 + 1):
            hours = is_in_span[24 * day : 24 * day + 24]
            sums = by_day[:, hours] @ self._city_ratio[24 * day : 24 * day + 24][hours]
            if not is_mixed_use and np.isfinite(sums[self._is_reference_day[0, day]]).sum() < 2:
                continue
            total += np.nan_to_num(np.fmin(*(compute_valid_median(sums[mask[day]]) for mask in self._is_reference_day)))
        return total

    @cached_property
    def _neighbors(self) -> sparse.csr_array:
        """The towers near each tower, including itself, shape (towers, towers)."""
        return self._group_nearest_sites(self._layout.site, _NEIGHBOR_SITE_COUNT)

    def _find_silent_towers(self, span: slice, seed_towers: np.ndarray, is_explained: np.ndarray) -> np.ndarray:
        """Return the towers that are more likely out than not, given their own silence and that of their neighbours.

        A cluster of them is kept if it contains a seed tower, or is significant by itself.
        """
        observed = self._observed[span].sum(axis=0) / self._count_days(span)
        expected = self._expected[span].sum(axis=0) / self._count_days(span)
        is_candidate = (observed <= _MAX_OUTAGE_RATIO * expected) & (is_explained[span].mean(axis=0) < 0.5)
        is_seed = np.isin(np.arange(len(observed)), seed_towers)
        expected = expected * min(observed[~is_seed].sum() / max(expected[~is_seed].sum(), 1e-9), 1)
        active_probability = -np.expm1(-expected)
        local_share = 1 - (self._neighbors @ ~is_candidate + 0.5) / (self._neighbors @ active_probability + 0.5)
        prior_log_odds = _MAX_PRIOR_LOG_ODDS * (2.5 * local_share.clip(0) - 1)
        towers = np.flatnonzero(is_candidate & (is_seed | (expected + prior_log_odds > 0)))
        _, cluster = connected_components(self._neighbors[towers][:, towers], directed=False)
        is_kept = (np.bincount(cluster, is_seed[towers]) > 0) | (
            np.bincount(cluster, expected[towers]) > self._min_evidence
        )
        return towers[is_kept[cluster]]

    def _find_silent_span(self, span: slice, towers: np.ndarray) -> slice:
        """Return the silent span of a set of towers that overlaps an earlier estimate most."""
        observed, expected = self._observed[:, towers].sum(axis=1), self._expected[:, towers].sum(axis=1)
        segments = find_segments(score_silence(observed, expected * self._city_ratio), self._min_evidence)
        overlaps = {(start, stop): min(stop, span.stop) - max(start, span.start) for start, stop in segments}
        return slice(*max(overlaps, key=overlaps.__getitem__)) if max(overlaps.values(), default=0) > 0 else span

    def _is_absorbed(self, span: slice, towers: np.ndarray) -> bool:
        """Return whether nearby towers gained most of the lost load, as after a handover or a change of tower ids."""
        neighbors = np.setdiff1d(self._neighbors[towers].indices, towers)
        expected = self._expected[span, neighbors].sum()
        excess = self._observed[span, neighbors].sum() - expected
        return bool(excess > max(0.5 * self._expected[span, towers].sum(), 3 * np.sqrt(expected)))

    def _describe_outage(self, span: slice, towers: np.ndarray) -> Outage:
        observed, expected = self._observed[:, towers].sum(axis=1), self._expected[:, towers].sum(axis=1)

        def count_lost_quarters(row: int) -> int:
            """Estimate how much of an adjacent hour the outage covers, if that hour's deficit is significant."""
            if not 0 <= row < len(observed) or compute_deficit_evidence(observed[row], expected[row]) < 3:
                return 0
            return int(4 * (1 - observed[row] / expected[row]) + 0.25)

        lost_load = expected[span].sum() - observed[span].sum()
        return Outage(
            start=int(4 * self._hours[span.start]) - count_lost_quarters(span.start - 1),
            stop=int(4 * self._hours[span.stop - 1]) + 4 + count_lost_quarters(span.stop),
            lost_share=float(lost_load / expected[span].sum()),
            city_share=float(lost_load / self._city_expected[span].sum()),
            towers=towers,
        )
