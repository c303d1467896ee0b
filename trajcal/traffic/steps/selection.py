"""Selection of cells, time step and test days from a study's counts."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from trajcal.base.clock import DAY_US, MINUTE_US, to_day_number, to_wall_time
from trajcal.base.days import TEST, split_days
from trajcal.base.errors import InputError
from trajcal.study import Artifact
from trajcal.traffic.series import CountSeries
from trajcal.traffic.settings import CellSettings, ForecastSettings
from trajcal.traffic.steps import ClassesSummary, CountsSummary, VolumesSummary
from trajcal.traffic.steps.counts import read_count_series


@dataclass(frozen=True)
class CountSelection:
    """The selected cells' counts at the selected step, with their adjacency and train/test split."""

    cell_ids: pd.Series  # indexed by cell position in the stored counts
    series: CountSeries
    neighbors: np.ndarray  # [pair, 2], each pair in both directions
    first_test_row: int


def select_cell_ids(counts: Artifact[CountsSummary], settings: CellSettings) -> pd.Series:
    """Return the ids of the selected cells, indexed by their position in the stored counts.

    Args:
        counts: Stored counts.
        settings: Selection; `cell` and `prefix` apply.
    """
    ids = counts.read_frame("cells", ["cell_id"])["cell_id"]
    if missing := set(settings.cell) - set(ids):
        raise InputError(f"--cell: the counts have no cell {min(missing)!r}.")
    candidates = ids[ids.isin(settings.cell)] if settings.cell else ids
    selected = candidates[candidates.str.startswith(settings.prefix)]
    if selected.empty:
        subject = "selected cell's" if settings.cell else "cell's"
        raise InputError(
            f"--prefix: no {subject} id begins with {settings.prefix!r}. They look like {candidates.iloc[0]!r}."
        )
    return selected


def validate_selection(counts: Artifact[CountsSummary], settings: CellSettings) -> None:
    """Raise `InputError` if the settings are incompatible with the counts, without reading the count values.

    Args:
        counts: Stored counts.
        settings: Selection. The horizon of `ForecastSettings` is validated too.
    """
    summary = counts.summary
    select_cell_ids(counts, settings)
    minutes = settings.step_minutes or summary["step_minutes"]
    if minutes % summary["step_minutes"] or DAY_US % (minutes * MINUTE_US):
        raise InputError(
            f"--step-minutes must be a multiple of the data's {summary['step_minutes']} that divides a day, "
            f"not {minutes}."
        )
    first, last = (pd.Timestamp(summary[end]).date() for end in ("first", "last"))
    if settings.test_from and not first < settings.test_from <= last:
        raise InputError(
            f"--test-from must lie after the first day of data, {first}, and no later than {last}, "
            f"but is {settings.test_from}."
        )
    if isinstance(settings, ForecastSettings) and settings.horizon * minutes * MINUTE_US > DAY_US:
        raise InputError(
            f"--horizon can be up to a day, which is {DAY_US // (minutes * MINUTE_US)} steps here, "
            f"not {settings.horizon}."
        )


def get_cell_settings(artifact: Artifact[ClassesSummary] | Artifact[VolumesSummary]) -> CellSettings:
    """Return the selection settings that an artifact was built with.

    Args:
        artifact: Traffic classes or a volume forecast.
    """
    return CellSettings.from_options({name: artifact.settings[name] for name in CellSettings.model_fields})


def read_cell_ids(artifact: Artifact[ClassesSummary] | Artifact[VolumesSummary]) -> pd.Series:
    """Read the ids of an artifact's cells, indexed by their position in the stored counts.

    Args:
        artifact: Traffic classes or a volume forecast.
    """
    return select_cell_ids(artifact.load_parent("counts"), get_cell_settings(artifact))


def select_counts(counts: Artifact[CountsSummary], settings: CellSettings, timezone: str) -> CountSelection:
    """Load the selected cells, resample them, and locate the first test row.

    Args:
        counts: Stored counts.
        settings: Cells, time step and first test day.
        timezone: Time zone that defines the days.
    """
    validate_selection(counts, settings)
    ids = select_cell_ids(counts, settings)
    series = read_count_series(counts)
    position = np.full(counts.summary["cells"], -1)
    position[ids.index] = np.arange(len(ids))
    if len(ids) < len(position):
        series = CountSeries(series.start, series.step, series.values[:, ids.index])
    if settings.step_minutes:
        series = series.resample_counts(settings.step_minutes * MINUTE_US, timezone)

    pairs = position[counts.read_frame("neighbours").to_numpy(int)]
    pairs = pairs[(pairs >= 0).all(axis=1)]
    day = to_wall_time(series.get_timestamps(), timezone) // DAY_US
    days = np.unique(day[~np.isnan(series.values).all(axis=1)])
    if len(days) < 2:
        raise InputError(
            f"A forecast needs counts on at least two days, preferably 14, but the data covers {len(days)}."
        )
    day_splits = split_days(days, to_day_number(settings.test_from) if settings.test_from else None)
    first_test_row = int(np.argmax(day >= days[day_splits == TEST][0]))
    return CountSelection(ids, series, np.vstack([pairs, pairs[:, ::-1]]), first_test_row)
