"""The time in which a study's users could be observed: its period, its incidents, and the lifetime of an id."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from trajcal.base.clock import DAY_US, HOUR_US, get_day_start, to_utc, to_wall_time
from trajcal.base.tracks import Tracks
from trajcal.incidents.schedule import MISSING_USERS, NO_DELIVERY, OUTAGE, PARTIAL_DELIVERY, IncidentSchedule

HOURS_PER_DAY = 24
_NIGHT_HOUR = 3  # a night is spent where the user is at this local hour
_MAX_MASKED_OUTAGE = 2 * DAY_US  # a longer outage would hide every absence, also far from its towers


@dataclass(frozen=True, eq=False)
class ObservationPeriod:
    """A study's period from `start` to `end`, in UTC microseconds, with its local time zone and its incidents."""

    start: int
    end: int
    timezone: str
    incidents: IncidentSchedule = field(default_factory=IncidentSchedule)

    @classmethod
    def from_days(cls, days: np.ndarray, timezone: str, incidents: IncidentSchedule) -> Self:
        """Create the period from the start of the first local day to the end of the last.

        Args:
            days: Numbers of the local days that have records.
            timezone: IANA name of the local time zone.
            incidents: Incidents of the period.
        """
        return cls(get_day_start(days.min(), timezone), get_day_start(days.max() + 1, timezone), timezone, incidents)

    @cached_property
    def _hour_starts(self) -> np.ndarray:
        return np.arange(self.start // HOUR_US, self.end // HOUR_US + 2) * HOUR_US

    @cached_property
    def _clock_hours(self) -> np.ndarray:
        return to_wall_time(self._hour_starts, self.timezone) % DAY_US // HOUR_US

    @cached_property
    def _delivered_shares(self) -> np.ndarray:
        """The share of each hour in which silence is evidence about a user, rather than about the feed."""
        incidents = self.incidents.select_major()
        is_short_outage = (incidents.kind == OUTAGE) & (incidents.end - incidents.start <= _MAX_MASKED_OUTAGE)
        masked = incidents.select_incidents(np.isin(incidents.kind, (NO_DELIVERY, MISSING_USERS)) | is_short_outage)
        shares = 1 - masked.compute_overlap_us(self._hour_starts, self._hour_starts + HOUR_US) / HOUR_US
        partial = incidents.select_kinds(PARTIAL_DELIVERY)
        for start, end, lost_share in zip(partial.start, partial.end, partial.lost_share, strict=True):
            shares[slice(*self._hour_starts.searchsorted([start - HOUR_US + 1, end]))] *= 1 - lost_share
        return shares

    @cached_property
    def _night_instants(self) -> np.ndarray:
        instants = self._hour_starts[self._clock_hours == _NIGHT_HOUR]
        return instants[self.incidents.select_kinds(NO_DELIVERY).compute_overlap_us(instants, instants + 1) == 0]

    def get_clock_hour(self, time: np.ndarray) -> np.ndarray:
        """Return the local hour of the day, 0 to 23, at the start of the UTC hour that contains each instant.

        Args:
            time: UTC times in microseconds, of any shape.
        """
        return self._clock_hours.take(time // HOUR_US - self.start // HOUR_US, mode="clip")

    def compute_exposure(self, start: np.ndarray, end: np.ndarray, hourly_weights: np.ndarray) -> np.ndarray:
        """Integrate a daily profile over the delivered time of each interval.

        Args:
            start, end: Bounds of the intervals in UTC microseconds, each of shape (n,).
            hourly_weights: Weight of each local hour of the day, shape (24,).

        Returns:
            Weighted hours, shape (n,).
        """
        weights = hourly_weights[self._clock_hours] * self._delivered_shares
        cumulative = np.cumsum(weights) - weights
        return np.interp(end, self._hour_starts, cumulative) - np.interp(start, self._hour_starts, cumulative)

    def count_nights(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Count the delivered nights in each interval, by the local times 03:00 that it contains.

        Args:
            start, end: Bounds of the intervals in UTC microseconds, each of shape (n,).
        """
        return self._night_instants.searchsorted(end) - self._night_instants.searchsorted(start)

    def compute_id_lifetimes(self, records: Tracks) -> tuple[np.ndarray, np.ndarray]:
        """Return, per user, the start and end of the time in which their id could occur.

        Args:
            records: Records with the columns user and time.
        """
        first, last = records["time"][records.offsets[:-1]], records["time"][records.offsets[1:] - 1]
        start, end = np.full(len(first), self.start), np.full(len(first), self.end)
        if period := self.incidents.id_period_days * DAY_US:
            epochs = (self.incidents.compute_id_epochs(time, self.timezone) for time in (first, last))
            epoch_start, epoch_end = (
                to_utc((epoch + offset) * period + self.incidents.id_phase_us, self.timezone)[0]
                for offset, epoch in enumerate(epochs)
            )
            start, end = np.maximum(start, epoch_start), np.minimum(end, epoch_end)
        return np.minimum(start, first), np.maximum(end, last)

    def find_undelivered_spans(self, start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and last undelivered instant of each silence. They are equal if everything was delivered.

        A `missing_users` incident counts for a silence that contains it, since only then does the user lack records.

        Args:
            start, end: Bounds of silences in UTC microseconds, each of shape (n,).
        """
        first, last = end.copy(), start.copy()
        incidents = self.incidents.select_kinds(NO_DELIVERY, MISSING_USERS)
        for incident_start, incident_end, kind in zip(incidents.start, incidents.end, incidents.kind, strict=True):
            overlap = np.minimum(end, incident_end) - np.maximum(start, incident_start)
            duration = incident_end - incident_start
            # The tolerance of an hour allows for incident bounds that are rounded to hours.
            min_overlap = max(duration - 2 * HOUR_US, duration // 2) if kind == MISSING_USERS else 1
            rows = overlap >= min_overlap
            first[rows] = np.minimum(first[rows], np.maximum(start[rows], incident_start))
            last[rows] = np.maximum(last[rows], np.minimum(end[rows], incident_end))
        return first, np.maximum(first, last)
