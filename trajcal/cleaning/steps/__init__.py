"""Declarations of the network and cleaning steps."""

from typing import TYPE_CHECKING, NotRequired, TypedDict

from trajcal.base.formatting import format_count
from trajcal.base.lazy_imports import bind_lazy_imports
from trajcal.cleaning.settings import CleanSettings
from trajcal.ingest.steps import RECORDS
from trajcal.pipeline.command import Command
from trajcal.pipeline.schema import CountColumns, Export, Table
from trajcal.pipeline.step import Step

if TYPE_CHECKING:
    from trajcal.cleaning.steps.cleaning import clean, format_clean_result, update_cleaning
    from trajcal.cleaning.steps.exports import export_noise_shares, export_records, export_swaps
else:
    bind_lazy_imports(globals())


class NetworkSummary(TypedDict):
    days: list[int]  # local days used in the fit
    test_days: NotRequired[list[int]]  # local days that the split excluded from the fit
    sampled_records: int  # before restriction to `days`
    pairs: int
    learned_azimuths: int


class FrozenDaysMetadata(TypedDict):
    cleaned_in: str  # id of the artifact in which the frozen days were cleaned
    before: str  # first date that is not frozen
    records: int  # on the frozen days, when they were cleaned


class CleanSummary(TypedDict):
    method: str
    records: int
    changed: int  # records whose cleaned site differs from the serving site
    raw_moves: int  # changes of site from one record to the next
    moves: int
    mean_noise_share: float
    mean_radius_m: float
    reasons: dict[str, int]
    settled: NotRequired[FrozenDaysMetadata]  # present if an update reused frozen days


NETWORK = Step(
    kind="network",
    title="radio network model",
    summary=NetworkSummary,
    inputs=(RECORDS,),
    revision=3,
    readable_from=2,
    tables={
        "sites": Table({"x": "double", "y": "double", "spacing": "double", "near": "double"}),
        "cells": Table(
            {
                "site": "int32",
                **dict.fromkeys(("azimuth", "beam_width", "range_m", "overreach", "radius_scale"), "double"),
            },
        ),
        "swaps": Table({"site": "int64", "other": "int64", "weight": "double"}),
    },
)

CLEAN = Step(
    kind="clean",
    title="cleaned records",
    summary=CleanSummary,
    inputs=(RECORDS, NETWORK),
    revision=3,
    readable_from=2,
    command=Command(
        "clean",
        clean,
        "Remove oscillation and estimate each phone's position.",
        CleanSettings,
        sharded=True,
        format_result=format_clean_result,
    ),
    rebuild_function=update_cleaning,
    tables={
        "records": Table(
            {
                "user": "int32",
                "time": "int64",
                "tower": "int32",
                "site": "int32",
                "clean": "int32",
                "causal": "int32",
                "reason": "int8",
                "x": "float",
                "y": "float",
                "radius_m": "float",
                "place": "int32",
            }
        ),
        "users": Table({"user": "int32", "records": "int64", "changed": "int64", "noise_share": "double"}),
        "late": Table({"user": "int32"}, optional=True),  # users whose frozen days were cleaned again
        "swaps": Table({"user": "int32", "a": "int32", "b": "int32", "records": "int64"}),
        "pairs": Table({"a": "int32", "b": "int32", "records": "int64", "users": "int64", "cell_key": "int64"}),
    },
    exports={
        "records": Export(export_records, individual=True, runs_if_missing=True),
        "noise-shares": Export(export_noise_shares, individual=True, runs_if_missing=True),
        "swaps": Export(
            export_swaps,
            count_columns=CountColumns(key_columns=("tower_id", "other_tower_id"), count_columns=("records", "users")),
            runs_if_missing=True,
        ),
    },
    page="Trajectories",
    format_headline=lambda summary: (
        f"{format_count(summary['raw_moves'], 'change')} of site before cleaning, {summary['moves']:,} after"
    ),
)
