"""The `select` command: select reliable test users and days, and compare their temporal modes with all users'."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from trajcal.base.clock import to_wall_time
from trajcal.base.days import TEST, TRAIN
from trajcal.base.errors import InputError
from trajcal.base.tracks import Tracks, mark_run_starts
from trajcal.cleaning.steps import CLEAN
from trajcal.ingest.steps.reading import read_site_positions
from trajcal.mobility.steps import DIARIES, SPLIT, DiariesSummary, SplitSummary
from trajcal.mobility.steps.slots import get_split_days, load_major_incidents, select_days
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.shards import read_shard_outputs, sum_shard_outputs, write_shards
from trajcal.quality.selection import (
    CONDITIONS,
    PLACE_TYPES,
    compute_hourly_profiles,
    count_passed_conditions,
    find_nearest_mode,
    fit_temporal_modes,
)
from trajcal.quality.settings import SelectSettings
from trajcal.quality.steps import SELECTION, SelectionSummary
from trajcal.study import Artifact, Study

_MAX_CLUSTERING_USERS = 5_000
_RECORD_COLUMNS = ["user", "time", "site", "clean"]


@expose_with_options(SelectSettings)
def select(study: Study, settings: SelectSettings) -> Artifact[SelectionSummary]:
    """Apply the strict filter to the test days. `train --strict` then tests only on the days that pass.

    Args:
        study: Study of tower records.
        settings: The options, passed as keywords.
    """
    split = SPLIT.get_or_build(study)
    cleaned = CLEAN.get_or_build(study)
    timezone = study.timezone
    diaries = DIARIES.get_or_build(study)

    def write_selection(directory: Path) -> SelectionSummary:
        sample: list[np.ndarray] = []
        while len(sample) < cleaned.shard_count and sum(map(len, sample)) < _MAX_CLUSTERING_USERS:
            sample.append(
                _compute_shard_profiles(
                    diaries, cleaned.read_tracks("records", len(sample), _RECORD_COLUMNS), len(sample), timezone
                )
            )
        centers = fit_temporal_modes(np.concatenate(sample)[:_MAX_CLUSTERING_USERS], settings.modes)
        write_shards(
            directory,
            partial(_select_shard, diaries, split, centers, settings, timezone),
            split.shard_count,
            "Selecting",
        )
        index = pd.MultiIndex.from_product(
            [range(len(centers)), range(24), PLACE_TYPES], names=["mode", "hour", "where"]
        )
        pd.Series(centers.ravel(), index).reset_index(name="share").to_parquet(directory / "centres.parquet")
        return _summarize_selection(directory, len(centers))

    parents: dict[str, Artifact[Any]] = {"clean": cleaned, "split": split}
    return SELECTION.select_artifact(
        study, SELECTION.build_artifact(study, write_selection, parents=parents, settings=settings.to_json_dict())
    )


def format_select_result(selection: Artifact[SelectionSummary]) -> Iterator[OutputLine]:
    """Yield the lines that `trajcal select` prints.

    Args:
        selection: Result of `select`.
    """
    summary = selection.summary
    yield "Condition", "Users left", "User-days left"
    for stage in summary["funnel"]:
        yield stage["stage"].capitalize(), stage["users"], stage["days"]
    yield ""
    yield f"The selection shifts {summary['mode_shift']:.1%} of the distribution of users over temporal modes."


def _compute_shard_profiles(diaries: Artifact[DiariesSummary], tracks: Tracks, shard: int, timezone: str) -> np.ndarray:
    users = diaries.read_tracks("users", shard)
    return compute_hourly_profiles(tracks, to_wall_time(tracks["time"], timezone), users["home"], users["work"])


def _select_shard(
    diaries: Artifact[DiariesSummary],
    split: Artifact[SplitSummary],
    centers: np.ndarray,
    settings: SelectSettings,
    timezone: str,
    shard: int,
) -> dict[str, pa.Table]:
    cleaned = diaries.load_parent("clean")
    tracks = cleaned.read_tracks("records", shard, _RECORD_COLUMNS)
    incidents = load_major_incidents(split)
    observed = tracks.take(~incidents.mark_instants(tracks["time"])) if incidents else tracks
    training_records, test_records = (
        select_days(observed, get_split_days(split, part), timezone) for part in (TRAIN, TEST)
    )
    user_per_day = training_records["user"][mark_run_starts(training_records["user"], training_records["day"])]
    training_day_counts = user_per_day.searchsorted(test_records.users, "right") - user_per_day.searchsorted(
        test_records.users
    )
    days = count_passed_conditions(
        test_records,
        training_day_counts,
        *read_site_positions(cleaned.load_parent("records").load_parent("towers")),
        settings,
    )
    remaining = [days.take(days["passed"] >= stage) for stage in range(len(CONDITIONS) + 1)]
    selected = remaining[len(CONDITIONS)]
    mode = find_nearest_mode(_compute_shard_profiles(diaries, tracks, shard, timezone), centers)
    funnel = {
        "stage": range(len(remaining)),
        "users": [len(rows.users) for rows in remaining],
        "days": list(map(len, remaining)),
    }
    return {
        "days": selected.to_table().drop_columns("passed"),
        "users": pa.table({"user": tracks.users, "mode": mode, "selected": np.isin(tracks.users, selected.users)}),
        ".funnel": pa.table(funnel),
    }


def _summarize_selection(directory: Path, mode_count: int) -> SelectionSummary:
    funnel = sum_shard_outputs(directory, "funnel", ["stage"]).assign(stage=["on test days", *CONDITIONS])
    if not funnel["users"].iloc[-1]:
        stage = funnel["stage"][funnel["users"] == 0].iloc[0]
        raise InputError(f"No test day is left after the condition '{stage}'. Loosen it with `trajcal select`.")
    users = read_shard_outputs(directory, "users").to_pandas()
    shares = {
        name: np.round(np.bincount(rows["mode"], minlength=mode_count) / len(rows), 4)
        for name, rows in (("all", users), ("selected", users[users["selected"]]))
    }
    return {
        "users": funnel["users"].iloc[-1],
        "days": funnel["days"].iloc[-1],
        "funnel": funnel.to_dict("records"),
        "mode_shares": {name: share.tolist() for name, share in shares.items()},
        "mode_shift": round(np.abs(shares["all"] - shares["selected"]).sum() / 2, 4),
    }
