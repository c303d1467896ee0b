"""Sample files for the import tests."""

import numpy as np
import pandas as pd

TOWERS_CSV = "tower_id,lon,lat\nA,120.1,30.1\nB,120.2,30.2\n"
RECORDS_CSV = (
    "user_id,timestamp,tower_id\n007,2019-01-14 08:30:00,A\nNA,2019-01-14 09:00:00,B\n007,2019-01-15 18:05:00,B\n"
)
EXPECTED_ROWS = [
    ("007", "2019-01-14 08:30:00+08:00", "A"),
    ("007", "2019-01-15 18:05:00+08:00", "B"),
    ("NA", "2019-01-14 09:00:00+08:00", "B"),
]


def make_records(first_date="2019-01-14", day_count=2, users=range(6), seed=0):
    """Return 150 records per day, from 06:00 to midnight, of users with IMSI-like ids."""
    rng = np.random.default_rng(seed)
    record_count = 150 * day_count
    time_of_day_s = rng.choice(np.arange(6 * 3_600, 86_400), record_count, replace=False)
    seconds = np.repeat(np.arange(day_count), 150) * 86_400 + time_of_day_s
    return pd.DataFrame(
        {
            "user_id": [f"4600012345{user:05d}" for user in rng.choice(users, record_count)],
            "timestamp": pd.Timestamp(first_date) + pd.to_timedelta(np.sort(seconds), unit="s"),
            "tower_id": rng.choice(["A", "B"], record_count),
        }
    )
