"""When each user is counted, and the correction of the hours in which an incident hides their records.

A resident or commuter whom an incident hides is *imputed*: in those hours, their draws come from their own diary on the
nearest complete days of the same type, the *donor days*. Other users cannot be imputed. If a share of the users is
missing, those of them who were delivered are scaled up instead.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from trajcal.base.clock import HOUR_US
from trajcal.base.tracks import Tracks
from trajcal.incidents.schedule import MISSING_USERS, OUTAGE
from trajcal.mobility.codes import OUTSIDE_GAP
from trajcal.people.period import NO_INDEX, StudyPeriod

_MIN_GAP_AT_HOME = 12 * HOUR_US


def mask_covered_intervals(spans: Tracks, users: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return [user, interval]: whether one of the user's spans contains the interval.

    Args:
        spans: Rows with `user`, `time` and `end`, in UTC microseconds.
        users: [user], ascending user numbers. The spans of other users are ignored.
        start: [interval], ascending starts.
        end: [interval], ascending exclusive ends.
    """
    if not len(spans):
        return np.zeros((len(users), len(start)), bool)
    first, stop = start.searchsorted(spans["time"]), end.searchsorted(spans["end"], "right")
    is_used = (first < stop) & np.isin(spans["user"], users)
    row = users.searchsorted(spans["user"][is_used])
    changes = np.zeros((len(users), len(start) + 1), np.int8)
    np.add.at(changes, (row, first[is_used]), 1)
    np.add.at(changes, (row, stop[is_used]), -1)
    return changes.cumsum(axis=1, dtype=np.int8)[:, :-1] > 0


def find_affected_users(records: Tracks, period: StudyPeriod) -> Tracks:
    """List the users whose records each incident may hide.

    For missing users, these are the users without a record in the incident. For an outage, they are those who use its
    sites at the same time of a donor day, because silence on the day itself does not show where a user was.

    Args:
        records: Records with `user`, `time` and `site`.
        period: Days that the counts cover, with their incidents.

    Returns:
        Rows of `user` and `incident`, an index into `period.incidents`.
    """
    incidents = period.incidents
    is_affected = np.zeros((len(records.users), len(incidents)), bool)
    for incident in np.flatnonzero(np.isin(incidents.kind, (MISSING_USERS, OUTAGE))).tolist():
        if incidents.kind[incident] == MISSING_USERS:
            is_inside = (incidents.start[incident] <= records["time"]) & (records["time"] < incidents.end[incident])
            is_affected[:, incident] = records.sum_by_user(is_inside) == 0
        else:
            hours = period.get_incident_hours(incident)
            shifts = period.donor_shifts[period.day_of_hour[hours]]
            donor_hours = period.get_hour_index((period.hours[hours, None] + shifts)[shifts != 0])
            rows = np.flatnonzero(np.isin(records["site"], incidents.get_sites(incident)))
            rows = rows[np.isin(period.get_hour_index(records["time"][rows]), donor_hours[donor_hours != NO_INDEX])]
            is_affected[records.user_index[rows], incident] = True
    row, incident_index = np.nonzero(is_affected)
    return Tracks({"user": records.users[row], "incident": incident_index.astype(np.int32)})


@dataclass(frozen=True)
class Presence:
    """The hours in which the users of one shard are counted."""

    period: StudyPeriod
    users: np.ndarray  # [user], ascending user numbers
    multiplier: np.ndarray  # [user, hour], factor on the user's weight; 0 while they are not in the sample
    is_imputed: np.ndarray  # [user, hour]
    gaps: Tracks  # the diaries' table `gaps`

    @classmethod
    def from_days(
        cls,
        period: StudyPeriod,
        users: np.ndarray,
        present: np.ndarray,
        epoch: np.ndarray,
        is_regular: np.ndarray,
        gaps: Tracks,
        affected: Tracks,
    ) -> Self:
        """Restrict the days of presence to each id's epoch, and correct them for incidents.

        Args:
            period: Days that the counts cover, with their incidents.
            users: [user], ascending user numbers.
            present: [user, day], whether the user is in the sample, inside or outside the covered area.
            epoch: [user], the id's epoch, as in `period.epoch_of_hour`.
            is_regular: [user], True for residents and commuters, whose other days are representative.
            gaps: The diaries' gaps of these users.
            affected: Output of `find_affected_users`.
        """
        is_in_epoch = (epoch[:, None] == period.epoch_of_hour) & ~period.is_missing
        multiplier = (present[:, period.day_of_hour] & is_in_epoch).astype(np.float32)
        is_imputed = np.zeros(multiplier.shape, bool)
        has_donors = period.donor_shifts[period.day_of_hour, 0] != 0
        for incident in np.flatnonzero(np.isin(period.incidents.kind, (MISSING_USERS, OUTAGE))).tolist():
            hours = period.get_incident_hours(incident)
            is_affected = np.isin(users, affected["user"][affected["incident"] == incident])[:, None]
            is_imputable = is_regular[:, None] & has_donors[hours] & is_in_epoch[:, hours]
            is_imputed[:, hours] |= is_affected & is_imputable
            if period.incidents.kind[incident] == MISSING_USERS and len(hours):
                delivered_share = 1 - period.incidents.lost_share[incident]
                multiplier[:, hours] *= np.where(is_imputable, 1, ~is_affected / max(delivered_share, 0.2))
        multiplier[is_imputed] = 1
        return cls(period, users, multiplier, is_imputed, gaps)

    @cached_property
    def outside_gaps(self) -> Tracks:
        return self.gaps.take(self.gaps["kind"] == OUTSIDE_GAP)

    @cached_property
    def long_gaps(self) -> Tracks:
        """The gaps inside the area that are too long for the adjacent stays to indicate a position."""
        is_long = self.gaps["end"] - self.gaps["time"] >= _MIN_GAP_AT_HOME
        return self.gaps.take(is_long & (self.gaps["kind"] != OUTSIDE_GAP))

    @cached_property
    def day_share(self) -> np.ndarray:
        """[user, day]: the mean multiplier over the day's counted hours; 0 for a day spent outside the area."""
        period = self.period
        hour_counts = np.maximum(np.add.reduceat(~period.is_missing, period.first_hour_of_day, dtype=np.int64), 1)
        share = np.add.reduceat(self.multiplier, period.first_hour_of_day, axis=1, dtype=np.float64) / hour_counts
        start = period.hours[period.first_hour_of_day]
        end = period.hours[np.append(period.first_hour_of_day[1:], 0) - 1] + HOUR_US
        return np.where(mask_covered_intervals(self.outside_gaps, self.users, start, end), 0, share)

    @cached_property
    def mean_day_share(self) -> np.ndarray:
        """[user]: the share of the complete days on which the user is in the area."""
        return self.day_share[:, self.period.select_mean_days()].mean(axis=1)

    def compute_observable_hours(self) -> np.ndarray:
        """Return [user, hour]: whether the user is in the sample and in the area at the middle of the hour."""
        middles = self.period.hours + HOUR_US // 2
        return (self.multiplier > 0) & ~mask_covered_intervals(self.outside_gaps, self.users, middles, middles + 1)
