"""Hot spots view of the Trajectories page: city-wide tower oscillation."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq
import streamlit as st

from trajcal.base.formatting import format_count
from trajcal.blocks.steps import BLOCKS
from trajcal.charts.palette import CLEAN_COLOR, FLAGGED_COLOR, to_rgba
from trajcal.charts.quality import assign_bins, compute_histogram, plot_user_histogram
from trajcal.cleaning.steps import CleanSummary
from trajcal.mobility.steps import DiariesSummary
from trajcal.quality.steps import SCORES
from trajcal.study import Artifact, Study
from trajcal.ui import cache, maps
from trajcal.ui.downloads import render_export_button, render_histogram_download, render_individual_export_button
from trajcal.ui.selection import SharedSelection
from trajcal.ui.widgets import (
    render_chart,
    render_command_line,
    render_legend,
    render_metrics,
    render_selectable_table,
    render_user_table,
)

_MAX_TOWER_PAIRS = 300


def is_in_selected_bins(values: pd.Series, points: list[dict[str, Any]]) -> np.ndarray:
    """Return a Boolean mask of the values that fall in the selected bars of a histogram.

    Args:
        values: Per-user shares or scores, from 0 to 1.
        points: Selected points of the Plotly histogram.
    """
    return np.isin(assign_bins(values.to_numpy(float)), [point["point_index"] for point in points])


def render_scored_users(users: pd.DataFrame, mask: np.ndarray, key: str) -> None:
    """Render the score, noise share and record count of a subset of users.

    Args:
        users: Table from `load_user_profiles`.
        mask: Boolean mask of the users to list, shape (user_count,).
        key: Widget key.
    """
    render_user_table(
        users.loc[mask, ["score", "noise_share", "records"]].set_axis(["Score", "Noise share", "Records"], axis=1),
        key,
    )


@cache.cache_results()
def _load_top_pairs(cleaned: Artifact[CleanSummary]) -> tuple[pd.DataFrame, np.ndarray]:
    pairs = cache.load_table(cleaned, "pairs").nlargest(_MAX_TOWER_PAIRS, "records").reset_index(drop=True)
    return pairs, compute_histogram(cleaned.read_table("users", ["noise_share"])["noise_share"])


@cache.cache_results(16)
def _load_affected_users(cleaned: Artifact[CleanSummary], site_a: int, site_b: int) -> pd.DataFrame:
    rows = pq.read_table(
        cleaned.list_table_paths("swaps"), filters=(pc.field("a") == site_a) & (pc.field("b") == site_b)
    ).to_pandas()
    return rows.set_index("user")["records"].sort_values(ascending=False).to_frame("Records swapped")


def render_hot_spots(study: Study, diaries: Artifact[DiariesSummary]) -> None:
    """Render the cleaning statistics, the tower pairs with the most oscillation, and the noise share histogram.

    Args:
        study: Study shown on the page.
        diaries: Diaries whose cleaned records are summarized.
    """
    cleaned = diaries.load_parent("clean")
    summary = cleaned.summary
    render_metrics(
        {
            "Records corrected": f"{summary['changed'] / summary['records']:.1%}",
            "Site changes, raw": summary["raw_moves"],
            "After cleaning": summary["moves"],
            "Mean radius": f"{summary['mean_radius_m']:,.0f} m",
            "Trips": diaries.summary["trips"],
        }
    )
    pairs, bin_counts = _load_top_pairs(cleaned)
    if pairs.empty:
        st.info("The cleaner changed no record's tower, so there are no hot spots.")
        return
    _render_oscillating_pairs(study, cleaned, pairs)
    title = "Noise share per user. Click a bar to list its users; shift-click for more."
    figure = plot_user_histogram(bin_counts, "Share of a user's records whose tower the cleaner changed", title)
    points = render_chart(figure, "noise", selectable=True)
    render_histogram_download(study, cleaned, "noise_share")
    if points:
        users = cache.load_user_profiles(diaries, SCORES.get_current(study), BLOCKS.get_current(study))
        render_scored_users(users, is_in_selected_bins(users["noise_share"], points), "noisy")
    with st.container(horizontal=True):
        render_individual_export_button(study, "Each user's noise share", "noise-shares", run=cleaned.id)
        render_export_button(study, "Tower pairs", "swaps", run=cleaned.id)
    render_command_line(study, "export", {"table": "swaps", "out": "swaps.csv"})


def _render_oscillating_pairs(study: Study, cleaned: Artifact[CleanSummary], pairs: pd.DataFrame) -> None:
    """Render the tower pairs as a map and a table, with the users affected by the selected pair."""
    sites = cache.load_sites(cleaned)
    sites_a = sites.iloc[pairs["a"]].reset_index()
    sites_b = sites.iloc[pairs["b"]].reset_index()
    names = sites_a["tower_id"] + " ↔ " + sites_b["tower_id"]
    selection = SharedSelection(f"hot-spots-{cleaned.id}", "map", "table")
    map_selection = selection.get_selected_items("map")
    row = map_selection[0]["row"] if map_selection else (selection.get_selected_items("table") or [0])[0]
    left, right = st.columns([3, 2])
    with left:
        bbox = maps.compute_city_bounds(pd.concat([sites_a, sites_b]))
        width = (1 + 6 * np.sqrt(pairs["records"] / pairs["records"].max())).round(1)
        tooltips = (
            names + ": " + pairs["records"].map(lambda count: format_count(count, "record")) + ". Click for the users."
        )
        starts, ends = (endpoints[["lon", "lat"]].to_numpy() for endpoints in (sites_a, sites_b))
        pairs_layer = maps.build_arc_layer(
            "swaps", starts, ends, to_rgba(FLAGGED_COLOR, 190), width, tip=tooltips, row=pairs.index
        )
        selected_layer = maps.build_arc_layer("chosen", starts[[row]], ends[[row]], to_rgba(CLEAN_COLOR), 7)
        layers = [*maps.build_background_layers(BLOCKS.get_current(study), sites, bbox), pairs_layer, selected_layer]
        maps.render_map(layers, bbox, selection.get_key("map"), height=500, width=620)
        legend_label = f"The {format_count(len(pairs), 'pair')} of towers with most swaps; wider is more"
        render_legend({legend_label: FLAGGED_COLOR, "Selected pair": CLEAN_COLOR})
    with right:
        table = pd.DataFrame({"Towers": names, "Records": pairs["records"], "Users": pairs["users"]})
        render_selectable_table(table, selection.get_key("table"), height=220)
        st.text(f"Users affected by {names[row]}")
        render_user_table(_load_affected_users(cleaned, int(pairs["a"][row]), int(pairs["b"][row])), f"affected-{row}")
