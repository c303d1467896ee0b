"""Recognition of user ids that an operator replaces every day or every week."""

import numpy as np

from trajcal.base.clock import DAY_US
from trajcal.incidents.counts import QUARTER_US, QUARTERS_PER_DAY, CityCounts, FeedGrid
from trajcal.incidents.scan import compute_valid_median

_PERIODS_DAYS = (1, 7)
_MAX_CROSSING_SHARE = 0.05  # of the crossings at the time of day that has most
_MIN_USERS = 10
_FLANK_QUARTERS = 48


def detect_id_rotation(grid: FeedGrid, counts: CityCounts) -> tuple[int, int]:
    """Find a daily or weekly instant that almost no id outlasts, although there are records before and after it.

    Args:
        grid: The axes of the counts.
        counts: Counts of all users.

    Returns:
        The period in days, 0 for stable ids, and the local wall time of the rotation modulo the period, in µs.
        Of equally likely times, the one nearest to midnight is returned.
    """
    quarters = np.arange(len(counts.activity))
    cumulative = np.append(0, np.cumsum(counts.activity))
    before = cumulative[quarters] - cumulative[(quarters - _FLANK_QUARTERS).clip(0)]
    after = cumulative[(quarters + _FLANK_QUARTERS).clip(max=len(quarters))] - cumulative[quarters]
    min_flank = max(_MIN_USERS, 0.1 * np.median(after[counts.activity > 0]))
    crossings = np.where(np.minimum(before, after) >= min_flank, counts.crossings, np.nan)
    for period_days in _PERIODS_DAYS:
        period = period_days * QUARTERS_PER_DAY
        padded = np.pad(crossings, (0, -len(crossings) % period), constant_values=np.nan)
        by_phase = compute_valid_median(padded.reshape(-1, period))
        peak = np.nan_to_num(by_phase).max()
        if peak >= _MIN_USERS and np.nanmin(by_phase) <= _MAX_CROSSING_SHARE * peak:
            phases = np.flatnonzero(by_phase == np.nanmin(by_phase))
            phase = phases[np.minimum(phases % QUARTERS_PER_DAY, -phases % QUARTERS_PER_DAY).argmin()]
            return period_days, int(grid.days[0] * DAY_US + phase * QUARTER_US) % (period_days * DAY_US)
    return 0, 0
