"""Disclosure control of traffic tables that derive from the study's own present population.

Forecasts are fitted and scored on exact counts, so they could reproduce them. On export, an observed count is replaced
by its released value, a forecast gets noise of the same size, and rows about too few users are dropped.
"""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from trajcal.base.clock import DAY_US, MINUTE_US
from trajcal.base.errors import InputError
from trajcal.people.settings import MIN_USERS
from trajcal.release.disclosure import apply_disclosure_control
from trajcal.release.settings import ExportSettings
from trajcal.study import Artifact, Study
from trajcal.study.secrets import get_secret_key
from trajcal.traffic.series import CountSeries
from trajcal.traffic.steps import COUNTS
from trajcal.traffic.steps.counts import read_count_series
from trajcal.traffic.volumes.daily_counts import compute_days_and_slots

_VOLUME_COLUMNS = (
    *("actual", "predicted", "low", "high", "last_week", "profile"),
    *("capacity", "predicted_peak", "high_peak", "actual_peak"),
)
_CLASS_TABLES = ("forecasts", "future")  # whose `actual` and `predicted` are classes
_FORECAST_NOISE_SD_USERS = 5.0  # as in the first version of an hourly population
_MIN_RELEASED_SHARE = 0.5  # of a block's counts at a time of day, for its forecasts at that time to be released


def has_exact_population(study: Study, artifact: Artifact[Any]) -> bool:
    """Return whether an artifact is, or derives from, exact counts of the study's own users.

    Args:
        study: Study that holds the artifact.
        artifact: Artifact of any step.
    """
    ancestors = map(study.load_artifact, study.collect_lineage([artifact.id]))
    return any(ancestor.kind == COUNTS.kind and ancestor.has_table("presence") for ancestor in ancestors)


class TrafficDisclosureControl:
    """Releases the rows of one traffic table.

    Args:
        study: Study that holds the noise key.
        table_name: Key of `EXPORTS`.
        artifact: Artifact to export from, for which `has_exact_population` holds.
        settings: The requested threshold, and the recipient.

    Raises:
        InputError: If `min_users` is above the default, which is the threshold of forecasts.
    """

    def __init__(self, study: Study, table_name: str, artifact: Artifact[Any], settings: ExportSettings) -> None:
        min_users = settings.min_users
        if min_users > MIN_USERS:
            raise InputError(f"Traffic tables of the study's own users need --min-users {MIN_USERS}, not {min_users}.")
        self.study = study
        self.recipient = settings.recipient
        self.table_name = table_name
        self.artifact = artifact
        self.counts = COUNTS.find_ancestor(artifact)
        self.timezone = self.counts.metadata["timezone"]
        self.cell_ids = pd.Index(self.counts.read_frame("cells", ["cell_id"])["cell_id"])
        self.secret = int.from_bytes(get_secret_key(study, "noise"))

    def release_frame(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the releasable rows of a frame, with noise.

        Args:
            frame: Exact rows. One without `cell_id`, such as the rule weights, describes the whole region.
        """
        if "cell_id" not in frame:
            return frame[frame["cases"] > MIN_USERS] if "cases" in frame else frame
        cell = self.cell_ids.get_indexer(frame["cell_id"].astype(str))
        time_column = next((name for name in ("time", "peak_time", "start") if name in frame), None)
        if time_column is None:
            return frame[self._is_slot_released.all(axis=0)[cell]]
        series = self._released_series
        time = pd.DatetimeIndex(frame[time_column]).as_unit("us").asi8
        row = (time - series.start) // series.step
        observed = np.where(row < len(series.values), series.values[row.clip(max=len(series.values) - 1), cell], np.nan)
        if self.table_name == "counts":
            return frame.assign(count=observed)[~np.isnan(observed)]
        is_released = self._is_slot_released[compute_days_and_slots(time, series.step, self.timezone)[1], cell]
        if self.table_name not in _CLASS_TABLES:
            frame = self._perturb_volumes(frame, row, cell)
        if self.table_name in ("forecasts", "unusual", "tested-alerts"):  # each row states what was observed
            is_released &= ~np.isnan(observed)
        elif "actual" in frame:
            frame = frame.assign(actual=observed)
        return frame[is_released]

    def _perturb_volumes(self, frame: pd.DataFrame, row: np.ndarray, cell: np.ndarray) -> pd.DataFrame:
        """Shift a row's volumes by one keyed draw, which all models share, and blank those of too few users."""
        noise = np.zeros(len(frame))
        for index, is_in_row in pd.Series(row).groupby(row).indices.items():
            rng = np.random.default_rng([self.secret, int(index), self._released_series.step])
            noise[is_in_row] = rng.standard_normal(len(self.cell_ids))[cell[is_in_row]]
        summed_counts = self._released_series.step / (self.counts.summary["step_minutes"] * MINUTE_US)
        if "difference" in frame:
            summed_counts *= (frame["end"] - frame["start"]) / pd.Timedelta(self._released_series.step, "us")
        user_weight = self.counts.summary["people_per_user"] * summed_counts
        volumes = frame[[name for name in _VOLUME_COLUMNS if name in frame]]
        noisy = volumes.add(noise * _FORECAST_NOISE_SD_USERS * user_weight, axis=0).round(1)
        frame = frame.assign(**noisy.where(noisy.gt(MIN_USERS * user_weight, axis=0)))
        return frame.assign(difference=frame["actual"] - frame["predicted"]) if "difference" in frame else frame

    @cached_property
    def _released_series(self) -> CountSeries:
        """The released counts at the artifact's time step; NaN where any summed count is suppressed or missing.

        They are a version of the table `population`, with the same values at full hours.
        """
        people, settings = self.counts.load_parent("people"), ExportSettings(recipient=self.recipient)
        presence = self.counts.read_frame("presence")
        rows = apply_disclosure_control(self.study, "population", people, presence, settings, record=True)
        exact = read_count_series(self.counts)
        values = np.full(exact.values.shape, np.nan)
        row = (pd.DatetimeIndex(rows["time"]).as_unit("us").asi8 - exact.start) // exact.step
        values[row, self.cell_ids.get_indexer(rows["block_id"])] = rows["people"]
        values[np.isnan(exact.values)] = np.nan
        return self._resample_series(CountSeries(exact.start, exact.step, values))

    @cached_property
    def _is_slot_released(self) -> np.ndarray:
        """Whether most observed counts of a time of day are released, shape [slot, cell]."""
        series = self._released_series
        slot = compute_days_and_slots(series.get_timestamps(), series.step, self.timezone)[1]
        released_count, observed_count = np.zeros((2, DAY_US // series.step, len(self.cell_ids)))
        np.add.at(released_count, slot, ~np.isnan(series.values))
        np.add.at(observed_count, slot, ~np.isnan(self._resample_series(read_count_series(self.counts)).values))
        return released_count > _MIN_RELEASED_SHARE * observed_count

    def _resample_series(self, series: CountSeries) -> CountSeries:
        artifact = self.artifact
        while "step_minutes" not in artifact.summary:
            artifact = artifact.load_parent(next(iter(artifact.parents)))
        return series.resample_counts(artifact.summary["step_minutes"] * MINUTE_US, self.timezone)
