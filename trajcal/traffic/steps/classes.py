"""Steps that compute traffic classes and their predictability."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trajcal.base.clock import MINUTE_US, to_date
from trajcal.base.errors import InputError
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.study import Artifact, Study
from trajcal.traffic import entropy
from trajcal.traffic.classes import TrafficDataset
from trajcal.traffic.settings import ClassSettings
from trajcal.traffic.steps import CLASSES, COUNTS, ENTROPY, ClassesSummary, CountsSummary, EntropySummary
from trajcal.traffic.steps.selection import read_cell_ids, select_counts

MAX_CLASS_VALUES = 30_000_000


def load_traffic(
    counts: Artifact[CountsSummary], settings: ClassSettings, timezone: str, future_row_count: int = 0
) -> TrafficDataset:
    """Load the selected cells and time step of a study's counts, for classification.

    Args:
        counts: Stored counts.
        settings: Cell selection, test days and class edges.
        timezone: The study's time zone.
        future_row_count: Number of steps to append after the end of the data.
    """
    selection = select_counts(counts, settings, timezone)
    if selection.series.values.size > MAX_CLASS_VALUES:
        raise InputError(
            f"Classes are limited to {MAX_CLASS_VALUES:,} values, but the selection has "
            f"{selection.series.values.size:,}. Use a longer --step-minutes, or fewer cells."
        )
    return TrafficDataset(
        selection.series,
        timezone,
        selection.first_test_row,
        settings.edges,
        settings.by_day_type,
        selection.neighbors,
        future_row_count,
    )


def load_traffic_for_classes(classes: Artifact[ClassesSummary], future_row_count: int = 0) -> TrafficDataset:
    """Load the dataset that stored classes were computed from.

    Args:
        classes: Stored traffic classes.
        future_row_count: Number of steps to append after the end of the data.
    """
    settings = ClassSettings.from_options(classes.settings)
    return load_traffic(classes.load_parent("counts"), settings, classes.metadata["timezone"], future_row_count)


def build_classes(study: Study, settings: ClassSettings) -> Artifact[ClassesSummary]:
    """Build and select the traffic classes of a study's counts.

    Args:
        study: Study with counts.
        settings: Cell selection, test days and class edges. Fields of a subclass are not stored.
    """
    counts = COUNTS.get_or_build(study)

    def write(directory: Path) -> ClassesSummary:
        traffic = load_traffic(counts, settings, study.timezone)
        if (traffic.classes[traffic.first_test_row :] < 0).all():
            raise InputError("No test count has a mean from earlier days at its time of day. Use a later --test-from.")
        occurrences = np.bincount(traffic.classes[traffic.classes >= 0], minlength=traffic.class_count)
        return {
            "cells": traffic.cell_count,
            "step_minutes": traffic.series.step // MINUTE_US,
            "test_from": to_date(traffic.day[traffic.first_test_row]).isoformat(),
            "class_shares": np.round(occurrences / occurrences.sum(), 4).tolist(),
        }

    stored_settings = {
        name: value for name, value in settings.to_json_dict().items() if name in ClassSettings.model_fields
    }
    return CLASSES.select_artifact(
        study, CLASSES.build_artifact(study, write, parents={"counts": counts}, settings=stored_settings)
    )


def rebuild_classes(study: Study, last_settings: dict[str, Any]) -> Artifact[ClassesSummary]:
    """Rebuild the classes from the current counts.

    Args:
        study: Study to update.
        last_settings: Stored settings of the previous classes.
    """
    return build_classes(study, ClassSettings.from_options(last_settings))


@expose_with_options(ClassSettings)
def predictability(study: Study, settings: ClassSettings) -> Artifact[EntropySummary]:
    """Estimate five entropies of each cell's classes, and the upper bound on accuracy that each implies.

    Args:
        study: Study with counts.
        settings: The options, passed as keywords.
    """
    classes = build_classes(study, settings)

    def write(directory: Path) -> EntropySummary:
        table = entropy.compute_predictability(load_traffic_for_classes(classes))
        table.insert(0, "cell_id", read_cell_ids(classes).to_numpy()[table.pop("cell")])
        table.to_parquet(directory / "cells.parquet")
        medians = table.drop(columns="cell_id").groupby("kind", sort=False).median()
        return {"medians": medians.round(3).reset_index().to_dict("records")}

    return ENTROPY.select_artifact(study, ENTROPY.build_artifact(study, write, parents={"classes": classes}))


def rebuild_predictability(study: Study, last_settings: dict[str, Any]) -> Artifact[EntropySummary]:
    """Rebuild the entropies with the settings of the latest classes.

    Args:
        study: Study to update.
        last_settings: Unused, because this step stores no settings of its own.
    """
    return predictability.__wrapped__(study, ClassSettings.from_options(CLASSES.get_last_settings(study)))


def format_entropy_result(artifact: Artifact[EntropySummary]) -> Iterator[OutputLine]:
    """Yield the command-line output of `traffic entropy`.

    Args:
        artifact: Predictability estimates.
    """
    yield "Medians over the cells. The plug-in entropy is biased downwards, and the held-out entropy upwards."
    yield "Entropy", "Plug-in", "Accuracy bound", "Held-out", "Accuracy bound"
    for row in artifact.summary["medians"]:
        yield (
            row["kind"].capitalize(),
            f"{row['entropy']:.2f} bits",
            f"{row['bound']:.1%}",
            f"{row['held_out_entropy']:.2f} bits",
            f"{row['held_out_bound']:.1%}",
        )
