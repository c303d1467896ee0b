"""In-memory caches of the tables that pages read on every rerun. Artifacts are immutable, so no entry goes stale."""

from collections.abc import Callable
from typing import Any, cast

import geopandas as gpd
import numpy as np
import pandas as pd
import streamlit as st

from trajcal.blocks.steps import BlocksSummary
from trajcal.ingest.steps import TOWERS
from trajcal.mobility.steps import DiariesSummary
from trajcal.mobility.steps.inspection import find_home_blocks
from trajcal.quality.steps import ScoresSummary
from trajcal.study import Artifact


def cache_results[Function: Callable[..., Any]](max_entries: int = 4) -> Callable[[Function], Function]:
    """Return a decorator that memoizes a function across sessions, hashing each artifact by its directory.

    Cached values are shared, not copied, so callers must not mutate them.

    Args:
        max_entries: Maximum number of cached return values.
    """
    decorator = st.cache_resource(
        max_entries=max_entries, show_spinner=False, hash_funcs={Artifact: lambda a: str(a.directory)}
    )
    return cast(Callable[[Any], Any], decorator)


@cache_results(48)
def load_table(artifact: Artifact[Any], name: str) -> pd.DataFrame:
    """Load a table of an artifact as a cached DataFrame.

    Args:
        artifact: An artifact of any step.
        name: Table name.
    """
    return artifact.read_frame(name)


@cache_results()
def load_geometries(artifact: Artifact[Any], name: str) -> gpd.GeoDataFrame:
    """Load a GeoParquet table of an artifact as a cached GeoDataFrame.

    Args:
        artifact: An artifact of any step.
        name: Table name, without the file extension.
    """
    return gpd.read_parquet(artifact.get_path(f"{name}.parquet"))


def load_sites(artifact: Artifact[Any]) -> pd.DataFrame:
    """Load the site table from which an artifact was derived.

    Args:
        artifact: The artifact that has the towers step among its ancestors.
    """
    return load_table(TOWERS.find_ancestor(artifact), "sites")


@cache_results(2)
def load_user_profiles(
    diaries: Artifact[DiariesSummary], scores: Artifact[ScoresSummary] | None, blocks: Artifact[BlocksSummary] | None
) -> pd.DataFrame:
    """Load each user's mobility profile, quality score and home block, indexed by user index.

    Args:
        diaries: Diaries that provide the profiles.
        scores: Quality scores. If None, `score` is NaN.
        blocks: Blocks to which homes are assigned. If None, `home_block` is -1.
    """
    users = diaries.read_frame("users").set_index("user")
    users["score"] = scores.read_frame("users").set_index("user")["score"] if scores else np.nan
    users["home_block"] = find_home_blocks(users, blocks) if blocks else -1
    return users
