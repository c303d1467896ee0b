"""The days and hours that a study's counts cover, and how complete each of them is."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from trajcal.base.clock import DAY_US, HOUR_US, MINUTE_US, to_utc, to_wall_time
from trajcal.base.days import drop_sparse_days, to_weekday
from trajcal.base.tracks import Tracks
from trajcal.incidents.schedule import (
    INCIDENT_KINDS,
    MISSING_USERS,
    NO_DELIVERY,
    OUTAGE,
    PARTIAL_DELIVERY,
    TRANSIENT_KINDS,
    IncidentSchedule,
)

NO_INDEX = -1
MAX_GAP_DAYS = 3
DONOR_COUNT = 4
# Limits on the share of the city's records that an hour or a day lacks.
_MAX_CORRECTED_SHARE = 0.8
_MAX_UNDELIVERED_SHARE = 0.25
_MAX_IMPUTED_OUTAGE_SHARE = 0.25  # about twice this share of the users is imputed: the counts would be of other days
_MAX_UNIMPUTED_OUTAGE_SHARE = 0.05
_MAX_COMPLETE_DAY_SHARE = 0.01
_SATURDAY = 5
_QUARTER_HOUR = 15 * MINUTE_US


@dataclass(frozen=True)
class StudyPeriod:
    """Local days with records, as day numbers since 1970. Counts on other days are missing, not zero."""

    days: np.ndarray
    timezone: str
    incidents: IncidentSchedule = field(default_factory=IncidentSchedule)

    @classmethod
    def from_record_counts(
        cls, days: np.ndarray, record_counts: np.ndarray, timezone: str, incidents: IncidentSchedule
    ) -> Self:
        """Create the period of the days that have enough records to be counted. It may have no day.

        Args:
            days: [day], ascending local day numbers.
            record_counts: [day], number of records.
            timezone: IANA name of the study's time zone.
            incidents: The study's incidents.
        """
        period = cls(drop_sparse_days(days, record_counts), timezone, incidents)
        return replace(period, days=period.days[np.unique(period.day_of_hour[~period.is_missing])])

    @cached_property
    def hours(self) -> np.ndarray:
        """The start of each local hour, in UTC microseconds. A day with a daylight saving transition has 23 or 25."""
        midnights = to_utc(self.days * DAY_US, self.timezone)[0]
        quarters = (
            np.unique(midnights[:, None] // _QUARTER_HOUR + np.arange(26 * HOUR_US // _QUARTER_HOUR)) * _QUARTER_HOUR
        )
        local_times = to_wall_time(quarters, self.timezone)
        return quarters[(local_times % HOUR_US == 0) & np.isin(local_times // DAY_US, self.days)]

    @cached_property
    def clock_hour(self) -> np.ndarray:
        """The local hour of the day, 0 to 23, of each of `hours`."""
        return to_wall_time(self.hours, self.timezone) % DAY_US // HOUR_US

    @cached_property
    def day_of_hour(self) -> np.ndarray:
        return self.days.searchsorted(to_wall_time(self.hours, self.timezone) // DAY_US)

    @property
    def is_weekday(self) -> np.ndarray:
        """Whether each day is one of Monday to Friday."""
        return to_weekday(self.days) < _SATURDAY

    @cached_property
    def first_hour_of_day(self) -> np.ndarray:
        return self.day_of_hour.searchsorted(np.arange(len(self.days)))

    @cached_property
    def epoch_of_hour(self) -> np.ndarray:
        """The period of constant ids that each hour lies in, counted from 0."""
        return self.get_epochs(self.hours + HOUR_US // 2)

    def get_epochs(self, time: np.ndarray) -> np.ndarray:
        """Return each instant's period of constant ids, counted from that of the first hour.

        Args:
            time: UTC times in microseconds.
        """
        epochs = self.incidents.compute_id_epochs(np.append(self.hours[0] + HOUR_US // 2, time), self.timezone)
        return epochs[1:] - epochs[0]

    def get_incident_hours(self, incident: int) -> np.ndarray:
        """Return the indices of the hours that an incident overlaps.

        Args:
            incident: Index into `incidents`.
        """
        start, end = self.incidents.start[incident], self.incidents.end[incident]
        return np.arange(self.hours.searchsorted(start - HOUR_US, "right"), self.hours.searchsorted(end))

    def compute_lost_shares(self, *kinds: str) -> np.ndarray:
        """Return [hour]: the share of the city's records that incidents of some kinds remove.

        Args:
            *kinds: Members of `INCIDENT_KINDS`.
        """
        delivered_share = np.ones(len(self.hours))
        for incident in np.flatnonzero(np.isin(self.incidents.kind, kinds)).tolist():
            hours = self.get_incident_hours(incident)
            start = np.maximum(self.hours[hours], self.incidents.start[incident])
            end = np.minimum(self.hours[hours] + HOUR_US, self.incidents.end[incident])
            delivered_share[hours] *= 1 - self.incidents.city_share[incident] * (end - start) / HOUR_US
        return 1 - delivered_share

    @cached_property
    def lost_share(self) -> np.ndarray:
        """[hour]: the share of records lost to all incidents. The counts of an hour above 0 are flagged."""
        return np.minimum(self.compute_lost_shares(*INCIDENT_KINDS), _MAX_CORRECTED_SHARE)

    @cached_property
    def thinned_share(self) -> np.ndarray:
        """[hour]: the share of records that every user lacks."""
        return self.compute_lost_shares(NO_DELIVERY, PARTIAL_DELIVERY)

    @cached_property
    def is_complete_day(self) -> np.ndarray:
        """[day]: whether the day lacks under 1% of its records. A large network always has some small outage."""
        lost_hours = np.bincount(self.day_of_hour, self.compute_lost_shares(*TRANSIENT_KINDS))
        return lost_hours < _MAX_COMPLETE_DAY_SHARE * np.bincount(self.day_of_hour)

    @cached_property
    def donor_shifts(self) -> np.ndarray:
        """[day, donor]: microseconds to the nearest complete days of the same type and id epoch; 0 without any.

        If there are fewer than `DONOR_COUNT` such days, they repeat.
        """
        shifts = np.zeros((len(self.days), DONOR_COUNT), np.int64)
        noon = to_utc(self.days * DAY_US + DAY_US // 2, self.timezone)[0]
        epoch, is_weekday = self.get_epochs(noon), self.is_weekday
        for day in np.unique(self.day_of_hour[self.compute_lost_shares(MISSING_USERS, OUTAGE) > 0]):
            is_donor = self.is_complete_day & (is_weekday == is_weekday[day]) & (epoch == epoch[day])
            is_donor[day] = False
            if is_donor.any():
                shifts[day] = np.resize(sorted(noon[is_donor] - noon[day], key=abs), DONOR_COUNT)
        return shifts

    @cached_property
    def is_missing(self) -> np.ndarray:
        """[hour]: whether too much is lost for a correction, so that the hour has no counts."""
        has_donors = self.donor_shifts[self.day_of_hour, 0] != 0
        max_outage_share = np.where(has_donors, _MAX_IMPUTED_OUTAGE_SHARE, _MAX_UNIMPUTED_OUTAGE_SHARE)
        return (
            (self.compute_lost_shares(NO_DELIVERY) >= _MAX_UNDELIVERED_SHARE)
            | (self.compute_lost_shares(*TRANSIENT_KINDS) >= _MAX_CORRECTED_SHARE)
            | (self.compute_lost_shares(OUTAGE) >= max_outage_share)
        )

    @cached_property
    def is_fully_counted_day(self) -> np.ndarray:
        """[day]: whether every hour has counts, which may be corrected."""
        return np.bincount(self.day_of_hour, self.is_missing) == 0

    def select_sum_days(self) -> np.ndarray:
        """Return [day]: the days that sums run over. These are the fully counted days, or all if there is none."""
        return self.is_fully_counted_day if self.is_fully_counted_day.any() else np.ones(len(self.days), bool)

    def select_mean_days(self, is_candidate: np.ndarray | None = None) -> np.ndarray:
        """Return [day]: the complete days among the candidates; failing that the fully counted ones, then all.

        Args:
            is_candidate: [day], by default all days.
        """
        is_candidate = np.ones(len(self.days), bool) if is_candidate is None else is_candidate
        selections = (
            is_candidate & self.is_fully_counted_day & self.is_complete_day,
            is_candidate & self.is_fully_counted_day,
        )
        return next((is_selected for is_selected in selections if is_selected.any()), is_candidate)

    def get_day_index(self, time: np.ndarray) -> np.ndarray:
        """Return each instant's index in `days`, or `NO_INDEX` outside the period and in a missing hour.

        Args:
            time: UTC times in microseconds.
        """
        return np.append(self.day_of_hour, NO_INDEX)[self.get_hour_index(time)]

    def get_hour_index(self, time: np.ndarray) -> np.ndarray:
        """Return each instant's index in `hours`, or `NO_INDEX` outside the period and in a missing hour.

        Args:
            time: UTC times in microseconds.
        """
        return self._hour_of_quarter.take(time // _QUARTER_HOUR - (self.hours[0] // _QUARTER_HOUR - 1), mode="clip")

    @cached_property
    def _hour_of_quarter(self) -> np.ndarray:
        """The hour index of each quarter hour, from the one before the period to the one after it."""
        quarters = np.arange(self.hours[0] - _QUARTER_HOUR, self.hours[-1] + HOUR_US + 1, _QUARTER_HOUR)
        hour_index = self.hours.searchsorted(quarters, side="right") - 1
        is_counted = (quarters - self.hours[hour_index] < HOUR_US) & (hour_index >= 0) & ~self.is_missing[hour_index]
        return np.where(is_counted, hour_index, NO_INDEX).astype(np.int32)

    def infer_presence(self, records: Tracks, has_home: np.ndarray) -> np.ndarray:
        """Infer on which days each user is in the sample.

        A user is absent throughout a gap of more than `MAX_GAP_DAYS` days without records. A visitor is also absent
        before their first and after their last record. Days outside the period do not count towards a gap.

        Args:
            records: Records with `user` and `time`.
            has_home: [user], False for a visitor.

        Returns:
            [user, day], booleans.
        """
        day_count = len(self.days)
        day = self.get_day_index(records["time"])
        observed = np.zeros((len(records.users), day_count), bool)
        observed[records.user_index[day != NO_INDEX], day[day != NO_INDEX]] = True
        previous_observed = np.maximum.accumulate(np.where(observed, np.arange(day_count), -1), axis=1)
        next_observed = np.minimum.accumulate(np.where(observed, np.arange(day_count), day_count)[:, ::-1], axis=1)[
            :, ::-1
        ]
        gap_days = next_observed - previous_observed - 1
        is_observed_before = previous_observed >= 0
        is_observed_after = next_observed < day_count
        may_be_present = np.where(
            has_home[:, None], is_observed_before | is_observed_after, is_observed_before & is_observed_after
        )
        return may_be_present & (gap_days <= MAX_GAP_DAYS)
