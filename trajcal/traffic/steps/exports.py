"""Export tables of the traffic steps."""

import numpy as np
import pandas as pd

from trajcal.base.clock import get_day_start, to_datetime_index
from trajcal.base.errors import InputError
from trajcal.ingest.steps.exports import FrameIterator, decode_labels
from trajcal.study import Artifact, Study
from trajcal.traffic.formatting import get_class_names
from trajcal.traffic.steps import (
    AlertsSummary,
    CountsSummary,
    EntropySummary,
    ForecastSummary,
    NowcastSummary,
    VolumesSummary,
)
from trajcal.traffic.steps import alerts as stored_alerts
from trajcal.traffic.steps.class_forecasts import StoredForecast
from trajcal.traffic.steps.counts import read_count_series
from trajcal.traffic.steps.nowcast import read_nowcast
from trajcal.traffic.steps.selection import read_cell_ids
from trajcal.traffic.steps.volumes import get_forecast_columns, read_volumes

_VALUES_PER_FRAME = 1_000_000


def export_counts(study: Study, artifact: Artifact[CountsSummary]) -> FrameIterator:
    """Yield the count of each cell and step. A missing count has no row.

    Args:
        study: Unused; part of the exporter signature.
        artifact: The study's counts.
    """
    series = read_count_series(artifact)
    ids = artifact.read_frame("cells", ["cell_id"])["cell_id"].tolist()
    rows_per_frame = max(_VALUES_PER_FRAME // len(ids), 1)
    for first_row in range(0, len(series.values), rows_per_frame):
        values = series.values[first_row : first_row + rows_per_frame]
        row, cell = np.nonzero(~np.isnan(values))
        times = to_datetime_index(series.start + series.step * (first_row + row), artifact.metadata["timezone"])
        yield pd.DataFrame({"cell_id": decode_labels(ids, cell), "time": times, "count": values[row, cell]})


def export_forecasts(study: Study, artifact: Artifact[ForecastSummary]) -> FrameIterator:
    """Yield the predicted and true class of each cell and test step.

    Args:
        study: Unused; part of the exporter signature.
        artifact: Class forecast.
    """
    yield _build_step_table(artifact, is_future=False)


def export_future(study: Study, artifact: Artifact[ForecastSummary]) -> FrameIterator:
    """Yield the predicted class of each cell for the steps after the end of the data.

    Args:
        study: Unused; part of the exporter signature.
        artifact: Class forecast.
    """
    yield _build_step_table(artifact, is_future=True).drop(columns="actual")


def _build_step_table(artifact: Artifact[ForecastSummary], *, is_future: bool) -> pd.DataFrame:
    stored = StoredForecast(artifact)
    steps = artifact.read_frame("steps")
    step, cell = np.divmod(np.arange(len(steps)), len(stored.cell_ids))
    mask = step >= len(stored.times) - artifact.settings["horizon"] if is_future else steps["actual"].to_numpy() >= 0
    keys = {"cell_id": decode_labels(stored.cell_ids.tolist(), cell[mask]), "time": stored.times[step[mask]]}
    table = pd.DataFrame(keys).join(steps[mask].reset_index(drop=True))
    return table.assign(predicted_name=decode_labels(get_class_names(stored.edges), table["predicted"].to_numpy()))


def export_weights(study: Study, artifact: Artifact[ForecastSummary]) -> FrameIterator:
    """Yield the learned weights of an MLN, each with a description.

    Args:
        study: Unused; part of the exporter signature.
        artifact: Class forecast of the model `mln` or `paper-mln`.
    """
    if not artifact.has_table("weights"):
        raise InputError(f"The forecaster {artifact.settings['model']} has no rules to export.")
    yield StoredForecast(artifact).weights


def export_entropy(study: Study, artifact: Artifact[EntropySummary]) -> FrameIterator:
    """Yield the entropies and Fano bounds of each cell.

    Args:
        study: Unused; part of the exporter signature.
        artifact: Predictability estimates.
    """
    yield artifact.read_frame("cells")


def export_volumes(study: Study, artifact: Artifact[VolumesSummary]) -> FrameIterator:
    """Yield the volume forecast as one frame per test day, and one for the next day.

    Args:
        study: Unused; part of the exporter signature.
        artifact: Volume forecast.
    """
    stored = read_volumes(artifact)
    ids = read_cell_ids(artifact).tolist()
    timezone = artifact.metadata["timezone"]
    for day in stored.days:
        forecast = stored.select_day(day)
        row, cell = np.divmod(np.arange(forecast.actual.size), len(ids))
        keys = {
            "cell_id": decode_labels(ids, cell),
            "issued": to_datetime_index(np.full(len(row), get_day_start(day, timezone)), timezone),
            "time": to_datetime_index(forecast.times[row], timezone),
        }
        yield pd.DataFrame(keys | {name: values.ravel() for name, values in get_forecast_columns(forecast).items()})


def export_anomalies(study: Study, artifact: Artifact[VolumesSummary]) -> FrameIterator:
    """Yield the anomalies as one frame per observed day, latest day first.

    Args:
        study: Unused; part of the exporter signature.
        artifact: Volume forecast.
    """
    stored = read_volumes(artifact)
    for day in reversed(stored_alerts.list_observed_days(stored)):
        yield stored_alerts.build_anomaly_table(artifact, stored, day)


def export_alerts(study: Study, artifact: Artifact[AlertsSummary]) -> FrameIterator:
    """Yield each cell's probability of exceeding its capacity on the next day.

    Args:
        study: Unused; part of the exporter signature.
        artifact: Capacity alerts.
    """
    yield stored_alerts.read_next_day_risks(artifact)


def export_nowcast(study: Study, artifact: Artifact[NowcastSummary]) -> FrameIterator:
    """Yield each cell's forecast and probability of overload for the steps after the latest count.

    Args:
        study: Unused; part of the exporter signature.
        artifact: Nowcast.
    """
    yield read_nowcast(artifact)


def export_tested_alerts(study: Study, artifact: Artifact[AlertsSummary]) -> FrameIterator:
    """Yield the hits, misses and false alarms of the test days.

    Args:
        study: Unused; part of the exporter signature.
        artifact: Capacity alerts.
    """
    yield stored_alerts.read_tested_alerts(artifact)
