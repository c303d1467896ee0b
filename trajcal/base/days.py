"""Half-hour slots, weekdays, and the split of days into training, validation and test."""

import numpy as np

from trajcal.base.errors import InputError

SPLIT_NAMES = ("train", "valid", "test")
TRAIN = 0
VALID = 1
TEST = 2
SLOT_US = 30 * 60 * 1_000_000  # Not derived from `clock`, because training must run without pandas.
SLOTS_PER_DAY = 48
_TEST_SHARE = 0.2
_DAYS_PER_VALIDATION_DAY = 8
_MIN_DAY_RECORD_SHARE = 0.05
_THURSDAY = 3  # Weekday of 1970-01-01.
_FRIDAY = 4
_SUNDAY = 6


def to_weekday(day: np.ndarray) -> np.ndarray:
    """Convert day numbers to weekdays, with Monday as 0.

    Args:
        day: Days since 1970-01-01.
    """
    return (day + _THURSDAY) % 7


def drop_sparse_days(days: np.ndarray, record_counts: np.ndarray) -> np.ndarray:
    """Return the days that have at least 5% of the record-weighted median number of records per day.

    Args:
        days: Day numbers, shape (n,).
        record_counts: Number of records on each day, shape (n,).
    """
    median_count = np.quantile(record_counts, 0.5, weights=record_counts, method="inverted_cdf")
    return np.asarray(days[record_counts >= _MIN_DAY_RECORD_SHARE * median_count], np.int64)


def split_days(days: np.ndarray, test_from: int | None = None, paper: bool = False) -> np.ndarray:
    """Assign each day to training, validation or test: by default about 70/10/20, in chronological order.

    Args:
        days: Sorted numbers of the days that have data, shape (n,).
        test_from: Day number of the first test day. By default the last 20% of the days are test days.
        paper: Use the calibration paper's split, which tests on Fridays and Sundays.

    Returns:
        `TRAIN`, `VALID` or `TEST` for each day. The paper's split, and any split with a single day before the test
        period, has no validation days.
    """
    if len(days) < 2:
        raise InputError(
            "The records cover a single day. Scoring and training need at least 2 days; 7 or more are recommended."
        )
    if paper:
        splits = np.where(np.isin(to_weekday(days), [_FRIDAY, _SUNDAY]), TEST, TRAIN)
        if len(set(splits)) < 2:
            raise InputError(
                "--paper needs a Friday or Sunday for testing and at least one other weekday for training."
            )
        return splits
    if test_from is None:
        pre_test_count = len(days) - max(1, round(_TEST_SHARE * len(days)))
    else:
        pre_test_count = int((days < test_from).sum())
    if not 0 < pre_test_count < len(days):
        first_date, last_date = days[[0, -1]].astype("M8[D]")
        raise InputError(
            f"--test-from must lie after the first day of data, {first_date}, and no later than {last_date}; "
            f"got {np.datetime64(test_from or 0, 'D')}."
        )
    validation_count = max(1, round(pre_test_count / _DAYS_PER_VALIDATION_DAY))
    validation_count = min(validation_count, pre_test_count - 1)
    return np.repeat(
        [TRAIN, VALID, TEST], [pre_test_count - validation_count, validation_count, len(days) - pre_test_count]
    )
