"""The split of days into training, validation and test, where incidents leave some days incomplete."""

import numpy as np

from trajcal.base.clock import DAY_US, to_utc
from trajcal.base.days import split_days
from trajcal.incidents.schedule import IncidentSchedule


def split_observed_days(
    days: np.ndarray, schedule: IncidentSchedule, timezone: str, test_from: int | None = None, paper: bool = False
) -> np.ndarray:
    """Split days like `split_days`, without counting those that lie at least half in major incidents.

    Such a day joins the part of the preceding day, so it cannot be the only validation or test day.

    Args:
        days: Sorted numbers of the days that have data, shape (n,).
        schedule: The study's incidents.
        timezone: The study's time zone.
        test_from: Day number of the first test day.
        paper: Use the calibration paper's split, which depends only on the weekday.
    """
    parts = split_days(days, test_from, paper)
    start, end = to_utc(np.stack([days, days + 1]).ravel() * DAY_US, timezone)[0].reshape(2, -1)
    is_observed = 2 * schedule.select_major().compute_overlap_us(start, end) < end - start
    if paper or test_from is not None or is_observed.sum() < 2:
        return parts
    return split_days(days[is_observed])[np.maximum(np.cumsum(is_observed) - 1, 0)]
