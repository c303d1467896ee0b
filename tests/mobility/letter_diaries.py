"""Diaries of tracks written as letters, on the road of `tests.cleaning.networks`."""

import numpy as np

from tests.cleaning.networks import clean_letter_tracks
from tests.support import MONDAY_US
from trajcal.base.clock import MINUTE_US
from trajcal.incidents.schedule import IncidentSchedule
from trajcal.mobility.departures import BINS_PER_DAY, TRIP_TYPE_COUNT
from trajcal.mobility.diaries import DiaryModel, build_diaries, fit_diary_model
from trajcal.mobility.machines import CityActivity
from trajcal.mobility.observation import ObservationPeriod
from trajcal.mobility.returns import DEFAULT_HOME_PROFILE
from trajcal.mobility.silences import PresenceModel

UNIFORM_MODEL = DiaryModel(
    np.full((TRIP_TYPE_COUNT, BINS_PER_DAY), 1 / BINS_PER_DAY),
    CityActivity(night_share=0.05, clockwork_share=0.0),
    PresenceModel(np.ones(24), activity_rate=0.2, extents_m=None),
    DEFAULT_HOME_PROFILE,
    commuter_share=0.001,
)
WORKDAY = "C" * 8 + "W" * 9 + "C" * 7
NIGHT_SHIFT = "W" * 6 + "C" * 16 + "W" * 2


def make_period(cleaned, timezone="UTC", incidents=None):
    """Return the period from the first to the last record."""
    schedule = IncidentSchedule() if incidents is None else incidents
    return ObservationPeriod(cleaned["time"].min(), cleaned["time"].max(), timezone, schedule)


def build_letter_diaries(*letters, minutes=60, model=UNIFORM_MODEL, incidents=None, **settings):
    cleaned = clean_letter_tracks(*letters, minutes=minutes, **settings)
    return build_diaries(cleaned, model, make_period(cleaned, incidents=incidents))


def build_hourly_diaries(letters, **options):
    """Build one user's diary from one letter per hour, where "." is an hour without a record."""
    hours = np.flatnonzero(np.array(list(letters)) != ".")
    return build_letter_diaries(letters.replace(".", ""), minutes=60 * hours, **options)


def fit_and_build_diaries(cleaned, timezone="UTC", incidents=None):
    period = make_period(cleaned, timezone, incidents)
    return build_diaries(cleaned, fit_diary_model(cleaned, period), period)


def to_minutes(times):
    return ((times - MONDAY_US) / MINUTE_US).tolist()
