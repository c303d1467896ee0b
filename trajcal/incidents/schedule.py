"""The incidents of a study as flat arrays, with the queries that later steps need."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np

from trajcal.base.clock import DAY_US, HOUR_US, to_wall_time

NO_DELIVERY = "no_delivery"
PARTIAL_DELIVERY = "partial_delivery"
MISSING_USERS = "missing_users"
OUTAGE = "outage"
UNKNOWN_TOWERS = "unknown_towers"
INCIDENT_KINDS = (NO_DELIVERY, PARTIAL_DELIVERY, MISSING_USERS, OUTAGE, UNKNOWN_TOWERS)
CITYWIDE_KINDS = (NO_DELIVERY, PARTIAL_DELIVERY, MISSING_USERS)
TRANSIENT_KINDS = (*CITYWIDE_KINDS, OUTAGE)
MAJOR_CITY_SHARE = 0.03  # an outage that loses this share of the city's records distorts citywide figures


@dataclass(frozen=True, eq=False)
class Incident:
    """One incident. `IncidentSchedule` defines the fields."""

    start: int
    end: int
    kind: str
    lost_share: float
    city_share: float
    towers: np.ndarray = field(default_factory=partial(np.empty, 0, np.int32))

    @property
    def sort_key(self) -> tuple[int, int, str]:
        return self.start, self.end, self.kind


@dataclass(frozen=True, eq=False)
class IncidentSchedule:
    """Incidents sorted by start. They may overlap. The default instance has no incident and stable ids.

    Kinds, and what `lost_share` is a share of:
        `no_delivery`: Nothing, or next to nothing, was delivered for any tower. The share is 1.
        `partial_delivery`: All users lack this share of their records.
        `missing_users`: This share of the users has no record in the span. The other users are complete.
        `outage`: The listed towers lack this share of their records. The other towers are complete.
        `unknown_towers`: This share of all records was rejected, because the tower table lacks their towers. It can
            span the whole study, so it is no reason to discard time. The listed towers are the known ones that border
            the missing area.

    Attributes:
        start: First instant of each incident in UTC microseconds, shape (n,).
        end: Exclusive end of each incident in UTC microseconds, shape (n,).
        kind: One of `INCIDENT_KINDS` for each incident, shape (n,).
        lost_share: From 0 to 1, shape (n,).
        tower_incident: Incident index of each affected tower, shape (m,). Citywide kinds list no towers.
        tower: Row of each affected tower in the tower table, shape (m,).
        site: Site of each affected tower, shape (m,).
        id_period_days: Days after which all user ids change: 1 or 7, or 0 if ids are stable.
        id_phase_us: Ids change at the local wall times that equal this value modulo the period.
        outage_city_share: For each outage, the share of the whole city's records that it loses, shape (n,). Other
            kinds repeat `lost_share`. None stands for `lost_share`.
    """

    start: np.ndarray = field(default_factory=partial(np.empty, 0, np.int64))
    end: np.ndarray = field(default_factory=partial(np.empty, 0, np.int64))
    kind: np.ndarray = field(default_factory=partial(np.empty, 0, str))
    lost_share: np.ndarray = field(default_factory=partial(np.empty, 0, np.float64))
    tower_incident: np.ndarray = field(default_factory=partial(np.empty, 0, np.int32))
    tower: np.ndarray = field(default_factory=partial(np.empty, 0, np.int32))
    site: np.ndarray = field(default_factory=partial(np.empty, 0, np.int32))
    id_period_days: int = 0
    id_phase_us: int = 0
    outage_city_share: np.ndarray | None = None

    @classmethod
    def from_incidents(
        cls, incidents: Iterable[Incident], tower_sites: np.ndarray, id_period_days: int = 0, id_phase_us: int = 0
    ) -> Self:
        """Create a schedule. Shares are rounded to three decimals.

        Args:
            incidents: Incidents in any order.
            tower_sites: Site of each row of the tower table.
            id_period_days: Period of the ids' rotation, or 0.
            id_phase_us: Phase of the ids' rotation.
        """
        ordered = sorted(incidents, key=lambda incident: incident.sort_key)
        towers = np.concatenate([np.empty(0, np.int32), *(incident.towers for incident in ordered)]).astype(np.int32)
        return cls(
            start=np.array([incident.start for incident in ordered], np.int64),
            end=np.array([incident.end for incident in ordered], np.int64),
            kind=np.array([incident.kind for incident in ordered], str),
            lost_share=np.array([incident.lost_share for incident in ordered], np.float64).round(3),
            tower_incident=np.arange(len(ordered), dtype=np.int32).repeat(
                [len(incident.towers) for incident in ordered]
            ),
            tower=towers,
            site=tower_sites[towers],
            id_period_days=id_period_days,
            id_phase_us=id_phase_us,
            outage_city_share=np.array([incident.city_share for incident in ordered], np.float64).round(3),
        )

    def __len__(self) -> int:
        return len(self.start)

    def __iter__(self) -> Iterator[Incident]:
        columns = (self.start, self.end, self.kind, self.lost_share, self.city_share)
        for index, (start, end, kind, lost_share, city_share) in enumerate(
            zip(*map(np.ndarray.tolist, columns), strict=True)
        ):
            yield Incident(start, end, kind, lost_share, city_share, self.get_towers(index))

    @property
    def city_share(self) -> np.ndarray:
        """The share of the whole city's records that each incident loses while it lasts, shape (n,)."""
        return self.lost_share if self.outage_city_share is None else self.outage_city_share

    def get_towers(self, incident: int) -> np.ndarray:
        """Return the rows in the tower table of an incident's towers.

        Args:
            incident: Index of the incident.
        """
        return self.tower[self.tower_incident == incident]

    def get_sites(self, incident: int | np.integer) -> np.ndarray:
        """Return the sorted, distinct sites of an incident's towers.

        Args:
            incident: Index of the incident.
        """
        return np.unique(self.site[self.tower_incident == incident])

    def select_kinds(self, *kinds: str) -> Self:
        """Return the schedule of the incidents of some kinds.

        Args:
            *kinds: Members of `INCIDENT_KINDS`.
        """
        return self.select_incidents(np.isin(self.kind, kinds))

    def select_incidents(self, is_selected: np.ndarray) -> Self:
        """Return the schedule of a subset of the incidents.

        Args:
            is_selected: Boolean mask, shape (n,).
        """
        is_tower_selected = is_selected[self.tower_incident]
        return replace(
            self,
            start=self.start[is_selected],
            end=self.end[is_selected],
            kind=self.kind[is_selected],
            lost_share=self.lost_share[is_selected],
            tower_incident=(np.cumsum(is_selected, dtype=np.int32) - 1)[self.tower_incident[is_tower_selected]],
            tower=self.tower[is_tower_selected],
            site=self.site[is_tower_selected],
            outage_city_share=self.city_share[is_selected],
        )

    def select_major(self) -> Self:
        """Return the incidents that distort citywide figures: the citywide kinds, and outages of a large area.

        A large network nearly always has some tower out of service, so small outages are no reason to discard time.
        """
        is_major_outage = (self.kind == OUTAGE) & (self.city_share >= MAJOR_CITY_SHARE)
        return self.select_incidents(np.isin(self.kind, CITYWIDE_KINDS) | is_major_outage)

    def merge_spans(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and ends of the union of all incidents, as sorted, disjoint spans."""
        if not len(self):
            return self.start, self.end
        running_end = np.maximum.accumulate(self.end)
        is_first = np.append(True, self.start[1:] > running_end[:-1])
        return self.start[is_first], running_end[np.append(is_first[1:], True)]

    def count_hours(self) -> float:
        """Return the duration of the union of all incidents in hours, rounded to two decimals."""
        start, end = self.merge_spans()
        return round(float((end - start).sum() / HOUR_US), 2)

    def compute_overlap_us(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Return the microseconds of each interval that lie in any incident, regardless of its kind and towers.

        Args:
            start: Starts of the intervals in UTC microseconds, of any shape.
            end: Exclusive ends of the intervals, of the same shape.
        """
        span_start, span_end = self.merge_spans()
        if not len(span_start):
            return np.zeros(np.shape(start), np.int64)
        elapsed = np.append(0, np.cumsum(span_end - span_start))

        def accumulate_until(time: np.ndarray) -> np.ndarray:
            started_count = span_start.searchsorted(time, "right")
            remaining = np.where(started_count > 0, np.maximum(span_end[started_count - 1] - time, 0), 0)
            return elapsed[started_count] - remaining

        return accumulate_until(end) - accumulate_until(start)

    def mark_instants(self, time: np.ndarray) -> np.ndarray:
        """Return a mask of the instants that lie in any incident.

        Args:
            time: Instants in UTC microseconds, of any shape.
        """
        return np.column_stack(self.merge_spans()).ravel().searchsorted(time, "right") % 2 == 1

    def compute_id_epochs(self, time: np.ndarray, timezone: str) -> np.ndarray:
        """Number the periods in which ids are constant. All instants have the number 0 if ids are stable.

        Args:
            time: Instants in UTC microseconds, shape (k,).
            timezone: The study's time zone.
        """
        if not self.id_period_days:
            return np.zeros(len(time), np.int64)
        return (to_wall_time(time, timezone) - self.id_phase_us) // (self.id_period_days * DAY_US)
