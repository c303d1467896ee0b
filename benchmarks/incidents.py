"""Detection of incidents on synthetic feeds.

Each seeded feed has its own size, length, first weekday, kind of records and noise, and a holiday and a quiet night
that are not incidents. It is tested as it is, and with one fault of each kind, of random size and time.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from benchmarks.harness import BenchmarkContext, Tables
from trajcal.base.clock import DAY_US, HOUR_US, to_wall_time
from trajcal.base.days import to_weekday
from trajcal.base.tracks import Tracks
from trajcal.incidents.counts import FeedGrid, count_city, count_tower_load
from trajcal.incidents.detection import detect_incidents
from trajcal.incidents.outages import TowerLayout
from trajcal.incidents.schedule import (
    MISSING_USERS,
    NO_DELIVERY,
    OUTAGE,
    PARTIAL_DELIVERY,
    TRANSIENT_KINDS,
    IncidentSchedule,
)

MONDAY = 19_786  # 2024-03-04
GRID_SIDE = 12  # towers, 1 km apart
TOWER_POSITIONS = 1_000.0 * np.column_stack(np.divmod(np.arange(GRID_SIDE**2), GRID_SIDE))
# Relative rate of calls in each hour of a working day and of a day off.
_HOURLY_RATES = np.array(
    [
        [5, 3, 2, 2, 2, 3, 7, 14, 20, 19, 18, 19, 20, 18, 18, 19, 20, 23, 22, 20, 18, 16, 13, 9],
        [6, 4, 3, 2, 2, 2, 3, 5, 8, 12, 14, 15, 15, 14, 14, 14, 15, 16, 16, 16, 15, 14, 12, 8],
    ]
)
# The ranges of a fault's lost share (for an outage, its share of the towers) and of its duration in hours.
_FAULT_RANGES = {
    NO_DELIVERY: ((1, 1), (1, 30)),
    PARTIAL_DELIVERY: ((0.6, 0.9), (4, 24)),
    MISSING_USERS: ((0.2, 0.7), (12, 36)),
    OUTAGE: ((0.05, 0.4), (4, 24)),
}


class Fault(NamedTuple):
    """A loss of records between two hours from the feed's first midnight."""

    kind: str
    start_hour: float
    end_hour: float
    share: float = 1.0
    center: int = GRID_SIDE * (GRID_SIDE + 1) // 2  # the tower in the middle of an outage

    def mark_towers(self) -> np.ndarray:
        """Return the mask of the towers of an outage."""
        distance = np.hypot(*(TOWER_POSITIONS - TOWER_POSITIONS[self.center]).T)
        return distance <= np.quantile(distance, self.share)


@dataclass(frozen=True)
class SyntheticFeed:
    """Records in UTC, with `user`, `time` and `tower`, and the first instant of their first day."""

    tracks: Tracks
    start_us: int
    day_count: int

    @classmethod
    def simulate_records(
        cls,
        seed: int,
        user_count: int = 600,
        day_count: int = 7,
        first_day: int = MONDAY,
        daily_calls: float = 16,
        has_heartbeat: bool = False,
    ) -> Self:
        """Simulate people who work in the centre on working days. A sixth of them are in the city only then.

        One weekday is a holiday, a fifth quieter than a weekend, and one night has 40% of its usual calls. Rates differ
        by user, by user and day, and by day, and calls come in bursts.

        Args:
            seed: Seed of the random generator.
            user_count: Number of users.
            day_count: Number of days.
            first_day: Day number of the first day.
            daily_calls: Mean records of a user on a working day, without heartbeats.
            has_heartbeat: Whether each phone also reports every two hours.
        """
        rng = np.random.default_rng(seed)
        is_day_off = to_weekday(first_day + np.arange(day_count)) >= 5
        holiday = rng.choice(np.flatnonzero(~is_day_off))
        is_day_off[holiday] = True
        rates = _HOURLY_RATES[is_day_off.astype(int)] * rng.lognormal(0, 0.05, (day_count, 1))
        rates[holiday] *= 0.8
        rates[rng.integers(day_count), :6] *= 0.4
        user_rates = rng.lognormal(-0.3, 0.7, (user_count, 1, 1)) * rng.lognormal(0, 0.3, (user_count, day_count, 1))
        bursts = rng.poisson(user_rates * rates * daily_calls / 1.5 / _HOURLY_RATES[0].sum())
        counts = bursts + rng.poisson(0.5 * bursts)
        counts += has_heartbeat & ((np.arange(24) + rng.integers(2, size=(user_count, 1, 1))) % 2 == 0)
        arrival = rng.normal(8.5, 1, (user_count, day_count, 1))
        is_at_work = ~is_day_off[:, None] & (np.arange(24) >= arrival) & (np.arange(24) < arrival + 9)
        counts[::6] *= is_at_work[::6]
        home = rng.integers(GRID_SIDE, size=(2, user_count, 1, 1))
        work = rng.normal(GRID_SIDE / 2, GRID_SIDE / 6, (2, user_count, 1, 1)).astype(int)
        user, hour = np.divmod(np.arange(counts.size).repeat(counts.ravel()), 24 * day_count)
        position = np.where(is_at_work, work, home).reshape(2, -1).repeat(counts.ravel(), axis=1)
        row, column = (position + rng.normal(0, 0.5, position.shape).round().astype(int)).clip(0, GRID_SIDE - 1)
        time = first_day * DAY_US + hour * HOUR_US + rng.integers(HOUR_US, size=len(hour))
        tracks = Tracks({"user": user, "time": time, "tower": row * GRID_SIDE + column})
        return cls(tracks.take(np.lexsort((time, user))), first_day * DAY_US, day_count)

    def to_hours(self, time: np.ndarray) -> np.ndarray:
        """Convert instants to hours from the first midnight.

        Args:
            time: Instants in UTC microseconds.
        """
        return (time - self.start_us) / HOUR_US

    def apply_fault(self, fault: Fault) -> Self:
        """Return the feed without the records that a fault loses.

        Args:
            fault: The fault.
        """
        rng = np.random.default_rng(0)
        hours = self.to_hours(self.tracks["time"])
        is_lost = (hours >= fault.start_hour) & (hours < fault.end_hour)
        if fault.kind == OUTAGE:
            is_lost &= fault.mark_towers()[self.tracks["tower"]]
        elif fault.kind == MISSING_USERS:
            is_lost &= (rng.random(len(self.tracks.users)) < fault.share)[self.tracks.user_index]
        else:
            is_lost &= rng.random(len(self.tracks)) < fault.share
        return replace(self, tracks=self.tracks.take(~is_lost))

    def detect_incidents(self, timezone: str = "UTC") -> IncidentSchedule:
        """Run the detection.

        Args:
            timezone: The study's time zone.
        """
        tower_count = len(TOWER_POSITIONS)
        grid = FeedGrid(np.unique(to_wall_time(self.tracks["time"], timezone) // DAY_US), tower_count, timezone)
        load = np.zeros((len(grid.days), 24, tower_count), np.float32)
        np.add.at(load.ravel(), *count_tower_load(grid, self.tracks))
        layout = TowerLayout(
            np.arange(tower_count), TOWER_POSITIONS, np.zeros(tower_count), np.full(tower_count, 2**62)
        )
        return detect_incidents(grid, count_city(grid, self.tracks, self.tracks.take(slice(0))), load, layout)


def measure_feed(seed: int, max_users: int = 3_000) -> list[dict[str, object]]:
    """Return one row for a random feed without a fault, and one for each kind of fault in it.

    Args:
        seed: Seed of the feed and its faults.
        max_users: Upper limit of the number of users, whose lower limit is 300.
    """
    rng = np.random.default_rng([seed, 1])
    user_count = round(300 * (max_users / 300) ** rng.random())
    day_count, first_day = int(rng.integers(7, 15)), MONDAY + int(rng.integers(7))
    feed = SyntheticFeed.simulate_records(
        seed, user_count, day_count, first_day, rng.uniform(8, 30), rng.random() < 0.5
    )
    rows: list[dict[str, object]] = [{"kind": "none", "false": len(feed.detect_incidents()) > 0}]
    for kind in TRANSIENT_KINDS:
        share_range, duration_range = _FAULT_RANGES[kind]
        start_hour = float(24 * rng.integers(day_count) + rng.choice([0, rng.uniform(6, 20)]))
        duration = 24 if start_hour % 24 == 0 else rng.uniform(*duration_range)
        end_hour = min(start_hour + duration, 24 * day_count)
        fault = Fault(kind, start_hour, end_hour, rng.uniform(*share_range), int(rng.integers(len(TOWER_POSITIONS))))
        rows.append({"kind": kind, **_score_detection(feed.apply_fault(fault), fault)})
    return [row | {"seed": seed, "users": user_count} for row in rows]


def _score_detection(feed: SyntheticFeed, fault: Fault) -> dict[str, object]:
    schedule = feed.detect_incidents()
    start, end = feed.to_hours(schedule.start), feed.to_hours(schedule.end)
    overlap = (np.minimum(end, fault.end_hour) - np.maximum(start, fault.start_hour)).clip(0)
    if not (overlap > 0).any():
        is_outside = fault.kind == NO_DELIVERY and (
            fault.end_hour - fault.start_hour == 24 and fault.start_hour in (0, 24 * feed.day_count - 24)
        )  # the study is simply one day shorter
        return {"false": len(schedule) > 0} | ({} if is_outside else {"found": False})
    best = overlap.argmax()
    return {
        "false": bool((overlap == 0).any()),
        "found": True,
        "right_kind": schedule.kind[best] == fault.kind,
        "edge_error_h": (abs(start[best] - fault.start_hour) + abs(end[best] - fault.end_hour)) / 2,
        "share_error": abs(schedule.lost_share[best] - (1 if fault.kind == OUTAGE else fault.share)),
    }


def summarize_results(rows: list[dict[str, object]]) -> pd.DataFrame:
    """Return the rates and the median errors by kind of fault.

    Args:
        rows: Results of `measure_feed`.
    """
    means = dict.fromkeys(("false", "found", "right_kind"), "mean")
    medians = dict.fromkeys(("edge_error_h", "share_error"), "median")
    results = pd.DataFrame(rows).set_index("kind").astype(float)
    return results.groupby("kind", sort=False).agg(means | medians)


def benchmark_incident_detection(context: BenchmarkContext) -> Tables:
    """Measure 100 feeds, whose seeds differ from those on which the thresholds were chosen."""
    rows = [row for seed in range(1_000, 1_100) for row in measure_feed(seed)]
    yield summarize_results(rows).round(3).reset_index()
