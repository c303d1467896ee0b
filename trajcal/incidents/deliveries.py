"""Detection of incidents that affect all towers: no delivery, partial delivery and missing users."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from trajcal.incidents.counts import QUARTERS_PER_DAY, CityCounts, FeedGrid
from trajcal.incidents.retention import MAX_WINDOW_HOURS, SHORT_WINDOW_HOURS, RetentionLoss, RetentionTable
from trajcal.incidents.scan import (
    compute_deficit_evidence,
    compute_valid_median,
    estimate_dispersion,
    find_runs,
    find_segments,
    mark_weekend,
    score_deficit,
    score_silence,
    select_reference_days,
)
from trajcal.incidents.schedule import MISSING_USERS, NO_DELIVERY, PARTIAL_DELIVERY

# Evidence is a log-likelihood ratio, divided by the dispersion. Ratios are observed over expected activity.
_MIN_EVIDENCE = 12.0
_MIN_CANDIDATE_EVIDENCE = 4.0
_SNAP_TOLERANCE = 3.0
_MAX_NO_DELIVERY_RATIO = 0.05
_CANDIDATE_RATIOS = (0.1, 0.3, 0.55, 0.75, 0.87)
_MAX_GRADUAL_RATIO = 0.15  # no holiday or night is this quiet
# For a span with abrupt edges, by hour of the day. People's activity varies most at night and in the morning.
_MAX_ABRUPT_RATIOS = np.repeat([_MAX_GRADUAL_RATIO, 0.3, 0.6, _MAX_GRADUAL_RATIO], [7, 5, 10, 2])
_RATIO_FACTORS_BY_EDGE_STEP = {0.7: 1.0, 0.57: 1.3}  # a larger step at the edges permits a higher ratio
_EDGE_STEP_SIGMAS = 3
_MAX_EDGE_QUARTERS = 16
_MIN_MISSING_SHARE = 0.1
_MIN_EXPLAINED_SHARE = 0.7  # of the lost activity, by the missing users
_MIN_MISSING_HOURS = 4  # in a shorter span, missing users cannot be distinguished from missing records
_EDGE_SEARCH_HOURS = 2


class Deficit(NamedTuple):
    """A citywide incident from the quarter hour `start` to the exclusive `stop`."""

    start: int
    stop: int
    kind: str
    lost_share: float


@dataclass(frozen=True)
class DeliveryDetector:
    """Compares each quarter hour with the same time on nearby days.

    Attributes:
        grid: The axes of the counts.
        counts: Counts of all users.
        is_usable: Mask of the quarter hours to test.
        is_reference: Mask of the quarter hours from which expectations are estimated.
        rotation_hours: Indices of the hours in which ids rotate, across which no user can be followed.
    """

    grid: FeedGrid
    counts: CityCounts
    is_usable: np.ndarray
    is_reference: np.ndarray
    rotation_hours: np.ndarray

    def find_silences(self) -> list[Deficit]:
        """Find the spans with next to no records. Days without any record are always part of one."""
        is_silent = ~self.grid.mark_delivered_quarters()
        is_undelivered = np.pad(is_silent, 1, constant_values=True)  # with the time before and after the study
        # A silence that recurs on most days has no expected activity, and is not found.
        for expected in (self._expected, self._pooled_expected):
            scores = score_silence(self._observed, expected)
            for span in self._find_candidates(scores, _MIN_CANDIDATE_EVIDENCE * self._dispersion):
                # Few spans adjoin undelivered time, and a delivery is likely to start or end there.
                is_adjacent = is_undelivered[span.start] or is_undelivered[span.stop + 1]
                is_empty = self._observed[span].sum() <= _MAX_NO_DELIVERY_RATIO * expected[span].sum()
                is_long = span.stop - span.start >= QUARTERS_PER_DAY
                min_evidence = _MIN_CANDIDATE_EVIDENCE if is_adjacent else _MIN_EVIDENCE
                is_silent[span] |= is_empty and (is_long or self._is_unexplained(span, min_evidence))
        return [Deficit(start, stop, NO_DELIVERY, 1.0) for start, stop in find_runs(is_silent)]

    def find_deficits(self) -> list[Deficit]:
        """Find partial deliveries and missing users, by testing the spans of low activity.

        Of overlapping findings, missing users take precedence, and then the one with the most evidence.
        """
        missing_users: list[tuple[float, Deficit]] = []
        partial_deliveries: list[tuple[float, Deficit]] = []
        for expected in (self._expected, self._pooled_expected):
            spans = {
                span
                for ratio in _CANDIDATE_RATIOS
                for span in self._find_candidates(
                    score_deficit(self._observed, expected, ratio) / self._dispersion, _MIN_CANDIDATE_EVIDENCE
                )
            }
            parts = {part for span in spans for part in self._split_at_onsets(span)}
            missing_users += filter(None, (self._test_missing_users(part, expected) for part in parts))
            partial_deliveries += filter(None, map(self._test_partial_delivery, spans))
        deficits: list[Deficit] = []
        for _, deficit in [*sorted(missing_users, reverse=True), *sorted(partial_deliveries, reverse=True)]:
            if not any(deficit.start < found.stop and found.start < deficit.stop for found in deficits):
                deficits.append(deficit)
        return sorted(deficits)

    def _find_candidates(self, scores: np.ndarray, min_score: float) -> Iterator[slice]:
        """Yield the segments of high score within each run of days that have records."""
        for first, last in find_runs(self.grid.mark_delivered_quarters()):
            for segment in find_segments(scores[first:last], min_score):
                start, stop = _snap_edges(scores[first:last], *segment)
                yield slice(first + start, first + stop)

    def _compute_baselines(self, counts: np.ndarray) -> np.ndarray:
        """Return the expected counts on a weekday, on the weekend and on any day, shape (3, quarters).

        They are medians of the hours of the reference days, spread over the quarter hours by the mean pattern. They are
        NaN where there is no reference, and where the quarter hour is not usable.
        """
        by_day = np.where(self.is_reference, counts, np.nan).reshape(-1, 24, 4)[self.grid.day_indices]
        pattern = np.nansum(by_day, axis=0) + 1e-9
        hourly = by_day.sum(axis=2)
        is_reference_day = select_reference_days(self.grid.days)
        baselines = np.full((3, self.grid.day_count, 24), np.nan)
        for baseline, masks in zip(baselines, [*is_reference_day, is_reference_day.any(axis=0)], strict=True):
            baseline[self.grid.day_indices] = [compute_valid_median(hourly[mask]) for mask in masks]
        by_quarter = (baselines[..., None] * (pattern / pattern.sum(axis=1, keepdims=True))).reshape(3, -1)
        return np.where(self.is_usable, by_quarter, np.nan)

    def _select_day_type(self, baselines: np.ndarray) -> np.ndarray:
        """Return the baseline of each day's own type, or else that of any day, or else 0."""
        is_weekend = mark_weekend(self.grid.days[0] + np.arange(self.grid.day_count)).repeat(QUARTERS_PER_DAY)
        own_baseline = np.where(is_weekend, baselines[1], baselines[0])
        return np.nan_to_num(np.where(np.isnan(own_baseline), baselines[2], own_baseline))

    @cached_property
    def _baselines(self) -> np.ndarray:
        return self._compute_baselines(self.counts.activity)

    @cached_property
    def _expected(self) -> np.ndarray:
        return self._select_day_type(self._baselines)

    @cached_property
    def _pooled_expected(self) -> np.ndarray:
        """The expectation from days of both types, which exposes an incident that covers a study's only weekend."""
        return np.nan_to_num(self._baselines[2])

    @cached_property
    def _observed(self) -> np.ndarray:
        return np.where(self.is_usable & ~np.isnan(self._baselines[2]), self.counts.activity, 0)

    @cached_property
    def _dispersion(self) -> float:
        """The dispersion of sums over two hours, which includes the correlation of adjacent quarter hours."""
        observed, expected = (
            (values * self.is_reference).reshape(-1, 8).sum(axis=1) for values in (self._observed, self._expected)
        )
        return estimate_dispersion(observed, expected)

    def _sum_lowest_baseline(self, span: slice) -> float:
        """Return the activity expected on the quieter type of day, as any weekday may be a holiday."""
        by_type = self._baselines[:2, span]
        return float(np.where(np.isnan(by_type), self._pooled_expected[span], by_type).sum(axis=1).min())

    def _is_unexplained(self, span: slice, min_evidence: float = _MIN_EVIDENCE) -> bool:
        """Return whether a deficit is significant on either type of day, and not offset by the adjacent hours.

        The second condition excludes periodic records whose phase has shifted, as after a clock change.
        """
        observed = self._observed[span].sum()
        wider = slice(max(span.start - 4, 0), span.stop + 4)
        wider_deficit = (self._pooled_expected[wider] - self._observed[wider]).sum()
        evidence = compute_deficit_evidence(observed, self._sum_lowest_baseline(span)) / self._dispersion
        return evidence >= min_evidence and wider_deficit >= 0.5 * (self._pooled_expected[span].sum() - observed)

    def _has_abrupt_edges(self, span: slice, baseline: np.ndarray, max_step: float) -> bool:
        """Return whether activity steps at each testable edge of a span. That of people changes gradually."""
        min_activity = self._dispersion * 2 * (_EDGE_STEP_SIGMAS / (1 - max_step)) ** 2
        steps = []
        series = np.stack([self._observed, baseline])
        for edge, (observed, expected) in ((span.start, series), (series.shape[1] - span.stop, series[:, ::-1])):
            inner_activity = np.cumsum(expected[edge : edge + min(span.stop - span.start, _MAX_EDGE_QUARTERS)])
            width = max(min(inner_activity.searchsorted(min_activity) + 1, len(inner_activity)), 2)
            inner, outer = slice(edge, edge + width), slice(max(edge - width, 0), edge)
            if min(expected[inner].sum(), expected[outer].sum(), observed[outer].sum()) > 0:
                inner_ratio, outer_ratio = (observed[part].sum() / expected[part].sum() for part in (inner, outer))
                steps.append(inner_ratio / outer_ratio)
        return bool(steps) and max(steps) <= max_step

    def _test_partial_delivery(self, span: slice) -> tuple[float, Deficit] | None:
        """Return the evidence and the incident, if a span's deficit is too deep or too abrupt for a holiday."""
        if not self._is_unexplained(span):
            return None
        observed, baseline = self._observed[span].sum(), self._sum_lowest_baseline(span)
        ratio = observed / baseline
        max_ratio = _MAX_ABRUPT_RATIOS[np.arange(span.start, span.stop) // 4 % 24].max()
        is_abrupt = any(
            ratio <= factor * max_ratio and self._has_abrupt_edges(span, self._expected, max_step)
            for max_step, factor in _RATIO_FACTORS_BY_EDGE_STEP.items()
        )
        if not (is_abrupt or ratio <= _MAX_GRADUAL_RATIO):
            return None
        expected_records = self._expected_records[span]
        lost_share = 1 - self.counts.records[span][expected_records > 0].sum() / max(expected_records.sum(), 1)
        deficit = Deficit(span.start, span.stop, PARTIAL_DELIVERY, max(lost_share, 1 - ratio))
        return compute_deficit_evidence(observed, baseline), deficit

    @cached_property
    def _expected_records(self) -> np.ndarray:
        return self._select_day_type(self._compute_baselines(self.counts.records))

    @cached_property
    def _retention(self) -> tuple[RetentionTable, RetentionTable]:
        """The tables of the users who were active before a span, and, reversed in time, of those active after it."""
        is_usable, is_reference = (mask.reshape(-1, 4).all(axis=1) for mask in (self.is_usable, self.is_reference))
        is_usable[self.rotation_hours] = is_reference[self.rotation_hours] = False
        activity = np.stack([self._observed, self._pooled_expected]).reshape(2, -1, 4).sum(axis=2)
        return (
            RetentionTable.from_gaps(self.counts.next_gaps, is_usable, is_reference, activity),
            RetentionTable.from_gaps(
                self.counts.previous_gaps[::-1], is_usable[::-1], is_reference[::-1], activity[:, ::-1]
            ),
        )

    def _split_at_onsets(self, span: slice) -> Iterator[slice]:
        """Yield a span and its parts that start or end where many users do, as it may include an adjacent holiday."""
        forward, backward = self._retention
        starts, stops = (
            [edge, *inner_edges[(inner_edges > span.start) & (inner_edges < span.stop)].tolist()]
            for edge, inner_edges in (
                (span.start, 4 * forward.onsets),
                (span.stop, 4 * (len(backward.cohort) - backward.onsets)),
            )
        )
        return (slice(start, stop) for start, stop in product(starts, stops) if start < stop)

    def _measure_losses(self, start_hour: int, stop_hour: int, max_window: int) -> list[RetentionLoss]:
        """Test the users who were active before a span, and those active after it, where that is possible."""
        forward, backward = self._retention
        window = min(stop_hour - start_hour, max_window)
        losses = (
            forward.measure_loss(start_hour, window),
            backward.measure_loss(len(backward.cohort) - stop_hour, window),
        )
        return [loss for loss in losses if loss]

    def _test_missing_users(self, candidate: slice, expected: np.ndarray) -> tuple[float, Deficit] | None:
        """Return the evidence and the incident, if users are missing in the hours of a candidate."""
        hour_count = 24 * self.grid.day_count
        offsets = range(-_EDGE_SEARCH_HOURS, _EDGE_SEARCH_HOURS + 1)
        best_score, best = 0.0, None
        for start_offset, stop_offset in product(offsets, offsets):
            start, stop = -(-candidate.start // 4) + start_offset, candidate.stop // 4 + stop_offset
            if start < 0 or stop > hour_count or stop - start < _MIN_MISSING_HOURS:
                continue
            losses = self._measure_losses(start, stop, MAX_WINDOW_HOURS)
            span = slice(4 * start, 4 * stop)
            evidence = compute_deficit_evidence(self._observed[span].sum(), expected[span].sum()) / self._dispersion
            midnight_bonus = _SNAP_TOLERANCE * ((start % 24 == 0) + (stop % 24 == 0))
            if (score := evidence + sum(loss.evidence for loss in losses) + midnight_bonus) > best_score:
                best_score, best = score, (span, losses)
        if best is None:
            return None
        span, losses = best
        daily_shares = self._estimate_missing_shares(span)
        count_share = float(np.median(daily_shares))
        evidence = sum(loss.evidence for loss in losses)
        if losses:
            share, unexplained_share = np.average(
                [(loss.share, loss.unexplained_share) for loss in losses], 0, [loss.cohort_size for loss in losses]
            )
            short_losses = self._measure_losses(span.start // 4, span.stop // 4, SHORT_WINDOW_HOURS)
            is_uniform = min(*daily_shares, *(loss.share for loss in losses + short_losses)) >= 0.5 * unexplained_share
            is_confirmed = evidence >= _MIN_EVIDENCE and unexplained_share >= _MIN_MISSING_SHARE and is_uniform
        else:
            share = unexplained_share = count_share
            is_full_day = span.stop - span.start >= QUARTERS_PER_DAY - 4
            is_confirmed = len(self.rotation_hours) > 0 and is_full_day and self._is_unexplained(span)
        lost_activity = 1 - self._observed[span].sum() / max(self._sum_lowest_baseline(span), 1)
        is_large = share >= max(_MIN_MISSING_SHARE, _MIN_EXPLAINED_SHARE * lost_activity)
        if not (is_confirmed and is_large):
            return None
        has_midnight_edges = span.start % QUARTERS_PER_DAY == span.stop % QUARTERS_PER_DAY == 0
        if len(losses) + has_midnight_edges < 2 and not self._has_abrupt_edges(span, expected, 1 - 0.4 * share):
            return None
        # The count of all users is more precise than the cohorts, unless it is also affected by a holiday.
        share = count_share if unexplained_share - 0.05 < count_share < share + 0.05 else share
        return best_score, Deficit(span.start, span.stop, MISSING_USERS, share)

    def _estimate_missing_shares(self, span: slice) -> list[float]:
        """Compare the distinct users of each 24 hours of a span with those on other days, if possible of that type."""
        hour_count = min((span.stop - span.start) // 4, MAX_WINDOW_HOURS)
        hour = span.start // 4 % 24
        is_reference = np.pad(self.is_reference, (0, QUARTERS_PER_DAY))
        is_reference[span] = False
        quarters = (self.grid.day_indices * QUARTERS_PER_DAY + 4 * hour)[:, None] + np.arange(4 * hour_count)
        other_days = self.grid.day_indices[is_reference[quarters].all(axis=1)]
        if not len(other_days):
            return [0.0]
        other_counts = self.counts.count_users(other_days * 24 + hour, hour_count)
        shares = []
        for first_hour in range(span.start // 4, span.stop // 4 - hour_count + 1, 24):
            is_weekend = mark_weekend(self.grid.days[0] + np.append(first_hour // 24, other_days))
            is_same_type = is_weekend[1:] == is_weekend[0]
            typical_count = np.median(other_counts[is_same_type] if is_same_type.any() else other_counts)
            shares.append(1 - self.counts.count_users(np.array([first_hour]), hour_count)[0] / max(typical_count, 1))
        return shares


def _snap_edges(scores: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """Move each edge of a segment to a midnight or a full hour, where files end, if its score hardly falls."""
    cumulative = np.append(0, np.cumsum(scores))

    def snap_edge(edge: int, sign: int, low: int, high: int) -> int:
        for step in (QUARTERS_PER_DAY, 4):
            outer = sign * -(-sign * edge // step) * step
            for option in (outer, outer - sign * step):
                if low <= option <= high and sign * (cumulative[edge] - cumulative[option]) <= _SNAP_TOLERANCE:
                    return option
        return edge

    start = snap_edge(start, -1, 0, stop - 1)
    return start, snap_edge(stop, 1, start + 1, len(scores))
